"""`sample`: the one way into every sampler."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
from jaxtyping import PRNGKeyArray

from jbirl.errors import InputError
from jbirl.inference import resources
from jbirl.inference.checkpoint import Checkpoint, Settings
from jbirl.inference.hmc import HMC
from jbirl.inference.nuts import NUTS
from jbirl.inference.policywalk import PolicyWalk
from jbirl.inference.posterior import Posterior
from jbirl.inference.progress import progress_display
from jbirl.inference.run import Run
from jbirl.inference.sampler import Sampler
from jbirl.model.problem import Problem, key_words

SAMPLERS: dict[str, Sampler] = {sampler.name: sampler for sampler in (HMC(), NUTS(), PolicyWalk())}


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
    """Draw from the posterior until every parameter has R-hat ≤ 1.01, bulk ESS ≥ `ess` and tail ESS ≥ 400.

    If `max_draws` a chain or `max_seconds` after compilation come first, it raises `NotConvergedError`, unless
    `allow_unconverged`. Draws are thinned to stay within `draw_memory_mb` (512). `resume` goes on with a run of
    the same problem and key, and `on_checkpoint` is given something to resume from every few seconds.
    `warm_start` begins from the chains and tuning of a run on the same model with other demonstrations.
    """
    sampler = sampler or HMC()
    earlier = resume.checkpoint if isinstance(resume, Posterior) else resume
    settings = _settings(key, problem, sampler, ess, chains, earlier if warm_start is None else warm_start.checkpoint)
    if max_draws is None:
        max_draws = math.ceil(sampler.draws_an_effective_sample * max(resources.ESS_A_CHAIN, ess / settings.chains))
    elif max_draws < 1:
        raise InputError(f"the most draws a chain must be at least 1, got {max_draws}")
    if draw_memory_mb is None:
        draw_memory_mb = resources.DRAW_MEMORY_MB
    elif not 0 < draw_memory_mb < math.inf:
        raise InputError(f"the memory for draws must be a finite number of MB above 0, got {draw_memory_mb}")
    if max_seconds is not None and jax.process_count() > 1:
        raise InputError("max_seconds cannot be used across processes, which would each stop at another draw")
    if earlier is not None:
        earlier.settings.require_same(settings)
        settings = earlier.settings
    elif warm_start is not None:
        _require_same_model(warm_start, problem, settings)

    with jax.enable_x64(settings.precision == "float64"), progress_display(progress) as report:
        run = Run(problem, sampler, settings, ess, max_draws, draw_memory_mb, on_checkpoint, report)
        run.begin(key, earlier, None if warm_start is None else warm_start.checkpoint, max_seconds)
        run.warm_up()
        diagnostics = run.sample()
    posterior = Posterior(
        problem.parameters,
        problem.expert_parameters,
        diagnostics,
        ess,
        problem.prior_survey.sd,
        run.checkpoint(),
        problem,
        run.seconds,
    )
    if not allow_unconverged:
        posterior.require_converged()
    return posterior


def _settings(
    key: PRNGKeyArray,
    problem: Problem,
    sampler: Sampler,
    ess: float,
    chains: int | None,
    before: Checkpoint | None,
) -> Settings:
    if not 0 < ess < math.inf:
        raise InputError(f"the ESS to reach must be a positive number, got {ess}")
    if chains is None and before is not None:
        chains = before.settings.chains
    elif chains is None:
        chains = resources.default_chains(problem, ess, jax.default_backend(), jax.device_count())
    elif chains < 2:
        raise InputError(f"checking convergence takes at least 2 chains, got {chains}")
    seed = [int(word) for word in key_words(key)]
    return Settings(sampler.name, seed, chains, "float64" if problem.needs_float64 else "float32", problem.fingerprint)


def _require_same_model(warm_start: Posterior, problem: Problem, settings: Settings) -> None:
    before = warm_start.checkpoint.settings
    if (
        (before.sampler, before.chains) != (settings.sampler, settings.chains)
        or any(before.fingerprint[part] != problem.fingerprint[part] for part in ("world", "prior"))
        or warm_start.parameters != problem.parameters
    ):
        raise InputError("a warm start needs a run with the same world, parameters, prior, sampler and chains")
