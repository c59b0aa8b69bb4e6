"""The target of a hierarchy, in coordinates in which the subjects hardly depend on the population.

A position is the head's free coordinates, and then each subject's distance from its mean, in its sds, under its
stand-in times the population. That is the centred form for a subject with much data, and the non-centred one for one
with little or for an sd near 0. The density is exact whatever the stand-ins are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbirl.core.tracing import AnyArray, in_precision, namespace, pytree, static
from jbirl.fast.shortcut import shortcut
from jbirl.fast.subjects.stand_ins import PerSample, StandIns
from jbirl.inference.target import Guess, PerLane, Point, Points, Position
from jbirl.model.model import Model
from jbirl.model.parameters.priors import quartile_sd
from jbirl.model.populations.population import Links, Population, Spread
from jbirl.model.subject_likelihood import PerSubject, SubjectLikelihood
from jbirl.targets.coordinates import Coordinates
from jbirl.targets.neighbours import MAX_DENSE_PARAMETERS, loose_parameters
from jbirl.targets.target import ModelTarget

SAMPLES_AN_ARGUMENT = 16
MAX_SMALL_COST, MIN_COST_OF_A_PILOT = 1e6, 2e6
START_WIDTH = 2.0
# The head is in units of 1 / α down to this many times less than the usual α.
ALPHA_GAIN = 10.0

Arguments = Float[Any, "arguments subjects lanes"]


class Visit(NamedTuple):
    """What is known at a position. The log density is `log_prior` plus the sum of `levels`."""

    theta: Position
    log_prior: PerLane
    levels: PerSubject
    totals: PerSubject
    """Log likelihoods."""
    slopes: Arguments
    """Their gradients, or the stand-ins'."""


@pytree
class SubjectTarget(ModelTarget):
    name: ClassVar[str] = "subjects"

    likelihood: SubjectLikelihood
    stand_ins: StandIns
    # Of the stand-ins' arguments: their places among the pooled parameters, and their links.
    arguments: Int[AnyArray, " arguments"]
    links: Links
    # The posterior's sd in each coordinate, as far as it is known.
    scale: Float[AnyArray, " parameters"]
    # The head's coordinates on which something that the subjects share depends.
    moves_likelihood: Bool[AnyArray, " head"]
    # Choices fix α × weight, a ridge that no quadratic follows. So where α is inferred, its place among the
    # arguments; and those that are then held in units of 1 / the typical α.
    alpha_row: int | None = static()
    is_scaled: tuple[bool, ...] = static()

    @property
    def population(self) -> Population:
        return self.likelihood.population

    def evaluate(self, position: Position, guess: Guess) -> Point:
        visit, guess = self.visit(position, jax.lax.stop_gradient(guess))
        return self.point(position, visit, guess)

    def point(self, position: Position, visit: Visit, guess: Guess) -> Point:
        return Point(position, visit.theta, visit.log_prior + visit.levels.sum(0), visit.totals.sum(0), guess)

    def visit(self, position: Position, guess: Guess) -> tuple[Visit, Guess]:
        (x, head, log_prior, members) = self._placed(position)
        totals, guess = self._totals(x, head, guess)
        return self._visit(x, head, log_prior, members, totals, jnp.zeros_like(x)), guess

    def pull(self, position: Position, guess: Guess, is_exact: Bool[Array, ""]) -> tuple[Position, Visit, Guess]:
        """The gradient of the log density, or unless it `is_exact` that under the stand-ins, whose totals are 0."""
        (x, head, log_prior, members), pull_back = jax.vjp(self._placed, position)

        def exactly() -> tuple[Any, ...]:
            totals, by_totals, found = jax.vjp(lambda x, head: self._totals(x, head, guess), x, head, has_aux=True)
            return totals, *(self.power * part for part in by_totals(jnp.ones_like(totals))), found

        def roughly() -> tuple[Any, ...]:
            return jnp.zeros_like(members), self.stand_ins.close_gradient(x), jnp.zeros_like(head), guess

        totals, slopes, by_head, guess = jax.lax.cond(is_exact, exactly, roughly)
        (gradient,) = pull_back((slopes, by_head, jnp.ones_like(log_prior), jnp.ones_like(members)))
        return gradient, self._visit(x, head, log_prior, members, totals, slopes), guess

    def _head(self, scaled: Position) -> tuple[Position, PerLane]:
        """And the log prior density of its coordinates."""
        free, log_jacobian = self.coordinates.unscaled(scaled)
        head, log_prior = self.coordinates.constrain(free)
        return head, log_prior + log_jacobian

    def _placed(self, position: Position) -> tuple[Arguments, Position, PerLane, PerSubject]:
        """The stand-ins' arguments, the head, and the log prior densities of its coordinates and of each subject's."""
        scaled, standard = self.population.split(position)
        head, log_prior = self._head(scaled)
        (expected, spread), size = self._expected(head), len(standard)
        root = self.stand_ins.root(spread)
        deviations = root.placed(self.stand_ins.gradient(expected)[:size], standard)
        x = jnp.concatenate([expected[:size] + deviations, expected[size:]])
        return x, head, log_prior, spread.log_density(deviations) + root.log_determinant

    def _keeping_shared(self, scaled: Position, theta: Position) -> tuple[Position, PerLane | float]:
        """Shared weights keep their values while the typical α changes their units. And the log Jacobian of that."""
        if self.alpha_row is None or self.alpha_row >= self.population.shape[0]:
            return scaled, 0.0
        index, gain = self.coordinates.alpha_index, (self.moves_likelihood * self.coordinates.alpha_gain)[:, None]  # type: ignore[operator]
        alpha = self.coordinates.prior.constrain(scaled).values[index]
        ratio = jnp.hypot(1, alpha * gain) / jnp.hypot(1, theta[index] * gain)
        return scaled * ratio, jnp.log(ratio).sum(0)

    def given_subjects(self, scaled: Position, theta: Position) -> PerLane:
        """The log density of the head's coordinates, while the subjects and all that they share stay at `theta`.

        It is NaN where θ is too near a bound to say where a subject is.
        """
        scaled, log_jacobian = self._keeping_shared(scaled, theta)
        (head, log_prior), population = self._head(scaled), self.population
        linked = population.links.linked(population.split(theta)[1])
        members = population.spread(head).log_density(linked - population.centres(head)).sum(0)
        return jnp.where(population.links.is_rounded(linked).any((0, 1)), jnp.nan, log_prior + log_jacobian + members)

    def with_head(self, scaled: Position, visit: Visit) -> tuple[Position, Visit]:
        """Where that leads. The likelihood does not change."""
        scaled, _ = self._keeping_shared(scaled, visit.theta)
        head, log_prior = self._head(scaled)
        theta = self.population.joined(head, self.population.split(visit.theta)[1])
        standard, members = self._standardised(theta)
        found = visit._replace(theta=theta, log_prior=log_prior, levels=members + self.power * visit.totals)
        return self.population.joined(scaled, standard), found

    def _expected(self, head: Any) -> tuple[Arguments, Spread]:
        """The mean of each subject's arguments in the population, and their spread."""
        centres, spread, xp = self.population.centres(head), self.population.spread(head), namespace(head)
        shared = self.links.linked(head[self.arguments])[len(centres) :, None]
        expected = xp.concatenate([centres, xp.broadcast_to(shared, (len(shared), *centres.shape[1:]))])
        if self.alpha_row is None:
            return expected, spread
        units, origin = self._frame(expected[:, :1], head)
        own = units[: len(centres), 0]
        scaled = Spread(spread.sd * own, spread.root, spread.log_determinant - xp.log(own).sum(0))
        return (expected - origin) * units, scaled

    def _frame(self, x: Arguments, head: Any) -> tuple[Any, Any]:
        """The units and the origin of each argument, on the scale of g."""
        if (row := self.alpha_row) is None:
            return np.ones((len(x), 1, 1)), np.zeros((len(x), 1, 1))
        xp, is_scaled = namespace(x), np.array(self.is_scaled)[:, None, None]
        if row >= self.population.shape[0]:
            return xp.where(is_scaled, self.links.unlinked(x)[row], 1), np.zeros(is_scaled.shape)
        # A subject's α is then about the log of its ratio to the typical one.
        typical, is_alpha = head[self.arguments][:, None], (np.arange(len(x)) == row)[:, None, None]
        slope = xp.exp(-self.links.log_slope(typical)[row]) / typical[row]
        return xp.where(is_scaled, typical[row], xp.where(is_alpha, slope, 1)), is_alpha * self.links.linked(typical)

    def _values(self, x: Arguments, head: Position) -> Arguments:
        units, origin = self._frame(x, head)
        return self.links.unlinked(x / units + origin)

    def _totals(self, x: Arguments, head: Position, guess: Guess) -> tuple[PerSubject, Guess]:
        theta = jnp.repeat(head[: self.population.pooled, None], x.shape[1], axis=1)
        return self.likelihood.by_subject(theta.at[self.arguments].set(self._values(x, head)), guess)

    def _visit(
        self, x: Arguments, head: Position, log_prior: PerLane, members: PerSubject, totals: PerSubject, slopes: Any
    ) -> Visit:
        theta = self.population.joined(head, self._values(x, head)[: self.population.shape[0]])
        return Visit(theta, log_prior, members + self.power * totals, totals, slopes)

    def _arguments_at(self, theta: Any) -> tuple[Arguments, Arguments, Spread]:
        """And what the population expects of them."""
        head, own = self.population.split(theta)
        expected, spread = self._expected(head)
        units, origin = self._frame(expected, head)
        own = (self.population.links.linked(own) - origin[: len(own)]) * units[: len(own)]
        return namespace(own).concatenate([own, expected[len(own) :]]), expected, spread

    def _standardised(self, theta: Any) -> tuple[Any, PerSubject]:
        """The subjects' coordinates, and their log prior densities."""
        (x, expected, spread), size = self._arguments_at(theta), self.population.shape[0]
        root, deviations = self.stand_ins.root(spread), (x - expected)[:size]
        standard = root.standardised(self.stand_ins.gradient(expected)[:size], deviations)
        return standard, spread.log_density(deviations) + root.log_determinant

    def unconstrain(self, theta: Points) -> Points:
        head = theta[:, : self.population.hyperprior.size].astype(float)
        scaled = self.coordinates.scaled(self.population.hyperprior.unconstrain(head), head)
        return self.population.joined(scaled.T, self._standardised(theta.T.astype(float))[0]).T

    def refitted(self, theta: Points, slopes: Arguments, levels: PerSample) -> Self:
        """With stand-ins that suit these points, and so with other coordinates."""
        x, _, spread = self._arguments_at(theta.T)
        stand_ins = self.stand_ins.refitted(x, slopes, levels, np.median(spread.sd, axis=1))
        return dataclasses.replace(self, stand_ins=stand_ins)

    def bent(self, theta: Points, totals: PerSample, levels: PerSample) -> Self:
        """As `refitted`, from values alone."""
        if self.stand_ins.bends is None:
            return self
        (x, _, spread), values = self._arguments_at(theta.T), np.asarray(self.power) * totals
        slopes = self.stand_ins.bent(x, values, levels).close_gradient(x)
        stand_ins = self.stand_ins.refitted(x, slopes, levels, np.median(spread.sd, axis=1))
        return dataclasses.replace(self, stand_ins=stand_ins.bent(x, values, levels))

    def recentred(self, seen: Point) -> Self:
        chains, length, _ = seen.position.shape
        batches = seen.position[:, :: max(1, chains * length // (SAMPLES_AN_ARGUMENT * len(self.arguments) + 64))]
        uploaded, guess = jax.device_put(in_precision(self)), np.zeros((self.unknowns, chains))
        visits = [_exact_visit(uploaded, batch.T, guess) for batch in batches.swapaxes(0, 1)]
        found = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *visits)
        scale, moved = np.array(self.scale), seen.position.std(axis=1).mean(axis=0)[: self.population.hyperprior.size]
        scale[: len(moved)] = np.where(moved > 0, moved, scale[: len(moved)])
        return dataclasses.replace(self.refitted(found.theta.T, found.slopes, found.levels), scale=scale)

    def sample_prior(self, seed: Sequence[int], count: int) -> Points:
        """With every subject at the typical one's values, so that all have finite values if that one does.

        The population is wide and nearly uncorrelated, so that it does not hold them back.
        """
        population, prior = self.population, self.population.hyperprior
        head, middle = prior.sample(seed, count).draws.T, np.median(prior.survey().draws, axis=0)[:, None]
        sds, later = population.is_sd, population.places >= population.pooled + population.sds
        head[sds] = np.maximum(head[sds], middle[sds])
        head[later] = 0.1 * head[later] + 0.9 * middle[later]
        return self._all_typical(head)

    @property
    def needs_pilot(self) -> bool:
        """Whether the way from the prior is long enough to be worth a fit of the pooled model first."""
        shares_some = self.population.shape[0] < self.population.pooled
        return self.cost > MIN_COST_OF_A_PILOT or shares_some or self.alpha_row is not None

    def starts_near(self, seed: Sequence[int], pooled: Float[np.ndarray, "chains draws pooled"]) -> Points:
        """From draws of the pooled model, with sds of a few times what one subject's data would leave."""
        population, sds = self.population, self.population.is_sd
        head = population.split(self.sample_prior(seed, len(pooled)).T)[0]
        head[: population.pooled] = pooled[:, -1].T
        reach = population.links.linked(pooled.T[population.varying].astype(float)).std(axis=1).mean(axis=1)
        reach = (
            START_WIDTH
            * population.shape[1] ** 0.5
            * np.bincount(population.sd_of, reach)
            / np.bincount(population.sd_of)
        )
        reach = reach[population.places[sds] - population.pooled]
        head[sds] = np.clip(
            reach[:, None], population.hyperprior.survey().draws[:, sds].min(axis=0)[:, None], head[sds]
        )
        return self._all_typical(head)

    def _all_typical(self, head: np.ndarray) -> Points:
        population = self.population
        return population.joined(head, np.repeat(head[population.varying, None], population.shape[1], axis=1)).T

    @property
    def first_scale(self) -> Float[np.ndarray, " parameters"]:
        return np.asarray(self.scale)

    @property
    def is_small(self) -> bool:
        return self.cost <= MAX_SMALL_COST

    @property
    def numbers_a_chain(self) -> int:
        return self.likelihood.memory + 30 * len(self.arguments) * self.population.shape[1]


@shortcut(None)
def subject_target(model: Model, likelihood: SubjectLikelihood) -> SubjectTarget:
    population, modelled = likelihood.population, model.space.size - model.sections.probabilities
    head, (varying, subjects) = population.hyperprior, population.shape
    arguments = np.append(population.varying, np.setdiff1d(np.arange(modelled), population.varying)).astype(int)
    survey = head.survey()
    is_plain = (np.arange(head.size) < model.space.weights) & np.isinf(survey.low) & np.isinf(survey.high)
    gain = index = row = None
    if model.scaled_by is not None:
        index, effect = model.space.index(model.scaled_by), population.places - population.first_effect
        is_plain[effect >= 0] = np.repeat(is_plain[population.varying], population.design.shape[1])[effect[effect >= 0]]
        gain, row = is_plain * ALPHA_GAIN / np.median(survey.draws[:, index]), arguments.tolist().index(index)
    coordinates = Coordinates(head, gain, None, None, survey.sd, survey.sd, index)
    spread = quartile_sd(coordinates.scaled(head.unconstrain(survey.draws), survey.draws))
    spread = np.append(spread, np.ones(varying * subjects))
    dense = min(modelled if loose_parameters(model) else head.size, MAX_DENSE_PARAMETERS)
    return SubjectTarget(
        likelihood,
        dataclasses.replace(coordinates, spread=spread),
        stand_ins=StandIns.flat(modelled, varying, subjects),
        arguments=arguments,
        links=Links.of(survey.low[arguments], survey.high[arguments]),
        scale=spread,
        moves_likelihood=_moves_likelihood(population),
        alpha_row=row,
        is_scaled=tuple(is_plain[arguments].tolist()),
        loose=population.size - dense,
    )


def _moves_likelihood(population: Population) -> Bool[np.ndarray, " head"]:
    is_shared = np.arange(population.hyperprior.size) < population.pooled
    is_shared[population.varying] = False
    for block, indices in zip(population.hyperprior.blocks, population.hyperprior.indices, strict=True):
        # A joint prior's coordinates may each move all its parameters.
        if getattr(block, "is_joint", False):
            is_shared[list(indices)] = is_shared[list(indices)].any()
    return is_shared


@jax.jit
def _exact_visit(target: SubjectTarget, position: Position, guess: Guess) -> Visit:
    return target.pull(position, guess, jnp.array(True))[1]
