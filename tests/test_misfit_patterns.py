"""What MISFIT finds, what it says of it, and the cure that it names."""

import numpy as np
import pandas as pd
import pytest
from chosen import certain_of, converged_of
from scipy.special import expit, logit

import jbirl as jb
from jbirl.analysis.predictions import expected_counts
from jbirl.analysis.rivals import TRUST, Counted


def rows(text):
    header, *lines = (line.split(",") for line in text.split(" / "))
    return pd.DataFrame(lines, columns=header)


ONCE = jb.read_mdp(rows("state,action,next_state,probability / s,A,end,1 / s,B,end,1"), 0.9)
AGAIN = jb.read_mdp(rows("state,action,next_state,probability / s,A,s,1 / s,B,s,1"), 0.0)


def chooser(mdp, takes_a, **model):
    """`takes_a` is [subjects, episodes, steps], and the one weight is the logit of A."""
    subject, episode, step = np.indices(takes_a.shape).reshape(3, -1)
    table = pd.DataFrame({"subject": subject, "episode": episode, "step": step, "state": "s"})
    table["action"] = np.where(takes_a.ravel(), "A", "B")
    demos = jb.read_demonstrations(table.drop(columns=["subject"] * (len(takes_a) == 1)), mdp)
    features = jb.read_features(rows("state,action,a / s,A,1 / s,B,0"), mdp)
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,2", **model)


def fitted(mdp, takes_a, **model):
    return certain_of(chooser(mdp, takes_a, vary="none", **model), [logit(takes_a.mean())])


def coins(chances, *shape):
    return np.random.default_rng(0).random(shape) < chances


def sticky(stay, *shape):
    return np.cumsum(~coins(np.where(np.arange(shape[-1]), stay, 0.5), *shape), axis=-1) % 2 == 1


def test_the_evidence_is_that_of_predicting_one_decision_at_a_time():
    group, outcome, chances = (
        np.array([0, 1, 0, 0, 2, 1, 0]),
        np.array([0, 2, 0, 1, 1, 2, 0]),
        np.array([0.2, 0.5, 0.3]),
    )
    ratios = np.ones(len(TRUST))
    for row, chance in enumerate(chances[outcome]):
        earlier = outcome[:row][group[:row] == group[row]]
        ratios *= (TRUST * chance + np.sum(earlier == outcome[row])) / (TRUST + len(earlier)) / chance
    assert Counted.of(group, outcome, np.ones(7)).evidence(chances[outcome]) == pytest.approx(np.log(ratios.mean()))


@pytest.mark.parametrize(("mdp", "steps"), [(ONCE, 1), (AGAIN, 10)])
def test_a_change_of_mind_is_an_error_in_time(mdp, steps):
    check = jb.check_fit(fitted(mdp, coins(np.repeat([0.9, 0.1], 200)[:, None], 1, 400, steps)))
    (finding,) = check.findings
    assert check.model_bits > check.counting_bits and "depend on time" in finding and "at state 's'" in finding
    assert "periods" in check.cures[0] and "repeat" not in check.warning() and "worse" not in check.warning()


def test_a_change_within_episodes_points_to_a_horizon():
    check = jb.check_fit(fitted(AGAIN, coins(np.array([0.6] * 5 + [0.1]), 1, 200, 6)))
    assert "in decision 6 of an episode" in check.findings[0] and "horizon" in check.cures[0]


def test_a_habit_is_named_with_its_size_and_goes_when_it_is_modelled():
    takes_a = sticky(0.9, 1, 40, 100)
    with jb.options_as_flags():
        check = jb.check_fit(fitted(AGAIN, takes_a))
    repeats = np.sum(takes_a[..., 1:] == takes_a[..., :-1])
    assert check.cures == ("a habit, --repeat normal:0,2",) and f"the data have {repeats:,}." in check.findings[0]
    # A coin that repeats 9 times in 10 has 0.47 bits, where the model has 1.
    assert float(check.findings[0].split("gains ")[1].split()[0]) == pytest.approx(0.53, abs=0.04)
    assert not jb.check_fit(fitted(AGAIN, takes_a, expert=jb.Boltzmann(repeat=logit(0.9)))).misfits


def test_a_habit_comes_first_where_it_explains_the_errors_by_state():
    # The state is the last choice, as in a bandit whose states are its histories, and no feature is of repeating.
    mdp = jb.read_mdp(rows("state,action,next_state,probability / A,A,A,1 / A,B,B,1 / B,A,A,1 / B,B,B,1"), 0.0)
    choices = np.where(sticky(0.9, 2001), "A", "B")
    demos = jb.Demonstrations.from_arrays(mdp, choices[:-1], choices[1:], episodes=np.arange(2000) // 100)
    check = jb.check_fit(certain_of(jb.Problem(mdp, demos), [0, 0]))
    assert check.counting_bits - check.model_bits > 0.45 and check.cures[0] == 'a habit, repeat="normal:0,2"'


def test_a_liking_for_an_action_is_not_taken_for_a_habit_or_for_time():
    check = jb.check_fit(certain_of(chooser(AGAIN, coins(0.9, 1, 40, 100)), [0.0]))
    assert check.cures == ("features that tell these choices apart, or a wider prior",)


def test_choices_that_the_model_rules_out_point_to_lapses():
    check = jb.check_fit(certain_of(chooser(ONCE, coins(0.95, 1, 400, 1)), [12.0]))
    assert check.cures[0].startswith("a lapse rate")


def test_written_out_counts_are_no_history():
    takes_a = np.arange(400).reshape(1, 400, 1) < 280
    listed = jb.Demonstrations.from_arrays(AGAIN, ["s"] * 400, np.where(takes_a.ravel(), "A", "B"))
    assert not jb.check_fit(fitted(ONCE, takes_a)).misfits
    assert not jb.check_fit(certain_of(chooser(AGAIN, takes_a).with_demos(listed), [logit(0.7)])).misfits


def test_counting_by_subject_shows_that_pooled_subjects_differ():
    chances = np.linspace(0.2, 0.8, 10)
    takes_a = coins(chances[:, None, None], 10, 10, 10)
    check, own = jb.check_fit(fitted(AGAIN, takes_a)), takes_a.sum(axis=(1, 2))
    counts = np.array([own, 100 - own])
    assert check.subject_counting_bits == pytest.approx((counts * np.log2((counts - 0.5) / 100)).sum() / 1000)
    assert len(check.cures) == 1 and check.cures[0].startswith("letting the subjects vary")
    assert not jb.check_fit(certain_of(chooser(AGAIN, takes_a), [0, 1, *logit(chances)])).misfits
    # A hierarchy that holds them all at the typical value is beaten in the same way.
    assert "Counting by subject" in jb.check_fit(certain_of(chooser(AGAIN, takes_a), [0, 1, *[0] * 10])).findings[0]


def test_new_subjects_who_differ_as_the_population_says_are_no_misfit():
    rng = np.random.default_rng(1)
    problem = chooser(AGAIN, coins(0.5, 2, 2, 2))
    posterior = converged_of(problem, np.tile([0, 1.5, 0, 0], (2, 500, 1)))
    table = jb.demonstrations_table(chooser(AGAIN, coins(expit(rng.normal(0, 1.5, (40, 1, 1))), 40, 5, 40)).demos)
    new = table.assign(subject="new" + table["subject"].astype(str))
    for held_out in (new, new.assign(episode=np.arange(len(new)) // 40).drop(columns="subject")):
        assert not jb.check_fit(posterior, jb.read_demonstrations(held_out, AGAIN)).misfits


def test_learners_of_the_two_step_task_are_no_planners():
    moves = "start,L,red,.7 / start,L,blue,.3 / start,R,red,.3 / start,R,blue,.7"
    ends = " / ".join(f"{state},{action},end,1" for state in ("red", "blue") for action in "LR")
    mdp, rng = jb.read_mdp(rows(f"state,action,next_state,probability / {moves} / {ends}"), 1), np.random.default_rng(0)
    log = []
    for subject in range(30):
        q, prizes = np.full((3, 2), 0.5), rng.uniform(0.25, 0.75, (3, 2))
        for trial in range(200):
            first = int(rng.random() < expit(4 * np.diff(q[0])[0]))
            state = 1 + (first if rng.random() < 0.7 else 1 - first)
            second = int(rng.random() < expit(4 * np.diff(q[state])[0]))
            taken = [0, state], [first, second]
            q[taken] += 0.4 * ((rng.random() < prizes[state, second]) - q[taken])
            prizes = np.clip(prizes + rng.normal(0, 0.025, (3, 2)), 0.25, 0.75)
            log += [(subject, trial, 0, "start", "LR"[first]), (subject, trial, 1, mdp.states[state], "LR"[second])]
    log = pd.DataFrame(log, columns=["subject", "episode", "step", "state", "action"])
    features = np.zeros((4, 2, 1))
    features[1:3, 1] = 1
    problem = jb.Problem(mdp, jb.read_demonstrations(log, mdp), reward=jb.Features(features), prior="normal:0,2")
    own = logit(log[log["step"] == 1].groupby("subject")["action"].agg(lambda actions: (actions == "R").mean()))
    warning = jb.check_fit(certain_of(problem, [0, 1, *own])).warning()
    assert "Its errors depend on" in warning and "if they learn" in warning


def many_tasks(horizon=None):
    """The model is right in 300 tasks with a few decisions each, and wrong in one."""
    rng, chances = np.random.default_rng(0), np.append(np.resize([0.02, 0.98], 300), 0.02)
    task = np.append(np.arange(300).repeat(4), [300] * 30)
    takes_a = rng.random(len(task)) < np.append(chances[:-1], 0.5)[task]
    table = pd.DataFrame({"task": task + 105, "episode": range(len(task)), "state": "65"})
    mdp = jb.read_mdp(rows("state,action,next_state,probability / 65,A,end,1 / 65,B,end,1"), 0.9, horizon=horizon)
    demos = jb.read_demonstrations(table.assign(action=np.where(takes_a, "A", "B")), mdp)
    features = pd.DataFrame({"task": np.arange(301) + 105, "state": "65", "action": "A", "a": logit(chances)})
    features = jb.read_features(pd.concat([features, features.assign(action="B", a=0.0)]), demos.mdp)
    return certain_of(jb.Problem(mdp, demos, reward=features, prior="normal:0,2"), [1.0]), takes_a[-30:].sum()


@pytest.mark.parametrize(("horizon", "step"), [(None, ""), (2, " (step 0)")])
def test_one_state_off_is_said_to_be_one_state_in_the_users_labels(horizon, step):
    posterior, taken = many_tasks(horizon)
    check = jb.check_fit(posterior)
    assert check.is_local and "overall it predicts better than counting" in check.warning()
    assert check.findings == (
        f"At state '65' in task '405'{step} it expects action 'A' 0.6 times, and the data have {taken}. "
        "That state has 30 of the 1,230 decisions. States so far off: 1 of the 301 with decisions.",
    )
    assert expected_counts(posterior).set_index(["task", "state", "outcome"])["observed"]["405", "65", "A"] == taken
    observed = jb.to_arviz(posterior).observed_data
    assert set(observed["state"].values) == {"65"} and np.sum(observed["task"].values == "405") == 30


def test_evaluate_quotes_the_scored_counts(command, tmp_path, monkeypatch):
    posterior = certain_of(chooser(ONCE, np.arange(1000).reshape(1, -1, 1) < 777), [-2.0])
    monkeypatch.setattr(jb, "load_run", lambda *_, **__: posterior)
    for taken, is_off in ((88, True), (12, False)):
        (tmp_path / "new.csv").write_text(f"state,action,count\ns,A,{taken}\ns,B,{100 - taken}\n")
        status, output = command("evaluate run --demos new.csv --out scores")
        assert (status, "MISFIT" in output, "777" in output) == (0, True, False)
        assert (f"12 times, and the data have {taken}." in output) == is_off


def test_the_mice_depend_on_where_they_came_from(reference_data):
    mdp = jb.read_mdp(reference_data / "mouse" / "transitions.csv", 0.95)
    problem = jb.Problem(mdp, jb.read_demonstrations(reference_data / "mouse" / "demos.csv", mdp), expert=jb.MaxEnt())
    mean = pd.read_csv(reference_data / "mouse" / "reference.csv", index_col=0)["mean"].rename(str)
    with jb.options_as_flags():
        warning = jb.check_fit(certain_of(problem, mean[list(problem.parameters)].to_numpy())).warning()
    assert warning.startswith("MISFIT") and "depend on the last choice" in warning and "--repeat" in warning


@pytest.mark.slow
@pytest.mark.parametrize("subjects", [1, 8])
def test_a_right_model_raises_at_most_5_alarms_in_100(subjects):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        # At the true weights, which is harder on the checks than fitted ones are.
        weights = rng.normal(size=subjects)
        problem = chooser(AGAIN, rng.random((subjects, 8, 25)) < expit(weights)[:, None, None])
        alarms += jb.check_fit(certain_of(problem, [0, 1, *weights] if subjects > 1 else weights)).misfits
    assert alarms <= 5
