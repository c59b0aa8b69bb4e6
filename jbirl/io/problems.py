"""A problem as groups of a saved run, and back. Each of its parts writes itself."""

from __future__ import annotations

import json
from typing import Any

import xarray as xr

from jbirl.io.netcdf import Groups
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.experts import Expert
from jbirl.model.parameters import loaded_setting, saved_setting
from jbirl.model.preferences import Preferences
from jbirl.model.prior_text import prior_from_dataset, prior_to_dataset
from jbirl.model.problem import Problem
from jbirl.model.rewards import reward_from_dataset, reward_to_dataset
from jbirl.subjects.covariates import Covariates
from jbirl.tasks.demonstrations import TaskDemonstrations
from jbirl.tasks.problem import TaskProblem
from jbirl.tasks.table import TaskTable
from jbirl.tasks.tasks import Tasks


def problem_groups(problem: Problem) -> Groups:
    """The parts of the `model` are left out together if one cannot be written down."""
    groups = {"world": problem.mdp.to_dataset(), "observed_data": problem.demos.to_dataset()}
    if problem.preferences is not None:
        groups["preferences"] = problem.preferences.to_dataset()
    facts = {"discount": saved_setting(problem.discount), "judge_alpha": saved_setting(problem.judge_alpha)}
    parts = _reward_dataset(problem.pooled), prior_to_dataset(problem.prior), problem.expert.to_dataset()
    saved, dynamics = [part for part in parts if part is not None], problem.dynamics
    has_function = dynamics is not None and not (dynamics.beliefs is None and dynamics.is_whole)
    if None not in facts.values() and len(saved) == len(parts) and not has_function:
        groups["model"] = xr.merge(saved, combine_attrs="no_conflicts").assign_attrs(facts, judge=problem.judge)
    if problem.pooled is not problem:
        groups["population"] = _population_dataset(problem.model)
    return groups


def problem_from(groups: Groups) -> Problem | None:
    if "model" not in groups:
        return None
    world, observed, model = groups["world"], groups["observed_data"], groups["model"]
    mdp: Any
    demos: Any
    reward: Any
    reward, reward_on = reward_from_dataset(model)
    if "task" in world.coords:
        mdp = Tasks.from_dataset(world)
        demos = TaskDemonstrations.from_dataset(observed, mdp)
        reward = TaskTable.from_dataset(model, "features", mdp.states, mdp.actions)
    else:
        mdp = MDP.from_dataset(world)
        demos = Demonstrations.from_dataset(observed, mdp)
    more: dict[str, Any] = _population_from(groups["population"]) if "population" in groups else {"vary": "none"}
    if "preferences" in groups:
        more["preferences"] = Preferences.from_dataset(groups["preferences"], mdp)
        more |= {"judge": model.attrs["judge"], "judge_alpha": loaded_setting(model.attrs["judge_alpha"])}
    return Problem(
        mdp,
        demos,
        **more,
        prior=prior_from_dataset(model),
        expert=Expert.from_dataset(model),
        reward=reward,
        reward_on=reward_on,
        discount=loaded_setting(model.attrs["discount"]),
    )


def _reward_dataset(pooled: Problem) -> xr.Dataset | None:
    if isinstance(pooled, TaskProblem) and isinstance(pooled.reward, TaskTable):
        return pooled.payments.table.to_dataset("features").assign_attrs(reward_on=pooled.reward_on)
    return reward_to_dataset(pooled.reward, pooled.reward_on)


def _population_dataset(model: dict[str, Any]) -> xr.Dataset:
    attrs = {"choices": json.dumps({name: model[name] for name in ("vary", "population")})}
    if (covariates := model["covariates"]) is None:
        return xr.Dataset(attrs=attrs)
    return covariates.to_dataset().assign_attrs(attrs)


def _population_from(saved: xr.Dataset) -> dict[str, Any]:
    arguments = json.loads(saved.attrs["choices"])
    if "subject" not in saved:
        return arguments
    return arguments | {"covariates": Covariates.from_dataset(saved)}
