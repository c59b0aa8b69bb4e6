"""The learners' rules as a plain loop, which shares nothing with jbirl, and small studies to hold them to."""

from collections import defaultdict

import numpy as np
import pandas as pd
from models import TRANSITIONS, walks

import jbirl as jb

DEFAULTS = {"alpha": 1, "lapse": 0, "repeat": 0, "trace": 0, "forgetting": 0, "initial_value": 0, "lookahead": 0}
DEFAULTS |= {"stickiness": 0, "stickiness_rate": 1, "discount": 0.9, "tip": 0, "sun": 0}
SUN = {"hall": 0.0, "door": 0.2, "yard": 1.0, "exit": 0.5}


def by_hand(log, transitions=TRANSITIONS, *, sarsa=False, by_action=False, reset=None, sun=SUN, **settings):
    """Each row's probability, value and prediction error. A setting may be an array, or a function of the row."""
    moves = defaultdict(lambda: defaultdict(dict))
    for state, action, reached, chance in transitions.itertuples(index=False):
        moves[state][action][reached] = chance
    rows, found, life = list(log.itertuples()), defaultdict(dict), None

    def at(row):
        own = DEFAULTS | {"negative_rate": settings["learning_rate"]} | settings | {"sun": settings.get("weight", 0)}
        return {name: one(row) if callable(one) else one for name, one in own.items()}

    def key(state, action):
        return action if by_action else (state, action)

    def best(state, p):
        values = [q[key(state, action)] for action in moves[state]]
        return np.max(np.broadcast_arrays(*values), axis=0) if values else p["sun"] * sun[state]

    def value(state, action, p):
        ahead = sum(chance * best(reached, p) for reached, chance in moves[state][action].items())
        leads_on = any(moves[reached] for reached in moves[state][action])
        planned = p["sun"] * sun[state] + p["discount"] * ahead if leads_on else q[key(state, action)]
        return (1 - p["lookahead"]) * q[key(state, action)] + p["lookahead"] * planned

    def learn(row, ahead, p):
        reward = at(row)["sun"] * sun[row.state] + at(row)["tip"] * row.tip
        found[row.Index]["prediction_error"] = error = reward + p["discount"] * ahead - q[key(row.state, row.action)]
        traces.update({pair: p["discount"] * p["trace"] * one for pair, one in traces.items()})
        traces[key(row.state, row.action)] = 1
        for pair, one in traces.items():
            q[pair] = q[pair] + np.where(error < 0, p["negative_rate"], p["learning_rate"]) * error * one
        for pair in (key(row.state, other) for other in moves[row.state] if other != row.action):
            q[pair] = q[pair] + p["forgetting"] * (p["initial_value"] - q[pair])

    for before, row, after in zip([None, *rows], rows, [*rows[1:], None], strict=False):
        p, is_first = at(row), before is None or before.episode != row.episode
        if life != (life := (row.subject, reset and getattr(row, reset))):
            q, recent = defaultdict(lambda p=p: p["initial_value"] + 0.0), defaultdict(float)
        traces = {} if is_first else traces  # noqa: F821
        values = {action: value(row.state, action, p) for action in moves[row.state]}
        habit = {action: p["repeat"] * (not is_first and action == before.action) for action in values}
        odds = {
            a: np.exp(p["alpha"] * x + p["stickiness"] * recent[row.state, a] + habit[a]) for a, x in values.items()
        }
        chance = (1 - p["lapse"]) * odds[row.action] / sum(odds.values()) + p["lapse"] / len(odds)
        found[row.Index] |= {"probability": chance, "value": values[row.action]}
        for action in values:
            gap = (action == row.action) - recent[row.state, action]
            recent[row.state, action] = recent[row.state, action] + p["stickiness_rate"] * gap
        if sarsa and not is_first:
            learn(before, q[key(row.state, row.action)], p)
        if not sarsa or after is None or after.episode != row.episode:
            learn(row, best(row.next_state, p), p)
    return {name: [found[row.Index][name] for row in rows] for name in ("probability", "value", "prediction_error")}


def log_likelihood(log, *arguments, **settings):
    return sum(map(np.log, by_hand(log, *arguments, **settings)["probability"]))


def tipped_walks(episodes=18):
    """By three subjects, each in two blocks and under two doses, in the order lived."""
    log = walks(TRANSITIONS, episodes).sort_values(["subject", "episode"], kind="stable", ignore_index=True)
    tips = np.random.default_rng(1).normal(size=len(log)).round(2)
    return log.assign(tip=tips, block=log.episode // 9, dose=np.where(log.episode % 2, "high", "low"))


def problem_of(log, agent, **model):
    mdp = jb.read_mdp(TRANSITIONS, 0.9)
    features = jb.read_features(pd.DataFrame({"state": list(SUN), "weight": list(SUN.values())}), mdp)
    demos = jb.read_demonstrations(log, mdp, expert=agent, keep=["dose", "block"])
    return jb.Problem(mdp, demos, expert=agent, **{"reward": features, "prior": "normal:0,1", "vary": "none"} | model)


def two_step(subjects, trials, *, lookahead, stickiness=0.0, seed=0):
    """The world, and a log of learners with a full trace, a rate of 0.5 and a weight of 5 on points."""
    rng, chances = np.random.default_rng(seed), np.array([[0.7, 0.3], [0.3, 0.7]])
    moves = [("start", "LR"[a], ("red", "blue")[s], chances[a, s]) for a in (0, 1) for s in (0, 1)]
    moves += [(state, action, "end", 1.0) for state in ("red", "blue") for action in "LR"]
    who, q, last, rows = np.arange(subjects), np.zeros((subjects, 3, 2)), np.zeros((subjects, 2)), []
    prizes = rng.uniform(0.2, 0.8, (subjects, 3, 2))
    for trial in range(trials):
        values = (1 - lookahead) * q[:, 0] + lookahead * q[:, 1:].max(axis=2) @ chances + stickiness * last
        first = (values + rng.gumbel(size=values.shape)).argmax(axis=1)
        state, last = 1 + (first ^ (rng.random(subjects) < 0.3)), np.eye(2)[first]
        second = (q[who, state] + rng.gumbel(size=values.shape)).argmax(axis=1)
        points = 1 * (rng.random(subjects) < prizes[who, state, second])
        for pair in ((who, 0, first), (who, state, second)):
            q[pair] += 0.5 * (5 * points - q[pair])
        prizes = np.clip(prizes + rng.normal(0, 0.03, prizes.shape), 0.2, 0.8)
        rows += [(i, trial, 0, "start", "LR"[first[i]], 0) for i in who]
        rows += [(i, trial, 1, ("red", "blue")[state[i] - 1], "LR"[second[i]], points[i]) for i in who]
    log = pd.DataFrame(sorted(rows), columns=["subject", "episode", "step", "state", "action", "points"])
    return jb.read_mdp(pd.DataFrame(moves, columns=list(TRANSITIONS)), 1), log
