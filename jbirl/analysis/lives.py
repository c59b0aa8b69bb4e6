"""Playing an agent that remembers, or that reads columns: each subject's episodes one after another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.analysis.outcomes import Outcomes
from jbirl.analysis.players import ENTRIES_AT_ONCE, Plans, Played, Players, Starts, drawn
from jbirl.analysis.variants import Course
from jbirl.core.errors import InputError
from jbirl.core.sparse import rank_in_group
from jbirl.core.tracing import in_precision
from jbirl.data.decisions import UNSEEN, Decisions
from jbirl.mdp.task_table import Positions
from jbirl.model.agents.agent import Agent, Memory, masked_logits
from jbirl.model.agents.world import Situation, World
from jbirl.model.evidence.observations import Behaviour, in_each_lane
from jbirl.model.evidence.sequences import Lived, Sequences, first_memory, life_of_each_row, log_policy_from, remembered
from jbirl.model.likelihood import WorldLikelihood

Shown = tuple[World, Behaviour]


def lived_again(
    generator: np.random.Generator, players: Players, starts: Starts, draw: Positions, course: Course | None = None
) -> Iterator[Played]:
    """A life is a subject's episodes between resets, under one draw. Where an episode comes again, so does it."""
    copy = rank_in_group(np.unique([draw, starts.observed], return_inverse=True, axis=1)[1].ravel())
    own = _life_of_each_episode(players.observed, players.problem.expert)[starts.observed]
    life = np.unique([draw, starts.subject, own, copy], return_inverse=True, axis=1)[1].ravel()
    if not players.problem.expert.remembers:
        life = np.arange(len(life))
    order, lives = np.lexsort((starts.observed, life)), int(life.max(initial=-1)) + 1
    edges = np.searchsorted(life[order], np.arange(lives + 1))
    width = int(np.clip(ENTRIES_AT_ONCE // players.in_one_world.places.legal.size, 1, max(lives, 1)))
    outcomes = Outcomes(players.observed, players.problem.expert)

    def lanes_at(episode: Positions, made: Positions) -> Positions:
        return players.lane(draw[episode] if course is None else course.draws(episode, made), starts.subject[episode])

    for first in range(0, lives, width):
        # The last lanes are padded with lives of no episodes, which spares a compilation.
        these = np.minimum(np.arange(first, first + width + 1), lives)
        at, end = edges[these[:-1]], edges[these[1:]]
        yield from _lives(generator, players, outcomes, starts, order, at, end, lanes_at)


def _life_of_each_episode(table: Decisions, agent: Agent) -> Positions:
    life = np.zeros(table.n_episodes, int)
    life[table.episode] = of_row = life_of_each_row(table, agent)
    if agent.remembers and (life[table.episode] != of_row).any():
        raise InputError(f"the {agent.reset} changes within some episodes, so they cannot be played again; split them")
    return life


def _lives(
    generator: np.random.Generator,
    players: Players,
    outcomes: Outcomes,
    starts: Starts,
    order: Positions,
    at: Positions,
    end: Positions,
    lanes_at: Callable[[Positions, Positions], Positions],
) -> Iterator[Played]:
    """Lane i plays the episodes `order[at[i] : end[i]]`, as the players' lane that `lanes_at` each decision says."""
    world, tasks, agent = players.in_one_world, players.problem.mdp, players.problem.expert.form
    lanes = lanes_at(order[at.clip(max=len(order) - 1)], 0 * at)
    theta, places, at = players.theta(lanes), world.places, at.copy()
    plans = Plans(players.problem, {}, None, players.true_probabilities(theta))  # type: ignore[arg-type]
    with jax.enable_x64(True):
        likelihood = jax.device_put(in_precision(_for_agent(world.plain_likelihood, agent)))
        shown, memory = _start(agent, likelihood, theta.T)
    solved, worlds = lanes, shown
    state, made, last = np.zeros((3, len(at)), int)
    while len(live := np.flatnonzero(at < end)):
        episode = order[at.clip(max=len(order) - 1)]
        if ((now := lanes_at(episode, made)) != lanes)[live].any():
            lanes = np.where(at < end, now, now[live[0]])
            with jax.enable_x64(True):
                if not np.isin(lanes, solved).all():
                    solved, worlds = lanes, _start(agent, likelihood, players.theta(lanes).T)[0]
                shown = _in_lanes(worlds, np.argsort(solved)[np.searchsorted(np.sort(solved), lanes)])
        state, last = np.where(made, state, starts.state[episode]), np.where(made, last, UNSEEN)
        task, time, row = (
            starts.task[episode],
            starts.time[episode] + made,
            outcomes.row(starts.observed[episode], made),
        )
        place, columns = places.find(task, state, time * bool(tasks.horizon)).clip(0), outcomes.columns(row)
        with jax.enable_x64(True):
            policy = np.exp(np.asarray(_log_policy(agent, shown, memory, place, columns, 1 + last)).T[live])
        lane, option = np.nonzero(places.legal[place[live]])
        last[live] = drawn(generator, (lane, option, policy[lane, option]))[1]
        reached = state.copy()
        reached[live] = drawn(generator, plans.moves(live, tasks.pair_of(task[live], state[live], last[live])))[1]
        paid = outcomes.drawn(generator, row, live, (task, state, last, reached))
        arrival = places.find(task, reached, (time + 1) * bool(tasks.horizon)).clip(0)
        is_last = ~places.mdp.deciding[arrival] | (made + 1 >= starts.steps[episode])
        seen = {name: values[live] for name, values in (columns | paid).items()}
        yield Played(episode[live], time[live], state[live], last[live], reached[live], seen)
        with jax.enable_x64(True):
            memory = _update(agent, shown, memory, Lived(place, last.clip(0), arrival, is_last, columns, paid))
        at[live] += is_last[live]
        state, made = reached, np.where(is_last | (at >= end), 0, made + 1)


def _for_agent(likelihood: WorldLikelihood, agent: Agent) -> WorldLikelihood:
    return dataclasses.replace(likelihood, evidence=(Sequences(np.zeros(1), np.zeros(1), None, None, agent),))  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
def _start(agent: Agent, likelihood: WorldLikelihood, theta: Float[Array, "pooled lanes"]) -> tuple[Shown, Memory]:
    (shown,) = likelihood.shown(likelihood.behaviour(theta))
    return shown, in_each_lane(first_memory, agent, *shown)


@jax.jit
def _in_lanes(shown: Shown, lanes: Positions) -> Shown:
    return jax.tree.map(lambda x: x[..., lanes], shown)


@functools.partial(jax.jit, static_argnums=0)
def _log_policy(
    agent: Agent, shown: Shown, memory: Memory, place: Array, columns: dict[str, Array], last: Array
) -> Float[Array, "actions lanes"]:
    def logits(agent: Agent, world: World, memory: Memory, place: Any, columns: Any) -> Array:
        return masked_logits(agent, memory, Situation(world, place, columns))

    found = in_each_lane(logits, agent, *shown, memory, place, columns)
    return log_policy_from(found, jnp.asarray(shown[0].places.legal)[place].sum(axis=-1), last, shown[1])


@functools.partial(jax.jit, static_argnums=0)
def _update(agent: Agent, shown: Shown, memory: Memory, lived: Lived) -> Memory:
    return in_each_lane(
        lambda own, world, *rest: remembered(own, rest[0], rest[1].step(world)), agent, *shown, memory, lived
    )
