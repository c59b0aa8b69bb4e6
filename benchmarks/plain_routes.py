"""The baseline for routes: SciPy's sparse LU, with a solve for every destination."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sparse
from scipy.sparse.linalg import splu


def read(folder: Path) -> Callable[[np.ndarray], float]:
    """The log likelihood of trips over numbered links, which end by a `stop` action that pays nothing."""
    moves, features, trips = (
        pd.read_csv(folder / f"{name}.csv", dtype={"action": str, "next_state": str})
        for name in ("transitions", "features", "demos")
    )
    features = features.set_index(["state", "action"])
    turns, stops = features.drop("stop", level="action"), moves[moves["action"] == "stop"]
    tail, head = (turns.index.get_level_values(name).astype(int).to_numpy() for name in ("state", "action"))
    links, destinations = max(tail.max(), head.max()) + 1, pd.Index(stops["task"].unique())
    exits = np.zeros((links, len(destinations)), order="F")
    exits[stops["state"], destinations.get_indexer(stops["task"])] = 1
    collected = features.loc[list(zip(trips["state"], trips["action"], strict=True))].to_numpy().sum(axis=0)
    first, table = trips[trips["step"] == 0], turns.to_numpy()
    starts = first["state"].to_numpy(), destinations.get_indexer(first["task"])

    def log_likelihood(theta: np.ndarray) -> float:
        weights = sparse.csc_array((np.exp(table @ theta), (tail, head)), (links, links))
        z = splu(sparse.eye_array(links, format="csc") - weights).solve(exits)
        return float(collected @ theta - np.log(z[starts]).sum())

    return log_likelihood
