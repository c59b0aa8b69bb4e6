"""What the driver asks of a sampler: a pure step of one chain, and adaptation between the phases of warm-up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jbirl.core.tracing import lanes_last
from jbirl.inference.target import Point, Target

T = TypeVar("T")

State = Any
"""A sampler's own named tuple with a field `point`. On the host, each array has a leading axis of chains."""
Tuning = Any


class Info(NamedTuple):
    acceptance: Float[Array, "..."]
    diverged: Bool[Array, "..."]
    energy: Float[Array, "..."]
    """The Hamiltonian, or NaN for a sampler without one."""


class Trace(NamedTuple):
    """What iterations leave behind, as arrays [chains, iterations, ...]. The state has no guesses."""

    state: State
    info: Info

    @property
    def point(self) -> Point:
        return self.state.point

    @property
    def length(self) -> int:
        return self.info.acceptance.shape[1]

    def late(self, share: float) -> Trace:
        return jax.tree.map(lambda x: x[:, int((1 - share) * self.length) :], self)


class Ensemble(NamedTuple):
    """All chains, and what moves them."""

    target: Target
    tuning: Tuning
    state: State


class Phase(NamedTuple):
    name: str
    iterations: int
    gain: float
    """How fast each chain adapts its step size to its acceptance."""


APPROACH = "approach"
SAMPLING = Phase("sampling", 0, 0.0)

StepOnce = Callable[[Ensemble], State]


class Sampler(Protocol):
    """Samplers are hashable and hold no arrays, so each is compiled once for a shape of problem."""

    name: ClassVar[str]
    draws_an_effective_sample: ClassVar[int]
    """More than a healthy run needs. It sets the default `max_draws`."""
    follows_gradients: ClassVar[bool]
    """Whether it follows a target's own `gradient`, and reflects at its `walls`."""

    def __hash__(self) -> int: ...

    def phases(self, chains: int, target: Target) -> tuple[Phase, ...]:
        """One of the first is `APPROACH`, which repeats until the chains have reached the posterior."""

    def start(self, target: Target, point: Point) -> Ensemble: ...

    def step(
        self, target: Target, tuning: Tuning, state: State, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[State, Info]:
        """One iteration of one chain. `share` is a number in [0, 1) that all chains have in common."""

    def work(self, ensemble: Ensemble) -> float:
        """Roughly the multiplications in one iteration of one chain."""

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        """From the phase that has ended."""

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        """For the next phase, whose target may have another density."""


def in_lanes(transition: Callable[[Any, Any], tuple[T, Info]]) -> Callable[[Any, Any], tuple[T, Info]]:
    """`lanes_last` for a function of what chains share, and of a tuple that begins with their state."""

    def like(lanes: Any) -> tuple[T, Info]:
        number = lanes[0].point.log_density
        return lanes[0], Info(number, number > 0, number)

    return lanes_last(transition, like)


def metropolis(current: T, proposed: T, log_density: Array, log_ratio: Array, uniform: Array) -> tuple[T, Array]:
    """The next state and the probability of having moved. A proposal without a finite `log_density` is refused."""
    log_ratio = jnp.where(jnp.isfinite(log_density) & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
    accepted = jnp.log(uniform) < log_ratio
    state = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposed, current)
    return state, jnp.exp(jnp.minimum(log_ratio, 0))


def forgetting_density(state: State) -> State:
    """A state that accepts the next finite proposal."""
    return state._replace(point=state.point._replace(log_density=np.full_like(state.point.log_density, -np.inf)))


def normals_and_uniforms(key: PRNGKeyArray, normals: int, uniforms: int) -> tuple[Array, Array]:
    """Both from one call of the generator, since each call adds to the time that compilation takes."""
    # In (0, 1) and symmetric about a half, so that the normals are symmetric about 0.
    bits = jax.random.bits(key, (normals + uniforms,), jnp.uint32) >> 9
    numbers = (bits.astype(float) + 0.5) / 2**23
    return np.sqrt(2).item() * jax.lax.erf_inv(2 * numbers[:normals] - 1), numbers[normals:]


def unvisited(target: Target, theta: Float[np.ndarray, "chains parameters"]) -> Point:
    """Points at which nothing has been computed yet."""
    unknown = np.full(len(theta), -np.inf)
    return Point(target.unconstrain(theta), theta, unknown, unknown, np.zeros((len(theta), target.unknowns)))
