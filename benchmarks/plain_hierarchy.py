"""The baseline for subjects: non-centred NumPyro NUTS on a handwritten backward pass of the balloon task.

Two chains of 300 warm-up and 500 draws, in float32, with none of jbirl.
"""

from __future__ import annotations

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jaxtyping import Array, Float
from numpyro.infer import MCMC, NUTS

PRIOR_SD = 5.0


def sample(folder: Path) -> tuple[Float[np.ndarray, "chains draws 5"], float]:
    """The population's draws, and the seconds spent on them after warm-up and compilation."""
    moves, demos = (pd.read_csv(folder / f"{name}.csv", dtype={"next_state": str}) for name in ("transitions", "demos"))
    features = pd.read_csv(folder / "features.csv").sort_values(["state", "action"])[["points", "effort"]]
    table = jnp.asarray(features.to_numpy().reshape(-1, 2, 2))
    survives, onward = np.zeros(len(table)), moves[moves["next_state"].str.isdigit()]
    survives[onward["state"]] = onward["probability"]
    counts = np.zeros((len(table), 2, demos["subject"].nunique()))
    np.add.at(
        counts, (demos["state"], 1 * (demos["action"] == "pump"), pd.factorize(demos["subject"])[0]), demos["count"]
    )

    def model() -> None:
        typical = numpyro.sample("typical", dist.Normal(0, PRIOR_SD).expand([2]))
        sd = numpyro.sample("sd", dist.HalfNormal(PRIOR_SD).expand([2]))
        factor = numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
        standard = numpyro.sample("standard", dist.Normal().expand([2, counts.shape[-1]]))
        rewards = table @ (typical[:, None] + sd[:, None] * (factor @ standard))

        def back(later: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            cash, pump = state[0][0], state[0][1] + state[1] * later
            value = jnp.logaddexp(cash, pump)
            return value, jnp.stack([cash, pump]) - value

        log_policy = jax.lax.scan(back, jnp.zeros(counts.shape[-1]), (rewards, jnp.asarray(survives)), reverse=True)[1]
        numpyro.factor("choices", (counts * log_policy).sum())

    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith(("module_duration", "compile_duration")))
    )
    mcmc = MCMC(
        NUTS(model), num_warmup=300, num_samples=500, num_chains=2, chain_method="sequential", progress_bar=False
    )
    mcmc.warmup(jax.random.key(0))
    jax.block_until_ready(mcmc.post_warmup_state)
    start = time.perf_counter() - sum(compiling)
    mcmc.run(mcmc.post_warmup_state.rng_key)
    found = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - sum(compiling) - start
    return np.dstack([found["typical"], found["sd"], found["factor"][..., 1, 0]]), seconds
