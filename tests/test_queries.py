import contextlib

import cases
import jax
import numpy as np
import pytest
from posteriors import EXPERTS, choices_case, posterior_of

import jbirl as jb


@contextlib.contextmanager
def compilations():
    """A list that grows with each program that is compiled or fetched from the cache on disk."""
    events = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("expert", EXPERTS)
def test_scores_are_the_mutual_information(expert):
    posterior, choices = choices_case(expert)
    expected = np.zeros(3)
    for draw, state, action in np.argwhere(choices > 0):
        joint, marginal = choices[draw, state, action] / len(choices), choices[:, state, action].mean()
        expected[state] += joint * np.log2(joint / (marginal / len(choices)))
    assert jb.information_scores(posterior) == pytest.approx(expected)

    queries = jb.best_queries(posterior)
    assert list(queries) == [cases.ferry().states[state] for state in np.argsort(-expected)[:2]]
    assert list(jb.best_queries(posterior, 1)) == list(queries)[:1]


def test_a_known_reward_leaves_nothing_to_learn():
    posterior = posterior_of(cases.ferry_problem(), np.tile([-500.0, 0, 500], (2, 10, 1)))
    assert jb.information_scores(posterior) == pytest.approx(np.zeros(3), abs=1e-12)
    with pytest.raises(jb.InputError, match="at least 1"):
        jb.best_queries(posterior, 0)


def test_a_new_world_of_the_same_shape_compiles_nothing():
    def analyse(mdp):
        posterior = posterior_of(jb.Problem(mdp), np.random.default_rng(0).normal(size=(2, 50, 3)))
        jb.assess_risk(posterior, jb.cvar_policy(posterior))
        jb.information_scores(posterior)

    analyse(cases.ferry())
    with compilations() as events:
        analyse(jb.MDP.from_dense(cases.ferry().to_dense(), 0.9, axes="state action next_state"))
        assert not events
        jax.jit(lambda x: x + 1)(1)
        assert len(events) == 1


def test_the_loop_learns_without_recompiling():
    mdp, before, asked = cases.ferry(), cases.ferry_posterior(), []

    def demonstrate(state):
        asked.append(state)
        return jb.Demonstrations.from_arrays(mdp, [state] * 5, ["sail"] * 5)

    learner = jb.ActiveLearner(jax.random.key(1), cases.ferry_problem())
    (first,) = learner.ask()
    with compilations() as events:
        after = learner.run(demonstrate, 2, count=2)
    assert not events
    assert asked[0] == first
    assert after.problem.demos.counts.tolist() == [[2, 15, 0], [4, 16, 1], [0, 0, 0]]

    fresh = jb.sample(jax.random.key(2), after.problem, progress=False)
    error = np.hypot(*(run.sd / np.sqrt(run.diagnostics.ess_bulk) for run in (after, fresh)))
    assert (np.abs(after.mean - fresh.mean) < 4.5 * error).all()
    warm, cold = (run.checkpoint.counters.iteration - run.checkpoint.counters.sampled for run in (after, fresh))
    assert warm < cold

    resumed = jb.ActiveLearner(jax.random.key(3), before).tell(demonstrate("quay"))
    assert (resumed.problem.demos.n_decisions, resumed.target_ess) == (23, before.target_ess)
