"""The coordinates of subjects who each have their own α and all their own weights.

Choices fix only the products, so each subject's posterior is a curved ridge along which the population alone decides.
Here the surrogates' arguments are those products. A subject's α is in the population's sds, as if there were no data,
and the rest are placed given it.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jbirl.core.matrices import MAX_UNROLLED, identity_like
from jbirl.core.tracing import namespace, pytree, static
from jbirl.fast.shortcut import shortcut
from jbirl.fast.subjects.corrections import Correction
from jbirl.fast.subjects.surrogates import PerSample, Root, Surrogates
from jbirl.fast.subjects.target import Arguments, SubjectTarget
from jbirl.inference.target import PerLane, Position
from jbirl.model.model import Model
from jbirl.model.populations.population import BySubject, Spread
from jbirl.model.subject_likelihood import PerSubject


@pytree
class WithoutAlpha:
    """Surrogates that leave one argument out, since all that they could fit to it is noise."""

    others: Surrogates
    row: int = static()

    def gradient(self, x: Arguments) -> Arguments:
        return self._widened(self.others.gradient(self._narrowed(x)))

    def close_gradient(self, x: Arguments) -> Arguments:
        return self._widened(self.others.close_gradient(self._narrowed(x)))

    @property
    def curvature(self) -> Any:
        return self._widened(self._widened(self.others.curvature).swapaxes(0, 1))

    @property
    def correction(self) -> Correction | None:
        return self.others.correction

    def refitted(self, x: Arguments, gradients: Arguments, levels: PerSample, sd: np.ndarray) -> WithoutAlpha:
        x, gradients, sd = map(self._narrowed, (x, gradients, sd))
        return WithoutAlpha(self.others.refitted(x, gradients, levels, sd), self.row)

    def corrected(self, x: Arguments, values: PerSample, levels: PerSample) -> WithoutAlpha:
        return WithoutAlpha(self.others.corrected(self._narrowed(x), values, levels), self.row)

    def _narrowed(self, x: Any) -> Any:
        return namespace(x).concatenate([x[: self.row], x[self.row + 1 :]])

    def _widened(self, x: Any) -> Any:
        return namespace(x).concatenate([x[: self.row], 0 * x[:1], x[self.row :]])


@pytree
class ProductTarget(SubjectTarget):
    def _placed(self, position: Position) -> tuple[Arguments, Position, PerLane, PerSubject]:
        scaled, standard = self.population.split(position)
        hyper, log_prior = self._hyper(scaled)
        (expected, spread), size = self._expected(hyper), len(standard)
        of_alpha = spread.sd[self.alpha_row] * standard[self.alpha_row]
        ratios, root, pull = self._given_alpha(of_alpha, expected, spread, hyper)
        deviations = root.placed(pull, standard)
        x = jnp.concatenate([ratios * expected[:size] + deviations, expected[size:]])
        return x, hyper, log_prior, _members(deviations, ratios, spread, root)

    def _standardised(self, theta: Any) -> tuple[Any, PerSubject]:
        (x, expected, spread), size = self._arguments_at(theta), self.population.shape[0]
        of_alpha = (x - expected)[self.alpha_row]
        ratios, root, pull = self._given_alpha(of_alpha, expected, spread, self.population.split(theta)[0])
        deviations = x[:size] - ratios * expected[:size]
        return root.standardised(pull, deviations), _members(deviations, ratios, spread, root)

    def _given_alpha(
        self, of_alpha: PerSubject, expected: Arguments, spread: Spread, hyper: Any
    ) -> tuple[BySubject, Root, BySubject]:
        """Where α is this far from what is expected: the ratios, and the Gaussian of the other arguments."""
        size, is_alpha = len(spread.sd), (np.arange(len(expected)) == self.alpha_row)[:, None, None]
        centre = expected + is_alpha * of_alpha
        ratios, is_other = self._ratios(centre, hyper), 1.0 * ~is_alpha[:size]
        pull, ratios = self.surrogates.gradient(ratios * centre)[:size], ratios[:size]
        prior = spread.precision[:, :, None] / (ratios * ratios[:, None])
        precision = (self.surrogates.curvature[:size, :size, :, None] + prior) * is_other * is_other[:, None]
        precision += identity_like(precision) * is_alpha[:size] / spread.sd[self.alpha_row] ** 2
        return ratios, Root.of(precision), is_other * (pull - prior[self.alpha_row] * of_alpha)

    def flattened(self) -> Self:
        size, subjects = self.population.shape
        others = Surrogates.flat(len(self.arguments) - 1, size - 1, subjects)
        return dataclasses.replace(self, surrogates=WithoutAlpha(others, self.alpha_row))  # type: ignore[arg-type]

    def _ratios(self, x: Arguments, hyper: Any) -> Arguments:
        """For each weight, the subject's α over the typical one."""
        ratio = super()._values(x, hyper)[self.alpha_row] / hyper[self.arguments[self.alpha_row]]
        return namespace(ratio).where(np.array(self.is_scaled)[:, None, None], ratio, 1)

    def _values(self, x: Arguments, hyper: Position) -> Arguments:
        return super()._values(x / self._ratios(x, hyper), hyper)

    def _arguments_at(self, theta: Any) -> tuple[Arguments, Arguments, Spread]:
        x, expected, spread = super()._arguments_at(theta)
        return x * self._ratios(x, self.population.split(theta)[0]), expected, spread


def _members(deviations: BySubject, ratios: BySubject, spread: Spread, root: Root) -> PerSubject:
    return spread.log_density(deviations / ratios) - namespace(ratios).log(ratios).sum(0) + root.log_determinant


@shortcut(None)
def in_products(model: Model, target: SubjectTarget) -> ProductTarget | None:
    """A shared weight would tell of each subject's α, and so would preferences beside decisions."""
    size, weights = target.population.shape[0], model.space.weights
    if target.alpha_row is None or not target.alpha_row < size <= MAX_UNROLLED:
        return None
    if sum(target.is_scaled[:size]) < weights or (model.preferences is not None and model.demos.n_decisions):
        return None
    # Given the subjects, what is expected of α is far too stiff to move with the rest of the population.
    population, width = target.population, target.population.design.shape[1]
    effects = population.first_effect + width * target.alpha_row + np.arange(width)
    is_held = np.isin(population.places, [target.arguments[target.alpha_row], *effects])
    target = dataclasses.replace(target, is_held=target.is_held | is_held)
    return ProductTarget(**vars(target)).flattened()
