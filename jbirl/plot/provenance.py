"""What a run fitted and how to repeat it, as text."""

from __future__ import annotations

import numpy as np

from jbirl.inference.posterior import Posterior
from jbirl.model.prior_text import describe_prior, portable
from jbirl.model.problem import Problem
from jbirl.model.rewards import Features

PAID = {
    "occupying": "paid for occupying a state",
    "arrival": "paid on arrival at a state",
    "pair": "paid for an action at a state",
}


def describe_run(posterior: Posterior) -> dict[str, str]:
    problem, settings = posterior.require_problem(), posterior.checkpoint.settings
    mdp, demos, expert = problem.mdp, problem.demos, problem.expert
    kind = "feature weights" if isinstance(problem.reward, Features) else "parameters of a function"
    kind = "parameters, one a state" if problem.reward is None else kind
    visited = np.count_nonzero(demos.counts.sum(axis=1))
    episodes = f" in {demos.n_episodes:,} episode{'s' * (demos.n_episodes > 1)}" if demos.n_episodes else ""
    alpha, lapse = (
        f"inferred under {describe_prior(getattr(expert, name))}"
        if name in problem.expert_parameters
        else f"{expert.number(name):g}"
        for name in ("alpha", "lapse")
    )
    return {
        "World": f"{mdp.n_states:,} states ({mdp.terminal.sum():,} terminal), {mdp.n_actions:,} actions, "
        f"discount {mdp.discount}",
        "Demonstrations": f"{demos.n_decisions:,} decisions{episodes}, at {visited:,} states",
        "Reward": f"{len(problem.reward_parameters):,} {kind}, {PAID[problem.reward_on]}",
        "Prior": problem.prior_description,
        "Expert": f"{expert.name}, α {alpha}, lapse rate {lapse}",
        "Sampler": f"{settings.sampler}, {settings.chains} chains, {settings.precision}",
    }


def python_settings(posterior: Posterior) -> str:
    """The calls behind a run made in Python. The user's own objects appear as names."""
    problem, settings = posterior.require_problem(), posterior.checkpoint.settings
    prior = portable(problem.prior)
    arguments = [
        "mdp",
        "demos",
        "prior=prior" if prior is None else f"prior={prior!r}",
        f"expert={_expert_call(problem)}",
        *([] if problem.reward is None else ["reward=reward"]),
        *(["reward_on='arrival'"] if problem.reward_on == "arrival" else []),
    ]
    return (
        f"problem = jbirl.Problem({', '.join(arguments)})\n"
        f"key = jax.random.wrap_key_data(numpy.uint32({settings.seed}))\n"
        f"with jax.enable_x64({settings.precision == 'float64'}):\n"
        f"    posterior = jbirl.sample(key, problem, jbirl.SAMPLERS[{settings.sampler!r}], "
        f"ess={posterior.target_ess:g}, chains={settings.chains})"
    )


def _expert_call(problem: Problem) -> str:
    expert, arguments = problem.expert, []
    for name in ("alpha", "lapse"):
        setting = portable(getattr(expert, name)) if name in problem.expert_parameters else expert.number(name)
        arguments.append(f"{name}={name}_prior" if setting is None else f"{name}={setting!r}")
    return f"jbirl.{type(expert).__name__}({', '.join(arguments)})"
