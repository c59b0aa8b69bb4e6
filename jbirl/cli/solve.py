"""`jbirl solve`: from a reward to values and a policy."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import jbirl as jb
from jbirl.cli import options


def solve(
    discount: options.Discount,
    transitions: options.Transitions = None,
    rewards: Annotated[
        Path | None, Option(metavar="FILE", help="Table of state, reward, and any other keys, as for features.")
    ] = None,
    gym: options.Gym = None,
    gym_option: options.GymOptions = None,
    horizon: options.Horizon = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Solve only this one of the tasks.")] = None,
    reward_on: options.RewardOn = "occupying",
    expert: options.ExpertName = "boltzmann",
    alpha: Annotated[float, Option(help="The rationality of the maxent expert.")] = 1.0,
    column: options.Column = None,
    encoding: options.Encoding = None,
    overwrite: options.Overwrite = False,
    out: options.Out = Path("jbirl-solve"),
) -> None:
    """Find each state's value and best action under a known reward."""
    options.require_one_world(transitions, gym, gym_option)
    folder = jb.OutputFolder(out, ["values.csv"], overwrite=overwrite, inputs=[transitions, rewards])
    jb.use_compilation_cache()
    planner, world, columns = jb.EXPERTS[expert](alpha), None, options.columns(column, encoding)
    if gym is not None:
        world = options.gym_world(gym, discount, gym_option)
        mdp, reward = (
            world.mdp,
            world.reward if rewards is None else jb.read_rewards(rewards, world.mdp, columns=columns),
        )
    elif transitions is not None and rewards is not None:
        mdp = jb.read_mdp(transitions, discount, columns=columns)
        if mdp.unknown:
            raise jb.InputError(
                f"{transitions}: the column 'probability' is missing. `fit` can infer unknown probabilities from "
                "observed moves, but `solve` needs them"
            )
        reward = jb.read_rewards(rewards, mdp, columns=columns)
    else:
        raise jb.InputError("--transitions needs --rewards FILE")
    columns.require_used()
    mdp = mdp.with_horizon(horizon)
    print(f"World: {mdp.describe()}, discount {discount:.10g}")
    if isinstance(reward, jb.TaskTable):
        table = jb.solve_tasks(jb.with_history(mdp, reward.history), reward, planner, reward_on=reward_on, task=task)
    elif task is not None:
        raise jb.InputError(f"there is no task {task!r}: neither the transitions nor the rewards have a column 'task'")
    else:
        table = jb.values_table(mdp, _solution(planner, mdp, reward, reward_on, world))
    if lost := int((table["value"] == -float("inf")).sum()):
        print(f"No policy is sure to end from {lost:,} of the states, so their value is -inf.")
    with folder.writing() as scratch:
        jb.write_table(table, scratch / "values.csv")
    print(f"Wrote {out / 'values.csv'}")


def _solution(planner: jb.Expert, mdp: jb.MDP, reward: Any, reward_on: Any, world: jb.GymWorld | None) -> jb.Solution:
    solution = planner.solve(mdp, reward, reward_on=reward_on)
    if not solution.converged:
        typer.echo(f"NOT CONVERGED: the values may be {solution.error_bound:.3g} out. Nothing was written.", err=True)
        raise typer.Exit(options.NOT_CONVERGED)
    print(f"Converged in {solution.iterations} iterations: every value is within {solution.error_bound:.1e}.")
    if world is not None:
        first, possible = solution.values.reshape(-1, mdp.n_states)[0], world.start > 0
        print(f"Value of the start distribution: {world.start[possible] @ first[possible]:.9f}")
    return solution
