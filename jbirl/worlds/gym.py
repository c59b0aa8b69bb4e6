"""Worlds and demonstrations from Gymnasium environments that publish their transition table."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jbirl.core.errors import InputError, Origin
from jbirl.data.demonstrations import Demonstrations
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.policies import as_probabilities
from jbirl.mdp.solvers import Policy

if TYPE_CHECKING:
    import gymnasium

ENDED = "{} (end)"
# These only check, record, draw or cut episodes short.
HARMLESS_WRAPPERS = (
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)


class GymWorld(NamedTuple):
    mdp: MDP
    reward: Float[np.ndarray, "states actions"]
    """The environment's own expected reward."""
    start: Float[np.ndarray, " states"]
    env: gymnasium.Env
    letters: Shaped[np.ndarray, " states"] | None
    """FrozenLake's S, F, H or G for each state."""


class _Outcomes(NamedTuple):
    """The rows of `env.unwrapped.P`, with positions for states and actions."""

    state: Int[np.ndarray, " entries"]
    action: Int[np.ndarray, " entries"]
    next_state: Int[np.ndarray, " entries"]
    probability: Float[np.ndarray, " entries"]
    reward: Float[np.ndarray, " entries"]
    terminated: Bool[np.ndarray, " entries"]


def gym_world(env_or_id: gymnasium.Env | str, discount: float, /, **options: Any) -> GymWorld:
    """The world of an environment, or of `gymnasium.make(id, **options)`, labelled with its own numbers.

    A state in which episodes end is terminal. If episodes also go on from it, it stays as it is,
    and they end in an added state such as `7 (end)`.
    """
    check_discount(discount)
    gym = _gymnasium()
    env = _environment(gym, env_or_id, options)
    origin = Origin(type(env.unwrapped).__name__ if env.spec is None else env.spec.id)
    _check_described(gym, env, origin)
    states, actions = _numbers(env.observation_space), _numbers(env.action_space)
    outcomes = _outcomes(env.unwrapped, states, actions, origin)
    start = _start(env.unwrapped, outcomes, len(states))
    outcomes, doubled = _with_terminal_states(outcomes, start)
    try:
        mdp = MDP.from_sparse(
            *outcomes[:4],
            discount,
            states=[*states, *(ENDED.format(states[state]) for state in doubled)],
            actions=actions,
            layout=_layout(env.unwrapped, len(doubled)),
        )
    except InputError as error:
        raise origin.error(str(error)) from None
    paid, total = np.zeros((2, *mdp.legal.shape))
    np.add.at(paid, outcomes[:2], outcomes.probability * outcomes.reward)
    np.add.at(total, outcomes[:2], outcomes.probability)
    letters = None
    if mdp.layout is not None and hasattr(env.unwrapped, "desc"):
        letters = np.pad(env.unwrapped.desc.ravel().astype(str), (0, len(doubled)), constant_values="")
    return GymWorld(mdp, paid / np.where(mdp.legal, total, 1), np.pad(start, (0, len(doubled))), env, letters)


def record_gym(
    world: GymWorld, policy: Policy | Callable[[int], int], *, episodes: int, seed: int, max_steps: int = 1000
) -> Demonstrations:
    """Play in the live environment until each episode terminates, is truncated or has `max_steps` decisions.

    `policy` is a table for `world.mdp`, or a function from an observation to an action.
    """
    if not isinstance(world, GymWorld):
        raise InputError(f"expected the result of `jbirl.gym_world`, got {type(world).__name__}")
    if min(episodes, seed, max_steps) < 0:
        raise InputError(f"episodes, seed and max_steps cannot be negative, got {episodes}, {seed}, {max_steps}")
    mdp, env = world.mdp, world.env
    act = policy if callable(policy) else _sampler(mdp, policy, seed)
    played = []
    for episode in range(episodes):
        state, _ = env.reset(seed=None if episode else seed)
        steps = []
        for _ in range(max_steps):
            action = int(mdp.actions[mdp.actions.position(act(state), "action")])
            reached, _, terminated, truncated, _ = env.step(action)
            doubled = terminated and ENDED.format(reached) in mdp.states.positions
            steps.append((state, action, ENDED.format(reached) if doubled else reached))
            if terminated or truncated:
                break
            state = reached
        played.append(steps)
    return Demonstrations.from_episodes(mdp, played)


def _sampler(mdp: MDP, policy: Policy, seed: int) -> Callable[[int], int]:
    cumulative = np.cumsum(np.asarray(as_probabilities(mdp, policy)), axis=1)
    # The environment draws from `default_rng(seed)`. The same numbers would tie the choices to its slips.
    generator = np.random.default_rng(seed).spawn(1)[0]

    def act(observation: int) -> int:
        row = cumulative[mdp.states.position(observation, "state")]
        return int(mdp.actions[np.searchsorted(row[:-1], generator.random() * row[-1], side="right")])

    return act


def _gymnasium() -> ModuleType:
    try:
        import gymnasium
    except ImportError:
        raise InputError(
            "Gymnasium is not installed: run `pip install gymnasium`, or `pip install '.[gym]'` in a clone of jbirl"
        ) from None
    return gymnasium


def _environment(gym: ModuleType, env_or_id: gymnasium.Env | str, options: dict[str, Any]) -> gymnasium.Env:
    if not isinstance(env_or_id, str):
        if not isinstance(env_or_id, gym.Env):
            raise InputError(f"expected a Gymnasium environment or its id, got {type(env_or_id).__name__}")
        if options:
            raise InputError(f"options ({', '.join(options)}) go with an id, not with a finished environment")
        return env_or_id
    try:
        env = gym.make(env_or_id, **options)
    # An environment's constructor meets a bad option with any exception at all.
    except Exception as error:
        given = "".join(f", {name}={value!r}" for name, value in options.items())
        raise InputError(f"Gymnasium cannot make {env_or_id!r}{given}: {error}") from None
    for name, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        # The text "no" would count as true.
        if isinstance(parameter.default, bool) and options.get(name, False) not in (True, False):
            raise InputError(f"{env_or_id}: the option {name} must be True or False, got {options[name]!r}")
    return env


def _check_described(gym: ModuleType, env: Any, origin: Origin) -> None:
    """Refuse an environment that does not behave as a table says."""
    spaces = (env.observation_space, env.action_space)
    if not hasattr(env.unwrapped, "P") or not all(isinstance(space, gym.spaces.Discrete) for space in spaces):
        raise origin.error(
            "this environment has no transition table (`env.unwrapped.P`) over numbered states and actions"
        )
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise origin.error("with fickle_passenger=True the environment does not follow its transition table")
    harmless = [gym.Wrapper, *(getattr(gym.wrappers, name) for name in HARMLESS_WRAPPERS)]
    while isinstance(env, gym.Wrapper):
        # By its methods and not by its class, since a subclass may change anything.
        if not any(type(env).step is kind.step and type(env).reset is kind.reset for kind in harmless):
            raise origin.error(
                f"the transition table may not describe the wrapper {type(env).__name__}; "
                "for the world without it, pass `env.unwrapped`"
            )
        env = env.env


def _numbers(space: Any) -> range:
    return range(space.start, space.start + space.n)


def _outcomes(core: Any, states: range, actions: range, origin: Origin) -> _Outcomes:
    try:
        rows = [
            (state - states.start, action - actions.start, states.index(int(reached)), p, paid, bool(ends))
            for state in states
            for action in actions
            for p, reached, paid, ends in core.P[state][action]
            if p != 0
        ]
        return _Outcomes(*map(np.array, zip(*rows, strict=True)))
    except (LookupError, TypeError, ValueError):
        raise origin.error(
            "`P[state][action]` must list (probability, next state, reward, terminated) for every pair"
        ) from None


def _start(core: Any, outcomes: _Outcomes, count: int) -> Float[np.ndarray, " states"]:
    """The environment's start distribution, or else uniform over the states in which no episode ends."""
    weights = getattr(core, "initial_state_distrib", None)
    if weights is None:
        weights = ~np.isin(np.arange(count), outcomes.next_state[outcomes.terminated])
    return np.asarray(weights, float) / np.sum(weights)


def _with_terminal_states(
    outcomes: _Outcomes, start: Float[np.ndarray, " states"]
) -> tuple[_Outcomes, Int[np.ndarray, " doubled"]]:
    """Outcomes in which `terminated` leads to a terminal state, and the states that need a double for that.

    Only states that an episode can reach count as going on: Taxi's table also drives into its final states
    from states that never occur.
    """
    going_on = start > 0
    onward = ~outcomes.terminated
    while len(new := outcomes.next_state[onward & going_on[outcomes.state] & ~going_on[outcomes.next_state]]):
        going_on[new] = True
    terminal = np.isin(np.arange(len(start)), outcomes.next_state[outcomes.terminated]) & ~going_on
    kept = _Outcomes(*(part[~terminal[outcomes.state]] for part in outcomes))
    diverted = kept.terminated & going_on[kept.next_state]
    doubled, double = np.unique(kept.next_state[diverted], return_inverse=True)
    kept.next_state[diverted] = len(start) + double
    return kept, doubled


def _layout(core: Any, added: int) -> Int[np.ndarray, "states 2"] | None:
    from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv

    if isinstance(core, FrozenLakeEnv):
        shape = (core.nrow, core.ncol)
    elif isinstance(core, CliffWalkingEnv):
        shape = core.shape
    else:
        return None
    return np.pad(np.indices(shape).reshape(2, -1).T, ((0, added), (0, 0)), constant_values=-1)
