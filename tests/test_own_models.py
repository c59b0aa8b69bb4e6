"""A user's agent and evidence give the right posterior, in a world large enough for every shortcut to be tempted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import assert_agrees, lattice, midpoints, moments
from chosen import certain_of
from models import FEATURES, Learner, Ratings, model, rated, study, with_columns
from scipy.special import log_softmax, logsumexp
from scipy.stats import norm

import jbirl as jb

DISCOUNT, TRIES = 0.5, [[3, 9], [6, 5], [1, 7]]
RATINGS = [2.0, 0.2, 3.1]


class Cautious(jb.Agent):
    plans = True

    def logits(self, memory, here):
        return 2 * jnp.tanh(here.q)


@functools.cache
def ring(size):
    """One stays or moves on, and only state 1 pays. So at state 0 both Q are known multiples of the weight."""
    moves = np.zeros((size, 2, size))
    moves[np.arange(size), 0, np.arange(size)] = moves[np.arange(size), 1, (np.arange(size) + 1) % size] = 1
    return jb.MDP.from_dense(moves, DISCOUNT), jb.Features(np.eye(size)[:, 1:2], ["prize"])


def log_likelihood(weight, subject):
    """For a weight above 0, V(1) = 2w and V(0) = w."""
    choices = log_softmax(2 * np.tanh(np.multiply.outer(weight, [0.5, 1])), axis=-1) @ TRIES[subject]
    return choices + norm.logpdf(RATINGS[subject], 2 * weight, 1.0)


def problem_of(size, **more):
    mdp, prize = ring(size)
    who, action = np.indices((3, 2)).reshape(2, -1)
    demos = jb.Demonstrations.from_positions(mdp, 0 * who, action, count=np.ravel(TRIES), subject=who)
    ratings = Ratings({"subject": range(3), "state": [1] * 3, "rating": RATINGS})
    return jb.Problem(mdp, demos, reward=prize, prior="uniform:0,3", expert=Cautious(), evidence=ratings, **more)


@pytest.mark.parametrize(
    ("size", "sampler"),
    [
        (5, "hmc"),
        *(pytest.param(*one, marks=pytest.mark.slow) for one in [(400, "hmc"), (5, "nuts"), (5, "policywalk")]),
    ],
)
def test_the_pooled_posterior_matches_quadrature(size, sampler):
    posterior = jb.sample(
        jax.random.key(0), problem_of(size, vary="none"), jb.SAMPLERS[sampler], ess=4000, progress=False
    )
    grid = midpoints(0, 3, 2000)
    assert_agrees(posterior, *moments(grid[:, None], sum(log_likelihood(grid, one) for one in range(3))))


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, pytest.param(400, marks=pytest.mark.long)])
def test_the_population_matches_nested_quadrature(size):
    posterior = jb.sample(jax.random.key(0), problem_of(size), ess=4000, progress=False)
    points, offsets = lattice(midpoints(0, 3, 120), midpoints(0, 5, 100)), midpoints(-6, 6, 200)
    typical, sd = points.T[..., None]
    own = 3 / (1 + (3 - typical) / typical * np.exp(-sd * offsets))
    each = [logsumexp(log_likelihood(own, one) + norm.logpdf(offsets), axis=1) for one in range(3)]
    mean, spread = moments(points, sum(each) + norm.logpdf(points[:, 1]))
    assert posterior.parameters[:2] == ("prize", "sd(prize)")
    assert (abs(posterior.mean[:2] - mean) < 4.5 * spread / np.sqrt(posterior.diagnostics.ess_bulk[:2])).all()
    np.testing.assert_allclose(posterior.sd[:2], spread, rtol=0.1)


def test_a_memory_lasts_over_tasks_in_the_order_lived():
    class Counting(jb.Agent):
        def start(self, world):
            return 0.0

        def logits(self, made, here):
            return made * jnp.arange(2.0)

        def update(self, made, step):
            return made + 1

    rows = pd.DataFrame({"episode": [3, 1, 4, 2], "task": list("aabb"), "state": 0, "action": [1, 0, 0, 1]})
    demos = jb.read_demonstrations(rows, ring(5)[0])
    assert jb.demonstrations_table(demos)["task"].tolist() == list("abab")
    expected = log_softmax(np.outer(range(4), range(2)), axis=1)[range(4), [0, 1, 1, 0]].sum()
    assert jb.Problem(ring(5)[0], demos, expert=Counting()).log_likelihood(np.zeros(5)) == pytest.approx(expected)
    with pytest.raises(jb.InputError, match="ambiguous"):
        jb.Problem(ring(5)[0], jb.read_demonstrations(rows.assign(episode=[1, 2, 1, 2]), ring(5)[0]), expert=Counting())


@pytest.mark.slow
def test_own_evidence_is_scored_compared_simulated_and_reported():
    sharp, vague = (study(features=FEATURES, evidence=rated(noise=noise)) for noise in (1.0, 3.0))
    theta, runs = np.array([0.8, 0.1]), {}
    for name, problem in ("sharp", sharp), ("vague", vague):
        runs[name] = certain_of(problem, theta)
    values = jb.solve(sharp.mdp, sharp.reward_of(theta)).values[[0, 2, 1, 0]]
    terms = norm.logpdf(sharp.evidence[0].table["rating"][:, None], values[:, None], [1.0, 3.0]).sum(axis=0)
    assert jb.evaluate(runs["sharp"], evidence=rated())["Ratings_bits"] == pytest.approx(terms[0] / 4 / np.log(2))
    assert jb.compare(runs, progress=False).table["difference"].min() == pytest.approx(-np.ptp(terms))
    assert "Ratings" in jb.report_html(runs["sharp"])
    many = Ratings({"state": ["hall"], "rating": [0.0], "count": [4000]})
    (again,) = jb.simulate_study(jax.random.key(0), certain_of(sharp.with_demos(None, evidence=many), theta)).evidence
    assert abs(again.table["rating"].mean() - values[0]) < 4.5 / 4000**0.5


AGENT = """
import jax.numpy as jnp, jbirl as jb

class Bored(jb.Agent):
    boredom = jb.Parameter("normal:0,1")

    def start(self, world):
        return jnp.zeros(len(world.actions))

    def logits(self, tries, here):
        return here.world.expected(here.world.final)[here.place] - self.boredom * tries

    def update(self, tries, step):
        return 0.5 * tries.at[step.action].add(1)
"""


@pytest.mark.slow
@pytest.mark.long
def test_an_agent_from_a_file_is_run_only_where_it_is_named(command, tmp_path):
    problem, named = model("boltzmann"), "--expert agents.py:Bored"
    jb.write_table(jb.transitions_table(problem.mdp), tmp_path / "moves.csv")
    jb.write_table(jb.demonstrations_table(problem.demos), tmp_path / "demos.csv")
    (tmp_path / "agents.py").write_text(AGENT)
    fit = "fit --transitions moves.csv --demos demos.csv --discount 0.9 --vary none --prior exit=1 --ess 400 --out run"
    status, output = command(f"{fit} {named}")
    assert status == 0, output
    assert jb.load_run("run").parameters == ("hall", "door", "yard", "boredom")
    status, output = command("report run")
    assert status == 2 and "--expert FILE.py:Bored" in output
    for line in "report run", "evaluate run --demos demos.csv", "simulate run", "compare run run", "decide run":
        status, output = command(f"{line} {named}")
        assert status == 0, output
    (tmp_path / "agents.py").write_text(AGENT.replace("0.5 *", "0.9 *"))
    status, output = command(f"report run {named}")
    assert status == 2 and "differs" in output


def test_a_faulty_part_is_refused_with_its_cause():
    class Scalar(jb.Agent):
        def logits(self, memory, here):
            return 1.0

    class Unplanned(jb.Agent):
        def logits(self, memory, here):
            return here.q

    class Overriding(jb.Boltzmann):
        def logits(self, memory, here):
            return 0 * here.q

    for build, cause in [
        (lambda: study(expert=Scalar()), "one number for each of the 3 actions"),
        (lambda: study(expert=Unplanned()), "plans = True"),
        (lambda: study().replace(expert=Learner()), "reads the column 'tip'"),
        (lambda: study(expert=Learner(rate=2.0), rows=with_columns), "rate must be"),
        (lambda: type("Own", (jb.Problem,), {"log_likelihood": lambda *_: 0.0}), "overrides `log_likelihood`"),
    ]:
        with pytest.raises(jb.InputError, match=cause):
            build()
    at_random = study(expert=Overriding())
    options = at_random.mdp.legal.sum(axis=1).clip(1)
    assert at_random.log_likelihood(np.arange(4.0)) == pytest.approx(-at_random.demos.visits @ np.log(options))
