"""The draws under their names, as a saved run and ArviZ hold them."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import xarray as xr

from jbirl.posterior import Posterior

BY_DRAW = "chain", "draw"
# The variables that follow `reward` and the settings in θ, with their own dimensions.
LATER = {
    "shifts": ("shift",),
    "walks": ("walk",),
    "beliefs": ("belief",),
    "probabilities": ("transition",),
    "population": ("population_parameter",),
    "by_subject": ("subject", "varying"),
}


def variable_of(setting: str) -> str:
    """A setting may be named after a column, and in netCDF a slash would make a path."""
    return setting.replace("/", "\N{DIVISION SLASH}")


def named_draws(posterior: Posterior) -> xr.Dataset:
    draws, names, sections = posterior.draws, posterior.parameters.to_array(), posterior.sections
    labels = dict(zip(BY_DRAW, map(np.arange, draws.shape), strict=False))
    variables: dict[str, Any] = {}
    for name, (dimension, *_) in ({"reward": ("parameter",)} | LATER).items():
        if name != "by_subject" and len(own := names[posterior.part(name)]):
            variables[name], labels[dimension] = ((*BY_DRAW, dimension), draws[..., posterior.part(name)]), own
    for index, name in enumerate(posterior.expert_parameters, posterior.part("settings").start):
        variables[variable_of(name)] = BY_DRAW, draws[..., index]
    if sections.subjects:
        variables["by_subject"] = (*BY_DRAW, *LATER["by_subject"]), posterior.subject_draws
        labels |= {"subject": sections.subjects.to_array(), "varying": sections.varying.to_array()}
    return xr.Dataset(variables, labels, {"settings": json.dumps(posterior.expert_parameters), "types": sections.types})
