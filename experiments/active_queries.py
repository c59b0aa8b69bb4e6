"""Regret against the number of answers: demonstrated decisions, judged pairs or both, chosen or at random.

A dozen answers say little enough that each posterior is a reweighting of one large sample of the prior. That takes a
small share of the time of a refit, and so allows enough worlds to tell the strategies apart.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import Experiment, draw_band, over_worlds, progress
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.special import log_expit, log_softmax, softmax

import jbirl as jb

# What each kind of evidence asks about, in turn.
EVIDENCE = {"demonstrations": ("states",), "preferences": ("pairs",), "both": ("states", "pairs")}
STRATEGIES = {"random": "at random", "information": "by information", "regret": "by the fall in regret"}
MEASURES = ["expected_regret", "true_regret"]
ALPHA, JUDGE_ALPHA, SEGMENTS, SEGMENT_STEPS = 3.0, 3.0, 20, 3
DRAWS_A_HALF, REWARDS_AT_ONCE = 512, 1024


class Rewards:
    """Draws from the prior, and all that the answers and the regret depend on under each."""

    def __init__(self, key: jax.Array, model: jb.Problem, walks: dict[str, list], count: int) -> None:
        mdp, self.draws = model.mdp, model.sample_prior(key, count).draws.astype(np.float32)
        solve = jax.jit(jax.vmap(lambda reward: jb.solve(mdp, reward).q))
        q = np.concatenate([solve(some) for some in np.split(self.draws, max(1, count // REWARDS_AT_ONCE))])
        self.mdp, self.optimum = mdp, q.max(axis=2).mean(axis=1)
        self.log_policy = log_softmax(ALPHA * np.ascontiguousarray(q.transpose(1, 2, 0)), axis=1)
        self.returns = {
            name: sum(mdp.discount**time * self.draws[:, int(step[0])] for time, step in enumerate(walk))
            for name, walk in walks.items()
        }

    def log_chances(self, query: str | tuple[str, str]) -> Float[np.ndarray, "answers draws"]:
        if isinstance(query, str):
            return self.log_policy[int(query)]
        lead = JUDGE_ALPHA * (self.returns[query[0]] - self.returns[query[1]])
        return log_expit(lead) - [[0], [1]] * lead

    def regret(self, policy: Float[np.ndarray, "states actions"], weights: Float[np.ndarray, " draws"]) -> float:
        visits = jb.occupancy(self.mdp, policy, np.full(self.mdp.n_states, 1 / self.mdp.n_states))
        return float(weights @ self.optimum - (weights.astype(np.float32) @ self.draws) @ visits)


@dataclasses.dataclass(frozen=True)
class Study:
    experiment: Experiment
    untaught: jb.Posterior
    prior: Rewards
    truths: Rewards
    amounts: tuple[int, ...]

    def posterior(self, log_weights: Float[np.ndarray, " draws"], generator: np.random.Generator) -> jb.Posterior:
        """Two chains that share no draw, as the score by regret needs."""
        halves = zip(np.split(self.prior.draws, 2), np.split(log_weights, 2), strict=True)
        points = (generator.random() + np.arange(DRAWS_A_HALF)) / DRAWS_A_HALF
        draws = np.stack([half[np.searchsorted(np.cumsum(softmax(logs))[:-1], points)] for half, logs in halves])
        return dataclasses.replace(self.untaught, checkpoint=dataclasses.replace(self.untaught.checkpoint, draws=draws))

    def learning_curve(self, world: int, evidence: str, strategy: str) -> Iterator[dict]:
        log_weights, truth = np.zeros(len(self.prior.draws)), np.eye(len(self.truths.draws))[world]
        for turn, about in zip(range(1, self.amounts[-1] + 1), itertools.cycle(EVIDENCE[evidence])):
            # A world's n-th answer has the same luck whatever the strategy.
            generator = np.random.default_rng([self.experiment.seed, world, turn])
            luck, query = generator.random(), self.at_random(about, generator)
            if strategy != "random":
                (query,) = jb.best_queries(self.posterior(log_weights, generator), 1, about=about, by=strategy)
            answer = np.searchsorted(np.exp(self.truths.log_chances(query)[:-1, world]).cumsum(), luck)
            log_weights += self.prior.log_chances(query)[answer]
            if turn in self.amounts:
                policy, weights = jb.mean_policy(self.posterior(log_weights, generator)), softmax(log_weights)
                regrets = self.prior.regret(policy, weights), self.truths.regret(policy, truth)
                row = {"evidence": evidence, "strategy": strategy, "world": world, "answers": turn}
                yield row | dict(zip(MEASURES, regrets, strict=True)) | {"effective_draws": 1 / (weights @ weights)}

    def at_random(self, about: str, generator: np.random.Generator) -> Any:
        if about == "states":
            return self.prior.mdp.states[generator.integers(self.prior.mdp.n_states)]
        return tuple(generator.choice(list(self.prior.returns), 2, replace=False))


def random_walks(experiment: Experiment, mdp: jb.MDP) -> dict[str, list]:
    demos = jb.simulate(experiment.key(3), mdp, jb.uniform_policy(mdp), episodes=SEGMENTS, steps=SEGMENT_STEPS)
    return {
        str(name): [*zip(rows["state"], rows["action"], strict=True), (rows["next_state"].iloc[-1],)]
        for name, rows in jb.demonstrations_table(demos).groupby("episode")
    }


def differences(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Each strategy's mean over the amounts of evidence, and their differences within a world."""
    by_world = runs.pivot_table(measure, ["evidence", "world"], "strategy", sort=False)
    for first, second in itertools.combinations(STRATEGIES, 2):
        by_world[f"{second}_less_{first}"] = by_world[second] - by_world[first]
    by_world = pd.concat([by_world, pd.concat({"all": by_world.groupby("world").mean()}, names=["evidence"])])
    groups = by_world.groupby("evidence", sort=False)
    table = pd.DataFrame({"mean": groups.mean().stack(), "standard_error": groups.sem().stack()})
    return table.reset_index().assign(measure=measure)


def draw(summary: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8.5, 3.2))
    panels = figure.subplots(1, len(EVIDENCE), sharey=True)
    for axes, evidence in zip(panels, EVIDENCE, strict=True):
        for strategy, label in STRATEGIES.items():
            curve = summary[(summary["evidence"] == evidence) & (summary["strategy"] == strategy)]
            draw_band(axes, curve, "answers", "expected_regret", label)
        axes.set(title=evidence, xlabel="answers", xticks=summary["answers"].unique())
    panels[0].set(ylabel="expected regret of the mean policy", ylim=(0, None))
    panels[0].legend(loc="upper right")
    return figure


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    size, worlds, draws, amounts = (3, 2, 2**11, (1, 2)) if experiment.quick else (4, 32, 2**19, (2, 4, 8, 12))
    mdp = jb.grid_world(size)
    walks = random_walks(experiment, mdp)
    pool = jb.Preferences.from_episodes(mdp, walks, [])
    model = jb.Problem(mdp, expert=jb.Boltzmann(ALPHA), preferences=pool, judge_alpha=JUDGE_ALPHA)
    untaught = jb.sample(experiment.key(0), model, ess=400, progress=False)
    prior, truths = Rewards(experiment.key(1), model, walks, draws), Rewards(experiment.key(2), model, walks, worlds)
    study, rows = Study(experiment, untaught, prior, truths, amounts), []
    for world in progress(range(worlds), "worlds"):
        for evidence, strategy in itertools.product(EVIDENCE, STRATEGIES):
            rows += study.learning_curve(world, evidence, strategy)
    runs = pd.DataFrame(rows)
    summary = over_worlds(runs, ["evidence", "strategy", "answers"], [*MEASURES, "effective_draws"])
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary)
    experiment.save_table("differences", pd.concat([differences(runs, measure) for measure in MEASURES]))
    experiment.save_figure("queries", draw(summary))


if __name__ == "__main__":
    main()
