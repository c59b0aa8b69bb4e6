"""A model in words, and as fingerprints that tell a changed model from the same one."""

from __future__ import annotations

from typing import Any

import numpy as np

from jbirl.core.digest import Fingerprint, Mark, digest, sketch
from jbirl.data.conditions import Source, regimes_in
from jbirl.data.preferences import Preferences
from jbirl.mdp.task_table import TaskTable
from jbirl.model.agents.planners import EXPERTS
from jbirl.model.model import Model
from jbirl.model.parameters.declared import describe_setting, setting_content
from jbirl.model.parameters.prior_text import describe_prior, is_prior, prior_fingerprint
from jbirl.model.rewards import Features, describe_reward, reward_fingerprint


def described(model: Model) -> dict[str, str]:
    parts = {"World": f"{model.mdp.describe()}, discount {describe_setting(model.discount)}"}
    if model.dynamics is not None:
        parts["Probabilities"] = model.dynamics.describe()
    if model.demos.n_decisions or (model.preferences is None and not model.evidence):
        parts["Demonstrations"] = model.demos.describe()
    if model.preferences is not None:
        judge = f"by {model.judge}, judge_alpha {describe_setting(model.judge_alpha)}"
        parts["Preferences"] = f"{model.preferences.describe()}, judged {judge}"
    parts |= {one.name: one.describe() for one in model.evidence}
    if model.mixture is not None:
        parts["Types"] = model.mixture.describe(model.subjects)
    elif len(model.subjects) > 1:
        parts["Subjects"] = "pooled as if they were one" if model.hierarchy is None else model.hierarchy.describe()
    if model.conditions:
        parts["Conditions"] = "; ".join(one.describe() for one in model.conditions)
    parts["Reward"] = describe_reward(model.reward, model.reward_parameters, model.reward_on)
    parts["Prior"] = describe_prior(model.prior)
    return parts | ({"Expert": model.expert.describe()} if "Demonstrations" in parts else {})


def built_in_name(model: Model) -> str | None:
    """That of the built-in agent that behaves as the model's does, if there is one."""
    expert = model.expert
    alike = (kind for kind in EXPERTS.values() if kind().is_planner and expert.is_planner and kind.soft == expert.soft)
    return expert.name if type(expert) in EXPERTS.values() else next((kind.name for kind in alike), None)


def fingerprint_of(model: Model) -> Fingerprint:
    """Saved runs hold these digests, so what goes into one may not change."""
    expert, demos, judged = model.expert, model.demos, model.preferences
    parts = {
        "world": model.mdp.fingerprint,
        "discount": digest(setting_content(model.discount) if is_prior(model.discount) else model.mdp.discount),
        "demonstrations": model.decisions.fingerprint,
        "prior": prior_fingerprint(model.prior),
        "expert": digest(built_in_name(model) or expert.name, *expert.content[1:]),
    }
    checksums = {}
    if not expert.is_stationary:
        parts["demonstrations"] = demos.table.fingerprint(expert.reads)
    elif model.dynamics is not None or "repeat" in model.space:
        parts["demonstrations"] = digest(parts["demonstrations"], demos.sequence_fingerprint)
        checksums["demonstrations"] = order_free_checksums(model.decisions, demos, judged)["demonstrations"]
    if model.dynamics is not None:
        parts["probabilities"] = model.dynamics.fingerprint
    if judged is not None:
        parts |= {"preferences": judged.fingerprint, "judge": digest(model.judge, setting_content(model.judge_alpha))}
    parts |= {f"evidence {one.name}": digest(*one.content) for one in model.evidence}
    if model.hierarchy is not None:
        who = [*(demos.subjects or ()), *([] if judged is None else [judged.subjects, judged.judged.subject])]
        parts |= {"subjects": digest(demos.sequence_fingerprint, *who), "population": model.hierarchy.fingerprint}
        checksums["subjects"] = order_free_checksums(model.decisions, demos, judged)["subjects"]
    if model.conditions:
        named = [(one.column, *one.shifted, one.kind, *one.effects) for one in model.conditions]
        regimes = regimes_in(model.conditions, Source.all_of(demos, judged))
        parts["conditions"] = digest(str(named), *regimes, *demos.table.moves)
    if model.mixture is not None:
        parts["types"] = digest(model.mixture.fingerprint, demos.table.fingerprint(()), model.subject_of_rows)
    marks = {part: Mark(own, checksums.get(part, ())) for part, own in parts.items()}
    return marks | {"reward model": _reward_mark(model)}


def order_free_checksums(unrolled: Any, demos: Any, judged: Preferences | None) -> dict[str, list[float]]:
    """Of the parts whose digests follow the order of the episodes, which is no matter without a memory."""
    judges = [] if judged is None else [judged.subjects, judged.judged.subject]
    return {
        "demonstrations": [demos.table.checksum(by_subject=False), _number(unrolled.fingerprint)],
        "subjects": [demos.table.checksum(by_subject=True), _number(digest(demos.table.subject_labels, *judges))],
    }


def _number(own: str) -> float:
    return float(int(own[:13], 16))


def _reward_mark(model: Model) -> Mark:
    """Features are compared to within rounding, since a file that is saved again, or read anew, may differ by that."""
    names, on, on_moves = model.reward_parameters, model.reward_on, model.by_transition
    if isinstance(model.reward, TaskTable):
        table = model.payments.table
        return sketch(digest(on, table.fingerprint), table.values, on, table.keys_fingerprint)
    own = reward_fingerprint(model.reward_map, names, on)
    if not isinstance(model.reward, Features):
        return Mark(own)
    values = model.reward_map.features.reshape(-1, len(names))  # type: ignore[attr-defined]
    if on_moves is None:
        return sketch(own, values, on, names)
    return sketch(digest(own, on_moves), np.vstack([values, on_moves]), on, names)
