"""All that inference sees of a model.

A `position` is a point in the coordinates that chains move in, and `theta` is the parameters there. Compiled methods
take all lanes at once, on the last axis. The others run on the host, between blocks of iterations.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jbirl.model.likelihood import Likelihood
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.walls import Box
from jbirl.tracing import AnyArray, pytree, static

MAX_SMALL_UNKNOWNS = 400

Position = Float[Array, "parameters lanes"]
PerLane = Float[Array, " lanes"]
Guess = Float[Array, "unknowns lanes"]
Points = Float[np.ndarray, "points parameters"]


class Point(NamedTuple):
    """A position and what is known there. Fields end in lanes within a target, and begin with chains on the host."""

    position: Any
    theta: Any
    log_density: Any
    """Up to a constant, and −inf until it has been computed."""
    log_likelihood: Any
    """Less the target's `log_likelihood_offset`."""
    guess: Any
    """Where the next solve starts. It changes the time that one takes, and not its result."""


class Window(NamedTuple):
    """Where the chains have lately been."""

    theta: Float[np.ndarray, "chains iterations parameters"]
    log_likelihood: Float[np.ndarray, "chains iterations"]
    guess: Float[np.ndarray, "chains unknowns"]
    acceptance: float
    arrived: bool
    """Whether they have reached the posterior."""
    speeds: Callable[[], Float[np.ndarray, " parameters"]]
    """Measures how far each parameter moves in a trajectory's unit of time, which is about its posterior sd."""


# A target's forces at some of the window's positions, in units in which the posterior is about standard normal.
Probe = Callable[["Target"], Float[np.ndarray, "probes parameters"]]


@pytree
class Target:
    """The density prior × likelihood^`power`. Each kind of coordinates is a subclass."""

    name: ClassVar[str]

    likelihood: Likelihood
    coordinates: Coordinates
    power: ScalarLike
    # For a sparse metric, the parameters that each one is most closely tied to, padded with −1. None for a dense one.
    neighbours: Int[AnyArray, "parameters neighbours"] | None
    # How many of the last coordinates a dense metric leaves out, and only scales.
    loose: int = static(default=0, kw_only=True)

    def evaluate(self, position: Position, guess: Guess) -> Point:
        """Exact, and differentiable where there are no `walls`."""
        raise NotImplementedError

    def force(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        """A cheap stand-in for the gradient of the log density, and a new guess. It does not depend on `guess`."""
        raise NotImplementedError

    def unconstrain(self, theta: Points) -> Points:
        raise NotImplementedError

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        """The same density, with a force that suits where the chains are. A `probe` allows a costlier search."""
        if not self.is_blurred:
            return self
        speeds, coordinates = window.speeds(), self.coordinates
        coordinates = dataclasses.replace(coordinates, speeds=np.where(speeds > 0, speeds, coordinates.speeds))
        return dataclasses.replace(self, coordinates=coordinates)

    def recentred(self, seen: Point) -> Self | None:
        """The same posterior in coordinates that suit these points [chains, iterations], if it has others."""
        return None

    @property
    def is_blurred(self) -> bool:
        """Whether the force smooths anything over a distance that `speeds` sets."""
        return bool(self.is_walled.any())

    @property
    def is_walled(self) -> Bool[np.ndarray, " parameters"]:
        boxes = [box for box in (self.coordinates.walls, self.coordinates.soft_walls) if box is not None]
        return np.isfinite(np.reshape(boxes, (-1, self.size))).sum(axis=0) > 0

    @property
    def walls(self) -> Box | None:
        """The bounds at which trajectories are to be reflected."""
        return self.coordinates.walls

    @property
    def step_range(self) -> tuple[float, float]:
        """The shortest and the longest leapfrog step that is worth taking with this force."""
        return 0.0, (4.0 if self.walls is None else 1.0)

    @property
    def unknowns(self) -> int:
        """The length of a guess."""
        return self.likelihood.unknowns

    @property
    def lanes(self) -> int:
        """The chains that one CPU core advances for little more than the cost of one."""
        return 32 if self.likelihood.kernel.states <= 256 else 16

    @property
    def is_small(self) -> bool:
        """Whether compiling it quickly matters more than the speed of its loops."""
        return self.unknowns <= MAX_SMALL_UNKNOWNS

    @property
    def cost(self) -> float:
        """Roughly the multiplications in one `evaluate` of one chain."""
        raise NotImplementedError

    @property
    def force_cost(self) -> float:
        return 2 * self.cost

    @property
    def numbers_a_chain(self) -> int:
        """Roughly the memory that one chain works in."""
        return 4 * self.likelihood.terms + 30 * self.likelihood.kernel.states + 10 * self.size

    @property
    def spread(self) -> Float[np.ndarray, " parameters"]:
        """The prior's sd in each coordinate."""
        return np.asarray(self.coordinates.spread)

    @property
    def size(self) -> int:
        return self.likelihood.space.size

    @property
    def log_likelihood_offset(self) -> float:
        return float(self.likelihood.baseline)

    def sample_prior(self, seed: Sequence[int], count: int) -> Points:
        return self.coordinates.prior.sample(seed, count).draws

    def starts(self, seed: Sequence[int], count: int) -> Points:
        return self.sample_prior(seed, count)

    @property
    def first_scale(self) -> Float[np.ndarray, " parameters"]:
        """What is known of the posterior's sd in each coordinate before any chain has moved."""
        return self.spread

    @property
    def warm_up_share(self) -> float:
        """Of the usual iterations. A target that starts its chains in the posterior needs fewer."""
        return 1.0

    @property
    def may_be_infeasible(self) -> bool:
        """Whether some parameters that the prior allows can have likelihood 0."""
        return self.likelihood.may_be_zero

    def at_power(self, power: float) -> Self:
        return dataclasses.replace(self, power=float(power))

    def eased(self, on: bool) -> Self:
        """While `on`, the density gives way where it would only hinder chains on their way to the posterior."""
        return dataclasses.replace(self, coordinates=dataclasses.replace(self.coordinates, is_eased=np.array(on)))

    def within_walls(self, point: Point) -> Point:
        """For chains that an eased density has let through a soft wall."""
        if self.coordinates.soft_walls is None:
            return point
        return point._replace(position=self.unconstrain(point.theta).astype(point.position.dtype))

    @property
    def has_lapses(self) -> bool:
        return "lapse" in self.likelihood.space

    def with_lapses(self, on: bool) -> Self:
        return dataclasses.replace(self, likelihood=dataclasses.replace(self.likelihood, lapse_scale=float(on)))

    @property
    def tuning(self) -> Any:
        """The target less its model, as a pytree: all that a checkpoint must hold of it."""
        return dataclasses.replace(self, likelihood=None)  # type: ignore[arg-type]

    def with_tuning(self, tuning: Any) -> Self:
        return dataclasses.replace(tuning, likelihood=self.likelihood)

    def _point(self, position: Position, theta: Position, log_prior: PerLane, total: PerLane, guess: Guess) -> Point:
        return Point(position, theta, log_prior + self.power * total, total, jnp.asarray(guess))
