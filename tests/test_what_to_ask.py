"""Scores of states and of pairs of segments, against enumeration of answers and of policies."""

import dataclasses
import functools
import itertools

import cases
import jax
import numpy as np
import pandas as pd
import pytest
from chosen import converged_of
from posteriors import expert_choices, posterior_of
from scipy.special import entr, expit
from test_cli import jbirl  # noqa: F401

import jbirl as jb

WALKS = {
    "linger": [("quay", "wait"), ("quay", "wait"), ("quay",)],
    "cross": [("quay", "sail"), ("deck", "sail"), ("shore",)],
    "turn": [("deck", "return"), ("quay", "sail"), ("deck",)],
    "drift": [("deck", "wait"), ("deck",)],
}
PAIRS = list(itertools.combinations(WALKS, 2))
JUDGED = [("cross", "linger"), ("turn", "drift")]
START = np.array([0.5, 0.5, 0])


def pool(judgements=JUDGED, mdp=None, **more):
    return jb.Preferences.from_episodes(mdp or cases.ferry(), WALKS, judgements, **more)


def twice(problem, draws):
    """Both halves of the chains are the same, so that estimates from them are exact."""
    return converged_of(problem, np.stack([draws, draws]))


@functools.cache
def rewards():
    return np.random.default_rng(2).normal([0.1, 0, 1], [1, 1, 3], (30, 3))


def chances(judge, beta, discounts=None):
    """That the first of each pair is preferred: [draws, pairs]."""
    mdp, table = cases.ferry(), []
    for reward, discount in zip(rewards(), np.broadcast_to(0.9 if discounts is None else discounts, 30), strict=True):
        q = cases.swept_q(cases.ferry(discount), [reward])[0] if judge == "regret" else None
        scores = dict.fromkeys(WALKS, 0.0)
        for name, walk in WALKS.items():
            for time, (state, *action) in enumerate(walk):
                at = mdp.states.index(state)
                if q is None:
                    scores[name] += discount**time * reward[at]
                elif action:
                    scores[name] += discount**time * (q[at, mdp.actions.index(*action)] - q[at].max())
        table.append([scores[first] - scores[second] for first, second in PAIRS])
    return expit(np.reshape(beta, (-1, 1)) * table)


def information(answers):
    """From [draws, queries, answers]."""
    return (entr(answers.mean(axis=0)) - entr(answers).mean(axis=0)).sum(axis=-1) / np.log(2)


def falls(answers, start=START):
    policies = cases.deterministic_policies(cases.ferry())
    values = np.array([[cases.exact_values(cases.ferry(), r, one) @ start for r in rewards()] for one in policies])
    return np.einsum("pd,dqa->pqa", values, answers).max(axis=0).sum(axis=-1) / 30 - values.mean(axis=1).max()


def both_ways(first):
    return np.stack([first, 1 - first], axis=-1)


@pytest.mark.parametrize("start", [START, np.array([0, 1, 0])])
def test_a_states_fall_is_the_value_of_its_answer(start):
    answers = np.array([expert_choices(cases.ferry(), reward, 2.0) for reward in rewards()])
    table = jb.queries_table(twice(cases.ferry_problem(), rewards()), by="regret", start=start)
    assert list(table) == ["state", "information_bits", "regret_fall"]
    assert table["regret_fall"].is_monotonic_decreasing
    found = table.set_index("state").loc[["quay", "deck"]]
    assert found["regret_fall"].to_numpy() == pytest.approx(falls(answers, start))
    assert found["information_bits"].to_numpy() == pytest.approx(information(answers))


@pytest.mark.parametrize("judge", ["return", "regret"])
def test_pairs_have_both_scores(judge):
    beta = np.linspace(0.5, 2, 30)
    problem = jb.Problem(cases.ferry(), preferences=pool(), judge=judge, judge_alpha="uniform:0,3")
    posterior, answers = twice(problem, np.column_stack([rewards(), beta])), both_ways(chances(judge, beta))
    table = jb.queries_table(posterior)
    assert table["information_bits"].is_monotonic_decreasing
    found = table.set_index(["first", "second"]).loc[PAIRS]
    assert found["information_bits"].to_numpy() == pytest.approx(information(answers))
    assert found["regret_fall"].to_numpy() == pytest.approx(falls(answers), abs=1e-9)
    best = falls(answers).argmax()
    assert jb.best_queries(posterior, 1, by="regret") == pytest.approx({PAIRS[best]: falls(answers)[best]})


def test_pairs_are_judged_at_each_draws_discount():
    discounts = np.linspace(0.1, 0.9, 30)
    posterior = twice(cases.ferry_problem(discount="uniform:0,1"), np.column_stack([rewards(), discounts]))
    expected = information(both_ways(chances("return", 1.0, discounts)))
    assert jb.best_queries(posterior, segments=pool([])) == pytest.approx(dict(zip(PAIRS, expected, strict=True)))


def test_what_only_one_half_of_the_chains_sees_is_worth_nothing():
    # The shore is worth sailing for or not. `linger` against `drift` tells only which of quay and deck is better,
    # and that goes with the shore's reward in one half of the chains, and against it in the other.
    sign, problem = np.resize([1, -1], 30), jb.Problem(cases.ferry(), preferences=pool())
    halves = np.array([np.column_stack([0.3 * sign, 0 * sign, 1 + 40 * way * sign]) for way in (1, -1)])
    assert jb.best_queries(twice(problem, halves[0]), by="regret")["linger", "drift"] > 1
    assert jb.best_queries(posterior_of(problem, halves), by="regret")["linger", "drift"] == 0


def test_information_breaks_ties_where_no_answer_changes_the_policy():
    posterior = twice(jb.Problem(cases.ferry(), preferences=pool(), judge_alpha=0.3), rewards() + np.array([0, 0, 200]))
    by_regret, by_information = (jb.best_queries(posterior, by=by) for by in ("regret", "information"))
    assert set(by_regret.values()) == {0}
    assert list(by_regret) == list(by_information) != PAIRS


@pytest.mark.slow
def test_an_answer_about_the_world_lowers_the_regret():
    # The reward is known, and whether to sail turns on whether the crossing ever ends.
    mdp = dataclasses.replace(cases.ferry(), unknown=True)
    demos = jb.Demonstrations.from_arrays(cases.ferry(), ["quay"], ["sail"], next_states=["deck"])
    draws = np.array([[-1, -3, 0, 0, 0.01], [-1, -3, 0, 0, 0.99]])
    posterior = twice(jb.Problem(mdp, demos, expert=jb.Boltzmann(50.0)), draws)
    # Told of the bad world, the policy waits at a cost of 10, where it would have sailed.
    sailing = 1 + 0.9 * 3 / (1 - 0.9 * 0.99)
    assert jb.best_queries(posterior, by="regret", start="quay")["quay"] == pytest.approx((sailing - 10) / 2)


@pytest.mark.slow
@pytest.mark.long
def test_pairs_in_one_task_with_a_horizon_are_those_of_its_world_alone(jbirl, tmp_path):  # noqa: F811
    mdp = cases.ferry().with_horizon(3)
    tasks = jb.Tasks.from_worlds({"calm": cases.random_mdp(0, 3).with_horizon(3), "ferry": mdp})
    rows = [("ferry", name, *step, None)[:4] for name, walk in WALKS.items() for step in walk]
    segments = pd.DataFrame(rows, columns=["task", "episode", "state", "action"])
    segments.to_csv(tmp_path / "segments.csv", index=False)
    features = pd.DataFrame(np.eye(6)[:, :3], columns=list("abc")).assign(state=[*mdp.states, "0", "1", "2"])
    model = {"prior": "normal:0,1", "judge": "regret", "reward": jb.read_features(features, tasks)}
    problem = jb.Problem(tasks, preferences=jb.read_preferences(None, segments, tasks), **model)
    jb.save_run(as_run(twice(problem, rewards())), "run")
    alone = jb.queries_table(twice(jb.Problem(mdp, preferences=pool([], mdp), judge="regret"), rewards()))
    for option in ("", "--segments segments.csv"):
        assert jbirl(f"ask run --task ferry {option}")[0] == 0
        pd.testing.assert_frame_equal(pd.read_csv("run/queries.csv"), alone)
    assert jbirl("ask run --task ferry --about states")[0] == 0
    assert pd.read_csv("run/queries.csv")["step"].value_counts().to_dict() == {0: 2, 1: 2, 2: 2}
    status, output = jbirl("ask run --task calm")
    assert (status, "takes two segments" in output) == (2, True)


def many_walks(count):
    """A posterior on a grid, random walks, and each draw's return on each."""
    mdp, rng = jb.grid_world(4), np.random.default_rng(0)
    steps = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=count, steps=5).steps.state
    walks = {f"w{at}": [(state,) for state in row] for at, row in enumerate(steps.reshape(count, 5))}
    draws = rng.normal(rng.normal(size=16), rng.uniform(0.02, 0.3, 16), (2, 100, 16))
    posterior = posterior_of(jb.Problem(mdp, preferences=jb.Preferences.from_episodes(mdp, walks, [])), draws)
    return posterior, draws.reshape(-1, 16)[:, steps.reshape(count, 5)] @ 0.9 ** np.arange(5)


@pytest.mark.slow
@pytest.mark.parametrize("count", [200, 20_000])
def test_the_search_among_many_segments(count):
    posterior, returns = many_walks(count)
    first, second = np.triu_indices(200, 1)
    among_200 = np.sort(information(both_ways(expit(returns[:, first] - returns[:, second]))))[::-1]
    found = jb.best_queries(posterior, 20)
    first, second = np.array([[int(name[1:]) for name in pair] for pair in found]).T
    bits = information(both_ways(expit(returns[:, first] - returns[:, second])))
    assert list(found.values()) == pytest.approx(bits)
    assert bits == pytest.approx(among_200[:20]) if count == 200 else bits.min() > among_200[0]


@pytest.mark.slow
def test_the_learner_asks_for_pairs_and_more_judgements_compile_nothing():
    asked = []

    def judge(pair):
        asked.append(pair)
        return pool().with_judgements([sorted(pair)])

    learner = jb.ActiveLearner(jax.random.key(0), jb.Problem(cases.ferry(), preferences=pool([])), ess=400)
    (first,) = learner.ask()
    learner.run(judge, 1)
    with cases.compilations() as compiled:
        after = learner.run(judge, 2, count=2, by="information").problem.preferences
    assert not compiled
    assert (asked[0], after.n_judgements, after.segments.labels) == (first, 5, tuple(WALKS))
    assert [tuple(list(WALKS)[at] for at in row) for row in zip(*after.judged[:2], strict=True)] == [
        tuple(sorted(pair)) for pair in asked
    ]
    with pytest.raises(jb.InputError, match="an answer must be"):
        learner.tell(("cross", "linger"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"about": "pairs"}, "give the segments"),
        ({"about": "trips"}, "'states' or about 'pairs'"),
        ({"by": "luck"}, "'information' or by 'regret'"),
        ({"count": 1.5}, "whole number"),
        ({"segments": WALKS}, "must come from"),
        ({"segments": pool(), "about": "states"}, "do not go with"),
        ({"segments": pool([]).among(np.array([0]))}, "takes two segments"),
        ({"segments": pool([]) + pool([]).among(np.array([1]))}, "2 segments are called 'cross'"),
    ],
)
def test_bad_requests_are_refused(options, cause):
    with pytest.raises(jb.InputError, match=cause):
        jb.queries_table(twice(cases.ferry_problem(), rewards()), **options)


def test_the_commands_take_a_subject_in_a_run_of_preferences(jbirl, tmp_path):  # noqa: F811
    problem = jb.Problem(cases.ferry(), preferences=pool(subjects=["ann", "bo"]), population="independent")
    draws = np.column_stack([-rewards(), np.ones(30), rewards()[::-1] / 2, rewards()])
    jb.save_run(as_run(twice(problem, draws)), "run")
    status, output = jbirl("ask run --subject bo --by regret")
    assert (status, "subject 'bo'" in output) == (0, True)
    table = pd.read_csv("run/queries.csv", index_col=["first", "second"]).loc[PAIRS]
    answers = both_ways(chances("return", 1.0))
    assert pytest.approx(np.array([information(answers), falls(answers)]), abs=1e-9) == table.to_numpy().T

    for option, sign in (("--subject bo", 1), ("", -1)):
        status, output = jbirl(f"decide run {option}")
        assert (status, "typical subject" in output) == (0, not option)
        best = jb.greedy_policy(cases.swept_q(cases.ferry(), [sign * rewards().mean(axis=0)])[0])
        assert jb.read_policy("run/policy.csv", cases.ferry())[:2] == pytest.approx(best[:2])

    (tmp_path / "new.csv").write_text("episode,state,action,next_state\nx,quay,sail,deck\ny,deck,sail,shore\n")
    assert jbirl("ask run --segments new.csv")[0] == 0
    assert pd.read_csv("run/queries.csv")[["first", "second"]].to_numpy().tolist() == [["x", "y"]]
    assert jbirl("ask run --about states")[0] == 0
    assert set(pd.read_csv("run/queries.csv")["state"]) == {"quay", "deck"}

    jb.save_run(cases.ferry_posterior(), "pooled")
    for line, cause in (
        ("decide run --subject cy", "unknown subject 'cy'"),
        ("ask pooled --subject bo", "do not name two subjects"),
        ("ask pooled --about pairs", "--segments FILE"),
    ):
        status, output = jbirl(line)
        assert (status, cause in output) == (2, True)


def as_run(posterior):
    """With the fingerprint that loading checks."""
    settings = dataclasses.replace(posterior.checkpoint.settings, fingerprint=posterior.problem.fingerprint)
    return dataclasses.replace(posterior, checkpoint=dataclasses.replace(posterior.checkpoint, settings=settings))
