"""Regret against the number of answers: demonstrated decisions, judged pairs or both, chosen or at random."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from common import Experiment, draw_band, over_worlds, progress
from matplotlib.figure import Figure
from scipy.special import expit

import jbirl as jb

# What each kind of evidence asks about, in turn.
EVIDENCE = {"demonstrations": ("states",), "preferences": ("pairs",), "both": ("states", "pairs")}
STRATEGIES = {"random": "at random", "information": "by information", "regret": "by the fall in regret"}
ALPHA, JUDGE_ALPHA, SEGMENTS, SEGMENT_STEPS = 3.0, 3.0, 24, 3
# A few answers can leave two modes, between which chains move slowly.
SAMPLING: dict[str, Any] = {"ess": 400, "max_draws": 100_000}


class Teacher:
    """Answers under a reward from the prior. The n-th answer has the same luck whatever the strategy."""

    def __init__(self, experiment: Experiment, model: jb.Problem, walks: dict[str, list], number: int) -> None:
        self.experiment, self.number, self.mdp, self.pool = experiment, number, model.mdp, model.preferences
        self.truth = model.sample_prior(experiment.key(1, number), 1).draws[0]
        self.policy = model.expert.policy(self.mdp, self.truth)
        self.returns = {
            name: sum(self.mdp.discount**t * self.truth[int(step[0])] for t, step in enumerate(walk))
            for name, walk in walks.items()
        }

    def answer(self, about: str, query: Any, turn: int) -> jb.Demonstrations | jb.Preferences:
        """A `query` of None is drawn at random."""
        if about == "states":
            key = self.experiment.key(3, self.number, turn)
            return jb.simulate(key, self.mdp, self.policy, episodes=1, steps=1, start=query)
        generator = np.random.default_rng([self.experiment.seed, self.number, turn])
        luck, (first, second) = generator.random(), query or generator.choice(list(self.returns), 2, replace=False)
        is_first = luck < expit(JUDGE_ALPHA * (self.returns[first] - self.returns[second]))
        return self.pool.with_judgements([(first, second) if is_first else (second, first)])


def random_walks(experiment: Experiment, mdp: jb.MDP) -> dict[str, list]:
    demos = jb.simulate(experiment.key(4), mdp, jb.uniform_policy(mdp), episodes=SEGMENTS, steps=SEGMENT_STEPS)
    return {
        str(name): [*zip(rows["state"], rows["action"], strict=True), (rows["next_state"].iloc[-1],)]
        for name, rows in jb.demonstrations_table(demos).groupby("episode")
    }


def learning_curve(
    teacher: Teacher, untaught: jb.Posterior, evidence: str, strategy: str, amounts: tuple[int, ...]
) -> Iterator[dict]:
    learner, answers = jb.ActiveLearner(teacher.experiment.key(2, teacher.number), untaught, **SAMPLING), []
    for turn, about in zip(range(1, amounts[-1] + 1), itertools.cycle(EVIDENCE[evidence])):
        query = None if strategy == "random" else learner.ask(about=about, by=strategy)[0]
        answers.append(teacher.answer(about, query, turn))
        # Random queries need no posterior until one is measured.
        if strategy != "random" or turn in amounts:
            posterior, answers = learner.tell(*answers), []
        if turn in amounts:
            policy = jb.mean_policy(posterior)
            names = {"evidence": evidence, "strategy": strategy, "world": teacher.number, "answers": turn}
            true = jb.true_regret(teacher.mdp, teacher.truth, policy)
            yield names | {"expected_regret": jb.regret(posterior, policy).mean(), "true_regret": true}


def differences(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Each strategy's mean over the amounts of evidence, and their differences within a world."""
    by_world = runs.pivot_table(measure, ["evidence", "world"], "strategy", sort=False)
    for first, second in itertools.combinations(STRATEGIES, 2):
        by_world[f"{second}_less_{first}"] = by_world[second] - by_world[first]
    by_world = pd.concat([by_world, pd.concat({"all": by_world.groupby("world").mean()}, names=["evidence"])])
    groups = by_world.groupby("evidence", sort=False)
    table = pd.DataFrame({"mean": groups.mean().stack(), "standard_error": groups.sem().stack()})
    return table.reset_index().assign(measure=measure)


def main() -> None:
    experiment = Experiment.from_command_line(__file__, __doc__)
    size, worlds, amounts = (3, 1, (2,)) if experiment.quick else (4, 20, (2, 4, 8, 12))
    mdp = jb.grid_world(size)
    walks = random_walks(experiment, mdp)
    pool = jb.Preferences.from_episodes(mdp, walks, [])
    model = jb.Problem(mdp, expert=jb.Boltzmann(ALPHA), preferences=pool, judge_alpha=JUDGE_ALPHA)
    untaught = jb.sample(experiment.key(0), model, chains=16, progress=False, **SAMPLING)
    rows = []
    for number in progress(range(worlds), "worlds"):
        teacher = Teacher(experiment, model, walks, number)
        for evidence, strategy in itertools.product(EVIDENCE, STRATEGIES):
            rows += learning_curve(teacher, untaught, evidence, strategy, amounts)
    runs, measures = pd.DataFrame(rows), ["expected_regret", "true_regret"]
    summary = over_worlds(runs, ["evidence", "strategy", "answers"], measures)

    figure = Figure(figsize=(8.5, 3.2))
    panels = figure.subplots(1, len(EVIDENCE), sharey=True)
    for axes, evidence in zip(panels, EVIDENCE, strict=True):
        for strategy, label in STRATEGIES.items():
            curve = summary[(summary["evidence"] == evidence) & (summary["strategy"] == strategy)]
            draw_band(axes, curve, "answers", "expected_regret", label)
        axes.set(title=evidence, xlabel="answers", xticks=amounts)
    panels[0].set(ylabel="posterior mean regret of the mean policy", ylim=(0, None))
    panels[0].legend(loc="lower left")
    experiment.save_table("runs", runs, show=False)
    experiment.save_table("summary", summary)
    experiment.save_table("differences", pd.concat([differences(runs, measure) for measure in measures]))
    experiment.save_figure("queries", figure)


if __name__ == "__main__":
    main()
