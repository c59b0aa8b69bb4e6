"""Warm-up as a list of named phases. Each runs a window of iterations, and then says which phases follow.

[scout] → approach → the sampler's own phases → sampling
             ↓  chains stuck in separate modes
           temper → approach → ...
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jbirl.core.errors import InputError
from jbirl.inference import approach, tempering
from jbirl.inference.chains import Chains
from jbirl.inference.checkpoint import Checkpoint, Counters, restored
from jbirl.inference.groups import chain_levels, copied, floor_of, groups_of
from jbirl.inference.sampler import APPROACH, SAMPLING, Ensemble, Phase, Sampler, State, Trace, unvisited
from jbirl.inference.target import Target

SCOUT, TEMPER = "scout", "temper"
MAX_APPROACH_WINDOWS = 60
# Windows to wait, once the median chain has stopped climbing, for those that lag behind it.
WAIT_FOR_THE_REST = 8
SATURATED_ACCEPTANCE = 0.9
MIN_CHAINS_TO_FIND_MODES, MIN_CHAINS_AMONG_FALSE_MODES = 8, 24
MAX_TEMPERINGS = 3


def explorers_for(chains: int, has_false_modes: bool = False) -> int:
    """How many chains approach the posterior, since a few can all miss a mode by chance. They take turns."""
    return chains * math.ceil((MIN_CHAINS_AMONG_FALSE_MODES if has_false_modes else MIN_CHAINS_TO_FIND_MODES) / chains)


class Warmup:
    """The chains and their tuning. All else that it knows is in `counters` and `settled`, for a checkpoint to hold."""

    def __init__(self, chains: Chains, counters: Counters, seed: Sequence[int], names: Sequence[str]) -> None:
        self.chains, self.counters, self.seed, self.names = chains, counters, seed, names
        self.ensemble: Ensemble
        self.settled: State | None = None
        """While tempering, the chains as they were before, with their levels as their log densities."""
        self.explorers = explorers_for(chains.count)

    @property
    def sampler(self) -> Sampler:
        return self.chains.sampler

    def place(self, target: Target, theta: Float[np.ndarray, "chains parameters"] | None = None) -> None:
        """Put untuned chains at `theta`, or at draws from the prior, wherever the likelihood is above 0."""
        self.counters.target, self.untuned = target.name, target
        self.explorers = explorers_for(self.chains.count, target.has_false_modes)
        theta = target.starts(self.seed, self.explorers) if theta is None else theta
        theta = np.resize(theta, (max(len(theta), self.explorers), target.size))
        theta = target.made_feasible(theta, self.names, self.seed)
        self.ensemble = self.sampler.start(target, unvisited(target, theta))

    @property
    def tuning_phases(self) -> list[str]:
        return [phase.name for phase in self.sampler.phases(self.chains.count, self.ensemble.target)]

    def phase(self, name: str) -> Phase:
        """As the sampler sees it. To the sampler, scouting and tempering are an approach."""
        own = {phase.name: phase for phase in self.sampler.phases(self.chains.count, self.ensemble.target)}
        stage = own[APPROACH]._replace(iterations=tempering.ITERATIONS_A_STAGE, gain=own[APPROACH].gain / 2)
        return {**own, SCOUT: own[APPROACH], TEMPER: stage}[name]

    def begin(self, phases: Sequence[str]) -> None:
        if APPROACH in self.counters.phases[:1] and APPROACH not in phases:
            target, _, state = self.ensemble
            self.ensemble = self.ensemble._replace(state=state._replace(point=target.within_walls(state.point)))
        self.counters.phases, self.counters.levels = list(phases), ()
        self.counters.has_jumps = self.counters.is_settling = False
        self._prepare()

    def begin_afresh(self) -> None:
        # Some chains first scout without any outlier term, whose local modes the likelihood then lacks.
        phases = self.tuning_phases
        at = phases.index(APPROACH)
        self.begin(phases[:at] + [SCOUT] * self.ensemble.target.has_outlier_term + phases[at:])

    def begin_warm(self, earlier: Checkpoint) -> None:
        """From a run on other data. One group starts from the prior, in case the best mode is now another."""
        target, tuning, fresh = self.ensemble
        tuning, state = restored("tuning", tuning, earlier.arrays), restored("state", fresh, earlier.arrays)
        own = np.arange(self.explorers) % self.chains.count
        theta, state = earlier.draws[own, -1].astype(float), copied(state, own)
        theta[groups_of(len(theta))[-1]] = fresh.point.theta[groups_of(len(theta))[-1]]
        self.place(target, theta)
        self.ensemble = Ensemble(target, tuning, state._replace(point=self.ensemble.state.point))
        phases = self.tuning_phases
        self.begin([APPROACH, *phases[-2:]] if target.keeps_tuning else phases[phases.index(APPROACH) :])

    def begin_tempering(self, levels: Float[np.ndarray, " chains"]) -> None:
        target, _, state = self.ensemble
        settled = state._replace(point=state.point._replace(log_density=levels))
        self.settled = copied(settled, np.arange(self.explorers) % len(levels))
        count = self.explorers * tempering.copies(self.explorers, target.cost)
        self.place(self.untuned, target.sample_prior([*self.seed, self.counters.iteration], count))
        self.counters.power, self.counters.temperings = 0.0, self.counters.temperings + 1
        self.begin([TEMPER, *self.tuning_phases])

    def finish(self, window: Trace) -> None:
        """End the present phase's window."""
        if not math.isfinite(floor_of(window)):
            raise InputError("the log density is not finite at any chain's start; check the prior and the reward")
        name = self.counters.phases[0]
        # The last two phases tune for the labels that the chains have by then.
        window = self._relabelled(window) if len(self.counters.phases) > 2 or name == APPROACH else window
        self.ensemble = self.sampler.learn(self.phase(name), window, self.ensemble, self.chains.step)
        {SCOUT: self._scout, APPROACH: self._approach, TEMPER: self._temper}.get(name, self._go_on)(window)

    def _relabelled(self, window: Trace) -> Trace:
        """With the chains' interchangeable parts in the same places, since they share their tuning."""
        (target, _, state), seen = self.ensemble, window.point
        relabelled = target.relabelling(seen.theta.reshape(-1, target.size), seen.log_density.ravel(), in_order=False)
        if relabelled is None:
            return window

        def moved(whole: Any, last: Any, names: Sequence[str]) -> tuple[Any, Any]:
            parts = {name: getattr(whole, name) for name in names if hasattr(whole, name)}
            parts = {name: relabelled(x.reshape(-1, target.size)).reshape(x.shape) for name, x in parts.items()}
            return whole._replace(**parts), last._replace(**{name: x[:, -1] for name, x in parts.items()})

        seen, point = moved(seen, state.point, ["position", "theta"])
        states, state = moved(window.state._replace(point=seen), state._replace(point=point), ["gradient"])
        self.ensemble = self.ensemble._replace(state=state)
        return window._replace(state=states)

    def set_density(self) -> None:
        """Give the target the density that the present phase calls for."""
        name = next(iter(self.counters.phases), SAMPLING.name)
        target = self.ensemble.target.at_power(self.counters.power).with_outlier_term(SCOUT not in self.counters.phases)
        self.ensemble = self.ensemble._replace(target=target.eased(APPROACH in self.counters.phases and name != TEMPER))

    def _prepare(self) -> None:
        self.set_density()
        phase = self.phase(self.counters.phases[0]) if self.counters.phases else SAMPLING
        self.ensemble = self.sampler.prepare(phase, self.ensemble, self.chains.step)

    def _go_on(self, window: Trace) -> None:
        self.begin(self.counters.phases[1:])
        if not self.counters.phases:
            self.counters.floor = None if approach.are_together(window) else floor_of(window)

    def _steady_windows(self, window: Trace) -> int:
        levels = self.counters.levels = [*self.counters.levels, chain_levels(window).tolist()]
        if len(levels) >= MAX_APPROACH_WINDOWS:
            return WAIT_FOR_THE_REST
        # Where nearly all steps are accepted they are still too short for the level to mean anything.
        is_saturated = window.info.acceptance.mean() >= SATURATED_ACCEPTANCE and self.ensemble.target.warm_up_share == 1
        if is_saturated and len(levels) < WAIT_FOR_THE_REST:
            return 0
        return approach.steady_windows(levels, self.ensemble.target.size)

    def _scout(self, window: Trace) -> None:
        steady = self._steady_windows(window)
        if steady < (1 if approach.are_together(window) else approach.PATIENCE):
            return self._prepare()
        # Every second chain starts over, in case the scouts were bent towards the worse mode.
        scouts, count = self.ensemble, len(window.info.acceptance)
        self.place(scouts.target)
        both = jax.tree.map(lambda *parts: np.concatenate(parts), scouts.state, self.ensemble.state)
        self.ensemble = scouts._replace(state=copied(both, np.arange(count) + count * (np.arange(count) % 2)))
        self._go_on(window)

    def _approach(self, window: Trace) -> None:
        counters, steady, (target, _, state) = self.counters, self._steady_windows(window), self.ensemble
        hopeless = approach.hopeless_chains(window, target.spread)
        # One that is still climbing may be on its way to a better mode than the others have.
        is_late = len(counters.levels) >= MAX_APPROACH_WINDOWS
        stuck = hopeless & (approach.have_settled(counters.levels, target.size) | is_late)
        are_together = approach.are_together(window) and target.are_near(window.point)
        has_arrived = steady >= (1 if are_together else WAIT_FOR_THE_REST) and (hopeless == stuck).all()
        if steady >= approach.PATIENCE and stuck.any():
            source = approach.replacements(window, stuck)
            is_a_group_lost = (stuck & (source == np.arange(len(source)))).any()
            # Where false modes are usual, it is enough that each group found the best one on its own.
            is_first_sign = not (counters.temperings or target.has_false_modes)
            if is_first_sign or (is_a_group_lost and counters.temperings < MAX_TEMPERINGS):
                return self.begin_tempering(chain_levels(window))
            counters.restarts += int((source != np.arange(len(source))).sum())
            self.ensemble = self.ensemble._replace(state=copied(state, source))
        if not has_arrived:
            return self._prepare()
        if len(hopeless) > self.chains.count:
            kept = approach.furthest_apart(window, ~hopeless, self.chains.count)
            self.ensemble = self.ensemble._replace(state=copied(self.ensemble.state, kept))
        self._go_on(window)

    def _temper(self, window: Trace) -> None:
        counters, state = self.counters, self.ensemble.state
        assert self.settled is not None
        if counters.power == 1:
            source = tempering.survivors(window, self.settled.point.position, self.settled.point.log_density)
            both = jax.tree.map(lambda *parts: np.concatenate(parts), state, self.settled)
            self.ensemble, self.settled = self.ensemble._replace(state=copied(both, source)), None
            return self._go_on(window)
        before, counters.power = counters.power, tempering.next_power(counters.power, state.point.log_likelihood)
        generator = np.random.default_rng([*self.seed, counters.iteration])
        log_weights = (counters.power - before) * state.point.log_likelihood
        source = tempering.resampled(log_weights, len(self.settled.point.position), generator)
        self.ensemble = self.ensemble._replace(state=copied(state, source))
        self._prepare()
