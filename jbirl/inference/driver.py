"""The loop that every sampler runs in: warm up, then sample until the convergence rule holds."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jbirl.errors import InputError
from jbirl.inference import resources
from jbirl.inference.chains import Chains
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings, named_arrays, restored
from jbirl.inference.diagnostics import Diagnostics, diagnose
from jbirl.inference.hmc import HMC
from jbirl.inference.nuts import NUTS
from jbirl.inference.policywalk import PolicyWalk
from jbirl.inference.posterior import Posterior
from jbirl.inference.progress import Report, progress_display
from jbirl.inference.sampler import Sampler, Trace
from jbirl.model.problem import Problem, key_words

SAMPLERS: dict[str, Sampler] = {sampler.name: sampler for sampler in (HMC(), NUTS(), PolicyWalk())}
MAX_APPROACH_WINDOWS = 100
CHECKPOINT_SECONDS = 3.0
CHECKPOINT_SHARE = 0.05


def sample(
    key: PRNGKeyArray,
    problem: Problem,
    sampler: Sampler | None = None,
    *,
    ess: float = 1000,
    chains: int | None = None,
    max_draws: int | None = None,
    max_seconds: float | None = None,
    draw_memory_mb: float = resources.DRAW_MEMORY_MB,
    resume: Posterior | Checkpoint | None = None,
    warm_start: Posterior | None = None,
    on_checkpoint: Callable[[Checkpoint], None] | None = None,
    progress: bool = True,
    allow_unconverged: bool = False,
) -> Posterior:
    """Draw from the posterior until every parameter has R-hat ≤ 1.01, bulk ESS ≥ `ess` and tail ESS ≥ 400.

    If `max_draws` a chain or `max_seconds` after compilation come first, it raises `NotConvergedError`, unless
    `allow_unconverged`. Draws are thinned to stay within `draw_memory_mb`. `resume` goes on with an earlier run of
    the same problem and key, and `on_checkpoint` is given something to resume from every few seconds.
    `warm_start` begins from the chains and tuning of a run on the same model with other demonstrations.
    """
    sampler = sampler or HMC()
    earlier = resume.checkpoint if isinstance(resume, Posterior) else resume
    settings = _settings(
        key, problem, sampler, ess, chains, earlier or (warm_start and warm_start.checkpoint)
    )
    if max_draws is None:
        max_draws = math.ceil(
            sampler.draws_an_effective_sample * max(resources.ESS_A_CHAIN, ess / settings.chains)
        )
    elif max_draws < 1:
        raise InputError(f"the most draws a chain must be at least 1, got {max_draws}")
    if earlier is not None:
        earlier.settings.require_same(settings)
        settings = earlier.settings

    with jax.enable_x64(settings.precision == "float64"), progress_display(progress) as report:
        run = _Run(problem, sampler, settings, ess, max_draws, draw_memory_mb, on_checkpoint, report)
        run.begin(key, earlier, warm_start, max_seconds)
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
    float64 = problem.needs_float64 or jax.dtypes.canonicalize_dtype(float) == np.float64
    seed = [int(word) for word in key_words(key)]
    return Settings(sampler.name, seed, chains, "float64" if float64 else "float32", problem.fingerprint)


class _Run:
    """Every decision depends on the draws and the counters alone, so a resumed run repeats an unbroken one."""

    def __init__(
        self,
        problem: Problem,
        sampler: Sampler,
        settings: Settings,
        ess: float,
        max_draws: int,
        memory_mb: float,
        on_checkpoint: Callable[[Checkpoint], None] | None,
        report: Report,
    ) -> None:
        self.problem, self.sampler, self.settings = problem, sampler, settings
        self.ess, self.max_draws, self.on_checkpoint, self.report = ess, max_draws, on_checkpoint, report
        self.windows = sampler.windows(settings.chains, problem)
        self.capacity = resources.draw_capacity(
            problem,
            settings.chains,
            ess,
            memory_mb,
            max(self.windows),
            float64=settings.precision == "float64",
        )
        block = resources.block_length(problem, settings.chains)
        self.chains = Chains(
            problem.density, sampler, settings.chains, block, np.array(settings.seed, np.uint32)
        )
        self.counters = Counters()
        self.window: list[Trace] = []
        self.draws = [np.empty((settings.chains, 0, len(problem.parameters)), settings.precision)]
        self.seconds = dict.fromkeys(("compilation", "warm-up", "sampling", "diagnostics"), 0.0)
        self.checkpoint_due = 0.0

    def begin(
        self,
        key: PRNGKeyArray,
        earlier: Checkpoint | None,
        warm_start: Posterior | None,
        max_seconds: float | None,
    ) -> None:
        self.report("Compiling", 0, None)
        with self._timed("compilation"):
            positions = self.problem.sample_prior(key, self.settings.chains).positions
            self.state, self.tuning = self.sampler.start(self.problem, positions)
            self.chains.compile(self.state, self.tuning)
        self.started, self.allowed = time.perf_counter(), math.inf if max_seconds is None else max_seconds
        if earlier is not None:
            self._take_chains(earlier)
            self.counters, self.draws = dataclasses.replace(earlier.counters), [earlier.draws]
            if "window.theta" in earlier.arrays:
                self.window = [Trace(*(earlier.arrays[f"window.{name}"] for name in Trace._fields))]
            return
        if warm_start is not None:
            before = warm_start.checkpoint.settings
            same_kind = (before.sampler, before.chains) == (self.settings.sampler, self.settings.chains)
            if not same_kind or any(
                before.fingerprint[p] != self.problem.fingerprint[p] for p in ("world", "prior")
            ):
                raise InputError("a warm start needs a run with the same world, prior, sampler and chains")
            if warm_start.parameters != self.problem.parameters:
                raise InputError("a warm start needs a run with the same parameters")
            self._take_chains(warm_start.checkpoint)
        with self._timed("warm-up"):
            self._adapt(None)
        self.is_warm = warm_start is not None

    is_warm = False

    def warm_up(self) -> None:
        counters, final = self.counters, len(self.windows) - 1
        while counters.warmup is None:
            self._offer_checkpoint()
            done = sum(trace.acceptance.shape[1] for trace in self.window)
            self.report("Warming up", sum(self.windows[: counters.stage]) + done, sum(self.windows))
            with self._timed("warm-up"):
                self.window.append(self._advance(self.windows[counters.stage] - done))
                hurried = self._time_is_up(share=0.5)
                if done + self.window[-1].acceptance.shape[1] < self.windows[counters.stage] and not hurried:
                    continue
                window, self.window = _joined(self.window), []
                if hurried:
                    counters.stage = final + 1
                elif counters.stage > 0:
                    counters.stage += 1
                elif self._has_arrived(window):
                    counters.stage = final - 1 if self.is_warm else 1
                self._adapt(window)
            if counters.stage > final:
                counters.warmup = counters.iteration
                counters.next_check = math.ceil(
                    max(2 * resources.ESS_A_CHAIN, self.ess / self.settings.chains / 2)
                )

    def sample(self) -> Diagnostics:
        counters, status = self.counters, "Sampling"
        while True:
            goal = min(counters.next_check, self.max_draws)
            while counters.sampled < goal and not (counters.sampled and self._time_is_up(share=1.0)):
                self._offer_checkpoint()
                self.report(status, counters.sampled, goal)
                with self._timed("sampling"):
                    self._store(self._advance(goal - counters.sampled))
            with self._timed("diagnostics"):
                diagnostics = diagnose(self._all_draws())
            shortfall = diagnostics.shortfall(self.ess)
            if shortfall <= 1 or counters.sampled >= self.max_draws or self._time_is_up(share=1.0):
                return diagnostics
            # The lowest of many noisy ESS estimates rises with the draws, so a long way off it needs no margin.
            counters.next_check = math.ceil(
                counters.sampled
                * min(max(1.03 * shortfall, 1.15), 8 if diagnostics.r_hat.max() < 1.05 else 2)
            )
            status = f"Sampling (R-hat {diagnostics.r_hat.max():.3f}, ESS {diagnostics.ess_bulk.min():,.0f})"

    def checkpoint(self) -> Checkpoint:
        arrays = named_arrays("state", self.state) | named_arrays("tuning", self.tuning)
        if self.window:
            arrays |= named_arrays("window", _joined(self.window))
        return Checkpoint(self.settings, dataclasses.replace(self.counters), arrays, self._all_draws())

    def _take_chains(self, checkpoint: Checkpoint) -> None:
        self.state = restored("state", self.state, checkpoint.arrays)
        self.tuning = restored("tuning", self.tuning, checkpoint.arrays)

    def _advance(self, wanted: int) -> Trace:
        iterations = min(wanted, self.chains.block)
        self.state, trace = self.chains.advance(self.state, self.tuning, self.counters.iteration, iterations)
        self.counters.iteration += iterations
        return trace

    def _adapt(self, window: Trace | None) -> None:
        self.state, self.tuning = self.sampler.adapt(
            self.problem, self.counters.stage, window, self.state, self.tuning, self.chains.step
        )

    def _has_arrived(self, window: Trace) -> bool:
        """Whether the chains have stopped climbing, and none is left far below the rest."""
        counters = self.counters
        levels = window.log_density[:, window.log_density.shape[1] // 2 :].mean(axis=1, dtype=float)
        if not np.isfinite(levels).any():
            raise InputError(
                "the log density is not finite at any chain's start; check the prior and the reward"
            )
        level, spread = (
            float(np.median(levels[np.isfinite(levels)])),
            math.sqrt(window.position.shape[-1] / 2),
        )
        steady = self.is_warm if counters.level is None else level - counters.level < 0.5 + spread / 2
        together = levels.min() > level - 10 - 4 * spread
        counters.level, counters.approach_windows = level, counters.approach_windows + 1
        return (
            steady and together and window.acceptance.mean() < 0.9
        ) or counters.approach_windows >= MAX_APPROACH_WINDOWS

    def _store(self, trace: Trace) -> None:
        """Keep the iterations whose number is a multiple of the thinning, which doubles when the store is full."""
        counters = self.counters
        counters.acceptance_sum += float(trace.acceptance.mean(axis=0).sum())
        counters.divergences += int(trace.diverged.sum())
        first = counters.sampled - trace.theta.shape[1]
        self.draws.append(trace.theta[:, -first % counters.thinning :: counters.thinning].copy())
        while counters.sampled > self.capacity * counters.thinning:
            self.draws, counters.thinning = [self._all_draws()[:, ::2].copy()], 2 * counters.thinning

    def _all_draws(self) -> np.ndarray:
        if len(self.draws) > 1:
            self.draws = [np.concatenate(self.draws, axis=1)]
        return self.draws[0]

    def _offer_checkpoint(self) -> None:
        start = time.perf_counter()
        if self.on_checkpoint is not None and start >= self.checkpoint_due:
            self.on_checkpoint(self.checkpoint())
            end = time.perf_counter()
            self.checkpoint_due = end + max(CHECKPOINT_SECONDS, (end - start) / CHECKPOINT_SHARE)

    def _time_is_up(self, share: float) -> bool:
        return time.perf_counter() - self.started > share * self.allowed

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def _joined(traces: list[Trace]) -> Trace:
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *traces)
