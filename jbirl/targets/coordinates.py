"""From a position to the prior's free coordinates, and on to θ."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, ScalarLike

from jbirl.core.tracing import pytree, static
from jbirl.inference.target import Box
from jbirl.model.model import Model
from jbirl.model.parameters.held import free_places
from jbirl.model.parameters.priors import Beta, Draws, JointPrior, Lanes, PerLane, Vector, quartile_sd
from jbirl.targets.centring import centred, centred_block
from jbirl.targets.walls import WalledBeta, repulsion

# The square root of the information in one choice about a logit, roughly.
INFORMATION_A_CHOICE = 0.35
BLUR, BLUR_EXPONENT = 0.5, 0.7
EASED_STEP_SIZE = 0.4
MAX_BATCHES = 16


def blur_of(step_size: PerLane) -> PerLane:
    """The distance, in posterior sds, over which a gradient smooths a jump.

    It shrinks more slowly than the step, so that shorter steps lose less both to the smoothing and within it.
    """
    return BLUR * step_size**BLUR_EXPONENT


@pytree
class Coordinates:
    """The prior's free coordinates, with the reward's held in units of 1 / α where α is inferred.

    Choices fix α × reward, a curved ridge that narrows as α grows. In those units it is straight, so they are used
    except where α is too low for choices to tell anything.
    """

    prior: Any
    # For each weight, about 1 / the α at which the choices tell as much of it as the prior does.
    alpha_gain: Vector | None
    walls: Box | None
    soft_walls: Box | None
    # The prior's sd in each coordinate, and how fast each parameter moves along a trajectory.
    spread: Vector
    speeds: Vector
    alpha_index: int | None = static()
    # Whether soft walls are soft in the density too, and not only in the gradient.
    is_eased: Bool[ScalarLike, ""] = False
    # Where warm-up refits the coordinates, the posterior's sd in each, as far as it is known.
    scale: Vector | None = None

    @staticmethod
    def of(
        model: Model,
        observations: float,
        *,
        walled: bool,
        reflected: bool = True,
        scaled: bool = True,
        centres: bool = False,
    ) -> Coordinates:
        """Bounded weights are logits unless `walled`. Walls are all soft unless `reflected`.

        With `centres`, a prior that learns has the coordinates of `centring.py`.
        """
        prior, space = model.joint_prior, model.space
        survey, sharpness = prior.survey(), _sharpness(model, observations)
        widths, alpha = (
            quartile_sd(survey.draws),
            float(np.median(space.split(survey.draws)[model.scaled_by or "alpha"])),
        )
        widths = np.where(widths > 0.01 * survey.sd.clip(0, np.ptp(survey.draws, axis=0)), widths, survey.sd)
        box = _unbounded(prior.size)
        if walled and isinstance(prior, JointPrior):
            prior, box = _with_walls(prior, space.weights, 1 / (alpha * sharpness + 1e-300))
        if centres and isinstance(prior, JointPrior):
            prior = centred_for(model, prior, observations)
        gain, index = np.zeros(prior.size), None
        if scaled and model.scaled_by is not None and model.hierarchy is None:
            # Scaling a logit scales its weight only if the bounds are symmetric about 0.
            gain = sharpness * widths * ((survey.low == -survey.high) | np.isfinite(box.low))
            index = space.index(model.scaled_by)
        stays_low, stays_high = (reflected & ((gain == 0) | (wall == 0)) for wall in box)
        walls = box.where(stays_low, stays_high), box.where(~stays_low, ~stays_high)
        coordinates = Coordinates(prior, None if index is None else gain, *walls, widths, widths, index)
        # Each may cost a factorisation.
        some = survey.draws[: MAX_BATCHES * block.learned.batch] if (block := centred_block(prior)) else survey.draws
        positions = coordinates.scaled(prior.unconstrain(some), some)
        spread = np.where((spread := quartile_sd(positions)) > 0, spread, 1.0)
        return dataclasses.replace(coordinates, spread=spread, scale=spread if block else None)

    def unscaled(self, position: Lanes) -> tuple[Lanes, PerLane]:
        """The position out of units of 1 / α, and the log Jacobian of that."""
        if self.alpha_gain is None:
            return position, jnp.zeros_like(position[0])
        alpha = self.prior.constrain(position).values[self.alpha_index]
        scale = jnp.hypot(1, alpha * self.alpha_gain[:, None])
        return position / scale, -jnp.log(scale).sum(0)

    def scaled(self, free: Draws, theta: Draws) -> Draws:
        if self.alpha_gain is None:
            return free
        return free * np.hypot(1, theta[:, self.alpha_index, None] * self.alpha_gain)

    def constrain(self, free: Lanes, step_size: PerLane | None = None) -> tuple[Lanes, PerLane]:
        """θ, and the log prior density of `free`: exact, or given a step size, smoothed for a gradient."""
        if step_size is not None:
            return self._blurred(free, jnp.where(self.is_eased, EASED_STEP_SIZE, step_size))
        theta, log_prior, log_jacobian = self.prior.constrain(free)
        if self.soft_walls is None:
            return theta, log_prior + log_jacobian
        eased = self._blurred(free, jnp.full_like(log_prior, EASED_STEP_SIZE))[1]
        return theta, jnp.where(self.is_eased, eased, log_prior + log_jacobian)

    def _blurred(self, free: Lanes, step_size: PerLane) -> tuple[Lanes, PerLane]:
        blur = blur_of(step_size) * self.speeds[:, None]
        theta, log_prior, log_jacobian = self.prior.constrain(free, blur)
        of_walls = 0 if self.soft_walls is None else repulsion(self.soft_walls, free, blur)
        return theta, log_prior + log_jacobian + of_walls


def centred_for(model: Model, prior: JointPrior, observations: float) -> JointPrior:
    """The model's prior, or that of its population, in coordinates that suit a part of it that learns."""
    if model.layout.learned is None:
        return prior
    space, sharpness = model.space, _sharpness(model, observations)
    name = "alpha" if model.preferences is None or model.demos.n_decisions else "judge_alpha"
    if name in space.inferred and model.mixture is None:
        return centred(prior, sharpness, space.index(name))
    sharpness = sharpness * np.median(space.split(model.layout.prior.survey().draws)[name])
    if model.mixture is not None:
        # The types' copies of a weight get the same, since chains may number the types in any order.
        source, of_pooled = np.asarray(model.mixture.chances.source), sharpness
        sharpness = np.zeros(max(prior.size, source.max() + 1))
        sharpness[source] = of_pooled[: len(source), None] / math.sqrt(source.shape[1])
    return centred(prior, sharpness, None)


def _unbounded(size: int) -> Box:
    return Box(*np.outer([-np.inf, np.inf], np.ones(size)))


def _with_walls(prior: JointPrior, weights: int, resolution: Float[np.ndarray, " size"]) -> tuple[JointPrior, Box]:
    blocks = [
        WalledBeta.of(block, resolution[list(at)]) if isinstance(block, Beta) and at[0] < weights else block
        for block, at in zip(prior.blocks, prior.indices, strict=True)
    ]
    boxes = [
        np.array(getattr(block, "box", _unbounded(len(at)))) for block, at in zip(blocks, prior.indices, strict=True)
    ]
    return JointPrior(tuple(blocks), prior.indices), Box(*prior.joined(boxes))


def _sharpness(model: Model, observations: float) -> Float[np.ndarray, " parameters"]:
    """For each weight, about 1 / the sd that the choices would leave it at α = 1. For any other parameter it is 0."""
    count, feature_sd = len(model.reward_parameters), model.rewards.feature_sd
    feature_sd = np.full(count, count**-0.5) if feature_sd is None else feature_sd
    of_weights = INFORMATION_A_CHOICE * feature_sd[free_places(model.space.held, count)] * math.sqrt(observations)
    return np.pad(of_weights, (0, len(model.parameters) - len(of_weights)))
