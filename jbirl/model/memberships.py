"""Who is of which type under each draw, and what that tells: how to number the types, and whether all are needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.labels import as_label
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import in_precision
from jbirl.model.likelihood import Theta
from jbirl.model.model import Model
from jbirl.model.type_likelihood import ByType, Memberships, TypeLikelihood

NUMBERS_AT_ONCE, MAX_LANES = 2**21, 32
# Units are left out of the relabelling until draws × units × types is within this.
MAX_MEMBERSHIPS, MIN_UNITS = 2**22, 128
LEAST_LOOKED_AT, MAX_STRIDE = 512, 16
MAX_ROUNDS, LEAST_MEMBERSHIP = 20, 1e-6
# As for the 90% intervals that are quoted everywhere.
SURPLUS_SHARE = 0.05
# In nats: what one parameter that explains nothing gains by chance.
# Merging types that are all but equal loses next to nothing, of either sign.
NO_LOSS = 0.5

Draws = Float[np.ndarray, "draws parameters"]
ByDraw = Float[np.ndarray, "draws units types"]


def assessed(likelihood: TypeLikelihood, draws: Draws, by_type: Any = None) -> Iterator[tuple[np.ndarray, ByDraw]]:
    """The log likelihood and the memberships under a few draws at a time, with other parameters `by_type` if given."""
    lanes, theta = int(np.clip(NUMBERS_AT_ONCE // likelihood.memory, 1, MAX_LANES)), draws.T.astype(float)
    with jax.enable_x64(True):
        uploaded = jax.device_put(in_precision(likelihood))
    for first in range(0, len(draws), lanes):
        some, count = np.minimum(np.arange(first, first + lanes), len(draws) - 1), len(draws) - first
        own = likelihood.types.by_type(theta[:, some]) if by_type is None else by_type[..., some]
        with jax.enable_x64(True):
            total, memberships = jax.device_get(_assessed(uploaded, theta[:, some], own))
        yield total[:count], np.moveaxis(memberships[..., :count], -1, 0)


def numbering(
    likelihood: TypeLikelihood, kinds: Int[np.ndarray, " types"], draws: Draws, log_density: np.ndarray
) -> Int[np.ndarray, "draws types"]:
    """The order of each draw's types in which they agree best on who belongs to which (Stephens 2000).

    Only types of one kind trade places, and they end in the order of their falling mean share.
    """
    most = min(likelihood.units.size, max(MIN_UNITS, MAX_MEMBERSHIPS // (len(draws) * len(kinds))))
    units = np.arange(most) * likelihood.units.size // most

    def memberships_at(chosen: np.ndarray) -> ByDraw:
        return np.nan_to_num(np.concatenate([some[:, units] for _, some in assessed(likelihood, draws[chosen])]))

    # A chain seldom swaps its types, so the draws between two that agree are taken to agree too.
    stride = int(np.clip(len(draws) // LEAST_LOOKED_AT, 1, MAX_STRIDE))
    looked_at = np.append(np.arange(0, len(draws) - 1, stride), len(draws) - 1)
    memberships, order = memberships_at(looked_at), np.zeros(0, int)
    consensus = memberships[np.nan_to_num(log_density[looked_at], nan=-np.inf).argmax()]
    for _ in range(MAX_ROUNDS):
        order, before = _nearest_orders(consensus, memberships, kinds), order
        if np.array_equal(order, before):
            break
        consensus = np.einsum("duj,dkj->uk", memberships, np.eye(len(kinds))[order], optimize=True) / len(order)
    last, following = (np.searchsorted(looked_at, np.arange(len(draws)), side) for side in ("right", "left"))
    order, is_unsure = order[following], (order[last - 1] != order[following]).any(axis=1)
    if is_unsure.any():
        order[is_unsure] = _nearest_orders(consensus, memberships_at(is_unsure), kinds)

    shares = np.exp(likelihood.types.log_shares(draws.T, np.zeros((1, likelihood.types.effects.shape[1]))))[0].T
    falling = np.empty(len(kinds), int)
    falling[np.argsort(kinds, kind="stable")] = np.lexsort((-np.take_along_axis(shares, order, 1).mean(axis=0), kinds))
    return order[:, falling]


def _nearest_orders(
    consensus: Float[np.ndarray, "units types"], memberships: ByDraw, kinds: Int[np.ndarray, " types"]
) -> Int[np.ndarray, "draws types"]:
    """By the Kullback-Leibler divergence."""
    from scipy.optimize import linear_sum_assignment

    costs = -np.log(consensus.clip(LEAST_MEMBERSHIP)).T @ memberships + np.where(kinds[:, None] == kinds, 0, np.inf)
    return np.array([linear_sum_assignment(cost)[1] for cost in costs])


def has_surplus_type(likelihood: TypeLikelihood, draws: Draws) -> bool:
    """Whether merging some two types loses no likelihood under a notable share of the draws.

    A type that is not needed either has no members or is like another. Either way, giving the two their mean
    parameters, weighted by their members, costs nothing.
    """
    totals, sizes = map(np.concatenate, zip(*((t, m.sum(axis=1)) for t, m in assessed(likelihood, draws)), strict=True))
    by_type, best = likelihood.types.by_type(draws.T.astype(float)), np.full(len(draws), -np.inf)
    for pair in map(list, itertools.combinations(range(by_type.shape[1]), 2)):
        merged, weights = by_type.copy(), sizes.T[pair] + LEAST_MEMBERSHIP
        merged[:, pair] = (by_type[:, pair] * weights).sum(axis=1, keepdims=True) / weights.sum(axis=0)
        best = np.fmax(best, np.concatenate([total for total, _ in assessed(likelihood, draws, merged)]))
    return bool(np.mean(best >= totals - NO_LOSS) > SURPLUS_SHARE)


def of_drawn_type(model: Model, likelihood: Any, draws: Draws, subject: Any, seed: int = 0) -> Draws:
    """A subject's θ of the pooled model, with its type drawn under each draw.

    Given the `likelihood`, a fitted subject that has one type draws it by its data. Otherwise the shares say.
    """
    mixture, name = model.mixture, None if subject is None else as_label(subject)
    assert mixture is not None
    if likelihood is not None and mixture.by == "subject" and name is not None and model.subjects.find(name) >= 0:
        chances = np.concatenate([some[:, model.subjects.find(name)] for _, some in assessed(likelihood, draws)]).T
    else:
        chances = mixture.shares_of([name], draws)[0]
    drawn = (chances.cumsum(axis=0)[:-1] < np.random.default_rng(seed).random(len(draws))).sum(axis=0)
    return mixture.chances.by_type(draws.T)[:, drawn, np.arange(len(draws))].T


def unit_labels(model: Model) -> dict[str, np.ndarray]:
    """The `subject`, `task`, `episode` and `step` of each unit that has a type, as far as they apply."""
    assert model.mixture is not None
    if model.mixture.by == "subject":
        return {"subject": model.subjects.to_array()}
    table, labels = model.demos.table, {}
    first = np.unique(table.episode, return_index=True)[1]
    if table.subjects is not None:
        labels["subject"] = table.subject_labels.to_array()[table.subject]
    if model.has_tasks and model.mdp.are_named and not model.mdp.by_goal:
        labels["task"] = model.mdp.names.to_array()[table.task]
    labels["episode"] = rank_in_group(table.subject[first])[table.episode]
    if table.episode_label is not None:
        labels["episode"] = table.episode_labels.to_array()[table.episode_label]
    if model.mixture.by == "episode":
        return {name: column[first] for name, column in labels.items()}
    step = rank_in_group(table.episode) if table.step is None else table.step
    return labels | {"step": step.astype(int) if not (step % 1).any() else step}


@jax.jit
def _assessed(likelihood: TypeLikelihood, theta: Theta, by_type: ByType) -> tuple[Float[Array, " lanes"], Memberships]:
    (logs, others, _), units = likelihood.by_cell(by_type), likelihood.units
    total = units.log_likelihoods(logs, likelihood.types, theta).sum(0) + others
    return total, units.memberships(logs, likelihood.types, theta)
