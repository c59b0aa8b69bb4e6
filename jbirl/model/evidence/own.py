"""A user's own kind of evidence: a table of observations, and the log probability of one row."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jbirl.core.digest import digest
from jbirl.core.errors import InputError, Origin
from jbirl.core.labelled import is_empty
from jbirl.core.labels import Labels, as_label, counted
from jbirl.core.spellings import NO_VALUE
from jbirl.core.tracing import AnyArray, pytree, static
from jbirl.data.decisions import whole_counts
from jbirl.model.agents.places import Places
from jbirl.model.agents.world import World
from jbirl.model.evidence.observations import Behaviour, Observations, Reads, in_each_lane, without_padding
from jbirl.model.parameters.declared import Parametric, Setting

Row = dict[str, Array]
# Any table may have these, which mean what they do in demonstrations.
WHO_AND_WHEN = "subject", "task", "step", "count"


class Evidence(Parametric):
    """A kind of observation. Name its columns, declare any `Parameter`s, and write `log_probability` for one row.

    An instance is made of a data frame, or a mapping of columns, and is given to `Problem` in `evidence=`. The table
    may also have `subject`, `task`, `count` and, with a horizon, `step`, as in demonstrations. Rows are independent
    given θ.
    """

    states: ClassVar[tuple[str, ...]] = ()
    """Columns of states. A row holds each as a place: a row of the world's tables."""
    actions: ClassVar[tuple[str, ...]] = ()
    """Columns of actions. A row holds each as a column of those tables."""
    numbers: ClassVar[tuple[str, ...]] = ()
    """Columns of numbers."""
    plans: ClassVar[bool] = False
    """Whether the world is solved for it, as the agent would solve it, which gives `world.q` and `world.values`."""

    def __init__(self, table: Any, **settings: Setting) -> None:
        super().__init__(**settings)
        self._origin = origin = Origin(self.name)
        if not hasattr(table, "keys"):
            raise origin.error(f"expected a data frame or a mapping of columns, got {type(table).__name__}")
        for name in self._own_columns:
            if name not in table:
                raise origin.error(f"the column {name!r} is missing (found {', '.join(map(repr, table.keys()))})")
        for name in table:
            if name not in WHO_AND_WHEN and (meant := str(name).strip().casefold()) in WHO_AND_WHEN:
                raise origin.error(f"the column {name!r} would be ignored; call it {meant!r}, or remove it")
        names = (name for name in (*self._own_columns, *WHO_AND_WHEN) if name in table)
        self._table, self._first_step = {name: _cells(table[name]) for name in names}, 0.0
        shapes = {column.shape for column in self._table.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1 or not len(self):
            raise origin.error("its columns must be flat and of one length, with at least one row")
        for name, column in self._table.items():
            blanks = ("",) if name in (*self.states, *self.actions) else NO_VALUE
            origin.refuse(
                np.array([is_empty(one) or str(one).strip() in blanks for one in column]), f"the {name} is missing"
            )
            is_label = name not in (*self.numbers, "step", "count")
            self._table[name] = np.array(list(map(as_label, column)), object) if is_label else self._numbers(name)
        for name in ("subject", "task"):
            self.labels(name).refuse_lookalikes(name, origin)
        whole_counts(self.counts, origin)
        whole_counts(self._table.get("step", np.zeros(0)), origin)

    def log_probability(self, row: Row, world: World) -> Float[Array, ""]:
        """The log probability, or log density, of one row."""
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, row: Row, world: World) -> Mapping[str, Array]:
        """Optional, for `simulate_study`: a new draw of those of the row's columns that were the response."""
        raise InputError(f"{self.name} has no method `sample`, so it cannot be simulated")

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Its columns, by label."""
        return dict(self._table)

    def __len__(self) -> int:
        return len(next(iter(self._table.values())))

    @property
    def counts(self) -> Float[np.ndarray, " rows"]:
        return self._table.get("count", np.ones(len(self)))

    def labels(self, name: str) -> Labels:
        """The subjects or the tasks that it names."""
        return Labels(dict.fromkeys(self._table.get(name, ())))

    def where(self, name: str, *labels: str) -> Self:
        """The rows of some subjects or tasks, or all if it names none."""
        return self.among(np.flatnonzero(np.isin(self._table[name], labels))) if name in self._table else self

    def among(self, rows: Int[np.ndarray, " some"], **columns: np.ndarray | None) -> Self:
        """These rows, with any of their columns replaced, or by None removed."""
        other = copy.copy(self)
        table = {name: column[rows] for name, column in self._table.items()} | columns
        other._table = {name: column for name, column in table.items() if column is not None}
        other._origin = self._origin.among(rows)
        return other

    def counting_from(self, first_step: float | None) -> Self:
        """With steps that count as the demonstrations' do."""
        if (first_step or 0) == self._first_step:
            return self
        other = copy.copy(self)
        other._first_step = first_step or 0.0
        return other

    @property
    def form(self) -> Self:
        form = super().form
        vars(form).update(_table=None, _origin=None)
        return form

    @property
    def content(self) -> tuple[Any, ...]:
        return *super().content, *(digest(name, column.tolist()) for name, column in self._table.items())

    def describe(self) -> str:
        return super().describe().replace(self.name, counted(int(self.counts.sum()), "observation"), 1)

    def observations(self, places: Places) -> OwnObservations:
        table, origin, zeros = self._table, self._origin, np.zeros(len(self), int)
        if ("task" in table) != bool(places.tasks) and ("task" in table or len(places.tasks) > 1):
            raise origin.error("it must have a column 'task' if, and only if, the model has tasks")
        if ("step" in table) != (places.rolled.horizon is not None) and self.plans:
            raise origin.error("it must have a column 'step' if, and only if, the world has a horizon")
        task = places.tasks.locate(table["task"], "task", origin) if "task" in table else zeros + places.task[0]
        step = (table["step"] - self._first_step).astype(int) if "step" in table and places.rolled.horizon else zeros
        rows: dict[str, Any] = {name: places.actions.locate(table[name], "action", origin) for name in self.actions}
        for name in self.states:
            rows[name] = places.find(task, places.states.locate(table[name], "state", origin), step)
            origin.refuse(rows[name] < 0, f"its task or its step has no such {name}")
        for name in self.actions if len(self.states) == 1 else ():
            origin.refuse(~places.legal[rows[self.states[0]], rows[name]], f"the action in {name!r} is illegal there")
        rows |= {name: table[name] for name in self.numbers}
        return OwnObservations(self.counts, 0 * self.counts, rows, self.form)

    def in_labels(self, name: str, values: np.ndarray, places: Places) -> np.ndarray:
        """From a column as `sample` gives it, to that of the table."""
        if name in self.states:
            return places.states.to_array()[places.state[values]]
        return places.actions.to_array()[values] if name in self.actions else values.astype(float)

    @property
    def _own_columns(self) -> tuple[str, ...]:
        return *self.states, *self.actions, *self.numbers

    def _numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        try:
            values = self._table[name].astype(float)
        except (TypeError, ValueError) as error:
            raise self._origin.error(f"the column {name!r} must hold numbers ({error})") from None
        self._origin.refuse(~np.isfinite(values), f"the {name} is not a finite number")
        return values


def _cells(column: Any) -> np.ndarray:
    return (
        np.fromiter(column, object) if np.iterable(column) and not isinstance(column, str) else np.array(column, object)
    )


@pytree
class OwnObservations(Observations):
    sees_world: ClassVar[bool] = True

    rows: dict[str, AnyArray]
    form: Evidence = static()

    @property
    def reads(self) -> Reads:  # type: ignore[override]
        return "planner" if self.form.plans else None

    def log_probabilities(self, world: World, behaviour: Behaviour) -> Float[Array, "rows lanes"]:
        def of_rows(evidence: Evidence, world: World) -> Array:
            logs = jax.vmap(lambda row: evidence.log_probability(row, world))(without_padding(self.counts, self.rows))
            if logs.shape != self.counts.shape:
                raise InputError(
                    f"{evidence.name}.log_probability must give one number, got the shape {logs.shape[1:]}"
                )
            return logs

        return in_each_lane(of_rows, self.form, world, behaviour)

    def drawn(self, key: PRNGKeyArray, world: World, behaviour: Behaviour) -> dict[str, Float[Array, "rows lanes"]]:
        def of_rows(evidence: Evidence, world: World) -> Any:
            keys = jax.random.split(key, len(self.counts))
            return jax.vmap(lambda key, row: dict(evidence.sample(key, row, world)))(
                keys, jax.tree.map(jnp.asarray, self.rows)
            )

        responses = in_each_lane(of_rows, self.form, world, behaviour)
        for name in responses.keys() - self.rows.keys():
            raise InputError(f"{self.form.name}.sample gave {name!r}, which is not one of its columns")
        return responses
