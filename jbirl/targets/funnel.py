"""Whether the data keep a learned scale away from 0, so that chains may move in the weights' own units."""

from __future__ import annotations

import numpy as np

from jbirl.model.likelihood import Likelihood
from jbirl.model.model import Model
from jbirl.model.parameters.learned_prior import LearnedBlock
from jbirl.targets.centring import is_location_scale
from jbirl.targets.starts import BATCH, log_likelihoods

# In nats. Where a model is right it falls short of the observed frequencies by under a half for each distinct pair.
MISFIT_A_PAIR = 4.0


def has_no_funnel(model: Model, likelihood: Likelihood) -> bool:
    """True without a prior that learns, or if no reward that is the same everywhere comes near to fitting."""
    prior = model.layout.prior
    for block, covered in zip(prior.blocks, prior.indices, strict=True):
        if isinstance(block, LearnedBlock):
            if not block.read(is_location_scale):
                return False
            draws, weights = prior.survey().draws, list(covered)[: len(block.names)]
            theta = np.tile(np.median(draws, axis=0), (BATCH, 1))
            low, high = np.quantile(draws[:, weights], [0.005, 0.995])
            theta[:, weights] = np.linspace(low, high, BATCH)[:, None]
            misfit = -np.nanmax(log_likelihoods(likelihood, theta))
            return bool(misfit > MISFIT_A_PAIR * max(int(np.count_nonzero(model.decisions.counts)), len(weights)))
    return True
