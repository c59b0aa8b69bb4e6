"""A `Problem` as groups of a run file, and back."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from jbirl.io.groups import Group
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP, Transitions
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.experts import EXPERTS
from jbirl.model.priors import as_text, portable
from jbirl.model.problem import Problem
from jbirl.model.rewards import Features


def problem_groups(problem: Problem) -> dict[str, Group]:
    """The world and the counts, and the model too if it can be written down."""
    mdp, demos = problem.mdp, problem.demos
    world = Group({"state": ("state", mdp.states), "action": ("action", mdp.actions)}, {"discount": mdp.discount})
    for name, column in mdp.transitions._asdict().items():
        world.variables[f"transition_{name}"] = ("transition", column)
    if mdp.layout is not None:
        world.variables |= {"row": ("state", mdp.layout[:, 0]), "column": ("state", mdp.layout[:, 1])}
    labels = {name: world.variables[name] for name in ("state", "action")}
    observed = Group({**labels, "counts": ("state action", demos.counts)}, {"episodes": demos.n_episodes})
    groups = {"world": world, "observed_data": observed}
    if not problem.is_portable:
        return groups

    expert, prior = problem.expert, portable(problem.prior)
    settings: dict[str, Any] = {
        name: as_text(getattr(expert, name)) if name in problem.expert_parameters else expert.number(name)
        for name in ("alpha", "lapse")
    }
    settings |= {"expert": expert.name, "reward_on": problem.reward_on}
    settings["prior"] = json.dumps(list(prior.items()) if isinstance(prior, dict) else prior)
    groups["model"] = Group({}, settings)
    if isinstance(problem.reward, Features):
        values, names = problem.reward.values, problem.reward.names
        dimensions = "state feature" if values.ndim == 2 else "state action feature"
        groups["model"].variables.update(feature=("feature", names), features=(dimensions, values))
    return groups


def problem_from(groups: dict[str, Group]) -> Problem | None:
    if "model" not in groups:
        return None
    world, observed, model = groups["world"], groups["observed_data"], groups["model"]
    mdp = MDP(
        Labels(world["state"]),
        Labels(world["action"]),
        Transitions(*(world[f"transition_{name}"] for name in Transitions._fields)),
        world.attributes["discount"],
        np.column_stack([world["row"], world["column"]]) if "row" in world.variables else None,
    )
    settings = model.attributes
    prior = json.loads(settings["prior"])
    return Problem(
        mdp,
        Demonstrations.from_counts(mdp, observed["counts"], n_episodes=observed.attributes["episodes"]),
        prior=dict(prior) if isinstance(prior, list) else prior,
        expert=EXPERTS[settings["expert"]](settings["alpha"], settings["lapse"]),
        reward=Features(model["features"], model["feature"]) if "features" in model.variables else None,
        reward_on=settings["reward_on"],
    )
