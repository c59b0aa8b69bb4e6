"""How parameters θ become a reward: an array [states] or [states, actions]."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, ArrayLike, Float, Int

from jbirl.core.digest import digest, probes, rounded
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import Labelled, aligned, is_numbering, labels_along
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.tracing import AnyArray, in_precision, pytree, static
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.rewards import check_reward_on
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.unrolled import repeated

if TYPE_CHECKING:
    import xarray as xr

    from jbirl.mdp.tasks import Tasks

PAID = {"occupying": "on occupying", "arrival": "on arrival", "pair": "on state-action pairs"}

RewardArray = Float[Array, " states"] | Float[Array, "states actions"]
RewardMap = Callable[[Float[Array, " weights"]], RewardArray]


@dataclass(frozen=True, eq=False)
class Features:
    """A reward that is linear in named features, with one parameter for each.

    Where they depend on the next state, `by_transition` has them for each of `mdp.transitions`, and `values` has
    their expectations.
    """

    values: Float[np.ndarray, "states features"] | Float[np.ndarray, "states actions features"]
    names: Labels
    by_transition: Float[np.ndarray, "transitions features"] | None
    labelled: list[Any]
    """The states and actions that a DataFrame or the like named, until `in_world` puts them in order."""

    def __init__(
        self, values: ArrayLike, names: Iterable[Any] | None = None, by_transition: ArrayLike | None = None
    ) -> None:
        table = np.array(values, float)
        if table.ndim not in (2, 3) or not table.shape[-1]:
            raise InputError(f"features: expected (states, features) or (states, actions, features), got {table.shape}")
        own = labels_along(values)
        if (
            own
            and isinstance(values, list | tuple)
            and len({str([*map(list, labels_along(part))]) for part in values}) > 1
        ):
            raise InputError("features: the tables in the list must have the same labels, in the same order")
        columns = Labels() if not own or own[-1] is None or is_numbering(own[-1]) else Labels(map(as_label, own[-1]))
        names = Labels.of((columns or None) if names is None else names, table.shape[-1], "feature")
        # Names that are not the columns' own rename them.
        if set(names) & set(columns):
            table = table[..., columns.locate(names, "feature", Origin("features"))]
        object.__setattr__(self, "labelled", own[:-1])
        object.__setattr__(self, "values", table)
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "by_transition", None if by_transition is None else np.array(by_transition, float))

    def in_world(self, world: MDP | Tasks) -> Features:
        if not self.labelled:
            return self
        table, axes = Labelled(self.values, self.labelled), (("state", world.states), ("action", world.action_names))
        values = world.aligned(table, "features") if isinstance(world, MDP) else aligned(table, "features", *axes)
        return Features(values, self.names, self.by_transition)


@jax.tree_util.register_static
class RewardFunction:
    """Any differentiable JAX function from a vector of parameters, one for each of `names`, to a reward.

    It is traced once, in the precision that JAX is set to then. JAX fails on a NumPy constant that is traced in both.
    """

    def __init__(self, function: RewardMap, names: Iterable[Any]) -> None:
        listed = list(names)
        self.names = Labels.of(listed, len(listed), "parameter")
        self._function = function
        # A GPU would otherwise round the factors of a matrix product to three digits.
        with jax.default_matmul_precision("highest"):
            self._traced = jax.make_jaxpr(function)(np.zeros(len(listed)))
        if len(self._traced.out_avals) != 1:
            raise InputError("the function must return one array")
        self.shape: tuple[int, ...] = self._traced.out_avals[0].shape

    def __call__(self, weights: Float[Array, " weights"]) -> RewardArray:
        return jaxpr_as_fun(self._traced)(weights.astype(self._traced.in_avals[0].dtype))[0]

    def __getstate__(self) -> tuple[bytes, Labels, bool]:
        import cloudpickle

        # A traced function cannot be pickled, and `pickle` itself takes no lambda.
        return cloudpickle.dumps(self._function), self.names, self._traced.in_avals[0].dtype == np.float64

    def __setstate__(self, state: tuple[bytes, Labels, bool]) -> None:
        function, names, in_float64 = state
        with jax.enable_x64(in_float64):
            RewardFunction.__init__(self, pickle.loads(function), names)


@pytree
class OneAState:
    def __call__(self, weights: Float[Array, " states"]) -> Float[Array, " states"]:
        return weights


@pytree
class Linear:
    features: Float[AnyArray, "*where features"]

    def __call__(self, weights: Float[Array, " features"]) -> Float[Array, "*where"]:
        return jnp.matmul(self.features, weights, precision="highest")


@pytree
class AtEveryStep:
    """The reward of a world with a horizon, over the states of its unrolled form."""

    reward_map: RewardMap
    horizon: int = static()

    def __call__(self, weights: Float[Array, " weights"]) -> RewardArray:
        return repeated(jnp.asarray(self.reward_map(weights)), self.horizon + 1)


@pytree
class MoveRewards:
    """A reward on transitions, for what needs more than its expectation under the world's own probabilities."""

    features: Float[AnyArray, "transitions features"]
    cell: Int[AnyArray, " transitions"]
    shape: tuple[int, ...] = static()
    layers: int = static()

    @staticmethod
    def of(mdp: MDP, features: Float[np.ndarray, "transitions features"]) -> MoveRewards:
        state, action, _, _ = mdp.transitions
        if len(features) != len(state):
            raise InputError(f"expected features by transition for {len(state)} transitions, got {len(features)}")
        return MoveRewards(features, state * mdp.n_actions + action, mdp.legal.shape, (mdp.horizon or 0) + 1)

    def __call__(self, weights: Float[Array, "weights lanes"]) -> Float[Array, "transitions lanes"]:
        return jnp.matmul(self.features, weights, precision="highest")

    def expected(self, terms: Float[Array, " transitions"]) -> Float[Array, "states actions"]:
        """In the unrolled world, from each transition's probability × reward."""
        table = jnp.zeros(np.prod(self.shape), terms.dtype).at[self.cell].add(terms)
        return repeated(table.reshape(self.shape), self.layers)


@pytree
class Gathered(RewardFunction):
    """A reward whose every entry is one of another's."""

    whole: RewardMap
    index: Int[AnyArray, "*where"]
    names: Labels = static()  # type: ignore[misc]

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.index.shape

    def __call__(self, weights: Float[Array, " weights"]) -> Float[Array, "*where"]:
        return jnp.ravel(self.whole(weights))[self.index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Gathered, (self.whole, self.index, self.names)


def rewards_on_host(
    reward_map: RewardMap, weights: Float[np.ndarray, "draws weights"]
) -> Float[np.ndarray, "draws states *actions"]:
    """The reward under each draw. Only a function's costs a compilation."""
    if isinstance(reward_map, Linear):
        return np.tensordot(weights, reward_map.features, (1, -1))
    if isinstance(reward_map, OneAState):
        return weights
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.asarray(_rewards_of_function(in_precision(reward_map), weights), float)


@jax.jit
def _rewards_of_function(function: RewardMap, weights: Float[Array, "draws weights"]) -> Array:
    return jax.vmap(function)(weights)


def describe_reward(reward: Features | TaskTable | RewardFunction | None, names: Labels, on: RewardOn) -> str:
    kind = (
        "one a state" if reward is None else "of a function" if isinstance(reward, RewardFunction) else "one a feature"
    )
    return f"{counted(len(names), 'parameter')}, {kind}, paid {PAID[on]}"


def reward_to_dataset(reward: Features | RewardFunction | None, on: RewardOn) -> xr.Dataset | None:
    """None for a function."""
    import xarray as xr

    if isinstance(reward, RewardFunction):
        return None
    if reward is None:
        return xr.Dataset(attrs={"reward_on": on})
    dimensions = (*("state", "action")[: reward.values.ndim - 1], "feature")
    variables = {"features": (dimensions, reward.values)}
    if reward.by_transition is not None:
        variables["features_by_transition"] = ("transition", "feature"), reward.by_transition
    return xr.Dataset(variables, {"feature": reward.names.to_array()}, {"reward_on": on})


def reward_from_dataset(saved: xr.Dataset) -> tuple[Features | None, RewardOn]:
    if "features" not in saved:
        return None, saved.attrs["reward_on"]
    names = Labels(saved["feature"].values.tolist())
    by_transition = saved["features_by_transition"].values if "features_by_transition" in saved else None
    return Features(saved["features"].values, names, by_transition), saved.attrs["reward_on"]


def reward_fingerprint(reward_map: RewardMap, names: Labels, on: RewardOn) -> str:
    if isinstance(reward_map, RewardFunction):
        # One operation at a time, which rounds alike on every machine.
        with jax.enable_x64(True):
            return digest(names, on, *(rounded(reward_map(jnp.asarray(probe))) for probe in probes(len(names))))
    return digest(names, on, *jax.tree.leaves(reward_map))


def paid_on(reward: Features | TaskTable | RewardFunction | None, asked: RewardOn) -> RewardOn:
    if isinstance(reward, TaskTable):
        on = check_reward_on(asked, on_pairs=reward.on_pairs if asked == "pair" else reward.action is not None)
        return "pair" if reward.on_pairs else on
    return check_reward_on(asked, on_pairs=reward is not None and len(_shape(reward)) == 2)


def _shape(reward: Features | RewardFunction) -> tuple[int, ...]:
    return reward.values.shape[:-1] if isinstance(reward, Features) else reward.shape


def reward_map_in(mdp: MDP, reward: Features | RewardFunction | None) -> RewardMap:
    """Checked against the world."""
    if reward is None:
        return OneAState()
    shape = _shape(reward)
    if shape not in ((mdp.n_states,), mdp.legal.shape):
        raise InputError(f"the reward must have the shape {(mdp.n_states,)} or {mdp.legal.shape}, got {shape}")
    if isinstance(reward, RewardFunction):
        return reward
    values = np.where(mdp.legal[..., None], reward.values, 0.0) if len(shape) == 2 else reward.values
    if len(faulty := np.argwhere(~np.isfinite(values))):
        state, feature = mdp.states[faulty[0, 0]], reward.names[faulty[0, -1]]
        raise InputError(f"feature {feature!r} at state {state!r} is not a finite number")
    return Linear(values)
