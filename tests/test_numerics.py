"""Small pieces of arithmetic, against NumPy and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf

from jbirl.core.logarithm import log1p_of_moderate, log_of_moderate
from jbirl.core.one_kernel import MIN_VECTORISED, together
from jbirl.model.parameters.scales import Scales


def test_the_quick_logarithm_is_right_to_rounding():
    x = np.exp(np.random.default_rng(0).normal(size=3000) * np.repeat([1e-8, 1, 20], 1000))
    with jax.enable_x64(True):
        for ours, true in ((log_of_moderate, np.log), (log1p_of_moderate, np.log1p)):
            assert np.asarray(jax.jit(ours)(x)) == pytest.approx(true(x), rel=1e-15, abs=1e-15)
        edges = jax.jit(log_of_moderate)(np.array([0, np.inf, np.nan, -1]))
        np.testing.assert_array_equal(edges, [-np.inf, np.inf, np.nan, np.nan])
        assert jax.grad(jax.grad(log_of_moderate))(2.0) == -0.25


@pytest.mark.parametrize("first", [(1.0, -2.0), (-2.0, 1.0), (np.nan, 1.0), (1.0, np.nan), (np.inf, -np.inf)])
def test_arrays_that_are_computed_together_are_unchanged(first):
    x = np.append(first, np.arange(MIN_VECTORISED)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(together)([x, -x]), [x, -x])


def test_only_a_cpu_takes_them_through_a_reduction():
    traced = jax.jit(together).trace([np.ones(4), np.ones(4)])
    programs = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
    assert ["stablehlo.reduce" in program for program in programs] == [True, False]


def test_an_sd_s_coordinates_have_its_distribution():
    block, free = Scales(np.array([3.0])), np.linspace(-3.5, 12, 20_001)
    with jax.enable_x64(True):
        values, log_prior, log_jacobian = map(np.asarray, block.constrain(jnp.asarray(free[None]), None))
    density = np.exp(log_prior + log_jacobian)
    below = (np.cumsum(density) - density / 2) * (free[1] - free[0])
    assert below == pytest.approx(erf(values[0] / 3 / 2**0.5), abs=1e-6)
    assert block.unconstrain(values.T)[200:, 0] == pytest.approx(free[200:])
