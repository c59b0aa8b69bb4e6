"""Scores of subjects, habits, preferences and inferred probabilities, against plain loops over the rows."""

import dataclasses
import functools

import cases
import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from posteriors import posterior_of
from scipy.special import expit, log_expit, logsumexp, softmax
from test_cli import jbirl, metrics  # noqa: F401
from test_comparison import WORTH, shop, standard_error

import jbirl as jb
from jbirl.analysis import comparison, forecasts, pareto, predictions, tasks

FERRY = cases.ferry()
NAMES = ["ann", "bob", "cy"]


def run_of(problem, draws):
    return posterior_of(problem, draws.reshape(2, -1, draws.shape[-1]))


@functools.cache
def walks(unseen, seed=0):
    """Two episodes of each subject, whose rows are interleaved."""
    rng, rows, moves = np.random.default_rng(seed), [], FERRY.to_dense()
    for subject in NAMES:
        for episode in range(2):
            state = episode
            for step in range(4):
                action = rng.choice(np.flatnonzero(FERRY.legal[state]))
                reached = rng.choice(3, p=moves[state, action])
                label = None if rng.random() < unseen else FERRY.actions[action]
                rows.append((subject, episode, step, FERRY.states[state], label, FERRY.states[reached]))
                if (state := reached) == 2:
                    break
    table = pd.DataFrame(rows, columns=["subject", "episode", "step", "state", "action", "next_state"])
    return table.sort_values("step", kind="stable", ignore_index=True)


def by_hand(table, reward, repeat, moves, *, soft=False, lapse=0.1, horizon=None):
    """For one subject and one draw: each row's probability given those before it, by summing over whole paths."""
    values, tables = reward.copy(), []
    for _ in range(horizon or 30):
        q = np.where(FERRY.legal, reward[:, None] + 0.5 * moves @ values, -np.inf)[:2]
        values, tables = np.append(logsumexp(q, axis=1) if soft else q.max(axis=1), reward[2]), [q, *tables]
    found = {}
    for _, episode in table.groupby("episode"):
        paths = [(None, 1.0)]
        for row in episode.itertuples():
            state, reached = FERRY.states.index(row.state), FERRY.states.index(row.next_state)
            legal, longer = FERRY.legal[state], []
            for last, weight in paths:
                logits = tables[row.step if horizon else 0][state] + repeat * (np.arange(3) == last)
                policy = (1 - lapse) * softmax(logits) + lapse * legal / legal.sum()
                seen = moves[state, :, reached] if pd.isna(row.action) else np.array(FERRY.actions) == row.action
                longer += [(action, weight * policy[action] * seen[action]) for action in np.flatnonzero(seen)]
            found[row.Index], paths = sum(w for _, w in longer) / sum(w for _, w in paths), longer
    return found


@functools.cache
def study(unseen=0.0, soft=False, horizon=None, unknown=False, with_tasks=False):
    """A hierarchy whose rewards and habits differ by subject, its rows, and their probabilities [draws, rows]."""
    table, world = walks(unseen), jb.transitions_table(FERRY)
    if with_tasks:
        table = table.assign(task=table["subject"].map({"ann": "a", "bob": "b", "cy": "a"}))
    mdp = dataclasses.replace(jb.read_mdp(world, 0.5, horizon=horizon), unknown=unknown)
    expert = (jb.MaxEnt if soft else jb.Boltzmann)(lapse=0.1, repeat="normal:0,1")
    problem = jb.Problem(mdp, jb.read_demonstrations(table, mdp), expert=expert, vary=["reward", "repeat"])
    draws = pd.DataFrame(np.random.default_rng(1).uniform(0.1, 0.9, (12, len(problem.parameters))))
    draws.columns = problem.parameters
    own = [name for name in problem.parameters if name.endswith("]")]
    draws[own] = 4 * draws[own] - 2
    chances = []
    for _, draw in draws.iterrows():
        moves, found = FERRY.to_dense(), {}
        if unknown:
            stay, sail = draw["P(quay | quay, sail)"], draw["P(deck | deck, sail)"]
            moves[0, 1, :2], moves[1, 1, 1:] = (stay, 1 - stay), (sail, 1 - sail)
        for name, rows in table.groupby("subject"):
            reward = np.array([draw[f"{state}[{name}]"] for state in FERRY.states])
            found |= by_hand(rows, reward, draw[f"repeat[{name}]"], moves, soft=soft, horizon=horizon)
        chances.append([found[row] for row in table.index])
    return run_of(problem, draws.to_numpy()), table, np.array(chances)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"unseen": 0.6},
        {"unseen": 0.6, "soft": True, "horizon": 4, "with_tasks": True},
        {"unseen": 0.6, "unknown": True},
    ],
    ids=str,
)
def test_subjects_are_scored_by_their_own_rewards_and_habits(case):
    run, table, chances = study(**case)
    bits = pd.Series(np.log2(chances.mean(axis=0)))
    scores = jb.evaluate(run, run.problem.demos)
    assert scores["model_bits"] == pytest.approx(bits.mean())
    excess = (bits - bits.mean()).groupby(table["subject"]).sum()
    assert scores.standard_errors["model_bits"] == pytest.approx(standard_error(excess) / len(bits))
    assert scores.by_subject["model_bits"].to_dict() == pytest.approx(bits.groupby(table["subject"]).mean().to_dict())
    assert jb.check_fit(run).model_bits == pytest.approx(bits.mean(), abs=1e-3)

    tree = jb.to_arviz(run)
    assert tree.posterior["by_subject"].dims == ("chain", "draw", "subject", "varying")
    terms = tree.log_likelihood["action"].groupby("decided_by").sum().transpose("decided_by", ...)
    expected = pd.DataFrame(np.log(chances).T).groupby(table["subject"]).sum()
    np.testing.assert_allclose(terms.values.reshape(3, -1), expected, atol=1e-6)
    seen = np.array(tree.observed_data["action"].labels)[tree.observed_data["action"]]
    assert sorted(seen) == sorted(table["action"].fillna("to " + table["next_state"]))


def test_small_tiles_and_a_world_for_each_task_change_nothing(monkeypatch):
    run, _, chances = study(unseen=0.6, soft=True, horizon=4, with_tasks=True)
    elpd = jb.compare([run, run]).table["elpd"][0]
    for module, name, value in [
        (forecasts, "VALUES_AT_ONCE", 20),
        (comparison, "VALUES_A_BLOCK", 60),
        (tasks, "FREE_PAIRS", 0),
        (tasks, "MAX_WASTE", 1),
        (tasks, "MAX_COMPILED", 1),
    ]:
        monkeypatch.setattr(module, name, value)
    assert [part.members for part in tasks.Decisions.of(run).parts()] == [["ann", "cy"], ["bob"]]
    assert jb.compare([run, run]).table["elpd"][0] == pytest.approx(elpd)
    assert jb.check_fit(run).model_bits == pytest.approx(np.log2(chances.mean(axis=0)).mean(), abs=1e-3)


def shoppers(episodes, **model):
    mdp, features = shop()
    rows = [(who, at, *step) for at, (who, steps) in enumerate(episodes) for step in steps]
    table = pd.DataFrame(rows, columns=["subject", "episode", "state", "action"])
    return jb.Problem(mdp, jb.read_demonstrations(table, mdp), reward=features, prior="normal:0,1", **model), table


TAKE, LEAVE = [("low", "take"), ("high", "take")], [("low", "leave"), ("high", "leave")]
MIXED = [("low", "take"), ("high", "leave")]
VISITS = [("ann", TAKE), ("ann", TAKE), ("ann", MIXED), ("bob", LEAVE), ("bob", MIXED), ("cy", TAKE)]


def log_terms(table, weight, repeat=0.0):
    """[rows, ...], where `weight` maps each subject to an array."""
    last = table.groupby("episode")["action"].shift()
    sign, habit = (
        np.where(table["action"] == "take", 1, -1),
        np.where(last.isna(), 0, np.where(last == table["action"], 1, -1)),
    )
    rows = zip(table["subject"], table["state"], sign, habit, strict=True)
    return np.array([log_expit(s * WORTH[state] * weight[who] + h * repeat) for who, state, s, h in rows])


def exact(log_prior, terms, columns):
    """Exact leave-one-out on a lattice, and draws that follow the lattice's posterior by systematic resampling."""
    whole = (log_prior + terms.sum(axis=0)).ravel()
    elpd = np.array([logsumexp(whole) - logsumexp(whole - term.ravel()) for term in terms])
    picks = np.searchsorted(softmax(whole).cumsum(), (np.arange(8000) + 0.5) / 8000)
    return elpd, np.column_stack([np.broadcast_to(one, log_prior.shape).ravel()[picks] for one in columns])


@functools.cache
def rivals():
    """Each model's run and exact terms. The habit's run has its episodes in another order."""
    pooled, table = shoppers(VISITS, vary="none")
    weight, repeat = np.meshgrid(*[np.linspace(-5, 5, 201)] * 2)
    same, prior = dict.fromkeys(NAMES, weight), -(weight**2 + repeat**2) / 2
    plain, habit = (
        exact(prior, log_terms(table, same), [weight]),
        exact(prior, log_terms(table, same, repeat), [weight, repeat]),
    )
    habitual = shoppers(VISITS[::-1], vary="none", expert=jb.Boltzmann(repeat="normal:0,1"))[0]
    # With the sd fixed at 1, the subjects' weights have the covariance I + 1.
    own = np.array(np.meshgrid(*[np.linspace(-5, 5, 41)] * 3))
    prior = -((own**2).sum(axis=0) - own.sum(axis=0) ** 2 / 4) / 2
    apart = exact(prior, log_terms(table, dict(zip(NAMES, own, strict=True))), [0, 1, *own])
    # Draws fill their cells of so coarse a lattice, or the weights' tails would be steps.
    apart[1][:, 2:] += np.random.default_rng(0).uniform(-0.125, 0.125, (8000, 3))
    models = {"pooled": (pooled, plain), "habit": (habitual, habit), "apart": (shoppers(VISITS)[0], apart)}
    return table, {name: (run_of(problem, draws), elpd) for name, (problem, (elpd, draws)) in models.items()}


def assert_compared(result, terms, unit):
    best = max(terms, key=lambda name: terms[name].sum())
    assert (result.table["run"][0], result.units) == (best, len(set(unit)))
    for name, *found, _ in result.table.itertuples(index=False):
        own, gap = (pd.Series(x).groupby(np.asarray(unit)).sum() for x in (terms[name], terms[name] - terms[best]))
        assert found == pytest.approx([own.sum(), standard_error(own), gap.sum(), standard_error(gap)], abs=0.05)


def test_pooled_hierarchical_and_habitual_runs_match_exact_leave_one_out():
    table, models = rivals()
    result = jb.compare({name: run for name, (run, _) in models.items()}, by="decision")
    assert_compared(result, {name: elpd for name, (_, elpd) in models.items()}, table["subject"])


def test_a_run_that_names_no_subjects_is_matched_by_its_episodes():
    table, models = rivals()
    runs = {name: run for name, (run, _) in models.items()}
    problem = runs["habit"].problem
    nameless = problem.with_demos(
        jb.read_demonstrations(table.iloc[np.r_[4:12, :4]].drop(columns="subject"), problem.mdp)
    )
    runs["habit"] = dataclasses.replace(runs["habit"], problem=nameless)
    assert_compared(jb.compare(runs), {name: elpd for name, (_, elpd) in models.items()}, table["subject"])


def test_the_same_decisions_by_other_subjects_are_other_observations():
    run = rivals()[1]["apart"][0]
    swapped = shoppers([("ann", LEAVE), *VISITS[1:3], ("bob", TAKE), *VISITS[4:]])[0]
    with pytest.raises(jb.InputError, match=r"different observations: action '\w+' at state '\w+' by subject 'ann'"):
        jb.compare([run, dataclasses.replace(run, problem=swapped)])


def test_new_subjects_are_scored_by_the_population_and_their_covariates():
    groups = jb.Covariates([*NAMES, "dee"], {"group": ["young", "young", "old", "old"]})
    problem, _ = shoppers(VISITS, covariates=groups)
    run = run_of(problem, np.tile([1.0, 2.0, -3.0, 5.0, 0.0, -1.0], (20_000, 1)))
    new = pd.DataFrame({"subject": ["cy", "dee", "eve"], "state": "high", "action": "take"})
    scores = jb.evaluate(run, jb.read_demonstrations(new, problem.mdp)).by_subject
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    young, old = (np.average(expit(2 * (centre + 2 * nodes)), weights=weights) for centre in (1, -2))
    # A mean of 20,000 probabilities has a standard error below 0.0036.
    expected = [expit(-2), old, (2 * young + old) / 3]
    assert (2 ** scores["model_bits"]).tolist() == pytest.approx(expected, abs=4 * 0.0036)
    assert (scores["fitted"].tolist(), scores["zero_one_loss"].tolist()[:2]) == ([True, False, False], [1, 1])
    nameless = jb.evaluate(run, jb.read_demonstrations(new.drop(columns="subject"), problem.mdp))
    assert nameless["model_bits"] == pytest.approx(scores["model_bits"]["eve"]) and nameless.by_subject is None


@pytest.mark.parametrize("unit", ["episode", None])
def test_without_subjects_the_units_are_episodes_or_decisions(unit):
    problem, table = shoppers(VISITS, vary="none")
    held_out = jb.read_demonstrations(table[["state", "action", *filter(None, [unit])]], problem.mdp)
    scores = jb.evaluate(run_of(problem, np.ones((2, 1))), held_out)
    bits = pd.Series(log_terms(table, dict.fromkeys(NAMES, 1.0)) / np.log(2))
    means = bits.groupby(table[unit] if unit else table.index).mean()
    assert scores.metrics()["model_bits_se"] == pytest.approx(means.sem())


def test_expected_counts_and_misfit_follow_subjects_and_habits():
    visits = [("ann", TAKE)] * 300 + [("bob", LEAVE)] * 100
    problem, table = shoppers(visits, expert=jb.Boltzmann(repeat=1.5))
    run = run_of(problem, np.tile([-6.0, 1.0, 8.0, -7.0], (4, 1)))
    high = expit(np.array([2 * 8 + 1.5, 2 * -7 - 1.5]))
    counts = predictions.expected_counts(run).set_index(["state", "outcome"])
    assert counts.loc["high", "take"].tolist()[1:] == pytest.approx(
        [400, 300, high @ [300, 100], np.sqrt(high * (1 - high) @ [300, 100])]
    )
    assert counts["expected"]["low", "leave"] == pytest.approx(expit(np.array([-4, 3.5])) @ [300, 100])
    # Counting by state is far worse. The model's one fault is to expect 8 exceptions, where there are none.
    assert [finding.partition(" at ")[0] for finding in jb.check_fit(run).findings] == [
        "Counting by subject and last action"
    ]
    exchanged = table.replace({"subject": {"ann": "bob", "bob": "ann"}})
    assert jb.check_fit(run, jb.read_demonstrations(exchanged, problem.mdp)).misfits
    with pytest.raises(jb.InputError, match="repeat needs each episode's decisions in order"):
        jb.evaluate(run, jb.Demonstrations.from_counts(problem.mdp, problem.demos.counts))


SEGMENTS = {"both": TAKE, "none": LEAVE, "low": [("low", "take")], "high": [("high", "take")]}
JUDGED = [("both", "none"), ("high", "low"), ("low", "high"), ("both", "none"), ("low", "none", True), ("high", "none")]
JUDGES = ["ann", "ann", "bob", "bob", "cy", "cy"]


def log_judgements(judge, weights):
    """[judgements, ...], from a weight for each."""

    def score(name, weight):
        paid = [weight * WORTH[state] * (action == "take") for state, action in SEGMENTS[name]]
        best = [np.maximum(weight, 0) * WORTH[state] * (judge == "regret") for state, _ in SEGMENTS[name]]
        return sum(0.9**time * (one - other) for time, (one, other) in enumerate(zip(paid, best, strict=True)))

    leads = [score(one[0], weight) - score(one[1], weight) for one, weight in zip(JUDGED, weights, strict=True)]
    ties = [len(one) == 3 for one in JUDGED]
    return np.array([(log_expit(x) + log_expit(-x if tie else x)) / 2 for x, tie in zip(leads, ties, strict=True)])


def judging(judge="return", judged=JUDGED, subjects=None, demos=None):
    mdp, features = shop()
    preferences = jb.Preferences.from_episodes(mdp, SEGMENTS, judged, subjects=subjects)
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,1", preferences=preferences, judge=judge)


@pytest.mark.parametrize("with_demos", [False, True])
def test_the_two_judges_match_exact_leave_one_out(with_demos):
    problem, table = shoppers(VISITS[: 3 * with_demos], vary="none")
    grid, runs, terms = np.linspace(-6, 6, 2401), {}, {}
    for judge, order in (("return", 1), ("regret", -1)):
        logs = np.vstack([*log_terms(table, {"ann": grid}), log_judgements(judge, [grid] * 6)])
        terms[judge], draws = exact(-(grid**2) / 2, logs, [grid])
        runs[judge] = run_of(judging(judge, JUDGED[::order], demos=problem.demos if with_demos else None), draws)
    assert_compared(jb.compare(runs), terms, [*table["episode"], *range(10, 16)])
    fewer = dataclasses.replace(runs["return"], problem=judging(judged=JUDGED[1:], demos=runs["return"].problem.demos))
    with pytest.raises(jb.InputError, match=r"runs '1' and '0' .* segment 'both' .* 1 in the first and 2 in"):
        jb.compare([runs["return"], fewer])


def test_judgements_are_scored_by_their_judges_own_draws():
    problem = judging("regret", subjects=JUDGES)
    draws = np.random.default_rng(0).normal([0, 9, 2, -1, 1], 0.3, (400, 5))
    run = run_of(problem, draws)
    terms = log_judgements("regret", draws[:, [2, 2, 3, 3, 4, 4]].T)
    bits = np.log2(np.exp(terms).mean(axis=1))
    scores = jb.evaluate(run, preferences=problem.preferences)
    # Taking is never regretted by those who like it, so Ann's second is a toss-up. Bob's "both" is the one miss.
    assert scores == pytest.approx({"preference_bits": bits.mean(), "chance_bits": -1, "share_right": 3.5 / 5})
    assert scores.by_subject["preference_bits"].tolist() == pytest.approx(bits.reshape(3, 2).mean(axis=1))
    check = jb.check_fit(run)
    assert check.preference_bits == pytest.approx(bits.mean()) and "decision" not in str(check) and not check.misfits
    tree = jb.to_arviz(run)
    np.testing.assert_allclose(tree.log_likelihood["preference"].values.reshape(400, 6), terms.T, atol=1e-7)
    assert tree.observed_data["preference"].values.tolist() == [1, 1, 1, 1, 0.5, 1]
    won = tree.posterior_predictive["preference"].values.mean(axis=(0, 1))
    assert won[3:5] == pytest.approx([2 ** bits[3], expit(draws[:, 4] * 2.3).mean()], abs=0.1)


def test_judgements_that_a_coin_predicts_better_are_a_misfit():
    run = run_of(judging(judged=[("none", "both")] * 50), np.ones((2, 1)))
    assert "worse than chance. It loses 2.5 bits a judgement" in str(jb.check_fit(run))
    with pytest.raises(jb.InputError, match="no judge"):
        jb.evaluate(rivals()[1]["pooled"][0], preferences=run.problem.preferences)


def test_evaluate_reads_preferences_and_writes_scores_by_subject(jbirl, tmp_path, monkeypatch):  # noqa: F811
    problem = judging(subjects=JUDGES, demos=shoppers(VISITS)[0].demos)
    monkeypatch.setattr(jb, "load_run", lambda *_, **__: run_of(problem, np.tile([0.0, 1, 2, -1, 1], (2, 1))))
    files = {
        "new.csv": "who,state,action / ann,low,take / ann,low,fly / bob,high,take",
        "judged.csv": "who,better,worse / cy,a,b / dee,a,b",
        "segments.csv": "episode,state,action / a,high,take / b,high,leave",
        "nameless.csv": "state,action / low,take",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace(" / ", "\n"))
    line = "evaluate run --demos new.csv --preferences judged.csv --segments segments.csv --column subject=who --out to"
    assert jbirl(line)[0] == 2 and not (tmp_path / "to").exists()
    status, output = jbirl(f"{line} --skip-invalid")
    print(output)
    assert (status, "Fitted subjects: 3" in output, "New subjects: 1" in output) == (0, True, True)
    bits, found = np.log2(expit([1, -2])), metrics("to/evaluation.csv")
    assert [found["model_bits"], found["model_bits_se"]] == pytest.approx([bits.mean(), np.ptp(bits) / 2])
    table = pd.read_csv("to/evaluation_by_subject.csv", index_col="subject")
    assert table.loc["cy", ["decisions", "judgements", "preference_bits"]].tolist() == pytest.approx(
        [0, 1, np.log2(expit(2))]
    )
    assert len(pd.read_csv("to/evaluation_skipped.csv")) == 1
    assert jbirl("evaluate run --demos nameless.csv --out to")[0] == 0
    assert pd.read_csv("to/evaluation_by_subject.csv").empty
    for options, cause in [
        ("", "give what to score"),
        ("--preferences judged.csv", "go together"),
        ("--demos nameless.csv --column task=maze", "no file has a column 'maze'"),
    ]:
        status, output = jbirl(f"evaluate run {options}")
        assert (status, cause in output) == (2, True)


@pytest.mark.parametrize(("draws", "efficiency"), [(100, 1.0), (3000, 0.4)])
def test_pareto_smoothing_is_that_of_arviz(draws, efficiency):
    rng = np.random.default_rng(0)
    terms = -np.vstack([rng.exponential([[0.1], [0.6], [1.5]], (3, draws)), rng.normal(9, [[0.3], [2]], (2, draws))])
    elpd, shape = pareto.left_out(terms, efficiency, 0.0)
    for row, own in enumerate(terms):
        log_weights, k = array_stats.psislw(own, r_eff=efficiency)
        assert (elpd[row], shape[row]) == pytest.approx((logsumexp(log_weights + own), float(k)), abs=1e-6)


def test_priors_are_checked_for_the_population_within_its_natural_limits():
    mdp, rng = FERRY, np.random.default_rng(0)
    features, expert = jb.Features(np.eye(3)[:, :1], ["calm"]), jb.Boltzmann(repeat="uniform:-2,2")
    demos = jb.read_demonstrations(walks(0.0), mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,1", expert=expert, vary=["calm", "repeat"])
    assert problem.parameters[:5] == ("calm", "repeat", "sd(calm)", "sd(repeat)", "cor(calm,repeat)")
    small = rng.exponential(0.02, (4000, 4))
    head = np.column_stack([rng.normal(1, 0.1, 4000), small[:, 0] - 2, small[:, 1], 6 + small[:, 2], 1 - small[:, 3]])
    checks = jb.check_priors(run_of(problem, np.hstack([head, rng.normal(40, 1, (4000, 6))])))
    assert checks == ((), ("repeat",), ("sd(repeat)",))
