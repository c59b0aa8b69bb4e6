"""The small town of `jbirl demo --example routes`, as the tables that a study of route choice starts from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.analysis.players import Players, Starts
from jbirl.analysis.playing import play
from jbirl.io.readers import read_features, read_mdp
from jbirl.mdp.tasks import Tasks
from jbirl.model.agents.planners import MaxEnt
from jbirl.problem import Problem

TRUTH = {"minutes": -2.0, "left_turn": -1.0, "junction": -0.5}
AVENUE_EVERY, AVENUE_SPEED = 3, 1.5
# Of a block. A link is drawn just before its junction, on its own side of the street.
KERB = 0.06
MOST_DECISIONS = 10_000


class Town(NamedTuple):
    """A state is one direction of a street between two junctions, so a move is a turn."""

    network: pd.DataFrame
    features: pd.DataFrame
    layout: pd.DataFrame
    trips: pd.DataFrame
    truth: Float[np.ndarray, " features"]

    @property
    def links(self) -> pd.DataFrame:
        """The same streets as `link, from, to, minutes, junction`. Read so, they allow U-turns, which nobody made."""
        links = self.layout["state"].str.split("-", expand=True).set_axis(["from", "to"], axis=1)
        entered = self.features.groupby("next_state")[["minutes", "junction"]].first()
        return links.set_axis(pd.Index(self.layout["state"], name="link")).join(entered).reset_index()

    @property
    def nodes(self) -> pd.DataFrame:
        """The junctions as `node, x, y`, on a square grid."""
        nodes = self.links["from"].drop_duplicates(ignore_index=True)
        column, row = (nodes.str.extract(r"(.+?)_?(\d+)$")[part] for part in (0, 1))
        return pd.DataFrame({"node": nodes, "x": pd.factorize(column)[0], "y": row.astype(int) - 1})

    @property
    def paths(self) -> pd.DataFrame:
        """The same trips as one row each, with its links in the column `route`."""
        return self.trips.groupby("episode")["state"].agg(" ".join).rename("route").reset_index()


def random_town(seed: int, size: int = 8, *, trips: int = 600, destinations: int = 30) -> Town:
    """`size` junctions a side, with some faster avenues, and the trips of drivers who dislike delay and left turns."""
    generator = np.random.default_rng(seed)
    # Places are complex numbers, so that the quotient of two headings is the turn between them.
    grid = np.add.outer(np.arange(size), 1j * np.arange(size))
    tail, head = np.append(grid[:-1], grid[:, :-1]), np.append(grid[1:], grid[:, 1:])
    tail, head = np.append(tail, head), np.append(head, tail)
    moved = grid + generator.uniform(-0.18, 0.18, (size, size, 2)) @ [1, 1j]
    start, end = (moved[at.real.astype(int), at.imag.astype(int)] for at in (tail, head))
    is_avenue = np.where(tail.real == head.real, tail.real, tail.imag) % AVENUE_EVERY == 1
    minutes = np.round(np.abs(end - start) / np.where(is_avenue, AVENUE_SPEED, 1), 2)
    names = np.array([f"{_junction(a)}-{_junction(b)}" for a, b in zip(tail, head, strict=True)])
    links = pd.DataFrame({"tail": _numbered(tail, size), "head": _numbered(head, size)}).reset_index()
    turns = links.merge(links, left_on="head", right_on="tail").query("tail_x != head_y")
    link, onto = turns["index_x"].to_numpy(), turns["index_y"].to_numpy()

    network = pd.DataFrame({"state": names[link], "next_state": names[onto]})
    is_left = ((head - tail)[onto] / (head - tail)[link]).imag > 0.5
    features = network.assign(minutes=minutes[onto], left_turn=is_left.astype(int), junction=1)
    point = end - (1 + 1j) * KERB * (head - tail)
    layout = pd.DataFrame({"state": names, "x": point.real.round(3), "y": point.imag.round(3)})

    world = Tasks.of(read_mdp(network, 1))
    tasks = world.with_goals(generator.choice(names, min(destinations, len(names)), replace=False))
    problem = Problem(tasks, reward=read_features(features, tasks), prior="normal:0,5", expert=MaxEnt())
    goal, start = generator.integers(len(tasks), size=trips), generator.integers(tasks.n_states, size=trips)
    truth, starts = (
        np.array(list(TRUTH.values())),
        Starts(0 * goal, goal, start, 0 * goal, 0 * goal + MOST_DECISIONS, np.arange(len(goal))),
    )
    played = play(generator, Players.of(problem, truth[None]), starts)
    episode, (_, state, _, next_state) = played.table.episode, played.table.moves
    last = np.flatnonzero(np.diff(episode, append=-1)) + 1
    visited = tasks.states.to_array()[np.insert(state, last, next_state[last - 1])]
    log = pd.DataFrame({"episode": np.insert(episode, last, episode[last - 1]), "state": visited})
    log.insert(1, "step", log.groupby("episode").cumcount())
    return Town(network, features, layout, log, truth)


def _junction(place: complex) -> str:
    column = int(place.real)
    return f"{chr(ord('A') + column % 26)}{column // 26 or ''}{'_' * (column >= 26)}{int(place.imag) + 1}"


def _numbered(places: np.ndarray, size: int) -> np.ndarray:
    return (places.real * size + places.imag).astype(int)
