"""A frozen record of a model's parts, and all that follows from them with no shortcut."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jbirl.core import limits
from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.tracing import in_precision
from jbirl.core.wording import either
from jbirl.data.conditions import Codes, Condition, Source
from jbirl.data.covariates import Covariates
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.mdp.glued import Glued
from jbirl.mdp.kernel import Kernel, RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.reweighted import numbered_kernel
from jbirl.mdp.task_table import Positions, TaskTable
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.agent import Agent
from jbirl.model.agents.places import Places
from jbirl.model.agents.world import UnseenMoveError
from jbirl.model.assembly import in_common_world, used_tasks
from jbirl.model.dynamics import Dynamics
from jbirl.model.evidence.choices import Choices
from jbirl.model.evidence.habits import habit_evidence, require_order
from jbirl.model.evidence.judges import JUDGES, Judge, Judgements
from jbirl.model.evidence.moves import ObservedMoves
from jbirl.model.evidence.observations import Observations
from jbirl.model.evidence.own import Evidence
from jbirl.model.evidence.sequences import Sequences, require_readable, shows_moves, unseen_moves
from jbirl.model.evidence.unseen_actions import UnseenActions
from jbirl.model.history import require_planning
from jbirl.model.likelihood import WorldLikelihood, solve_sweeps
from jbirl.model.parameters.declared import Parameter, Setting
from jbirl.model.parameters.layout import Layout, priors_apart
from jbirl.model.parameters.priors import JointPrior
from jbirl.model.parameters.space import ParameterSpace, Sections
from jbirl.model.payments import Payments, RewardModel
from jbirl.model.populations.hierarchy import Hierarchy, is_of_population
from jbirl.model.populations.mixture import Declared, Mixture, TypeBy, is_of_types, pooled_priors
from jbirl.model.populations.population import Population
from jbirl.model.rewards import AtEveryStep, Features, Gathered, MoveRewards, RewardFunction, RewardMap
from jbirl.model.shifts import Regimes, Shifts, is_of_shifts

T = TypeVar("T")
DISCOUNT, JUDGE_ALPHA = Parameter(0.9, 0, 1), Parameter(1.0, 0, excluded=(0,))


def of_pooled(function: Callable[[Any], T]) -> functools.cached_property[T]:
    """A cached property that a model with a population shares with its pooled form."""

    @functools.wraps(function)
    def shared(model: Any) -> T:
        return function(model) if model.pooled is model else getattr(model.pooled, function.__name__)

    return functools.cached_property(shared)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The world and the data have tasks together, or not at all. `Problem` is the constructor."""

    mdp: Any
    demos: Any
    reward: Features | TaskTable | RewardFunction | None
    reward_on: RewardOn
    prior: Any
    expert: Agent
    discount: Setting
    judge: Judge
    judge_alpha: Setting
    vary: tuple[str, ...] | None
    """The parameters that differ by subject, or by type. None stands for the reward's, if there are subjects."""
    correlation: str | None
    covariates: Covariates | None
    given: MDP | Tasks
    """The world before the data's tasks were added to it."""
    glued: Glued | None
    """For a world that is some tasks glued, which they are."""
    # A field with a default counts among a model's `uses` wherever it is set.
    preferences: Preferences | None = None
    evidence: tuple[Evidence, ...] = ()
    dynamics: Dynamics | None = None
    conditions: tuple[Condition, ...] = ()
    types: int | None = None
    type_by: TypeBy | None = None

    def replace(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(self.__getstate__() | changes)
        other.check()
        return other

    def __getstate__(self) -> dict[str, Any]:
        kind = functools.cached_property
        return {name: one for name, one in vars(self).items() if not isinstance(getattr(type(self), name, None), kind)}

    def check(self) -> None:
        """Refuse parts that do not go together. Nothing is compiled."""
        _ = self.parameters, self.joint_prior
        if self.pooled is not self:
            return
        require_planning(self.mdp, self.expert, self.evidence)
        require_readable(self.expert, self.demos)
        if "repeat" in self.space:
            require_order(self.demos)
        if self.has_tasks:
            return
        if self.expert.plans and "lapse" not in self.space:
            self.decisions.require_no_lapses()
        if self.preferences is not None:
            # Each judge refuses the segments that it cannot score.
            self.observations_of(None, self.preferences)
        if self.has_own_code:
            likelihood = in_precision(self.plain_likelihood)
            try:
                jax.eval_shape(WorldLikelihood.__call__, likelihood, np.zeros((self.space.size, 1)))
            except UnseenMoveError as error:
                self.demos.origin.refuse(unseen_moves(self.decisions), str(error))
                raise

    @functools.cached_property
    def uses(self) -> frozenset[str]:
        """Its features, by name. A shortcut is taken only if it supports them all."""
        optional = (one.name for one in dataclasses.fields(self) if one.default is not dataclasses.MISSING)
        of_prior = () if self.layout.learned is None else self.layout.learned.declared
        has = {
            "planner" if self.expert.is_planner else self.expert.name + " agent": True,
            "tasks": self.has_tasks,
            "subjects": self.hierarchy is not None,
            "horizon": self.mdp.horizon is not None,
            "unseen actions": not self.demos.has_all_actions,
            "inferred discount": "discount" in self.space.inferred,
            "fixed weights": self.space.held is not None,
            "learned prior": self.layout.learned is not None,
        }
        has |= {name: bool(getattr(self, name)) for name in optional}
        return frozenset(filter(has.get, has)).union(set(self.space.settings).difference(of_prior))

    @functools.cached_property
    def memo(self) -> dict[Any, Any]:
        """For what other layers derive from this model."""
        return {}

    @property
    def has_tasks(self) -> bool:
        return isinstance(self.mdp, Tasks)

    @property
    def has_own_code(self) -> bool:
        """Whether some part is shown the `World`."""
        return bool(self.evidence) or not self.expert.is_planner

    # Parameters

    @of_pooled
    def rewards(self) -> RewardModel:
        return RewardModel.of(self.mdp, self.given, self.reward, self.reward_on)

    @property
    def reward_map(self) -> RewardMap:
        """From the weights to the reward, or with tasks to that of each row of `payments`."""
        return self.rewards.map

    @property
    def reward_parameters(self) -> Labels:
        """The names of the weights, fixed ones too."""
        return self.rewards.names

    @property
    def payments(self) -> Payments:
        assert self.rewards.payments is not None
        return self.rewards.payments

    @of_pooled
    def layout(self) -> Layout:
        return self._plain_layout if self.shifts is None else self.shifts.added_to(self._plain_layout)

    @of_pooled
    def _plain_layout(self) -> Layout:
        layout = self._laid_out(self.reward_parameters, priors_apart(self.prior, self._is_of_shifts)[0], self._declared)
        require_something_free(layout.names)
        return layout

    @property
    def _declared(self) -> Declared:
        declared = [(name, self.expert.declared[name], one) for name, one in self.expert.settings.items()]
        declared.append(("discount", DISCOUNT, self.discount))
        declared += [] if self.preferences is None else [("judge_alpha", JUDGE_ALPHA, self.judge_alpha)]
        return declared + [
            (name, kind.declared[name], one) for kind in self.evidence for name, one in kind.settings.items()
        ]

    def _laid_out(self, weights: Labels, prior: Any, declared: Declared) -> Layout:
        world = None if self.dynamics is None else (self.dynamics.names, self.dynamics.prior)
        return Layout.of(weights, prior, declared, world)

    @functools.cached_property
    def _weight_names(self) -> Labels:
        return Labels(weight_names(self.mdp, self.reward))

    @property
    def space(self) -> ParameterSpace:
        return self.layout.space

    @functools.cached_property
    def parameters(self) -> Labels:
        """The names of θ's entries."""
        names = self.layout.names if self.hierarchy is None else (*self.layout.names, *self.hierarchy.names)
        return Labels.of(Labels(names), len(names), "parameter") if self.mixture is None else self.mixture.names

    @property
    def joint_prior(self) -> JointPrior | Population:
        if self.hierarchy is not None:
            return self.hierarchy.population
        return self.layout.prior if self.mixture is None else self.mixture.prior

    @property
    def sections(self) -> Sections:
        is_believed = self.dynamics is not None and self.dynamics.beliefs is not None
        own = Sections(beliefs=self.space.world) if is_believed else Sections(probabilities=self.space.world)
        if self.shifts is not None:
            own = own._replace(shifts=len(self.shifts.names), walks=self.shifts.n_steps)
        if (mixture := self.mixture) is not None:
            return own._replace(population=len(mixture.names) - len(mixture.layout.names), types=mixture.count)
        if (hierarchy := self.hierarchy) is None:
            return own
        spread = hierarchy.population.hyperprior.size - self.space.size
        return own._replace(population=spread, subjects=self.subjects, varying=hierarchy.varying)

    @property
    def scaled_by(self) -> str | None:
        """The inferred rationality, if there is one, whose product with the weights is what the evidence fixes."""
        name = "alpha" if self.preferences is None or self.demos.n_decisions else "judge_alpha"
        is_linear = not (self.has_own_code or isinstance(self.reward, RewardFunction))
        is_free = self.layout.learned is None and (self.space.held is None or not np.any(self.space.held.values))
        return name if name in self.space.inferred and is_linear and is_free else None

    @of_pooled
    def highest_discount(self) -> float:
        if "discount" not in self.space.inferred:
            return self.mdp.discount
        highest = DISCOUNT.block("discount", self.discount).sample(np.random.default_rng(0), 1).high[0]
        return min(float(highest), limits.MAX_DISCOUNT)

    # Conditions and drift

    @of_pooled
    def shifts(self) -> Shifts | None:
        if not self.conditions:
            return None
        plain, priors = self._plain_layout, priors_apart(self.prior, self._is_of_shifts)[1]
        is_believed = self.dynamics is not None and self.dynamics.beliefs is not None
        return Shifts.of(plain, self.conditions, priors, plain.space.size - plain.space.world * (not is_believed))

    def regimes(self, codes: Codes, generator: np.random.Generator | None = None) -> Regimes:
        assert self.shifts is not None
        return self.shifts.regimes(self.layout, codes, generator)

    def without_conditions(self) -> Self:
        """The pooled model, whose θ is that of one regime."""
        return self.pooled.replace(conditions=(), prior=priors_apart(self.pooled.prior, self._is_of_shifts)[0])

    def _is_of_shifts(self, name: str) -> bool:
        return is_of_shifts(self.conditions, name) and name not in self._weight_names.positions

    # Subjects and types

    @functools.cached_property
    def subjects(self) -> Labels:
        """All who made a decision, a judgement or any other observation."""
        return Labels(dict.fromkeys(name for _, names in self._named_subjects for name in names))

    @property
    def _named_subjects(self) -> list[tuple[str, Labels]]:
        named = [("demonstrations", self.demos.table.subject_labels)] if self.demos.n_decisions else []
        named += [] if self.preferences is None else [("preferences", self.preferences.subjects)]
        return named + [(one.name, one.labels("subject")) for one in self.evidence if len(one)]

    @property
    def subject_of_rows(self) -> Positions:
        """Among `subjects`, of each decision, then each judgement, and then each row of any other evidence."""
        named: list[Any] = [(one.subjects, one.subject) for one in Source.all_of(self.demos, self.preferences)]
        named += [(one.table.get("subject", ()), np.arange(len(one))) for one in self.evidence]
        return np.concatenate(
            [np.array([*map(self.subjects.find, names)], int)[at] if len(names) else 0 * at for names, at in named]
        )

    @functools.cached_property
    def pooled(self) -> Self:
        """The same model, with one set of parameters for all subjects and types."""
        if not (self.types or (len(self.subjects) > 1 if self.vary is None else self.vary)):
            return self
        prior = pooled_priors(*self._priors_apart, self._weight_names) if self.types else self._priors_apart[0]
        return self.replace(prior=prior, vary=(), correlation=None, covariates=None, types=None, type_by=None)

    @property
    def _priors_apart(self) -> tuple[Any, dict[str, Any]]:
        """Those of the pooled model, and those of the population or the types."""
        is_theirs, weights = is_of_types if self.types else is_of_population, self._weight_names.positions
        return priors_apart(
            self.prior, lambda name: is_theirs(name) and not (name in weights or self._is_of_shifts(name))
        )

    @functools.cached_property
    def hierarchy(self) -> Hierarchy | None:
        if self.pooled is self or self.types:
            return None
        Hierarchy.require_subjects(self.subjects, self._named_subjects)
        choices = self.vary, self.correlation, self.covariates, self._priors_apart[1]
        effects = {} if self.shifts is None else self.shifts.effects
        return Hierarchy.of(
            self.layout, self.pooled.sections, self.subjects, *choices, effects, by_state=self.reward is None
        )

    @functools.cached_property
    def mixture(self) -> Mixture | None:
        if self.types is None or self.type_by is None:
            return None
        if self.covariates is not None or (self.type_by == "subject" and len(self.subjects) > 1):
            Hierarchy.require_subjects(self.subjects, self._named_subjects)

        def lay_out(weights: Labels, prior: Any, declared: Declared, copies: Callable[[str], Sequence[str]]) -> Layout:
            layout = self._laid_out(weights, prior, declared)
            return layout if self.shifts is None else self.shifts.added_to(layout, copies)

        prior = priors_apart(self.prior, self._is_of_shifts)[0]
        choices = self.types, self.type_by, self.vary, self.covariates
        mixture = Mixture.of(
            self.layout, lay_out, self.reward_parameters, prior, self._declared, *choices, self.subjects
        )
        require_something_free(mixture.names)
        return mixture

    def require_one_type(self) -> None:
        if self.types:
            example = either("posterior.of_type(1)", "--type 1")
            raise InputError(f"this model has {self.types} types, so choose one first, as in {example}")

    def of_subject(self, name: Any) -> Self:
        """The pooled model, with one subject's evidence alone."""
        label, preferences = self.subjects[self.subjects.position(name, "subject")], self.preferences
        own = preferences.of_subject(label) if preferences is not None and preferences.subjects else preferences
        evidence = tuple(one.where("subject", label) for one in self.evidence)
        return self.pooled.replace(demos=self.demos.of_subject(label), preferences=own, evidence=evidence)

    def columns_of(self, subject: Any = None) -> Int[np.ndarray, " pooled"]:
        """Where in θ a subject's θ of the pooled model is, or the typical one's."""
        self.require_one_type()
        if self.hierarchy is None or subject is None:
            return np.arange(self.space.size)
        return self.hierarchy.population.columns_of(self.subjects.position(subject, "subject"))

    # Tasks

    @functools.cached_property
    def in_tasks(self) -> Self:
        """The pooled model, with one world as a single task."""
        if self.has_tasks or self.pooled is not self:
            return self.pooled if self.has_tasks else self.pooled.in_tasks
        parts = self.mdp, self.demos, self.reward, self.preferences, self.evidence
        return self.replace(**in_common_world(*parts, as_tasks=True))

    @property
    def used(self) -> Positions:
        """The tasks that have data."""
        return used_tasks(self.mdp, self.demos, self.preferences, self.evidence)

    def in_task(self, name: Any = None) -> Self:
        """The pooled model in one task's world, with that task's data alone."""
        self.require_one_type()
        pooled, tasks = self.pooled, self.mdp
        if not self.has_tasks:
            if name is not None:
                raise InputError(f"there is no task {name!r}: this problem has one world, and no tasks")
            return pooled
        if name is not None and tasks.by_goal and tasks.names.find(str(name)) < 0:
            parts = tasks.with_goals([name]), self.demos, self.reward, self.preferences, self.evidence
            return pooled.replace(**in_common_world(*parts) | {"given": self.given}).in_task(name)
        return pooled.on(Glued.alone(tasks, tasks.position(name)))

    @of_pooled
    def in_one_world(self) -> Self:
        """The pooled model, with the tasks that have data glued."""
        if not self.has_tasks:
            return self
        return self.on(Glued.of(self.mdp, self.used if len(self.used) else self.mdp.pairs.task[-1:].clip(0)))

    def on(self, glued: Glued, demos: Demonstrations | None = None, twin: Positions | None = None) -> Self:
        """The pooled model in `glued`'s world, with its data there. A task's may be moved to its `twin`."""
        reward: Features | RewardFunction | None = None
        if isinstance(self.reward, TaskTable):
            reward = self.payments.features_in(glued)
        elif self.reward is not None or glued.mdp.states != self.mdp.states:
            reward = Gathered(self.reward_map, self.payments.rows_in(glued), self.reward_parameters)
        present = self.mdp.names.to_array()[np.unique(glued.places.task)]
        return self.pooled.replace(
            **dict.fromkeys(("mdp", "given"), glued.mdp),
            glued=glued,
            reward=reward,
            demos=self.demos.on(glued, twin) if demos is None else demos,
            preferences=self.preferences and self.preferences.on(glued, twin),
            evidence=tuple(one.where("task", *present) for one in self.evidence),
            dynamics=self.dynamics and self.dynamics.at(glued.outcomes),
        )

    # The likelihood, in one world

    @of_pooled
    def decisions(self) -> Demonstrations:
        """The demonstrations in `mdp.unrolled`."""
        return self.demos if self.has_tasks else self.demos.unrolled(self.mdp)

    @property
    def kernel(self) -> Kernel:
        return self.mdp.unrolled.kernel_for(self.highest_discount)

    @of_pooled
    def places(self) -> Places:
        return Places(self.mdp, self.glued)

    @of_pooled
    def plain_likelihood(self) -> WorldLikelihood:
        return self.likelihood_through(self.expert.form)

    def likelihood_through(self, agent: Agent | None) -> WorldLikelihood:
        mdp, dynamics, on_moves = self.mdp, self.dynamics, self.by_transition
        has_decisions = self.demos.n_decisions or (self.preferences is None and not any(self.evidence))
        evidence = self.observations_of(self.demos if has_decisions else None, self.preferences, self.evidence)
        kernel = self.kernel if dynamics is None else numbered_kernel(mdp, self.highest_discount)
        likelihood = WorldLikelihood(
            self.space,
            kernel,
            self.reward_map if mdp.horizon is None else AtEveryStep(self.reward_map, int(mdp.horizon)),
            tuple(kind.padded() if isinstance(kind, Judgements) else kind for kind in evidence),
            float(max(len(mdp.transitions.state) * (mdp.horizon or 1), 3 * mdp.unrolled.legal.sum())),
            solve_sweeps(self.kernel, self.highest_discount),
            self.reward_on,
            self.expert.soft,
            agent,
            None if agent is None else self.places,
            probabilities=None if dynamics is None else dynamics.probabilities,
            move_rewards=None if on_moves is None else MoveRewards.of(mdp, on_moves),
        )
        if not (mdp.may_not_end and likelihood.plans):
            return likelihood
        visited = self.visited_in(self.demos, self.preferences, self.evidence)
        return dataclasses.replace(likelihood, reached=mdp.reached_from(visited))

    def observations_of(
        self, demos: Demonstrations | None, preferences: Preferences | None = None, evidence: tuple[Evidence, ...] = ()
    ) -> tuple[Observations, ...]:
        """Any data in this world, as this model's likelihood reads them. Decisions come first."""
        kinds: tuple[Observations, ...] = ()
        moves_inform = self.dynamics is not None and self.dynamics.are_true
        if demos is not None:
            decisions = self.decisions if demos is self.demos else demos.unrolled(self.mdp)
            if not self.expert.is_stationary:
                kinds += (self.sequences_of(decisions)[0],)
            elif "repeat" in self.space and demos.n_decisions:
                kinds += habit_evidence(decisions, are_inferred=moves_inform)[0]
            else:
                kinds += (Choices.of(self.mdp.unrolled, decisions),)
                kinds += (
                    () if decisions.moves is None else (UnseenActions.of(decisions.moves, are_inferred=moves_inform),)
                )
            kinds += (ObservedMoves.of(demos),) if moves_inform else ()
        if preferences is not None:
            paid = self.reward_on if self.by_transition is None else "move"
            kinds += (JUDGES[self.judge].of(self.mdp, preferences, paid),)
        return kinds + tuple(one.observations(self.places) for one in evidence if len(one))

    def sequences_of(self, decisions: Demonstrations) -> tuple[Sequences, Positions]:
        facts = {"shows_moves": self._shows_moves and shows_moves(decisions)}
        return Sequences.of(self.expert, decisions, **facts, world_pays=self.world_pays)

    @property
    def world_pays(self) -> bool:
        """Whether the reward has anything but the weights of outcomes."""
        return len(self.reward_parameters) > len(self.expert.weighed)

    @of_pooled
    def _shows_moves(self) -> bool:
        return shows_moves(self.decisions)

    @property
    def by_transition(self) -> Float[np.ndarray, "transitions features"] | None:
        """Features on transitions, where their expectations are not enough."""
        is_needed = self.dynamics is not None or self.preferences is not None or self.expert.remembers
        return self.reward.by_transition if is_needed and isinstance(self.reward, Features) else None

    def visited_in(
        self, demos: Demonstrations, preferences: Preferences | None, evidence: tuple[Evidence, ...] = ()
    ) -> Bool[np.ndarray, " states"]:
        """The states at which these data depend on the values."""
        visited = (demos.visits > 0) & self.expert.plans
        if preferences is not None and JUDGES[self.judge].reads:
            visited[preferences.segments.state] = True
        for one in (one for one in evidence if one.plans and len(one)):
            for name in one.states:
                visited[one.observations(self.places).rows[name] % len(visited)] = True
        return visited


def require_something_free(names: Labels) -> None:
    if not names:
        raise InputError("every parameter is fixed, so there is nothing to infer; give one a prior")


def weight_names(mdp: Any, reward: Any) -> Labels:
    return mdp.states if reward is None else getattr(reward, "names", None) or getattr(reward, "columns", Labels())
