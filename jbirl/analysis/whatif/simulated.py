"""Expectations for an agent with a memory, as means over its observed lives played again."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.analysis.playing import PATIENCE, decisions
from jbirl.analysis.whatif.cases import Cast
from jbirl.analysis.whatif.chains import summing
from jbirl.analysis.whatif.quantities import Quantities
from jbirl.analysis.whatif.starts import FOR_EVER, Design, stranded
from jbirl.core.errors import InputError
from jbirl.core.wording import either

EPISODES_AT_ONCE = 2**20


def simulated_totals(
    generator: np.random.Generator, cast: Cast, design: Design, times: int
) -> Float[np.ndarray, "2 quantities draws"]:
    """Two independent means, each over so many `times` for every draw. Their difference shows their error."""
    if cast.switch is not None:
        raise InputError(f"{cast.problem.expert.name} is simulated, which cannot be done with types that switch")
    return np.sum([_of_type(generator, cast, kind, design, times) for kind in range(len(cast.types))], axis=0)


def _of_type(generator: np.random.Generator, cast: Cast, kind: int, design: Design, times: int) -> np.ndarray:
    players = cast.types[kind]
    tasks, quantities, count = players.problem.mdp, Quantities(players.problem), len(design.weight)
    for at in design.lacking_in(tasks):
        raise stranded(tasks, design.starts.task[at], design.starts.state[at])
    longest = PATIENCE * int(np.bincount(players.observed.episode).max())
    is_open = design.starts.steps == FOR_EVER
    limited = design.starts._replace(steps=np.where(is_open, longest, design.starts.steps))
    halves, at_once = 2 * len(players.draws), max(1, EPISODES_AT_ONCE // count)
    totals = quantities.zeros(halves)
    for first in range(0, halves * times, at_once):
        half = np.arange(first, min(first + at_once, halves * times)).repeat(count) // times
        copied = np.arange(len(half)) % count
        starts, weight = limited.take(copied), cast.weights(design, copied, half // 2)[:, kind]
        for step in decisions(generator, players, starts, half // 2):
            task, own = starts.task[step.episode], copied[step.episode]
            # Lanes mostly make the same few moves.
            key = (tasks.key(task, step.state) * tasks.n_actions + step.action) * tasks.n_states + step.reached
            _, one, move = np.unique(2 * key + (is_time_up := step.time + 1 == tasks.horizon), True, True)
            made = summing(move, len(one)) @ summing(half[step.episode], halves).multiply(weight[step.episode]).T
            moves = task[one], step.state[one], step.action[one], step.reached[one]
            added = (quantities.of_moves(*moves, is_time_up[one]) @ made).tocoo()
            totals[added.coords] += added.data
            # An outcome with a weight is a feature whose amount only the play shows.
            for name in players.problem.expert.weighed:
                paid = np.bincount(half[step.episode], weight[step.episode] * step.columns[name], halves)
                quantities.of(totals, "feature")[quantities.labels["feature"].positions[name]] += paid
            is_cut = is_open[own] & (step.time + 1 == longest)
            if is_cut.any() and not tasks.is_terminal(task[is_cut], step.reached[is_cut]).all():
                raise InputError(
                    f"under some draws an episode has not ended after {longest:,} decisions, "
                    f"so give a limit with {either('steps=N', '--steps N')}"
                )
    return np.stack([totals[:, ::2], totals[:, 1::2]]) / times
