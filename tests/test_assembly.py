"""Several kinds of data must name their subjects, tasks and steps alike."""

import models
import pandas as pd
import pytest

import jbirl as jb


def rating(**columns):
    return models.Ratings({"state": ["hall"], "rating": [-1.0]} | {name: [one] for name, one in columns.items()})


def test_evidence_in_a_task_without_a_world_is_refused():
    mdp = jb.read_mdp(pd.concat([models.TRANSITIONS.assign(task=name) for name in ("flat", "steep")]), 0.9)
    with pytest.raises(jb.InputError, match=r"unknown task 'wet'.*no world"):
        jb.Problem(mdp, evidence=rating(task="wet"))
    (kept,) = jb.Problem(mdp, evidence=rating(task="flat")).in_one_world.evidence
    assert len(kept) == 1


@pytest.mark.parametrize("columns", [{"subject": "al", "task": "flat"}, {"subject": "Al", "task": "Flat"}])
def test_lookalikes_in_other_evidence_are_refused(columns):
    with pytest.raises(jb.InputError, match="Ratings and demonstrations"):
        models.study(models.IN_TASKS, evidence=rating(**columns))


def test_all_steps_count_from_the_first_of_the_demonstrations():
    log = models.walks(models.TRANSITIONS)
    later = log.assign(step=log.step + 1)
    problem = models.study(horizon=6, rows=lambda _: later, evidence=rating(step=1))
    assert problem.evidence[0].observations(problem.places).rows["state"] == problem.mdp.states.index("hall")
    some = jb.read_demonstrations(later[later.step == 3], problem.mdp)
    assert set(problem.with_demos(some).demos.table.time) == {2}


def test_a_prior_for_a_judge_needs_preferences():
    with pytest.raises(jb.InputError, match="no preferences"):
        models.study(prior={"judge_alpha": 3})
