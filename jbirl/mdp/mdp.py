"""The labelled finite MDP."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import aligned, is_numbering, labels_along
from jbirl.core.labels import Labels, counted
from jbirl.core.sparse import find
from jbirl.core.tracing import is_traced
from jbirl.core.wording import option
from jbirl.mdp.absorbing import absorbing_kernel
from jbirl.mdp.graph import Exits, doomed, exits_of, levels_of, reachable
from jbirl.mdp.kernel import BARRED, MAX_SWEPT_DISCOUNT, Kernel, slot_of
from jbirl.mdp.levels import levels_kernel
from jbirl.mdp.moves import Entries
from jbirl.mdp.states import facts_as_variables, facts_of, history_of, saved_states, states_in_words

if TYPE_CHECKING:
    import xarray as xr

SUM_TOLERANCE = 0.02
SUM_ROUNDING = 1e-4
SUMS_NAMED = 20
# Tables [states, actions] with more cells than this, and this many for each legal pair, are not built from files.
SMALL_TABLE, CELLS_A_PAIR = 2**20, 16
MIN_NETWORK_STATES = 100
AXES = ("state", "action", "next_state")


class Transitions(NamedTuple):
    """The non-zero P(next_state | state, action), sorted by state, action and next state."""

    state: Int[np.ndarray, " entries"]
    action: Int[np.ndarray, " entries"]
    next_state: Int[np.ndarray, " entries"]
    probability: Float[np.ndarray, " entries"]


class ListedMoves(NamedTuple):
    """A world's possible moves, pair by pair, as positions in its labels. A move of every task has the task −1."""

    pair: Int[np.ndarray, " moves"]
    task: Int[np.ndarray, " moves"]
    state: Int[np.ndarray, " moves"]
    action: Int[np.ndarray, " moves"]
    next_state: Int[np.ndarray, " moves"]


class Packing(NamedTuple):
    """The action that each column of a packed table stands for at each state, or −1."""

    names: Labels
    action: Int[np.ndarray, "states columns"]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """A finite MDP. Build one with `jbirl.read_mdp` or a `from_` method.

    A pair with no transitions is illegal, and a state with no legal action is terminal.
    `layout` holds the row and column at which maps draw each state, with −1 for one that they leave out.
    `points` holds each state's x and y in a network, or NaN. Where tables [states, actions] would be large and nearly
    empty, a task has a `packing`: each state's actions fill the first columns, and `action_label` names them.
    With a `horizon`, an episode has at most that many decisions, and values and policies have a first axis of steps.
    If the probabilities are `unknown`, those in `transitions` only mark the possible moves, and a fit infers them.
    `dead_ends` are terminal states with the value −∞, as all but the goal are in a task of reaching one.
    """

    states: Labels
    actions: Labels
    transitions: Transitions
    discount: float
    layout: Int[np.ndarray, "states 2"] | None = None
    points: Float[np.ndarray, "states 2"] | None = dataclasses.field(default=None, kw_only=True)
    packing: Packing | None = dataclasses.field(default=None, kw_only=True)
    horizon: int | None = dataclasses.field(default=None, kw_only=True)
    unknown: bool = dataclasses.field(default=False, kw_only=True)
    dead_ends: Int[np.ndarray, " some"] | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_discount(self.discount)
        check_horizon(self.horizon, self.n_states, self.n_actions)
        if self.layout is not None and self.layout.shape != (self.n_states, 2):
            raise InputError(f"the layout needs a row and a column for each of the {self.n_states} states")

    @staticmethod
    def from_dense(
        probabilities: Float[ArrayLike, "states actions states"],
        discount: float,
        *,
        axes: str | Sequence[str] | None = None,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        layout: Int[ArrayLike, "states 2"] | None = None,
    ) -> MDP:
        """From P[state, action, next_state], or with the `axes` in another order. A row of zeros is an illegal action.

        One matrix an action, as in MDPtoolbox, is `axes=("action", "state", "next_state")`. With as many actions as
        states the shape cannot show that, so `axes` must be given, unless both readings are the same world.
        """
        if _holds_sparse_matrices(probabilities):
            return MDP.from_matrices(probabilities, discount, states=states, actions=actions, layout=layout)
        order = axes.replace(",", " ").split() if isinstance(axes, str) else list(axes or AXES)
        if len(order) != len(AXES) or set(order) != set(AXES):
            raise InputError(f"transitions: axes must be {AXES} in some order, got {axes!r}")
        states = _own_labels(states, probabilities, order.index("state"), "state")
        actions = _own_labels(actions, probabilities, order.index("action"), "action")
        named = {"state": states, "action": actions, "next_state": states}
        given = _as_floats(_in_order(probabilities, *((axis, named[axis]) for axis in order)))
        tensor = given.transpose([order.index(axis) for axis in AXES]) if given.ndim == 3 else given
        if tensor.ndim != 3 or tensor.shape[0] != tensor.shape[2]:
            raise InputError(
                f"transitions: the shape {given.shape} does not fit P[{', '.join(order)}]; "
                "give another order as, say, axes=('action', 'state', 'next_state')"
            )
        if axes is None and len(set(tensor.shape)) == 1 and not np.array_equal(tensor, tensor.swapaxes(0, 1), True):
            raise InputError(
                f"transitions: with as many actions as states, the shape {given.shape} does not show the order of the "
                f"axes; pass axes={AXES}, or for one matrix an action axes=('action', 'state', 'next_state')"
            )
        state, action, next_state = np.nonzero(tensor)
        return MDP.from_sparse(
            state,
            action,
            next_state,
            tensor[state, action, next_state],
            discount,
            states=Labels.of(states, tensor.shape[0], "state"),
            actions=Labels.of(actions, tensor.shape[1], "action"),
            layout=layout,
        )

    @staticmethod
    def from_matrices(
        matrices: Any,
        discount: float,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        layout: Int[ArrayLike, "states 2"] | None = None,
    ) -> MDP:
        """From one matrix P[state, next_state] an action, SciPy's sparse or dense. A row of zeros is illegal."""
        if hasattr(matrices, "isel"):
            order = "action", "state", "next_state"
            return MDP.from_dense(matrices, discount, axes=order, states=states, actions=actions, layout=layout)
        for matrix in (matrices := list(matrices)):
            states = _own_labels(states, matrix, 0, "state")
        parts = [_nonzero(_in_order(matrix, ("state", states), ("next_state", states))) for matrix in matrices]
        shapes = sorted({part.shape for part in parts})
        if len(shapes) != 1 or shapes[0][0] != shapes[0][1]:
            raise InputError(f"transitions: expected square matrices of one size, one an action, got {shapes}")
        return MDP.from_sparse(
            np.concatenate([part.row for part in parts]),
            np.repeat(np.arange(len(parts)), [part.nnz for part in parts]),
            np.concatenate([part.col for part in parts]),
            np.concatenate([part.data for part in parts]),
            discount,
            states=Labels.of(states, shapes[0][0], "state"),
            actions=Labels.of(actions, len(parts), "action"),
            layout=layout,
        )

    @staticmethod
    def from_pairs(
        state: Int[ArrayLike, " pairs"],
        action: Int[ArrayLike, " pairs"],
        probabilities: Any,
        discount: float,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        layout: Int[ArrayLike, "states 2"] | None = None,
    ) -> MDP:
        """From the legal pairs and a matrix P[pair, next_state]: QuantEcon's `s_indices`, `a_indices` and `Q`."""
        if (
            states is None
            and (own := labels_along(probabilities)[1:])
            and own[0] is not None
            and not is_numbering(own[0])
        ):
            raise InputError("transitions: the matrix's columns have labels, so give `states` in the order of `state`")
        states = _own_labels(states, None, 0, "state")
        matrix = _nonzero(_in_order(probabilities, ("pair", None), ("next_state", states)))
        origin = Origin("transitions")
        pairs, count = matrix.shape
        if not np.shape(state) == np.shape(action) == (pairs,):
            raise origin.error(f"expected a state and an action for each of the matrix's {pairs} rows")
        if len(empty := np.setdiff1d(np.arange(pairs), matrix.row)):
            raise origin.error("the probabilities sum to 0, not 1", empty[0])
        return MDP.from_sparse(
            np.asarray(state)[matrix.row],
            np.asarray(action)[matrix.row],
            matrix.col,
            matrix.data,
            discount,
            states=Labels.of(states, count, "state"),
            actions=actions,
            layout=layout,
        )

    @staticmethod
    def from_sparse(
        state: Int[ArrayLike, " entries"],
        action: Int[ArrayLike, " entries"],
        next_state: Int[ArrayLike, " entries"],
        probability: Float[ArrayLike, " entries"],
        discount: float,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        layout: Int[ArrayLike, "states 2"] | None = None,
        origin: Origin | None = None,
    ) -> MDP:
        """From entries that give positions in `states` and `actions`. Repeated entries add up."""
        check_discount(discount)
        source = origin or Origin("transitions")
        entries = Transitions(
            np.asarray(state), np.asarray(action), np.asarray(next_state), np.asarray(probability, float)
        )
        if entries.state.ndim != 1 or len({part.shape for part in entries}) != 1:
            raise source.error("state, action, next_state and probability must be flat and of one length")
        if not len(entries.state):
            raise source.error("there are no transitions")
        limits.require_within(len(entries.state), limits.MAX_TRANSITIONS, "transitions", source.name)
        state_labels = _labels_for(states, (entries.state, entries.next_state), "state", source)
        action_labels = _labels_for(actions, (entries.action,), "action", source)
        pairs = len(state_labels) * len(action_labels)
        limits.require_within(pairs, limits.MAX_PAIRS, "pairs of a state and an action", source.name)
        transitions = _normalised(entries, state_labels, action_labels, source, cite_rows=origin is not None)
        cells = None if layout is None else np.asarray(_cells(layout, state_labels), np.int32)
        return MDP(state_labels, action_labels, transitions, float(discount), cells)

    def with_horizon(self, horizon: int | None) -> MDP:
        """The same world, in which an episode has at most this many decisions."""
        return self if horizon is None and self.horizon is None else dataclasses.replace(self, horizon=horizon)

    def with_probabilities(self, probabilities: Float[ArrayLike, " transitions"]) -> MDP:
        """The same moves with other probabilities, in the order of `transitions`. The solvers differentiate by them."""
        if np.shape(probabilities) != (expected := self.transitions.state.shape):
            raise InputError(f"expected {expected[0]} probabilities, one a transition, got {np.shape(probabilities)}")
        if is_traced(probabilities):
            from jbirl.mdp.reweighted import Reweighted

            parts = {field.name: getattr(self, field.name) for field in dataclasses.fields(MDP)}
            parts |= {"transitions": self.transitions._replace(probability=probabilities), "unknown": False}  # type: ignore[arg-type]
            return Reweighted(**parts, template=self.numbered)
        given = self.transitions._replace(probability=np.asarray(probabilities, float))
        transitions = _normalised(given, self.states, self.actions, Origin("probabilities"), cite_rows=False)
        return dataclasses.replace(self, transitions=transitions, unknown=False)

    @functools.cached_property
    def numbered(self) -> MDP:
        """With 1 + each transition's position in place of its probability."""
        numbers = 1.0 + np.arange(len(self.transitions.state))
        return dataclasses.replace(self, transitions=self.transitions._replace(probability=numbers), unknown=False)

    @property
    def history(self) -> str | None:
        """`"previous_state"` or `"previous_action"`, if its states remember that. See `jbirl.with_history`."""
        return history_of(self.rolled.states)

    @property
    def is_of_choices(self) -> bool:
        """Whether `jbirl.read_choices` gave it."""
        return "situation" in facts_of(self.rolled.states)

    @property
    def is_uncertain(self) -> bool:
        """Whether some pair has several successors with unknown probabilities."""
        return self.rolled.unknown and len(self.rolled.transitions.state) > self.rolled.legal.sum()

    def require_known(self) -> None:
        if self.is_uncertain:
            raise InputError(
                "this world's probabilities are unknown, and only a fit infers them; give them in a column "
                "'probability', or with `with_probabilities`"
            )

    @property
    def listed_moves(self) -> ListedMoves:
        state, column, next_state, _ = self.transitions
        pair = np.cumsum(np.append(False, (np.diff(state) != 0) | (np.diff(column) != 0)), dtype=np.int32)
        return ListedMoves(pair, np.full(len(pair), -1, np.int32), state, self.action_at(state, column), next_state)

    @property
    def unrolled(self) -> MDP:
        """With a state for each step and state, and no horizon. Without one, the world itself."""
        return self if self.horizon is None else self._unrolled

    @functools.cached_property
    def _unrolled(self) -> MDP:
        from jbirl.mdp.unrolled import Unrolled

        return Unrolled(self, int(self.horizon or 0))

    @property
    def rolled(self) -> MDP:
        """The world that this one is the `unrolled` form of."""
        return self

    def at_every_step(self, by_state: Any) -> Any:
        """An array over the `rolled` world's states, as one over this world's."""
        return by_state

    def by_step(self, by_state: Any) -> Any:
        """An array over this world's states, as users of the `rolled` world see it."""
        return by_state

    def transitions_from(self, states: Int[np.ndarray, " some"]) -> Transitions:
        """With positions in `states` as their `state`."""
        first, end = (np.searchsorted(self.transitions.state, states, side) for side in ("left", "right"))
        row = np.repeat(np.arange(len(states)), end - first)
        entry = np.arange(len(row)) + (end - np.cumsum(end - first))[row]
        return Transitions(row, *(part[entry] for part in self.transitions[1:]))

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_actions(self) -> int:
        return len(self.actions)

    @property
    def action_names(self) -> Labels:
        return self.actions if self.packing is None else self.packing.names

    def action_at(self, state: Any, column: Any) -> Any:
        """The position in `action_names` of the action in a table's column. The column −1 stays so."""
        return column if self.packing is None else np.where(column < 0, -1, self.packing.action[state, column])

    def action_label(self, state: int, column: int) -> str:
        return self.action_names[self.action_at(state, column)]

    def column_of(self, state: Int[np.ndarray, " n"], action: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """The inverse of `action_at`, with −1 for an action that has no column."""
        if self.packing is None:
            return action
        keys, column = self._packed_pairs
        found = find(keys, state * np.int64(len(self.packing.names)) + action)
        return np.where((found < 0) | (action < 0), -1, column[found])

    def aligned(self, table: Any, what: str, absent: float | None = None) -> Any:
        """A labelled table [states], [states, actions] or [states, actions, states] in this world's order."""
        if not (own := labels_along(table)):
            return table
        world = self.rolled
        is_wide = world.packing is not None and len(own) > 1 and own[1] is not None
        actions = world.action_names if is_wide else world.actions
        wide = aligned(
            table, what, ("state", world.states), ("action", actions), ("state", world.states), absent=absent
        )
        if world.packing is None or not is_wide or len(wide) != world.n_states:
            return wide
        packed = wide[np.arange(world.n_states)[:, None], world.packing.action]
        packed[~world.legal] = 0
        return packed

    @functools.cached_property
    def _packed_pairs(self) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
        state, column = np.nonzero(self.legal)
        return state * len(self.action_names) + self.action_at(state, column), column

    @functools.cached_property
    def legal(self) -> Bool[np.ndarray, "states actions"]:
        legal = np.zeros((self.n_states, self.n_actions), bool)
        legal[self.transitions.state, self.transitions.action] = True
        return legal

    @functools.cached_property
    def terminal(self) -> Bool[np.ndarray, " states"]:
        return self.legal.sum(axis=1) == 0

    @property
    def has_certain_moves(self) -> bool:
        """Whether every legal action has one successor."""
        return len(self.transitions.state) == self.legal.sum()

    @property
    def may_not_end(self) -> bool:
        """Whether episodes must end, since the discount is 1, and yet can go round a cycle."""
        return self.discount == 1 and self.horizon is None and self.levels is None

    @property
    def is_large_network(self) -> bool:
        """Whether every move is certain, episodes must end, and the general solver would be slower than `routes`."""
        is_large = self.n_states >= MIN_NETWORK_STATES and self.may_not_end
        return is_large and self.has_certain_moves

    @property
    def hopeless(self) -> Bool[np.ndarray, " states"]:
        """Where no policy is sure to avoid a dead end or, at discount 1, to end. The value there is −∞."""
        return self._exits.hopeless if self.may_not_end else self._doomed

    @functools.cached_property
    def _doomed(self) -> Bool[np.ndarray, " states"]:
        if (world := self.rolled).dead_ends is None:
            return np.zeros(self.n_states, bool)
        return self.at_every_step(doomed(world.transitions, world.dead_ends, world.n_states))

    @property
    def deciding(self) -> Bool[np.ndarray, " states"]:
        return ~(self.terminal | self.hopeless)

    @functools.cached_property
    def safe(self) -> Bool[np.ndarray, "states actions"]:
        """The legal actions that cannot lead to a `hopeless` state. Only a lapse takes the others."""
        if not self.hopeless.any():
            return self.legal
        (state, action, next_state, _), safe = self.rolled.transitions, self.rolled.legal.copy()
        risky = self.hopeless[next_state]
        safe[state[risky], action[risky]] = False
        return self.at_every_step(safe) & self.legal

    def reached_from(self, start: Bool[np.ndarray, " states"], *, lapses: bool = True) -> Bool[np.ndarray, " states"]:
        state, action, next_state, _ = self.transitions
        goes_on = self.deciding[state] if lapses else self.safe[state, action]
        return reachable(state[goes_on], next_state[goes_on], start)

    @property
    def kernel(self) -> Kernel:
        return self.kernel_for(self.discount)

    def kernel_for(self, discount: float) -> Kernel:
        """The kernel whose solver suits discounts up to `discount`, or in a world with cycles only 1 if that is 1."""
        if self.levels is not None:
            return self._avoiding_dead_ends(self._levels_kernel)
        if discount == 1:
            return self._absorbing_kernel
        return self._avoiding_dead_ends(self._newton_kernel if discount > MAX_SWEPT_DISCOUNT else self.swept_kernel)

    def _avoiding_dead_ends(self, kernel: Kernel) -> Kernel:
        """A hopeless state keeps one slot open, so that its value is finite. No safe action ever reads it."""
        if self.rolled.dead_ends is None:
            return kernel
        is_open = np.asarray(kernel.to_slots(self.safe), bool)
        is_open[0] |= ~is_open.any(axis=0)
        return dataclasses.replace(kernel, barred=np.where(is_open, 0.0, BARRED))

    @functools.cached_property
    def swept_kernel(self) -> Kernel:
        return Kernel.build(*self.transitions, self.legal)

    @functools.cached_property
    def _newton_kernel(self) -> Kernel:
        return self.swept_kernel.with_newton(*self.transitions, self.legal)

    @functools.cached_property
    def levels(self) -> Int[np.ndarray, " states"] | None:
        """The most moves that can follow each state, or None if the world has a cycle."""
        return levels_of(self.transitions.state, self.transitions.next_state, self.terminal)

    @functools.cached_property
    def _levels_kernel(self) -> Kernel:
        assert self.levels is not None
        state, action, next_state, probability = self.transitions
        entries = Entries(slot_of(self.legal)[state, action], state, next_state, probability)
        return levels_kernel(self.swept_kernel, entries, self.levels)

    @functools.cached_property
    def _absorbing_kernel(self) -> Kernel:
        return absorbing_kernel(self.transitions, self.legal, self._exits)

    @functools.cached_property
    def _exits(self) -> Exits:
        return self.exits()

    def exits(self, allowed: Bool[np.ndarray, "states actions"] | None = None) -> Exits:
        """How episodes can be sure to end, by any actions or by those `allowed`."""
        state, action, _, _ = self.transitions
        ends = self.terminal & ~np.isin(np.arange(self.n_states), () if self.dead_ends is None else self.dead_ends)
        exits = exits_of(self.transitions, ends, None if allowed is None else allowed[state, action])
        if not exits.safe.any():
            cause = f"the world of state {self.states[state[0]]!r} has no terminal state"
            if self.terminal.any():
                cause = f"no policy is sure to reach a terminal state, from {self.states[state[0]]!r} or any other"
            raise InputError(
                f"at discount 1 episodes must end, but there is no way to end: {cause}. "
                "Add a terminal state (one with no rows of its own), "
                f"let trips end where they do with {option('goal', 'last')}, "
                "or use a discount below 1 or a horizon"
            )
        return exits

    def probability(
        self, state: Int[np.ndarray, " n"], action: Int[np.ndarray, " n"], next_state: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, " n"]:
        """P(next_state | state, action) at the given positions."""
        found = self.transition_of(state, action, next_state)
        return np.where(found >= 0, self.transitions.probability[found], 0.0)

    def transition_of(
        self, state: Int[np.ndarray, "*n"], action: Int[np.ndarray, "*n"], next_state: Int[np.ndarray, "*n"]
    ) -> Int[np.ndarray, "*n"]:
        """Each move's position in `transitions`, or −1."""
        shape = (self.n_states, self.n_actions, self.n_states)
        known = np.ravel_multi_index(self.transitions[:3], shape)
        return find(known, np.asarray(np.ravel_multi_index((state, action, next_state), shape)))

    @property
    def fingerprint(self) -> str:
        """Of the labels, the transitions and any horizon. The discount has its own."""
        moves = *self.transitions[:3], np.float32(self.transitions.probability)
        others = *([] if self.horizon is None else [int(self.horizon)]), *(self.packing or ()), *[True] * self.unknown
        return digest(self.states, self.actions, *moves, *others, *([] if self.dead_ends is None else [self.dead_ends]))

    def to_dense(self) -> Float[np.ndarray, "states actions states"]:
        tensor = np.zeros((self.n_states, self.n_actions, self.n_states))
        tensor[self.transitions[:3]] = self.transitions.probability
        return tensor

    def describe(self) -> str:
        states = f"{states_in_words(self.states)} ({self.terminal.sum():,} terminal)"
        return f"{states}, {counted(len(self.action_names), 'action')}{self._horizon_in_words}"

    @property
    def _horizon_in_words(self) -> str:
        return "" if self.horizon is None else f", horizon {self.horizon:,}"

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        variables: dict[str, Any] = {
            f"transition_{name}": ("transition", part) for name, part in self.transitions._asdict().items()
        }
        variables |= facts_as_variables(self.states)
        if self.layout is not None:
            variables |= {"row": ("state", self.layout[:, 0]), "column": ("state", self.layout[:, 1])}
        if self.points is not None:
            variables |= {"x": ("state", self.points[:, 0]), "y": ("state", self.points[:, 1])}
        if self.dead_ends is not None:
            variables["dead_ends"] = "dead_end", self.dead_ends
        labels = {"state": self.states.to_array(), "action": self.actions.to_array()}
        if self.packing is not None:
            labels["action_name"] = self.packing.names.to_array()
            variables["packed_action"] = ("state", "action"), self.packing.action
        facts = {"discount": self.discount, "horizon": self.horizon or 0, "unknown": int(self.unknown)}
        return xr.Dataset(variables, labels, facts)

    @staticmethod
    def from_dataset(saved: xr.Dataset) -> MDP:
        return MDP(
            saved_states(saved),
            Labels(saved["action"].values.tolist()),
            Transitions(*(saved[f"transition_{name}"].values for name in Transitions._fields)),
            float(saved.attrs["discount"]),
            np.column_stack([saved["row"].values, saved["column"].values]) if "row" in saved else None,
            points=np.column_stack([saved["x"].values, saved["y"].values]) if "x" in saved else None,
            packing=Packing(Labels(saved["action_name"].values.tolist()), saved["packed_action"].values)
            if "packed_action" in saved
            else None,
            horizon=int(saved.attrs.get("horizon", 0)) or None,
            unknown=bool(saved.attrs.get("unknown", 0)),
            dead_ends=saved["dead_ends"].values if "dead_ends" in saved else None,
        )

    def __repr__(self) -> str:
        return (
            f"MDP({self.n_states} states, {self.terminal.sum()} terminal, {self.n_actions} actions, "
            f"discount {self.discount}{self._horizon_in_words})"
        )


def check_discount(discount: float) -> None:
    if not 0 <= discount <= 1:
        raise InputError(f"the discount must be at least 0 and at most 1, got {discount}")
    if limits.MAX_DISCOUNT < discount < 1:
        raise InputError(
            f"the discount {discount} is too near 1 for float64; the limit is {limits.MAX_DISCOUNT}, or 1 itself"
        )


def is_mostly_illegal(states: int, actions: int, pairs: int, small: int = SMALL_TABLE) -> bool:
    return states * actions > max(small, CELLS_A_PAIR * pairs)


def check_horizon(horizon: int | None, states: int, actions: int) -> None:
    if horizon is None:
        return
    if not (np.issubdtype(type(horizon), np.integer) and horizon >= 1):
        raise InputError(f"the horizon must be a whole number of decisions, 1 or more, got {horizon!r}")
    limits.require_within(int(horizon) * states * actions, limits.MAX_PAIRS, "steps × states × actions", "the horizon")


def name_renormalised(origin: Origin, totals: Float[np.ndarray, " sums"], describe: Callable[[int], str]) -> None:
    """Warn of the sums that are further from 1 than rounding explains, furthest first. 0 stands for no sum."""
    off = np.flatnonzero((totals > 0) & (np.abs(totals - 1) > SUM_ROUNDING + 1e-12))
    if len(off):
        worst = off[np.argsort(-np.abs(totals[off] - 1), kind="stable")[:SUMS_NAMED]]
        sums = "; ".join(f"{totals[at]:.6g} for {describe(at)}" for at in worst)
        more = f"; and {len(off) - len(worst):,} more" if len(off) > len(worst) else ""
        origin.warn(f"renormalised probabilities that sum to {sums}{more}")


def _holds_sparse_matrices(values: Any) -> bool:
    listed = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
    return listed and any(hasattr(value, "tocoo") for value in values)


def _own_labels(given: Iterable[Any] | None, values: Any, axis: int, kind: str) -> Labels | None:
    """Those given, or else any that `values` carry."""
    own = [*labels_along(values), None, None, None][axis]
    if given is None and (own is None or is_numbering(own)):
        return None
    names = given if isinstance(given, Labels) else list(own if given is None else given)  # type: ignore[arg-type]
    return Labels.of(names, len(names), kind)


def _in_order(values: Any, *axes: tuple[str, Any]) -> Any:
    """Where the states have no labels they are numbered, so that rows and columns still agree."""
    own = dict(zip((name for name, _ in axes), labels_along(values), strict=False))
    numbers = None if (rows := own.get("state")) is None else Labels.of(None, len(rows), "state")
    known = [(name.removeprefix("next_"), labels or (numbers if "state" in name else None)) for name, labels in axes]
    return aligned(values, "transitions", *((kind, labels) if labels else None for kind, labels in known), absent=0)


def _cells(layout: Any, states: Labels) -> Any:
    is_named = {"row", "column"} == set(getattr(layout, "columns", ()))
    return aligned(layout[["row", "column"]] if is_named else layout, "layout", ("state", states), absent=-1)


def _as_floats(probabilities: Any) -> Float[np.ndarray, " *shape"]:
    try:
        return np.asarray(probabilities, float)
    except (TypeError, ValueError):
        raise InputError(
            "transitions: expected an array of numbers; for sparse matrices use `from_matrices` or `from_pairs`"
        ) from None


def _nonzero(matrix: Any) -> Any:
    """A SciPy matrix of coordinates, with no stored zeros."""
    from scipy.sparse import coo_array, issparse

    given = matrix if issparse(matrix) else _as_floats(matrix)
    if given.ndim != 2:
        raise InputError(f"transitions: expected a matrix, got the shape {given.shape}")
    entries = coo_array(given, copy=True)
    entries.eliminate_zeros()
    return entries


def _labels_for(names: Iterable[Any] | None, columns: tuple[np.ndarray, ...], kind: str, origin: Origin) -> Labels:
    if any(column.dtype.kind not in "iu" or column.min() < 0 for column in columns):
        raise origin.error(f"{kind}s must be given as positions 0, 1, 2, ...; for labels use `jbirl.read_mdp`")
    needed = max(int(column.max()) for column in columns) + 1
    listed = names if names is None or isinstance(names, Labels) else list(names)
    count = needed if listed is None else max(needed, len(listed))
    limits.require_within(count, limits.MAX_STATES, f"{kind}s", origin.name)
    return Labels.of(listed, count, kind)


def _normalised(
    entries: Transitions, states: Labels, actions: Labels, origin: Origin, *, cite_rows: bool
) -> Transitions:
    def describe(pair: int) -> str:
        return f"state {states[pair // len(actions)]!r}, action {actions[pair % len(actions)]!r}"

    pair = entries.state.astype(np.int32) * np.int32(len(actions)) + entries.action.astype(np.int32)
    pair, *outcomes = normalised_outcomes(pair, *entries[2:], len(states), describe, origin, cite_rows=cite_rows)
    return Transitions(*np.divmod(pair, len(actions)), *outcomes)


def normalised_outcomes(
    pair: Int[np.ndarray, " entries"],
    next_state: Int[np.ndarray, " entries"],
    probability: Float[np.ndarray, " entries"],
    states: int,
    describe: Callable[[int], str],
    origin: Origin,
    *,
    cite_rows: bool,
) -> tuple[Int[np.ndarray, " kept"], Int[np.ndarray, " kept"], Float[np.ndarray, " kept"]]:
    """Check the probabilities, divide out rounding, sort, add up repeats and drop zeros."""

    def refuse(faulty: Bool[np.ndarray, " entries"], cause: str, values: Float[np.ndarray, " entries"]) -> None:
        def why(row: int) -> str:
            return cause.format(pair=describe(int(pair[row])), value=values[row])

        if faulty.any():
            raise (cite_rows and origin.fault(faulty, why)) or origin.error(why(int(np.argmax(faulty))))

    refuse(np.isnan(probability), "a probability of {pair} is missing", probability)
    refuse(probability < 0, "a probability of {pair} is negative ({value:g})", probability)
    sums = np.bincount(pair, probability)
    total = sums[pair]
    refuse(
        np.abs(total - 1) > SUM_TOLERANCE + 1e-12,
        "the probabilities of {pair} sum to {value:.6g}, not 1",
        total,
    )
    name_renormalised(origin, sums, describe)

    key = pair.astype(np.int64) * states + next_state.astype(np.int64)
    probability = probability / total
    del total, sums
    # Step by step, because `np.unique` and `np.unravel_index` would add half a gigabyte at a million states.
    if not (key[1:] > key[:-1]).all():
        order = np.argsort(key, kind="stable")
        key, probability = key[order], probability[order]
        del order
        first = np.flatnonzero(np.append(True, key[1:] != key[:-1]))
        key, probability = key[first], np.add.reduceat(probability, first)
    possible = probability > 0
    key = key[possible]
    return (key // states).astype(np.int32), (key % states).astype(np.int32), probability[possible]
