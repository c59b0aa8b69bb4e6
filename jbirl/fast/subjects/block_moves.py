"""One iteration over a hierarchy: the population and the subjects move in turn, each under the exact density.

    centred      HMC on the population, with the subjects where they are. It solves nothing.
    population   HMC on the head, with the subjects carried along, or if they are few moving too. Its gradient is the
                 stand-ins', or else the exact one.
    leap         HMC on each subject, on its stand-in's gradient; or now and then a fresh draw about its stand-in.
    glide        HMC on each subject, with the exact gradient.

Given the population, subjects are independent, so each accepts or rejects alone, however many there are. The moves that
solve are turns of one loop, so that the likelihood is compiled once, and its gradient once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from jbirl.core.tracing import AnyArray, lanes_last
from jbirl.fast.subjects.stand_ins import HOPELESS, HOPELESS_AN_ARGUMENT
from jbirl.fast.subjects.target import SubjectTarget, Visit
from jbirl.inference.hamiltonian import DIVERGENT_ENERGY
from jbirl.inference.metric import Metric
from jbirl.inference.sampler import Info, metropolis, normals_and_uniforms
from jbirl.inference.target import Point, Position
from jbirl.model.populations.population import BySubject
from jbirl.model.subject_likelihood import PerSubject

POPULATION, LEAP, GLIDE, CENTRED = range(4)
FEW_SUBJECTS = 48


class BlockState(NamedTuple):
    point: Point
    visit: Visit
    gradient: Float[AnyArray, "... head"]
    steps: Float[AnyArray, "... 4 subjects"]
    """Each move's step size. The population's is the same for all subjects."""


class BlockTuning(NamedTuple):
    metric: Metric
    moves: Int[AnyArray, " 2"]
    """The first to make and the last."""
    leapfrogs: Int[AnyArray, " 4"]
    """With none, a glide only finds the gradient where it is."""
    longest: Float[AnyArray, " 4"]
    acceptance: Float[AnyArray, " 4"]
    """What the step sizes aim for."""
    is_exact: Bool[AnyArray, " 3"]
    """Whether each move follows the exact gradient."""
    is_climbing: Bool[ScalarLike, ""]
    """Whether the population takes any higher point, since far from the posterior the stand-ins promise too much; and a
    subject any so much higher that its own could hold no mass."""
    takes_subjects: Bool[ScalarLike, ""]
    """Whether the subjects move with the population, whose one test must then bear all their errors."""
    gain: ScalarLike


def _fresh_draws(subjects: int) -> tuple[float, int]:
    """Their share of the leaps, and half the degrees of freedom of their Student t.

    Among many subjects, one is always far out where its stand-in's gradient is wrong, and heavy tails are its way back.
    """
    return (0.15, 4) if subjects <= FEW_SUBJECTS else (0.2, 1)


def iterate(
    target: SubjectTarget, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray
) -> tuple[BlockState, Info]:
    subjects = target.population.shape[1]
    counts = 4 * target.size, (6 + _fresh_draws(subjects)[1]) * subjects
    normals, uniforms = normals_and_uniforms(key, *counts)
    return _transition((target, tuning), (state, normals.reshape(4, -1), uniforms.reshape(-1, subjects)))


def _like_a_transition(lanes: Any) -> tuple[BlockState, Info]:
    number = lanes[0].point.log_density
    return lanes[0], Info(number, number > 0, number)


@functools.partial(lanes_last, like=_like_a_transition)
def _transition(shared: tuple[SubjectTarget, BlockTuning], lanes: Any) -> tuple[BlockState, Info]:
    (target, tuning), (state, normals, uniforms) = shared, lanes
    # Each move has its own momentum, since where one move ends depends on the one that it had.
    population, spare = target.population, target.population.split(normals[CENTRED])
    fresh_share = jnp.where(tuning.is_climbing, 0.5, _fresh_draws(population.shape[1])[0])
    is_fresh, jitter = uniforms[4] < fresh_share, uniforms[5]
    # Often a shorter step frees a chain from a place that is stiffer than the rest.
    jitter = jnp.minimum(0.8 + 0.4 * jitter, 0.1 + 3 * jitter)
    centred = functools.partial(_centred, target, tuning, spare[0], jitter[0], uniforms[CENTRED, 0])
    state = jax.lax.cond(tuning.leapfrogs[CENTRED] > 0, centred, lambda state: state, state)

    def move(kind: Array, carry: tuple[BlockState, Info]) -> tuple[BlockState, Info]:
        (state, info), is_joint, momentum = carry, kind == POPULATION, normals[kind]
        sizes = state.steps[kind] * jitter
        step_size = _for_each(target, is_joint * sizes[0], jnp.where(is_joint, tuning.takes_subjects * sizes[0], sizes))
        state, proposal, later = _trajectory(target, tuning, kind, state, momentum, step_size)
        spent_by_head, spent = population.split((momentum - later) * (momentum + later) / 2)
        standard, is_drawn = population.split(state.point.position)[1], is_fresh & (kind == LEAP)
        drawn, correction = _afresh(standard, spare[1], uniforms[6:])
        hopeless = HOPELESS + HOPELESS_AN_ARGUMENT * len(standard)
        correction = jnp.where(tuning.is_climbing, correction.clip(-2 * hopeless), correction)
        head, reached = population.split(proposal.point.position)
        position = population.joined(head, jnp.where(is_drawn, drawn, reached))
        known = proposal.visit, proposal.point.guess
        found, guess = jax.lax.cond(tuning.is_exact[kind], lambda: known, lambda: target.visit(position, known[1]))

        each = found.levels - state.visit.levels + jnp.where(is_drawn, correction, spent.sum(0))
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
        gradient = jnp.where(is_joint, jnp.where(head_moved, proposal.gradient, state.gradient), carry[0].gradient)

        acceptance = jnp.exp(jnp.minimum(log_ratio, 0))
        is_telling = ~is_drawn & (tuning.leapfrogs[kind] > 0)
        steps = _adapted(state.steps, kind, acceptance, is_telling * tuning.gain, tuning)
        # A proposal at which values are infinite is refused in the ordinary way.
        diverged = is_joint & (jnp.isnan(joint) | (jnp.isfinite(joint) & (joint < -DIVERGENT_ENERGY)))
        share = acceptance.mean(0) / (tuning.moves[1] + 1 - tuning.moves[0])
        kept = jnp.where(_for_each(target, head_moved, accepted & ~is_drawn), later, momentum)
        info = Info(info.acceptance + share, info.diverged | diverged, (kept**2).sum(0) / 2 - point.log_density)
        return BlockState(point, visit, gradient, steps), info

    zero = jnp.zeros_like(state.point.log_density)
    return jax.lax.fori_loop(tuning.moves[0], tuning.moves[1] + 1, move, (state, Info(zero, zero > 0, zero)))


def _adapted(steps: Any, kind: Any, acceptance: Array, gain: ScalarLike, tuning: BlockTuning) -> Array:
    step = steps[kind] * jnp.exp(gain * (acceptance - tuning.acceptance[kind]))
    return steps.at[kind].set(jnp.minimum(step, tuning.longest[kind]))


def _centred(
    target: SubjectTarget, tuning: BlockTuning, momentum: Position, jitter: Array, uniform: Array, state: BlockState
) -> BlockState:
    is_shared, leapfrogs = target.moves_likelihood[:, None], tuning.leapfrogs[CENTRED]
    step_size = jitter * state.steps[CENTRED, 0]

    def leapfrog(index: Array, flight: tuple[Array, ...]) -> tuple[Array, ...]:
        head, momentum, first, _ = flight
        head += jnp.where(is_shared | (index == 0), 0, step_size * tuning.metric.velocity(momentum))
        level, pull_back = jax.vjp(lambda head: target.given_subjects(head, state.visit.theta), head)
        kick = tuning.metric.whiten(jnp.where(is_shared, 0, pull_back(jnp.ones_like(level))[0]))
        share = (jnp.asarray(index > 0, float) + (index < leapfrogs)) / 2
        return head, momentum + share * step_size * kick, jnp.where(index == 0, level, first), level

    start = state.point.position[: len(momentum)], momentum, 0 * uniform, 0 * uniform
    head, later, first, last = jax.lax.fori_loop(0, leapfrogs + 1, leapfrog, start)
    log_ratio = last - first + ((momentum - later) * (momentum + later)).sum(0) / 2
    here, there = (state.point.position, state.visit), target.with_head(head, state.visit)
    (position, visit), acceptance = metropolis(here, there, there[1].levels.sum(0), log_ratio, uniform)
    steps = _adapted(state.steps, CENTRED, acceptance, tuning.gain, tuning)
    return BlockState(target.point(position, visit, state.point.guess), visit, state.gradient, steps)


def _for_each(target: SubjectTarget, of_head: Array, of_subjects: PerSubject) -> Position:
    """A number for each coordinate."""
    head = jnp.broadcast_to(of_head, (target.population.hyperprior.size, *of_head.shape))
    return jnp.concatenate([head, jnp.repeat(of_subjects, target.population.shape[0], axis=0)])


def _trajectory(
    target: SubjectTarget, tuning: BlockTuning, kind: Array, state: BlockState, momentum: Position, step_size: Position
) -> tuple[BlockState, BlockState, Position]:
    """The start with its gradients, which other moves have outdated; the end; and the momentum there."""
    size, leapfrogs = target.population.hyperprior.size, tuning.leapfrogs[kind]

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

    start = (state.gradient, state.visit.slopes), state, momentum
    (gradient, slopes), end, momentum = jax.lax.fori_loop(0, leapfrogs + 1, leapfrog, start)
    return state._replace(gradient=gradient, visit=state.visit._replace(slopes=slopes)), end, momentum


def _afresh(standard: BySubject, normals: BySubject, uniforms: Array) -> tuple[BySubject, PerSubject]:
    """A draw from a Student t with twice as many degrees of freedom as there are `uniforms`, and the log ratio of its
    densities at the old point and the new.
    """
    freedom = 2 * len(uniforms)
    drawn = normals * jnp.sqrt(freedom / (-2 * jnp.log(uniforms).sum(0)))
    return drawn, (freedom + len(drawn)) / 2 * jnp.log((freedom + (drawn**2).sum(0)) / (freedom + (standard**2).sum(0)))
