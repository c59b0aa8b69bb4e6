"""The simulated study of `jbirl demo --example types`: walkers of three types in a park."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from jbirl.analysis.players import Players, Starts
from jbirl.analysis.playing import play
from jbirl.core.errors import InputError
from jbirl.io.writers import demonstrations_table, layout_table, transitions_table
from jbirl.model.agents.planners import MaxEnt
from jbirl.model.rewards import Features
from jbirl.problem import Problem
from jbirl.worlds.grids import grid_world

DISCOUNT = 0.8
WEIGHTS = {"food": (1.5, 0.0, 0.5), "shade": (0.0, 1.5, -0.5), "crowd": (-1.0, -0.3, 1.5)}
SHARES = 0.5, 0.3, 0.2


class ParkStudy(NamedTuple):
    transitions: pd.DataFrame
    features: pd.DataFrame
    layout: pd.DataFrame
    demos: pd.DataFrame
    truth: dict[str, float]
    """By the names of a fit's parameters."""


def park_study(seed: int, size: int = 8, *, subjects: int = 150, steps: int = 30) -> ParkStudy:
    """Each simulated subject takes a walk on a grid. Some seek `food`, some `shade`, and some a `crowd`."""
    if size < 3 or subjects < len(SHARES) or steps < 1:
        raise InputError("a study needs a size of 3 or more, three subjects or more, and a step")
    generator, mdp = np.random.default_rng(seed), grid_world(size, discount=DISCOUNT)
    values = np.column_stack([generator.permutation(mdp.n_states) % 4 == 0 for _ in WEIGHTS]).astype(int)
    problem = Problem(mdp, reward=Features(values, WEIGHTS), prior="normal:0,2", expert=MaxEnt()).in_tasks
    who, weights = np.arange(subjects), np.transpose(list(WEIGHTS.values()))
    types = generator.permutation(np.searchsorted(np.cumsum(SHARES), (who + 0.5) / subjects))
    players = Players(problem, weights.reshape(1, -1), np.arange(weights.size).reshape(weights.shape)[types])
    starts = Starts(who, 0 * who, generator.integers(mdp.n_states, size=subjects), 0 * who, 0 * who + steps, who)
    demos = play(generator, players, starts, [f"s{number + 1:0{len(str(subjects))}}" for number in who])

    truth = {
        f"{name}[{k + 1}]": one for name, own in (WEIGHTS | {"share": SHARES}).items() for k, one in enumerate(own)
    }
    features = pd.DataFrame({"state": mdp.states} | dict(zip(WEIGHTS, values.T, strict=True)))
    walks = demonstrations_table(demos).assign(episode=0)
    return ParkStudy(transitions_table(mdp), features, layout_table(mdp), walks, truth)
