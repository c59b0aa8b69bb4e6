"""The simulated study of `jbirl demo --example learners`, as the tables that such a study starts from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from jbirl.core.errors import InputError

GROUPS, SESSIONS, ARMS = ("control", "patient"), ("placebo", "drug"), ("left", "right")
GOOD_CHANCE, REVERSAL = 0.8, 20
TRUTH = {
    "points": 4.0,
    "learning_rate": 0.3,
    "learning_rate:session[drug]": 0.8,
    "sd(points)": 0.8,
    "sd(learning_rate)": 0.5,
    "sd(learning_rate:session[drug])": 0.3,
    "points:group[patient]": -1.5,
    "learning_rate:group[patient]": 0.0,
    "learning_rate:session[drug]:group[patient]": 0.0,
}


class BanditStudy(NamedTuple):
    demos: pd.DataFrame
    """One row a trial: `subject, session, episode, action, points`. Episodes are numbered afresh in each session."""
    subjects: pd.DataFrame
    truth: dict[str, float]
    """By the names of a fit's parameters: the population's, and then each subject's."""


def bandit_study(seed: int, *, subjects: int = 40, trials: int = 80) -> BanditStudy:
    """Simulated subjects learn which of two arms pays a point more often, in a session on placebo and one on a drug.

    The good arm changes every 20 trials. Patients care less for `points`, and the drug raises the `learning_rate`.
    """
    if subjects < 2 or trials < 1:
        raise InputError("a study needs two subjects or more, and a trial")
    generator, everyone = np.random.default_rng(seed), np.arange(subjects)
    names, group = np.array([f"s{one + 1:0{len(str(subjects))}}" for one in everyone]), everyone * 2 // subjects
    weight = generator.normal(TRUTH["points"] + TRUTH["points:group[patient]"] * group, TRUTH["sd(points)"])
    log_odds = generator.normal(logit(TRUTH["learning_rate"]), TRUTH["sd(learning_rate)"], subjects)
    effect = generator.normal(TRUTH["learning_rate:session[drug]"], TRUTH["sd(learning_rate:session[drug])"], subjects)

    actions, points = np.zeros((2, subjects, len(SESSIONS), trials), int)
    for session, rate in enumerate(expit([log_odds, log_odds + effect])):
        q = np.zeros((subjects, len(ARMS)))
        for trial in range(trials):
            actions[:, session, trial] = arm = (q + generator.gumbel(size=q.shape)).argmax(axis=1)
            chance = np.where(arm == trial // REVERSAL % 2, GOOD_CHANCE, 1 - GOOD_CHANCE)
            points[:, session, trial] = won = generator.random(subjects) < chance
            q[everyone, arm] += rate * (weight * won - q[everyone, arm])

    index = pd.MultiIndex.from_product([names, SESSIONS, range(1, trials + 1)], names=["subject", "session", "episode"])
    demos = pd.DataFrame({"action": np.array(ARMS)[actions.ravel()], "points": points.ravel()}, index).reset_index()
    own = {"points": weight, "learning_rate": expit(log_odds), "learning_rate:session[drug]": effect}
    truth = TRUTH | {f"{name}[{one}]": float(own[name][at]) for at, one in enumerate(names) for name in own}
    return BanditStudy(demos, pd.DataFrame({"subject": names, "group": np.array(GROUPS)[group]}), truth)
