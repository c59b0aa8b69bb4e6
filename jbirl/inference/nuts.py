"""NumPyro's No-U-Turn sampler on the exact density and gradient, in the coordinates that the metric whitens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.infer.hmc import hmc

from jbirl.inference import hamiltonian
from jbirl.inference.metric import Metric
from jbirl.inference.sampler import ChainState, Outcome, StepOnce, Trace
from jbirl.model.density import Density
from jbirl.model.problem import Problem
from jbirl.tracing import AnyArray

TARGET_ACCEPTANCE = 0.8
MAX_TREE_DEPTH = 7


class NUTSTuning(NamedTuple):
    metric: Metric
    steering: Float[AnyArray, ""]


@dataclass(frozen=True)
class NUTS:
    name: ClassVar[str] = "nuts"
    draws_an_effective_sample: ClassVar[int] = 100

    def windows(self, chains: int, problem: Problem) -> tuple[int, ...]:
        return hamiltonian.windows(chains, problem)

    def start(self, problem: Problem, positions: Float[np.ndarray, "chains free"]) -> tuple[ChainState, NUTSTuning]:
        state, metric = hamiltonian.start(problem, positions)
        return state, NUTSTuning(metric, np.zeros(()))

    def step(
        self,
        density: Density,
        tuning: NUTSTuning,
        state: ChainState,
        key: PRNGKeyArray,
        phase: Float[Array, ""],
    ) -> tuple[ChainState, Outcome]:
        def position_at(offset: Array) -> Array:
            return _velocity(tuning.metric, offset) + state.position

        start, sample = hmc(lambda offset: -density.log_density(position_at(offset), jnp.asarray(state.hint))[0])
        tree = sample(
            start(
                jnp.zeros_like(state.position),
                num_warmup=0,
                step_size=state.step_size,
                adapt_step_size=False,
                adapt_mass_matrix=False,
                max_tree_depth=MAX_TREE_DEPTH,
                rng_key=key,
            )
        )
        position = position_at(tree.z)
        (log_density, hint), force = jax.value_and_grad(density.log_density, has_aux=True)(position, state.hint)
        acceptance = jnp.nan_to_num(tree.accept_prob)
        step_size = hamiltonian.steered(state.step_size, acceptance, TARGET_ACCEPTANCE, tuning.steering)
        return ChainState(position, log_density, force, hint, step_size), Outcome(acceptance, tree.diverging)

    def adapt(
        self,
        problem: Problem,
        stage: int,
        window: Trace | None,
        state: ChainState,
        tuning: NUTSTuning,
        step: StepOnce,
    ) -> tuple[ChainState, NUTSTuning]:
        metric = tuning.metric
        if window is not None:
            state, metric = hamiltonian.adapt(stage, window, state, metric)
        return state, NUTSTuning(metric, np.array(hamiltonian.STEERING[stage]))


@jax.custom_vjp
def _velocity(metric: Metric, offset: Array) -> Array:
    """The metric's own transpose serves as the gradient; its batched products have no automatic one."""
    return metric.velocity(offset)


_velocity.defvjp(
    lambda metric, offset: (metric.velocity(offset), metric),
    lambda metric, force: (None, metric.whiten(force)),
)
