"""Tabular Q-learning (Watkins 1989). The agent meets the world only as sampled steps.

Q(s, a) ← Q(s, a) + rate · (r + γ max Q(s', ·) − Q(s, a))

At a terminal s', what that state pays takes the place of max Q(s', ·). An episode that is merely cut off
still bootstraps from its last state.
"""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jbirl.core.errors import InputError
from jbirl.core.tracing import AnyArray, in_float64, is_traced, lanes_last, pytree, static
from jbirl.mdp.kernel import RewardOn
from jbirl.mdp.mdp import MDP
from jbirl.mdp.policies import start_distribution
from jbirl.mdp.rewards import Reward, checked_reward

Schedule = Float[ArrayLike, ""] | Float[ArrayLike, " episodes"]
Ties = Literal["random", "first"]


class Training(NamedTuple):
    q: Float[AnyArray, "*seeds states actions"]
    """−inf where the action is illegal."""
    rewards: Float[AnyArray, "*seeds episodes"]
    """All that each episode was paid, without discounting."""
    steps: Int[AnyArray, "*seeds episodes"]
    last_state: Int[AnyArray, "*seeds episodes"]
    """Terminal, unless the episode was cut off."""


def prediction_error(value: Array, reward: Array, discount: ArrayLike, ahead: Array) -> Array:
    """δ, for a choice of this `value` that paid `reward`, and led to something worth `ahead`."""
    return reward + discount * ahead - value


def value_ahead(
    q: Float[Array, "*batch actions"], legal: Bool[Array, "*batch actions"], final: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """What a learner takes a state to be worth: its best Q, or at a terminal state what that pays."""
    return jnp.where(legal.any(axis=-1), jnp.where(legal, q, -jnp.inf).max(axis=-1), final)


def linear_schedule(first: float, last: float, episodes: int, *, over: float = 1.0) -> Float[np.ndarray, " episodes"]:
    """A value for each episode: a line from `first` to `last` in the share `over` of them, then `last`."""
    _check_count("episodes", episodes)
    if not 0 < over <= 1:
        raise InputError(f"`over` is a share of the episodes, above 0 and at most 1, got {over}")
    return np.interp(np.arange(episodes), [0, over * max(episodes - 1, 1)], [first, last])


@in_float64
def q_learning(
    key: PRNGKeyArray,
    mdp: MDP,
    reward: Reward,
    *,
    episodes: int = 1000,
    max_steps: int = 100,
    learning_rate: Schedule = 0.1,
    epsilon: Schedule = 0.1,
    initial_values: Float[ArrayLike, ""] | Float[ArrayLike, "states actions"] = 0.0,
    ties: Ties = "random",
    start: str | int | Float[ArrayLike, " states"] | None = None,
    reward_on: RewardOn = "occupying",
) -> Training:
    """Train an ε-greedy agent, or one for each of an array of keys. It also works under `jit` and `vmap`.

    `learning_rate` and `epsilon` are each a number, or one for each episode. `start` is a state's label or a
    distribution; by default it is uniform over the non-terminal states.
    """
    _check_count("episodes", episodes)
    _check_count("max_steps", max_steps)
    if ties not in ("random", "first"):
        raise InputError(f"ties go to a 'random' action or to the 'first', got {ties!r}")
    if not (isinstance(key, jax.Array) and (jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.dtype == np.uint32)):
        raise InputError(f"expected a key such as jax.random.key(0), got {key!r}")
    mdp.require_known()
    table, on = checked_reward(mdp, reward, reward_on)
    if mdp.horizon is not None:
        raise InputError("Q-learning keeps one table for every step, so it takes a world without a horizon")
    initial = _numbers(
        "initial_values", mdp.aligned(initial_values, "initial_values"), (), mdp.legal.shape, legal=mdp.legal
    )
    schedules = _schedule("learning_rate", learning_rate, episodes), _schedule("epsilon", epsilon, episodes)
    if on == "pair":
        initial = (jnp if is_traced(table, initial) else np).where(table == -np.inf, -np.inf, initial)
    if np.ndim(reward) == 3:
        table = (jnp if is_traced(reward) else np).asarray(mdp.aligned(reward, "reward"), float)
    world = _Simulator.of(mdp, start_distribution(mdp, start), on)
    return _train(key, world, table, initial, schedules, episodes, max_steps, ties)


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, int | np.integer) or not 1 <= count < 2**31:
        raise InputError(f"{name} must be a whole number from 1 to {2**31 - 1:,}, got {count!r}")


def _numbers(
    name: str,
    given: ArrayLike,
    *shapes: tuple[int, ...],
    legal: Bool[np.ndarray, "states actions"] | bool = True,
) -> AnyArray:
    """`given` as finite numbers in one of `shapes`. What a table says of an illegal action is ignored."""
    numbers = jnp.asarray(given, float) if is_traced(given) else np.asarray(given, float)
    if numbers.shape not in shapes:
        raise InputError(f"{name} must have the shape {' or '.join(map(str, shapes))}, got {numbers.shape}")
    if not is_traced(numbers) and (~np.isfinite(numbers) & (legal if numbers.ndim == 2 else True)).any():
        raise InputError(f"{name} must be finite")
    return numbers


def _schedule(name: str, given: Schedule, episodes: int) -> AnyArray:
    schedule = _numbers(name, given, (), (episodes,))
    if not is_traced(schedule) and not 0 <= schedule.min() <= schedule.max() <= 1:
        raise InputError(f"{name} must lie between 0 and 1, got {schedule.ravel()[np.abs(schedule - 0.5).argmax()]}")
    return schedule


@pytree
class _Simulator:
    """Draws steps from the sparse transitions, in which each pair owns one stretch of the entries."""

    legal: Bool[Array, "states actions"]
    start_cumulative: Float[Array, " states"]
    edges: Int[Array, " pairs+1"]
    cumulative: Float[Array, " entries"]
    """Within the entry's own pair."""
    next_state: Int[Array, " entries"]
    discount: float
    halvings: int = static()
    on: RewardOn = static()

    @staticmethod
    def of(mdp: MDP, start: Float[np.ndarray, " states"], on: RewardOn) -> _Simulator:
        state, action, next_state, probability = mdp.transitions
        pair = np.ravel_multi_index((state, action), mdp.legal.shape)
        edges = np.searchsorted(pair, np.arange(mdp.legal.size + 1)).astype(np.int32)
        total = np.concatenate([[0], np.cumsum(probability)])
        arrays = mdp.legal, np.cumsum(start), edges, total[1:] - total[edges[pair]], next_state
        halvings = int(np.diff(edges).max() - 1).bit_length()
        legal, starts, stretches, cumulative, reached = jax.device_put(arrays)
        return _Simulator(legal, starts, stretches, cumulative, reached, mdp.discount, halvings, on)

    def start(self, uniform: Float[Array, " lanes"]) -> Int[Array, " lanes"]:
        return jnp.searchsorted(self.start_cumulative, uniform, side="right")

    def move(
        self, state: Int[Array, " lanes"], action: Int[Array, " lanes"], uniform: Float[Array, " lanes"]
    ) -> Int[Array, " lanes"]:
        pair = state * self.legal.shape[1] + action
        low, high = self.edges[pair], self.edges[pair + 1] - 1
        for _ in range(self.halvings):
            middle = (low + high) // 2
            is_beyond = (uniform >= self.cumulative[middle]) & (low < high)
            low, high = jnp.where(is_beyond, middle + 1, low), jnp.where(is_beyond, high, middle)
        return self.next_state[low]

    def is_terminal(self, state: Int[Array, " lanes"]) -> Bool[Array, " lanes"]:
        return ~self.legal[state].any(axis=-1)


class _Episode(NamedTuple):
    q: Float[Array, "states actions lanes"]
    state: Int[Array, " lanes"]
    paid: Float[Array, " lanes"]
    steps: Int[Array, " lanes"]


@functools.partial(jax.jit, static_argnames=("episodes", "ties"))
def _train(
    key: PRNGKeyArray,
    world: _Simulator,
    reward: Array,
    initial: Array,
    schedules: tuple[Array, Array],
    episodes: int,
    max_steps: int,
    ties: Ties,
) -> Training:
    # Under `vmap`'s own rule for loops, every step would copy each agent's whole table.
    @lanes_last
    def train(shared: tuple[_Simulator, int], lanes: tuple[Array, ...]) -> Training:
        (world, max_steps), (q, reward, *each_episode) = shared, lanes
        play = functools.partial(_play, world, reward, max_steps, ties)
        q, records = jax.lax.scan(lambda q, settings: play(q, *settings), q, each_episode)
        return Training(q, *records)

    def one_seed(words: UInt32[Array, " words"]) -> Training:
        own = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
        seeds = jax.random.bits(own, (episodes, 2), jnp.uint32)
        rates, epsilons = (jnp.broadcast_to(schedule, (episodes,)) for schedule in schedules)
        q = jnp.where(world.legal, initial, -jnp.inf)
        return train((world, max_steps), (q, reward, seeds, rates, epsilons))

    words, every_seed = jax.random.key_data(key), one_seed
    for _ in words.shape[:-1]:
        every_seed = jax.vmap(every_seed)
    return every_seed(words)


def _play(
    world: _Simulator,
    reward: Float[Array, "*where lanes"],
    max_steps: int,
    ties: Ties,
    q: Float[Array, "states actions lanes"],
    seeds: UInt32[Array, "2 lanes"],
    rate: Float[Array, " lanes"],
    epsilon: Float[Array, " lanes"],
) -> tuple[Float[Array, "states actions lanes"], tuple[Array, Array, Array]]:
    """One episode in every lane. A lane that has finished waits for the rest."""
    lane = jnp.arange(q.shape[-1])
    keys = jax.random.wrap_key_data(seeds.T, impl="threefry2x32")

    def uniforms(time: Int[Array, " lanes"]) -> Float[Array, "3 lanes"]:
        stepped = jax.vmap(jax.random.fold_in)(keys, time)
        return jax.vmap(lambda key: jax.random.uniform(key, (3,), jnp.float32), out_axes=1)(stepped)

    def is_running(episode: _Episode) -> Bool[Array, " lanes"]:
        return ~world.is_terminal(episode.state) & (episode.steps < max_steps)

    def final_reward(state: Int[Array, " lanes"]) -> Float[Array, " lanes"]:
        return jnp.where(world.is_terminal(state), reward[state, lane] if world.on == "occupying" else 0.0, 0)

    def step(episode: _Episode) -> _Episode:
        q, state, running = episode.q, episode.state, is_running(episode)
        explore, pick, chance = uniforms(episode.steps + 1)
        action = _choose(q[state, :, lane], explore < epsilon, pick, ties)
        reached = world.move(state, action, chance)
        if reward.ndim == 4:
            paid = reward[state, action, reached, lane]
        elif world.on == "pair":
            paid = reward[state, action, lane]
        else:
            paid = reward[reached if world.on == "arrival" else state, lane]
        ahead = value_ahead(q[reached, :, lane], world.legal[reached], final_reward(reached))
        before = q[state, action, lane]
        after = jnp.where(running, before + rate * prediction_error(before, paid, world.discount, ahead), before)
        return _Episode(
            q.at[state, action, lane].set(after),
            jnp.where(running, reached, state),
            episode.paid + jnp.where(running, paid, 0),
            episode.steps + running,
        )

    no_steps = jnp.zeros(len(lane), jnp.int32)
    first = _Episode(q, world.start(uniforms(no_steps)[0]), jnp.zeros_like(rate), no_steps)
    last = jax.lax.while_loop(lambda episode: is_running(episode).any(), step, first)
    return last.q, (last.paid + final_reward(last.state), last.steps, last.state)


def _choose(
    q: Float[Array, "lanes actions"],
    explores: Bool[Array, " lanes"],
    uniform: Float[Array, " lanes"],
    ties: Ties,
) -> Int[Array, " lanes"]:
    candidates = (q > -jnp.inf) & (explores[:, None] | (q >= q.max(axis=-1, keepdims=True)))
    point = jnp.where(explores | (ties == "random"), uniform * candidates.sum(axis=-1), 0)
    return (candidates.cumsum(axis=-1) > point[:, None]).argmax(axis=-1).astype(jnp.int32)
