"""`sample`: the one way into every sampler. From here on, inference sees a model only as a `Target`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jbirl.core.errors import InputError
from jbirl.core.tracing import key_words
from jbirl.inference import resources
from jbirl.inference.checkpoint import Checkpoint, Settings
from jbirl.inference.hmc import HMC
from jbirl.inference.nuts import NUTS
from jbirl.inference.policywalk import PolicyWalk
from jbirl.inference.progress import Progress, progress_display
from jbirl.inference.run import Limits, Run
from jbirl.inference.sampler import Sampler
from jbirl.inference.target import Target
from jbirl.inference.warmup import explorers_for
from jbirl.model.possible import require_possible
from jbirl.paths import needs_float64, targets_of
from jbirl.posterior import Posterior
from jbirl.problem import Problem

SAMPLERS: dict[str, Sampler] = {sampler.name: sampler for sampler in (HMC(), NUTS(), PolicyWalk())}
# A second mode that chains visit now and then can take this many times the draws of any healthy run.
REPRIEVE = 5
PILOT_DRAWS, PILOT_DECISIONS = 16, 5000


def sample(
    key: PRNGKeyArray,
    problem: Problem,
    sampler: Sampler | None = None,
    *,
    ess: float = 1000,
    chains: int | None = None,
    max_draws: int | None = None,
    max_seconds: float | None = None,
    draw_memory_mb: float | None = None,
    resume: Posterior | Checkpoint | None = None,
    warm_start: Posterior | None = None,
    on_checkpoint: Callable[[Checkpoint], None] | None = None,
    progress: bool = True,
    allow_unconverged: bool = False,
) -> Posterior:
    """Draw from the posterior until the chains agree and every parameter has a bulk ESS of `ess`.

    If `max_draws` a chain or `max_seconds` after compilation come first, or the chains stay in separate modes, it
    raises `NotConvergedError`, unless `allow_unconverged`. By default a run that is nearly there goes on for longer.
    Draws are thinned to stay within `draw_memory_mb`.
    `resume` goes on with a run of the same problem and key, and `on_checkpoint` is given something to resume from
    every few seconds. `warm_start` begins from the chains and tuning of a run on the same model with other
    demonstrations.
    """
    if isinstance(sampler, type) or not hasattr(sampler := sampler or HMC(), "step"):
        raise InputError(f"the sampler must be one such as jbirl.NUTS(), got {sampler!r}")
    seed = key_words(key).tolist()
    earlier = resume.checkpoint if isinstance(resume, Posterior) else resume
    warm = None if warm_start is None else warm_start.checkpoint
    _check_options(ess, chains, max_draws, max_seconds, draw_memory_mb)
    require_possible(problem)
    with progress_display(progress) as display:
        precision = "float64" if needs_float64(problem) else "float32"
        targets = targets_of(problem, follows_gradients=sampler.follows_gradients)
        sampler_for = _own_or(sampler)
        if chains is None and (before := earlier or warm) is not None:
            chains = before.settings.chains
        elif chains is None:
            chains = resources.default_chains(targets[0], ess, jax.default_backend(), jax.device_count())
        settings = Settings(sampler.name, seed, int(chains), precision, problem.fingerprint)
        if earlier is not None:
            earlier.settings.require_same(settings)
            settings = earlier.settings
        elif warm_start is not None:
            _require_same_model(warm_start, problem, settings)
        limits = Limits(
            ess,
            max_draws
            or math.ceil(
                sampler_for(targets[0]).draws_an_effective_sample * max(resources.MIN_ESS_PER_CHAIN, ess / chains)
            ),
            math.inf if max_seconds is None else max_seconds,
            draw_memory_mb or resources.DRAW_MEMORY_MB,
            1 if max_draws else REPRIEVE,
        )
        starts = None
        if not (earlier or warm) and getattr(targets[0], "needs_pilot", False):
            with display.within("The subjects pooled, as a start"):
                pilot = _pilot_of(problem)
                pooled = _pilot_draws(pilot, seed, explorers_for(chains), display)
            starts = targets[0].starts_near(seed, pooled, len(pilot.subjects))  # type: ignore[attr-defined]
        with jax.enable_x64(settings.precision == "float64"):
            run = Run(targets, problem.parameters, sampler_for, settings, limits, on_checkpoint, display)
            run.begin(earlier, warm, starts)
            checkpoint, diagnostics = run.finish()
    prior_sd = problem.joint_prior.survey().sd
    results = diagnostics, ess, prior_sd, checkpoint, problem, run.seconds
    posterior = Posterior(problem.parameters, problem.expert_parameters, *results, sections=problem.sections)
    if not allow_unconverged:
        posterior.require_converged()
    return posterior


def _own_or(sampler: Sampler) -> Callable[[Target], Sampler]:
    """The default gives way to a target's own."""
    return lambda target: (isinstance(sampler, HMC) and target.own_sampler) or sampler


def _pilot_of(problem: Problem) -> Problem:
    """The subjects pooled. Where decisions cannot be counted, and so each has a cost, a few subjects are enough."""
    pooled, table = problem.pooled, problem.demos.table
    if problem.expert.is_stationary or problem.conditions or problem.preferences is not None or problem.evidence:
        return pooled
    order = np.random.default_rng(0).permutation(table.subject.max() + 1)
    chosen = order[: 1 + np.searchsorted(np.bincount(table.subject)[order].cumsum(), PILOT_DECISIONS)]
    return pooled.replace(demos=problem.demos.among(np.flatnonzero(np.isin(table.subject, chosen))))


def _pilot_draws(problem: Problem, seed: list[int], chains: int, display: Progress) -> np.ndarray:
    settings = Settings(HMC.name, seed, chains, "float64" if needs_float64(problem) else "float32", {})
    limits = Limits(1, PILOT_DRAWS, math.inf, resources.DRAW_MEMORY_MB)
    with jax.enable_x64(settings.precision == "float64"):
        run = Run(
            targets_of(problem, follows_gradients=True),
            problem.parameters,
            _own_or(HMC()),
            settings,
            limits,
            None,
            display,
        )
        run.begin(None, None)
        return run.finish()[0].draws


def _check_options(
    ess: float, chains: int | None, max_draws: int | None, max_seconds: float | None, draw_memory_mb: float | None
) -> None:
    if not 0 < ess < math.inf:
        raise InputError(f"the ESS to reach must be a positive number, got {ess}")
    for name, count in (("chains", chains), ("max_draws", max_draws)):
        if count is not None and not isinstance(count, numbers.Integral):
            raise InputError(f"{name} must be a whole number, got {count!r}")
    if chains is not None and chains < 2:
        raise InputError(f"checking convergence takes at least 2 chains, got {chains}")
    if max_draws is not None and max_draws < 1:
        raise InputError(f"the most draws a chain must be at least 1, got {max_draws}")
    if draw_memory_mb is not None and not 0 < draw_memory_mb < math.inf:
        raise InputError(f"the memory for draws must be a finite number of MB above 0, got {draw_memory_mb}")
    if max_seconds is not None and jax.process_count() > 1:
        raise InputError("max_seconds cannot be used across processes, which would each stop at another draw")


def _require_same_model(warm_start: Posterior, problem: Problem, settings: Settings) -> None:
    before = warm_start.checkpoint.settings
    if (
        (before.sampler, before.chains) != (settings.sampler, settings.chains)
        or not all(before.fingerprint[part].matches(settings.fingerprint[part]) for part in ("world", "prior"))
        or warm_start.parameters != problem.parameters
    ):
        raise InputError("a warm start needs a run with the same world, parameters, prior, sampler and chains")
