"""A posterior in the form that ArviZ reads."""

from __future__ import annotations

import numpy as np
import xarray as xr
from jaxtyping import Int

from jbirl.analysis.batches import Draws
from jbirl.analysis.choices import log_policies
from jbirl.analysis.comparison import pointwise_log_likelihood
from jbirl.analysis.scenarios import Scenarios
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.model.parameters import ParameterSpace

# Fewer than this would leave Pareto smoothing too short a tail.
MIN_DRAWS = 1000
SAMPLE_STATS = ("lp", "energy", "diverging", "acceptance_rate")


def to_arviz(posterior: Posterior, *, pointwise: bool = True, memory_mb: float = 1024) -> xr.DataTree:
    """The groups `posterior` and `sample_stats` and, if `pointwise`, those that have a value for each decision.

    Those are `log_likelihood`, `posterior_predictive` and `observed_data`, with the variable `action`. The draws
    are thinned if these would not fit in `memory_mb`. Without them an unconverged run is taken too.
    """
    if not memory_mb > 0:
        raise InputError(f"memory_mb must be a positive number, got {memory_mb}")
    scenarios = Scenarios.of(posterior) if pointwise else None
    step = 1 if scenarios is None else _thinning(posterior, scenarios, memory_mb)
    draws, by_draw = posterior.draws[:, ::step], ("chain", "draw")
    inferred = posterior.expert_parameters
    # A run that was loaded without its problem still knows this much of the parameters.
    space = ParameterSpace({}, len(posterior.parameters) - len(inferred), inferred)
    named = space.split(draws)
    variables = {
        "reward": ((*by_draw, "parameter"), named["reward"]),
        **{name: (by_draw, named[name]) for name in inferred},
    }
    stats = posterior.checkpoint.stats
    groups = {
        "posterior": xr.Dataset(variables, {"parameter": list(posterior.parameters[: space.weights])}),
        "sample_stats": xr.Dataset({name: (by_draw, stats[name][:, ::step]) for name in SAMPLE_STATS if name in stats}),
    }
    if scenarios is not None and scenarios.problem.demos.n_decisions:
        groups |= _by_decision(scenarios, draws)
    places = {"chain": np.arange(len(draws)), "draw": np.arange(draws.shape[1])}
    facts = {"inference_library": "jbirl", "sample_dims": list(by_draw), "thinning": step}
    return xr.DataTree.from_dict(
        {
            name: (group.assign_coords(places) if "chain" in group.dims else group).assign_attrs(facts)
            for name, group in groups.items()
            if group
        }
    )


def _thinning(posterior: Posterior, scenarios: Scenarios, memory_mb: float) -> int:
    (chains, length, _), decisions = posterior.draws.shape, scenarios.problem.demos.n_decisions
    mb_a_draw = decisions * (8 + _action_type(scenarios).itemsize) / 2**20
    least = min(length, -(-MIN_DRAWS // chains))
    for step in range(1, length // least + 1):
        if (needed := chains * len(range(0, length, step)) * mb_a_draw) <= memory_mb:
            return step
    raise InputError(
        f"ArviZ needs a value for each of {decisions:,} decisions and each draw, which takes {needed:,.0f} MB even "
        f"after thinning, and memory_mb is {memory_mb:g}. Raise memory_mb, or pass pointwise=False for the draws and "
        "the sampler's statistics alone. `jbirl.compare` does leave-one-out without this memory"
    )


def _by_decision(scenarios: Scenarios, draws: np.ndarray) -> dict[str, xr.Dataset]:
    mdp, counts, flat = scenarios.mdp, scenarios.problem.demos.counts, draws.reshape(-1, draws.shape[-1])
    observation = np.repeat(np.arange(np.count_nonzero(counts)), counts[counts > 0])
    state, action = (axis[observation] for axis in np.nonzero(counts))
    labels = {"decision": np.arange(len(state)), "state": ("decision", np.array(mdp.states, object)[state])}

    def group(values: np.ndarray) -> xr.Dataset:
        shaped = values if values.ndim == 1 else values.reshape(*draws.shape[:2], -1)
        dims = ("chain", "draw", "decision")[-shaped.ndim :]
        return xr.Dataset({"action": (dims, shaped, {"labels": list(mdp.actions)})}, labels)

    return {
        "log_likelihood": group(pointwise_log_likelihood(scenarios, flat, observation)),
        "posterior_predictive": group(_replicated(scenarios, flat, state)),
        "observed_data": group(action.astype(_action_type(scenarios))),
    }


def _replicated(
    scenarios: Scenarios, draws: Draws, state: Int[np.ndarray, " decisions"]
) -> Int[np.ndarray, "draws decisions"]:
    """An action at each decision's state under each draw, from a fixed seed."""
    rng, actions = np.random.default_rng(0), np.empty((len(draws), len(state)), _action_type(scenarios))
    for row, log_policy in enumerate(one for chunk in log_policies(scenarios, draws) for one in chunk):
        # One sorted list holds every state's cumulative probabilities, each raised by the state's position.
        cumulative = np.exp(log_policy).cumsum(axis=1)
        edges = cumulative / np.maximum(cumulative[:, -1:], 0.5) + np.arange(len(cumulative))[:, None]
        actions[row] = np.searchsorted(edges.ravel(), state + rng.random(len(state))) % edges.shape[1]
    return actions


def _action_type(scenarios: Scenarios) -> np.dtype:
    return np.promote_types(np.int16, np.min_scalar_type(-scenarios.mdp.n_actions))
