"""The baseline: default NumPyro NUTS in float32, written as a careful researcher would, with none of jbirl.

Two chains of 400 warm-up and 1,500 draws. The density takes 100 sparse sweeps without gradient, then one
differentiable dense solve under the greedy policy.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro.infer import MCMC, NUTS

from benchmarks.dense import read_dense

SWEEPS = 100


def main(folder: Path, out: Path, seed: int) -> None:
    task = read_dense(folder)
    states = np.arange(len(task.counts))
    successors = np.argsort(-task.transitions, axis=-1)[..., : (task.transitions > 0).sum(-1).max()]
    chances = jnp.asarray(np.take_along_axis(task.transitions, successors, axis=-1))
    transitions = jnp.asarray(task.transitions)

    def look_ahead(reward: Array, values: Array) -> Float[Array, "states actions"]:
        return reward[:, None] + task.discount * (chances * values[successors]).sum(-1)

    def model() -> None:
        reward = numpyro.sample("reward", dist.Normal(0, task.prior_sd).expand([len(states)]))
        fixed = jax.lax.stop_gradient(reward)
        swept = jax.lax.fori_loop(0, SWEEPS, lambda _, values: look_ahead(fixed, values).max(1), jnp.zeros_like(fixed))
        chain = transitions[states, look_ahead(fixed, swept).argmax(1)]
        values = jnp.linalg.solve(jnp.eye(len(states)) - task.discount * chain, reward)
        numpyro.factor("choices", (task.counts * jax.nn.log_softmax(task.alpha * look_ahead(reward, values))).sum())

    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith(("module_duration", "compile_duration")))
    )
    mcmc = MCMC(
        NUTS(model), num_warmup=400, num_samples=1500, num_chains=2, chain_method="sequential", progress_bar=False
    )
    start = time.perf_counter()
    mcmc.warmup(jax.random.key(seed))
    jax.block_until_ready(mcmc.post_warmup_state)
    warmed, compilation = time.perf_counter(), sum(compiling)
    mcmc.run(mcmc.post_warmup_state.rng_key)
    draws = np.asarray(mcmc.get_samples(group_by_chain=True)["reward"])
    # Timing the two phases apart makes NumPyro compile twice, which one call would not. That is not charged.
    recompilation = sum(compiling) - compilation
    seconds = {"compilation": compilation, "warm-up": warmed - start - compilation}
    seconds["sampling"] = time.perf_counter() - warmed - recompilation
    np.save(out, draws)
    print(json.dumps({"seconds": seconds, "uncharged": recompilation}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
