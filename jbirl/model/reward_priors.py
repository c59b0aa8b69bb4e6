"""What a user says of the reward's prior, as the prior and the reward of a model.

Text such as `shrink:1` becomes a `Prior`, a prior that reads inputs takes the features, and `per_state` adds to them.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels, as_label
from jbirl.core.wording import either
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import GRID, POINTS, Tasks
from jbirl.model.parameters.inputs import Inputs
from jbirl.model.parameters.learned_prior import Prior
from jbirl.model.parameters.prior_text import LEARNED_FORMS, family_of, parse_form
from jbirl.model.per_state import states_paid, with_states
from jbirl.model.rewards import Features

if TYPE_CHECKING:
    import xarray as xr

# Each draw costs a factorisation of a matrix of states × states, and holds such a matrix for each column.
MAX_STATES_WITH_INPUTS, MAX_DIFFERENCES = 2000, 100_000_000


def prior_and_reward(
    world: MDP | Tasks, prior: Any, reward: Any, per_state: Any, on: RewardOn, outcomes: Sequence[str] = ()
) -> tuple[Any, Any]:
    """`outcomes` are further weights, which a learner will add to the reward's."""
    priors: dict[str | None, Any] = {None: prior}
    if isinstance(prior, Mapping):
        priors = {None if name is None else as_label(name): one for name, one in prior.items()}
    if per_state is None:
        if not _learns(priors.get(None)):
            return prior, reward
        learned = _learned(priors[None], by_state=reward is None and not outcomes)
        if learned.reads_inputs and learned.source is None and outcomes:
            raise InputError(f"{_name(learned)} is of a reward for each state, and {outcomes[0]!r} is an outcome")
        if learned.reads_inputs and learned.source is None:
            learned, reward = learned.reading(inputs_of(world, reward, learned)), None
        return priors | {None: learned} if isinstance(prior, Mapping) else learned, reward

    whole, rest = with_states(world, reward, on), priors.pop(None, None)
    weights = *(reward.columns if isinstance(reward, TaskTable) else reward.names), *outcomes
    unnamed = [name for name in weights if name not in priors]
    if rest is None and unnamed:
        raise InputError(f"the weight of {unnamed[0]!r} needs a prior, since only you know its scale")
    if not _learns(per_state):
        rest = _learned(rest, by_state=False) if _learns(rest) else rest
        if getattr(rest, "reads_inputs", False):
            raise InputError(
                f"{_name(rest)} is itself a prior of a reward for each state, and gives features no weights"
            )
        return ({} if rest is None else {None: rest}) | dict.fromkeys(states_paid(world)[0], per_state) | priors, whole
    if _learns(rest):
        raise InputError("only one prior of a model can learn; give the features' weights one such as normal:0,1")
    learned = _learned(per_state, by_state=True)
    learned = learned.reading(inputs_of(world, reward, learned)) if learned.reads_inputs else learned
    return {None: learned} | dict.fromkeys(unnamed, rest) | priors, whole


def _learns(prior: Any) -> bool:
    return isinstance(prior, Prior) or (isinstance(prior, str) and family_of(prior) in LEARNED_FORMS)


def _learned(prior: Any, *, by_state: bool) -> Prior:
    if isinstance(prior, Prior):
        return prior
    form = parse_form(prior, may_learn=True)
    # Each is a file of its name. They load NumPyro, which other priors in text do not wait for.
    module = importlib.import_module(f"jbirl.model.parameters.{form.family}")
    learned = getattr(module, form.family.capitalize()).at_scale(*form.numbers)
    learned.text = str(form)
    return learned.with_defaults(prior_mean=f"normal:0,{form.numbers[0]}" if by_state or learned.reads_inputs else 0.0)


def _name(prior: Prior) -> str:
    return f"the prior {prior.text or prior.name}"


def inputs_of(world: MDP | Tasks, features: Any, prior: Prior) -> Inputs:
    """The states' features, or without them the layout."""
    name, kind = _name(prior), "place in the layout" if features is None else "features"
    limits.require_within(world.n_states, MAX_STATES_WITH_INPUTS, "states", name)
    table = layout_of(world) if features is None else features
    if table is None:
        how = either("features as `reward`, or a world with a layout", "--features FILE or --layout FILE")
        raise InputError(f"{name} needs to know which states are alike: give {how}")
    columns, values = table_by_state(world, table, name)
    for state in np.flatnonzero(~np.isfinite(values).all(axis=1)):
        raise InputError(f"{name} needs the {kind} of state {world.states[state]!r}, in finite numbers")
    limits.require_within(len(values) * values.size, MAX_DIFFERENCES, "states² × columns", name)
    return Inputs(world.states, columns, values, features is not None)


def table_by_state(world: MDP | Tasks, table: Any, name: str) -> tuple[Labels, Float[np.ndarray, "states columns"]]:
    """With NaN for a state that has no row."""
    if not isinstance(table, Features | TaskTable):
        raise InputError(f"{name} is of a reward for each state, so it cannot go with a reward function")
    if table.on_pairs if isinstance(table, TaskTable) else table.values.ndim > 2:
        raise InputError(f"{name} is over states, and these features are on actions; give one row for each state")
    if column := getattr(table, "history", None) or world.history:
        raise InputError(f"{name} is over states, and these features depend on the {column}; give one row for each")
    if isinstance(table, TaskTable):
        columns, values = table.columns, _by_state(table, name)
    else:
        columns, values = table.names, table.in_world(world).values
    if len(values) != world.n_states:
        raise InputError(f"expected features for {world.n_states:,} states, got {len(values):,}")
    return columns, values


def layout_of(world: MDP | Tasks) -> Features | TaskTable | None:
    if isinstance(world, Tasks):
        return world.layout
    if world.layout is not None:
        return Features(np.where(world.layout < 0, np.nan, world.layout), GRID)
    return None if world.points is None else Features(world.points, POINTS)


def _by_state(table: TaskTable, name: str) -> np.ndarray:
    values = np.full((len(table.states), len(table.columns)), np.nan)
    values[table.state] = table.values
    for row in np.flatnonzero(
        (values[table.state] != table.values).any(axis=1) & np.isfinite(table.values).all(axis=1)
    ):
        raise InputError(
            f"{name} gives a state one reward in all tasks, and the row of {table.states[table.state[row]]!r} "
            "is not the same in all; give the states of each task labels of their own"
        )
    return values


def inputs_to_dataset(prior: Any) -> xr.Dataset:
    """Empty unless the prior reads inputs."""
    import xarray as xr

    if (source := getattr(prior.get(None) if isinstance(prior, Mapping) else prior, "source", None)) is None:
        return xr.Dataset()
    labels = {"input_state": source.states.to_array(), "input": source.columns.to_array()}
    return xr.Dataset({"inputs": (tuple(labels), source.values, {"are_features": int(source.are_features)})}, labels)


def with_saved_inputs(prior: Any, saved: xr.Dataset) -> Any:
    if "inputs" not in saved:
        return prior
    states, columns = (Labels(saved[name].values.tolist()) for name in ("input_state", "input"))
    source = Inputs(states, columns, saved["inputs"].values, bool(saved["inputs"].attrs["are_features"]))
    return prior | {None: _learned(prior[None], by_state=True).reading(source)}
