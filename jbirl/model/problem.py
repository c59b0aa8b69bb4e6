"""A world, demonstrations, a reward model, a prior and an expert, joined into one model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, ScalarLike

from jbirl import limits
from jbirl.digest import digest
from jbirl.errors import InputError
from jbirl.mdp.kernel import Kernel, RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.model.choices import Choices
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.evidence import Evidence
from jbirl.model.experts import Boltzmann, Expert
from jbirl.model.likelihood import Likelihood
from jbirl.model.parameters import (
    ParameterSpace,
    check_setting,
    describe_setting,
    loaded_setting,
    prior_of_setting,
    saved_setting,
)
from jbirl.model.precision import FLOAT32_IS_USABLE, float32_error
from jbirl.model.prior_text import (
    OnePrior,
    PriorLike,
    describe_prior,
    is_prior,
    prior_content,
    prior_fingerprint,
    prior_from_dataset,
    prior_to_dataset,
)
from jbirl.model.priors import Prior, PriorDraws
from jbirl.model.rewards import (
    AtEveryStep,
    Features,
    RewardFunction,
    describe_reward,
    reward_fingerprint,
    reward_from_dataset,
    reward_model,
    reward_to_dataset,
)
from jbirl.model.unseen_actions import UnseenActions
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, key_words, require_float64

if TYPE_CHECKING:
    import xarray as xr

    from jbirl.tasks.demonstrations import TaskDemonstrations
    from jbirl.tasks.table import TaskTable
    from jbirl.tasks.tasks import Tasks

DEFAULT_PRIOR = "normal:0,1"

Parameters = Float[ArrayLike, " parameters"]


@jax.tree_util.register_static
class Problem:
    """The posterior over the parameters θ of a reward. Making one compiles nothing.

    `reward` is `Features`, a `RewardFunction`, or None for one parameter a state. `prior` is text such as
    "normal:0,1", a NumPyro distribution of one parameter or of all, or a mapping from names to either, in which the
    key `None` covers the rest. `discount` is a number or a prior that takes the place of the world's.
    θ is the reward's parameters, then those of `alpha`, `lapse` and `discount` that have priors.
    The world, the demonstrations and the features may have tasks, and `in_task` then gives the problem in one.
    """

    _worlds: tuple[type, ...] = (MDP,)
    _demonstrations: tuple[type, ...] = (Demonstrations,)

    def __new__(cls, mdp: Any = None, demos: Any = None, **model: Any) -> Problem:
        is_one_world = isinstance(mdp, MDP | None) and isinstance(demos, Demonstrations | None)
        if is_one_world and isinstance(model.get("reward"), Features | RewardFunction | None):
            return super().__new__(cls)
        from jbirl.tasks.problem import TaskProblem, has_tasks

        return super().__new__(TaskProblem if has_tasks(mdp, demos, model.get("reward")) else cls)

    def __init__(
        self,
        mdp: MDP | Tasks,
        demos: Demonstrations | TaskDemonstrations | None = None,
        *,
        prior: PriorLike | None = None,
        expert: Expert | None = None,
        reward: Features | TaskTable | RewardFunction | None = None,
        reward_on: RewardOn = "occupying",
        discount: float | OnePrior | None = None,
    ) -> None:
        if not isinstance(mdp, self._worlds):
            raise InputError(f"the world must be a jbirl.MDP or jbirl.Tasks, got {type(mdp).__name__}")
        if demos is not None and not isinstance(demos, self._demonstrations):
            raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
        if expert is not None and not isinstance(expert, Expert):
            raise InputError(f"the expert must be one such as jbirl.Boltzmann() or jbirl.MaxEnt(), got {expert!r}")
        self.discount = mdp.discount if discount is None else discount
        check_setting("discount", self.discount)
        if not (discount is None or is_prior(discount) or is_traced(discount) or discount == mdp.discount):
            mdp = dataclasses.replace(mdp, discount=float(discount))
        elif mdp.discount == 1 and is_prior(discount):
            mdp = dataclasses.replace(mdp, discount=limits.MAX_DISCOUNT)
        self._take_data(mdp, demos)
        self.expert = expert or Boltzmann()
        self._take_reward(reward, reward_on)
        if prior is None and reward is not None:
            raise InputError("features and reward functions need a prior, since only you know their scale")
        if isinstance(prior, Mapping) and reward is None:
            prior = {None: DEFAULT_PRIOR, **prior}
        self.prior: PriorLike = DEFAULT_PRIOR if prior is None else prior

        self.settings = {**self.expert.settings, "discount": self.discount}
        self.space = ParameterSpace.of(len(self.reward_parameters), self.settings)
        self._check_decisions()
        self.parameters = self.space.names(self.reward_parameters)
        self.joint_prior = Prior.over(self.reward_parameters, self.prior)
        for name in self.space.inferred:
            self.joint_prior = self.joint_prior.extended(prior_of_setting(name, self.settings[name]))

    def _take_data(self, mdp: Any, demos: Any) -> None:
        self.mdp: MDP = mdp
        self.demos: Demonstrations = Demonstrations.none(mdp) if demos is None else demos
        self.decisions = self.demos.unrolled(mdp)
        """The demonstrations in `mdp.unrolled`."""

    def _take_reward(self, reward: Any, reward_on: RewardOn) -> None:
        self.reward = reward
        self.reward_map, self.reward_parameters, self.reward_on = reward_model(self.mdp, reward, reward_on)

    def _check_decisions(self) -> None:
        if "lapse" not in self.space:
            self.decisions.require_no_lapses()

    def in_task(self, name: Any = None) -> Problem:
        """The same parameters in one task's world, with its demonstrations alone."""
        if name is not None:
            raise InputError(f"there is no task {name!r}: this problem has one world, and no tasks")
        return self

    @functools.cached_property
    def fastest_form(self) -> Problem:
        """A problem with the same posterior: one world, or one that `is_linear`."""
        if not (self.expert.soft and self.mdp.is_large_network):
            return self
        from jbirl.tasks.problem import as_tasks

        return routes if (routes := as_tasks(self)).is_linear else self

    @property
    def has_map(self) -> bool:
        return self.mdp.layout is not None or self.mdp.points is not None

    @property
    def is_linear(self) -> bool:
        """Whether its likelihood takes the linear path of route choice, and so has no kernel."""
        return False

    @property
    def feature_sd(self) -> Float[np.ndarray, " weights"] | None:
        if not isinstance(self.reward, Features):
            return None
        return (self.reward.values[self.mdp.legal] if self.reward_on == "pair" else self.reward.values).std(axis=0)

    @property
    def expert_parameters(self) -> tuple[str, ...]:
        """Those of `alpha`, `lapse` and `discount` that are inferred."""
        return self.space.inferred

    def with_demos(self, demos: Demonstrations) -> Problem:
        """The same model with other demonstrations. It reuses this one's compiled programs."""
        model = {name: getattr(self, name) for name in ("prior", "expert", "reward", "reward_on", "discount")}
        return Problem(self.mdp, demos, **model)

    @functools.cached_property
    def highest_discount(self) -> float:
        if "discount" not in self.space.inferred:
            return self.mdp.discount
        return min(float(self.joint_prior.blocks[-1].sample(np.random.default_rng(0), 1).high[0]), limits.MAX_DISCOUNT)

    @property
    def kernel(self) -> Kernel:
        return self.mdp.unrolled.kernel_for(self.highest_discount)

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        mdp, demos, horizon = self.mdp.unrolled, self.decisions, self.mdp.horizon
        evidence: tuple[Evidence, ...] = (Choices.of(mdp, demos),)
        if demos.moves is not None:
            evidence += (UnseenActions.of(demos.moves),)
        reward_map = self.reward_map if horizon is None else AtEveryStep(self.reward_map, int(horizon))
        reached = mdp.reached_from(demos.visits > 0) if mdp.may_not_end else None
        return Likelihood(
            self.kernel, self.space, reward_map, evidence, self.reward_on, self.expert.soft, reached=reached
        )

    @in_float64
    def log_likelihood(
        self,
        theta: Parameters,
        *,
        alpha: ScalarLike | None = None,
        lapse: ScalarLike | None = None,
        discount: ScalarLike | None = None,
    ) -> Float[AnyArray, ""]:
        """Exact and twice differentiable. `alpha`, `lapse` and `discount` take the place of the problem's numbers."""
        space = self.space.with_numbers(alpha=alpha, lapse=lapse, discount=discount)
        if not (discount is None or is_traced(discount) or (discount == 1) == (self.mdp.discount == 1)):
            raise InputError("a discount of 1 and one below it are different models; make another Problem")
        likelihood = dataclasses.replace(self._likelihood_for(lapse, discount), space=space)
        return _log_likelihood(in_precision(likelihood), self._checked(theta))

    def _likelihood_for(self, lapse: ScalarLike | None, discount: ScalarLike | None) -> Likelihood:
        is_other_model = discount is not None or (lapse is not None and "lapse" not in self.space)
        return (self.general_form if is_other_model else self.fastest_form).likelihood

    @property
    def general_form(self) -> Problem:
        """A problem with the same posterior, in one world."""
        return self

    @in_float64
    def pointwise_log_likelihood(self, theta: Parameters) -> Float[AnyArray, " observations"]:
        """The log probability of each distinct observed pair, in the order of `np.nonzero(demos.counts)`.

        With a horizon the pairs of each step come in turn. Then come the distinct moves whose actions were not seen.
        """
        log_policy, *others = _log_probabilities(in_precision(self.likelihood), self._checked(theta))
        return jnp.concatenate([log_policy[np.nonzero(self.decisions.counts)], *others])

    @in_float64
    def log_prior(self, theta: Parameters) -> Float[AnyArray, ""]:
        return _log_prior(in_precision(self.joint_prior), self._checked(theta))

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
        discount: ScalarLike | None = None,
    ) -> None:
        """Add the likelihood at `theta` to the NumPyro model that is running. The prior is the model's to give."""
        import numpyro

        numpyro.factor(name, self.log_likelihood(theta, alpha=alpha, lapse=lapse, discount=discount))

    @in_float64
    def reward_of(self, theta: Parameters) -> Float[AnyArray, " states"] | Float[AnyArray, "states actions"]:
        vector = self._checked(theta)
        return jnp.asarray(in_precision(self.reward_map)(self.space.split(vector)["reward"]), vector.dtype)

    @in_float64
    def expert_policy(self, theta: Parameters) -> Float[AnyArray, "states actions"]:
        """The probability of each of the expert's choices at `theta`."""
        mdp, (log_policy, *_) = (
            self.mdp.unrolled,
            _log_probabilities(in_precision(self.likelihood), self._checked(theta)),
        )
        return mdp.by_step(jnp.exp(log_policy) * ~mdp.hopeless[:, None])

    def sample_prior(self, key: PRNGKeyArray, count: int) -> PriorDraws:
        """`count` draws from the prior as `.draws`, and each parameter's `.sd` and bounds `.low` and `.high`."""
        return self.joint_prior.sample(key_words(key).tolist(), count)

    def describe(self) -> dict[str, str]:
        """Each part in its own words, by title."""
        return {
            "World": f"{self.mdp.describe()}, discount {describe_setting(self.discount)}",
            "Demonstrations": self.demos.describe(),
            "Reward": describe_reward(self.reward, self.reward_parameters, self.reward_on),
            "Prior": describe_prior(self.prior),
            "Expert": self.expert.describe(),
        }

    def to_datasets(self) -> dict[str, xr.Dataset]:
        """The groups of a saved run. The parts of the `model` are left out together if one cannot be written down."""
        import xarray as xr

        groups = {"world": self.mdp.to_dataset(), "observed_data": self.demos.to_dataset()}
        discount = saved_setting(self.discount)
        parts = self._reward_dataset(), prior_to_dataset(self.prior), self.expert.to_dataset()
        saved = [part for part in parts if part is not None]
        if discount is not None and len(saved) == len(parts):
            groups["model"] = xr.merge(saved, combine_attrs="no_conflicts").assign_attrs(discount=discount)
        return groups

    def _reward_dataset(self) -> xr.Dataset | None:
        return reward_to_dataset(self.reward, self.reward_on)

    @staticmethod
    def from_datasets(groups: Mapping[str, xr.Dataset]) -> Problem | None:
        if "model" not in groups:
            return None
        model = groups["model"]
        reward, reward_on = reward_from_dataset(model)
        if "task" in groups["world"].coords:
            from jbirl.tasks.problem import TaskProblem

            mdp, demos, reward = TaskProblem.data_from(groups)
        else:
            mdp = MDP.from_dataset(groups["world"])
            demos = Demonstrations.from_dataset(groups["observed_data"], mdp)
        return Problem(
            mdp,
            demos,
            prior=prior_from_dataset(model),
            expert=Expert.from_dataset(model),
            reward=reward,
            reward_on=reward_on,
            discount=loaded_setting(model.attrs["discount"]),
        )

    @property
    def fingerprint(self) -> dict[str, str]:
        """Each part's own digest, to tell a changed problem from the same one."""
        return {
            "world": self.mdp.fingerprint,
            "discount": digest(prior_content(self.discount) if is_prior(self.discount) else self.mdp.discount),
            "demonstrations": self.decisions.fingerprint,
            "reward model": self._reward_fingerprint,
            "prior": prior_fingerprint(self.prior),
            "expert": self.expert.fingerprint,
        }

    @property
    def _reward_fingerprint(self) -> str:
        return reward_fingerprint(self.reward_map, self.reward_parameters, self.reward_on)

    def __repr__(self) -> str:
        return f"Problem({self.mdp}, {self.demos}, {len(self.parameters)} parameters, {self.expert})"

    @functools.cached_property
    def _float32_is_usable(self) -> bool:
        # Numbers that are still being traced cannot be judged.
        return is_traced(self.space, self.prior) or float32_error(self) <= FLOAT32_IS_USABLE

    def _checked(self, theta: Parameters) -> Float[Array, " parameters"]:
        if jax.dtypes.canonicalize_dtype(float) != np.float64 and not self._float32_is_usable:
            require_float64("for this problem's discount, rewards and number of decisions")
        vector = jnp.asarray(theta if is_traced(theta) else np.array(theta), float)
        if vector.shape != (len(self.parameters),):
            raise InputError(f"expected {len(self.parameters)} parameters, got the shape {vector.shape}")
        return vector


@jax.jit
def _log_likelihood(likelihood: Likelihood, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return likelihood(theta[:, None])[0][0] + likelihood.baseline


@jax.jit
def _log_probabilities(likelihood: Likelihood, theta: Float[Array, " parameters"]) -> tuple[Array, ...]:
    """Of each action at each state, and then of the observations of each other kind."""
    behaviour = likelihood.behaviour(theta[:, None])
    q = likelihood.solve(behaviour)[0]
    in_slots, *others = (kind.log_probabilities(q, behaviour)[..., 0] for kind in likelihood.evidence)
    return likelihood.kernel.from_slots(in_slots, -jnp.inf), *others


@jax.jit
def _log_prior(prior: Prior, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return prior.log_prob(theta[:, None])[0]
