"""How often MISFIT fires when the model is right.

Each kind of study is fitted once. Every dataset is then played under one draw from that posterior, and fitted and
checked afresh. A second dataset from the same draw is checked as held-out data, as `jbirl evaluate` does.
"""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from common import Experiment, progress
from jaxtyping import PRNGKeyArray

import jbirl as jb

DATASETS, TASKS = 100, 60
SAMPLING = {"ess": 400, "progress": False}


def few_states(key: PRNGKeyArray) -> jb.Problem:
    """A reward for each of 4 states, and 2,000 decisions in long episodes."""
    mdp = jb.grid_world(2)
    policy = jb.Boltzmann().policy(mdp, np.array([1.0, 0, 0, -1]))
    return jb.Problem(mdp, jb.simulate(key, mdp, policy, episodes=20, steps=100))


def many_tasks(key: PRNGKeyArray) -> jb.Problem:
    """Two features that lie differently in each task's 3×3 grid, with 30 decisions a task."""
    grid, names = jb.grid_world(3), [f"t{number}" for number in range(TASKS)]
    tasks, values = jb.Tasks.from_worlds(dict.fromkeys(names, grid)), np.asarray(jax.random.normal(key, (TASKS, 9, 2)))
    table = pd.DataFrame(values.reshape(-1, 2), pd.MultiIndex.from_product([names, grid.states]), ["x", "y"])
    demos = {
        name: jb.simulate(
            jax.random.fold_in(key, at), grid, jb.MaxEnt().policy(grid, own @ [1, -0.5]), episodes=5, steps=6
        )
        for at, (name, own) in enumerate(zip(names, values, strict=True))
    }
    features = jb.read_features(table.reset_index(names=["task", "state"]), tasks)
    return jb.Problem(
        tasks, jb.TaskDemonstrations.of(tasks, demos), reward=features, prior="normal:0,2", expert=jb.MaxEnt()
    )


def subjects(key: PRNGKeyArray) -> jb.Problem:
    """Twelve subjects in two groups, who each pump 40 balloons."""
    study = jb.balloon_study(int(jax.random.randint(key, (), 0, 2**30)), 5, subjects=12, balloons=40)
    mdp = jb.read_mdp(study.transitions, 1)
    demos, features = jb.read_demonstrations(study.demos, mdp), jb.read_features(study.features, mdp)
    groups = jb.read_subjects(study.subjects)
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,2", expert=jb.MaxEnt(), covariates=groups)


KINDS = {"few states": few_states, "many tasks": many_tasks, "subjects": subjects}


def check_a_dataset(key: PRNGKeyArray, fitted: jb.Posterior) -> dict[str, bool]:
    study_key, held_out_key, sampling_key = jax.random.split(key, 3)
    model, study = fitted.require_problem(), jb.simulate_study(study_key, fitted)
    posterior = jb.sample(sampling_key, model.with_demos(study.demos), **SAMPLING)
    held_out = jb.replay(held_out_key, model, study.truth["value"].to_numpy())
    return {"fitted": jb.check_fit(posterior).misfits, "held_out": jb.check_fit(posterior, held_out).misfits}


def main() -> None:
    experiment, rows = Experiment.from_command_line(__file__, __doc__), []
    for at, (kind, make) in enumerate(KINDS.items()):
        fitted = jb.sample(experiment.key(at, 0), make(experiment.key(at, 1)), **SAMPLING)
        numbers = progress(range(2 if experiment.quick else DATASETS), kind)
        alarms = pd.DataFrame([check_a_dataset(experiment.key(at, 2, number), fitted) for number in numbers])
        rows.append({"kind": kind, "datasets": len(alarms), **alarms.sum().add_prefix("alarms_")})
    experiment.save_table("false_alarms", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
