"""`predict`: solve each draw as fitted and with the changes, and compare them draw by draw."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from jbirl.analysis.batches import Draws, evenly_thinned
from jbirl.analysis.whatif.cases import Cast, cast_of, settings_of_each_case
from jbirl.analysis.whatif.changes import Change
from jbirl.analysis.whatif.effort import draws_to_use, replays
from jbirl.analysis.whatif.exact import expected_totals
from jbirl.analysis.whatif.prediction import BASELINE, SCENARIO, Prediction
from jbirl.analysis.whatif.quantities import Quantities
from jbirl.analysis.whatif.routes import is_network, route_totals
from jbirl.analysis.whatif.simulated import simulated_totals
from jbirl.analysis.whatif.starts import Design, Question, design_of
from jbirl.analysis.whatif.worlds import in_other_world, without_data
from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labelled import aligned
from jbirl.core.labels import as_label, counted
from jbirl.core.wording import either, option
from jbirl.io.columns import Columns, Renamed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.mdp.history import own_states, without_history
from jbirl.mdp.mdp import MDP
from jbirl.mdp.states import facts_of
from jbirl.mdp.tasks import Tasks
from jbirl.posterior import Posterior
from jbirl.problem import Problem

STARTS = Schema("starts", ("state",), ("task", "count"))
# An error of this share of the sd widens an interval by 3%.
SMALL_ERROR = 0.25


def predict(
    run: Posterior | Problem,
    *,
    mdp: MDP | Tasks | Source | None = None,
    features: Any = None,
    change: Source | list[Source] | None = None,
    set: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    start: Any = None,
    starts: Source | None = None,
    steps: int | None = None,
    long_run: bool = False,
    subject: Any = None,
    task: Any = None,
    draws: int | ArrayLike | None = None,
    seed: int = 0,
    columns: Renamed = None,
) -> Prediction:
    """What the modelled expert would do, as fitted and in a scenario: exactly, or by simulation if it has a memory.

    A scenario is any of these. `mdp` is another world, and `features` are its `Features`, a table of them, or a
    `RewardFunction`. `change` is a table of only the rows that change, or a list of such. `set` maps parameters to
    numbers or to expressions as `derive` takes them, and one of them perhaps to a list, for a curve. `given` maps a
    covariate or condition to a pair of values, for the baseline and for the scenario.

    Episodes start where the observed ones did, at `start`, or at the `state, task, count` of a table of `starts`. They
    run to their end or for `steps` decisions, and `long_run` gives rates a decision instead. Results are a mean over
    subjects, unless one is named, and over any types.

    `draws` is how many of the posterior's to use, by default fewer the more each costs. It may instead be an array of
    θ with any leading axes, and then `run` may be a `Problem`.
    """
    whole, available = _draws_of(run, draws)
    fitted, renamed = whole.in_tasks, Columns.of(columns)
    listed = None if starts is None else read_table(starts, STARTS, limits.MAX_DECISIONS, renamed)
    before, after = _pairs(given or {})
    question = Question(start, listed, steps, long_run, subject, task, tuple(before))
    question.check(fitted)
    settings, curve = settings_of_each_case(set or {})
    sources = change if isinstance(change, list) else [] if change is None else [change]
    changes = [one for source in sources for one in Change.all_in(source, fitted, renamed)]

    baseline = without_data(fitted.without_conditions() if fitted.conditions else fitted, question.tasks_named)
    scenario = in_other_world(baseline, mdp, features, changes, renamed)
    design, notes = design_of(whole, baseline.mdp, scenario.mdp, question), list[str]()
    if "situation" in facts_of(fitted.mdp.states) and whole.expert.plans and not whole.expert.soft:
        notes.append(f"`value` is the best utility on offer. For the logsum, fit with {option('expert', 'maxent')}.")
    cases = {SCENARIO + name: (scenario, after, one) for name, one in settings.items()}
    if scenario is baseline and not (set or given or sources):
        cases = {}
    if scenario is baseline or not len(design.lacking_in(baseline.mdp)):
        cases = {BASELINE: (baseline, before, {}), **cases}
    else:
        notes.append("There is no baseline, since the fitted world does not have all these starts.")

    count = draws if isinstance(draws, int | np.integer) else len(available)
    theta = evenly_thinned(
        available, draws_to_use(whole, scenario, design, len(cases)) if draws is None else int(count)
    )
    casts = {
        name: cast_of(whole, problem, theta.astype(float), design, covariates, own)
        for name, (problem, covariates, own) in cases.items()
    }
    values = None if curve is None else (curve, [one[curve].text for one in settings.values()])
    world, tasks = without_history(scenario.mdp), np.unique(design.starts.task)
    result = Prediction(_rows(casts, design), {}, [design.description, *notes], world, tasks, values)
    how = (_exactly if whole.expert.is_stationary else _simulated)(result, casts, design, seed)
    result.notes.append(f"{how} under each of {counted(len(theta), 'draw')}.")
    if len(theta) < len(available):
        result.notes.append(
            f"That leaves a mean about {1 / math.sqrt(len(theta)):.2f} sd out, and an interval's ends twice that; "
            f"{either('draws=', '--draws ')}N takes up to {len(available):,}."
        )
    return result


def _exactly(result: Prediction, casts: dict[str, Cast], design: Design, seed: int) -> str:
    for case, own in casts.items():
        with _naming(case):
            on_network = own.switch is None and is_network(own.problem, design)
            totals = (route_totals if on_network else expected_totals)(own, design)
        result.totals[case] = _in_rows(totals[None], own, result.rows)
    return "The result is exact"


def _simulated(result: Prediction, casts: dict[str, Cast], design: Design, seed: int) -> str:
    """Cases share their random numbers, which steadies a difference."""
    first = next(iter(casts.values()))
    times, most_rounds = replays(first, design, len(casts))
    for done in itertools.count():
        for case, own in casts.items():
            with _naming(case):
                new = _in_rows(
                    simulated_totals(np.random.default_rng([seed, done]), own, design, times), own, result.rows
                )
            result.totals[case] = (done * result.totals.get(case, new) + new) / (done + 1)
        if result.relative_error <= SMALL_ERROR or done + 1 >= most_rounds:
            break
    error = f"an error that is typically {result.relative_error:.2f} of the sd, and is part of it,"
    return f"Every episode was simulated {2 * times * (done + 1):,} times, with {error}"


@contextlib.contextmanager
def _naming(case: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (error if case == BASELINE else InputError(f"in the {case}, {error}")) from None


def _draws_of(run: Posterior | Problem, draws: Any) -> tuple[Problem, Draws]:
    if not isinstance(run, Posterior | Problem):
        raise InputError(f"expected a jbirl.Posterior, or a jbirl.Problem and its draws, got {type(run).__name__}")
    problem = run if isinstance(run, Problem) else run.require_problem()
    if np.ndim(draws):
        axes = *[None] * (np.ndim(draws) - 1), ("parameter", problem.parameters)
        theta = np.asarray(aligned(draws, "draws", *axes), float)
        if theta.shape[-1] != len(problem.parameters) or not theta.size or not np.isfinite(theta).all():
            raise InputError(f"expected finite draws of {len(problem.parameters)} parameters, got {theta.shape}")
        return problem, theta.reshape(-1, theta.shape[-1])
    if isinstance(run, Problem):
        raise InputError("a Problem has no draws of its own, so pass an array of θ as `draws`")
    if not (draws is None or (isinstance(draws, int | np.integer) and draws >= 2)):
        raise InputError(f"{either('draws', '--draws')} must be a whole number, 2 or more, got {draws!r}")
    run.require_converged()
    return problem, run.flat_draws


def _pairs(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    for column in (column for column, values in given.items() if np.shape(values) != (2,)):
        example = either(f"given={{{column!r}: (A, B)}}", option("given", f"{column}=A,B"))
        raise InputError(f"{column!r} needs two values, for the baseline and the scenario, as in {example}")
    before, after = ({as_label(column): list(values)[side] for column, values in given.items()} for side in (0, 1))
    return before, after


def _rows(casts: dict[str, Cast], design: Design) -> pd.MultiIndex:
    """Those that have a meaning here. The last case has the labels of all."""
    problem = [*casts.values()][-1].problem
    labels = Quantities(problem).labels
    is_end, used = np.zeros(problem.mdp.n_states, bool), np.unique(design.starts.task)
    for tasks in {own.problem.mdp for own in casts.values()}:
        task, state = tasks.named_places
        is_end[state[np.isin(task, [-1, *used]) & tasks.is_terminal(task, state)]] = True
    labels["visits"], original = own_states(problem.mdp.states)
    labels["ends"] = labels["visits"].to_array()[np.unique(original[is_end])]
    omitted = ["ends", "length"] * design.is_long_run
    omitted += ["value"] * (not (problem.expert.plans and problem.expert.is_stationary and design.has_starts))
    listed = [(quantity, label) for quantity, own in labels.items() if quantity not in omitted for label in own]
    # Levels in their own order, so that pandas finds the rows sorted.
    codes, levels = zip(*(pd.factorize(np.array(column, object)) for column in zip(*listed, strict=True)), strict=True)
    return pd.MultiIndex(levels, codes, names=["quantity", "label"])


def _in_rows(totals: np.ndarray, cast: Cast, rows: pd.MultiIndex) -> np.ndarray:
    """With 0 for a label that this case lacks."""
    quantities = Quantities(cast.problem)
    # With a history, a state's visits are those of all its copies, which come after the user's own states.
    (own, original), totals = own_states(cast.problem.mdp.states), totals.copy()
    for first in (quantities.first["visits"], quantities.first["ends"]):
        copies = np.arange(len(own), len(original))
        np.add.at(totals.swapaxes(0, 1), first + original[copies], totals.swapaxes(0, 1)[first + copies])
    at = np.array([quantities.labels[quantity].positions.get(label, -1) for quantity, label in rows])
    first = rows.get_level_values("quantity").map(quantities.first).to_numpy()
    return totals[:, first + at] * (at >= 0)[:, None]
