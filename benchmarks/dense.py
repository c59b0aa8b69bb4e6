"""A grid task as dense arrays, for the baselines, which share no code with jbirl."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float


class DenseTask(NamedTuple):
    transitions: Float[np.ndarray, "states actions states"]
    counts: Float[np.ndarray, "states actions"]
    discount: float
    alpha: float
    prior_sd: float


def read_dense(folder: Path) -> DenseTask:
    table, demos = pd.read_csv(folder / "transitions.csv"), pd.read_csv(folder / "demos.csv")
    settings = json.loads((folder / "task.json").read_text())
    states, actions = table["state"].max() + 1, pd.Index(table["action"].unique())
    transitions, counts = np.zeros((states, len(actions), states)), np.zeros((states, len(actions)))
    np.add.at(
        transitions, (table["state"], actions.get_indexer(table["action"]), table["next_state"]), table["probability"]
    )
    np.add.at(counts, (demos["state"], actions.get_indexer(demos["action"])), 1)
    prior_sd = float(settings["prior"].removeprefix("normal:0,"))
    return DenseTask(transitions, counts, settings["discount"], settings["alpha"], prior_sd)
