"""A world, demonstrations, a reward model, a prior and an expert, joined into one model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, ScalarLike

from jbirl import limits
from jbirl.digest import digest
from jbirl.errors import InputError
from jbirl.labels import Labels, as_label
from jbirl.mdp.certain import CertainSweeps
from jbirl.mdp.kernel import Kernel, RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.reweighted import numbered_kernel
from jbirl.model.choices import Choices
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.dynamics import Beliefs, Dynamics, ObservedMoves
from jbirl.model.evidence import Evidence
from jbirl.model.experts import Boltzmann, Expert
from jbirl.model.habits import habit_evidence, require_order
from jbirl.model.judges import JUDGES, Judge, Judgements
from jbirl.model.likelihood import Likelihood, log_probabilities_at
from jbirl.model.parameters import (
    ParameterSpace,
    Sections,
    check_setting,
    describe_setting,
    prior_of_setting,
)
from jbirl.model.precision import FLOAT32_IS_USABLE, float32_error
from jbirl.model.preferences import Preferences
from jbirl.model.prior_text import (
    OnePrior,
    PriorLike,
    describe_prior,
    is_prior,
    prior_content,
    prior_fingerprint,
)
from jbirl.model.priors import Prior, PriorDraws
from jbirl.model.rewards import (
    AtEveryStep,
    Features,
    MoveRewards,
    RewardFunction,
    describe_reward,
    reward_fingerprint,
    reward_model,
)
from jbirl.model.unseen_actions import UnseenActions
from jbirl.spellings import ambiguous, lookalike_pairs
from jbirl.tracing import AnyArray, in_float64, in_precision, is_traced, key_words, require_float64
from jbirl.wording import option

if TYPE_CHECKING:
    from jbirl.subjects.covariates import Covariates
    from jbirl.tasks.demonstrations import TaskDemonstrations
    from jbirl.tasks.table import TaskTable
    from jbirl.tasks.tasks import Tasks

DEFAULT_PRIOR = "normal:0,1"
# What an entry of the evidence costs, in multiplications.
TERM_COST = 6
DIRECT_SOLVE_SWEEPS, ONE_PASS_SWEEPS = 10_000.0, 4.0

Parameters = Float[ArrayLike, " parameters"]


@jax.tree_util.register_static
class Problem:
    """The posterior over the parameters θ of a reward. Making one compiles nothing.

    `reward` is `Features`, a `RewardFunction`, or None for one parameter a state. `prior` is text such as
    "normal:0,1", a NumPyro distribution of one parameter or of all, or a mapping from names to either, in which the
    key `None` covers the rest. `discount` is a number or a prior that takes the place of the world's.
    `preferences` are scored by the `judge`, at the rationality `judge_alpha`, a number or a prior.
    The world, the demonstrations and the features may have tasks, and `in_task` then gives the problem in one.

    With two subjects or more, the reward's parameters, or those that `vary` names, differ by subject within a
    `population`, and `covariates` shift them. `vary="none"` pools the subjects.

    θ is the reward's parameters, the settings that have priors, those of `beliefs` or of unknown probabilities, and
    then any of the population and of each subject. `parameters` names them.
    """

    _worlds: tuple[type, ...] = (MDP,)
    _demonstrations: tuple[type, ...] = (Demonstrations,)

    def __new__(cls, mdp: Any = None, demos: Any = None, **model: Any) -> Problem:
        preferences, vary = model.get("preferences"), model.get("vary")
        if len(subjects_of(demos, preferences)) > 1 if vary is None else names_to_vary(vary):
            from jbirl.subjects.problem import SubjectProblem

            return super().__new__(SubjectProblem)
        is_one_world = isinstance(mdp, MDP | None) and isinstance(demos, Demonstrations | None)
        has_named_tasks = isinstance(preferences, Preferences) and bool(preferences.tasks)
        if is_one_world and isinstance(model.get("reward"), Features | RewardFunction | None) and not has_named_tasks:
            return super().__new__(cls)
        from jbirl.tasks.problem import TaskProblem, has_tasks

        return super().__new__(TaskProblem if has_named_tasks or has_tasks(mdp, demos, model.get("reward")) else cls)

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
        preferences: Preferences | None = None,
        judge: Judge = "return",
        judge_alpha: float | OnePrior = 1.0,
        beliefs: Beliefs | None = None,
        vary: str | Iterable[Any] | None = None,
        population: Literal["correlated", "independent"] | None = None,
        covariates: Covariates | None = None,
    ) -> None:
        if population is not None or covariates is not None:
            cause = "the data do not name two subjects" if vary is None else f"{option('vary', 'none')} pools them"
            raise InputError(f"a population and covariates are of subjects who differ, and {cause}")
        if not isinstance(preferences, Preferences | None):
            raise InputError("preferences must come from `jbirl.read_preferences` or `jbirl.Preferences`")
        if judge not in JUDGES:
            raise InputError(f"the judge must be 'return' or 'regret', got {judge!r}")
        check_setting("judge_alpha", judge_alpha)
        self.preferences, self.judge, self.judge_alpha = preferences, judge, judge_alpha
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
        if preferences is not None:
            preferences.check_world(self.mdp)
            deciding = subjects_of(self.demos, None)
            for judging, twin in lookalike_pairs(preferences.subjects, deciding, "subject").items():
                raise InputError(f"preferences and demonstrations: {ambiguous('subject', judging, twin)}")
        self.dynamics = _dynamics_of(self.mdp, self.demos, beliefs)
        self.expert = expert or Boltzmann()
        self._take_reward(reward.in_world(mdp) if isinstance(reward, Features) else reward, reward_on)
        if prior is None and reward is not None:
            raise InputError("features and reward functions need a prior, since only you know their scale")
        if isinstance(prior, Mapping) and reward is None:
            prior = {None: DEFAULT_PRIOR, **prior}
        self.prior: PriorLike = DEFAULT_PRIOR if prior is None else prior

        self.settings = {**self.expert.settings, "discount": self.discount}
        self.settings |= {} if preferences is None else {"judge_alpha": judge_alpha}
        of_world = Labels() if self.dynamics is None else self.dynamics.names
        self.space = ParameterSpace.of(len(self.reward_parameters), self.settings, len(of_world))
        self._check_decisions()
        self.parameters = self.space.names(self.reward_parameters, of_world)
        self.joint_prior = Prior.over(self.reward_parameters, self.prior)
        for name in self.space.inferred:
            self.joint_prior = self.joint_prior.extended(Prior.of(prior_of_setting(name, self.settings[name])))
        if self.dynamics is not None:
            self.joint_prior = self.joint_prior.extended(self.dynamics.prior)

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
        if "repeat" in self.space:
            require_order(self.demos)
        if self.preferences is not None:
            # Each judge refuses the segments that it cannot score.
            self.evidence_of(None, self.preferences)

    @property
    def model(self) -> dict[str, Any]:
        """The arguments that make the same model, other than its world, its reward and its evidence."""
        names = "prior", "expert", "reward_on", "discount", "judge", "judge_alpha"
        return {name: getattr(self, name) for name in names} | {"beliefs": self.dynamics, "vary": "none"}

    @property
    def sections(self) -> Sections:
        is_believed = self.dynamics is not None and self.dynamics.beliefs is not None
        return Sections(beliefs=self.space.world) if is_believed else Sections(probabilities=self.space.world)

    @property
    def pooled(self) -> Problem:
        """The same model, with one set of parameters for all subjects."""
        return self

    @functools.cached_property
    def subjects(self) -> Labels:
        return subjects_of(self.demos, self.preferences)

    def of_subject(self, name: Any) -> Problem:
        """The pooled model, with one subject's evidence alone."""
        label, preferences = self.subjects[self.subjects.position(name, "subject")], self.preferences
        own = preferences.of_subject(label) if preferences is not None and preferences.subjects else preferences
        return self.pooled.with_demos(self.demos.of_subject(label), own)

    def columns_of(self, subject: Any = None) -> Int[np.ndarray, " pooled"]:
        """Where in θ a subject's θ of the pooled problem is, or the typical one's."""
        return np.arange(self.space.size)

    @property
    def has_choices_alone(self) -> bool:
        """Whether the likelihood is that of choices without a habit, in a known world. Some fast paths need that."""
        return self.preferences is None and self.dynamics is None and "repeat" not in self.space

    @property
    def scaled_by(self) -> str | None:
        """The inferred rationality, if there is one, whose product with the weights is what the evidence fixes."""
        name = "alpha" if self.preferences is None or self.demos.n_decisions else "judge_alpha"
        return name if name in self.space.inferred and not isinstance(self.reward, RewardFunction) else None

    def in_task(self, name: Any = None) -> Problem:
        """The same parameters in one task's world, with its demonstrations alone."""
        if name is not None:
            raise InputError(f"there is no task {name!r}: this problem has one world, and no tasks")
        return self

    @functools.cached_property
    def fastest_form(self) -> Problem:
        """A problem with the same posterior: one world, or one that `is_linear`."""
        if not (self.expert.soft and self.has_choices_alone and self.mdp.is_large_network):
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
        """Those of `alpha`, `lapse`, `discount`, `repeat` and `judge_alpha` that are inferred."""
        return self.space.inferred

    def with_demos(self, demos: Any, preferences: Preferences | None = None) -> Problem:
        """The same model with other demonstrations and, if they are given, other preferences.

        With other counts alone it reuses this one's compiled programs.
        """
        evidence = self.preferences if preferences is None else preferences
        return Problem(self._world, demos, reward=self.reward, preferences=evidence, **self.model)

    @property
    def _world(self) -> MDP | Tasks:
        return self.mdp

    @functools.cached_property
    def highest_discount(self) -> float:
        if "discount" not in self.space.inferred:
            return self.mdp.discount
        highest = prior_of_setting("discount", self.discount).sample(np.random.default_rng(0), 1).high[0]
        return min(float(highest), limits.MAX_DISCOUNT)

    @property
    def kernel(self) -> Kernel:
        return self.mdp.unrolled.kernel_for(self.highest_discount)

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        mdp, dynamics, horizon = self.mdp, self.dynamics, self.mdp.horizon
        has_decisions = self.preferences is None or self.demos.n_decisions
        evidence = self.evidence_of(self.demos if has_decisions else None, self.preferences)
        evidence = tuple(kind.padded() if isinstance(kind, Judgements) else kind for kind in evidence)
        kernel = self.kernel if dynamics is None else numbered_kernel(mdp, self.highest_discount)
        if kernel.sweeps and not self.expert.soft and len(mdp.transitions.state) == mdp.legal.sum():
            kernel = dataclasses.replace(kernel, solver=CertainSweeps())
        return Likelihood(
            kernel,
            self.space,
            self.reward_map if horizon is None else AtEveryStep(self.reward_map, int(horizon)),
            evidence,
            self.reward_on,
            self.expert.soft,
            reached=mdp.reached_from(self.visited) if mdp.may_not_end and any(one.reads for one in evidence) else None,
            probabilities=None if dynamics is None else dynamics.probabilities,
            move_rewards=None if self._by_transition is None else MoveRewards.of(mdp, self._by_transition),
        )

    @property
    def cost_of_solving(self) -> tuple[float, float]:
        """The multiplications in one sweep, and the sweeps that one exact value is worth."""
        kernel, mdp, likelihood = self.kernel, self.mdp, self.likelihood
        sweeps = DIRECT_SOLVE_SWEEPS if kernel.solves_directly else ONE_PASS_SWEEPS
        if kernel.sweeps:
            sweeps = 10 / (1 - self.highest_discount)
        transitions = len(mdp.transitions.state) * (mdp.horizon or 1)
        sweep_cost = float(likelihood.turns * max(transitions, 3 * mdp.unrolled.legal.sum()))
        return sweep_cost, max(1.0, sweeps * len(likelihood.plans) + TERM_COST * likelihood.terms // sweep_cost)

    def evidence_of(self, demos: Demonstrations | None, preferences: Preferences | None) -> tuple[Evidence, ...]:
        """Any data in this world, as this model's likelihood reads them. Decisions come first."""
        evidence: tuple[Evidence, ...] = ()
        moves_inform = self.dynamics is not None and self.dynamics.are_true
        if demos is not None:
            decisions = self.decisions if demos is self.demos else demos.unrolled(self.mdp)
            if "repeat" in self.space and demos.n_decisions:
                evidence += habit_evidence(decisions, are_inferred=moves_inform)[0]
            else:
                evidence += (Choices.of(self.mdp.unrolled, decisions),)
                if decisions.moves is not None:
                    evidence += (UnseenActions.of(decisions.moves, are_inferred=moves_inform),)
            evidence += (ObservedMoves.of(demos),) if moves_inform else ()
        if preferences is not None:
            paid = self.reward_on if self._by_transition is None else "move"
            evidence += (JUDGES[self.judge].of(self.mdp, preferences, paid),)
        return evidence

    @property
    def _by_transition(self) -> Float[np.ndarray, "transitions features"] | None:
        """Features on transitions, where their expectations are not enough."""
        is_needed = self.dynamics is not None or self.preferences is not None
        return self.reward.by_transition if is_needed and isinstance(self.reward, Features) else None

    @property
    def visited(self) -> Bool[np.ndarray, " states"]:
        return self.visited_in(self.demos, self.preferences)

    def visited_in(self, demos: Demonstrations, preferences: Preferences | None) -> Bool[np.ndarray, " states"]:
        """The states at which these data depend on the values."""
        visited = demos.visits > 0
        if preferences is not None and JUDGES[self.judge].reads:
            visited[preferences.segments.state] = True
        return visited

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

        With a horizon the pairs of each step come in turn. Then come the distinct observations of any other kind.
        """
        tables = _log_probabilities(in_precision(self.likelihood), self._checked(theta))
        return jnp.concatenate(
            [
                table[np.nonzero(self.decisions.counts if isinstance(kind, Choices) else kind.counts)]
                for kind, table in zip(self.likelihood.evidence, tables, strict=True)
            ]
        )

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
        """The probability of each of the expert's choices at `theta`. With a habit, those of a first decision."""
        mdp = self.mdp.unrolled
        choices = dataclasses.replace(self.likelihood, evidence=(Choices.of(mdp, self.decisions),))
        (log_policy,) = _log_probabilities(in_precision(choices), self._checked(theta))
        return mdp.by_step(jnp.exp(log_policy) * ~mdp.hopeless[:, None])

    def sample_prior(self, key: PRNGKeyArray, count: int) -> PriorDraws:
        """`count` draws from the prior as `.draws`, and each parameter's `.sd` and bounds `.low` and `.high`."""
        return self.joint_prior.sample(key_words(key).tolist(), count)

    def describe(self) -> dict[str, str]:
        """Each part in its own words, by title."""
        parts = {"World": f"{self.mdp.describe()}, discount {describe_setting(self.discount)}"}
        if self.dynamics is not None:
            parts["Probabilities"] = self.dynamics.describe()
        if self.preferences is None or self.demos.n_decisions:
            parts["Demonstrations"] = self.demos.describe()
        if self.preferences is not None:
            judge = f"by {self.judge}, judge_alpha {describe_setting(self.judge_alpha)}"
            parts["Preferences"] = f"{self.preferences.describe()}, judged {judge}"
        if len(self.subjects) > 1:
            parts["Subjects"] = "pooled as if they were one"
        parts["Reward"] = describe_reward(self.reward, self.reward_parameters, self.reward_on)
        parts["Prior"] = describe_prior(self.prior)
        return parts | ({"Expert": self.expert.describe()} if "Demonstrations" in parts else {})

    @property
    def fingerprint(self) -> dict[str, str]:
        """Each part's own digest, to tell a changed problem from the same one."""
        parts = {
            "world": self.mdp.fingerprint,
            "discount": digest(prior_content(self.discount) if is_prior(self.discount) else self.mdp.discount),
            "demonstrations": self.decisions.fingerprint,
            "reward model": self._reward_fingerprint,
            "prior": prior_fingerprint(self.prior),
            "expert": self.expert.fingerprint,
        }
        if self.dynamics is not None or "repeat" in self.space:
            parts["demonstrations"] = digest(parts["demonstrations"], self.demos.sequence_fingerprint)
        if self.dynamics is not None:
            parts["probabilities"] = self.dynamics.fingerprint
        if self.preferences is not None:
            beta = prior_content(self.judge_alpha) if is_prior(self.judge_alpha) else float(self.judge_alpha)
            parts |= {"preferences": self.preferences.fingerprint, "judge": digest(self.judge, beta)}
        return parts

    @property
    def _reward_fingerprint(self) -> str:
        own = reward_fingerprint(self.reward_map, self.reward_parameters, self.reward_on)
        return own if self._by_transition is None else digest(own, self._by_transition)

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


def subjects_of(demos: Any, preferences: Any) -> Labels:
    """All who made a decision or a judgement."""
    deciding = getattr(getattr(demos, "subjects", None), "labels", ())
    return Labels(dict.fromkeys((*deciding, *getattr(preferences, "subjects", ()))))


def names_to_vary(vary: str | Iterable[Any]) -> list[str]:
    if not isinstance(vary, str | Collection):
        raise InputError(f'vary must be "none", a name or a list of names, got {vary!r}')
    names = list(dict.fromkeys(map(as_label, [vary] if isinstance(vary, str) else vary)))
    return [] if names == ["none"] else names


def _dynamics_of(mdp: MDP, demos: Demonstrations, beliefs: Beliefs | Dynamics | None) -> Dynamics | None:
    if isinstance(beliefs, Dynamics):
        return beliefs
    if isinstance(beliefs, Beliefs):
        return Dynamics.believed(mdp, beliefs)
    if beliefs is not None:
        raise InputError(f"beliefs must be jbirl.Beliefs, got {type(beliefs).__name__}")
    if mdp.is_uncertain and not demos.has_moves:
        raise InputError(
            "the world's probabilities are unknown, and no observed move can inform them: that takes demonstrations "
            "with a column 'next_state', or with 'episode' and 'step' (segments do not count, since they may be made "
            "up). Or give transitions with a column 'probability'"
        )
    return Dynamics.unknown(mdp) if mdp.is_uncertain else None


@jax.jit
def _log_likelihood(likelihood: Likelihood, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return likelihood(theta[:, None])[0][0] + likelihood.baseline


@jax.jit
def _log_probabilities(likelihood: Likelihood, theta: Float[Array, " parameters"]) -> tuple[Array, ...]:
    """Of each kind of evidence. Those of choices are by state and action."""
    return tuple(
        likelihood.kernel.from_slots(table[..., 0], -jnp.inf) if isinstance(kind, Choices) else table[..., 0]
        for kind, table in zip(likelihood.evidence, log_probabilities_at(likelihood, theta[:, None]), strict=True)
    )


@jax.jit
def _log_prior(prior: Prior, theta: Float[Array, " parameters"]) -> Float[Array, ""]:
    return prior.log_prob(theta[:, None])[0]
