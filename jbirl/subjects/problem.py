"""A problem whose parameters differ by subject."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, ScalarLike

from jbirl.digest import digest
from jbirl.errors import InputError
from jbirl.labels import Labels, as_label, counted
from jbirl.model.likelihood import Likelihood
from jbirl.model.parameters import Sections
from jbirl.model.problem import Parameters, Problem, names_to_vary
from jbirl.subjects.covariates import Covariates, Design, require_covariates
from jbirl.subjects.hierarchy import hierarchy_of

NAMES_SHOWN = 8


@jax.tree_util.register_static
class SubjectProblem(Problem):
    """What `Problem` makes of subjects. Its world, its evidence and its `space` are those of the `pooled` problem."""

    def __new__(cls, *_: Any, **__: Any) -> SubjectProblem:
        return object.__new__(cls)

    def __init__(
        self,
        mdp: Any,
        demos: Any = None,
        *,
        prior: Any = None,
        vary: Any = None,
        population: str | None = None,
        covariates: Covariates | None = None,
        **model: Any,
    ) -> None:
        require_covariates(covariates)
        of_reward, of_population = _priors_apart(prior, mdp, model.get("reward"))
        self._pooled = pooled = Problem(mdp, demos, prior=of_reward, vary="none", **model)
        shared = "mdp demos decisions preferences judge judge_alpha dynamics expert discount settings space reward"
        for name in (*shared.split(), "reward_map", "reward_parameters", "reward_on", "subjects"):
            setattr(self, name, getattr(pooled, name))
        self._require_subjects()
        self.prior = {**of_population, **_as_mapping(pooled.prior)} if of_population else pooled.prior
        self.covariates, self._choices = (
            covariates,
            {"vary": None if vary is None else names_to_vary(vary), "population": population},
        )
        self._design = design = Design([], np.zeros((len(self.subjects), 0)))
        if covariates is not None:
            self._design = covariates.design(self.subjects)
            design = self._design._replace(values=self._design.values[covariates.rows_of(self.subjects)])
        self.population, self.varying, names = hierarchy_of(pooled, *self._choices.values(), design, of_population)  # type: ignore[call-arg, arg-type]
        own = (f"{name}[{subject}]" for subject in self.subjects for name in self.varying)
        self.parameters = Labels([*pooled.parameters, *names, *own])
        self.joint_prior = self.population  # type: ignore[assignment]

    def _require_subjects(self) -> None:
        if len(self.subjects) < 2:
            raise InputError(
                f"parameters vary between subjects, and the data name {counted(len(self.subjects), 'subject')}; "
                "add a column 'subject'"
            )
        lacking = {"demonstrations": self.demos.n_decisions and self.demos.subjects is None}
        lacking["preferences"] = self.preferences is not None and not self.preferences.subjects
        for kind in filter(lacking.get, lacking):
            raise InputError(
                f"the {kind} name no subject, though the other evidence does; "
                "add a column 'subject', or pool all with vary=\"none\""
            )

    @property
    def pooled(self) -> Problem:
        return self._pooled

    @property
    def model(self) -> dict[str, Any]:
        return super().model | self._choices | {"covariates": self.covariates}

    @property
    def _world(self) -> Any:
        return self.pooled._world

    @property
    def sections(self) -> Sections:
        spread = self.population.head.size - self.space.size
        return self.pooled.sections._replace(population=spread, subjects=self.subjects, varying=self.varying)

    def in_task(self, name: Any = None) -> Problem:
        """The typical subject's problem in one task."""
        return self.pooled.in_task(name)

    @property
    def has_map(self) -> bool:
        return self.pooled.has_map

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        from jbirl.subjects.likelihood import SubjectLikelihood

        return SubjectLikelihood.of(self.pooled, self.population)

    def _likelihood_for(self, lapse: ScalarLike | None, discount: ScalarLike | None) -> Likelihood:
        if lapse is not None or discount is not None:
            raise InputError("with subjects, another lapse rate or discount needs another Problem")
        return self.likelihood

    def columns_of(self, subject: Any = None) -> Int[np.ndarray, " pooled"]:
        columns = super().columns_of()
        if subject is not None:
            first = self.population.head.size + self.subjects.position(subject, "subject") * len(self.varying)
            columns[self.population.varying] = first + np.arange(len(self.varying))
        return columns

    def theta_of(self, theta: Parameters, subject: Any = None) -> Any:
        """A subject's θ of the pooled problem, or the typical one's."""
        vector = jnp.asarray(theta) if isinstance(theta, jax.Array) else np.array(theta, float)
        if vector.shape != (len(self.parameters),):
            raise InputError(f"expected {len(self.parameters)} parameters, got the shape {vector.shape}")
        return vector[self.columns_of(subject)]

    def reward_of(self, theta: Parameters) -> Any:
        """The typical subject's."""
        return self.pooled.reward_of(self.theta_of(theta))

    def expert_policy(self, theta: Parameters) -> Any:
        """The typical subject's."""
        return self.pooled.expert_policy(self.theta_of(theta))

    def pointwise_log_likelihood(self, theta: Parameters) -> Any:
        """Each subject's in turn."""
        parts = [self.of_subject(name).pointwise_log_likelihood(self.theta_of(theta, name)) for name in self.subjects]
        return (jnp if isinstance(parts[0], jax.Array) else np).concatenate(parts)

    def newcomers(
        self, draws: Float[np.ndarray, "draws parameters"], name: Any, seed: int
    ) -> Float[np.ndarray, "draws pooled"]:
        generator, population = np.random.default_rng(seed), self.population
        design = np.asarray(population.design)[generator.integers(len(self.subjects), size=len(draws))]
        if (
            self.covariates is not None
            and name is not None
            and (row := self.covariates.subjects.find(as_label(name))) >= 0
        ):
            design[:] = self._design.values[row]
            if np.isnan(design).any():
                cause = "has an empty covariate, or is in a group that no fitted subject is in"
                raise InputError(f"subject {as_label(name)!r} {cause}")
        theta = draws[:, : self.space.size].astype(float)
        theta[:, population.varying] = population.members(
            generator, population.split(draws.T.astype(float))[0], design.T[None]
        )[:, 0].T
        return theta

    def describe(self) -> dict[str, str]:
        varying = (
            ", ".join(self.varying) if len(self.varying) <= NAMES_SHOWN else counted(len(self.varying), "parameter")
        )
        kind = "correlated" if self.population.correlated else "independent"
        subjects = f"each with their own {varying}" + f" ({kind})" * (len(self.varying) > 1)
        if self.covariates is not None:
            subjects += f", shifted by {self.covariates.describe(self.subjects)}"
        return super().describe() | {"Subjects": subjects}

    @property
    def _reward_fingerprint(self) -> str:
        return self.pooled._reward_fingerprint

    @property
    def fingerprint(self) -> dict[str, str]:
        population, judged = self.population, self.preferences
        who = [self.demos.sequence_fingerprint, *(self.demos.subjects or ())]
        who += [] if judged is None else [judged.subjects, judged.judged.subject]
        form = self.varying, population.correlated, self._design.names, np.float32(population.design)
        return super().fingerprint | {"subjects": digest(*who), "population": digest(*form)}


def _as_mapping(prior: Any) -> Mapping[Any, Any]:
    return prior if isinstance(prior, Mapping) else {None: prior}


def _priors_apart(prior: Any, mdp: Any, reward: Any) -> tuple[Any, dict[str, Any]]:
    """Those of the reward's parameters, and those that name a part of the population."""
    if not isinstance(prior, Mapping):
        return prior, {}
    weights = set(
        getattr(mdp, "states", ())
        if reward is None
        else getattr(reward, "names", None) or getattr(reward, "columns", ())
    )
    labels = {name: as_label(name) for name in prior if name is not None}
    others = {
        name
        for name, label in labels.items()
        if label not in weights and (label.startswith(("sd(", "cor(")) or ":" in label)
    }
    return {name: one for name, one in prior.items() if name not in others} or None, {
        labels[name]: prior[name] for name in labels if name in others
    }
