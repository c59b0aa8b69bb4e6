"""A street network from its links. A state is a link, and a move is a turn onto the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jbirl.core import limits
from jbirl.core.labels import Labels, counted
from jbirl.core.sparse import spans
from jbirl.core.wording import either
from jbirl.io.clashes import explaining_clashes
from jbirl.io.columns import Columns, Renamed
from jbirl.io.features import features_in, picked, require_finite, using
from jbirl.io.kept import listed
from jbirl.io.parsing import Source, read_table
from jbirl.io.schema import Schema
from jbirl.io.tables import EMPTY, LabelColumn, Table
from jbirl.io.worlds import world_of
from jbirl.mdp.mdp import MDP, check_discount
from jbirl.mdp.states import described
from jbirl.mdp.task_table import SHARED, Positions, TaskTable
from jbirl.mdp.tasks import POINTS
from jbirl.model.rewards import Features

LINKS = Schema("links", ("link", "from", "to"), open_ended=True, texts=("link", "from", "to"))
NODES = Schema("nodes", ("node", *POINTS), texts=("node",))
TURNS = ("u_turn", "left_turn", "right_turn")
# In degrees from straight on.
LEAST_TURN, SHARPEST_TURN = 30, 177
# Of its length: a link is drawn this far to its right, so that the two ways along a street are apart.
KERB = 0.06


class Network(NamedTuple):
    mdp: MDP
    features: Features


def read_links(
    source: Source,
    discount: float,
    *,
    nodes: Source | None = None,
    use: str | Iterable[str] | None = None,
    horizon: int | None = None,
    columns: Renamed = None,
) -> Network:
    """The world and the features of a street network: `link, from, to`, and a column for each attribute.

    A move enters a link that leaves the present one's `to`. Its features are the attributes of the link entered, and
    `u_turn` if that leads back to the present one's `from`. `nodes` with `node, x, y` add a map, and `left_turn` and
    `right_turn` for turns of 30° to 177°. `use` picks among the features.
    """
    check_discount(discount)
    use, columns = listed(use), Columns.of(columns)
    with explaining_clashes(source, LINKS, limits.MAX_STATES, columns):
        table = read_table(source, using(LINKS, use), limits.MAX_STATES, columns)
        if not len(table.rows):
            raise table.origin.error("there are no links")
        links, (link,) = table.define("link")
        table.refuse_repeats(link, lambda row: f"link {links[link[row]]!r} is listed twice")
        for end in ("from", "to"):
            table.refuse(table.labels[end].codes == EMPTY, f"the node in the column {end!r} is missing")
        places, ends = table.define("from", "to")
        table.refuse_lookalikes("node", places, ends)
    facts = {"from": places.to_array()[ends[0]], "to": places.to_array()[ends[1]]}
    facts |= {} if nodes is None else _coordinates(table, nodes, columns)
    present, entered = turns_between(facts, table.name)
    if not len(present):
        raise table.origin.error("no link starts where another ends, so there is no move to make")
    if len(dead_ends := np.setdiff1d(np.arange(len(link)), present)):
        # Some networks have them, but a misspelt node makes them too.
        cause = f"no link leaves node {facts['to'][dead_ends[0]]!r}, so trips can only end on this one"
        table.origin.warn(f"{cause} ({counted(len(dead_ends), 'such link')})", dead_ends[0])
    turns = turn_features(facts, present, entered)
    for name in table.numbers.keys() & turns.keys():
        raise table.origin.error(f"the column {name!r} has the name of a feature that turns have; rename it")
    for name in set(use).intersection(TURNS).difference(turns, table.numbers):
        raise table.origin.error(f"{name} needs to know where the nodes are: pass {either('nodes=', '--nodes FILE')}")
    require_finite(table, table.numbers)
    features = picked(table, {name: values[entered] for name, values in table.numbers.items()} | turns, use)

    edges = {"state": LabelColumn([*links], link[present]), "next_state": LabelColumn([*links], link[entered])}
    mdp = world_of(dataclasses.replace(table, rows=table.rows[entered], labels=edges, numbers={}), discount)
    assert isinstance(mdp, MDP)
    row = np.argsort(link)[[*map(links.find, mdp.states)]]
    states = described(mdp.states, {name: values[row] for name, values in facts.items()})
    points = None if nodes is None else _drawn_at(facts)[row]
    mdp = dataclasses.replace(mdp, states=states, points=points, horizon=horizon)
    state, action = (np.array([*map(labels.find, links)])[link] for labels in (states, mdp.action_names))
    keys = np.full(len(present), SHARED), state[present], action[entered]
    values, origin = np.column_stack([*features.values()]), table.origin.among(entered)
    rows = TaskTable(Labels(features), values, Labels(), states, mdp.action_names, *keys, origin=origin)
    return Network(mdp, features_in(mdp, rows))


def turns_between(links: Mapping[str, np.ndarray], source: str) -> tuple[Positions, Positions]:
    """Each pair of links of which the second starts where the first ends."""
    start, end = pd.factorize(np.append(links["from"], links["to"]))[0].reshape(2, -1)
    order = np.argsort(start, kind="stable")
    first, last = np.searchsorted(start[order], end), np.searchsorted(start[order], end, "right")
    limits.require_within(int((last - first).sum()), limits.MAX_PAIRS, "turns", source)
    present, leaving = spans(first, last)
    return present, order[leaving]


def turn_features(links: Mapping[str, np.ndarray], present: Positions, entered: Positions) -> dict[str, np.ndarray]:
    features = {"u_turn": links["to"][entered] == links["from"][present]}
    if "from_x" in links:
        heading = np.subtract(*_ends(links)[::-1])
        # A link of no length has no heading, and a product of 0 has the angle 0 or 180°.
        angle = np.angle(heading[entered] * heading[present].conj(), deg=True).round(9)
        is_turn = (np.abs(angle) >= LEAST_TURN) & (np.abs(angle) <= SHARPEST_TURN)
        features |= {"left_turn": is_turn & (angle > 0), "right_turn": is_turn & (angle < 0)}
    return {name: flags.astype(float) for name, flags in features.items()}


def _ends(links: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """As complex numbers, so that the angle of one heading times another's conjugate is the turn between them."""
    return links["from_x"] + 1j * links["from_y"], links["to_x"] + 1j * links["to_y"]


def _drawn_at(links: Mapping[str, np.ndarray]) -> Float[np.ndarray, "links 2"]:
    start, end = _ends(links)
    point = end - (1 + 1j) * KERB * (end - start)
    return np.column_stack([point.real, point.imag])


def _coordinates(links: Table, source: Source, columns: Columns) -> dict[str, np.ndarray]:
    with explaining_clashes(source, NODES, limits.MAX_STATES, columns):
        table = read_table(source, NODES, limits.MAX_STATES, columns)
        nodes, (node,) = table.define("node")
        table.refuse_repeats(node, lambda row: f"node {nodes[node[row]]!r} is listed twice")
        require_finite(table, table.numbers)
    found = dict[str, np.ndarray]()
    for end in ("from", "to"):
        position, is_unknown = links.find(end, nodes)
        unknown = np.array(links.labels[end].texts, object)[links.labels[end].codes[is_unknown]]
        if len(unknown):
            links.refuse(is_unknown, f"node {unknown[0]!r} has no row in {table.name}")
        found |= {f"{end}_{axis}": table.numbers[axis][np.argsort(node)[position]] for axis in POINTS}
    return found
