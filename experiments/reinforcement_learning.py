"""Q-learning on FrozenLake: how it learns, two ways in which it fails, and the reward read back from it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from common import Experiment, progress
from jaxtyping import Float, PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jbirl as jb

DISCOUNT, LEARNING_RATE, EPISODES, MAX_STEPS = 0.95, 0.8, 2000, 100
EPSILON_FLOOR, DECAY_SHARE = 0.05, 0.6
SMOOTHING = 25
SWEEPS = 6
# Only α times the reward shows in choices, so these two set the scale of the inferred reward.
ALPHA, PRIOR = 10.0, "normal:0,0.5"

GREEDY = {"epsilon": 0.0, "ties": "first"}
AGENTS: dict[str, dict[str, Any]] = {
    "falling ε": {},
    "ε = 0, first action": GREEDY,
    "ε = 0, first action, optimistic": {**GREEDY, "initial_values": 1.0},
    "γ = 0": {"discount": 0.0},
}


class Lake(NamedTuple):
    world: jb.GymWorld
    reward: Float[np.ndarray, " states"]
    """Paid on arrival: 1 at the goal."""


class Agents(NamedTuple):
    q: Float[np.ndarray, "seeds states actions"]
    rewards: Float[np.ndarray, "seeds episodes"]
    optimal: Float[np.ndarray, " states"]
    """Value iteration's values at the agents' discount."""

    @property
    def values(self) -> Float[np.ndarray, "seeds states"]:
        return np.nan_to_num(self.q.max(axis=-1), neginf=0)


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    world = jb.gym_world("FrozenLake-v1", DISCOUNT, map_name="4x4", is_slippery=False)
    lake = Lake(world, (world.letters == "G").astype(float))
    keys = jax.random.split(experiment.key(0), 8 if experiment.quick else 100)
    trained = {name: train(keys, lake, **AGENTS[name]) for name in progress(list(AGENTS), "Training")}
    learner = trained["falling ε"]

    print(f"\nThe first agent's policy\n{jb.policy_as_text(world.mdp, jb.greedy_policy(learner.q[0]))}")
    scores = [{"agent": name, **score(lake, agents, experiment.seed)} for name, agents in trained.items()]
    experiment.save_table("agents", pd.DataFrame(scores))
    curves = pd.concat([learning_curve(agents).assign(agent=name) for name, agents in trained.items()])
    experiment.save_table("learning_curves", curves, show=False)
    experiment.save_figure("learning_curves", plot_curves(curves, len(keys)))
    values = {"value iteration": learner.optimal} | {name: agents.values[0] for name, agents in trained.items()}
    experiment.save_table("values", pd.DataFrame({"state": world.mdp.states, **values}))
    experiment.save_figure("values", plot_values(lake, trained))
    spread_values(experiment, lake)
    close_the_loop(experiment, lake, learner.q[0])


def train(keys: PRNGKeyArray, lake: Lake, *, discount: float = DISCOUNT, **changes: Any) -> Agents:
    mdp = dataclasses.replace(lake.world.mdp, discount=discount)
    training = jb.q_learning(
        keys,
        mdp,
        lake.reward,
        reward_on="arrival",
        start=lake.world.start,
        episodes=EPISODES,
        max_steps=MAX_STEPS,
        learning_rate=LEARNING_RATE,
        **{"epsilon": jb.linear_schedule(1, EPSILON_FLOOR, EPISODES, over=DECAY_SHARE), **changes},
    )
    return Agents(training.q, training.rewards, jb.value_iteration(mdp, lake.reward, reward_on="arrival").values)


def play(lake: Lake, policy: np.ndarray, episodes: int, seed: int) -> jb.Demonstrations:
    return jb.record_gym(lake.world, policy, episodes=episodes, seed=seed, max_steps=MAX_STEPS)


def success(lake: Lake, played: jb.Demonstrations) -> float:
    return lake.reward[played.steps.next_state].sum() / played.n_episodes


def score(lake: Lake, agents: Agents, seed: int) -> dict[str, float]:
    """Means over seeds. In Gymnasium each agent plays one episode, taking the first of its best actions."""
    played = [play(lake, q.argmax(axis=-1), 1, seed) for q in agents.q]
    errors = np.abs(agents.values - agents.optimal)
    return {
        "success_last_100": agents.rewards[:, -100:].mean(),
        "gymnasium_success": np.mean([success(lake, episode) for episode in played]),
        "gymnasium_steps": np.mean([episode.n_decisions for episode in played]),
        "states_with_value": (agents.values > 0).sum(axis=1).mean(),
        "value_error_at_start": (errors @ lake.world.start).mean(),
        "largest_value_error": errors.max(axis=1).mean(),
    }


def learning_curve(agents: Agents) -> pd.DataFrame:
    blocks = agents.rewards.reshape(len(agents.rewards), -1, SMOOTHING).mean(axis=-1)
    low, high = np.quantile(blocks, [0.05, 0.95], axis=0)
    episode = SMOOTHING * np.arange(1, blocks.shape[1] + 1)
    return pd.DataFrame({"episode": episode, "reward": blocks.mean(axis=0), "q05": low, "q95": high})


def plot_curves(curves: pd.DataFrame, seeds: int) -> Figure:
    figure = Figure(figsize=(6.5, 3.8))
    axes = figure.subplots()
    for name, curve in curves.groupby("agent", sort=False):
        (line,) = axes.plot(curve.episode, curve.reward, label=name)
        axes.fill_between(curve.episode, curve.q05, curve.q95, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="episode", ylabel=f"reward an episode, mean of {SMOOTHING}")
    axes.set_title(f"Q-learning on FrozenLake: mean and 5% to 95% of {seeds} seeds")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def plot_values(lake: Lake, trained: dict[str, Agents]) -> Figure:
    figure, mdp = Figure(figsize=(11, 4.8)), lake.world.mdp
    optimum = jb.value_iteration(mdp, lake.reward, reward_on="arrival")
    columns = {"value iteration": (optimum.values, optimum.q)}
    columns |= {name: (agents.values[0], agents.q[0]) for name, agents in trained.items()}
    grid = figure.subplots(2, len(columns))
    for (above, below), (name, (values, q)) in zip(grid.T, columns.items(), strict=True):
        draw_values(above, lake, values, name)
        jb.draw_policy(below, mdp, jb.greedy_policy(q))
    grid[0, 0].set_ylabel("values")
    grid[1, 0].set_ylabel("best actions")
    return figure


def draw_values(axes: Axes, lake: Lake, values: Float[np.ndarray, " states"], title: str) -> None:
    mdp = lake.world.mdp
    shown = np.where(mdp.terminal, np.nan, values)
    jb.draw_map(axes, mdp, shown, title=title, limits=(0, 1), cmap="Blues", annotate=True)
    for (row, column), letter in zip(mdp.layout[mdp.terminal], lake.world.letters[mdp.terminal], strict=True):
        axes.text(column, row, letter, ha="center", va="center", fontweight="bold")


def spread_values(experiment: Experiment, lake: Lake) -> None:
    mdp, figure = lake.world.mdp, Figure(figsize=(7, 5))
    values, sweeps = np.zeros(mdp.n_states), {}
    for sweep, axes in enumerate(figure.subplots(2, SWEEPS // 2).flat, start=1):
        q = jb.q_values(mdp, lake.reward, values, reward_on="arrival")
        values = sweeps[f"sweep_{sweep}"] = np.where(mdp.terminal, 0, q.max(axis=1))
        draw_values(axes, lake, values, f"sweep {sweep}")
    experiment.save_table("sweeps", pd.DataFrame({"state": mdp.states, **sweeps}), show=False)
    experiment.save_figure("sweeps", figure)


def close_the_loop(experiment: Experiment, lake: Lake, q: Float[np.ndarray, "states actions"]) -> None:
    """Infer a reward for each cell from the agent's play at its final ε."""
    mdp = lake.world.mdp
    behaviour = (1 - EPSILON_FLOOR) * jb.greedy_policy(q) + EPSILON_FLOOR * jb.uniform_policy(mdp)
    demos = play(lake, behaviour, 10 if experiment.quick else 100, experiment.seed)
    problem = jb.Problem(mdp, demos, prior=PRIOR, expert=jb.Boltzmann(ALPHA), reward_on="arrival")
    posterior = jb.sample(experiment.key(1), problem, ess=400 if experiment.quick else 2000)
    print(f"\n{posterior.verdict()}")

    highest = np.bincount(posterior.flat_draws.argmax(axis=1), minlength=mdp.n_states)
    summary = posterior.summary()[["mean", "sd", "q05", "q95"]].reset_index(names="state")
    summary = summary.assign(letter=lake.world.letters, truth=lake.reward, p_highest=highest / highest.sum())
    experiment.save_table("inferred_reward", summary)
    experiment.save_figure("inferred_reward", jb.plot_world(posterior, truth=lake.reward))
    policy = jb.mean_policy(posterior)
    print(f"\nThe policy for the inferred reward\n{jb.policy_as_text(mdp, policy)}")
    replayed = play(lake, policy, 100, experiment.seed)
    rows = [
        {
            "player": name,
            "episodes": played.n_episodes,
            "success": success(lake, played),
            "steps": played.n_decisions / played.n_episodes,
        }
        for name, played in (("demonstrator", demos), ("policy for the inferred reward", replayed))
    ]
    experiment.save_table("closing_the_loop", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
