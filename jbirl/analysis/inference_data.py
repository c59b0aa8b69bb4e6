"""A posterior in the form that ArviZ reads."""

from __future__ import annotations

import numpy as np
import xarray as xr
from jaxtyping import Int

from jbirl.analysis.batches import Draws
from jbirl.analysis.choices import log_policies
from jbirl.analysis.comparison import pointwise_log_likelihood
from jbirl.analysis.scenarios import Scenarios
from jbirl.analysis.tasks import in_one_world
from jbirl.errors import InputError
from jbirl.inference.posterior import Posterior
from jbirl.model.parameters import ParameterSpace

# Fewer than this would leave Pareto smoothing too short a tail.
MIN_DRAWS = 1000
SAMPLE_STATS = ("lp", "energy", "diverging", "acceptance_rate")


def to_arviz(posterior: Posterior, *, pointwise: bool = True, memory_mb: float = 1024) -> xr.DataTree:
    """The groups `posterior` and `sample_stats` and, if `pointwise`, those that have a value for each decision.

    Those are `log_likelihood`, `posterior_predictive` and `observed_data`, with the variable `action`, which where
    only the move was seen is the number of actions plus the next state's position. The draws are thinned
    if these would not fit in `memory_mb`. Without them an unconverged run is taken too.
    """
    if not memory_mb > 0:
        raise InputError(f"memory_mb must be a positive number, got {memory_mb}")
    length = posterior.draws.shape[1]
    if pointwise:
        posterior = in_one_world(posterior, least_draws=MIN_DRAWS)[0]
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
    facts = {
        "inference_library": "jbirl",
        "sample_dims": list(by_draw),
        "thinning": step * round(length / posterior.draws.shape[1]),
    }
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
    mdp, tallies, flat = scenarios.mdp.rolled, scenarios.problem.decisions.tallies, draws.reshape(-1, draws.shape[-1])
    repeats = [tally.counts[tally.counts > 0] for tally in tallies]
    places = [np.repeat(np.nonzero(tally.counts), times, axis=1) for tally, times in zip(tallies, repeats, strict=True)]
    observation = np.repeat(np.arange(sum(map(len, repeats))), np.concatenate(repeats))
    kinds = [(tally, row, column) for tally, (row, column) in zip(tallies, places, strict=True)]
    step, state = np.divmod(np.concatenate([tally.state[row] for tally, row, _ in kinds]), mdp.n_states)
    action = np.concatenate([tally.codes()[row, column] for tally, row, column in kinds])
    labels = {"decision": np.arange(len(state)), "state": ("decision", np.array(mdp.states, object)[state])}
    if mdp.horizon is not None:
        labels["step"] = "decision", step
    names = [*mdp.action_names, *(f"to {state}" for state in mdp.states if scenarios.problem.demos.moves is not None)]

    def group(values: np.ndarray) -> xr.Dataset:
        shaped = values if values.ndim == 1 else values.reshape(*draws.shape[:2], -1)
        dims = ("chain", "draw", "decision")[-shaped.ndim :]
        return xr.Dataset({"action": (dims, shaped, {"labels": names})}, labels)

    return {
        "log_likelihood": group(pointwise_log_likelihood(scenarios, flat, observation)),
        "posterior_predictive": group(_replicated(scenarios, flat, [row for _, row, _ in kinds])),
        "observed_data": group(action.astype(_action_type(scenarios))),
    }


def _replicated(
    scenarios: Scenarios, draws: Draws, rows: list[Int[np.ndarray, " decisions"]]
) -> Int[np.ndarray, "draws decisions"]:
    """An outcome at each of these rows of the tallies under each draw, from a fixed seed."""
    rng, actions = np.random.default_rng(0), np.empty((len(draws), sum(map(len, rows))), _action_type(scenarios))
    kinds = [
        (tally, tally.codes().ravel(), row)
        for tally, row in zip(scenarios.problem.decisions.tallies, rows, strict=True)
    ]
    for draw, log_policy in enumerate(one for chunk in log_policies(scenarios, draws) for one in chunk):
        drawn = []
        for tally, codes, row in kinds:
            # One sorted list holds every row's cumulative probabilities, each raised by the row's position.
            cumulative = np.exp(tally.log_probabilities(log_policy[tally.state])).cumsum(axis=1)
            edges = cumulative / cumulative[:, -1:] + np.arange(len(cumulative))[:, None]
            drawn.append(codes[np.searchsorted(edges.ravel(), row + rng.random(len(row)))])
        actions[draw] = np.concatenate(drawn)
    return actions


def _action_type(scenarios: Scenarios) -> np.dtype:
    mdp, has_moves = scenarios.mdp.rolled, scenarios.problem.demos.moves is not None
    return np.promote_types(np.int16, np.min_scalar_type(-len(mdp.action_names) - has_moves * mdp.n_states))
