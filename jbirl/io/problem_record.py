"""A `Problem` as groups of a run file, and back."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import xarray as xr

from jbirl.io.netcdf import Groups
from jbirl.labels import Labels
from jbirl.mdp.mdp import MDP
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.experts import EXPERTS
from jbirl.model.prior_text import as_text, portable
from jbirl.model.problem import Problem
from jbirl.model.rewards import Features


def problem_groups(problem: Problem) -> Groups:
    """The world and the counts, and the model too if it can be written down."""
    groups = {"world": problem.mdp.to_dataset(), "observed_data": problem.demos.to_dataset()}
    if not problem.is_portable:
        return groups

    expert, prior = problem.expert, portable(problem.prior)
    settings: dict[str, Any] = {
        name: as_text(getattr(expert, name)) if name in problem.expert_parameters else expert.number(name)
        for name in ("alpha", "lapse")
    }
    settings |= {"expert": expert.name, "reward_on": problem.reward_on}
    settings["prior"] = json.dumps(list(prior.items()) if isinstance(prior, dict) else prior)
    groups["model"] = xr.Dataset(attrs=settings)
    if isinstance(problem.reward, Features):
        values, names = problem.reward.values, problem.reward.names
        dimensions = ("state", "feature") if values.ndim == 2 else ("state", "action", "feature")
        groups["model"].update({"feature": names.to_array(), "features": (dimensions, values)})
    return groups


def problem_from(groups: Groups) -> Problem | None:
    if "model" not in groups:
        return None
    mdp, model = MDP.from_dataset(groups["world"]), groups["model"]
    settings = model.attrs
    prior = json.loads(settings["prior"])
    return Problem(
        mdp,
        Demonstrations.from_dataset(groups["observed_data"], mdp),
        prior=dict(prior) if isinstance(prior, list) else prior,
        expert=EXPERTS[settings["expert"]](*(np.asarray(settings[name]).item() for name in ("alpha", "lapse"))),
        reward=Features(model["features"].values, Labels(model["feature"].values.tolist()))
        if "features" in model.variables
        else None,
        reward_on=settings["reward_on"],
    )
