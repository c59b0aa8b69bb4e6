"""What a run fitted and how to repeat it, as text."""

from __future__ import annotations

import jbirl
from jbirl.model.agents.agent import Agent
from jbirl.model.parameters.prior_text import written_down, written_priors
from jbirl.posterior import Posterior


def describe_run(posterior: Posterior) -> dict[str, str]:
    settings = posterior.checkpoint.settings
    sampler = f"{settings.sampler}, {settings.chains} chains, {settings.precision}"
    fitted = "a version that did not record itself" if posterior.version is None else f"jbirl {posterior.version}"
    versions = f"fitted by {fitted}, reported by jbirl {jbirl.__version__}"
    return posterior.require_problem().describe() | {"Sampler": sampler, "Version": versions}


def python_settings(posterior: Posterior) -> str:
    """The calls behind a run made in Python. The user's own objects appear as names."""
    problem, settings = posterior.require_problem(), posterior.checkpoint.settings
    priors, source = written_priors(problem.prior), getattr(problem.layout.learned, "source", None)
    prior = None if None in priors.values() else priors[None] if priors.keys() == {None} else priors
    arguments = [
        "mdp",
        *(["demos"] if problem.demos.n_decisions or problem.preferences is None else []),
        "prior=prior" if prior is None else f"prior={prior!r}",
        f"expert={_expert_call(problem.expert)}",
        *(["reward=reward"] if problem.reward is not None or (source and source.are_features) else []),
        *(["reward_on='arrival'"] if problem.reward_on == "arrival" else []),
        *([_argument("discount", problem.discount)] if "discount" in problem.expert_parameters else []),
        *([] if problem.dynamics is None or problem.dynamics.beliefs is None else ["beliefs=beliefs"]),
    ]
    if problem.preferences is not None:
        arguments += [
            "preferences=preferences",
            f"judge={problem.judge!r}",
            _argument("judge_alpha", problem.judge_alpha),
        ]
    for flag in ("within", "drift"):
        own = (one for one in problem.conditions if (one.kind == "drift") == (flag == "drift"))
        entries = [f"{name}:{one.column}" for one in own for name in one.shifted]
        arguments += [f"{flag}={entries!r}"] * bool(entries)
    arguments += [f"types={problem.types}, type_by={problem.type_by!r}"] * bool(problem.types)
    if len(problem.subjects) > 1 or problem.types:
        choices = {"vary": "none" if problem.vary == () else problem.vary, "population": problem.correlation}
        arguments += [f"{name}={choice!r}" for name, choice in choices.items() if choice is not None]
        arguments += ["covariates=covariates"] * (problem.covariates is not None)
    arguments += ["evidence=evidence"] * bool(problem.evidence)
    return (
        f"problem = jbirl.Problem({', '.join(arguments)})\n"
        f"key = jax.random.wrap_key_data(numpy.uint32({settings.seed}))\n"
        f"with jax.enable_x64({settings.precision == 'float64'}):\n"
        f"    posterior = jbirl.sample(key, problem, jbirl.SAMPLERS[{settings.sampler!r}], "
        f"ess={posterior.target_ess:g}, chains={settings.chains})"
    )


def _expert_call(expert: Agent) -> str:
    package = "jbirl." * type(expert).__module__.startswith("jbirl.")
    return f"{package}{type(expert).__name__}({', '.join(_argument(*setting) for setting in expert.settings.items())})"


def _argument(name: str, setting: object) -> str:
    saved = written_down(setting)
    return f"{name}={name}_prior" if saved is None else f"{name}={saved!r}"
