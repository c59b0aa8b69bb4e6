"""The report's sections on the population, the effects of covariates, and the subjects."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jbirl.analysis.batches import evenly_thinned
from jbirl.analysis.effects import joint_effects
from jbirl.model.populations.population import Population
from jbirl.plot.markup import image, paragraph, table
from jbirl.plot.report_tables import estimate, estimate_of, longest_list, number
from jbirl.plot.subjects import MAX_PANELS, Groups, full_name, most_varied, plot_subjects, population_ranges
from jbirl.posterior import Posterior
from jbirl.problem import Problem

DRAWS = 20_000


def population(posterior: Posterior, problem: Problem) -> list[str]:
    shape, (low, high) = _population(problem), posterior.interval
    ranges = population_ranges(posterior, Groups([""], np.zeros(len(problem.subjects), int)))[:, 0]
    size = shape.pooled - posterior.sections.probabilities

    def of(position: int) -> str:
        return estimate(posterior.mean[position], low[position], high[position])

    spreads = {int(position): at for at, position in enumerate(shape.varying)}
    listed, note = longest_list(np.abs(posterior.mean / posterior.sd)[:size], "parameters that are most surely not 0")
    rows = []
    for position in sorted(listed, key=lambda position: position not in spreads):
        differences = ["the same for all", ""]
        if (at := spreads.get(position)) is not None:
            scale = "" if (name := _scale(problem, at)) is None else f" on the {name} scale"
            differences = [of(shape.pooled + int(shape.sd_of[at])) + scale, " to ".join(map(number, ranges[::2, at]))]
        rows.append([full_name(posterior, posterior.parameters[position]), of(position), *differences])
    newcomers = "90% of new subjects" + ", over all groups" * (problem.covariates is not None)
    pieces = [
        paragraph(
            f"The typical subject is at the centre of the population{_reference(problem)}. Its intervals allow for "
            "how subjects differ, so they are the ones to quote for a claim about the population. "
            "Estimates are posterior means with 90% intervals."
        ),
        *note,
        table(["parameter", "typical subject", "sd between subjects", newcomers], rows),
    ]
    if pairs := range(shape.pooled + shape.sds, shape.first_effect):
        rows = [[posterior.parameters[at], of(at), _above_0(posterior.flat_draws[:, at])] for at in pairs]
        beyond = ", beyond what the covariates explain" * (problem.covariates is not None)
        pieces.append(paragraph(f"How two parameters go together over subjects{beyond}:"))
        pieces.append(table(["parameters", "correlation", "probability that it is above 0"], rows))
    return pieces


def effects(posterior: Posterior, problem: Problem) -> list[str]:
    shape, meanings = _population(problem), _meanings(problem)
    head, part = (
        evenly_thinned(posterior.flat_draws[:, : shape.hyperprior.size], DRAWS).T.astype(float),
        shape.first_effect,
    )
    # Each covariate's step alone, from the typical subject.
    shifted = shape.links.unlinked(shape.centres(head, np.eye(len(meanings))[..., None]))
    sureness = np.abs(posterior.mean / posterior.sd)[part : len(head)]
    listed, note = longest_list(sureness, "effects that are most surely not 0")
    rows = []
    for row in listed:
        (at, column), position = divmod(row, len(meanings)), part + row
        scale = "" if (name := _scale(problem, at)) is None else f"the {name} of "
        rows.append(
            [
                posterior.parameters[position],
                f"{scale}{full_name(posterior, problem.sections.varying[at])}, {meanings[column]}",
                estimate(posterior.mean[position], *posterior.interval[:, position]),
                _above_0(posterior.flat_draws[:, position]),
                f"{number(head[shape.varying[at]].mean())}\N{NO-BREAK SPACE}→ {number(shifted[at, column].mean())}",
                estimate_of(shifted[at, column] - head[shape.varying[at]]),
            ]
        )
    header = ["effect", "is the difference in", "estimate", "probability that it is above 0", "typical value"]
    text = "An effect is a difference between subjects who are alike in any other covariates. It need not be a cause."
    if any(_scale(problem, at) for at in range(len(problem.sections.varying))):
        text += (
            " A bounded parameter's effect is on the log or logit scale, so the last column has it in its own units."
        )
        header.append("difference in its own units")
    jointly = [paragraph(str(joint)) for joint in joint_effects(posterior)]
    return [*jointly, paragraph(text), *note, table(header, (row[: len(header)] for row in rows), labels=2)]


def subjects(posterior: Posterior, problem: Problem) -> list[str]:
    shown, groups, (low, high) = most_varied(posterior, MAX_PANELS), Groups.of(posterior), posterior.interval
    own = np.arange(len(posterior.parameters))[posterior.part("subjects")].reshape(len(problem.subjects), -1)[:, shown]
    means = posterior.mean[own]
    unusual = np.square((means - means.mean(axis=0)) / np.maximum(means.std(axis=0), 1e-300)).sum(axis=1)
    listed, note = longest_list(unusual, "subjects who are furthest from the others")
    labels = ["subject"] if groups.covariate is None else ["subject", groups.covariate]
    rows = (
        [
            *[problem.subjects[one], groups.names[groups.of_subject[one]]][: len(labels)],
            *(estimate(posterior.mean[at], low[at], high[at]) for at in own[one]),
        ]
        for one in listed
    )
    return [
        paragraph(
            "Each subject's estimate is drawn towards its population, the more so the less its own data say. So "
            "compare groups by the effects of covariates, and not by a test on these means."
        ),
        image(plot_subjects(posterior), "Each subject's posterior interval within its population"),
        paragraph("Each subject's posterior mean and 90% interval. by_subject.csv has more."),
        *note,
        table(
            [*labels, *(full_name(posterior, problem.sections.varying[at]) for at in shown)], rows, labels=len(labels)
        ),
    ]


def _population(problem: Problem) -> Population:
    assert problem.hierarchy is not None
    return problem.hierarchy.population


def _scale(problem: Problem, varying: int) -> str | None:
    links = _population(problem).links
    return (None, "log", "logit")[links.has_low[varying] + links.has_high[varying]]


def _covariates(problem: Problem) -> dict[str, np.ndarray]:
    """The cells of the fitted subjects, in the file's order."""
    if problem.covariates is None:
        return {}
    rows = np.sort(problem.covariates.rows_of(problem.subjects))
    return {name: cells[rows] for name, cells in problem.covariates.columns.items()}


def _levels(problem: Problem, name: str) -> list[str]:
    assert problem.covariates is not None
    return problem.covariates.levels(name, problem.subjects)


def _reference(problem: Problem) -> str:
    parts = [
        f"{name} {_levels(problem, name)[0]!r}"
        if cells.dtype == object
        else f"{name} at its mean of {number(cells.mean())}"
        for name, cells in _covariates(problem).items()
    ]
    return f", with {' and '.join(parts)}" * bool(parts)


def _meanings(problem: Problem) -> list[str]:
    """Of the columns of the design."""
    meanings = []
    for name, cells in _covariates(problem).items():
        if cells.dtype == object:
            first, *others = _levels(problem, name)
            meanings += [f"{name} {level!r} less {first!r}" for level in others]
        else:
            meanings.append(f"for {name} higher by one sd ({number(cells.std(ddof=1))})")
    return meanings


def _above_0(draws: Float[np.ndarray, " draws"]) -> str:
    share = float(np.mean(draws > 0))
    return "> 0.99" if share > 0.99 else "< 0.01" if share < 0.01 else f"{share:.2f}"
