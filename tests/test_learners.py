"""Q-learning and SARSA against a plain loop, the reference values and quadrature."""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from chosen import certain_of
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import by_hand, log_likelihood, problem_of, tipped_walks

import jbirl as jb
from jbirl.core import lane_scan
from jbirl.model.possible import require_possible

LOG = tipped_walks()
SHARES = "learning_rate", "negative_rate", "trace", "forgetting", "lookahead", "stickiness_rate", "lapse"
PRIORS = dict.fromkeys(SHARES, "uniform:0,1") | dict.fromkeys(("initial_value", "stickiness", "repeat"), "normal:0,1")
VARIANTS = {"q-learning": {}, "sarsa": {"sarsa": True, "reset": "block"}, "by action": {"by_action": True}}


@functools.cache
def with_every_setting(variant):
    rules = VARIANTS[variant]
    options = {"reset": rules.get("reset"), "values_by": "action" if rules.get("by_action") else "state"}
    agent = (jb.Sarsa if rules.get("sarsa") else jb.QLearning)(**PRIORS, alpha=1.3, outcomes="tip", **options)
    return problem_of(LOG, agent)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31))
def test_any_settings_give_the_likelihood_of_a_plain_loop(variant, seed):
    problem, rng = with_every_setting(variant), np.random.default_rng(seed)
    theta = {name: rng.random() if name in SHARES else rng.normal() for name in problem.parameters}
    expected = log_likelihood(LOG, **theta, **VARIANTS[variant], alpha=1.3)
    assert problem.log_likelihood(list(theta.values())) == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
@pytest.mark.long
def test_the_gradient_is_that_of_the_plain_loop():
    problem = with_every_setting("sarsa")
    theta = np.linspace(0.15, 0.85, len(problem.parameters))
    around = theta[:, None] + 1e-6 * np.hstack([np.eye(len(theta)), -np.eye(len(theta))])
    logs = log_likelihood(LOG, **dict(zip(problem.parameters, around, strict=True)), **VARIANTS["sarsa"], alpha=1.3)
    with jax.enable_x64(True):
        gradient = jax.grad(problem.log_likelihood)(theta)
    np.testing.assert_allclose(gradient, np.subtract(*np.split(logs, 2)) / 2e-6, rtol=1e-5, atol=1e-6)


def test_explain_gives_each_row_as_read_with_its_numbers():
    problem = with_every_setting("sarsa")
    theta = np.linspace(0.15, 0.85, len(problem.parameters))
    expected = by_hand(LOG, **dict(zip(problem.parameters, theta, strict=True)), **VARIANTS["sarsa"], alpha=1.3)
    mixed = LOG.sort_values("episode", kind="stable")
    found = jb.explain(certain_of(problem_of(mixed, problem.expert), theta))
    assert found["action"].tolist() == mixed["action"].tolist()
    np.testing.assert_allclose(found[list(expected)], pd.DataFrame(expected).loc[mixed.index].astype(float), atol=1e-6)


@pytest.mark.slow
def test_explain_gives_a_planner_its_q():
    problem = problem_of(LOG, jb.MaxEnt(2.0))
    found, mdp = jb.explain(certain_of(problem, [-0.5])), problem.mdp
    pairs = [list(map(labels.index, LOG[name])) for name, labels in (("state", mdp.states), ("action", mdp.actions))]
    q = jb.MaxEnt(2.0).solve(mdp, problem.reward_of([-0.5])).q
    np.testing.assert_allclose(found["value"], q[*pairs], atol=1e-4)
    np.testing.assert_allclose(found["probability"], problem.expert_policy([-0.5])[*pairs], atol=1e-4)
    assert "prediction_error" not in found


def test_subjects_carry_what_they_learnt_from_one_condition_to_the_next():
    agent = jb.QLearning(outcomes="tip", forgetting=0.2, reset="block")
    problem = problem_of(LOG, agent, reward=None, vary=["tip", "learning_rate"], within="tip:dose")
    theta = dict(zip(problem.parameters, problem.sample_prior(jax.random.key(0), 1).draws[0], strict=True))
    own = {
        "tip": lambda row: (
            theta[f"tip[{row.subject}]"] + theta[f"tip:dose[high][{row.subject}]"] * (row.dose == "high")
        ),
        "learning_rate": lambda row: theta[f"learning_rate[{row.subject}]"],
    }
    expected = log_likelihood(LOG, reset="block", forgetting=0.2, **own)
    assert problem.log_likelihood(list(theta.values())) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_large_table_is_updated_in_place():
    mdp = jb.grid_world(20)
    demos = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=5, steps=30)
    problem = jb.Problem(mdp, demos, expert=jb.QLearning(stickiness=0.3, forgetting=0.1))
    theta = np.append(np.random.default_rng(0).normal(size=400), 0.4)
    log, sun = jb.demonstrations_table(demos).assign(subject=0, tip=0), dict(zip(mdp.states, theta, strict=False))
    rules = {"sun": sun, "weight": 1, "learning_rate": 0.4, "stickiness": 0.3, "forgetting": 0.1}
    assert problem.log_likelihood(theta) == pytest.approx(log_likelihood(log, jb.transitions_table(mdp), **rules))


@pytest.mark.slow
def test_any_step_gives_the_same_entry_by_entry():
    def step(memory, fixed, row, _):
        (table, count), (at, number) = memory, row
        looked = jnp.concatenate([table[at], table[:, -1], table.T[jnp.array([1, 0]), at - 2], jnp.sort(table[0])])
        table = table.at[at, 1:].set(jax.nn.softplus(fixed[at, :2]) * number).at[at + 1].add(table.min() / count)
        return (jnp.where(number > 0, table, jnp.tanh(table) @ fixed), count + 1), looked

    rng = np.random.default_rng(0)
    rows, table = (rng.integers(3, size=(7, 5)), rng.normal(size=(7, 5))), rng.normal(size=(3, 3, 5))

    @functools.partial(jax.jit, static_argnums=1)
    @jax.value_and_grad
    def total(fixed, scan):
        return jnp.sin(
            scan(step, lambda found: found, (table, np.ones(5, int)), fixed, rows, np.ones((7, 5), bool))
        ).sum()

    with jax.enable_x64(True):
        fast, plain = (np.append(*total(table**2 / 3, scan)) for scan in (lane_scan.by_entries, lane_scan.by_lanes))
    np.testing.assert_allclose(fast, plain, rtol=1e-10)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: jb.Boltzmann(trace=0.5), "trace is for a learner"),
        (lambda: jb.MaxEnt().with_settings(outcomes=["tip"]), "outcomes is for a learner"),
        (lambda: jb.QLearning(learning_rate=1.5), "at most 1"),
        (lambda: jb.QLearning(values_by="task"), "'state' or 'action'"),
        (lambda: jb.Sarsa(outcomes=["tip", "tip"]), "named twice"),
        (lambda: problem_of(LOG, jb.Sarsa(outcomes="tip"), prior=None), "outcomes need a prior"),
        (lambda: problem_of(LOG.assign(weight=1), jb.Sarsa(outcomes="weight")), "both an outcome and a feature"),
        (lambda: problem_of(LOG.assign(tip=LOG.tip.where(LOG.index != 3)), jb.Sarsa(outcomes="tip")), "tip is missing"),
        (lambda: jb.mean_policy(certain_of(with_every_setting("sarsa"), np.full(12, 0.5))), "no reward to plan with"),
    ],
)
def test_what_has_no_meaning_is_refused(make, words):
    with pytest.raises(jb.InputError, match=words):
        make()


def test_each_option_is_in_the_fingerprint():
    agents = [jb.QLearning(), jb.Sarsa(), jb.QLearning(values_by="action"), jb.QLearning(reset="block")]
    agents += [jb.QLearning(trace=0.5), jb.QLearning(forgetting=0.5)]
    assert len({agent.content for agent in agents}) == len(agents)


TWOSTEP = {"learning_rate": 0.4, "trace": 0.6, "lookahead": 0.5, "stickiness": 0.7}
MORE = TWOSTEP | {"negative_rate": 0.1, "forgetting": 0.2, "initial_value": 1, "stickiness_rate": 0.3}
DECKS = {"learning_rate": 0.3, "forgetting": 0.2, "stickiness": 0.4}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif("JBIRL_REFERENCE_DATA" not in os.environ, reason="needs JBIRL_REFERENCE_DATA")
@pytest.mark.parametrize(
    ("task", "discount", "weights", "rules", "expected"),
    [
        ("twostep", 1, {"points": 3}, TWOSTEP, (-125.218443, -125.194418)),
        ("twostep", 0.9, {"points": 3}, MORE, (-136.959040, -138.045826)),
        ("decks", 1, {"gain": 1.5, "loss": 0.8}, DECKS, (-126.196291, -126.196291)),
    ],
)
def test_the_reference_log_likelihoods(task, discount, weights, rules, expected):
    folder = Path(os.environ["JBIRL_REFERENCE_DATA"]) / task
    log = pd.read_csv(folder / "demos.csv").query("subject == 's0'")
    for kind, number in zip((jb.QLearning, jb.Sarsa), expected, strict=True):
        agent = kind(outcomes=list(weights), **rules)
        is_bandit = "state" not in log
        mdp = (
            jb.read_world_of_log(log, expert=agent).mdp
            if is_bandit
            else jb.read_mdp(folder / "transitions.csv", discount)
        )
        problem = jb.Problem(mdp, jb.read_demonstrations(log, mdp, expert=agent), expert=agent, prior="normal:0,5")
        assert problem.log_likelihood(list(weights.values())) == pytest.approx(number, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "trace")) for name in PRIORS if name != "lapse"]
)
def test_the_posterior_of_each_setting_is_that_of_quadrature(name):
    fixed = {"learning_rate": 0.6, "stickiness": 1.0}
    problem = problem_of(
        LOG, jb.Sarsa(outcomes="tip", **fixed | {name: "uniform:0,1"}), reward=None, prior="uniform:-3,3"
    )
    middles = (np.arange(120) + 0.5) / 120
    grid = np.reshape(np.meshgrid(6 * middles - 3, middles), (2, -1))
    weights = np.exp(log_likelihood(LOG, sarsa=True, **fixed | {"tip": grid[0], name: grid[1]}))
    mean = np.average(grid, 1, weights)
    sd = np.sqrt(np.average((grid - mean[:, None]) ** 2, 1, weights))
    posterior = jb.sample(jax.random.key(0), problem, ess=4000, progress=False)
    assert (np.abs(posterior.mean - mean) < 4.5 * sd / np.sqrt(posterior.diagnostics.ess_bulk)).all()
    np.testing.assert_allclose(posterior.sd, sd, rtol=0.1)


class Stubborn(jb.Agent):
    def logits(self, memory, here):
        return jnp.where(jnp.arange(3) == here.world.actions.index("back"), -jnp.inf, here.reward + here.task)


def test_a_decision_that_an_agent_rules_out_is_refused():
    row = 1 + LOG.index[LOG["action"] == "back"][0]
    with pytest.raises(jb.InputError, match=rf"\b{row}\b.*Stubborn gives this action a logit of -inf"):
        require_possible(problem_of(LOG, Stubborn()))
    require_possible(problem_of(LOG, Stubborn(lapse=0.1)))


def test_tasks_of_one_world_are_told_apart():
    problem = problem_of(LOG.assign(task=np.where(LOG["block"], "a", "b")), Stubborn(lapse=0.1))
    assert problem.in_task("a").places != problem.in_task("b").places


def test_a_bandit_is_simulated_with_each_subject_s_own_payoffs():
    """Ann always got 1 and Bo 2, from either arm."""
    log = pd.DataFrame({"subject": ["Ann"] * 40 + ["Bo"] * 40, "episode": [*range(40)] * 2, "action": ["x", "y"] * 40})
    agent = jb.QLearning(outcomes="points")
    mdp, demos, _ = jb.read_world_of_log(log.assign(points=np.repeat([1, 2], 40)), expert=agent)
    problem = jb.Problem(mdp, demos, expert=agent, prior="normal:0,1", vary="none")
    study = jb.simulate_study(jax.random.key(0), certain_of(problem, np.array([1.0, 0.5])))
    played = jb.demonstrations_table(study.demos).dropna(subset="action")
    assert played.groupby("subject")["points"].mean().to_dict() == {"Ann": 1, "Bo": 2}


@pytest.mark.slow
def test_a_subject_s_type_in_explain_follows_from_all_its_decisions():
    """Ann keeps the arm that paid, as only the type that likes points would. Her first choice cannot show that."""
    log = pd.DataFrame({"subject": ["Ann"] * 30 + ["Bo"], "episode": [*range(30), 0], "action": ["x"] * 30 + ["y"]})
    agent = jb.QLearning(learning_rate=0.5, outcomes="points")
    mdp, demos, _ = jb.read_world_of_log(log.assign(points=1), expert=agent)
    problem = jb.Problem(mdp, demos, expert=agent, prior="normal:0,5", types=2)
    errors = jb.explain(certain_of(problem, np.array([4, -4, 0.5, 0.5])))["prediction_error"]
    assert errors.iloc[[0, -1]].tolist() == pytest.approx([4, 0], abs=1e-4)
