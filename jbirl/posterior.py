"""The result of sampling."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.version import __version__
from jbirl.core.wording import either
from jbirl.inference.checkpoint import Checkpoint
from jbirl.inference.diagnostics import MAX_R_HAT, MIN_TAIL_ESS, Diagnostics, diagnose
from jbirl.model.dynamics import move_labels
from jbirl.model.memberships import assessed, has_surplus_type, of_drawn_type, unit_labels
from jbirl.model.observed_moves import observed_moves
from jbirl.model.parameters.space import Sections
from jbirl.model.regimes import drifting_values
from jbirl.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

NOTABLE_DIVERGENCE = 0.01
MAX_PROBABILITIES = 2**25
# Memberships are averaged over as many draws as take so many multiplications, or else over the least.
MEMBERSHIP_WORK, MIN_DRAWS = 2e9, 256
PRIOR_DRAWS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws of θ, with the evidence on whether they converged."""

    parameters: Labels
    """The reward's parameters, those in `expert_parameters`, and then any `sections`."""
    expert_parameters: tuple[str, ...]
    diagnostics: Diagnostics
    target_ess: float
    prior_sd: Float[np.ndarray, " parameters"]
    checkpoint: Checkpoint
    """The draws, the settings and the end state of the chains, from which `sample` can go on."""
    problem: Problem | None
    """None for a run with a custom prior or reward function that was loaded without its problem."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time that this call of `sample` spent on compilation, warm-up, sampling and diagnostics."""
    command: str | None = None
    """The command line that made the run, if one did."""
    sections: Sections = field(default_factory=Sections)
    version: str | None = __version__
    """Of the jbirl that made the latest draws. None for runs from before 0.3, which did not record it."""
    own_agent: str | None = None
    """The name of the user's agent, if the run was loaded without it."""

    def part(self, name: str) -> slice:
        """Where the `reward`, the `settings` or one of the later `sections` is in a draw."""
        return self.sections.slices(len(self.parameters), len(self.expert_parameters))[name]

    @property
    def summarised(self) -> Int[np.ndarray, " rows"]:
        """The parameters that `summary` lists: all but the walks, the probabilities and each subject's own."""
        return np.r_[: self.part("shifts").stop, self.part("beliefs"), self.part("population")]

    @property
    def subject_draws(self) -> Float[np.ndarray, "chains draws subjects varying"]:
        shape = len(self.sections.subjects), len(self.sections.varying)
        return self.draws[..., self.part("subjects")].reshape(*self.draws.shape[:2], *shape)

    @property
    def draws(self) -> Float[np.ndarray, "chains draws parameters"]:
        return self.checkpoint.draws

    @property
    def flat_draws(self) -> Float[np.ndarray, "samples parameters"]:
        return self.draws.reshape(-1, len(self.parameters))

    @property
    def converged(self) -> bool:
        counters = self.checkpoint.counters
        return self.diagnostics.shortfall(self.target_ess) <= 1 and not (counters.phases or counters.several_modes)

    @functools.cached_property
    def mean(self) -> Float[np.ndarray, " parameters"]:
        return self.flat_draws.mean(axis=0, dtype=float)

    @functools.cached_property
    def sd(self) -> Float[np.ndarray, " parameters"]:
        squares = sum(np.square(chain - self.mean).sum(axis=0) for chain in self.draws)
        return np.sqrt(squares / max(len(self.flat_draws) - 1, 1))

    def quantiles(self, *levels: float) -> Float[np.ndarray, "levels parameters"]:
        flat = self.flat_draws
        place = np.array(levels) * (len(flat) - 1)
        below, above = np.floor(place).astype(int), np.ceil(place).astype(int)
        parts = []
        # A vectorised sort is several times faster than the selection in `np.quantile`.
        for first in range(0, flat.shape[1], 16):
            ordered = np.sort(np.ascontiguousarray(flat[:, first : first + 16].T))
            parts.append(ordered[:, below] + (place - below) * (ordered[:, above] - ordered[:, below]))
        return np.concatenate(parts).T

    @functools.cached_property
    def interval(self) -> Float[np.ndarray, "2 parameters"]:
        """The ends of each parameter's central 90% interval."""
        return self.quantiles(0.05, 0.95)

    def summary(self) -> pd.DataFrame:
        """A row for each parameter, or with subjects the population's. Every row of an unconverged run says so."""
        import pandas as pd

        return self._table(self.summarised, pd.Index(self.parameters.to_array()[self.summarised], name="parameter"))

    def by_subject(self) -> pd.DataFrame:
        """The columns of `summary` for each subject's own parameters."""
        import pandas as pd

        if not self.sections.subjects:
            raise InputError("no parameter of this run differs by subject")
        names = list(self.sections.subjects), list(self.sections.varying)
        return self._table(self.part("subjects"), pd.MultiIndex.from_product(names, names=["subject", "parameter"]))

    def by_time(self) -> pd.DataFrame:
        """The columns of `summary` for each parameter that drifts, at each time.

        It is the typical subject's, or each type's, with any conditions at their first level or their mean.
        """
        import pandas as pd

        problem = self.require_problem()
        if not self.sections.walks:
            raise InputError("no parameter of this run drifts")
        index, values = drifting_values(problem, self.flat_draws)
        draws, prior = values.reshape(*self.draws.shape[:2], -1), problem.joint_prior.sample([0], PRIOR_DRAWS).draws
        own = dataclasses.replace(self, parameters=Labels(map(str, index)), checkpoint=self._with_draws(draws))
        own = dataclasses.replace(own, diagnostics=diagnose(draws), prior_sd=drifting_values(problem, prior)[1].std(0))
        table = own._table(slice(None), pd.MultiIndex.from_tuples(index, names=["time", "parameter"]))
        return self._marked(table.drop(columns="warning", errors="ignore"))

    def memberships(self) -> pd.DataFrame:
        """The `probability` that each subject, episode or decision is of each `type`, given all the data."""
        return self._memberships.copy()

    @functools.cached_property
    def _memberships(self) -> pd.DataFrame:
        import pandas as pd

        problem, count = self.require_problem(), self.sections.types
        if not count:
            raise InputError("this run has no types")
        likelihood: Any = problem.likelihood
        draws = self.flat_draws[:: math.ceil(len(self.flat_draws) / max(MIN_DRAWS, MEMBERSHIP_WORK / likelihood.cost))]
        chances: Any = sum(some.sum(axis=0) for _, some in assessed(likelihood, draws)) / len(draws)
        columns = {name: labels.repeat(count) for name, labels in unit_labels(problem).items()}
        columns |= {"type": np.tile(np.arange(1, count + 1), len(chances)), "probability": chances.ravel()}
        return self._marked(pd.DataFrame(columns))

    @functools.cached_property
    def has_surplus_type(self) -> bool:
        """Whether two of its types could be merged at no loss. Of an unconverged run, the highest chains are asked."""
        if not self.sections.types or self.problem is None or "lp" not in self.checkpoint.stats:
            return False
        highest = np.argsort(-self.checkpoint.stats["lp"].mean(axis=1))[: math.ceil(len(self.draws) / 4)]
        draws = self.flat_draws if self.converged else self.draws[highest].reshape(-1, len(self.parameters))
        likelihood: Any = self.problem.likelihood
        return has_surplus_type(likelihood, draws[:: math.ceil(len(draws) / MIN_DRAWS)])

    def inferred_transitions(self) -> pd.DataFrame:
        """The mean, sd and 90% interval of each transition's probability, and how often it was seen.

        With subjects it is the typical one's probability.
        """
        import pandas as pd

        problem = self.require_problem()
        if problem.dynamics is None:
            raise InputError("this run inferred no probabilities")
        draws, table = (
            self.flat_draws[:, self.part("beliefs").start : self.part("probabilities").stop],
            pd.DataFrame(move_labels(problem.mdp)),
        )
        found = problem.dynamics.on_host(draws[:: math.ceil(len(draws) * len(table) / MAX_PROBABILITIES)])
        q05, q95 = np.quantile(found, [0.05, 0.95], axis=0)
        table, (made, taken) = table.assign(mean=found.mean(axis=0), sd=found.std(axis=0)), observed_moves(problem)
        share = np.where(taken > 0, made / np.maximum(taken, 1), np.nan)
        return self._marked(table.assign(q05=q05, q95=q95, observed=made, observed_share=share))

    def _table(self, rows: Any, index: pd.Index) -> pd.DataFrame:
        import pandas as pd

        columns = {"mean": self.mean, "sd": self.sd, "q05": self.interval[0], "q95": self.interval[1]}
        columns |= {"prior_sd": self.prior_sd, **self.diagnostics._asdict()}
        return self._marked(pd.DataFrame({name: column[rows] for name, column in columns.items()}, index))

    def _marked(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if self.converged else table.assign(warning="NOT CONVERGED")

    def verdict(self) -> str:
        """Whether the run converged, and on what evidence, in plain words."""
        chains, length, _ = self.draws.shape
        size = f"{chains} chains of {length:,} draws"
        bulk, tail, r_hat = self.diagnostics
        if self.checkpoint.counters.phases:
            return "NOT CONVERGED: the time ran out in warm-up, which resuming goes on with."
        if self.checkpoint.counters.several_modes:
            worst, levels = np.nan_to_num(r_hat).argmax(), np.nanmean(self.checkpoint.stats["lp"], axis=1)
            where, value = self.parameters[worst], self.draws[levels.argmax(), :, worst].mean()
            return (
                f"NOT CONVERGED after {size}: the posterior has several modes, and no chain crosses between them. "
                f"They differ most in {where!r}, which is about {value:.3g} "
                f"in the highest. Its log density is {np.ptp(levels):.1f} above that of the lowest."
            )
        if np.isnan(self.diagnostics).any():
            return f"NOT CONVERGED after {size}: there are too few draws to judge, or a chain never moved."
        if self.converged:
            return (
                f"Converged with {size}: every parameter has R-hat at most {r_hat.max():.4f}, "
                f"bulk ESS at least {bulk.min():,.0f} and tail ESS at least {tail.min():,.0f}."
            )
        faults = []
        if r_hat.max() > MAX_R_HAT:
            faults.append(f"R-hat is {r_hat.max():.4f} for {self.parameters[r_hat.argmax()]!r}, above {MAX_R_HAT}")
        for kind, ess, target in (("bulk", bulk, self.target_ess), ("tail", tail, MIN_TAIL_ESS)):
            if ess.min() < target:
                faults.append(
                    f"{kind} ESS is {ess.min():,.0f} for {self.parameters[ess.argmin()]!r}, below {target:,.0f}"
                )
        return f"NOT CONVERGED after {size}: {'; '.join(faults)}."

    def cautions(self) -> list[str]:
        """What happened in the run that the convergence rule does not look at."""
        counters, chains = self.checkpoint.counters, len(self.draws)
        cautions = [self._on_surplus()] if self.has_surplus_type else []
        if (share := counters.divergences / max(1, chains * counters.sampled)) > NOTABLE_DIVERGENCE:
            cautions.append(
                f"{share:.1%} of the proposals diverged and were rejected: the posterior has sharp walls, "
                "or places where the reward is not finite. Compare with another sampler."
            )
        if counters.temperings and self.converged:
            cautions.append("Tempering from the prior looked for separate modes, in groups that shared no chain.")
        if counters.has_jumps and self.converged:
            cautions.append(
                "Some chains settled apart, so jumps between them were added. The posterior may have several modes, "
                "which its means and sds would hide: look at the marginals."
            )
        if counters.may_share_ancestors:
            cautions.append(
                f"Warm-up replaced {counters.restarts} of these chains by copies of any others, so their agreement is "
                "weak evidence. Resume the run to check it with independent chains."
            )
        elif counters.restarts and not self.sections.types:
            # With types it is usual, since each group of chains leaves false modes behind.
            cautions.append(f"Chains stuck far below their group were restarted in warm-up: {counters.restarts}.")
        return cautions

    def _on_surplus(self) -> str:
        count = self.sections.types
        return (
            f"There are more types than the data supports: merging two of the {count} explains it as well, so their "
            f"estimates mean little. Fit {either(f'types={count - 1}', f'--types {count - 1}')} too, and rank the "
            f"runs with {either('jbirl.compare', '`jbirl compare`')}."
        )

    def require_converged(self) -> None:
        if not self.converged:
            raise NotConvergedError(self)

    def require_problem(self) -> Problem:
        if self.problem is None and self.own_agent is not None:
            how = either(f"expert={self.own_agent}", f"--expert FILE.py:{self.own_agent}")
            raise InputError(f"this run's agent is your own, and its code is not saved; name it again with {how}")
        if self.problem is None:
            raise InputError(
                "this run has a custom prior, reward function or evidence, so only its draws were loaded; "
                "pass its Problem again, as in jbirl.load_run(folder, problem)"
            )
        return self.problem

    def in_task(self, name: Any = None) -> Posterior:
        """The same draws with one task's world, in which to decide or to ask. An only task needs no name."""
        return dataclasses.replace(self, problem=self.require_problem().in_task(name))

    def of_type(self, number: int) -> Posterior:
        """One type's draws, as a run of the pooled model. Types are numbered from 1."""
        problem = self.require_problem()
        if problem.mixture is None:
            raise InputError("this run has no types")
        if number not in range(1, problem.mixture.count + 1):
            raise InputError(f"there is no type {number!r}: this run's are 1 to {problem.mixture.count}")
        return self._derived(problem.pooled, problem.mixture.chances.by_type(self.flat_draws.T)[:, number - 1].T)

    def given(self, values: Mapping[str, Any]) -> Posterior:
        """The draws at these values of the conditions and times, as a run of the model without any.

        A column that is left out is at its first level, its mean or its first time. Subjects are the typical one.
        """
        own = self.of_subject() if self.sections.subjects else self
        (problem := own.require_problem()).require_one_type()
        draws, shifts = problem.shifted(own.flat_draws, values), np.r_[own.part("shifts"), own.part("walks")]
        return own._derived(problem.without_conditions(), np.delete(draws, shifts, axis=1)) if len(shifts) else own

    def _derived(self, problem: Problem, draws: Float[np.ndarray, "samples others"]) -> Posterior:
        """A run of another model, each of whose parameters is given this run's worst diagnostics."""
        (bulk, tail, r_hat), ones = self.diagnostics, np.ones(len(problem.parameters))
        return dataclasses.replace(
            self,
            parameters=problem.parameters,
            expert_parameters=problem.expert_parameters,
            diagnostics=Diagnostics(bulk.min() * ones, tail.min() * ones, r_hat.max() * ones),
            prior_sd=problem.joint_prior.survey().sd,
            checkpoint=self._with_draws(draws.reshape(*self.draws.shape[:2], -1)),
            problem=problem,
            sections=problem.sections,
        )

    def _with_draws(self, draws: Float[np.ndarray, "chains draws others"]) -> Checkpoint:
        return dataclasses.replace(self.checkpoint, draws=draws)

    def of_subject(self, name: Any = None) -> Posterior:
        """One subject's draws and evidence, as a run of the pooled model. With no name, the typical one's draws.

        With types, the subject's is drawn under each draw, or with no name that of someone new.
        """
        problem = self.require_problem()
        own = problem.pooled if name is None else problem.of_subject(name)
        if problem.mixture is not None:
            return self._derived(own, of_drawn_type(problem, problem.likelihood, self.flat_draws, name))
        columns = problem.columns_of(name)
        if not self.sections.subjects:
            return dataclasses.replace(self, problem=own)
        self.require_converged()
        return dataclasses.replace(
            self,
            parameters=own.parameters,
            diagnostics=Diagnostics(*(part[columns] for part in self.diagnostics)),
            prior_sd=self.prior_sd[columns],
            checkpoint=self._with_draws(self.draws[..., columns]),
            problem=own,
            sections=own.sections,
        )

    def of_new_subject(self, name: Any = None, *, seed: int = 0) -> Posterior:
        """As `of_subject`, with a new member of the population drawn under each draw.

        It has the covariates that are listed for `name`, or else those of a fitted subject chosen at random.
        """
        typical, problem = self.of_subject(), self.require_problem()
        if problem.mixture is not None:
            return self._derived(problem.pooled, of_drawn_type(problem, None, self.flat_draws, name, seed))
        if problem.hierarchy is None:
            return typical
        draws = problem.hierarchy.newcomers(self.flat_draws, name, seed).reshape(typical.draws.shape)
        return dataclasses.replace(typical, checkpoint=self._with_draws(draws))

    def __repr__(self) -> str:
        return f"Posterior({len(self.parameters)} parameters. {self.verdict()})"


class NotConvergedError(RuntimeError):
    """The draws cannot be trusted. They are in `posterior`, from which `sample(..., resume=)` can go on."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        super().__init__(f"{posterior.verdict()} {self.advice('sample(..., resume=posterior, max_draws={})')}")

    def __reduce__(self) -> tuple[type, tuple[Posterior]]:
        return type(self), (self.posterior,)

    def advice(self, how_to_extend: str) -> str:
        """What to try. `how_to_extend` has a place for a number of draws."""
        posterior = self.posterior
        if posterior.has_surplus_type:
            return posterior.cautions()[0]
        if posterior.checkpoint.counters.several_modes:
            return (
                "Fit each mode on its own, under a prior that rules the others out, or add data that tell them apart."
            )
        shortfall = posterior.diagnostics.shortfall(posterior.target_ess)
        suggested = int(max(2000, posterior.checkpoint.counters.sampled * np.clip(2 * shortfall, 2, 20)))
        sampler = "" if posterior.checkpoint.settings.sampler == "hmc" else "the hmc sampler, "
        alpha = " or a fixed alpha" * ("alpha" in posterior.parameters)
        remedies = f"{sampler}a narrower prior{alpha}"
        return f"Extend it: {how_to_extend.format(suggested)}. If R-hat does not fall, try {remedies}."
