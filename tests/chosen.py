"""Posteriors of any problem, with subjects or probabilities too, whose draws are chosen and count as converged."""

import dataclasses

import numpy as np
from posteriors import posterior_of

import jbirl as jb


def converged_of(problem, draws):
    ones = np.ones(len(problem.parameters))
    diagnostics = jb.Diagnostics(5000 * ones, 5000 * ones, ones)
    posterior = posterior_of(problem, np.asarray(draws, float))
    return dataclasses.replace(posterior, diagnostics=diagnostics, prior_sd=ones)


def certain_of(problem, theta):
    return converged_of(problem, np.tile(theta, (2, 2, 1)))
