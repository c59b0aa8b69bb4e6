"""How a subject's chains find its modes, and cross between them."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp

import jbirl as jb
from jbirl.fast.subjects.proposals import UNIFORMS, Proposals


def test_fresh_draws_give_each_mode_its_mass_whatever_the_samples_gave_it():
    rng, chains, centres, sds = np.random.default_rng(0), 4000, np.array([[-4.0, 1], [5, -2]]), np.array([0.3, 1.0])

    def log_density(x):
        squares = np.square(x[:, 0].T[:, None] - centres).sum(-1) / sds**2
        return logsumexp(np.log([0.8, 0.2]) - 2 * np.log(sds) - squares / 2, axis=1)

    mode = 1 * (np.arange(200) >= 20)
    proposals = Proposals.fitted((centres[mode] + sds[mode, None] * rng.normal(size=(200, 2)))[None])
    x, step = np.tile(centres[1, :, None, None], chains), jax.jit(Proposals.instead_of)
    for _ in range(80):
        drawn, correction = step(proposals, x, rng.normal(size=x.shape), rng.random((UNIFORMS, 1, chains)))
        x = np.where(np.log(rng.random(chains)) < log_density(np.array(drawn)) - log_density(x) + correction, drawn, x)
    assert abs((x[0] < 0).mean() - 0.8) < 4 * np.sqrt(0.16 / chains)


# A simulated learner's decks in the Iowa gambling task, in capitals where it lost.
TRIALS = "ddAbdbCCCacdddddAbbCccccCdCCbdCaDbcccCCcCcCCbdbccccdddddcADbdCDdaCccdddddbddcdddBdddddddddcCddbdCdCd"


@pytest.mark.slow
@pytest.mark.long
def test_a_learner_s_better_mode_is_found_however_far_it_is_from_the_typical_subject():
    deck, lost = np.array(["abcd".index(one) for one in TRIALS.lower()]), np.array([*map(str.isupper, TRIALS)])
    outcomes = {"gain": np.where(deck < 2, 1, 0.5), "loss": lost * np.array([-2.5, -12.5, -0.5, -2.5])[deck]}
    log = pd.DataFrame({"episode": range(100), "action": deck, **outcomes})
    typical, sd = np.array([[4, 2, -2.6, -1.5, 0.3], [5, 2, 1.5, 2.9, 1]])

    # By weighting draws from the population.
    gain, loss, rate, forgetting, stickiness = np.random.default_rng(0).normal(typical, sd, (500_000, 5)).T
    rate, forgetting, q, last, logs = expit(rate), expit(forgetting), np.zeros((4, len(gain))), np.zeros((4, 1)), 0
    for row in log.itertuples():
        logits, last = q + stickiness * last, np.eye(4)[row.action, :, None]
        logs += logits[row.action] - np.log(np.exp(logits).sum(0))
        q += np.where(last, rate * (gain * row.gain + loss * row.loss - q), -forgetting * q)
    assert np.average(gain < 0, weights=np.exp(logs - logs.max())) > 0.95

    # Twelve such subjects, in a population that is all but known.
    names = ["gain", "loss", "learning_rate", "forgetting", "stickiness"]
    priors = {name: f"normal:{mean},0.01" for name, mean in zip(names, typical, strict=True)}
    priors |= {names[at]: f"beta:{1e5 * expit(typical[at])},{1e5 * expit(-typical[at])},0,1" for at in (2, 3)}
    agent = jb.QLearning(outcomes=names[:2], **{name: priors.pop(name) for name in names[2:]})
    mdp, demos, _ = jb.read_world_of_log(pd.concat(log.assign(subject=one) for one in range(12)), expert=agent)
    priors |= {f"sd({name})": one for name, one in zip(names, sd, strict=True)}
    problem = jb.Problem(mdp, demos, expert=agent, prior=priors, vary=names, population="independent")
    posterior = jb.sample(jax.random.key(0), problem, max_draws=100, allow_unconverged=True, progress=False)
    gains = posterior.flat_draws[:, [posterior.parameters.index(f"gain[{one}]") for one in range(12)]]
    assert (gains < 0).mean(axis=0).min() > 0.8
