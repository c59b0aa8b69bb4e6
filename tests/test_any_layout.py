"""A random study, written in any layout and with ordinary mess, reads back to its log likelihood or is refused."""

import csv
import functools
import itertools

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.special import logsumexp

import jbirl as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbirl.InputWarning")

STATES, ACTIONS, DISCOUNT, THETA = 6, ("left", "right"), 0.8, np.array([0.7, -1.1])
FORMATS = [",", ";", "\t", "|", "xlsx", "parquet"]
# The columns of the demonstrations. Without `next_state`, an episode ends on a bare state.
LAYOUTS = {
    "next states": "episode state action next_state",
    "steps": "episode step state action",
    "bare last states": "episode state action",
    "counts": "state action count",
    "edge list": "episode step state",
    "tasks": "task episode step state action next_state",
    "subjects": "subject episode step state action",
    "a log alone": "episode step state action",
    "a log of states alone": "subject episode state",
}


@functools.cache
def study(seed, layout):
    """The tables, and their log likelihood by hand. The last state is terminal."""
    rng, columns = np.random.default_rng(seed), LAYOUTS[layout].split()
    label = [
        *rng.permutation([3, 10, 2, 7, 0, 41] if seed % 2 else ["quay", "deck", "café", "a b", "C,3", "x;y"]).tolist()
    ]
    features, is_certain = rng.normal(size=(STATES, 2)).round(2), "alone" in layout or "action" not in columns
    moves, rows, total = [], [], 0.0
    for task in ["dry", "wet"] if "task" in columns else [None]:
        p = np.zeros((STATES, 2, STATES))
        for state in range(STATES - 1):
            ahead = state + 1, rng.choice([other for other in range(STATES) if other not in (state, state + 1)])
            p[state][:, ahead] = np.eye(2) if is_certain else [[0.75, 0.25], [0.4, 0.6]]
        moves += [(task, label[s], ACTIONS[a], label[n], p[s, a, n]) for s, a, n in np.argwhere(p)]
        values = reward = features @ THETA
        for _ in range(200):
            q = reward[:, None] + DISCOUNT * p @ values
            values = np.append(logsumexp(q, axis=1)[:-1], reward[-1])
        # Every pair starts an episode, so that a log shows the whole world.
        for number, (state, action) in enumerate(itertools.product(range(STATES - 1), range(2))):
            who, step = (task, ["Al", "Bo"][number % 2], number // 2 if "subject" in columns else number), 0
            while state < STATES - 1 and step < 5:
                reached = rng.choice(STATES, p=p[state, action])
                rows.append((*who, step, label[state], ACTIONS[action], label[reached]))
                total += q[state, action] - values[state]
                state, action, step = reached, rng.integers(2), step + 1
            if "next_state" not in columns and "count" not in columns:
                rows.append((*who, step, label[state], None, None))
    demos = pd.DataFrame(
        rows, columns=["task", "subject", "episode", "step", "state", "action", "next_state"], dtype=object
    )
    demos = demos.value_counts(["state", "action"], sort=False).reset_index() if "count" in columns else demos[columns]
    world = pd.DataFrame(moves, columns=["task", "state", "action", "next_state", "probability"], dtype=object)
    world = world[["state", "next_state"]] if "action" not in columns else world.dropna(axis=1)
    tables = {"demos": demos, "features": pd.DataFrame({"state": label, "warm": features[:, 0], "far": features[:, 1]})}
    return tables | ({} if "alone" in layout else {"world": world}), total


def cells(change):
    return lambda rng, head, rows: [head, *([change(rng, cell) for cell in row] for row in rows)]


def in_one_cell(change):
    def mess(rng, head, rows):
        rows, column = (
            [list(row) for row in rows],
            rng.choice([at for at, name in enumerate(head) if name in ("state", "action", "task", "subject")]),
        )
        row = rng.choice([at for at, row in enumerate(rows) if row[column] is not None])
        rows[row][column] = change(rows[row][column])
        return [head, *rows]

    return mess


def shuffled(rng, head, rows):
    """Unless only their order shows the moves."""
    is_needed = "episode" in head and "step" not in head and "next_state" not in head
    return [head, *(rows if is_needed else [rows[at] for at in rng.permutation(len(rows))])]


# Each takes the header and the rows, and gives all the lines.
HARMLESS = {
    "clean": lambda rng, head, rows: [head, *rows],
    "a title": lambda rng, head, rows: [["Pilot study"], [], head, *rows],
    "a repeated header": lambda rng, head, rows: [head, *rows[:3], head, *rows[3:]],
    "capitals": lambda rng, head, rows: [
        [name if name in ("warm", "far") else name.replace("_", " ").title() for name in head],
        *rows,
    ],
    "reversed columns": lambda rng, head, rows: [row[::-1] for row in (head, *rows)],
    "an index": lambda rng, head, rows: [["", *head], *([at, *row] for at, row in enumerate(rows))],
    "blank rows": lambda rng, head, rows: [head, *rows[:4], [], *rows[4:], [], []],
    "spaces": cells(lambda rng, cell: f" {cell} " if cell is not None and rng.random() < 0.3 else cell),
    "floats": cells(lambda rng, cell: float(cell) if isinstance(cell, int) else cell),
    "NA": cells(lambda rng, cell: "NA" if cell is None else cell),
    "an invisible mark": in_one_cell(lambda cell: f"{cell}\u200e"),
}
DOUBTFUL = {
    "shuffled": shuffled,
    "some floats": cells(lambda rng, cell: f"{cell}.0" if isinstance(cell, int) and rng.random() < 0.3 else cell),
    "another spelling": in_one_cell(lambda cell: f"0{cell}" if isinstance(cell, int) else cell.swapcase()),
    "a full stop": in_one_cell(lambda cell: f"{cell}."),
}


def saved(rng, frame, mess, form, path):
    lines = mess(rng, list(frame), frame.astype(object).to_numpy().tolist())
    path = path.with_suffix(f".{form if form.isalpha() else 'csv'}")
    if form == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    elif form == "parquet":
        head, *rows = (line for line in lines if len(line) > 1)
        frame = pd.DataFrame(rows, columns=head, dtype=object)
        # A column holds one type.
        mixed = [name for name in frame if frame[name].dropna().map(type).nunique() > 1]
        frame.assign(**{name: frame[name].map(str, na_action="ignore") for name in mixed}).to_parquet(path)
    else:
        with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
            csv.writer(file, delimiter=form, lineterminator=rng.choice(["\n", "\r\n"])).writerows(lines)
    return path


def read_back(files):
    if "world" in files:
        mdp = jb.read_mdp(files["world"], DISCOUNT)
        demos = jb.read_demonstrations(files["demos"], mdp)
    else:
        mdp, demos, _ = jb.read_world_of_log(files["demos"], DISCOUNT)
    features = jb.read_features(files["features"], mdp)
    problem = jb.Problem(mdp, demos, reward=features, prior="normal:0,1", expert=jb.MaxEnt(), vary="none")
    return problem.log_likelihood(THETA[[["warm", "far"].index(name) for name in problem.parameters]]), set(
        problem.subjects
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 8))])
def test_a_study_reads_back_or_is_refused(tmp_path, seed, layout):
    (tables, total), rng, messes = study(seed, layout), np.random.default_rng(seed), HARMLESS | DOUBTFUL
    expected = pytest.approx(total), {"Al", "Bo"} if "subject" in tables["demos"] else set()
    trials = [("clean", form, list(tables)) for form in FORMATS]
    trials += [(name, rng.choice(FORMATS), list(tables)) for name in HARMLESS]
    trials += [(name, rng.choice(FORMATS), [kind]) for name in DOUBTFUL for kind in tables]
    for name, form, messy in trials:
        files = {
            kind: saved(rng, table, messes[name if kind in messy else "clean"], form, tmp_path / kind)
            for kind, table in tables.items()
        }
        try:
            assert read_back(files) == expected, (name, form, messy)
        except jb.InputError as error:
            assert name in DOUBTFUL, (name, form, error)
