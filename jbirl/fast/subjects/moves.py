"""One iteration over a hierarchy: a centred move of the population, which solves nothing, and then one trajectory.

The trajectory follows the surrogates' gradient or the exact one, and is tested by the exact density. Either the
subjects move alone, and then each accepts or rejects for itself, since given the population they are independent. Or
all move together, which is plain Hamiltonian Monte Carlo on everything, with one test for all. Where that test would
add up the errors of too many surrogates, the hyperparameters only carry the subjects along.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from jbirl.core.tracing import AnyArray
from jbirl.fast.subjects.proposals import UNIFORMS, Proposals
from jbirl.fast.subjects.surrogates import HOPELESS, HOPELESS_AN_ARGUMENT
from jbirl.fast.subjects.target import Solved, SubjectTarget, Terms
from jbirl.inference.hamiltonian import DIVERGENT_ENERGY
from jbirl.inference.metric import Metric
from jbirl.inference.sampler import Info, in_lanes, metropolis, normals_and_uniforms
from jbirl.inference.target import Point, Position
from jbirl.model.subject_likelihood import PerSubject

ALONE, TOGETHER, ALONE_EXACTLY, TOGETHER_EXACTLY, CENTRED = range(5)
ACCEPTANCE = np.array([0.5, 0.5, 0.7, 0.75, 0.8])
REFINED_SHARE = 1 / 3


class BlockState(NamedTuple):
    point: Point
    terms: Terms
    proposed: Terms
    """At the last proposal. The surrogates learn from those that were refused too."""
    gradient: Float[AnyArray, "... hyper"]
    steps: Float[AnyArray, "... 5 subjects"]
    """Each move's step size. That of the hyperparameters is the same for all subjects."""
    move: Int[AnyArray, "..."]


class BlockTuning(NamedTuple):
    metric: Metric
    proposals: Proposals
    early: Float[AnyArray, "points size"]
    """Where the chains were at first. `proposals` cover these too, so that no mode is forgotten."""
    fresh_share: ScalarLike
    """Of the moves alone, those that are draws from `proposals` in place of a trajectory."""
    schedule: Int[AnyArray, " turns"]
    """Moves, of which an iteration takes one."""
    leapfrogs: Int[AnyArray, " 5"]
    longest: Float[AnyArray, "5 subjects"]
    pace: Float[AnyArray, " subjects"]
    """In a move together, each one's step over the hyperparameters'. At 0 it is only carried."""
    widths: Float[AnyArray, " subjects"]
    """Of each one's posterior, which sets the length of its moves alone."""
    is_climbing: Bool[ScalarLike, ""]
    """Whether the population takes any higher point, since far from the posterior the surrogates promise too much; and
    a subject any so much higher that its own could hold no mass."""
    gain: ScalarLike
    refinement: Int[AnyArray, ""]
    """Some moves together take this many times as many steps, each as much shorter. Where an sd is small, the subjects
    pin their typical value far more tightly, and a chain that came there with long steps could not leave."""
    when_carried: Float[AnyArray, " 2"]
    """From before a trial of other moves: the speed of mixing, and the step of the move together."""
    chains: Int[AnyArray, ""]
    """While there are explorers, how many of them go on."""


def iterate(
    target: SubjectTarget, tuning: BlockTuning, state: BlockState, key: PRNGKeyArray, share: Float[Array, ""]
) -> tuple[BlockState, Info]:
    subjects, (turn, rest) = target.population.shape[1], jnp.divmod(share * len(tuning.schedule), 1)
    move = jnp.asarray(tuning.schedule)[turn.astype(int)]
    refinement = jnp.where((move == TOGETHER) & (rest < REFINED_SHARE), tuning.refinement, 1)
    tuning = tuning._replace(refinement=refinement)
    normals, uniforms = normals_and_uniforms(key, 2 * target.size, (4 + UNIFORMS) * subjects)
    return _transition((target, tuning, move), (state, normals.reshape(2, -1), uniforms.reshape(-1, subjects)))


@in_lanes
def _transition(shared: tuple[SubjectTarget, BlockTuning, Array], lanes: Any) -> tuple[BlockState, Info]:
    (target, tuning, move), (state, (momentum, spare), uniforms) = shared, lanes
    population, is_together, is_exact = target.population, move % 2 == TOGETHER, move >= ALONE_EXACTLY
    # Often a shorter step frees a chain from a place that is stiffer than the rest.
    (jitter, test, centred_test, freshness), spare = uniforms[:4], population.split(spare)
    jitter = jnp.minimum(0.8 + 0.4 * jitter, 0.1 + 3 * jitter)
    centred = functools.partial(_centred, target, tuning, spare[0], jitter[0], centred_test[0])
    state = jax.lax.cond(tuning.leapfrogs[CENTRED] > 0, centred, lambda state: state, state)

    sizes = state.steps[move] * jitter * (tuning.leapfrogs[move] > 0) / tuning.refinement
    own_sizes = jnp.where(is_together, tuning.pace[:, None] * sizes[0], sizes)
    step_size = _for_each(target, is_together * sizes[0], own_sizes)
    gradient, end, solved, later = _trajectory(target, state, tuning, move, momentum, step_size)

    is_drawn = (move == ALONE) & (freshness < tuning.fresh_share)
    drawn, correction = tuning.proposals.instead_of(population.split(state.point.position)[1], spare[1], uniforms[4:])
    hopeless = HOPELESS + HOPELESS_AN_ARGUMENT * len(drawn)
    correction = jnp.where(tuning.is_climbing, correction.clip(-2 * hopeless), correction)
    hyper, reached = population.split(end)
    position = population.joined(hyper, jnp.where(is_drawn, drawn, reached))
    found, guess = target.terms_from(position, solved, is_exact)

    spent_by_hyper, spent = population.split((momentum - later) * (momentum + later) / 2)
    each = found.levels - state.terms.levels + jnp.where(is_drawn, correction, spent.sum(0))
    credit = jnp.where(tuning.is_climbing, spent_by_hyper.sum(0).clip(0), spent_by_hyper.sum(0))
    joint = each.sum(0) + found.log_prior - state.terms.log_prior + credit
    is_finite = jnp.isfinite(jnp.where(is_together, found.levels.sum(0) + found.log_prior, found.levels))
    log_ratio = jnp.where(is_together, joint, each)
    log_ratio = jnp.where(is_finite & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
    accepted = jnp.log(jnp.where(is_together, test[:1], test)) < log_ratio

    hyper_moved = accepted[0] | ~is_together
    moved = _for_each(target, hyper_moved, accepted)
    terms = jax.tree.map(jnp.where, Terms(moved, hyper_moved, *[accepted] * 3), found, state.terms)
    point = target.point(jnp.where(moved, position, state.point.position), terms, guess)
    acceptance = jnp.exp(jnp.minimum(log_ratio, 0))
    steps = _adapted(state.steps, move, acceptance, (~is_drawn & (tuning.refinement == 1)) * tuning.gain, tuning)
    # A proposal at which values are infinite is refused in the ordinary way.
    diverged = is_together & (jnp.isnan(joint) | (jnp.isfinite(joint) & (joint < -DIVERGENT_ENERGY)))
    kept = jnp.where(_for_each(target, hyper_moved, accepted & ~is_drawn), later, momentum)
    info = Info(acceptance.mean(0), diverged, (kept**2).sum(0) / 2 - point.log_density)
    return BlockState(point, terms, found, gradient, steps, jnp.full_like(state.move, move)), info


def _trajectory(
    target: SubjectTarget, state: BlockState, tuning: BlockTuning, move: Array, momentum: Position, step_size: Position
) -> tuple[Position, Position, Solved, Position]:
    """The hyperparameters' gradient at the start, and the position, what was solved and the momentum at the end."""
    size, leapfrogs = target.population.hyperprior.size, tuning.leapfrogs[move] * tuning.refinement

    def leapfrog(index: Array, flight: tuple[Any, ...]) -> tuple[Any, ...]:
        first, position, solved, momentum = flight
        velocity = jnp.concatenate([tuning.metric.velocity(momentum[:size]), momentum[size:]])
        position += jnp.where((index > 0) & (step_size > 0), step_size * velocity, 0)
        gradient, solved = target.gradient_at(position, solved.guess, move >= ALONE_EXACTLY)
        share = step_size * (jnp.asarray(index > 0, float) + (index < leapfrogs)) / 2
        kick = jnp.where(
            share > 0, share * jnp.concatenate([tuning.metric.whiten(gradient[:size]), gradient[size:]]), 0
        )
        first = jnp.where(index == 0, gradient[:size], first)
        return first, position, solved, momentum + kick

    solved = Solved(state.terms.totals, state.terms.slopes, state.point.guess)
    return jax.lax.fori_loop(0, leapfrogs + 1, leapfrog, (state.gradient, state.point.position, solved, momentum))


def _centred(
    target: SubjectTarget, tuning: BlockTuning, momentum: Position, jitter: Array, uniform: Array, state: BlockState
) -> BlockState:
    is_shared, leapfrogs = target.is_held[:, None], tuning.leapfrogs[CENTRED]
    step_size = jitter * state.steps[CENTRED, 0]

    def leapfrog(index: Array, flight: tuple[Array, ...]) -> tuple[Array, ...]:
        hyper, momentum, first, _ = flight
        hyper += jnp.where(is_shared | (index == 0), 0, step_size * tuning.metric.velocity(momentum))
        level, pull_back = jax.vjp(lambda hyper: target.given_subjects(hyper, state.terms.theta), hyper)
        kick = tuning.metric.whiten(jnp.where(is_shared, 0, pull_back(jnp.ones_like(level))[0]))
        share = (jnp.asarray(index > 0, float) + (index < leapfrogs)) / 2
        return hyper, momentum + share * step_size * kick, jnp.where(index == 0, level, first), level

    start = state.point.position[: len(momentum)], momentum, 0 * uniform, 0 * uniform
    hyper, later, first, last = jax.lax.fori_loop(0, leapfrogs + 1, leapfrog, start)
    log_ratio = last - first + ((momentum - later) * (momentum + later)).sum(0) / 2
    here, there = (state.point.position, state.terms), target.with_hyper(hyper, state.terms)
    (position, terms), acceptance = metropolis(here, there, there[1].levels.sum(0), log_ratio, uniform)
    steps = _adapted(state.steps, CENTRED, acceptance, tuning.gain, tuning)
    return state._replace(point=target.point(position, terms, state.point.guess), terms=terms, steps=steps)


def _adapted(steps: Any, move: Any, acceptance: Array, gain: ScalarLike, tuning: BlockTuning) -> Array:
    step = steps[move] * jnp.exp(gain * (acceptance - jnp.asarray(ACCEPTANCE)[move]))
    return steps.at[move].set(jnp.minimum(step, tuning.longest[move, :, None]))


def _for_each(target: SubjectTarget, of_hyper: Array, of_subjects: PerSubject) -> Position:
    """A number for each coordinate."""
    hyper = jnp.broadcast_to(of_hyper, (target.population.hyperprior.size, *of_hyper.shape))
    return jnp.concatenate([hyper, jnp.repeat(of_subjects, target.population.shape[0], axis=0)])
