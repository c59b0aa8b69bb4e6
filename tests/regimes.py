"""Small studies with conditions and types, and each decision's probability by plain value iteration."""

import models
import numpy as np
import pandas as pd
from scipy.special import log_softmax

import jbirl as jb

MDP = jb.read_mdp(models.TRANSITIONS, 0.9)
FEATURES = models.FEATURES.set_index("state").loc[list(MDP.states)].to_numpy()
COLUMNS = ["drug", "dose", "day"]


LOG = models.with_conditions(models.walks(models.TRANSITIONS)).sort_values("subject", kind="stable", ignore_index=True)


def study(log=LOG, transitions=models.TRANSITIONS, **model):
    mdp = jb.read_mdp(transitions, 0.9)
    demos = jb.read_demonstrations(log, mdp, keep=[name for name in COLUMNS if name in log], expert=model.get("expert"))
    return jb.Problem(mdp, demos, **{"reward": jb.read_features(models.FEATURES, mdp), "prior": "normal:0,2"} | model)


def log_policy(time, sun, alpha=1.0, repeat=0.0, last=None):
    """Of a Boltzmann expert, by state and action."""
    reward, values, moves = FEATURES @ [time, sun], np.zeros(MDP.n_states), np.asarray(MDP.to_dense())
    for _ in range(300):
        q = np.where(MDP.legal, reward[:, None] + 0.9 * moves @ values, -1e9)
        values = np.where(MDP.terminal, reward, q.max(axis=1))
    logs = log_softmax(alpha * q + repeat * (np.array(MDP.actions) == last), axis=1)
    return pd.DataFrame(logs, list(MDP.states), list(MDP.actions))


def log_chances(log, parameters_at):
    """Of each row's action, given the arguments of `log_policy` for that row."""
    rows = log.assign(last=log.groupby(["subject", "episode"]).action.shift()).itertuples()
    return np.array([log_policy(**parameters_at(row), last=row.last).at[row.state, row.action] for row in rows])


def some_theta(problem, seed=0):
    return pd.Series(problem.joint_prior.sample([seed], 1).draws[0], list(problem.parameters))
