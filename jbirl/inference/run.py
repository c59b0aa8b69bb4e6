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

from jbirl.inference import resources
from jbirl.inference.approach import approach, chain_levels, floor_of
from jbirl.inference.chains import Chains
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings, named_arrays, restored
from jbirl.inference.diagnostics import Diagnostics, diagnose
from jbirl.inference.progress import Report
from jbirl.inference.sampler import Sampler, Trace
from jbirl.model.problem import Problem

WATCHED = 8
CHECKPOINT_SECONDS = 3.0
CHECKPOINT_SHARE = 0.05


class Run:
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
        self.chains = Chains(problem.density, sampler, settings.chains, block, np.array(settings.seed, np.uint32))
        self.density, self.counters = problem.density, Counters()
        self.window: list[Trace] = []
        self.draws = [np.empty((settings.chains, 0, len(problem.parameters)), settings.precision)]
        self.seconds = dict.fromkeys(("compilation", "warm-up", "sampling", "diagnostics"), 0.0)
        self.checkpoint_due = 0.0

    def begin(
        self,
        key: PRNGKeyArray,
        earlier: Checkpoint | None,
        warm_start: Checkpoint | None,
        max_seconds: float | None,
    ) -> None:
        self.report("Compiling", 0, None)
        with self._timed("compilation"):
            positions = self.problem.sample_prior(key, self.settings.chains).positions
            self.state, self.tuning = self.sampler.start(self.problem, positions)
            self.starts = self.state
            self.chains.compile(self.state, self.tuning)
        self.started, self.allowed = time.perf_counter(), math.inf if max_seconds is None else max_seconds
        if earlier is not None:
            self._take_chains(earlier)
            self.counters, self.draws = dataclasses.replace(earlier.counters), [earlier.draws]
            # The saved positions mean something only under the coupling that they were found with.
            self.density = self.density.with_coupling(restored("coupling", self.density.coupling, earlier.arrays))
            self.chains.use(self.density)
            if "window.theta" in earlier.arrays:
                self.window = [Trace(*(earlier.arrays[f"window.{name}"] for name in Trace._fields))]
        elif warm_start is not None:
            self._take_chains(warm_start)
            self.counters.warm_started = True
        else:
            # Lapses can explain away any decision, which makes local modes that the likelihood without them lacks.
            self.counters.scouting = self.density.has_lapses
        if self.counters.scouting:
            self.chains.use(self.density.without_lapses())
        if earlier is None:
            with self._timed("warm-up"):
                self._adapt(None)

    def warm_up(self) -> None:
        while self.counters.warmup is None:
            self._offer_checkpoint()
            stage, done = self.counters.stage, sum(trace.acceptance.shape[1] for trace in self.window)
            self.report("Warming up", sum(self.windows[:stage]) + done, sum(self.windows))
            with self._timed("warm-up"):
                self.window.append(self._advance(self.windows[stage] - done))
                if done + self.window[-1].acceptance.shape[1] == self.windows[stage] or self._time_is_up(share=0.5):
                    self._end_window()

    def _end_window(self) -> None:
        window, self.window, was_scouting = _joined(self.window), [], self.counters.scouting
        if self._time_is_up(share=0.5):
            self.counters.stage, self.counters.scouting = len(self.windows), False
            self.chains.use(self.density)
        elif self.counters.stage == 0:
            self._approach(window)
        else:
            self.counters.stage += 1
        counters = self.counters
        self._adapt(window if counters.scouting == was_scouting else None)
        if counters.stage == len(self.windows):
            counters.warmup = counters.iteration
            counters.next_check = math.ceil(max(2 * resources.ESS_A_CHAIN, self.ess / self.settings.chains / 2))
            if chain_levels(window).min() < floor_of(window):
                counters.floor = floor_of(window)

    def sample(self) -> Diagnostics:
        counters, status = self.counters, "Sampling"
        while True:
            goal = min(counters.next_check, self.max_draws)
            while counters.sampled < goal and not (counters.sampled and self._time_is_up(share=1.0)):
                self._offer_checkpoint()
                self.report(status, counters.sampled, goal)
                with self._timed("sampling"):
                    self._store(self._advance(goal - counters.sampled))
            is_last = counters.sampled >= self.max_draws or self._time_is_up(share=1.0)
            with self._timed("diagnostics"):
                diagnostics = self._check(everything=is_last)
            shortfall = diagnostics.shortfall(self.ess)
            if shortfall <= 1 or is_last:
                return diagnostics
            # Far from convergence, the estimate of what is missing cannot be trusted far.
            most = 4 if diagnostics.r_hat.max() < 1.05 else 2
            counters.next_check = math.ceil(counters.sampled * min(max(1.01 * shortfall, 1.07), most))
            status = f"Sampling (R-hat {diagnostics.r_hat.max():.3f}, ESS {diagnostics.ess_bulk.min():,.0f})"

    def _check(self, *, everything: bool) -> Diagnostics:
        """Diagnose all parameters, unless the few that were worst last time already show that it is too soon."""
        draws, watched = self._all_draws(), list(self.counters.watched)
        if watched and not everything and (few := diagnose(draws[..., watched])).shortfall(self.ess) > 1:
            return few
        diagnostics = diagnose(draws)
        if draws.shape[-1] > 2 * WATCHED:
            self.counters.watched = np.argsort(-diagnostics.shortfalls(self.ess))[:WATCHED].tolist()
        return diagnostics

    def checkpoint(self) -> Checkpoint:
        arrays = named_arrays("state", self.state) | named_arrays("tuning", self.tuning)
        arrays |= named_arrays("coupling", self.density.coupling)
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

    def _approach(self, window: Trace) -> None:
        counters = self.counters
        self.state, arrived = approach(window, self.state, counters, self.problem.widest_spread)
        if arrived and counters.scouting:
            # Every second chain starts over, in case the lapses had bent the scouts towards the worse mode.
            is_scout = np.arange(self.settings.chains) % 2 == 0
            self.state = jax.tree.map(lambda now, first: np.where(is_scout, now.T, first.T).T, self.state, self.starts)
            self.counters = Counters(counters.iteration)
            self.chains.use(self.density)
        elif arrived:
            counters.stage = len(self.windows) - 2 if counters.warm_started else 1

    def _store(self, trace: Trace) -> None:
        """Keep the iterations whose number is a multiple of the thinning, which doubles when the store is full."""
        counters = self.counters
        if counters.floor is not None and (trace.log_density[:, 0] > counters.floor).all():
            # The last straggler is in. Ranks would hide its way there from R-hat, but not from the mean and the sd.
            counters.warmup, counters.floor = counters.iteration - trace.theta.shape[1], None
            counters.thinning, counters.divergences = 1, 0
            self.draws = []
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
