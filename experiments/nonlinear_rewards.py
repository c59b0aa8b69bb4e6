"""Objectworld and Binaryworld: `smooth` beside linear features, `shrink` and a network, also in a new world."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from common import Experiment, draw_band, optimal_policy, over_worlds, recovery
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from numpyro.distributions import Normal

import jbirl as jb

ALPHA, STEPS, HIDDEN = 5.0, 8, 6
WORLDS = {"Objectworld": jb.objectworld, "Binaryworld": jb.binaryworld}
# Each one's prior, and whether it has the features.
METHODS = {"linear": ("normal:0,1", True), "shrink": ("shrink:1", False), "smooth": ("smooth:1", True)}
MEASURES = {"regret": "expected value difference", "transfer": "the same in a new world"}
# A draw of `smooth` costs a factorisation in the new world.
DRAWS_A_CHAIN_CARRIED = 25


def regret(world: jb.FeatureWorld, reward: Float[np.ndarray, " states"]) -> float:
    return jb.true_regret(world.mdp, world.reward, optimal_policy(world.mdp, reward))


def sampled(
    key: PRNGKeyArray, method: str, demos: jb.Demonstrations, world: jb.FeatureWorld, new: jb.FeatureWorld, most: int
) -> dict[str, float]:
    prior, has_features = METHODS[method]
    reward = world.features if has_features else None
    problem = jb.Problem(world.mdp, demos, prior=prior, reward=reward, expert=jb.MaxEnt(ALPHA))
    posterior = jb.sample(key, problem, ess=400, chains=8, max_draws=most, allow_unconverged=True, progress=False)
    rewards = posterior.flat_draws[:, posterior.part("reward")]
    rewards = rewards @ world.features.values.T if method == "linear" else rewards
    found = recovery(rewards, world.reward) | {"regret": regret(world, rewards.mean(axis=0)), "transfer": np.nan}
    if has_features and posterior.converged:
        few = posterior.draws[:, :: max(1, posterior.draws.shape[1] // DRAWS_A_CHAIN_CARRIED)]
        thinned = dataclasses.replace(posterior, checkpoint=dataclasses.replace(posterior.checkpoint, draws=few))
        policy = jb.mean_policy(thinned, mdp=new.mdp, features=new.features)
        found["transfer"] = jb.true_regret(new.mdp, new.reward, policy)
    return found | {"converged": float(posterior.converged)}


def network_on(features: jb.Features) -> Callable[[Array], Array]:
    """One hidden layer. θ is each unit's weights, its bias and its output weight."""

    def reward(theta: Array) -> Array:
        units = theta.reshape(HIDDEN, -1)
        return jnp.tanh((2 * jnp.asarray(features.values) - 1) @ units[:, :-2].T + units[:, -2]) @ units[:, -1]

    return reward


def network(
    key: PRNGKeyArray, demos: jb.Demonstrations, world: jb.FeatureWorld, new: jb.FeatureWorld
) -> dict[str, float]:
    """Its posterior has a mode for each order and sign of the units, so this climbs to one."""
    names = [f"{unit}: {name}" for unit in range(HIDDEN) for name in (*world.features.names, "bias", "output")]
    reward = jb.RewardFunction(network_on(world.features), names)
    # The search starts at the prior's mean, and at 0 no weight would have a gradient.
    prior = Normal(0.3 * np.asarray(jax.random.normal(key, (len(names),))), 1.0)
    theta = jb.map_estimate(jb.Problem(world.mdp, demos, prior=prior, reward=reward, expert=jb.MaxEnt(ALPHA))).theta
    found = (regret(one, np.asarray(network_on(one.features)(theta))) for one in (world, new))
    return dict(zip(MEASURES, found, strict=True))


def plot(summary: pd.DataFrame) -> Figure:
    figure, worlds = Figure(figsize=(8, 5.5)), summary.groupby("world", sort=False)
    colours = {method: f"C{at}" for at, method in enumerate([*METHODS, "network"])}
    for column, (name, rows) in zip(figure.subplots(2, len(worlds), squeeze=False).T, worlds, strict=True):
        for axes, (measure, label) in zip(column, MEASURES.items(), strict=True):
            for method, own in rows.groupby("method", sort=False):
                if measure in own and own[measure].notna().any():
                    draw_band(axes, own, "demonstrations", measure, method, color=colours[method])
            amounts = rows["demonstrations"].unique()
            axes.set(title=name, xlabel="demonstrations", ylabel=label, xscale="log", ylim=(0, None))
            axes.set_xticks(amounts, map(str, amounts))
            axes.minorticks_off()
        column[0].legend()
    return figure


def compare(experiment: Experiment, name: str, number: int, episodes: int) -> list[dict[str, object]]:
    (size, *_), (most, *_), index = experiment.sizes["size"], experiment.sizes["draws"], list(WORLDS).index(name)
    world, new = (WORLDS[name](experiment.key(index, number, side), size) for side in (0, 1))
    demos_key, fit_key = jax.random.split(experiment.key(index, number, 2, episodes))
    policy = jb.MaxEnt(ALPHA).policy(world.mdp, world.reward)
    demos, rows = jb.simulate(demos_key, world.mdp, policy, episodes=episodes, steps=STEPS), []
    methods = [] if experiment.quick else ["linear", *["network"] * (name == "Binaryworld")]
    for method in methods + [one for one in ("shrink", "smooth") if episodes in experiment.sizes[f"{one}_demos"]]:
        start = time.process_time()
        if method == "network":
            found = network(fit_key, demos, world, new)
        else:
            found = sampled(fit_key, method, demos, world, new, most)
        place = {"world": name, "number": number, "demonstrations": episodes, "method": method}
        rows.append(place | found | {"seconds": time.process_time() - start})
        print(rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    """The results are written after each fit, so a run may be stopped when its time is up."""
    sizes = {"worlds": ([8], [1]), "size": ([32], [4]), "demos": ([4, 8, 16, 32, 64, 128], [8])}
    sizes |= {"draws": ([2000], [20]), "kinds": ([0, 1], [0])}
    # At 32×32, `smooth` takes minutes a fit with few demonstrations, and far longer with many.
    sizes |= {"shrink_demos": ([4, 8, 32, 128], [0]), "smooth_demos": ([8], [8])}
    experiment, rows = Experiment.from_command_line(__file__, __doc__, **sizes), []
    names, amounts = [list(WORLDS)[kind] for kind in experiment.sizes["kinds"]], experiment.sizes["demos"]
    for number, name, episodes in itertools.product(range(experiment.sizes["worlds"][0]), names, amounts):
        runs = pd.DataFrame(rows := rows + compare(experiment, name, number, episodes))
        groups = ["world", "method", "demonstrations"]
        summary = over_worlds(runs, groups, [*MEASURES, "coverage", "converged"], errors=True)
        experiment.save_table("runs", runs, show=False)
        experiment.save_table("summary", summary, show=False)
        experiment.save_figure("nonlinear_rewards", plot(summary))


if __name__ == "__main__":
    main()
