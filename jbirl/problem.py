"""The public constructor of a model, and its functions of θ."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, ScalarLike

from jbirl import paths
from jbirl.core import limits
from jbirl.core.digest import Fingerprint, Mark
from jbirl.core.errors import InputError
from jbirl.core.labelled import aligned
from jbirl.core.labels import as_label
from jbirl.core.tracing import AnyArray, in_float64, in_precision, is_traced, key_words, require_float64
from jbirl.core.wording import option
from jbirl.data.conditions import Source, codes_of, conditions_of, regimes_in
from jbirl.data.covariates import Covariates, require_covariates
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.task_table import TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent
from jbirl.model.agents.planners import Boltzmann
from jbirl.model.assembly import NamedPriors, at_discount, in_common_world
from jbirl.model.descriptions import built_in_name, described, fingerprint_of
from jbirl.model.dynamics import Beliefs, dynamics_of
from jbirl.model.evidence.choices import Choices
from jbirl.model.evidence.judges import JUDGES, Judge
from jbirl.model.evidence.own import Evidence
from jbirl.model.likelihood import Likelihood, WorldLikelihood, log_probabilities_at
from jbirl.model.model import DISCOUNT, JUDGE_ALPHA, Model, weight_names
from jbirl.model.outcome_weights import with_outcomes
from jbirl.model.parameters.prior_text import OnePrior, is_prior
from jbirl.model.parameters.priors import JointPrior, PriorDraws
from jbirl.model.populations.mixture import TypeBy
from jbirl.model.regime_rules import require_conditions_fit, require_types_fit, type_fields
from jbirl.model.reward_priors import prior_and_reward
from jbirl.model.rewards import Features, RewardFunction, paid_on
from jbirl.targets.precision import FLOAT32_IS_USABLE

DEFAULT_PRIOR = "normal:0,1"
# Of a log density that is computed again, perhaps on another machine.
PROBES, PROBE_TOLERANCE = 2, 1e-7

Parameters = Float[ArrayLike, " parameters"]


class Problem(Model):
    """The posterior over the parameters θ of a reward and of an agent. Making one compiles nothing.

    `reward` is `Features`, a `RewardFunction`, or None for one parameter a state. `prior` is text such as
    "normal:0,1", a NumPyro distribution of one parameter or of all, a `Prior`, or a number that fixes them. It may also
    be a mapping from any parameters' names to those, in which the key `None` covers the rest of the reward's.
    "shrink:1", "sparse:1" and "smooth:1" learn from the data. `per_state` is the prior of a reward for each state,
    added to that of the features. `discount` is a number or a prior that takes the place of the world's.

    `expert` is any `Agent`. `preferences` are scored by the `judge`, at the rationality `judge_alpha`, a number or a
    prior. `evidence` lists any `Evidence` of your own. The world, the data and the features may have tasks, and
    `in_task` then gives the problem in one.

    With two subjects or more, the reward's parameters, or those that `vary` names, differ by subject within a
    `population`, and `covariates` shift them. `vary="none"` pools the subjects.
    With `types` they differ by type instead, and one type is drawn for each subject, episode or decision (`type_by`).
    `within` and `drift` list columns of the data, each as "COLUMN" or "NAME:COLUMN", that shift the parameters.

    θ is the reward's free parameters, the settings that have priors, any shifts, those of `beliefs` or of unknown
    probabilities, and then any of the population and of each subject, or of the types. `parameters` names them.
    """

    def __init_subclass__(cls) -> None:
        for method in ("log_likelihood", "log_prior", "log_density"):
            if getattr(cls, method) is not getattr(Problem, method):
                raise InputError(
                    f"{cls.__name__} overrides `{method}`, which the samplers would not follow; write a jbirl.Agent, "
                    "jbirl.Evidence or jbirl.Prior instead"
                )
        jax.tree_util.register_static(cls)

    def __init__(
        self,
        mdp: MDP | Tasks,
        demos: Demonstrations | TaskDemonstrations | None = None,
        *,
        prior: Any = None,
        expert: Agent | None = None,
        reward: Features | TaskTable | RewardFunction | None = None,
        per_state: Any = None,
        reward_on: RewardOn = "occupying",
        discount: float | OnePrior | None = None,
        preferences: Preferences | None = None,
        judge: Judge = "return",
        judge_alpha: float | OnePrior = 1.0,
        evidence: Evidence | Iterable[Evidence] = (),
        beliefs: Beliefs | None = None,
        vary: str | Iterable[Any] | None = None,
        population: Literal["correlated", "independent"] | None = None,
        covariates: Covariates | None = None,
        within: str | Iterable[str] = (),
        drift: str | Iterable[str] = (),
        types: int | None = None,
        type_by: TypeBy | None = None,
    ) -> None:
        if not isinstance(mdp, MDP | Tasks):
            raise InputError(f"the world must be a jbirl.MDP or jbirl.Tasks, got {type(mdp).__name__}")
        if not isinstance(expert, Agent | None) or (expert is not None and type(expert).logits is Agent.logits):
            raise InputError(f"the expert must be an agent with `logits`, such as jbirl.Boltzmann(), got {expert!r}")
        if not isinstance(reward, Features | TaskTable | RewardFunction | None):
            raise InputError(f"the reward must be jbirl.Features or jbirl.RewardFunction, got {type(reward).__name__}")
        if judge not in JUDGES:
            raise InputError(f"the judge must be 'return' or 'regret', got {judge!r}")
        require_covariates(covariates)

        weighed = () if expert is None else expert.weighed
        prior, reward = prior_and_reward(mdp, prior, reward, per_state, reward_on, weighed)
        reward = with_outcomes(reward, mdp, weighed)
        priors = NamedPriors(prior, weight_names(mdp, reward))
        expert, evidence = priors.applied_to(expert or Boltzmann()), map(priors.applied_to, _listed(evidence))
        discount, given = priors.take("discount", discount, None), judge_alpha
        if (judge_alpha := priors.take("judge_alpha", given, 1.0)) is not given and preferences is None:
            raise InputError("a prior is given for judge_alpha, and there are no preferences for a judge to have made")
        discount, evidence, prior = mdp.discount if discount is None else discount, tuple(evidence), priors.rest()
        JUDGE_ALPHA.check("judge_alpha", judge_alpha)
        DISCOUNT.check("discount", discount)
        if not is_traced(discount) or is_prior(discount):
            mdp = at_discount(mdp, discount, limits.MAX_DISCOUNT)
        if prior is None and reward is not None:
            kinds = "outcomes" if weighed else "features and reward functions"
            example = f", such as {option('prior', 'normal:0,2')}" * bool(weighed)
            raise InputError(f"{kinds} need a prior{example}, since only you know their scale")
        if reward is None and (prior is None or isinstance(prior, Mapping)):
            prior = DEFAULT_PRIOR if prior is None else {None: DEFAULT_PRIOR, **prior}

        parts = _data(mdp, demos, reward, preferences, evidence)
        vars(self).update(parts, prior=prior, expert=expert, discount=discount, judge=judge, judge_alpha=judge_alpha)
        vars(self).update(vary=_names_to_vary(vary), correlation=population, covariates=covariates, glued=None)
        vars(self).update(reward_on=paid_on(reward, reward_on), dynamics=dynamics_of(self.mdp, self.demos, beliefs))
        sources = Source.all_of(self.demos, self.preferences)
        vars(self).update(conditions=conditions_of(within or (), drift or (), self.vary or ["reward"], sources))
        vars(self).update(type_fields(types, type_by, len(self.subjects), population))
        require_types_fit(self)
        require_conditions_fit(self)
        if (population is not None or covariates is not None) and self.pooled is self:
            cause = "the data do not name two subjects" if vary is None else f"{option('vary', 'none')} pools them"
            cause = "with one type they are alike" if types else cause
            raise InputError(f"a population and covariates are of subjects who differ, and {cause}")
        self.check()

    def check(self) -> None:
        super().check()
        if self.has_tasks and self.pooled is self:
            # Each way of solving the tasks refuses the decisions that it cannot explain.
            paths.solved_form(self)

    def with_demos(
        self, demos: Any, preferences: Preferences | None = None, evidence: Evidence | Iterable[Evidence] | None = None
    ) -> Self:
        """The same model with other demonstrations and, if they are given, other preferences or evidence.

        With other counts alone it reuses this one's compiled programs.
        """
        world = self.given if isinstance(self.reward, RewardFunction) else self.mdp
        settings = {name: one for kind in self.evidence for name, one in kind.settings.items()}
        others = self.evidence if evidence is None else tuple(one.at(settings) for one in _listed(evidence))
        if isinstance(demos, Demonstrations | TaskDemonstrations) and self.demos.n_decisions:
            demos = demos.timed_like(self.demos)
        if isinstance(preferences, Preferences):
            preferences = preferences.timed_like(self.preferences)
        return self.replace(**_data(world, demos, self.reward, preferences or self.preferences, others))

    @property
    def expert_parameters(self) -> tuple[str, ...]:
        """The settings that are inferred, such as `alpha`, `lapse` and `discount`."""
        return (self.layout if self.mixture is None else self.mixture.layout).space.inferred

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of the data that shift parameters, which a reader must be told to `keep`."""
        return tuple(dict.fromkeys(one.column for one in self.conditions))

    def regimes_of(self, data: Any) -> tuple[list[dict[str, Any]], Int[np.ndarray, " rows"]]:
        """The distinct values of `columns` in some demonstrations or preferences, and which each of their rows has."""
        sources = Source.all_of(None, data) if isinstance(data, Preferences) else Source.all_of(data, None)
        codes, regime = regimes_in(self.conditions, sources)
        return [
            {one.column: one.value_of(x) for one, x in zip(self.conditions, row, strict=True)} for row in codes
        ], regime

    def shifted(self, draws: Float[np.ndarray, "draws pooled"], values: Mapping[str, Any]) -> np.ndarray:
        """Draws of the pooled θ, with the parameters as they are at these values of `columns`.

        One that is left out is at its first level, its mean or its first time. At a time that was not fitted, each
        draw's walk is drawn given the fitted ones.
        """
        codes = codes_of(self.conditions, values)
        if not self.conditions:
            return draws
        is_new = any(one.kind == "drift" and x not in one.values for one, x in zip(self.conditions, codes, strict=True))
        regimes = self.regimes(np.tile(codes, (len(draws) if is_new else 1, 1)), np.random.default_rng(0))
        moved = np.array(draws, float)
        moved[:, regimes.plain] = regimes(moved.T[..., None])[..., 0].T
        return moved

    @property
    def has_map(self) -> bool:
        return self.mdp.layout is not None or (not self.has_tasks and self.mdp.points is not None)

    @property
    def likelihood(self) -> Likelihood:
        return paths.likelihood_of(self)

    @property
    def world_likelihood(self) -> WorldLikelihood:
        """Of the pooled model in one world, which can be given other evidence."""
        return paths.world_likelihood(paths.one_world(self))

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
        given = {"alpha": alpha, "lapse": lapse, "discount": discount}
        numbers = {name: number for name, number in given.items() if number is not None}
        for name, number in numbers.items():
            if name in self.space.inferred or is_prior(number):
                raise InputError(f"{name} can be replaced only by a number, and only where the problem has it fixed")
            self.layout.declared[name].check(name, number)
        if not (discount is None or is_traced(discount)):
            check_discount(float(discount))  # type: ignore[arg-type]
            if (discount == 1) != (self.mdp.discount == 1):
                raise InputError("a discount of 1 and one below it are different models; make another Problem")
        if (self.pooled is not self or self.conditions) and (lapse is not None or discount is not None):
            raise InputError("with subjects, types or conditions, another lapse rate or discount needs another Problem")
        is_other_model = discount is not None or (lapse is not None and "lapse" not in self.space)
        likelihood = self.world_likelihood if is_other_model else self.likelihood
        likelihood = dataclasses.replace(likelihood, space=self.space.with_numbers(numbers))
        return _log_likelihood(in_precision(likelihood), self._checked(theta))

    @in_float64
    def pointwise_log_likelihood(self, theta: Parameters) -> Float[AnyArray, " observations"]:
        """The log probability of each distinct observed pair, in the order of `np.nonzero(demos.counts)`.

        With a horizon the pairs of each step come in turn, with tasks each task's, and with a population each
        subject's. Then come the distinct observations of any other kind. An agent with a memory has one a decision.
        With conditions each row of the data has one, and with types each subject, episode or decision that has a type.
        """
        vector = self._checked(theta)
        if self.mixture is not None or (self.conditions and self.hierarchy is None):
            return _pointwise(in_precision(self.likelihood), vector)
        if self.hierarchy is not None:
            return jnp.concatenate(
                [self.of_subject(one).pointwise_log_likelihood(vector[self.columns_of(one)]) for one in self.subjects]
            )
        world = self.in_one_world
        likelihood = paths.world_likelihood(world)
        tables = zip(likelihood.evidence, _log_probabilities(in_precision(likelihood), vector), strict=True)
        return jnp.concatenate(
            [
                table[np.nonzero(world.decisions.counts if isinstance(kind, Choices) else kind.counts)]
                for kind, table in tables
            ]
        )

    @in_float64
    def log_prior(self, theta: Parameters) -> Float[AnyArray, ""]:
        """The log density of the joint prior."""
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

    def typical(self, draws: Float[np.ndarray, "draws parameters"]) -> Float[np.ndarray, "draws pooled"]:
        """From draws of θ, those of the pooled problem for the typical subject, or for the first type."""
        return draws[:, : self.space.size] if self.mixture is None else self.mixture.chances.by_type(draws.T)[:, 0].T

    def theta_of(self, theta: Parameters, subject: Any = None) -> Any:
        """A subject's θ of the pooled problem, or the typical one's."""
        return self._vector(theta)[self.columns_of(subject)]

    @in_float64
    def reward_of(self, theta: Parameters) -> Float[AnyArray, " states"] | Float[AnyArray, "states actions"]:
        """The reward at `theta`. With subjects, the typical one's."""
        vector = self._typical(theta, "reward", "reward_of")
        return jnp.asarray(in_precision(self.reward_map)(self.space.split(vector)["reward"]), vector.dtype)

    @in_float64
    def expert_policy(self, theta: Parameters) -> Float[AnyArray, "states actions"]:
        """The probability of each of the typical agent's choices. With a habit, those of a first decision.

        A batch of draws with any leading axes gives a batch of policies.
        """
        if np.ndim(theta) > 1 and not is_traced(theta):
            draws = np.asarray(aligned(theta, "theta", *[None] * (np.ndim(theta) - 1), ("parameter", self.parameters)))
            return np.apply_along_axis(self.expert_policy, -1, draws)
        vector, mdp = self._typical(theta, "policy", "expert_policy"), self.mdp.unrolled
        self.require_stationary("has no one policy")
        choices = dataclasses.replace(self.world_likelihood, evidence=(Choices.of(mdp, self.decisions),))
        (log_policy,) = _log_probabilities(in_precision(choices), vector)
        return mdp.by_step(jnp.exp(log_policy) * ~(mdp.hopeless[:, None] & self.expert.plans))

    def require_stationary(self, consequence: str) -> None:
        if not self.expert.is_stationary:
            raise InputError(f"the choices of {self.expert.name} depend on more than the state, so it {consequence}")

    def sample_prior(self, key: PRNGKeyArray, count: int) -> PriorDraws:
        """`count` draws from the prior as `.draws`, and each parameter's `.sd` and bounds `.low` and `.high`."""
        return self.joint_prior.sample(key_words(key).tolist(), count)

    def describe(self) -> dict[str, str]:
        """Each part in its own words, by title."""
        return described(self)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Each part's own, to tell a changed problem from the same one. A user's code is known by what it computes."""
        marks = fingerprint_of(self)
        if built_in_name(self) and not self.evidence and (self.layout.learned is None or self.layout.learned.text):
            return marks
        middle = np.median(draws := self.joint_prior.survey().draws, axis=0)
        with np.errstate(invalid="ignore"):
            densities = [self.log_density(theta) for theta in (middle, *draws[:PROBES])]
        return marks | {"code": Mark("", np.nan_to_num(densities, nan=0, neginf=0).tolist(), PROBE_TOLERANCE)}

    def __repr__(self) -> str:
        return f"Problem({self.mdp}, {self.demos}, {len(self.parameters)} parameters, {self.expert})"

    def _typical(self, theta: Parameters, what: str, method: str) -> Float[Array, " pooled"]:
        if self.has_tasks:
            raise InputError(f"each task has its own {what}: use problem.in_task(name).{method}(theta)")
        return self.pooled._checked(self.theta_of(theta))

    def _vector(self, theta: Parameters) -> Any:
        theta = aligned(theta, "theta", ("parameter", self.parameters))
        vector = jnp.asarray(theta, float) if is_traced(theta) else np.array(theta, float)
        if vector.shape != (len(self.parameters),):
            raise InputError(f"expected {len(self.parameters)} parameters, got the shape {vector.shape}")
        return vector

    @functools.cached_property
    def _float32_is_usable(self) -> bool:
        # Numbers that are still being traced cannot be judged.
        return is_traced(self.space, self.prior) or paths.float32_error_of(self) <= FLOAT32_IS_USABLE

    def _checked(self, theta: Parameters) -> Float[Array, " parameters"]:
        if jax.dtypes.canonicalize_dtype(float) != np.float64 and not self._float32_is_usable:
            require_float64("for this problem's discount, rewards and number of decisions")
        return jnp.asarray(self._vector(theta), float)


jax.tree_util.register_static(Problem)


def _listed(evidence: Any) -> tuple[Evidence, ...]:
    kinds = tuple(evidence) if isinstance(evidence, list | tuple) else (evidence,)
    if not all(
        isinstance(one, Evidence) and type(one).log_probability is not Evidence.log_probability for one in kinds
    ):
        raise InputError("evidence must be an instance of a jbirl.Evidence with `log_probability`, or a list of them")
    if len({one.name for one in kinds}) < len(kinds):
        raise InputError("two tables of evidence are of one kind; join their rows into one")
    return kinds


def _data(mdp: Any, demos: Any, reward: Any, preferences: Any, evidence: tuple[Evidence, ...]) -> dict[str, Any]:
    if not isinstance(demos, Demonstrations | TaskDemonstrations | None):
        raise InputError("demos must come from `jbirl.read_demonstrations` or `jbirl.Demonstrations`")
    if not isinstance(preferences, Preferences | None):
        raise InputError("preferences must come from `jbirl.read_preferences` or `jbirl.Preferences`")
    if preferences is not None:
        preferences.check_world(mdp)
    return in_common_world(mdp, demos, reward, preferences, evidence)


def _names_to_vary(vary: str | Iterable[Any] | None) -> tuple[str, ...] | None:
    if not isinstance(vary, str | Collection | None):
        raise InputError(f'vary must be "none", a name or a list of names, got {vary!r}')
    names = None if vary is None else tuple(dict.fromkeys(map(as_label, [vary] if isinstance(vary, str) else vary)))
    return () if names == ("none",) else names


@jax.jit
def _log_likelihood(likelihood: Likelihood, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return likelihood(theta[:, None])[0][0] + likelihood.baseline


@jax.jit
def _log_probabilities(likelihood: WorldLikelihood, theta: Float[Array, " parameters"]) -> tuple[Array, ...]:
    """Of each kind of evidence. Those of counted choices are by state and action."""
    return tuple(
        likelihood.kernel.from_slots(table[..., 0], -jnp.inf) if isinstance(kind, Choices) else table[..., 0]
        for kind, table in zip(likelihood.evidence, log_probabilities_at(likelihood, theta[:, None]), strict=True)
    )


@jax.jit
def _pointwise(likelihood: Any, theta: Float[Array, " parameters"]) -> Float[Array, " terms"]:
    return likelihood.pointwise(theta[:, None])[:, 0]


@jax.jit
def _log_prior(prior: JointPrior, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return prior.log_prob(theta[:, None])[0]
