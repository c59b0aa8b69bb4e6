"""What all tables of features share: the user picks among them, and the world gets those that it has moves for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jbirl.core.labels import Labels
from jbirl.core.wording import option
from jbirl.io.schema import Schema
from jbirl.io.tables import Table
from jbirl.mdp.glued import Glued
from jbirl.mdp.mdp import MDP
from jbirl.mdp.task_table import TaskTable
from jbirl.model.payments import Payments
from jbirl.model.rewards import Features


def using(schema: Schema, use: list[str]) -> Schema:
    """With `use`, no other feature is read, so that the others may hold anything."""
    others = [name for name in use if schema.column(name) is None]
    return schema._replace(optional=(*schema.optional, *others), open_ended=False) if use else schema


def picked(table: Table, offered: Mapping[str, Any], use: list[str]) -> dict[str, Any]:
    """Those of the `offered` features that `use` names, or without it all."""
    for name in (name for name in use if name not in offered):
        known = Labels(dict.fromkeys((*offered, *table.header.unread)))
        raise table.origin.error(f"{option('use', name)}: {known.unknown(name, 'feature')}")
    if not offered:
        raise table.origin.error("there are no features: add a named column of numbers for each")
    return {name: offered[name] for name in use or offered}


def require_finite(table: Table, features: Mapping[str, np.ndarray]) -> None:
    for name, values in features.items():
        table.refuse(np.isnan(values), f"the value of {name!r} is missing")
        table.refuse(np.isinf(values), f"the value of {name!r} is not a finite number")


def features_in(mdp: MDP, rows: TaskTable) -> Features:
    glued = Glued.itself(mdp)
    return Payments.of(glued.tasks, rows, "occupying", "features").features_in(glued)
