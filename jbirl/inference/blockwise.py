"""The default sampler of a hierarchy: the subjects and the population move in turn, each under the exact density.

leap         Each subject swings about its stand-in, by a step that a Student t would always accept. One exact value.
population   HMC on the head, with the subjects carried along. Its force is the stand-ins', or else the exact one.
glide        HMC on each subject, with the exact gradient: in warm-up, and where leaps have to be short.

Given the population, subjects are independent. Each accepts or rejects alone, however many there are.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from jbirl.inference.hamiltonian import DIVERGENT_ENERGY, FINE_METRIC, METRIC, STEP_SIZE, within_chains
from jbirl.inference.metric import Metric, dense_metric, metric_width
from jbirl.inference.sampler import APPROACH, Ensemble, Info, Phase, StepOnce, Trace, normals_and_uniforms
from jbirl.targets.subjects import SubjectTarget, Visit
from jbirl.targets.target import Point
from jbirl.tracing import AnyArray, lanes_last

LEAP, POPULATION, GLIDE = range(3)
STAND_INS = "stand-ins"
PHASES = (
    Phase(APPROACH, 4, 1.5),
    Phase(STAND_INS, 16, 0.6),
    Phase(METRIC, 20, 0.5),
    Phase(FINE_METRIC, 30, 0.3),
    Phase(STEP_SIZE, 15, 0.2),
)
LEAP_ACCEPTANCE, HMC_ACCEPTANCE = 0.35, 0.7
# The share of leaps that forget where they start, however short the others are.
FULL_LEAPS = 0.2
# A trajectory of this length forgets its start. Cheap moves give way to exact ones below the shorter lengths.
LENGTH, SHORTEST_LEAP, SHORTEST_CHEAP_TRAJECTORY = 1.6, 0.45, 0.35
CHEAP_LEAPFROGS, EARLY_LEAPFROGS, MAX_LEAPFROGS = 6, 2, 48
LONGEST_APPROACH_STEP = 20.0


class Steps(NamedTuple):
    """How far each kind of move goes."""

    angle: Float[AnyArray, "... subjects"]
    population: Float[AnyArray, "..."]
    glide: Float[AnyArray, "... subjects"]


class BlockState(NamedTuple):
    point: Point
    visit: Visit
    force: Float[AnyArray, "... head"]
    steps: Steps


class BlockTuning(NamedTuple):
    metric: Metric
    # The first move and the last to make.
    moves: Int[AnyArray, " 2"]
    leapfrogs: Int[AnyArray, " 3"]
    longest: Float[AnyArray, " 3"]
    # Whether the population takes the exact force, and whether the subjects go on gliding after warm-up.
    is_exact: Bool[AnyArray, " 2"]
    gain: ScalarLike


@dataclass(frozen=True)
class Blockwise:
    name: ClassVar[str] = "hmc"
    draws_an_effective_sample: ClassVar[int] = 100
    uses_forces: ClassVar[bool] = True

    def phases(self, chains: int, target: Any) -> tuple[Phase, ...]:
        """Longer with few chains, or where a stand-in or the metric has much to learn."""
        stretch = np.clip(max(8, len(target.arguments) / 2, metric_width(target) / 8) / chains, 1, 8)
        return tuple(phase._replace(iterations=math.ceil(stretch * phase.iterations)) for phase in PHASES)

    def start(self, target: Any, point: Point) -> Ensemble:
        chains, subjects, size = len(point.position), target.population.shape[1], target.population.head.size
        each, slopes = np.zeros((chains, subjects)), np.zeros((chains, len(target.arguments), subjects))
        visit, steps = (
            Visit(point.theta, each[:, 0], each - np.inf, each, slopes),
            Steps(each + 1, each[:, 0] + 0.02, each + 0.1),
        )
        metric = dense_metric(target.first_scale[:size], size - metric_width(target))
        tuning = BlockTuning(metric, np.array([LEAP, GLIDE]), np.zeros(3, int), np.ones(3), np.zeros(2, bool), 0.0)
        return Ensemble(target, tuning, BlockState(point, visit, np.zeros((chains, size)), steps))

    def step(
        self, target: Any, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray, share: Float[Array, ""]
    ) -> tuple[BlockState, Info]:
        varying, subjects = target.population.shape
        normals, uniforms = normals_and_uniforms(key, target.size + varying * subjects, (varying + 8) * subjects)
        return _transition((target, tuning), (state, normals, uniforms.reshape(-1, subjects)))

    def work(self, ensemble: Ensemble) -> float:
        tuning = ensemble.tuning
        gradients = (tuning.leapfrogs[1:] + 1) @ [tuning.is_exact[0], tuning.moves[1] == GLIDE]
        return ensemble.target.cost * (2 + 3 * float(gradients))

    def learn(self, phase: Phase, trace: Trace, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        assert isinstance(target, SubjectTarget)
        late, size = trace.late(0.75).state, target.population.head.size
        if phase.name != APPROACH:
            pooled = (np.broadcast_to(np.exp(np.log(part).mean(axis=(0, 1))), part[:, 0].shape) for part in late.steps)
            state = state._replace(steps=Steps(*pooled))
        if phase.name == STEP_SIZE:
            return Ensemble(target, tuning, state)
        if (usable := np.isfinite(late.force).all(axis=(1, 2))).any():
            positions, forces = within_chains(late.point.position[usable, :, :size]), within_chains(late.force[usable])
            tuning = tuning._replace(
                metric=tuning.metric.updated(positions, forces, np.zeros(size), arrived=phase.name != APPROACH)
            )
        if tuning.moves[1] == GLIDE:
            theta, _, levels, _, slopes = (np.moveaxis(part.reshape(-1, *part.shape[2:]), 0, -1) for part in late.visit)
            target = target.refitted(theta.T, slopes, levels)
        if phase.name in (METRIC, FINE_METRIC):
            is_short = np.median(state.steps.population) * tuning.leapfrogs[POPULATION] < SHORTEST_CHEAP_TRAJECTORY
            tuning = tuning._replace(is_exact=tuning.is_exact | [is_short, state.steps.angle.min() < SHORTEST_LEAP])
        return Ensemble(target, tuning, state)

    def prepare(self, phase: Phase, ensemble: Ensemble, step: StepOnce) -> Ensemble:
        target, tuning, state = ensemble
        assert isinstance(target, SubjectTarget)
        is_early, steps, size = phase.name in (APPROACH, STAND_INS), state.steps, target.population.head.size
        if is_early or phase.name == METRIC:
            # Stand-ins say nothing of probabilities, and at first little of other shared parameters.
            known = len(target.arguments) if phase.name != APPROACH else target.population.shape[0]
            is_cramped = phase.name == STAND_INS and np.median(steps.angle) < SHORTEST_LEAP
            tuning = tuning._replace(
                is_exact=np.array([known < target.population.pooled, is_cramped or phase.name == APPROACH])
            )
        most = EARLY_LEAPFROGS * max(1, size / 16) ** 0.5 if phase.name == APPROACH else MAX_LEAPFROGS
        needed = np.ceil(
            np.minimum(LENGTH / np.array([np.median(steps.population), np.quantile(steps.glide, 0.02)]), most)
        )
        leapfrogs = np.where(tuning.is_exact, needed, [round(CHEAP_LEAPFROGS * max(1, size / 16) ** 0.33), 0])
        longest = np.full(2, LONGEST_APPROACH_STEP) if phase.name == APPROACH else 1.15 * LENGTH / leapfrogs.clip(1)
        if phase.name in (METRIC, FINE_METRIC):
            longest = np.where(tuning.is_exact, 1.0, longest)
        tuning = tuning._replace(
            moves=np.array([LEAP, GLIDE if is_early or tuning.is_exact[1] else POPULATION]),
            leapfrogs=np.append(0, leapfrogs).astype(int),
            longest=np.append(math.pi / 2, longest),
            gain=phase.gain,
        )
        # The density or the coordinates may have changed, so a glide that goes nowhere finds the levels anew.
        point = state.point._replace(position=target.unconstrain(state.point.theta))
        blank = state._replace(
            point=point, visit=state.visit._replace(levels=np.full_like(state.visit.levels, -np.inf))
        )
        still = tuning._replace(moves=np.array([GLIDE, GLIDE]), leapfrogs=np.zeros(3, int), gain=0.0)
        return Ensemble(target, tuning, step(Ensemble(target, still, blank)))


def _like_a_transition(lanes: Any) -> tuple[BlockState, Info]:
    number = lanes[0].point.log_density
    return lanes[0], Info(number, number > 0, number)


@functools.partial(lanes_last, like=_like_a_transition)
def _transition(shared: tuple[SubjectTarget, BlockTuning], lanes: Any) -> tuple[BlockState, Info]:
    (target, tuning), (state, normals, uniforms) = shared, lanes
    population, momentum = target.population, normals[: target.size]
    (varying, _), size = population.shape, population.head.size

    def for_each(of_head: Any, of_subjects: Array) -> Array:
        """A number for each coordinate."""
        return jnp.concatenate(
            [jnp.broadcast_to(of_head, momentum[:size].shape), jnp.repeat(of_subjects, varying, axis=0)]
        )

    def move(kind: Array, carry: tuple[BlockState, Info]) -> tuple[BlockState, Info]:
        ((point, visit, force, steps), info), is_joint = carry, kind == POPULATION
        is_exact, leapfrogs = (kind == GLIDE) | (is_joint & tuning.is_exact[0]), tuning.leapfrogs[kind]
        # Now and then a much shorter step frees a chain from a place that is stiffer than the rest.
        jitter = jnp.minimum(0.8 + 0.4 * uniforms[3], 0.1 + 15 * uniforms[3])
        step_size = for_each(
            is_joint * steps.population * jitter[0], ~is_joint * steps.glide * uniforms[3].clip(0.1, 0.5) * 2
        )

        def leapfrog(index: Array, flight: tuple[Any, ...]) -> tuple[Any, ...]:
            position, momentum, first, _, guess = flight
            velocity = jnp.concatenate([tuning.metric.velocity(momentum[:size]), momentum[size:]])
            position += jnp.where((index > 0) & (step_size > 0), step_size * velocity, 0)
            pull, found, guess = target.pull(position, guess, is_exact)
            kick = step_size * jnp.concatenate([tuning.metric.whiten(pull[:size]), pull[size:]])
            share = (jnp.asarray(index > 0, float) + (index < leapfrogs)) / 2
            last = pull[:size], found
            first = jax.tree.map(lambda new, old: jnp.where(index == 0, new, old), (pull[:size], found.slopes), first)
            return position, momentum + jnp.where((step_size > 0) & (share > 0), share * kick, 0), first, last, guess

        start = point.position, momentum, (force, visit.slopes), (force, visit), point.guess
        position, later, (force, slopes), (last_force, found), guess = jax.lax.fori_loop(
            0, (leapfrogs + 1) * (kind != LEAP), leapfrog, start
        )
        spent_by_head, spent = population.split((momentum - later) * (momentum + later) / 2)
        leapt, correction = _leap(
            population.split(point.position)[1], steps.angle, normals[target.size :], uniforms[4:]
        )
        position = jnp.where(kind == LEAP, population.joined(position[:size], leapt), position)
        found, guess = jax.lax.cond(is_exact, lambda: (found, guess), lambda: target.visit(position, guess))

        each = found.levels - visit.levels + jnp.where(kind == LEAP, correction, spent.sum(0))
        log_ratio = jnp.where(is_joint, each.sum(0) + found.log_prior - visit.log_prior + spent_by_head.sum(0), each)
        diverged = is_joint & (
            jnp.isnan(log_ratio[0]) | (jnp.isfinite(log_ratio[0]) & (log_ratio[0] < -DIVERGENT_ENERGY))
        )
        is_finite = jnp.isfinite(jnp.where(is_joint, found.levels.sum(0) + found.log_prior, found.levels))
        log_ratio = jnp.where(is_finite & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
        accepted = jnp.log(jnp.where(is_joint, uniforms[kind, :1], uniforms[kind])) < log_ratio
        head_moved = accepted[0] | ~is_joint
        moved = for_each(head_moved, accepted)
        old, masks = visit._replace(slopes=slopes), Visit(moved, head_moved, accepted, accepted, accepted)
        visit = jax.tree.map(jnp.where, masks, found, old)
        point = target.point(jnp.where(moved, position, point.position), visit, guess)
        force = jnp.where(is_joint, jnp.where(head_moved, last_force, force), carry[0].force)

        acceptance = jnp.exp(jnp.minimum(log_ratio, 0))
        excesses = (
            jnp.where(uniforms[4] < FULL_LEAPS, 0, acceptance - LEAP_ACCEPTANCE),
            acceptance[0] - HMC_ACCEPTANCE,
            acceptance - HMC_ACCEPTANCE,
        )
        is_adapted = (kind == np.arange(3)) & ((tuning.leapfrogs > 0) | (np.arange(3) == LEAP))
        steps = Steps(
            *(
                jnp.where(
                    is_adapted[at],
                    jnp.clip(steps[at] * jnp.exp(tuning.gain * excesses[at]), 1e-12, tuning.longest[at]),
                    steps[at],
                )
                for at in range(3)
            )
        )
        share = acceptance.mean(0) / (tuning.moves[1] + 1 - tuning.moves[0])
        return BlockState(point, visit, force, steps), Info(
            info.acceptance + share, info.diverged | diverged, info.energy
        )

    zero = jnp.zeros_like(state.point.log_density)
    return jax.lax.fori_loop(tuning.moves[0], tuning.moves[1] + 1, move, (state, Info(zero, zero > 0, zero + jnp.nan)))


def _leap(
    standard: Float[Array, "varying subjects lanes"],
    angle: Float[Array, "subjects lanes"],
    normals: Array,
    uniforms: Array,
) -> tuple[Float[Array, "varying subjects lanes"], Float[Array, "subjects lanes"]]:
    """A proposal that is reversible under a Student t, and the log of the ratio of that t's densities.

    The t is a normal whose variance is random. That is drawn given the point, which then turns by `angle` under it.
    """
    half = len(uniforms) - 1
    freedom = 2 * half - len(standard)
    distance = freedom + (standard**2).sum(0)
    sd = jnp.sqrt(distance / (-2 * jnp.log(uniforms[1:]).sum(0)))
    angle = jnp.where(uniforms[0] < FULL_LEAPS, math.pi / 2, angle)
    proposal = jnp.cos(angle) * standard + jnp.sin(angle) * sd * normals.reshape(standard.shape)
    return proposal, half * jnp.log((freedom + (proposal**2).sum(0)) / distance)
