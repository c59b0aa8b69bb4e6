"""The likelihood of routes: log π(a | s) = α·(r(s, a) + V(s') − V(s)).

Along a trip the values cancel, so without lapses only those of the states where trips start and end are needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.host import on_host
from jbirl.core.tracing import pytree, static
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.fast.shortcut import PLAIN_PLANNER, remembered, shortcut
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.likelihood import Likelihood, Theta
from jbirl.model.model import Model
from jbirl.model.payments import Payments
from jbirl.model.rewards import RewardMap

if TYPE_CHECKING:
    from jbirl.fast.routes.values import RouteValues

SUPPORTED = PLAIN_PLANNER | {"tasks"}
MULTIPLICATIONS_A_PAIR = 5000.0
# Second derivatives are central differences of the exact gradient, over this change in any log weight.
DIFFERENCE = 1e-5

# α × each row's reward, and then the lapse rate.
Inputs = Float[Array, "lanes inputs"]
Vector = Float[np.ndarray, " size"]


class Trips:
    """The observed moves, and their log likelihood on the host."""

    def __init__(
        self, payments: Payments, demos: TaskDemonstrations, *, has_lapses: bool, is_reused: bool = True
    ) -> None:
        # Loaded here, since other fits should not wait for SciPy.
        from jbirl.fast.routes.values import RouteValues

        tasks, (task, state, action, count, which) = payments.tasks, demos.tally
        pair, self.has_lapses, self.count = tasks.pair_of(task, state, action), has_lapses, count.astype(float)
        self.row = payments.for_pairs(task, pair)
        keys, ends = np.unique([tasks.key(task, state), tasks.key(task, tasks.outcomes.next_state[pair])], False, True)
        self.before, self.after = ends.reshape(2, -1)
        self.uniform = 1 / np.bincount(tasks.options(task, state)[0], minlength=len(task))
        self.balance = np.bincount(self.after, count, len(keys)) - np.bincount(self.before, count, len(keys))

        can_end = RouteValues(payments, tasks.places(keys), demos.visited, is_reused=False).can_end
        for faulty, cause in (
            (~can_end[self.before], "there is no decision at {place}: no policy is sure to end from there"),
            (
                ~can_end[self.after] & (not has_lapses),
                "only a lapse takes action {action!r} at {place}, since after it no policy is sure to end; "
                "give the expert a lapse rate",
            ),
        ):
            if faulty.any():
                at = which[np.argmax(faulty[which])]
                words = {"place": tasks.describe_place(task[at], state[at]), "action": tasks.actions[action[at]]}
                demos.origin.refuse(faulty[which], f"at discount 1 {cause.format(**words)}", np.argmax(faulty[which]))
        needed = (self.balance != 0) | has_lapses
        self.balance, self.keys = self.balance[needed], keys[needed]
        question = payments, tasks.places(self.keys), demos.visited
        self._values = functools.partial(RouteValues, *question, is_reused=is_reused and not has_lapses)

    @functools.cached_property
    def values(self) -> RouteValues:
        return self._values()

    def __call__(self, inputs: Vector) -> tuple[float, Callable[[], Vector]]:
        """The log likelihood, and a function that gives its gradient."""
        paid, lapse = inputs[:-1], inputs[-1]
        if not np.isfinite(inputs).all() or (sums := self.values(paid)) is None:
            return -np.inf, lambda: np.zeros(len(inputs))

        def gradient(meant: Vector, by_value: Vector, by_lapse: float) -> Vector:
            return np.append(np.bincount(self.row, meant, len(paid)) + sums.pull_back(by_value), by_lapse)

        if not self.has_lapses:
            return self.total(paid, sums.values), lambda: gradient(self.count, self.balance, 0.0)
        log_choice = paid[self.row] + sums.values[self.after] - sums.values[self.before]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            terms = np.logaddexp(np.log1p(-lapse) + log_choice, np.log(lapse * self.uniform))
            meant = np.nan_to_num(self.count * (1 - lapse) * np.exp(log_choice - terms))
            by_lapse = np.nan_to_num(self.count @ (self.uniform * np.exp(-terms)) - meant.sum() / (1 - lapse))
        places = len(sums.values)
        by_value = np.bincount(self.after, meant, places) - np.bincount(self.before, meant, places)
        return self.count @ terms, lambda: gradient(meant, by_value, by_lapse)

    def total(self, paid: Vector, values: Vector) -> float:
        """Without lapses, from the values at `keys`."""
        return self.count @ paid[self.row] + self.balance @ values

    def with_gradient(self, inputs: Vector) -> Vector:
        total, gradient = self(inputs)
        return np.append(total, gradient())

    def curvature(self, inputs: Vector, direction: Vector) -> Vector:
        """The Hessian times `direction`."""
        if not direction.any():
            return direction
        step = DIFFERENCE / np.abs(direction).max()
        return (self(inputs + step * direction)[1]() - self(inputs - step * direction)[1]()) / (2 * step)


@pytree
class RouteLikelihood(Likelihood):
    reward_map: RewardMap
    trips: Trips = static()
    pairs: int = static()

    @property
    def observations(self) -> Float[np.ndarray, ""]:
        return self.trips.count.sum()

    @property
    def cost(self) -> float:
        return MULTIPLICATIONS_A_PAIR * self.pairs

    @property
    def memory(self) -> int:
        return 8 * self.pairs

    @property
    def may_be_zero(self) -> bool:
        return True

    def inputs(self, theta: Theta) -> Inputs:
        parts = self.space.split(theta, axis=0)
        paid = jax.vmap(self.reward_map, -1)(parts["reward"]).astype(theta.dtype) * parts["alpha"][:, None]
        return jnp.column_stack([paid, parts["lapse"] * self.lapse_scale])

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        total = log_likelihoods(self.trips, self.inputs(theta))
        return total, jnp.zeros_like(total)[None]


@remembered
@shortcut(SUPPORTED)
def likelihood(model: Model) -> RouteLikelihood | None:
    """For a soft planner where every move is certain and episodes must end."""
    is_network = model.mdp.are_routes if model.has_tasks else model.mdp.is_large_network
    if not (is_network and model.expert.soft and model.demos.n_decisions):
        return None
    model = model.in_tasks
    trips = Trips(model.payments, model.demos, has_lapses="lapse" in model.space)
    return RouteLikelihood(model.space, model.reward_map, trips, len(model.mdp.pairs.state))


def _each_lane(function: Callable[..., Vector | float], shape: tuple[int, ...], *arguments: Inputs) -> Array:
    return on_host(lambda *lanes: np.array(list(map(function, *lanes))), shape, *arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_likelihoods(trips: Trips, inputs: Inputs) -> PerLane:
    return _each_lane(lambda one: trips(one)[0], inputs.shape[:1], inputs)


@log_likelihoods.defjvp
def _first_derivative(trips: Trips, primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[PerLane, PerLane]:
    total, gradient = _with_gradient(trips, *primals)
    return total, (gradient * tangents[0]).sum(axis=1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradient(trips: Trips, inputs: Inputs) -> tuple[PerLane, Inputs]:
    both = _each_lane(trips.with_gradient, (len(inputs), inputs.shape[1] + 1), inputs)
    return both[:, 0], both[:, 1:]


@_with_gradient.defjvp
def _second_derivative(trips: Trips, primals: tuple[Inputs], tangents: tuple[Inputs]) -> Any:
    (inputs,), (direction,) = primals, tangents
    total, gradient = _with_gradient(trips, inputs)

    def times_hessian(_: object, vector: Inputs) -> Inputs:
        return _each_lane(trips.curvature, inputs.shape, inputs, vector)

    # The one public way to tell JAX that an opaque function is linear, and its own transpose.
    change = jax.lax.custom_linear_solve(lambda vector: vector, direction, times_hessian, symmetric=True)
    return (total, gradient), ((gradient * direction).sum(axis=1), change)
