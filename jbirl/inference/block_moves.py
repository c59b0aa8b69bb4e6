"""One iteration over a hierarchy: the population and the subjects move in turn, each under the exact density.

    population   HMC on the head, with the subjects carried along. Its force is the stand-ins', or else the exact one.
    leap         Each subject swings about its stand-in, by a step that a Student t would always accept.
    glide        HMC on each subject, with the exact gradient.

Given the population, subjects are independent, so each accepts or rejects alone, however many there are. The moves are
turns of one loop, so that the likelihood is compiled once, and its gradient once.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from jbirl.inference.hamiltonian import DIVERGENT_ENERGY
from jbirl.inference.metric import Metric
from jbirl.inference.sampler import Info, normals_and_uniforms
from jbirl.subjects.likelihood import PerSubject
from jbirl.subjects.population import BySubject
from jbirl.targets.stand_ins import HOPELESS, HOPELESS_AN_ARGUMENT
from jbirl.targets.subjects import SubjectTarget, Visit
from jbirl.targets.target import Point, Position
from jbirl.tracing import AnyArray, lanes_last

POPULATION, LEAP, GLIDE = range(3)
TARGET_ACCEPTANCE = np.array([0.7, 0.35, 0.7])
# The share of leaps that forget where they start, however short the others are.
FULL_LEAPS = 0.2
# The t's degrees of freedom are the varying parameters plus twice this.
HALF_FREEDOM = 3


class BlockState(NamedTuple):
    point: Point
    visit: Visit
    force: Float[AnyArray, "... head"]
    steps: Float[AnyArray, "... 3 subjects"]
    """Each move's step size, or angle. The population's is the same for all subjects."""


class BlockTuning(NamedTuple):
    metric: Metric
    moves: Int[AnyArray, " 2"]
    """The first to make and the last."""
    leapfrogs: Int[AnyArray, " 3"]
    """With none, a glide only finds the gradient where it is."""
    longest: Float[AnyArray, " 3"]
    is_exact: Bool[AnyArray, " 3"]
    """Whether each move follows the exact gradient."""
    is_climbing: Bool[ScalarLike, ""]
    """Whether the population takes any higher point, since far from the posterior the stand-ins promise too much; and a
    subject any so much higher that its own could hold no mass."""
    gain: ScalarLike


def iterate(
    target: SubjectTarget, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray
) -> tuple[BlockState, Info]:
    varying, subjects = target.population.shape
    counts = target.size + varying * subjects, (5 + varying + HALF_FREEDOM) * subjects
    normals, uniforms = normals_and_uniforms(key, *counts)
    return _transition((target, tuning), (state, normals, uniforms.reshape(-1, subjects)))


def _like_a_transition(lanes: Any) -> tuple[BlockState, Info]:
    number = lanes[0].point.log_density
    return lanes[0], Info(number, number > 0, number)


@functools.partial(lanes_last, like=_like_a_transition)
def _transition(shared: tuple[SubjectTarget, BlockTuning], lanes: Any) -> tuple[BlockState, Info]:
    (target, tuning), (state, normals, uniforms) = shared, lanes
    population, momentum = target.population, normals[: target.size]
    is_full, jitter = uniforms[3] < jnp.where(tuning.is_climbing, 0.5, FULL_LEAPS), uniforms[4]

    def move(kind: Array, carry: tuple[BlockState, Info]) -> tuple[BlockState, Info]:
        (state, info), is_joint = carry, kind == POPULATION
        step = state.steps[kind]
        # Now and then a much shorter step frees a chain from a place that is stiffer than the rest.
        sizes = step * jnp.minimum(0.8 + 0.4 * jitter, 0.1 + 15 * jitter)
        step_size = _for_each(target, is_joint * sizes[0], ~is_joint * sizes)
        state, proposal, later = _trajectory(target, tuning, kind, state, momentum, step_size)
        spent_by_head, spent = population.split((momentum - later) * (momentum + later) / 2)
        head, standard = population.split(state.point.position)
        leapt, correction = _leap(standard, jnp.where(is_full, math.pi / 2, step), normals[target.size :], uniforms[5:])
        hopeless = HOPELESS + HOPELESS_AN_ARGUMENT * len(standard)
        correction = jnp.where(tuning.is_climbing, correction.clip(-2 * hopeless), correction)
        position = jnp.where(kind == LEAP, population.joined(head, leapt), proposal.point.position)
        known = proposal.visit, proposal.point.guess
        found, guess = jax.lax.cond(tuning.is_exact[kind], lambda: known, lambda: target.visit(position, known[1]))

        each = found.levels - state.visit.levels + jnp.where(kind == LEAP, correction, spent.sum(0))
        credit = jnp.where(tuning.is_climbing, spent_by_head.sum(0).clip(0), spent_by_head.sum(0))
        joint = each.sum(0) + found.log_prior - state.visit.log_prior + credit
        is_finite = jnp.isfinite(jnp.where(is_joint, found.levels.sum(0) + found.log_prior, found.levels))
        log_ratio = jnp.where(is_joint, joint, each)
        log_ratio = jnp.where(is_finite & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
        accepted = jnp.log(jnp.where(is_joint, uniforms[kind, :1], uniforms[kind])) < log_ratio
        head_moved = accepted[0] | ~is_joint
        moved = _for_each(target, head_moved, accepted)
        visit = jax.tree.map(jnp.where, Visit(moved, head_moved, *[accepted] * 3), found, state.visit)
        point = target.point(jnp.where(moved, position, state.point.position), visit, guess)
        force = jnp.where(is_joint, jnp.where(head_moved, proposal.force, state.force), carry[0].force)

        acceptance = jnp.exp(jnp.minimum(log_ratio, 0))
        is_telling = jnp.where(kind == LEAP, ~is_full, tuning.leapfrogs[kind] > 0)
        step *= jnp.exp(is_telling * tuning.gain * (acceptance - jnp.asarray(TARGET_ACCEPTANCE)[kind]))
        steps = state.steps.at[kind].set(jnp.minimum(step, tuning.longest[kind]))
        # A proposal at which values are infinite is refused in the ordinary way.
        diverged = is_joint & (jnp.isnan(joint) | (jnp.isfinite(joint) & (joint < -DIVERGENT_ENERGY)))
        share = acceptance.mean(0) / (tuning.moves[1] + 1 - tuning.moves[0])
        info = info._replace(acceptance=info.acceptance + share, diverged=info.diverged | diverged)
        return BlockState(point, visit, force, steps), info

    zero = jnp.zeros_like(state.point.log_density)
    return jax.lax.fori_loop(tuning.moves[0], tuning.moves[1] + 1, move, (state, Info(zero, zero > 0, zero + jnp.nan)))


def _for_each(target: SubjectTarget, of_head: Array, of_subjects: PerSubject) -> Position:
    """A number for each coordinate."""
    head = jnp.broadcast_to(of_head, (target.population.head.size, *of_head.shape))
    return jnp.concatenate([head, jnp.repeat(of_subjects, target.population.shape[0], axis=0)])


def _trajectory(
    target: SubjectTarget, tuning: BlockTuning, kind: Array, state: BlockState, momentum: Position, step_size: Position
) -> tuple[BlockState, BlockState, Position]:
    """The start with its gradients, which other moves have outdated; the end; and the momentum there."""
    size, leapfrogs = target.population.head.size, tuning.leapfrogs[kind]

    def leapfrog(index: Array, flight: tuple[Any, BlockState, Position]) -> tuple[Any, BlockState, Position]:
        first, here, momentum = flight
        velocity = jnp.concatenate([tuning.metric.velocity(momentum[:size]), momentum[size:]])
        position = here.point.position + jnp.where((index > 0) & (step_size > 0), step_size * velocity, 0)
        pull, found, guess = target.pull(position, here.point.guess, tuning.is_exact[kind])
        share = step_size * (jnp.asarray(index > 0, float) + (index < leapfrogs)) / 2
        kick = jnp.concatenate([tuning.metric.whiten(pull[:size]), pull[size:]])
        first = jax.tree.map(functools.partial(jnp.where, index == 0), (pull[:size], found.slopes), first)
        here = BlockState(here.point._replace(position=position, guess=guess), found, pull[:size], here.steps)
        return first, here, momentum + jnp.where(share > 0, share * kick, 0)

    start = (state.force, state.visit.slopes), state, momentum
    (force, slopes), end, momentum = jax.lax.fori_loop(0, (leapfrogs + 1) * (kind != LEAP), leapfrog, start)
    return state._replace(force=force, visit=state.visit._replace(slopes=slopes)), end, momentum


def _leap(standard: BySubject, angle: PerSubject, normals: Array, uniforms: Array) -> tuple[BySubject, PerSubject]:
    """A proposal that is reversible under a Student t, and the log of the ratio of that t's densities.

    The t is a normal whose variance is random. That is drawn given the point, which then turns by `angle` under it.
    """
    freedom = 2 * len(uniforms) - len(standard)
    distance = freedom + (standard**2).sum(0)
    sd = jnp.sqrt(distance / (-2 * jnp.log(uniforms).sum(0)))
    proposal = jnp.cos(angle) * standard + jnp.sin(angle) * sd * normals.reshape(standard.shape)
    return proposal, len(uniforms) * jnp.log((freedom + (proposal**2).sum(0)) / distance)
