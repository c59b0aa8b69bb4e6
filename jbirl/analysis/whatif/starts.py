"""The episodes that a prediction is about: who starts where, for how long, and with what weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.analysis.players import Starts
from jbirl.analysis.playing import Observed
from jbirl.analysis.simulation import has_episodes
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import counted
from jbirl.core.wording import either, option
from jbirl.io.tables import EMPTY, Table
from jbirl.mdp.task_table import SHARED, Positions
from jbirl.mdp.tasks import Tasks
from jbirl.problem import Problem

FOR_EVER = 2**30
MAX_STEPS = 1_000_000


class Question(NamedTuple):
    """As the user put it."""

    start: Any
    starts: Table | None
    steps: int | None
    is_long_run: bool
    subject: Any
    task: Any
    given: tuple[str, ...]
    """The covariates and conditions whose values are given."""

    @property
    def has_start(self) -> bool:
        return self.start is not None or self.starts is not None

    @property
    def tasks_named(self) -> list[Any]:
        listed = [] if self.starts is None or "task" not in self.starts else self.starts.labels["task"].texts
        return listed if self.task is None else [*listed, self.task]

    def check(self, problem: Problem) -> None:
        if self.start is not None and self.starts is not None:
            raise InputError(f"give {option('start', 'STATE')} or {option('starts', 'FILE')}, not both")
        steps = either("steps", "--steps")
        if self.steps is not None and not (np.issubdtype(type(self.steps), np.integer) and 0 < self.steps <= MAX_STEPS):
            raise InputError(f"{steps} must be a whole number from 1 to {MAX_STEPS:,}, got {self.steps!r}")
        if self.is_long_run and self.steps is not None:
            raise InputError(f"give {steps} or {option('long_run')}, not both")
        if self.is_long_run and problem.mdp.horizon:
            raise InputError(f"{option('long_run')} needs episodes that never end, and these end at the horizon")
        if self.tasks_named and not problem.mdp.are_named:
            raise InputError(f"there is no task {self.tasks_named[0]!r}: this run has one world, and no tasks")
        if self.subject is not None and not problem.subjects:
            raise InputError(f"there is no subject {self.subject!r}: this run's data name none")
        if not problem.expert.is_stationary and (self.is_long_run or self.starts is not None):
            raise InputError(
                f"the choices of {problem.expert.name} depend on more than the state, so it is played through the "
                f"observed episodes, and takes neither {option('long_run')} nor {option('starts', 'FILE')}"
            )


class Design(NamedTuple):
    """A prediction is the weighted sum over these episodes.

    A *member* is a subject under some conditions, as far as those make a difference to θ.
    """

    starts: Starts
    """Without a memory, their `subject` is a position among the `members`."""
    owner: Positions
    """Each one's true subject."""
    members: list[tuple[int, dict[str, Any]]]
    weight: Float[np.ndarray, " episodes"]
    is_long_run: bool
    is_given: bool
    """Whether the user gave the starts."""
    has_starts: bool
    """False where they only stand for the tasks and subjects, in a long run that they make no difference to."""
    description: str

    def take(self, rows: Positions) -> Design:
        return self._replace(starts=self.starts.take(rows), owner=self.owner[rows], weight=self.weight[rows])

    def lacking_in(self, tasks: Tasks) -> Positions:
        """The episodes that cannot start there."""
        task, state = self.starts.task, self.starts.state
        is_known = (task < len(tasks)) & (state < tasks.n_states)
        return np.flatnonzero(~is_known | tasks.is_terminal(task * is_known, state * is_known))


def stranded(tasks: Tasks, task: int, state: int) -> InputError:
    is_there = tasks.has(np.array([task]), np.array([state]))[0]
    cause = "no policy is sure to reach an end from there" if is_there else "there is no such state"
    if is_there and tasks.is_terminal(np.array([task]), np.array([state]))[0]:
        cause = "no action is on offer there"
    return InputError(
        f"an episode that starts at {tasks.describe_place(task, state)} is stranded: {cause}; "
        f"choose other starts with {option('start', 'STATE')} or {option('starts', 'FILE')}"
    )


def design_of(problem: Problem, fitted: Tasks, tasks: Tasks, question: Question) -> Design:
    """`tasks` is the scenario's world, whose labels begin with those of the `fitted` one."""
    pooled, is_typed = problem.in_tasks, problem.type_by == "subject" or problem.covariates is not None
    subjects = problem.subjects if is_typed else problem.sections.subjects
    regimes, regime = _regimes(pooled, question.given)
    rows, has_starts = _observed(pooled, regime)
    if question.subject is not None:
        rows = rows[rows["subject"] == (who := problem.subjects.position(question.subject, "subject"))]
    cast = np.arange(max(len(subjects), 1)) if question.subject is None else np.array([who])
    task = None if question.task is None else tasks.position(question.task)
    if task is not None:
        rows = rows.assign(weight=rows["weight"] * (rows["task"] == task))
    # Subjects who differ count alike, however many episodes each had.
    units = rows["subject"] * bool(subjects)
    rows = rows.assign(weight=(rows["weight"] / rows["weight"].groupby(units).transform("sum")).fillna(0))
    count = rows["subject"][rows["weight"] > 0].nunique() if subjects else 1
    rows, words = rows.assign(weight=rows["weight"] / max(count, 1)), "from the observed starts"

    if not pooled.expert.is_stationary and question.start is not None:
        rows = rows.assign(state=tasks.states.position(question.start, "state"), time=0)
    elif question.has_start:
        rows = _given(question, tasks, task, cast, rows, by_subject=bool(subjects))
        count = rows["subject"].nunique() if subjects else 1
    elif question.is_long_run and not rows["weight"].any():
        rows, has_starts = _anywhere(tasks, task, cast), False
    if not (rows["weight"].any() and (has_starts or question.has_start or question.is_long_run)):
        whose = "" if question.subject is None else f" of subject {question.subject!r}"
        raise InputError(
            f"the data do not show where episodes{whose} start{'' if task is None else tasks.in_task(task)}; "
            f"give {option('start', 'STATE')} or {option('starts', 'FILE')}"
        )
    if question.has_start:
        words = f"from the starts in {question.starts.name}" if question.starts else f"from {str(question.start)!r}"
    steps, how_long = _steps(rows, fitted, tasks, question)
    rows = rows.assign(steps=steps)
    people, members = len(problem.sections.subjects), [(who, regimes[0]) for who in range(len(subjects) or 1)]
    if pooled.expert.is_stationary:
        rows = rows[rows["weight"] > 0].assign(subject=rows["subject"] * bool(subjects), observed=0)
        rows = rows.groupby([*Starts._fields, "regime"], as_index=False)["weight"].sum()
        keys, member = np.unique([rows["subject"] * bool(people), rows["regime"]], axis=1, return_inverse=True)
        members, rows = [(who, regimes[at]) for who, at in keys.T], rows.assign(owner=rows["subject"], subject=member)
    else:
        members, rows = members[: people or 1], rows.assign(owner=rows["subject"])

    what = "Totals over the episodes" if question.starts and "count" in question.starts else "For one episode"
    parts = [f"{what} {words}, {how_long}"]
    if question.is_long_run:
        parts = ["Rates a decision in the long run" + f", {words}" * question.has_start]
    if question.subject is not None:
        parts.append(f"of subject {str(question.subject)!r}")
    elif subjects:
        parts.append(f"as a mean over {counted(count, 'subject')}")
    parts += [f"over the {problem.types} types"] * bool(problem.types)
    parts += ["under the observed conditions"] * (len(regimes) > 1)
    starts, weight = Starts(*(rows[name].to_numpy(np.int64) for name in Starts._fields)), rows["weight"].to_numpy()
    has_starts |= question.has_start
    facts = question.is_long_run, question.has_start, has_starts, ", ".join(parts) + "."
    return Design(starts, rows["owner"].to_numpy(int), members, weight, *facts)


def _regimes(problem: Problem, given: tuple[str, ...]) -> tuple[list[dict[str, Any]], Positions]:
    """The distinct values of the conditions and times that are not given, and which each decision has."""
    table = problem.demos.table
    if not (len(table) and (free := [column for column in problem.columns if column not in given])):
        return [{}], np.zeros(len(table), int)
    values, of_row = problem.regimes_of(problem.demos)
    own = pd.DataFrame(values)[free]
    regime = own.groupby(free, sort=False).ngroup().to_numpy()[of_row]
    is_lived = not problem.expert.is_stationary
    for column in free if is_lived or has_episodes(problem) else ():
        if pd.Series(own[column].to_numpy()[of_row]).groupby(table.episode * (not is_lived)).nunique().max() > 1:
            where = f"in the lives of {problem.expert.name}" if is_lived else "within episodes"
            example = either(f"given={{{column!r}: (A, B)}}", option("given", f"{column}=A,B"))
            raise InputError(f"the {column} changes {where}, so say what it is to be throughout, with {example}")
    return own.drop_duplicates().to_dict("records"), regime


def _observed(problem: Problem, regime: Positions) -> tuple[pd.DataFrame, bool]:
    """The observed episodes, with their lengths as `steps` or else 0; and whether they truly are starts."""
    tasks, table = problem.mdp, problem.demos.table
    if has_episodes(problem):
        seen, first = Observed.of(problem.demos), np.unique(table.episode, return_index=True)[1]
        frame = pd.DataFrame(seen.starts._replace(steps=seen.length)._asdict())
        return frame.assign(regime=regime[first], weight=1.0), True
    # Separate or counted decisions show a start only at a state that no move leads to, or at a horizon's first step.
    time = 0 * table.state if table.time is None else table.time
    rows = Starts(table.subject, table.task, table.state, time, 0 * time, 0 * time)
    frame = pd.DataFrame(rows._asdict()).assign(regime=regime, weight=table.weights.astype(float))
    is_first = ~np.isin(table.state, tasks.outcomes.next_state) if table.time is None else time == 0
    return (frame[is_first], True) if is_first.any() else (frame, False)


def _given(
    question: Question, tasks: Tasks, task: int | None, cast: Positions, observed: pd.DataFrame, *, by_subject: bool
) -> pd.DataFrame:
    """Each given start for each subject. One that names no task is shared among the tasks as the episodes were."""
    if (table := question.starts) is None:
        given = pd.DataFrame({"state": [tasks.states.position(question.start, "state")], "task": EMPTY, "share": 1.0})
    else:
        given = pd.DataFrame({"state": table.positions("state", tasks.states), "task": EMPTY})
        if "task" in table:
            given["task"] = table.positions("task", tasks.names, allow_empty=True)
        given["share"] = table.numbers.get("count", 1.0)
        table.refuse(~(np.isfinite(given["share"]) & (given["share"] >= 0)).to_numpy(), "a count must be 0 or more")
        given["share"] /= 1 if "count" in table else len(given)
        if task is not None:
            is_other = ~given["task"].isin([EMPTY, task]).to_numpy()
            table.refuse(is_other, f"this start is not in {option('task', tasks.names[task])}")
        if not given["share"].any():
            raise table.origin.error("there are no starts")
    if task is not None or len(tasks) == 1:
        given["task"] = task or 0
    given = given.groupby(["task", "state"], as_index=False)["share"].sum()
    is_open = given["task"] == EMPTY
    if is_open.any() and not observed["weight"].any():
        raise InputError(f"there are {len(tasks):,} tasks, so choose one, as in {option('task', tasks.names[0])}")

    # Lengths matter only where episodes never end, and are costly to keep apart.
    seen = observed.assign(subject=observed["subject"] * by_subject)
    seen["steps"] *= question.steps is None and not question.is_long_run and not _can_end(tasks).all()
    lengths = seen.groupby(["steps", "regime"], as_index=False)["weight"].sum()
    if not lengths["weight"].any():
        lengths = pd.DataFrame({"steps": [0], "regime": 0, "weight": 1.0})
    everyone = lengths.assign(weight=lengths["weight"] / len(cast)).merge(pd.DataFrame({"subject": cast}), "cross")
    as_seen = seen.groupby(["subject", "task", "steps", "regime"], as_index=False)["weight"].sum()
    size = is_open.sum() * len(as_seen) + (~is_open).sum() * len(everyone)
    limits.require_within(size, limits.MAX_DECISIONS, "starts × subjects × tasks", "the prediction")
    shared_out = given[is_open].drop(columns="task").merge(as_seen, "cross")
    rows = pd.concat([shared_out, given[~is_open].merge(everyone, "cross")], ignore_index=True)
    return rows.assign(weight=rows["weight"] * rows["share"], time=0, observed=0)


def _anywhere(tasks: Tasks, task: int | None, cast: Positions) -> pd.DataFrame:
    places = tasks.places_of(np.array([tasks.position() if task is None else task]))
    first = np.argmin(tasks.is_terminal(*places))
    fixed = {"task": places.task[first], "state": places.state[first], "time": 0, "steps": 0, "observed": 0}
    return pd.DataFrame({"subject": cast, **fixed, "regime": 0, "weight": 1 / len(cast)})


def _steps(rows: pd.DataFrame, fitted: Tasks, tasks: Tasks, question: Question) -> tuple[Any, str]:
    """Whether episodes end is judged in the fitted world, so that a scenario which strands them is refused."""
    if question.steps is not None or tasks.horizon or question.is_long_run:
        left = tasks.horizon - rows["time"] if tasks.horizon else FOR_EVER
        words = "to the end" if question.steps is None else f"for at most {counted(question.steps, 'decision')}"
        return np.minimum(question.steps or FOR_EVER, left), words
    can_end = _can_end(tasks)
    can_end[: len(fitted)] = _can_end(fitted)
    if (ends := can_end[rows["task"].to_numpy(int)]).all():
        return FOR_EVER, "to the end"
    if not rows["steps"][~ends].all():
        raise InputError(
            "episodes never end here, and the data do not show how long they are; "
            f"give {either('steps=N', '--steps N')} or {option('long_run')}"
        )
    return np.where(ends, FOR_EVER, rows["steps"]), "for the observed number of decisions"


def _can_end(tasks: Tasks) -> np.ndarray:
    """Whether each task has a terminal state. A dead end is none."""
    task, state = tasks.named_places
    ends = tasks.ends_well(task, state)
    return np.isin(np.arange(len(tasks)), task[ends]) | ends[task == SHARED].any()
