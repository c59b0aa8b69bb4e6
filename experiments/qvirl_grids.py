"""The QVIRL paper's random 8×8 grids: whether 90% intervals hold the truth, and what the apprentice earns."""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from common import Experiment, optimal_policy, over_worlds, progress
from jaxtyping import Float, PRNGKeyArray
from matplotlib.figure import Figure

import jbirl as jb

DISCOUNT, ALPHA, RANDOM_MOVES, EPISODES, STEPS = 0.9, 2.0, 0.1, 5, 5
MEAN, SD = -1.0, 3.0
MOVES = {"L": (0, -1), "R": (0, 1), "U": (-1, 0), "D": (1, 0), "stay": (0, 0)}
PUBLISHED_COVERAGE = {"ValueWalk": 0.888, "QVIRL": 0.901, "AVRIL": 0.521}


def random_grid(key: PRNGKeyArray, size: int, best_end: bool) -> tuple[jb.MDP, Float[np.ndarray, " states"]]:
    """A tenth of the cells, chosen at random, are terminal, and so are the tenth that pay most.

    The world then tells of the reward, which the prior does not know. Without `best_end`, those too are random.
    """
    generator, cells = np.random.default_rng(np.asarray(jax.random.key_data(key))), np.arange(size**2)
    reward, tenth = generator.normal(MEAN, SD, size**2), round(size**2 / 10)
    layout = np.stack(np.divmod(cells, size), axis=-1)
    intended = np.eye(size**2)[(layout[:, None] + list(MOVES.values())).clip(0, size - 1) @ [size, 1]]
    moves = (1 - RANDOM_MOVES) * intended + RANDOM_MOVES * intended.mean(axis=1, keepdims=True)
    moves[generator.choice(cells, tenth, replace=False)] = 0
    moves[(np.argsort(-reward) if best_end else generator.permutation(cells))[:tenth]] = 0
    return jb.MDP.from_dense(moves, DISCOUNT, actions=MOVES, layout=layout), reward


def measure(key: PRNGKeyArray, size: int, best_end: bool) -> dict[str, float]:
    world_key, demos_key, fit_key = jax.random.split(key, 3)
    (mdp, reward), expert = random_grid(world_key, size, best_end), jb.Boltzmann(ALPHA)
    demos = jb.simulate(demos_key, mdp, expert.policy(mdp, reward), episodes=EPISODES, steps=STEPS)
    problem = jb.Problem(mdp, demos, prior=f"normal:{MEAN},{SD}", expert=expert)
    posterior = jb.sample(fit_key, problem, ess=400, max_draws=2000, allow_unconverged=True, progress=False)
    # The policy of `decide`, which refuses a run that has not converged.
    policy = jb.mean_policy(posterior) if posterior.converged else optimal_policy(mdp, posterior.mean)
    optimum, (low, high) = np.asarray(jb.solve(mdp, reward).values)[~mdp.terminal].mean(), posterior.interval
    return {
        "coverage": np.mean((low < reward) & (reward < high)),
        "apprentice": optimum - jb.true_regret(mdp, reward, policy),
        "expert": optimum - jb.true_regret(mdp, reward, expert.policy(mdp, reward)),
        "optimum": optimum,
        "converged": float(posterior.converged),
        "seconds": sum(posterior.seconds.values()),
        "compiling": posterior.seconds["compilation"],
    }


def plot(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8.5, 3.2))
    coverage, returns = figure.subplots(1, 2)
    coverage.barh([f"{name} (published)" for name in PUBLISHED_COVERAGE], PUBLISHED_COVERAGE.values(), color="0.75")
    for best_end, own in runs.groupby("best_end"):
        name = "jbirl" if best_end else "jbirl, ends at random"
        coverage.barh(name, own["coverage"].mean(), xerr=2 * own["coverage"].sem())
        returns.scatter(own["optimum"], own["apprentice"], s=10)
    coverage.axvline(0.9, color="k", linestyle=":", linewidth=0.8)
    coverage.set(xlabel="share of the true rewards in their 90% intervals", xlim=(0, 1))
    returns.axline((runs["optimum"].mean(),) * 2, slope=1, color="k", linestyle=":", linewidth=0.8)
    returns.set(xlabel="the optimal return", ylabel="the apprentice's return", title=f"{len(runs)} worlds")
    return figure


def main() -> None:
    sizes = {"worlds": ([100], [1]), "size": ([8], [4]), "best_end": ([1, 0], [1])}
    experiment = Experiment.from_command_line(__file__, __doc__, **sizes)
    (worlds, *_), (size, *_), variants = experiment.sizes.values()
    runs = pd.DataFrame(
        {"best_end": best_end} | measure(experiment.key(number), size, bool(best_end))
        for best_end in variants
        for number in progress(range(worlds), "worlds")
    )
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", over_worlds(runs, ["best_end"], list(runs)[1:], errors=True))
    experiment.save_figure("qvirl_grids", plot(runs))


if __name__ == "__main__":
    main()
