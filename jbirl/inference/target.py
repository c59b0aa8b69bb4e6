"""All that inference sees of a model.

A `position` is a point in the coordinates that chains move in, and `theta` is the parameters there. Compiled methods
take all lanes at once, on the last axis. The others run on the host, between blocks of iterations.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jbirl.core.tracing import AnyArray, pytree, static

Position = Float[Array, "parameters lanes"]
PerLane = Float[Array, " lanes"]
Guess = Float[Array, "unknowns lanes"]
Points = Float[np.ndarray, "points parameters"]
Vector = Float[np.ndarray, " parameters"]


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
    speeds: Callable[[], Vector]
    """Measures how far each parameter moves in a trajectory's unit of time, which is about its posterior sd."""


class Box(NamedTuple):
    """Bounds on a position. They are infinite where there is no wall."""

    low: Float[AnyArray, " parameters"]
    high: Float[AnyArray, " parameters"]

    def where(self, low: np.ndarray, high: np.ndarray) -> Box | None:
        """Only the chosen walls, or None if that leaves none."""
        box = Box(np.where(low, self.low, -np.inf), np.where(high, self.high, np.inf))
        return box if np.isfinite(box).any() else None


# A target's gradients at some of the window's positions, in units in which the posterior is about standard normal.
Probe = Callable[["Target"], Float[np.ndarray, "probes parameters"]]


@pytree
class Target:
    """The density prior × likelihood^`power`. A subclass must give what raises here, and may improve on the rest."""

    name: ClassVar[str]

    power: ScalarLike = dataclasses.field(default=1.0, kw_only=True)
    # For a sparse metric, the parameters that each one is most closely tied to, padded with −1. None for a dense one.
    neighbours: Int[AnyArray, "parameters neighbours"] | None = dataclasses.field(default=None, kw_only=True)
    # How many of the last coordinates a dense metric leaves out, and only scales.
    loose: int = static(default=0, kw_only=True)

    def evaluate(self, position: Position, guess: Guess) -> Point:
        """Exact, and differentiable where there are no `walls`."""
        raise NotImplementedError

    def gradient(self, position: Position, guess: Guess, step_size: PerLane) -> tuple[Position, Guess]:
        """Of the log density, and a new guess. It may be approximate, but must not depend on `guess`."""
        raise NotImplementedError

    def unconstrain(self, theta: Points) -> Points:
        raise NotImplementedError

    def sample_prior(self, seed: Sequence[int], count: int) -> Points:
        raise NotImplementedError

    @property
    def spread(self) -> Vector:
        """The prior's sd in each coordinate."""
        raise NotImplementedError

    @property
    def cost(self) -> float:
        """Roughly the multiplications in one `evaluate` of one chain."""
        raise NotImplementedError

    @property
    def own_sampler(self) -> Any:
        """One that knows how the density is made up, to take the default's place."""
        return None

    # Where chains start

    def starts(self, seed: Sequence[int], count: int) -> Points:
        return self.sample_prior(seed, count)

    def searched(self, seed: Sequence[int], count: int) -> tuple[Self, Points | None]:
        """Before a new run: with what a costly search has found, and any starts that it gives."""
        return self, None

    def made_feasible(self, starts: Points, names: Sequence[str], seed: Sequence[int]) -> Points:
        """With others in place of those whose likelihood is 0."""
        return starts

    @property
    def first_scale(self) -> Vector:
        """What is known of the posterior's sd in each coordinate before any chain has moved."""
        return self.spread

    @property
    def first_factor(self) -> Float[np.ndarray, "parameters parameters"] | None:
        """A square root of the posterior's covariance, if that is known too."""
        return None

    @property
    def warm_up_share(self) -> float:
        """Of the usual iterations. A target that starts its chains in the posterior needs fewer."""
        return 1.0

    @property
    def keeps_tuning(self) -> bool:
        """Whether that of a run on other data nearly suits it."""
        return True

    # What warm-up may change

    def adapted(self, window: Window, probe: Probe | None) -> Self:
        """The same density, with a gradient that suits where the chains are. A `probe` allows a costlier search."""
        return self

    def recentred(self, seen: Point) -> Self | None:
        """The same posterior in coordinates that suit these points [chains, iterations], if it has others."""
        return None

    @property
    def recentres_early(self) -> bool:
        """Whether its gradient is of no use until it has been `recentred`, once its density is no longer `eased`."""
        return False

    def are_near(self, seen: Point) -> bool:
        """False where these chains [chains, iterations] are too far apart for one gradient to serve them all."""
        return True

    def relabelling(
        self, theta: Points, log_density: Float[np.ndarray, " points"], *, in_order: bool = True
    ) -> Callable[[Points], Points] | None:
        """Where parts of θ can trade places at no cost, what puts them in the same places at all these points.

        It serves for their θ, their positions and their gradients alike. Unless they are to be `in_order`, the highest
        point's stay where they are.
        """
        return None

    def at_power(self, power: float) -> Self:
        return dataclasses.replace(self, power=float(power))

    def eased(self, on: bool) -> Self:
        """While `on`, the density gives way where it would only hinder chains on their way to the posterior."""
        return self

    def within_walls(self, point: Point) -> Point:
        """For chains that an eased density has let out."""
        return point

    @property
    def has_outlier_term(self) -> bool:
        """Whether its likelihood can explain any observation away, which makes false modes."""
        return False

    @property
    def has_false_modes(self) -> bool:
        """Whether it is usual for some chains to settle far below the rest, as in a mixture."""
        return False

    def with_outlier_term(self, on: bool) -> Self:
        return self

    @property
    def tuning(self) -> Any:
        """All that a checkpoint must hold of it, as a pytree."""
        return self

    def with_tuning(self, tuning: Any) -> Self:
        return tuning

    # Its shape and its costs

    @property
    def size(self) -> int:
        return len(self.spread)

    @property
    def unknowns(self) -> int:
        """The length of a guess."""
        return 1

    @property
    def log_likelihood_offset(self) -> float:
        return 0.0

    @property
    def walls(self) -> Box | None:
        """The bounds at which trajectories are to be reflected."""
        return None

    @property
    def is_walled(self) -> Bool[np.ndarray, " parameters"]:
        """Whether each coordinate is bounded, by `walls` or by a steep gradient."""
        return np.zeros(self.size, bool)

    @property
    def step_range(self) -> tuple[float, float]:
        """The shortest and the longest leapfrog step that is worth taking with its gradient."""
        return 0.0, (4.0 if self.walls is None else 1.0)

    @property
    def most_leapfrogs(self) -> float:
        """Where a trajectory's error does not shrink with its step, more steps only add to the cost."""
        return math.inf

    @property
    def gradient_cost(self) -> float:
        return 2 * self.cost

    @property
    def lanes(self) -> int:
        """The chains that one CPU core advances for little more than the cost of one."""
        return 32

    @property
    def is_small(self) -> bool:
        """Whether compiling it quickly matters more than the speed of its loops."""
        return True

    @property
    def numbers_a_chain(self) -> int:
        """Roughly the memory that one chain works in."""
        return 10 * self.size
