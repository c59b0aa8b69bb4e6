"""The loop that every sampler runs in: warm up, then sample until the convergence rule holds."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jbirl.inference import race, resources
from jbirl.inference.bridges import bridged
from jbirl.inference.chains import Chains, without_guesses
from jbirl.inference.checkpoint import Checkpoint, Counters, Settings, named_arrays, restored
from jbirl.inference.diagnostics import MAX_R_HAT, Diagnostics, diagnose, has_several_modes
from jbirl.inference.progress import Progress
from jbirl.inference.sampler import Ensemble, Info, Sampler, Trace
from jbirl.inference.store import DrawStore
from jbirl.inference.target import Target
from jbirl.inference.warmup import TEMPER, Warmup, explorers_for

WATCHED = 8
CHECKPOINT_SECONDS = 3.0
CHECKPOINT_SHARE = 0.05
# The draws a chain after which modes that no chain has left end the run.
DRAWS_TO_CROSS = 800
R_HAT_OF_MODES = 1.02


@dataclasses.dataclass(frozen=True)
class Limits:
    ess: float
    draws: int
    seconds: float
    memory_mb: float
    reprieve: int = 1
    """A run goes on beyond `draws` while it looks set to converge within this many times as many."""

    def end_after(self, sampled: int) -> int:
        return self.draws if sampled < self.draws else self.reprieve * self.draws


class Run:
    """Short of a time limit, every decision depends on the draws and the counters alone, so resuming is exact."""

    def __init__(
        self,
        targets: Sequence[Target],
        names: Sequence[str],
        sampler_for: Callable[[Target], Sampler],
        settings: Settings,
        limits: Limits,
        on_checkpoint: Callable[[Checkpoint], None] | None,
        progress: Progress,
    ) -> None:
        self.targets, self.settings, self.limits = {target.name: target for target in targets}, settings, limits
        self.on_checkpoint, self.progress, self.checkpoint_due = on_checkpoint, progress, 0.0
        self.sampler_for, self.first, self.names = sampler_for, targets[0], names
        sampler = sampler_for(self.first)
        longest = max(phase.iterations for phase in sampler.phases(settings.chains, self.first))
        self.capacity = resources.draw_capacity(self.first, settings, limits.ess, limits.memory_mb, longest)
        block = resources.block_length(self.first, settings.chains)
        self.chains = Chains(sampler, settings.chains, block, settings.seed)
        self.window: list[Trace] = []
        self.seconds = dict.fromkeys(("compilation", "warm-up", "sampling", "diagnostics"), 0.0)

    def begin(
        self, earlier: Checkpoint | None, warm_start: Checkpoint | None, starts: np.ndarray | None = None
    ) -> None:
        self.counters = counters = Counters() if earlier is None else dataclasses.replace(earlier.counters)
        draws, stats = np.empty((self.settings.chains, 0, self.first.size), self.settings.precision), {}
        if earlier is not None and counters.sampled:
            draws, stats = earlier.draws, earlier.stats
        self.store = DrawStore(counters, self.capacity, draws, stats)
        self.warmup = warmup = Warmup(self.chains, counters, self.settings.seed, self.names)
        self.deadline = time.perf_counter() + self.limits.seconds
        before = earlier or warm_start
        target = searched = self.targets.get(before.counters.target, self.first) if before else self.first
        if before is None and starts is None:
            self.progress.update("Looking for starts")
            searched, starts = target.searched(
                self.settings.seed, explorers_for(self.chains.count, target.has_false_modes)
            )
            self.deadline = time.perf_counter() + self.limits.seconds
        self._place(searched, starts)
        # Tempering starts over from the prior, where what the search found does not hold.
        warmup.untuned = target
        with self._timed("warm-up"):
            if earlier is not None and self._restore(earlier.arrays):
                return
            if warm_start and warm_start.counters.target == counters.target and self._is_tuned(warm_start):
                warmup.begin_warm(warm_start)
            else:
                counters.inherited = counters.iteration = counters.sampled
                counters.restarts = counters.temperings = 0
                counters.may_share_ancestors = counters.several_modes = False
                warmup.begin_afresh()

    def _place(self, target: Target, theta: np.ndarray | None = None) -> None:
        self.progress.update("Compiling")
        before = self.seconds["compilation"]
        with self._timed("compilation"):
            self.chains.sampler = self.sampler_for(target)
            self.warmup.place(target, theta)
            self.chains.advance(self.warmup.ensemble, 0, 0)
        self.deadline += self.seconds["compilation"] - before

    def finish(self) -> tuple[Checkpoint, Diagnostics]:
        while True:
            if (diagnostics := self._warm_up() or self._sample()) is not None:
                return self.checkpoint(final=True), diagnostics

    def _warm_up(self) -> Diagnostics | None:
        """Diagnostics only if time ran out."""
        counters, warmup = self.counters, self.warmup
        while counters.phases:
            self._switches_to(race.during_trial(counters))
            self._offer_checkpoint()
            name, done = counters.phases[0], sum(trace.length for trace in self.window)
            detail = f"the chains settled apart, so tempering: power {counters.power:.1g}" if name == TEMPER else name
            left = sum(warmup.phase(name).iterations for name in counters.phases) - done
            self.progress.update(
                f"Warming up ({detail})", counters.iteration, left + min(self._expected_draws(), self.limits.draws)
            )
            with self._timed("warm-up"):
                self.window.append(self._advance(warmup.phase(name).iterations - done))
                if self._time_is_up():
                    return diagnose(self._provisional_draws())
                if done + self.window[-1].length >= warmup.phase(name).iterations:
                    window, self.window = _joined(self.window), []
                    warmup.finish(window)
                    counters.next_check = 0
        return None

    def _sample(self) -> Diagnostics | None:
        """None if the chains must warm up again."""
        counters, status, ess = self.counters, "Sampling", self.limits.ess
        counters.next_check = counters.next_check or counters.sampled + self._expected_draws()
        while True:
            end = min(counters.next_check, self.limits.end_after(counters.sampled))
            while counters.sampled < end and not (counters.sampled and self._time_is_up()):
                if self._switches_to(race.during_trial(counters)):
                    return None
                self._offer_checkpoint()
                left = end - counters.sampled
                self.progress.update(status, counters.iteration, left)
                with self._timed("sampling"):
                    self._keep(self._advance(left))
            with self._timed("diagnostics"):
                self.store.relabel(self.first)
            if not self.store.confirm_inherited():
                counters.next_check = self._expected_draws()
                continue
            most_draws = self.limits.end_after(counters.sampled)
            is_last = counters.sampled >= most_draws or self._time_is_up()
            with self._timed("diagnostics"):
                diagnostics = self._check(everything=is_last)
            shortfall = diagnostics.shortfall(ess)
            is_last |= counters.sampled >= self.limits.draws and shortfall * counters.sampled > most_draws
            is_held = counters.sampled >= DRAWS_TO_CROSS and diagnostics.r_hat.max() > R_HAT_OF_MODES and not is_last
            with_jumps = bridged(self.warmup.ensemble, self.store.draws) if is_held else None
            if (counters.several_modes or with_jumps) and not counters.temperings and not is_last:
                with self._timed("warm-up"):
                    self.warmup.begin_tempering(self.store.log_density[:, -20:].mean(axis=1))
                self.store.clear()
                counters.several_modes = False
                return None
            if with_jumps or (counters.is_settling and diagnostics.r_hat.max() <= MAX_R_HAT and not is_last):
                self._sample_anew(with_jumps)
                continue
            counters.several_modes |= counters.is_settling and is_last
            if is_last or (counters.sampled >= DRAWS_TO_CROSS if counters.several_modes else shortfall <= 1):
                return diagnose(self.store.draws) if len(diagnostics.r_hat) < self.first.size else diagnostics
            # A target is judged by what a default run needs, however high the ESS that is asked for.
            usual = diagnostics.shortfall(min(ess, resources.MIN_ESS_PER_CHAIN * self.chains.count))
            is_favourite = self.warmup.ensemble.target.own_sampler is not None
            if self._switches_to(
                race.after_check(counters, list(self.targets), usual, self._work(), is_favourite=is_favourite)
            ):
                return None
            # Far from convergence, the estimate of what is missing cannot be trusted far.
            most = 4 if diagnostics.r_hat.max() < 1.05 else 2
            counters.next_check = math.ceil(counters.sampled * min(max(1.01 * shortfall, 1.07), most))
            status = f"Sampling (R-hat {diagnostics.r_hat.max():.3f}, ESS {diagnostics.ess_bulk.min():,.0f})"

    def _sample_anew(self, with_jumps: Ensemble | None) -> None:
        """With new jumps, or once they have spread the chains over the modes. Ranks would hide that from R-hat."""
        counters = self.counters
        self.warmup.ensemble = with_jumps or self.warmup.ensemble
        self.store.clear()
        counters.has_jumps, counters.is_settling, counters.several_modes = True, with_jumps is not None, False
        counters.next_check = self._expected_draws()

    def _expected_draws(self) -> int:
        return math.ceil(max(2 * resources.MIN_ESS_PER_CHAIN, self.limits.ess / self.settings.chains / 2))

    def _check(self, *, everything: bool) -> Diagnostics:
        """Diagnose all parameters, unless the few that were worst last time already show that it is too soon."""
        counters, draws, ess = self.counters, self.store.draws, self.limits.ess
        # A chain that has stayed this long at another level is held there, however slowly it moves.
        by_level = has_several_modes(self.store.log_density[..., None], may_creep=counters.sampled >= DRAWS_TO_CROSS)
        if counters.watched and not (everything or counters.several_modes or by_level):
            worst = draws[..., list(counters.watched)]
            if (few := diagnose(worst)).shortfall(ess) > 1 and not has_several_modes(worst):
                return few
        diagnostics = diagnose(draws)
        counters.several_modes = by_level or has_several_modes(draws)
        if draws.shape[-1] > 2 * WATCHED:
            counters.watched = np.argsort(-diagnostics.shortfalls(ess))[:WATCHED].tolist()
        return diagnostics

    def checkpoint(self, *, final: bool = False) -> Checkpoint:
        target, tuning, state = self.warmup.ensemble
        parts = {"target": target.tuning, "tuning": tuning, "state": state, "settled": self.warmup.settled}
        parts["window"] = _joined(self.window) if self.window else None
        arrays = {name: array for prefix, part in parts.items() for name, array in named_arrays(prefix, part).items()}
        is_provisional = final and not self.counters.sampled
        draws, stats = (self._provisional_draws(), {}) if is_provisional else (self.store.draws, self.store.stats)
        return Checkpoint(self.settings, dataclasses.replace(self.counters), arrays, draws, stats)

    def _is_tuned(self, other: Checkpoint) -> bool:
        own = self.warmup.ensemble.tuning
        if other.counters.phases or (theirs := restored("tuning", own, other.arrays)) is None:
            return False
        return jax.tree.all(jax.tree.map(lambda *pair: np.shape(pair[0]) == np.shape(pair[1]), own, theirs))

    def _restore(self, arrays: dict[str, np.ndarray]) -> bool:
        """False if the chains were not saved, or were those of another kind of sampler."""
        warmup = self.warmup
        target, tuning, state = warmup.ensemble
        parts = {"target": target.tuning, "tuning": tuning, "state": state}
        saved = [restored(name, like, arrays) for name, like in parts.items()]
        if any(part is None for part in saved):
            return False
        warmup.ensemble = Ensemble(target.with_tuning(saved[0]), *saved[1:])
        warmup.settled = restored("settled", state, arrays)
        warmup.set_density()
        window = restored("window", Trace(without_guesses(state), Info(*np.zeros(3))), arrays)
        self.window = [] if window is None else [window]
        return True

    def _provisional_draws(self) -> np.ndarray:
        """What a run that is stopped in warm-up has to show. Resuming it discards them."""
        return self.store.draws if self.counters.sampled else _joined(self.window).point.theta[: self.settings.chains]

    def _advance(self, wanted: int) -> Trace:
        ensemble = self.warmup.ensemble
        iterations = min(wanted, self.chains.block, math.ceil(resources.WORK_AT_A_TIME / self._work()))
        self.counters.work += iterations * self._work()
        state, trace = self.chains.advance(ensemble, self.counters.iteration, iterations)
        self.warmup.ensemble = ensemble._replace(state=state)
        self.counters.iteration += iterations
        return trace

    def _work(self) -> float:
        """Of one iteration."""
        ensemble = self.warmup.ensemble
        return len(ensemble.state.point.position) * self.chains.sampler.work(ensemble)

    def _switches_to(self, name: str) -> bool:
        """Warm up again on the target of that name, unless it is the present one."""
        counters, warmup = self.counters, self.warmup
        if name == counters.target:
            return False
        # An untried target starts where the chains are. One that was given up may have left them anywhere.
        theta = None if name in counters.forecasts else warmup.ensemble.state.point.theta
        self.store.clear()
        counters.work, counters.power, counters.temperings, self.window, warmup.settled = 0.0, 1.0, 0, [], None
        self._place(self.targets[name], theta)
        with self._timed("warm-up"):
            warmup.begin_afresh()
        return True

    def _keep(self, trace: Trace) -> None:
        counters = self.counters
        if counters.floor is not None and (trace.point.log_density[:, 0] > counters.floor).all():
            # The last straggler is in. Ranks would hide its way there from R-hat, but not from the mean and the sd.
            counters.floor = None
            self.store.clear()
        self.store.add(trace, self.first.log_likelihood_offset)

    def _offer_checkpoint(self) -> None:
        start = time.perf_counter()
        if self.on_checkpoint is not None and start >= self.checkpoint_due:
            self.on_checkpoint(self.checkpoint())
            end = time.perf_counter()
            self.checkpoint_due = end + max(CHECKPOINT_SECONDS, (end - start) / CHECKPOINT_SHARE)

    def _time_is_up(self) -> bool:
        return time.perf_counter() > self.deadline

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def _joined(traces: list[Trace]) -> Trace:
    """In one memory order however it was cut up, since that sets the order of sums, and so their rounding."""
    return jax.tree.map(lambda *parts: np.ascontiguousarray(np.concatenate(parts, axis=1)), *traces)
