"""The report's sections on types, conditions and drift."""

from __future__ import annotations

import numpy as np

from jbirl.analysis.batches import evenly_thinned
from jbirl.analysis.effects import condition_effects
from jbirl.plot.drift import plot_drift
from jbirl.plot.markup import image, paragraph, table
from jbirl.plot.report_tables import estimate_of, longest_list
from jbirl.plot.types import plot_types
from jbirl.posterior import Posterior
from jbirl.problem import Problem

DRAWS = 4000


def sections(posterior: Posterior) -> dict[str, list[str]]:
    problem, found = posterior.require_problem(), {}
    if problem.types:
        found["Types"] = [
            paragraph(
                "Types with the same priors are numbered by their falling shares. A type is a summary, and need not be "
                "a kind that exists: compare this run with fewer and more types, and with a population. types.csv has "
                "each probability."
            ),
            image(plot_types(posterior), "Each type's parameters, and who belongs to which"),
        ]
    if problem.shifts is not None and problem.shifts.effects:
        found["Conditions"] = _conditions(posterior, problem)
    if posterior.sections.walks:
        text = "drift(NAME) is the sd of a parameter's whole change, on the log or logit scale if it is bounded."
        figure = image(plot_drift(posterior), "Each parameter that drifts, over time")
        found["Drift"] = [paragraph(f"{text} by_time.csv has its value at each time."), figure]
    return found


def whose_policy(problem: Problem) -> list[str]:
    """What a policy for the run as a whole is of."""
    notes = ["For someone new, whose type is uncertain. For one type, use jbirl decide with it."] * bool(problem.types)
    if values := ", ".join(dict.fromkeys(f"{one.column} {one.reference}" for one in problem.conditions)):
        notes.append(f"At {values}. For other values, use jbirl decide with --given.")
    return list(map(paragraph, notes))


def _conditions(posterior: Posterior, problem: Problem) -> list[str]:
    assert problem.shifts is not None
    draws, rows = problem.typical(evenly_thinned(posterior.flat_draws, DRAWS)), []
    places = problem.pooled.parameters.positions
    for one, names in zip(problem.conditions, problem.shifts.shifted, strict=True):
        values = one.values[1:] if one.kind == "levels" else [sum(one.values)] * (one.kind == "slope")
        for effect, value in zip(one.effects, values, strict=True):
            there = problem.shifted(draws, {one.column: value})
            change = f"{value!r} less {one.reference!r}" if one.kind == "levels" else f"higher by {one.values[1]:.3g}"
            rows += [
                (
                    f"{name}:{effect}",
                    f"{name}, for {one.column} {change}",
                    there[:, places[name]] - draws[:, places[name]],
                )
                for name in names
                if f"{name}:{effect}" in places
            ]
    sureness = np.array([abs(np.mean(difference > 0) - 0.5) for *_, difference in rows])
    listed, note = longest_list(sureness, "effects that are most surely not 0")
    cells = (
        [name, meaning, estimate_of(draws[:, places[name]]), f"{np.mean(difference > 0):.2f}", estimate_of(difference)]
        for name, meaning, difference in (rows[at] for at in listed)
    )
    whose = " for type 1" if problem.types else " for the typical subject" * bool(posterior.sections.subjects)
    text = (
        f"A bounded parameter's effect is on the log or logit scale, so the last column has it in its own units{whose}."
    )
    header = ["effect", "is the difference in", "estimate", "probability that it is above 0", "in its own units"]
    jointly = [paragraph(str(joint)) for joint in condition_effects(posterior)]
    return [*jointly, paragraph(text), *note, table(header, cells, labels=2)]
