"""What the driver asks of a sampler: a pure step of one chain, and adaptation between warm-up windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jbirl.model.density import Density
from jbirl.model.problem import Problem
from jbirl.tracing import AnyArray


class ChainState(NamedTuple):
    """Outside a step, each field has a leading axis of chains."""

    position: Float[AnyArray, "*chains free"]
    log_density: Float[AnyArray, "*chains"]
    """−inf until the first step has computed it."""
    force: Float[AnyArray, "*chains free"]
    hint: Float[AnyArray, "*chains states"]
    step_size: Float[AnyArray, "*chains"] | Float[AnyArray, "*chains free"]

    @staticmethod
    def at(problem: Problem, positions: Float[np.ndarray, "chains free"], step_size: np.ndarray) -> ChainState:
        chains = len(positions)
        hint = np.zeros((chains, problem.mdp.n_states))
        return ChainState(positions, np.full(chains, -np.inf), np.zeros_like(positions), hint, step_size)


class Outcome(NamedTuple):
    acceptance: Float[Array, ""]
    diverged: Bool[Array, ""]


class Trace(NamedTuple):
    """What each iteration leaves behind."""

    theta: Float[np.ndarray, "chains iterations parameters"]
    position: Float[np.ndarray, "chains iterations free"]
    force: Float[np.ndarray, "chains iterations free"]
    log_density: Float[np.ndarray, "chains iterations"]
    step_size: Float[np.ndarray, "chains iterations *free"]
    acceptance: Float[np.ndarray, "chains iterations"]
    diverged: Bool[np.ndarray, "chains iterations"]


Tuning = Any
StepOnce = Callable[[ChainState, Tuning], ChainState]


class Sampler(Protocol):
    """Samplers are hashable and hold no arrays, so each is compiled once for a shape of problem."""

    name: ClassVar[str]
    draws_an_effective_sample: ClassVar[int]
    """More than a healthy run needs. It sets the default `max_draws`."""

    def __hash__(self) -> int: ...

    def windows(self, chains: int, problem: Problem) -> tuple[int, ...]:
        """The iterations in each stage of warm-up. Stage 0 repeats until the chains have reached the posterior."""
        ...

    def start(self, problem: Problem, positions: Float[np.ndarray, "chains free"]) -> tuple[ChainState, Tuning]: ...

    def step(
        self, density: Density, tuning: Tuning, state: ChainState, key: PRNGKeyArray, phase: Float[Array, ""]
    ) -> tuple[ChainState, Outcome]:
        """One iteration of one chain. `phase` is a number in [0, 1) that all chains share."""
        ...

    def adapt(
        self,
        problem: Problem,
        stage: int,
        window: Trace | None,
        state: ChainState,
        tuning: Tuning,
        step: StepOnce,
    ) -> tuple[ChainState, Tuning]:
        """Learn from the last `window`, if any, and prepare for `stage`. The stage after the last is sampling."""
        ...


def metropolis(
    current: ChainState, proposed: ChainState, log_ratio: Float[Array, ""], uniform: Float[Array, ""]
) -> tuple[ChainState, Float[Array, ""]]:
    """The next state and the probability of having moved. A proposal without a finite density is refused."""
    log_ratio = jnp.where(jnp.isfinite(proposed.log_density) & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
    accepted = jnp.log(uniform) < log_ratio
    state = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposed, current)
    return state, jnp.exp(jnp.minimum(log_ratio, 0))


def normals_and_uniforms(key: PRNGKeyArray, normals: int, uniforms: int) -> tuple[Array, Array]:
    """Both from one call of the generator, since each call adds to the time that compilation takes."""
    # In (0, 1) and symmetric about a half, so that the normals are symmetric about 0.
    bits = jax.random.bits(key, (normals + uniforms,), jnp.uint32) >> 9
    numbers = (bits.astype(float) + 0.5) / 2**23
    return np.sqrt(2).item() * jax.lax.erf_inv(2 * numbers[:normals] - 1), numbers[normals:]
