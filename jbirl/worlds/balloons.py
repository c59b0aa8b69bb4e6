"""The simulated study of `jbirl demo --example subjects`, as the tables that a study of subjects starts from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.analysis.players import Players, Starts
from jbirl.analysis.playing import play
from jbirl.core.errors import InputError
from jbirl.io.readers import read_features, read_mdp
from jbirl.io.writers import demonstrations_table
from jbirl.model.agents.planners import MaxEnt
from jbirl.problem import Problem

GROUPS = "control", "patient"
TYPICAL, SD, EFFECT = {"points": 1.5, "pump": 0.0}, (0.5, 0.3), (0.0, 0.5)


class BalloonStudy(NamedTuple):
    """A state is the number of pumps so far, until the balloon is `banked` or `burst`."""

    transitions: pd.DataFrame
    features: pd.DataFrame
    demos: pd.DataFrame
    subjects: pd.DataFrame
    truth: dict[str, float]
    """By the names of a fit's parameters: the population's, and then each subject's."""


def balloon_study(seed: int, size: int = 8, *, subjects: int = 24, balloons: int = 60) -> BalloonStudy:
    """Simulated subjects pump a balloon for a point a pump, or bank the points. It takes at most `size` pumps.

    They differ in what `points` are worth to them and in how much they like to `pump`, which patients like more.
    """
    if size < 2 or subjects < 2 or balloons < 1:
        raise InputError("a study needs a size of 2 or more, two subjects or more, and a balloon")
    moves = [(pumps, "bank", "banked", 1.0) for pumps in range(size + 1)]
    for pumps in range(size):
        risk = round(1 / (size + 1 - pumps), 4)
        moves += [(pumps, "pump", "burst", risk), (pumps, "pump", str(pumps + 1), round(1 - risk, 4))]
    transitions = pd.DataFrame(moves, columns=["state", "action", "next_state", "probability"])
    transitions = transitions.sort_values("state", kind="stable", ignore_index=True)
    features = transitions[["state", "action"]].drop_duplicates(ignore_index=True)
    is_pump = (features["action"] == "pump").astype(int)
    features = features.assign(points=features["state"] * (1 - is_pump), pump=is_pump)

    generator, group = np.random.default_rng(seed), np.arange(subjects) * 2 // subjects
    names = [f"s{number + 1:0{len(str(subjects))}}" for number in range(subjects)]
    own: Float[np.ndarray, "subjects features"] = generator.normal(
        np.array(list(TYPICAL.values())) + np.outer(group, EFFECT), SD
    )
    world = read_mdp(transitions, 1)
    problem = Problem(world, reward=read_features(features, world), prior="normal:0,2", expert=MaxEnt()).in_tasks
    players = Players(problem, own.reshape(1, -1), np.arange(own.size).reshape(own.shape))
    who = np.arange(subjects).repeat(balloons)
    starts = Starts(
        who, 0 * who, 0 * who + world.states.positions["0"], 0 * who, 0 * who + size + 1, np.arange(len(who))
    )
    demos = demonstrations_table(play(generator, players, starts, names))

    truth = TYPICAL | {f"sd({name})": sd for name, sd in zip(TYPICAL, SD, strict=True)} | {"cor(points,pump)": 0.0}
    truth |= {f"{name}:group[{GROUPS[1]}]": effect for name, effect in zip(TYPICAL, EFFECT, strict=True)}
    truth |= dict(zip((f"{name}[{one}]" for one in names for name in TYPICAL), own.ravel().tolist(), strict=True))
    covariates = pd.DataFrame({"subject": names, "group": np.array(GROUPS)[group]})
    return BalloonStudy(transitions, features, demos.assign(episode=demos["episode"] % balloons), covariates, truth)
