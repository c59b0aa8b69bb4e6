import numpy as np
import pytest
import scipy.signal
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb


@given(st.integers(0, 10_000), st.sampled_from([-0.5, 0.0, 0.6, 0.97]), st.sampled_from([np.float32, np.float64]))
def test_diagnostics_match_arviz(seed, correlation, dtype):
    rng = np.random.default_rng(seed)
    draws = scipy.signal.lfilter([1], [1, -correlation], rng.standard_t(3, (4, 400, 3)), axis=1).astype(dtype)
    # Rejected proposals repeat a draw.
    draws = np.take_along_axis(
        draws, np.maximum.accumulate(np.arange(400) * (rng.random((4, 400)) < 0.7), 1)[..., None], 1
    )
    found, axes = jb.diagnose(draws), {"chain_axis": 0, "draw_axis": 1}
    np.testing.assert_allclose(found.r_hat, array_stats.rhat(draws, **axes), rtol=1e-4)
    np.testing.assert_allclose(found.ess_bulk, array_stats.ess(draws, method="bulk", **axes), rtol=1e-3)
    np.testing.assert_allclose(
        found.ess_tail, array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes), rtol=1e-3
    )


@pytest.mark.parametrize("fault", ["shifted", "wider", "stuck", "all stuck", "nan", "short"])
def test_faulty_chains_never_pass(fault):
    draws = np.random.default_rng(0).normal(size=(16, 400, 2))
    assert jb.diagnose(draws).shortfall(1000) <= 1
    chain = draws[0, :, 1]
    chain[:] = {"shifted": chain + 1, "wider": chain * 3, "stuck": 0.7, "nan": np.nan}.get(fault, chain)
    draws = {"all stuck": 0 * draws, "short": draws[:, :3]}.get(fault, draws)
    assert jb.diagnose(draws).shortfall(1000) > 1
