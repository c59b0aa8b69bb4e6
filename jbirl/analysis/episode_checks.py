"""Whole episodes against simulated ones. A model may predict each decision well, and yet wander or stop too soon."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

from jbirl.analysis.players import Players
from jbirl.analysis.playing import Observed, decisions
from jbirl.analysis.simulation import has_episodes
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.mdp.task_table import Positions
from jbirl.mdp.tasks import Tasks
from jbirl.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

# With these counts the data's rank among the studies gives intervals of exactly 90%.
MIN_STUDIES, MAX_STUDIES = 19, 99
# Each of these takes some seconds: decisions played, and pairs × sweeps solved.
DECISIONS, WORK = 4_000_000, 6e8
MIN_DRAWS, LONGEST = 4, 20_000
# Of the longest observed episode, after which a simulated one is cut off.
PATIENCE = 10
SWEEPS_AT_DISCOUNT_1, WORK_A_NETWORK = 50, 1e6
LOGIT_TOLERANCE = 1e-3
# For the mean of a subject's or a task's episodes to be near normal.
MIN_EPISODES = 10
UNFINISHED, GOAL = -1, -2
SUFFIXES = "", "_simulated", "_q05", "_q95"

ByStudy = Float[np.ndarray, "studies units"]


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeCheck:
    """The first study is the observed one, and the others are simulated."""

    length: Int[np.ndarray, "studies episodes"]
    end: Int[np.ndarray, "studies episodes"]
    """The terminal state, `GOAL` or `UNFINISHED`. Where no episode finishes, the last state."""
    units: dict[str, tuple[Labels, Positions]]
    """The subjects and the tasks, where there are several, and each episode's."""
    states: Labels
    total: int
    """How many episodes the run has. Of very many, a random part is checked."""
    is_ragged: bool
    """Whether some observed episodes ended and others were cut off, at no common time limit."""

    @property
    def measures(self) -> list[str]:
        """Those of `length` and `usual_end` in which some simulated episode differs from its observed one."""
        return [
            name for name, values in (("length", self.length), ("usual_end", self.end)) if (values != values[0]).any()
        ]

    def end_name(self, end: int) -> str:
        return {UNFINISHED: "unfinished", GOAL: "the goal"}.get(end) or self.states[end]

    @property
    def usual_end(self) -> Positions:
        """For each episode, the commonest end in its task, observed or simulated, other than being unfinished."""
        task = self.units["task"][1] if "task" in self.units else 0 * self.end[0]
        size = np.int64(len(self.states) - GOAL)
        keys, counts = np.unique(task * size + self.end - GOAL, return_counts=True)
        owner, end = np.divmod(keys, size)
        order, usual = np.argsort(np.where(end + GOAL == UNFINISHED, 0, counts)), np.zeros(task.max() + 1, int)
        usual[owner[order]] = end[order] + GOAL
        return usual[task]

    def summary(self, by: Literal["subject", "task"] | None = None) -> pd.DataFrame:
        """The mean `length` and the share of episodes with their task's `usual_end`, each observed and simulated.

        Columns with `_simulated` have the mean over studies, and those with `_q05` and `_q95` their 90% interval.
        """
        import pandas as pd

        if by is not None and by not in self.units:
            raise InputError(f"this run does not have several of {by!r}")
        names, unit = (Labels(["all"]), 0 * self.end[0]) if by is None else self.units[by]
        present, unit, sizes = np.unique(unit, return_inverse=True, return_counts=True)
        columns = {"episodes": sizes}
        for name, values in (("length", self.length), ("usual_end", self.end == self.usual_end)):
            means = np.array([np.bincount(unit, study) / sizes for study in values])
            columns |= {
                name + suffix: part for suffix, part in zip(SUFFIXES, observed_and_simulated(means), strict=True)
            }
        return pd.DataFrame(columns, pd.Index(names.to_array()[present], name=by))

    def far_off(self, by: str, measure: str, false_alarms: float) -> list[str]:
        """The subjects or tasks that fail on their own, worst first, by t tests that share the `false_alarms`.

        Lengths are tested in logs and shares in angles, in which their means are nearest to normal.
        """
        names, unit = self.units[by]
        present, unit, sizes = np.unique(unit, return_inverse=True, return_counts=True)
        values = self.length if measure == "length" else self.end == self.usual_end
        means = np.array([np.bincount(unit, study) / sizes for study in values])
        scaled = np.log(means.clip(1)) if measure == "length" else np.arcsin(np.sqrt(means))
        # Simulations that never vary do not show that a rare excursion is impossible.
        least = 1 / sizes if measure == "length" else 0.5 / np.sqrt(sizes)
        studies, gap = len(scaled) - 1, np.abs(scaled[0] - scaled[1:].mean(axis=0))
        sds = gap / np.maximum(scaled[1:].std(axis=0, ddof=1) * math.sqrt(1 + 1 / studies), least)
        is_far = (sds > -stdtrit(studies - 1, false_alarms / (2 * len(sizes)))) & (sizes >= MIN_EPISODES)
        return [names[present[at]] for at in np.argsort(-sds) if is_far[at]]


def observed_and_simulated(values: ByStudy) -> Float[np.ndarray, "4 units"]:
    """The observed value, and the mean and the 90% interval of the simulated ones."""
    return np.vstack([values[0], values[1:].mean(axis=0), np.quantile(values[1:], [0.05, 0.95], 0, method="weibull")])


def check_episodes(posterior: Posterior, *, seed: int = 0) -> EpisodeCheck:
    """Play the fitted episodes again as `replay` does, in up to 99 studies under draws from the posterior."""
    posterior.require_converged()
    problem, generator = posterior.require_problem(), np.random.default_rng(seed)
    pooled = problem.in_tasks
    if not has_episodes(pooled):
        raise InputError("the decisions are counted or separate, so there are no episodes to play again")
    tasks, observed = pooled.mdp, Observed.of(pooled.demos, PATIENCE)
    discount = float(pooled.space.split(problem.typical(posterior.mean[None])[0])["discount"])
    if problem.expert.remembers:
        kept, work = whole_lives(generator, observed), WORK / MAX_STUDIES
    else:
        kept, work = _affordable(generator, tasks, observed, discount, bool(posterior.sections.subjects))
    studies = int(np.clip(DECISIONS // observed.length[kept].sum() // 20 * 20 - 1, MIN_STUDIES, MAX_STUDIES))
    count = min(int(np.clip(WORK / work, MIN_DRAWS, studies)), len(posterior.flat_draws))
    draws = posterior.flat_draws[generator.choice(len(posterior.flat_draws), count, replace=False)]

    starts, draw = observed.starts.take(np.tile(kept, studies)), np.arange(studies).repeat(len(kept)) % count
    length, end = np.zeros(len(draw), int), starts.state.copy()
    for step in decisions(generator, Players.of(problem, draws, LOGIT_TOLERANCE), starts, draw):
        length[step.episode] += 1
        end[step.episode] = step.reached
    has_ended = np.append(observed.has_ended[kept], tasks.is_terminal(starts.task, end)).reshape(-1, len(kept))
    end, task = np.append(observed.end[kept], end).reshape(has_ended.shape), observed.starts.task[kept]
    units = {"task": (tasks.names, task)}
    if pooled.demos.subjects is not None:
        units = {"subject": (pooled.demos.subjects.labels, observed.starts.subject[kept])} | units
    return EpisodeCheck(
        np.append(observed.length[kept], length).reshape(end.shape),
        _kinds_of_end(tasks, task, end, has_ended),
        {kind: unit for kind, unit in units.items() if np.ptp(unit[1])},
        tasks.states,
        len(observed.length),
        bool(observed.has_ended.any() and (observed.length[~observed.has_ended] < observed.length.max()).any()),
    )


def _kinds_of_end(
    tasks: Tasks, task: Positions, end: np.ndarray, has_ended: Bool[np.ndarray, "studies n"]
) -> np.ndarray:
    if tasks.by_goal:
        end = np.where(end == np.array([tasks.states.positions[name] for name in tasks.names])[task], GOAL, end)
    return np.where(has_ended | ~has_ended.any(), end, UNFINISHED)


def whole_lives(generator: np.random.Generator, observed: Observed) -> Positions:
    """The episodes of as many subjects as is quick. Each life is played a decision at a time, so only its start."""
    subject, length = observed.starts.subject, observed.length
    order = np.argsort(subject, kind="stable")
    before = np.empty(len(order), int)
    before[order] = np.cumsum(length[order]) - length[order]
    is_early = before - before[order[np.searchsorted(subject[order], subject)]] < LONGEST
    shuffled = generator.permutation(np.unique(subject))
    total = np.cumsum(np.bincount(subject, length * is_early)[shuffled])
    return np.flatnonzero(
        is_early & np.isin(subject, shuffled[: max(1, np.searchsorted(total, DECISIONS / MIN_STUDIES))])
    )


def _affordable(
    generator: np.random.Generator, tasks: Tasks, observed: Observed, discount: float, by_subject: bool
) -> tuple[Positions, float]:
    """The episodes to check, and the work of solving for them under one draw."""
    starts, kept = observed.starts, generator.permutation(np.flatnonzero(observed.length <= LONGEST))
    if not len(kept):
        raise InputError(f"every episode has more than {LONGEST:,} decisions, which is too long to play many times")
    sweeps = tasks.horizon or (SWEEPS_AT_DISCOUNT_1 if discount == 1 else min(10 / (1 - discount), 1000))
    sizes = np.bincount(tasks.pairs.task + 1, minlength=len(tasks) + 1)
    task, _ = np.unique([starts.task[kept], starts.subject[kept] * by_subject], axis=1)
    work = np.bincount(task, (sizes[0] + sizes[task + 1]) * sweeps, len(tasks))
    order = generator.permutation(np.unique(task))
    chosen = order[: max(1, np.searchsorted(np.cumsum(work[order]), WORK / MIN_DRAWS))]
    kept = kept[np.isin(starts.task[kept], chosen)]
    kept = kept[: max(1, np.searchsorted(np.cumsum(observed.length[kept]), DECISIONS / MIN_STUDIES))]
    networks = tasks.are_routes * len(np.unique(starts.subject[kept] * by_subject))
    return np.sort(kept), math.fsum(work[chosen]) + networks * WORK_A_NETWORK
