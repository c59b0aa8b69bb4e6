"""What a run fitted and how to repeat it, as text."""

from __future__ import annotations

import jbirl
from jbirl.inference.posterior import Posterior
from jbirl.model.experts import Expert
from jbirl.model.parameters import saved_setting
from jbirl.model.prior_text import portable


def describe_run(posterior: Posterior) -> dict[str, str]:
    settings = posterior.checkpoint.settings
    sampler = f"{settings.sampler}, {settings.chains} chains, {settings.precision}"
    fitted = "a version that did not record itself" if posterior.version is None else f"jbirl {posterior.version}"
    versions = f"fitted by {fitted}, reported by jbirl {jbirl.__version__}"
    return posterior.require_problem().describe() | {"Sampler": sampler, "Version": versions}


def python_settings(posterior: Posterior) -> str:
    """The calls behind a run made in Python. The user's own objects appear as names."""
    problem, settings = posterior.require_problem(), posterior.checkpoint.settings
    prior = portable(problem.prior)
    arguments = [
        "mdp",
        *(["demos"] if problem.demos.n_decisions or problem.preferences is None else []),
        "prior=prior" if prior is None else f"prior={prior!r}",
        f"expert={_expert_call(problem.expert)}",
        *([] if problem.reward is None else ["reward=reward"]),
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
    if len(problem.subjects) > 1:
        model = problem.model
        arguments += [f"{name}={model[name]!r}" for name in ("vary", "population") if model.get(name) is not None]
        arguments += ["covariates=covariates"] * (model.get("covariates") is not None)
    return (
        f"problem = jbirl.Problem({', '.join(arguments)})\n"
        f"key = jax.random.wrap_key_data(numpy.uint32({settings.seed}))\n"
        f"with jax.enable_x64({settings.precision == 'float64'}):\n"
        f"    posterior = jbirl.sample(key, problem, jbirl.SAMPLERS[{settings.sampler!r}], "
        f"ess={posterior.target_ess:g}, chains={settings.chains})"
    )


def _expert_call(expert: Expert) -> str:
    return f"jbirl.{type(expert).__name__}({', '.join(_argument(*setting) for setting in expert.settings.items())})"


def _argument(name: str, setting: object) -> str:
    saved = saved_setting(setting)
    return f"{name}={name}_prior" if saved is None else f"{name}={saved!r}"
