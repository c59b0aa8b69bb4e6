"""Small studies with tasks as data frames, and a solver for them that shares nothing with jbirl."""

import numpy as np
import pandas as pd
from scipy.special import logsumexp

MOVES = ["task", "state", "action", "next_state", "probability"]


def streets(size=3, seed=0):
    """Two-way streets between the corners of a grid, with a length and a toll each."""
    rng, corners = np.random.default_rng(seed), [(row, column) for row in range(size) for column in range(size)]
    edges = [(f"c{a}_{b}", f"c{c}_{d}") for a, b in corners for c, d in corners if abs(a - c) + abs(b - d) == 1]
    table = pd.DataFrame(edges, columns=["state", "next_state"])
    return table.assign(length=rng.uniform(1, 2, len(table)), toll=rng.integers(2, size=len(table)) * 1.0)


def as_moves(edges, task=None):
    return edges[["state", "next_state"]].assign(task=task, action=edges["next_state"], probability=1.0)[MOVES]


def world_of(transitions, task):
    """{state: {action: {next state: probability}}}, by the rules for shared and own rows."""
    world = {}
    for rows in (transitions[transitions["task"].isna()], transitions[transitions["task"] == task]):
        for (state, action), some in rows.dropna(subset="action").groupby(["state", "action"]):
            world.setdefault(state, {})[action] = dict(zip(some["next_state"], some["probability"], strict=True))
    return world | {state: {} for state in rows["state"][rows["action"].isna()]}


def log_policy(world, pay, worth, discount, *, soft, sweeps=300):
    """By plain sweeps, at α = 1. `pay(state, action, next state)` is a move's reward and `worth` a terminal state's."""
    states = set(world) | {after for options in world.values() for ends in options.values() for after in ends}
    values = {state: 0.0 if world.get(state) else worth(state) for state in states}
    paid = {(s, a): sum(p * pay(s, a, t) for t, p in ends.items()) for s in world for a, ends in world[s].items()}
    for _ in range(sweeps):
        q = {
            s: {a: paid[s, a] + discount * sum(p * values[t] for t, p in ends.items()) for a, ends in options.items()}
            for s, options in world.items()
            if options
        }
        before = values
        values = values | {s: (np.logaddexp.reduce if soft else max)(list(row.values())) for s, row in q.items()}
        if values == before:
            break
    return {(s, a): value - logsumexp(list(row.values())) for s, row in q.items() for a, value in row.items()}, values


def walks(worlds, count, seed=0, steps=6):
    """Random walks in each of {task: world}, with the state that each reached."""
    rng, rows = np.random.default_rng(seed), []
    for task, world in worlds.items():
        for episode in range(count):
            state = rng.choice([state for state in world if world[state]])
            for step in range(steps):
                if not world.get(state):
                    break
                action = rng.choice(list(world[state]))
                after = rng.choice(list(world[state][action]), p=list(world[state][action].values()))
                rows.append((task, episode, step, state, action, after))
                state = after
    return pd.DataFrame(rows, columns=["task", "episode", "step", "state", "action", "next_state"])


def total(demos, policies):
    return sum(policies[row.task][row.state, row.action] for row in demos.itertuples())


def slope(function, theta, step=1e-5):
    return np.array([function(theta + move) - function(theta - move) for move in step * np.eye(len(theta))]) / (
        2 * step
    )
