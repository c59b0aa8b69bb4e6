"""A search for each subject's own modes. All chains can agree on a lesser one, and among many subjects some will.

Copies of the chains draw their subjects anew from the population, and go wherever the gradient leads. Each subject's
chains then go on from places that are far apart.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jbirl.inference.groups import copied, groups_of, spread_out
from jbirl.inference.sampler import Ensemble

EXPLORERS, WIDENING = 32, 1.3
# An explorer this many nats below a subject's best, and one more for each parameter, has found nothing.
FRUITLESS = 5.0


def scattered(ensemble: Ensemble, steps: Any) -> Ensemble:
    """The chains as they were, and then the explorers. The surrogates, which know one mode, are forgotten."""
    target: Any
    target, tuning, state = ensemble
    population, chains = target.population, len(state.move)
    # The chains' own last digits are as random as the run's key, and are the same when it is resumed.
    generator = np.random.default_rng(np.frombuffer(state.point.theta[:, 0].tobytes(), np.uint32))
    state = copied(state, np.arange(chains * (1 + math.ceil(EXPLORERS / chains))) % chains)
    theta = np.array(state.point.theta)
    hyper = population.split(theta[chains:].T)[0]
    normals = WIDENING * generator.standard_normal((*population.shape, hyper.shape[1]))
    linked = population.centres(hyper) + population.spread(hyper).sd[:, None] * normals
    theta[chains:] = population.joined(hyper, population.links.unlinked(linked)).T
    return Ensemble(
        target.flattened(),
        tuning,
        state._replace(point=state.point._replace(theta=theta), steps=0 * state.steps + steps),
    )


def gathered(ensemble: Ensemble, chains: int) -> Ensemble:
    """Each group chooses among its own members, so that the groups stay independent."""
    target: Any
    target, tuning, state = ensemble
    population, (hyper, own) = target.population, target.population.split(state.point.theta.T)
    standard, chosen = population.split(state.point.position.T)[1], np.empty((own.shape[1], chains), int)
    for places, group in zip(groups_of(chains), groups_of(chains, len(state.move) // chains), strict=True):
        for subject, levels in enumerate(np.nan_to_num(state.terms.levels[group].T, nan=-np.inf)):
            found = np.flatnonzero(levels >= levels.max() - FRUITLESS - len(own))
            apart = spread_out(standard[:, subject, group[found]].T, levels[found], len(places))
            chosen[subject, places] = group[found[apart]]
    theta = population.joined(hyper[:, :chains], np.take_along_axis(own, chosen[None], axis=-1)).T
    state = copied(state, np.arange(chains))
    return Ensemble(target, tuning, state._replace(point=state.point._replace(theta=theta)))
