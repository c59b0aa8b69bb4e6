"""A world, demonstrations, a reward model, a prior and an expert, joined into one posterior."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, ScalarLike, UInt32

from jbirl.errors import InputError
from jbirl.labels import Labels
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import choice_policy
from jbirl.mdp.solvers import solve
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.density import Density
from jbirl.model.experts import Boltzmann, Expert
from jbirl.model.likelihood import Likelihood
from jbirl.model.priors import Block, Prior, PriorLike, PriorSurvey, as_text, describe_prior, portable, quartile_sd
from jbirl.model.rewards import Features, RewardFunction, reward_model
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, require_float64

DEFAULT_PRIOR = "normal:0,1"
# Bounds on `Problem.float32_error`, which errs on the high side.
FLOAT32_IS_EXACT = 0.02
FLOAT32_IS_USABLE = 0.5
# The square root of the information in one choice about a logit, roughly.
COUPLING = 0.35

Parameters = Float[ArrayLike, " parameters"]


@jax.tree_util.register_static
class Problem:
    """The posterior over the parameters θ of a reward.

    `reward` is `Features`, a `RewardFunction`, or None for one parameter a state. `prior` is text such as
    "normal:0,1", a NumPyro distribution of one parameter or of all, or a mapping from names to either, in which the
    key `None` covers the rest. θ is the reward's parameters, then the expert's `alpha` and `lapse` if they have priors.
    """

    def __init__(
        self,
        mdp: MDP,
        demos: Demonstrations | None = None,
        *,
        prior: PriorLike | None = None,
        expert: Expert | None = None,
        reward: Features | RewardFunction | None = None,
        reward_on: RewardOn = "occupying",
    ) -> None:
        if demos is not None and not isinstance(demos, Demonstrations):
            raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
        self.mdp = mdp
        self.demos = Demonstrations.none(mdp) if demos is None else demos
        self.demos.check_world(mdp)
        self.expert = expert or Boltzmann()
        self.reward = reward
        reward_map, self.reward_parameters, self.reward_on = reward_model(mdp, reward, reward_on)
        if prior is None and reward is not None:
            raise InputError("features and reward functions need a prior, since only you know their scale")
        if isinstance(prior, Mapping) and reward is None:
            prior = {None: DEFAULT_PRIOR, **prior}
        self.prior: PriorLike = DEFAULT_PRIOR if prior is None else prior

        joint, inferred = Prior.over(self.reward_parameters, self.prior), self.expert.priors()
        for distribution in inferred.values():
            joint = joint.extended(distribution)
        self.expert_parameters = tuple(inferred)
        taken = self.reward_parameters.positions
        extra = [f"{name} (expert)" if name in taken else name for name in inferred]
        self.parameters = Labels((*self.reward_parameters, *extra))
        self.density = Density(
            Likelihood.build(
                mdp.kernel, mdp.discount, self.demos.counts, mdp.legal, self.reward_on, soft=self.expert.soft
            ),
            joint,
            reward_map,
            alpha=None if "alpha" in inferred else self.expert.number("alpha"),
            lapse=None if "lapse" in inferred else self.expert.number("lapse") or None,
            weights=len(self.reward_parameters),
        )
        self.prior_survey, logit_sizes = self._survey(np.zeros(2, np.uint32))
        if "alpha" in inferred and not isinstance(reward, RewardFunction):
            self.density = self.density.with_coupling(self._coupling())
        self.float32_error = self._float32_error(float(np.median(np.where(np.isnan(logit_sizes), np.inf, logit_sizes))))

    def with_demos(self, demos: Demonstrations) -> Problem:
        """The same model with other demonstrations. It reuses this one's compiled programs."""
        return Problem(
            self.mdp,
            demos,
            prior=self.prior,
            expert=self.expert,
            reward=self.reward,
            reward_on=self.reward_on,
        )

    @in_float64
    def log_likelihood(
        self, theta: Parameters, *, alpha: ScalarLike | None = None, lapse: ScalarLike | None = None
    ) -> Float[AnyArray, ""]:
        """Exact, with an implicit gradient. `alpha` and `lapse` take the place of the expert's numbers."""
        density = self.density
        for name, setting in (("alpha", alpha), ("lapse", lapse)):
            if setting is not None:
                self.expert.number(name)
                changes: dict[str, Any] = {name: setting}
                density = dataclasses.replace(density, **changes)
        return _log_likelihood(in_precision(density), self._checked(theta))

    @in_float64
    def log_prior(self, theta: Parameters) -> Float[AnyArray, ""]:
        return _log_prior(in_precision(self.density.prior), self._checked(theta))

    @in_float64
    def log_density(self, theta: Parameters) -> Float[AnyArray, ""]:
        """log prior + log likelihood: a plain JAX function, which is −inf outside the prior's support."""
        log_prior = self.log_prior(theta)
        return jnp.where(log_prior == -np.inf, log_prior, log_prior + self.log_likelihood(theta))

    def observe(
        self,
        name: str,
        theta: Parameters,
        *,
        alpha: ScalarLike | None = None,
        lapse: ScalarLike | None = None,
    ) -> None:
        """Add the likelihood at `theta` to the NumPyro model that is running. The prior is the model's to give."""
        numpyro.factor(name, self.log_likelihood(theta, alpha=alpha, lapse=lapse))

    @in_float64
    def reward_of(self, theta: Parameters) -> Float[AnyArray, " states"] | Float[AnyArray, "states actions"]:
        return in_precision(self.density).behaviour(self._checked(theta)).reward

    @in_float64
    def expert_policy(self, theta: Parameters) -> Float[AnyArray, "states actions"]:
        """The probability of each of the expert's choices at `theta`."""
        reward, alpha, lapse = in_precision(self.density).behaviour(self._checked(theta))
        q = solve(self.mdp, reward, reward_on=self.reward_on, alpha=alpha if self.expert.soft else None).q
        return choice_policy(jnp.asarray(q), alpha, 0.0 if lapse is None else lapse)

    def sample_prior(self, key: PRNGKeyArray, count: int) -> PriorSurvey:
        """`count` draws from the prior, as `.draws` and as the free `.positions` that chains start from."""
        words = np.random.default_rng(key_words(key)).integers(2**32, size=(count, 2), dtype=np.uint32)
        surveys = [self._survey(word)[0] for word in words[: math.ceil(count / len(self.prior_survey.draws))]]
        return self.prior_survey._replace(
            positions=np.concatenate([survey.positions for survey in surveys])[:count],
            draws=np.concatenate([survey.draws for survey in surveys])[:count],
        )

    @property
    def widest_spread(self) -> Float[np.ndarray, " free"]:
        """The prior's sd in each coordinate that samplers move in, at the α that makes it largest."""
        survey, coupling = self.prior_survey, self.density.coupling
        if coupling is None:
            return survey.spread
        return survey.spread * np.hypot(1, survey.draws[:, self.density.weights].max() * np.asarray(coupling))

    @property
    def needs_float64(self) -> bool:
        """Whether to sample in float64: where float32 is too coarse, or the user has turned float64 on."""
        return self.float32_error > FLOAT32_IS_EXACT or jax.dtypes.canonicalize_dtype(float) == np.float64

    @property
    def prior_description(self) -> str:
        return describe_prior(self.prior)

    @property
    def is_portable(self) -> bool:
        """Whether a saved run can hold this problem: it has no custom prior and no reward function."""
        expert_priors = [getattr(self.expert, name) for name in self.expert_parameters]
        in_text = portable(self.prior) is not None and all(map(as_text, expert_priors))
        return in_text and not isinstance(self.reward, RewardFunction)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of each part that the posterior depends on, to tell a changed problem from the same one."""
        mdp, expert = self.mdp, self.expert
        settings = [
            _prior_content(getattr(expert, name)) if name in self.expert_parameters else expert.number(name)
            for name in ("alpha", "lapse")
        ]
        reward: list[Any] = [self.reward_parameters, self.reward_on]
        if isinstance(self.reward, Features):
            reward += jax.tree.leaves(self.density.reward)
        elif self.reward is not None:
            reward += [_rounded(self.reward_of(probe)) for probe in _probes(len(self.parameters))]
        priors = self.prior if isinstance(self.prior, Mapping) else {None: self.prior}
        return {
            "world": _digest(mdp.states, mdp.actions, *mdp.transitions[:3], np.float32(mdp.transitions.probability)),
            "discount": _digest(mdp.discount),
            "demonstrations": _digest(self.demos.counts),
            "reward model": _digest(*reward),
            "prior": _digest(sorted((str(name), _prior_content(one)) for name, one in priors.items())),
            "expert": _digest(expert.name, *settings),
        }

    def __repr__(self) -> str:
        return f"Problem({self.mdp}, {self.demos}, {len(self.parameters)} parameters, {self.expert})"

    def _checked(self, theta: Parameters) -> Float[Array, " parameters"]:
        if self.float32_error > FLOAT32_IS_USABLE:
            require_float64("for this problem's discount, rewards and number of decisions")
        vector = jnp.asarray(theta if is_traced(theta) else np.array(theta), float)
        if vector.shape != (len(self.parameters),):
            raise InputError(f"expected {len(self.parameters)} parameters, got the shape {vector.shape}")
        return vector

    def _survey(self, words: UInt32[np.ndarray, " 2"]) -> tuple[PriorSurvey, Float[np.ndarray, " draws"]]:
        count = int(np.clip(2**20 // max(len(self.parameters), self.mdp.legal.size), 16, 4096))
        with jax.enable_x64(True):
            return jax.device_get(_survey(in_precision(self.density), words, count))

    def _coupling(self) -> Float[np.ndarray, " free"]:
        """For each weight, about 1 / the α at which the choices tell as much of it as the prior does."""
        survey, weights = self.prior_survey, self.density.weights
        if isinstance(self.reward, Features):
            values = self.reward.values
            feature_sd = (values[self.mdp.legal] if self.reward_on == "pair" else values).std(axis=0)
        else:
            feature_sd = weights**-0.5
        strength = np.zeros(len(self.parameters))
        strength[:weights] = COUPLING * feature_sd * math.sqrt(self.demos.n_decisions)
        # Scaling a free coordinate scales its weight only if the support is symmetric about 0.
        strength *= quartile_sd(survey.draws) * (survey.low == -survey.high)
        blocks = self.density.prior.blocks
        return np.concatenate([strength[list(block.indices)][: block.free_size] for block in blocks])

    def _float32_error(self, logit_size: float) -> float:
        """Roughly how far float32 could put the log density out, for a reward that the prior expects."""
        if not math.isfinite(logit_size):
            raise InputError("the reward is not finite for most draws from the prior")
        if self.mdp.kernel.solves_directly:
            return math.inf
        # Values grow with the horizon, and a sweep's rounding adds up over it.
        in_likelihood = (1 + logit_size) * math.sqrt(1 + self.demos.n_decisions) / (1 - self.mdp.discount) ** 2
        # A model that misfits leaves a sum as large as the number of decisions.
        in_likelihood += self.demos.n_decisions
        in_position = 100 * np.max(np.abs(self.prior_survey.positions[0]) / self.prior_survey.spread)
        return float(np.finfo(np.float32).eps * max(in_likelihood, in_position))


def key_words(key: PRNGKeyArray) -> UInt32[np.ndarray, " words"]:
    if not isinstance(key, jax.Array):
        raise InputError(f"expected a key such as jax.random.key(0), got {key!r}")
    return np.asarray(jax.random.key_data(key))


def _probes(size: int) -> Float[np.ndarray, "4 size"]:
    """Fixed points of both signs. A function is known by its values at them."""
    return np.outer([1, -1, 0.3, 3], np.cos(np.arange(size) + 0.5))


def _rounded(values: ArrayLike) -> np.ndarray:
    """To fewer digits than machines disagree on."""
    return np.nan_to_num(np.asarray(values, np.float32))


def _prior_content(prior: Any) -> str:
    if text := as_text(prior):
        return text
    with jax.enable_x64(True):
        size = math.prod(prior.shape())
        alone = Prior((Block.of(prior, range(size)),))
        _, log_priors, _ = jax.jit(jax.vmap(Prior.constrain, (None, 0)))(in_precision(alone), _probes(size))
    return _digest(_rounded(log_priors), *map(_rounded, jax.tree.leaves(alone)))


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray | np.generic)
        digest.update(np.asarray(part, "<f8").tobytes() if is_array else repr(part).encode())
    return digest.hexdigest()[:16]


@jax.jit
def _log_likelihood(density: Density, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return density.log_likelihood(theta, density.cold_hint())[0] + density.likelihood.saturated


_log_prior = jax.jit(Prior.log_prob)


# It runs for milliseconds, so optimising it would cost more than it saves.
@functools.partial(jax.jit, static_argnames="count", compiler_options={"xla_backend_optimization_level": 0})
def _survey(density: Density, words: UInt32[Array, " 2"], count: int) -> tuple[PriorSurvey, Float[Array, " count"]]:
    """One program for all that is wanted from the prior, since each costs a compilation."""

    def largest_logit(theta: Any) -> Float[Array, ""]:
        behaviour = density.behaviour(theta)
        return behaviour.alpha * jnp.abs(behaviour.reward).max()

    survey = density.prior.survey(jax.random.wrap_key_data(words, impl="threefry2x32"), count)
    return survey, jax.vmap(largest_logit)(survey.draws)
