"""NumPyro's No-U-Turn sampler on the exact density and gradient, in the coordinates that the metric whitens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jbirl.core.tracing import lanes_last
from jbirl.inference import hamiltonian
from jbirl.inference.hamiltonian import FINE_METRIC, STEP_SIZE, HamiltonianState
from jbirl.inference.metric import Metric, diagonal_metric
from jbirl.inference.sampler import Ensemble, Info, Phase, StepOnce, Trace
from jbirl.inference.target import Point, Target

TARGET_ACCEPTANCE = 0.8
MAX_TREE_DEPTH = 7
TYPICAL_STEPS = 30
STEP_RANGE = 0.0, 4.0


class NUTSTuning(NamedTuple):
    metric: Metric
    gain: ScalarLike


@dataclass(frozen=True)
class NUTS:
    name: ClassVar[str] = "nuts"
    draws_an_effective_sample: ClassVar[int] = 100
    follows_gradients: ClassVar[bool] = False

    def phases(self, chains: int, target: Target) -> tuple[Phase, ...]:
        return hamiltonian.phases(chains, target)

    def start(self, target: Target, point: Point) -> Ensemble:
        state, metric = hamiltonian.start(target, point)
        return Ensemble(target, NUTSTuning(metric, 0.0), state)

    def step(
        self, target: Target, tuning: NUTSTuning, state: HamiltonianState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[HamiltonianState, Info]:
        from numpyro.infer.hmc import hmc

        def potential(offset: Array) -> Array:
            # NumPyro differentiates this itself, so it is given as a value and a slope that is already known.
            fixed = jax.lax.stop_gradient(offset)
            point, _, slope = _explore((target, tuning.metric), (state.point, fixed))
            return -point.log_density - ((offset - fixed) * slope).sum()

        start, sample = hmc(potential)
        options = {"adapt_step_size": False, "adapt_mass_matrix": False, "max_tree_depth": MAX_TREE_DEPTH}
        tree = sample(
            start(jnp.zeros_like(state.gradient), num_warmup=0, step_size=state.step_size, rng_key=key, **options)
        )
        point, gradient, _ = _explore((target, tuning.metric), (state.point, tree.z))
        acceptance = jnp.nan_to_num(tree.accept_prob)
        excess = acceptance - TARGET_ACCEPTANCE
        step_size = hamiltonian.adapted_step_size(state.step_size, excess, tuning.gain, np.array(STEP_RANGE))
        return HamiltonianState(point, gradient, step_size), Info(acceptance, tree.diverging, tree.energy)

    def work(self, ensemble: Ensemble) -> float:
        return 2 * TYPICAL_STEPS * ensemble.target.cost

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        state, metric = hamiltonian.learn(phase, trace, target, state, tuning.metric)
        if phase.name not in (FINE_METRIC, STEP_SIZE) and (moved := target.recentred(trace.late(0.75).point)):
            point = state.point._replace(position=moved.unconstrain(state.point.theta))
            target, state, metric = moved, state._replace(point=point), diagonal_metric(moved)
        return Ensemble(target, tuning._replace(metric=metric), state)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        return ensemble._replace(tuning=ensemble.tuning._replace(gain=phase.gain))


@lanes_last
def _explore(shared: tuple[Target, Metric], lanes: tuple[Point, Array]) -> tuple[Point, Array, Array]:
    """The point at a whitened offset from another, and the gradient there, as it is and whitened."""
    (target, metric), (origin, offset) = shared, lanes

    def log_density(position: Array) -> tuple[Array, Any]:
        point = target.evaluate(position, origin.guess)
        return point.log_density.sum(), point

    gradient, point = jax.grad(log_density, has_aux=True)(origin.position + metric.velocity(offset))
    return point, gradient, metric.whiten(gradient)
