"""The target of a hierarchy, in coordinates in which the subjects hardly depend on the population.

A position is the hyperparameters' free coordinates, and then each subject's distance from its mean, in its sds, under
its surrogate times the population. That is the centred form for a subject with much data, and the non-centred one for
one with little or for an sd near 0. The density is exact whatever the surrogates are.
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
from jbirl.fast.subjects.surrogates import PerSample, Surrogates
from jbirl.inference.target import Guess, PerLane, Point, Points, Position
from jbirl.model.model import Model
from jbirl.model.parameters.priors import quartile_sd
from jbirl.model.populations.population import Links, Population, Spread
from jbirl.model.subject_likelihood import PerSubject, SubjectLikelihood
from jbirl.targets.coordinates import Coordinates, centred_for
from jbirl.targets.neighbours import MAX_DENSE_PARAMETERS, loose_parameters
from jbirl.targets.target import ModelTarget

SAMPLES_AN_ARGUMENT, ARGUMENTS_AT_A_TIME = 16, 2**13
# At discount 1 a pilot takes four times as long to compile, and solves are seldom as dear as their `cost` allows for.
MIN_COST_OF_A_PILOT, MIN_COST_AT_DISCOUNT_1 = 2e6, 1e9
START_WIDTH = 2.0
# The hyperparameters are in units of 1 / α down to this many times less than the usual α.
ALPHA_GAIN = 10.0

Arguments = Float[Any, "arguments subjects lanes"]


class Solved(NamedTuple):
    totals: PerSubject
    slopes: Arguments
    guess: Guess


class Terms(NamedTuple):
    """What is known at a position. The log density is `log_prior` plus the sum of `levels`."""

    theta: Position
    log_prior: PerLane
    levels: PerSubject
    totals: PerSubject
    """Log likelihoods."""
    slopes: Arguments
    """Their gradients, or the surrogates'."""


@pytree
class SubjectTarget(ModelTarget):
    name: ClassVar[str] = "subjects"

    likelihood: SubjectLikelihood
    surrogates: Surrogates
    # Of the surrogates' arguments: their places among the pooled parameters, and their links.
    arguments: Int[AnyArray, " arguments"]
    links: Links
    # The posterior's sd in each coordinate, as far as it is known.
    scale: Float[AnyArray, " parameters"]
    # The hyperparameters' coordinates that the centred move holds, such as those on which a shared parameter depends.
    is_held: Bool[AnyArray, " hyper"]
    # Choices fix α × weight, a ridge that no quadratic follows. So where α is inferred, its place among the
    # arguments; and those that are then held in units of 1 / the typical α.
    alpha_row: int | None = static()
    is_scaled: tuple[bool, ...] = static()
    # The same choices can come of a fast learner that dislikes an outcome, and of a slow one that likes it.
    subjects_have_modes: bool = static()

    @property
    def population(self) -> Population:
        return self.likelihood.population

    @property
    def own_sampler(self) -> Any:
        from jbirl.fast.subjects.blockwise import Blockwise

        return Blockwise()

    def eased(self, on: bool) -> Self:
        likelihood = dataclasses.replace(self.likelihood, is_eased=np.array(on))
        return dataclasses.replace(super().eased(on), likelihood=likelihood)

    def evaluate(self, position: Position, guess: Guess) -> Point:
        terms, guess = self.terms_at(position, jax.lax.stop_gradient(guess))
        return self.point(position, terms, guess)

    def point(self, position: Position, terms: Terms, guess: Guess) -> Point:
        return Point(position, terms.theta, terms.log_prior + terms.levels.sum(0), terms.totals.sum(0), guess)

    def terms_at(self, position: Position, guess: Guess) -> tuple[Terms, Guess]:
        x, hyper, log_prior, members = self._placed(position)
        totals, guess = self._totals(x, hyper, guess)
        return self._terms(x, hyper, log_prior, members, totals, jnp.zeros_like(x)), guess

    def gradient_at(self, position: Position, guess: Guess, is_exact: Bool[Array, ""]) -> tuple[Position, Solved]:
        """Of the log density, or unless it `is_exact` of that under the surrogates, which solves nothing."""
        (x, hyper, log_prior, members), pull_back = jax.vjp(self._placed, position)

        def exactly() -> tuple[Any, ...]:
            totals, by_totals, found = jax.vjp(lambda x, hyper: self._totals(x, hyper, guess), x, hyper, has_aux=True)
            return totals, *(self.power * part for part in by_totals(jnp.ones_like(totals))), found

        def roughly() -> tuple[Any, ...]:
            return jnp.zeros_like(members), self.surrogates.close_gradient(x), jnp.zeros_like(hyper), guess

        totals, slopes, by_hyper, guess = jax.lax.cond(is_exact, exactly, roughly)
        (gradient,) = pull_back((slopes, by_hyper, jnp.ones_like(log_prior), jnp.ones_like(members)))
        return gradient, Solved(totals, slopes, guess)

    def terms_from(self, position: Position, known: Solved, is_exact: Bool[Array, ""]) -> tuple[Terms, Guess]:
        """From what `gradient_at` left, which is all that is needed if that `is_exact`."""
        x, hyper, log_prior, members = self._placed(position)
        totals, guess = jax.lax.cond(is_exact, lambda: known[::2], lambda: self._totals(x, hyper, known.guess))
        return self._terms(x, hyper, log_prior, members, totals, known.slopes), guess

    def _hyper(self, scaled: Position) -> tuple[Position, PerLane]:
        """And the log prior density of its coordinates."""
        free, log_jacobian = self.coordinates.unscaled(scaled)
        hyper, log_prior = self.coordinates.constrain(free)
        return hyper, log_prior + log_jacobian

    def _placed(self, position: Position) -> tuple[Arguments, Position, PerLane, PerSubject]:
        """The arguments, the hyperparameters, and the log priors of their coordinates and each subject's."""
        scaled, standard = self.population.split(position)
        hyper, log_prior = self._hyper(scaled)
        (expected, spread), size = self._expected(hyper), len(standard)
        root = self.surrogates.root(spread)
        deviations = root.placed(self.surrogates.gradient(expected)[:size], standard)
        x = jnp.concatenate([expected[:size] + deviations, expected[size:]])
        return x, hyper, log_prior, spread.log_density(deviations) + root.log_determinant

    def _keeping_shared(self, scaled: Position, theta: Position) -> tuple[Position, PerLane | float]:
        """Shared weights keep their values while the typical α changes their units. And the log Jacobian of that."""
        if self.alpha_row is None or self.alpha_row >= self.population.shape[0]:
            return scaled, 0.0
        index, gain = self.coordinates.alpha_index, (self.is_held * self.coordinates.alpha_gain)[:, None]  # type: ignore[operator]
        alpha = self.coordinates.prior.constrain(scaled).values[index]
        ratio = jnp.hypot(1, alpha * gain) / jnp.hypot(1, theta[index] * gain)
        return scaled * ratio, jnp.log(ratio).sum(0)

    def given_subjects(self, scaled: Position, theta: Position) -> PerLane:
        """The hyperparameters' log density, while the subjects and all that they share stay at `theta`.

        It is NaN where θ is too near a bound to say where a subject is.
        """
        scaled, log_jacobian = self._keeping_shared(scaled, theta)
        (hyper, log_prior), population = self._hyper(scaled), self.population
        linked = population.links.linked(population.split(theta)[1])
        members = population.spread(hyper).log_density(linked - population.centres(hyper)).sum(0)
        return jnp.where(population.links.is_rounded(linked).any((0, 1)), jnp.nan, log_prior + log_jacobian + members)

    def with_hyper(self, scaled: Position, terms: Terms) -> tuple[Position, Terms]:
        """Where that leads. The likelihood does not change."""
        scaled, _ = self._keeping_shared(scaled, terms.theta)
        hyper, log_prior = self._hyper(scaled)
        theta = self.population.joined(hyper, self.population.split(terms.theta)[1])
        standard, members = self._standardised(theta)
        found = terms._replace(theta=theta, log_prior=log_prior, levels=members + self.power * terms.totals)
        return self.population.joined(scaled, standard), found

    def _expected(self, hyper: Any) -> tuple[Arguments, Spread]:
        """The mean of each subject's arguments in the population, and their spread."""
        centres, spread, xp = self.population.centres(hyper), self.population.spread(hyper), namespace(hyper)
        shared = self.links.linked(hyper[self.arguments])[len(centres) :, None]
        expected = xp.concatenate([centres, xp.broadcast_to(shared, (len(shared), *centres.shape[1:]))])
        if self.alpha_row is None:
            return expected, spread
        units, origin = self._frame(expected[:, :1], hyper)
        own = units[: len(centres), 0]
        scaled = Spread(spread.sd * own, spread.root, spread.log_determinant - xp.log(own).sum(0))
        return (expected - origin) * units, scaled

    def _frame(self, x: Arguments, hyper: Any) -> tuple[Any, Any]:
        """The units and the origin of each argument, on the scale of g."""
        if (row := self.alpha_row) is None:
            return np.ones((len(x), 1, 1)), np.zeros((len(x), 1, 1))
        xp, is_scaled = namespace(x), np.array(self.is_scaled)[:, None, None]
        if row >= self.population.shape[0]:
            return xp.where(is_scaled, self.links.unlinked(x)[row], 1), np.zeros(is_scaled.shape)
        # A subject's α is then about the log of its ratio to the typical one.
        typical, is_alpha = hyper[self.arguments][:, None], (np.arange(len(x)) == row)[:, None, None]
        slope = xp.exp(-self.links.log_slope(typical)[row]) / typical[row]
        return xp.where(is_scaled, typical[row], xp.where(is_alpha, slope, 1)), is_alpha * self.links.linked(typical)

    def _values(self, x: Arguments, hyper: Position) -> Arguments:
        units, origin = self._frame(x, hyper)
        return self.links.unlinked(x / units + origin)

    def _totals(self, x: Arguments, hyper: Position, guess: Guess) -> tuple[PerSubject, Guess]:
        theta = jnp.repeat(hyper[: self.population.pooled, None], x.shape[1], axis=1)
        return self.likelihood.by_subject(theta.at[self.arguments].set(self._values(x, hyper)), guess)

    def _terms(
        self, x: Arguments, hyper: Position, log_prior: PerLane, members: PerSubject, totals: PerSubject, slopes: Any
    ) -> Terms:
        theta = self.population.joined(hyper, self._values(x, hyper)[: self.population.shape[0]])
        return Terms(theta, log_prior, members + self.power * totals, totals, slopes)

    def _arguments_at(self, theta: Any) -> tuple[Arguments, Arguments, Spread]:
        """And what the population expects of them."""
        hyper, own = self.population.split(theta)
        expected, spread = self._expected(hyper)
        units, origin = self._frame(expected, hyper)
        own = (self.population.links.linked(own) - origin[: len(own)]) * units[: len(own)]
        return namespace(own).concatenate([own, expected[len(own) :]]), expected, spread

    def _standardised(self, theta: Any) -> tuple[Any, PerSubject]:
        """The subjects' coordinates, and their log prior densities."""
        (x, expected, spread), size = self._arguments_at(theta), self.population.shape[0]
        root, deviations = self.surrogates.root(spread), (x - expected)[:size]
        standard = root.standardised(self.surrogates.gradient(expected)[:size], deviations)
        return standard, spread.log_density(deviations) + root.log_determinant

    def spread_at(self, theta: Points) -> Spread:
        """In the units of the surrogates' arguments."""
        return self._expected(self.population.split(theta.T)[0])[1]

    def unconstrain(self, theta: Points) -> Points:
        hyper = theta[:, : self.population.hyperprior.size].astype(float)
        scaled = self.coordinates.scaled(self.coordinates.prior.unconstrain(hyper), hyper)
        return self.population.joined(scaled.T, self._standardised(theta.T.astype(float))[0]).T

    def refitted(self, theta: Points, slopes: Arguments, levels: PerSample) -> Self:
        """With surrogates that suit these points, and so with other coordinates."""
        x, _, spread = self._arguments_at(theta.T)
        surrogates = self.surrogates.refitted(x, slopes, levels, np.median(spread.sd, axis=1))
        return dataclasses.replace(self, surrogates=surrogates)

    def flattened(self) -> Self:
        """With surrogates that know nothing."""
        return dataclasses.replace(self, surrogates=Surrogates.flat(len(self.arguments), *self.population.shape))

    def corrected(self, theta: Points, totals: PerSample, levels: PerSample) -> Self:
        """As `refitted`, from values alone."""
        if self.surrogates.correction is None:
            return self
        (x, _, spread), values = self._arguments_at(theta.T), np.asarray(self.power) * totals
        closer = self.surrogates.corrected(x, values, levels)
        # A few samples at a time, since each has a number for every term and argument.
        batches = np.array_split(x, min(x.shape[-1], 1 + x.size // ARGUMENTS_AT_A_TIME), axis=-1)
        slopes = np.concatenate([closer.close_gradient(some) for some in batches], axis=-1)
        surrogates = self.surrogates.refitted(x, slopes, levels, np.median(spread.sd, axis=1))
        return dataclasses.replace(self, surrogates=surrogates.corrected(x, values, levels))

    def recentred(self, seen: Point) -> Self:
        chains, length, _ = seen.position.shape
        batches = seen.position[:, :: max(1, chains * length // (SAMPLES_AN_ARGUMENT * len(self.arguments) + 64))]
        uploaded, guess = jax.device_put(in_precision(self)), np.zeros((self.unknowns, chains))
        parts = [_exact_terms(uploaded, batch.T, guess) for batch in batches.swapaxes(0, 1)]
        found = jax.tree.map(lambda *own: np.concatenate(own, axis=-1), *parts)
        scale, moved = np.array(self.scale), seen.position.std(axis=1).mean(axis=0)[: self.population.hyperprior.size]
        scale[: len(moved)] = np.where(moved > 0, moved, scale[: len(moved)])
        return dataclasses.replace(self.refitted(found.theta.T, found.slopes, found.levels), scale=scale)

    def sample_prior(self, seed: Sequence[int], count: int) -> Points:
        """With every subject at the typical one's values, so that all have finite values if that one does.

        The population is wide and nearly uncorrelated, so that it does not hold them back.
        """
        population, prior = self.population, self.population.hyperprior
        hyper, middle = prior.sample(seed, count).draws.T, np.median(prior.survey().draws, axis=0)[:, None]
        sds, later = population.is_sd, population.places >= population.pooled + population.sds
        hyper[sds] = np.maximum(hyper[sds], middle[sds])
        hyper[later] = 0.1 * hyper[later] + 0.9 * middle[later]
        return self._all_typical(hyper)

    @property
    def needs_pilot(self) -> bool:
        """Whether the way from the prior is long enough to be worth a fit of the pooled model first."""
        shares_some = self.population.shape[0] < self.population.pooled
        least = MIN_COST_AT_DISCOUNT_1 if self.likelihood.may_be_zero else MIN_COST_OF_A_PILOT
        return self.cost > least or shares_some or self.alpha_row is not None

    def starts_near(
        self, seed: Sequence[int], pooled: Float[np.ndarray, "chains draws pooled"], subjects: int
    ) -> Points:
        """From draws of so many `subjects` pooled, with sds of a few times what one subject's data would leave."""
        population, sds = self.population, self.population.is_sd
        hyper = population.split(self.sample_prior(seed, len(pooled)).T)[0]
        hyper[: population.pooled] = pooled[:, -1].T
        reach = population.links.linked(pooled.T[population.varying].astype(float)).std(axis=1).mean(axis=1)
        reach = START_WIDTH * subjects**0.5 * np.bincount(population.sd_of, reach) / np.bincount(population.sd_of)
        reach = reach[population.places[sds] - population.pooled]
        hyper[sds] = np.clip(
            reach[:, None], population.hyperprior.survey().draws[:, sds].min(axis=0)[:, None], hyper[sds]
        )
        return self._all_typical(hyper)

    def _all_typical(self, hyper: np.ndarray) -> Points:
        population = self.population
        return population.joined(hyper, np.repeat(hyper[population.varying, None], population.shape[1], axis=1)).T

    @property
    def first_scale(self) -> Float[np.ndarray, " parameters"]:
        return np.asarray(self.scale)

    @property
    def keeps_tuning(self) -> bool:
        return False

    @property
    def gradient_cost(self) -> float:
        """As measured for learners, whose scan is run backwards, and for planners, who solve a second system."""
        return (2.5 if self.subjects_have_modes else 4) * self.cost

    @property
    def is_small(self) -> bool:
        return True

    @property
    def numbers_a_chain(self) -> int:
        return self.likelihood.memory + 30 * len(self.arguments) * self.population.shape[1]


@shortcut(None)
def subject_target(model: Model, likelihood: SubjectLikelihood) -> SubjectTarget:
    population, modelled = likelihood.population, model.space.size - model.sections.probabilities
    hyper, (varying, subjects) = centred_for(model, population.hyperprior, likelihood.observations), population.shape
    arguments = np.append(population.varying, np.setdiff1d(np.arange(modelled), population.varying)).astype(int)
    survey = hyper.survey()
    is_plain = (np.arange(hyper.size) < model.space.weights) & np.isinf(survey.low) & np.isinf(survey.high)
    gain = index = row = None
    if model.scaled_by is not None:
        index, effect = model.space.index(model.scaled_by), population.places - population.first_effect
        is_plain[effect >= 0] = np.repeat(is_plain[population.varying], population.design.shape[1])[effect[effect >= 0]]
        gain, row = is_plain * ALPHA_GAIN / np.median(survey.draws[:, index]), arguments.tolist().index(index)
    coordinates = Coordinates(hyper, gain, None, None, survey.sd, survey.sd, index)
    spread = quartile_sd(coordinates.scaled(hyper.unconstrain(survey.draws), survey.draws))
    spread = np.append(spread, np.ones(varying * subjects))
    dense = min(modelled if loose_parameters(model) else hyper.size, MAX_DENSE_PARAMETERS)
    return SubjectTarget(
        likelihood,
        dataclasses.replace(coordinates, spread=spread),
        surrogates=Surrogates.flat(modelled, varying, subjects),
        arguments=arguments,
        links=Links.of(survey.low[arguments], survey.high[arguments]),
        scale=spread,
        is_held=_is_shared(population),
        alpha_row=row,
        is_scaled=tuple(is_plain[arguments].tolist()),
        subjects_have_modes=model.expert.remembers,
        loose=population.size - dense,
    )


def _is_shared(population: Population) -> Bool[np.ndarray, " hyper"]:
    is_shared = np.arange(population.hyperprior.size) < population.pooled
    is_shared[population.varying] = False
    for block, indices in zip(population.hyperprior.blocks, population.hyperprior.indices, strict=True):
        # A joint prior's coordinates may each move all its parameters.
        if getattr(block, "is_joint", False):
            is_shared[list(indices)] = is_shared[list(indices)].any()
    return is_shared


@jax.jit
def _exact_terms(target: SubjectTarget, position: Position, guess: Guess) -> Terms:
    is_exact = jnp.array(True)
    return target.terms_from(position, target.gradient_at(position, guess, is_exact)[1], is_exact)[0]
