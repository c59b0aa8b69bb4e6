"""Several worlds, stored as the rows that they share and each one's own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jbirl.core import limits
from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import is_empty
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.sparse import find, spans
from jbirl.mdp.mdp import MDP, ListedMoves, check_discount, check_horizon, normalised_outcomes
from jbirl.mdp.states import facts_as_variables, facts_of, history_of, saved_states, states_in_words
from jbirl.mdp.task_table import SHARED, Positions, TaskTable

if TYPE_CHECKING:
    import xarray as xr

# The name of the only task of a world that names none.
UNNAMED = ""
NO_ACTION = -1
STATES_A_BATCH = 2**18
GRID, POINTS = Labels(("row", "column")), Labels(("x", "y"))


class _NotOneWorld(InputError, AttributeError):
    """So that `hasattr` answers no."""


class Places(NamedTuple):
    task: Positions
    state: Positions


class Pairs(NamedTuple):
    """Sorted by task, state and action, so the shared ones come first."""

    task: Positions
    state: Positions
    action: Positions


class Outcomes(NamedTuple):
    """Sorted by pair and next state."""

    pair: Positions
    next_state: Positions
    probability: Float[np.ndarray, " n"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tasks:
    """Worlds whose states and actions mean the same. `tasks[name]` is one of them, as an `MDP`.

    Build them with `jbirl.read_mdp` or `Tasks.from_worlds`. A task's own `pairs` add to the shared ones or replace
    them, and its `ends` are terminal in it. With `by_goal`, each task is named after the state that it ends at.
    `dead_ends` have the value −∞, in every task that gives them no action and lacks them among its own `ends`.
    """

    names: Labels
    states: Labels
    actions: Labels
    pairs: Pairs
    outcomes: Outcomes
    ends: Places
    discount: float
    layout: TaskTable | None = None
    by_goal: bool = False
    horizon: int | None = None
    unknown: bool = False
    dead_ends: Positions | None = None
    origin: Origin | None = None
    """The file's first row of each task that it names, until a problem has checked them against its evidence."""

    def __post_init__(self) -> None:
        check_discount(self.discount)
        check_horizon(self.horizon, self.n_states, 1)
        limits.require_within(len(self.names), limits.MAX_TASKS, "tasks", "the world")

    @staticmethod
    def from_rows(
        names: Labels,
        states: Labels,
        actions: Labels,
        rows: Pairs,
        next_state: Positions,
        probability: Float[np.ndarray, " n"],
        discount: float,
        origin: Origin,
    ) -> Tasks:
        """From rows in any order. One whose action is −1 makes its state terminal."""
        limits.require_within(len(states), limits.MAX_STATES, "states", origin.name)
        limits.require_within(len(names), limits.MAX_TASKS, "tasks", origin.name)
        place = (rows.task + 1) * np.int64(len(states)) + rows.state
        moves = np.flatnonzero(rows.action != NO_ACTION)
        if not len(moves):
            raise origin.error("there are no transitions")
        world = Tasks(names or Labels([UNNAMED]), states, actions, rows, *(None,) * 2, float(discount))  # type: ignore[arg-type]
        origin.refuse(
            (rows.action == NO_ACTION) & np.isin(place, place[moves]),
            lambda row: (
                f"this row makes {world.describe_place(rows.task[row], rows.state[row])} terminal, "
                "but others give it actions"
            ),
        )
        keys, first, pair = np.unique(place[moves] * len(actions) + rows.action[moves], True, True)
        limits.require_within(len(keys), limits.MAX_PAIRS, "pairs of a state and an action", origin.name)
        pairs = Pairs(*(part[moves[first]].astype(np.int32) for part in rows))

        def describe(at: int) -> str:
            return f"{world.describe_place(pairs.task[at], pairs.state[at])}, action {actions[pairs.action[at]]!r}"

        entries = pair, next_state[moves], probability[moves]
        outcomes = Outcomes(*normalised_outcomes(*entries, len(states), describe, origin.among(moves), cite_rows=True))
        task, state = np.divmod(np.unique(place[rows.action == NO_ACTION]), len(states))
        return dataclasses.replace(world, pairs=pairs, outcomes=outcomes, ends=Places(task - 1, state))

    @staticmethod
    def of(world: MDP | Tasks) -> Tasks:
        """A single world, as rows that any number of tasks can share."""
        if isinstance(world, Tasks):
            return world
        moves, terminal = world.listed_moves, np.flatnonzero(world.terminal)
        is_first = np.diff(moves.pair, prepend=-1) > 0
        pairs = Pairs(moves.task[is_first], moves.state[is_first], moves.action[is_first])
        outcomes = Outcomes(moves.pair, moves.next_state, world.transitions.probability)
        rows = pairs, outcomes, Places(0 * terminal + SHARED, terminal)
        labels = Labels([UNNAMED]), world.states, world.action_names
        facts = world.horizon, world.unknown, world.dead_ends
        return Tasks(*labels, *rows, world.discount, _layout_of(world), False, *facts)

    @staticmethod
    def from_worlds(worlds: Mapping[Any, MDP]) -> Tasks:
        """From each task's whole world. States and actions are matched by label."""
        if not (isinstance(worlds, Mapping) and worlds and all(isinstance(one, MDP) for one in worlds.values())):
            raise InputError("expected a mapping from the tasks' names to their worlds, each a jbirl.MDP")
        if any(map(is_empty, worlds)):
            raise InputError("the worlds: a task's name is missing")
        names, parts = Labels.of(worlds, len(worlds), "task"), [Tasks.of(one) for one in worlds.values()]
        if len({(part.discount, part.horizon, part.unknown) for part in parts}) > 1:
            raise InputError("these worlds differ in their discount, their horizon, or whether probabilities are known")
        if any(part.dead_ends is not None for part in parts):
            raise InputError("these worlds have dead ends, since they are tasks of goals; use `Tasks.with_goals`")
        states = Labels(dict.fromkeys(label for part in parts for label in part.states))
        actions = Labels(dict.fromkeys(label for part in parts for label in part.actions))
        rows, spots = [], []
        for task, part in enumerate(parts):
            state = np.array([states.positions[label] for label in part.states])
            action = np.array([actions.positions[label] for label in part.actions])
            (pair, next_state, probability), ends = part.outcomes, state[part.ends.state]
            moves = state[part.pairs.state[pair]], action[part.pairs.action[pair]], state[next_state], probability
            rows += [(0 * pair + task, *moves), (0 * ends + task, ends, 0 * ends + NO_ACTION, ends, 0.0 * ends)]
            if part.layout is not None:
                spots.append((part.layout.values, 0 * part.layout.state + task, state[part.layout.state]))
        *keys, next_state, probability = map(np.concatenate, zip(*rows, strict=True))
        origin = Origin("the worlds")
        tasks = Tasks.from_rows(
            names, states, actions, Pairs(*keys), next_state, probability, parts[0].discount, origin
        )
        tasks = dataclasses.replace(tasks, horizon=parts[0].horizon, unknown=parts[0].unknown)
        if len(kinds := {part.layout.columns for part in parts if part.layout is not None}) != 1:
            return tasks
        values, owner, shown = map(np.concatenate, zip(*spots, strict=True))
        return dataclasses.replace(tasks, layout=TaskTable(kinds.pop(), values, names, states, actions, owner, shown))

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_actions(self) -> int:
        return len(self.actions)

    @property
    def action_names(self) -> Labels:
        return self.actions

    @property
    def are_named(self) -> bool:
        return self.names != (UNNAMED,)

    @property
    def are_routes(self) -> bool:
        """Whether a soft expert's values are linear in exp(α·V): every move is certain, and episodes must end."""
        return self.discount == 1 and self.horizon is None and len(self.outcomes.pair) == len(self.pairs.state)

    @property
    def history(self) -> str | None:
        return history_of(self.states)

    @property
    def is_uncertain(self) -> bool:
        return self.unknown and len(self.outcomes.pair) > len(self.pairs.state)

    @property
    def listed_moves(self) -> ListedMoves:
        pair, next_state, _ = self.outcomes
        return ListedMoves(pair, *(part[pair] for part in self.pairs), next_state)  # type: ignore[call-arg]

    @functools.cached_property
    def n_shared(self) -> int:
        """The number of shared pairs."""
        return int(np.searchsorted(self.pairs.task, 0))

    def position(self, name: Any = None) -> int:
        """The name may be left out where there is one task."""
        if name is None and len(self.names) > 1:
            raise InputError(f"there are {len(self.names):,} tasks, so name one, such as {self.names[0]!r}")
        return 0 if name is None else self.names.position(name, "task")

    def __getitem__(self, name: Any) -> MDP:
        from jbirl.mdp.glued import Glued

        return Glued.alone(self, self.position(name)).mdp

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (hasattr(MDP, name) or name in MDP.__dataclass_fields__):
            raise _NotOneWorld(f"this needs one world, not tasks: take one as tasks[{self.names[0] or None!r}]")
        raise AttributeError(name)

    def with_horizon(self, horizon: int | None) -> Tasks:
        return self if horizon == self.horizon else dataclasses.replace(self, horizon=horizon)

    def with_names(self, names: Labels) -> Tasks:
        """With these tasks too. One that is new has the shared rows alone."""
        known = self.names if self.are_named else Labels()
        new = [name for name in names if known.find(name) < 0]
        return dataclasses.replace(self, names=Labels([*known, *new])) if new else self

    def with_goals(self, goals: Any) -> Tasks:
        """With a task for each of these states, which is terminal in it. Other terminal states become dead ends."""
        if self.are_named and not self.by_goal:
            raise InputError("goals make the tasks, so the transitions cannot name tasks too")
        labels = (self.states[self.states.position(as_label(goal), "state")] for goal in goals)
        tasks = self.with_names(Labels(dict.fromkeys(labels)))
        if not tasks.are_named:
            return self
        shared, goal = self.ends.state[self.ends.task == SHARED], [self.states.positions[name] for name in tasks.names]
        # Where states remember what came before, a goal is every copy of its state.
        own = facts_of(self.states).get("state")
        copies = [[one] if own is None else np.flatnonzero(own == own[one]) for one in goal]
        task = np.arange(len(goal)).repeat([*map(len, copies)])
        ends = Places(np.append(0 * shared + SHARED, task), np.concatenate([shared, *copies]).astype(int))
        dead_ends = self.dead_ends
        if not self.are_named:
            dead_ends = np.setdiff1d(self.outcomes.next_state, self.pairs.state).astype(np.int32)
            dead_ends = dead_ends if len(dead_ends) else None
        return dataclasses.replace(tasks, ends=ends, by_goal=True, dead_ends=dead_ends)

    def key(self, task: Positions | int, state: Positions) -> Positions:
        return (np.asarray(task, np.int64) + 1) * self.n_states + state

    def places(self, keys: Positions) -> Places:
        task, state = np.divmod(keys, self.n_states)
        return Places(task - 1, state)

    @property
    def named_places(self) -> Places:
        """The states that each task's own rows name, after those that the shared rows do."""
        return self.places(self._named)

    def size_of(self, tasks: Positions) -> int:
        """How many states these tasks have together."""
        task, state = self.named_places
        is_extra = np.isin(task, tasks) & ~np.isin(state, state[task == SHARED])
        return int(len(tasks) * (task == SHARED).sum() + is_extra.sum())

    def batches(self, tasks: Positions) -> list[Positions]:
        """These tasks, in groups that are small enough to solve together."""
        sizes = np.bincount(self.named_places.task + 1, minlength=len(self) + 1)
        load = np.cumsum(sizes[0] + sizes[tasks + 1]) * ((self.horizon or 0) + 1)
        return np.split(tasks, np.flatnonzero(np.diff(load // STATES_A_BATCH)) + 1) if len(tasks) else []

    def places_of(self, tasks: Positions) -> Places:
        """All the states of these tasks, sorted. A task has the states that its own rows or the shared ones name."""
        named = self.named_places
        shared = self.key(np.asarray(tasks)[:, None], named.state[named.task == SHARED])
        return self.places(np.union1d(shared, self._named[np.isin(named.task, tasks)]))

    def has(self, task: Positions, state: Positions) -> Bool[np.ndarray, " n"]:
        return (find(self._named, self.key(task, state)) >= 0) | (find(self._named, self.key(SHARED, state)) >= 0)

    def has_own_rows(self, task: Positions) -> Bool[np.ndarray, " n"]:
        return np.isin(task, self.pairs.task[self.n_shared :]) | np.isin(task, self.ends.task)

    def options(self, task: Positions, state: Positions) -> tuple[Positions, Positions]:
        """The legal pairs at these places, by place and action: each one's place, and its position in `pairs`."""
        place_of_pair = self._pair_keys // self.n_actions
        parts = []
        for key in (self.key(SHARED, state), self.key(task, state)):
            parts.append(spans(np.searchsorted(place_of_pair, key), np.searchsorted(place_of_pair, key, "right")))
        place, pair = map(np.concatenate, zip(*parts, strict=True))
        holds = self.pair_of(task[place], state[place], self.pairs.action[pair]) == pair
        place, pair = place[holds], pair[holds]
        order = np.argsort(place * self.n_actions + self.pairs.action[pair], kind="stable")
        return place[order], pair[order]

    def pair_of(self, task: Positions, state: Positions, action: Positions) -> Positions:
        """The position in `pairs` of each action in its task, or −1 if it is illegal."""
        own, shared = (find(self._pair_keys, self.key(one, state) * self.n_actions + action) for one in (task, SHARED))
        has_ended = find(self.key(*self.ends), self.key(task, state)) >= 0
        return np.where(has_ended | (action < 0), -1, np.where(own >= 0, own, shared))

    def is_terminal(self, task: Positions, state: Positions) -> Bool[np.ndarray, " n"]:
        deciding, key = self._pair_keys // self.n_actions, self.key(task, state)
        has_pairs = (find(deciding, key) >= 0) | (find(deciding, self.key(SHARED, state)) >= 0)
        return ~has_pairs | (find(self.key(*self.ends), key) >= 0)

    def is_dead_end(self, task: Positions, state: Positions) -> Bool[np.ndarray, " n"]:
        if self.dead_ends is None:
            return np.zeros(len(state), bool)
        is_own_end = (task != SHARED) & (find(self.key(*self.ends), self.key(task, state)) >= 0)
        return np.isin(state, self.dead_ends) & ~is_own_end & self.is_terminal(task, state)

    def ends_well(self, task: Positions, state: Positions) -> Bool[np.ndarray, " n"]:
        return self.is_terminal(task, state) & ~self.is_dead_end(task, state)

    @property
    def has_dead_ends(self) -> bool:
        """The goal of the only task is none."""
        if self.dead_ends is None:
            return False
        return len(self) > 1 or bool(self.is_dead_end(0 * self.dead_ends, self.dead_ends).any())

    def outcomes_of(self, pair: Positions) -> tuple[Positions, Positions]:
        """Of these pairs: which one each outcome belongs to, and its position in `outcomes`."""
        return spans(np.searchsorted(self.outcomes.pair, pair), np.searchsorted(self.outcomes.pair, pair, "right"))

    def describe_place(self, task: int, state: int) -> str:
        return f"state {self.states[state]!r}{self.in_task(task)}"

    def in_task(self, task: int) -> str:
        """Words to put after something that is in this task."""
        return f" in task {self.names[task]!r}" if task != SHARED and self.are_named else ""

    @property
    def fingerprint(self) -> str:
        others = *[True] * self.unknown, *[self.dead_ends] * self.has_dead_ends
        return digest(self.names, self._rows_digest, *self.ends, int(self.horizon or 0), *others)

    def describe(self) -> str:
        parts = [states_in_words(self.states), counted(len(self.pairs.state), "legal pair")]
        if self.are_named:
            parts.insert(0, counted(len(self), "task") + " (one a goal)" * self.by_goal)
            parts[-1] += "" if self.by_goal else f" ({self.n_shared:,} shared)"
        return ", ".join(parts + ([] if self.horizon is None else [f"horizon {self.horizon:,}"]))

    def to_dataset(self) -> xr.Dataset:
        import xarray as xr

        parts: dict[str, Any] = {"pair": self.pairs, "outcome": self.outcomes, "end": self.ends}
        variables = {
            f"{kind}_{name}": (kind, np.asarray(column, float if name == "probability" else np.int32))
            for kind, part in parts.items()
            for name, column in part._asdict().items()
        }
        if self.dead_ends is not None:
            variables["dead_ends"] = "dead_end", self.dead_ends
        labels = {"task": self.names.to_array(), "state": self.states.to_array(), "action": self.actions.to_array()}
        facts = {"discount": self.discount, "by_goal": int(self.by_goal), "horizon": self.horizon or 0}
        saved = xr.Dataset(variables | facts_as_variables(self.states), labels, facts | {"unknown": int(self.unknown)})
        return saved if self.layout is None else saved.merge(self.layout.to_dataset("layout"))

    @staticmethod
    def from_dataset(saved: xr.Dataset) -> Tasks:
        names, actions = (Labels(saved[kind].values.tolist()) for kind in ("task", "action"))
        states = saved_states(saved)
        pairs, outcomes, ends = (
            part(*(saved[f"{kind}_{name}"].values for name in part._fields))
            for kind, part in (("pair", Pairs), ("outcome", Outcomes), ("end", Places))
        )
        layout, facts = TaskTable.from_dataset(saved, "layout", states, actions), saved.attrs
        settings = float(facts["discount"]), layout, bool(facts["by_goal"]), int(facts["horizon"]) or None
        more = bool(facts["unknown"]), saved["dead_ends"].values if "dead_ends" in saved else None
        return Tasks(names, states, actions, pairs, outcomes, ends, *settings, *more)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Tasks({self.describe()}, discount {self.discount})"

    @functools.cached_property
    def _pair_keys(self) -> Positions:
        return self.key(self.pairs.task, self.pairs.state) * self.n_actions + self.pairs.action

    @functools.cached_property
    def _named(self) -> Positions:
        (task, state, _), (pair, next_state, _), own = self.pairs, self.outcomes, slice(self.n_shared, None)
        first, is_shared = np.searchsorted(pair, self.n_shared), np.zeros(self.n_states, bool)
        is_shared[state[: self.n_shared]] = is_shared[next_state[:first]] = True
        keys = self.key(task[own], state[own]), self.key(task[pair[first:]], next_state[first:]), self.key(*self.ends)
        return np.unique(np.concatenate([np.flatnonzero(is_shared), *keys]))

    @functools.cached_property
    def _rows_digest(self) -> str:
        return digest(self.states, self.actions, *self.pairs, *self.outcomes[:2], np.float32(self.outcomes.probability))


def _layout_of(mdp: MDP) -> TaskTable | None:
    if mdp.layout is not None:
        columns, values, shown = GRID, mdp.layout.astype(float), np.flatnonzero(mdp.layout.min(axis=1) >= 0)
    elif mdp.points is not None:
        columns, values, shown = POINTS, mdp.points, np.flatnonzero(np.isfinite(mdp.points).all(axis=1))
    else:
        return None
    return TaskTable(columns, values[shown], Labels(), mdp.states, mdp.action_names, 0 * shown + SHARED, shown)
