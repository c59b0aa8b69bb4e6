"""A problem as groups of a saved run, and back. Code is never saved: an agent of the user's own is only named."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from jbirl.data.conditions import Condition
from jbirl.data.covariates import Covariates
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.io.netcdf import Groups
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent
from jbirl.model.agents.planners import EXPERTS
from jbirl.model.descriptions import built_in_name
from jbirl.model.parameters.prior_text import written_down, written_priors
from jbirl.model.reward_priors import inputs_to_dataset, with_saved_inputs
from jbirl.model.rewards import reward_from_dataset, reward_to_dataset
from jbirl.problem import Problem


def problem_groups(problem: Problem) -> Groups:
    """The group `model` is left out if some part of it cannot be written down."""
    groups = {"world": problem.mdp.to_dataset(), "observed_data": problem.demos.to_dataset()}
    if problem.preferences is not None:
        groups["preferences"] = problem.preferences.to_dataset()
    if problem.pooled is not problem:
        types = {"types": problem.types, "type_by": problem.type_by}
        choices = json.dumps({"vary": problem.vary, "population": problem.correlation, **types})
        covariates = xr.Dataset() if problem.covariates is None else problem.covariates.to_dataset()
        groups["population"] = covariates.assign_attrs(choices=choices)
    return groups if (model := _model_group(problem)) is None else groups | {"model": model}


def own_agent(groups: Groups) -> str | None:
    """The name of the user's agent, where that is all that the saved model lacks."""
    return groups["model"].attrs.get("own_agent") if "model" in groups else None


def problem_from(groups: Groups, agents: Sequence[Agent] = ()) -> Problem | None:
    """None for a model that was not saved, or whose agent is the user's own and is not among `agents`."""
    if "model" not in groups:
        return None
    world, observed, model = groups["world"], groups["observed_data"], groups["model"]
    known = [EXPERTS[model.attrs["expert"]]()] if (name := own_agent(groups)) is None else agents
    if (agent := next((one for one in known if name in (None, one.name)), None)) is None:
        return None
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
    settings, prior = json.loads(model.attrs["settings"]), json.loads(model.attrs["prior"])
    more: dict[str, Any] = {"vary": "none", "discount": settings["discount"]}
    if (population := groups.get("population")) is not None:
        more |= json.loads(population.attrs["choices"])
        more |= {"covariates": Covariates.from_dataset(population)} if "subject" in population else {}
    if "preferences" in groups:
        more["preferences"] = Preferences.from_dataset(groups["preferences"], mdp)
        more |= {"judge": model.attrs["judge"], "judge_alpha": settings["judge_alpha"]}
    more["within"] = tuple(Condition(*one) for one in json.loads(model.attrs.get("conditions", "[]")))
    expert = agent.at({name: agent.declared[name].default for name in agent.optional} | settings)
    expert = expert.with_settings(**json.loads(model.attrs.get("options", "{}")))
    prior = with_saved_inputs(dict(prior), model) if isinstance(prior, list) else prior
    return Problem(mdp, demos, prior=prior, expert=expert, reward=reward, reward_on=reward_on, **more)


def _model_group(problem: Problem) -> xr.Dataset | None:
    dynamics, prior = problem.dynamics, problem.prior
    given = problem.expert.settings | {"discount": problem.discount, "judge_alpha": problem.judge_alpha}
    settings = {name: written_down(one) for name, one in given.items()}
    priors = list(written_priors(prior).items())
    reward: xr.Dataset | None
    if isinstance(problem.reward, TaskTable):
        reward = problem.payments.table.to_dataset("features").assign_attrs(reward_on=problem.reward_on)
    else:
        reward = reward_to_dataset(problem.reward, problem.reward_on)
    has_function = dynamics is not None and not (dynamics.beliefs is None and dynamics.is_whole)
    if reward is None or has_function or problem.evidence or None in (*settings.values(), *dict(priors).values()):
        return None
    agent = {"expert": name} if (name := built_in_name(problem)) else {"own_agent": problem.expert.name}
    agent["conditions"] = json.dumps(problem.conditions)
    agent["options"] = json.dumps(problem.expert.options)
    written = priors if isinstance(prior, Mapping) or len(priors) > 1 else priors[0][1]
    reward = reward.assign(inputs_to_dataset(prior).data_vars)
    return reward.assign_attrs(agent, settings=json.dumps(settings), prior=json.dumps(written), judge=problem.judge)
