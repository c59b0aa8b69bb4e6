"""The default sampler of a large world with certain moves, in which each patch of states accepts its own steps.

In values the density jumps wherever the greedy policy gains or loses a cycle, so one test of all states at once needs
ever shorter steps as they grow in number. All but the Jacobian is a sum of terms that each read one state and its
successors. So is the Jacobian, given a height h for each state. With t the greedy successor of s,

    det(I − γ·P_π) = ∫ Π_s exp(−h_s)·(1 − γ + γ·exp(h_t)·[h_t < h_s]) dh

For let each state follow its move with probability γ, and stand an exponential step above where that leads. Such
heights exist just when the moves that are followed make no cycle, and the chance of that is the determinant.

The steps are those of discontinuous Hamiltonian Monte Carlo (Nishimura, Dunson and Lu 2020): a patch goes on while
its Laplace momentum can pay for the rise in energy, and otherwise turns round.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jbirl.core.sparse import add_up, take_rows
from jbirl.core.tracing import AnyArray, pytree
from jbirl.fast.patches import Patches
from jbirl.fast.shortcut import shortcut
from jbirl.fast.values import ValueTarget
from jbirl.inference.hamiltonian import STEP_SIZE
from jbirl.inference.sampler import APPROACH, Ensemble, Info, Phase, StepOnce, Trace, in_lanes, normals_and_uniforms
from jbirl.inference.target import Point, Position, Target
from jbirl.mdp.kernel import at_best_slot, slot_max
from jbirl.mdp.moves import PerSlot, PerState
from jbirl.model.model import Model

PHASES = Phase(APPROACH, 10, 1.5), Phase(STEP_SIZE, 60, 0.3)
# In each round of an iteration the heights are drawn anew, and then each patch takes a step.
ROUNDS = 16
TARGET_ACCEPTANCE, FIRST_STEP = 0.75, 0.3


@pytree
class PatchTarget(ValueTarget):
    name: ClassVar[str] = "patches"

    patches: Patches

    def energies(self, values: Position, of_jacobian: PerSlot) -> PerState:
        """Each state's term, negated. `of_jacobian` has the log of its factor if each slot were the greedy one."""
        behaviour = self._behaviour(values)
        q = self._q(values, behaviour)
        log_prior = self.coordinates.prior.log_terms(self._with_rewards(values, slot_max(q), behaviour))
        fit = add_up(kind.by_state(q, behaviour) for kind in self.likelihood.evidence)  # type: ignore[attr-defined]
        return -(log_prior + self.power * fit + at_best_slot(q, of_jacobian))

    def with_new_heights(self, values: Position, heights: PerState, uniforms: Array) -> tuple[PerState, PerSlot]:
        """Gibbs steps of which moves are followed, and then of the heights. And the factors that those give."""
        behaviour, (chance, rise), states = self._behaviour(values), uniforms, len(values)
        q, successors, discount = self._q(values, behaviour), jnp.asarray(self.successors.state), behaviour.discount

        def log_odds(heights: PerState) -> PerSlot:
            """That a move is followed."""
            ahead = take_rows(jnp.pad(heights, ((0, 1), (0, 0)), constant_values=jnp.inf), successors)
            return jnp.where(ahead < heights, ahead + jnp.log(discount / (1 - discount)), -jnp.inf)

        is_followed = chance < jax.nn.sigmoid(at_best_slot(q, log_odds(heights)))
        ahead = jnp.where(is_followed, at_best_slot(q, successors[..., None]), states)
        heights = _sums_along(ahead, -jnp.log(rise))
        return heights, jax.nn.softplus(log_odds(heights))

    @property
    def own_sampler(self) -> Patchwise:
        return Patchwise()

    def eased(self, on: bool) -> PatchTarget:
        return self

    @property
    def keeps_tuning(self) -> bool:
        return False


class PatchState(NamedTuple):
    point: Point
    heights: Float[AnyArray, "... states"]
    stretch: Float[AnyArray, "... patches"]
    """Each patch's step, over its first."""


class PatchTuning(NamedTuple):
    first_steps: Float[AnyArray, " patches"]
    gain: ScalarLike


@dataclass(frozen=True)
class Patchwise:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 200
    follows_gradients: ClassVar[bool] = True

    def phases(self, chains: int, target: Target) -> tuple[Phase, ...]:
        return PHASES

    def start(self, target: Any, point: Point) -> Ensemble:
        sizes = target.patches.sizes[target.patches.places]
        tuning = PatchTuning(FIRST_STEP * np.median(target.spread) / sizes**0.25, 0.0)
        # From equal heights no move is followed.
        state = PatchState(point, np.ones_like(point.position), np.ones((len(point.position), len(sizes))))
        return Ensemble(target, tuning, state)

    def step(
        self, target: Any, tuning: PatchTuning, state: PatchState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[PatchState, Info]:
        patches = len(state.stretch)
        uniforms = normals_and_uniforms(key, 0, patches + 2 * ROUNDS * target.size)[1]
        tuning = tuning._replace(first_steps=tuning.first_steps * (0.7 + 0.6 * share))
        centred = 2 * uniforms[:patches] - 1
        momenta = jnp.sign(centred) * -jnp.log(jnp.abs(centred))
        return _transition((target, tuning), (state, momenta, uniforms[patches:].reshape(ROUNDS, 2, -1)))

    def work(self, ensemble: Ensemble) -> float:
        target: Any = ensemble.target
        return 30.0 * ROUNDS * len(target.patches.sizes) * target.successors.state.size

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        if phase.name == APPROACH:
            return ensemble
        state, pooled = ensemble.state, np.exp(np.log(trace.late(0.75).state.stretch).mean(axis=(0, 1)))
        return ensemble._replace(state=state._replace(stretch=0 * state.stretch + pooled))

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        return ensemble._replace(tuning=ensemble.tuning._replace(gain=phase.gain))


@in_lanes
def _transition(shared: tuple[PatchTarget, PatchTuning], lanes: Any) -> tuple[PatchState, Info]:
    (target, tuning), (state, momenta, uniforms) = shared, lanes
    patches, blank = target.patches, jnp.zeros((*target.patches.sizes.shape, momenta.shape[-1]), momenta.dtype)
    steps = blank.at[patches.places].set(tuning.first_steps[:, None] * state.stretch)

    def one_round(carry: Any, uniforms: Array) -> tuple[Any, None]:
        values, heights, momenta, taken = carry
        heights, of_jacobian = target.with_new_heights(values, heights, uniforms)

        def one_turn(here: tuple[Array, Array], turn: Any) -> tuple[Any, Any]:
            (values, energies), (moved, felt, step, momentum) = here, turn
            direction = jnp.where(momentum > 0, 1, -1)
            proposed = values + take_rows(direction * step, moved)
            there = target.energies(proposed, of_jacobian)
            rise = jnp.zeros_like(step).at[felt].add(there - energies, mode="promise_in_bounds")
            goes = jnp.where(rise < direction * momentum, jnp.ones_like(rise), 0)
            values = jnp.where(take_rows(goes, moved) > 0, proposed, values)
            energies = jnp.where(take_rows(goes, felt) > 0, there, energies)
            return (values, energies), (jnp.where(goes > 0, momentum - direction * rise, -momentum), goes)

        turns = patches.moved, patches.felt, steps, momenta
        (values, _), (momenta, goes) = jax.lax.scan(one_turn, (values, target.energies(values, of_jacobian)), turns)
        return (values, heights, momenta, taken + goes), None

    start = state.point.position, state.heights, blank.at[patches.places].set(momenta), blank
    values, heights, _, taken = jax.lax.scan(one_round, start, uniforms)[0]
    acceptance = taken[patches.places] / ROUNDS
    stretch = state.stretch * jnp.exp(tuning.gain * (acceptance - TARGET_ACCEPTANCE))
    point = target.evaluate(values, state.point.guess)
    nothing = jnp.full_like(point.log_density, jnp.nan)
    return PatchState(point, heights, stretch), Info(acceptance.mean(0), nothing > 0, nothing)


def _sums_along(ahead: Array, terms: PerState) -> PerState:
    """Over each state's way to an end, by doubling. At an end, `ahead` is the number of states."""
    states, further = len(ahead), functools.partial(jnp.take_along_axis, axis=0, mode="promise_in_bounds")
    start = jnp.pad(ahead, ((0, 1), (0, 0)), constant_values=states), jnp.pad(terms, ((0, 1), (0, 0)))

    def double(known: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead, sums = known
        return further(ahead, ahead), sums + further(sums, ahead)

    return jax.lax.while_loop(lambda known: (known[0] < states).any(), double, start)[1][:-1]


@shortcut(frozenset({"planner", "alpha", "discount"}))
def target(model: Model, in_values: ValueTarget) -> PatchTarget | None:
    """For a hard expert whose settings are all fixed, under a prior that is a sum over the states."""
    blocks = in_values.coordinates.prior.blocks
    if model.expert.soft or model.space.inferred or not all(hasattr(block, "log_terms") for block in blocks):
        return None
    patches = Patches.of(model, np.asarray(in_values.successors.matters), float(model.expert.alpha))
    return None if patches is None else PatchTarget(**vars(in_values), patches=patches)
