"""A run's draws in another world, in which to score decisions that were made there."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from jbirl.analysis.whatif.worlds import in_other_world, without_data
from jbirl.core.errors import InputError
from jbirl.inference.diagnostics import Diagnostics
from jbirl.io.columns import Columns, Renamed
from jbirl.posterior import Posterior


def transfer(posterior: Posterior, mdp: Any = None, features: Any = None, *, columns: Renamed = None) -> Posterior:
    """The same draws in another world, or with other `features`, which are given as to `predict`.

    It is for `evaluate` and `check_fit`, with demonstrations that were read for its `problem.mdp`. The fitted ones
    are left behind, so the counting baseline has nothing to count.
    """
    posterior.require_converged()
    whole = posterior.require_problem()
    if whole.types:
        raise InputError("a run with types cannot be scored in another world; `predict` does take one")
    moved = in_other_world(without_data(whole.in_tasks), mdp, features, [], Columns.of(columns))
    if whole.hierarchy is not None:
        if moved.parameters != whole.pooled.parameters:
            name = next(name for name in whole.pooled.parameters if name not in moved.parameters)
            raise InputError(f"a run with subjects cannot be scored in a world to which {name} does not carry over")
        # The population stays that of the fitted subjects, though their decisions are not in this world.
        problem = copy.copy(moved)
        vars(problem).update(pooled=moved, hierarchy=whole.hierarchy, subjects=whole.subjects)
        return dataclasses.replace(posterior, problem=problem)
    kept = [*map(whole.parameters.find, moved.parameters)]
    return dataclasses.replace(
        posterior,
        parameters=moved.parameters,
        expert_parameters=moved.expert_parameters,
        diagnostics=Diagnostics(*(part[kept] for part in posterior.diagnostics)),
        prior_sd=posterior.prior_sd[kept],
        checkpoint=dataclasses.replace(posterior.checkpoint, draws=posterior.draws[..., kept]),
        problem=moved,
        sections=moved.sections,
    )
