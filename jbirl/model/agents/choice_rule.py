"""The choice rule, for JAX and NumPy arrays alike:

    π(a | s) = (1 − lapse) · softmax(α·Q(s, ·) + habit)(a) + lapse / |A(s)|

For an agent that gives its own logits, those are Q, and α is 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jbirl.core.tracing import namespace
from jbirl.mdp.kernel import BARRED, log_softmax

Options = Float[Any, "options *rest"]


def log_choices(q: Options, alpha: Any, log_lapse: Any, log_uniform: Any, habit: Options | None = None) -> Options:
    """Options are on the first axis, where reductions are fastest. `q` is `BARRED` for one that is never meant."""
    if habit is not None:
        q, alpha = with_habit(q, alpha, habit), 1.0
    return with_lapses(log_softmax(q, alpha), log_lapse, log_uniform)


def with_habit(q: Options, alpha: Any, habit: Options) -> Options:
    return namespace(q).where(q > BARRED / 2, alpha * q + habit, BARRED)


def with_lapses(logs: Any, log_lapse: Any, log_uniform: Any) -> Any:
    """From the log probabilities of choices that are made on purpose."""
    return logs if log_lapse is None else namespace(logs).logaddexp(*_in_each_way(logs, log_lapse, log_uniform))


def on_purpose_and_by_chance(q: Options, alpha: Any, log_lapse: Any, log_uniform: Any) -> tuple[Options, Options]:
    """The log probability of making each choice in each way."""
    return _in_each_way(log_softmax(q, alpha), log_lapse, log_uniform)


def _in_each_way(logs: Any, log_lapse: Any, log_uniform: Any) -> tuple[Any, Any]:
    xp = namespace(logs)
    return xp.log(-xp.expm1(log_lapse)) + logs, log_lapse + log_uniform


def log_of_lapse(lapse: Any) -> Any:
    xp = namespace(lapse)
    return xp.where(lapse > 0, xp.log(xp.where(lapse > 0, lapse, 1)), BARRED)


def log_policy(
    q: Float[Any, "*batch actions"],
    legal: Bool[Any, "*batch actions"],
    alpha: Any,
    lapse: Any,
    habit: Float[Any, "*batch actions"] | None = None,
) -> Float[Any, "*batch actions"]:
    """`log_choices` for tables. Only a lapse takes a `legal` action whose Q is −∞, and infinite values allow no choice.

    `alpha` and `lapse` broadcast over the batch.
    """
    xp = namespace(q)

    def options_first(table: Any) -> Options:
        return xp.asarray(xp.moveaxis(xp.broadcast_to(table, q.shape), -1, 0), **{"order": "C"} if xp is np else {})

    first, is_legal = options_first(q), options_first(legal)
    decides, is_open = xp.isfinite(first.max(axis=0)), xp.isfinite(first)
    log_lapse = None if xp is np and not np.any(lapse) else log_of_lapse(xp.asarray(lapse))
    log_uniform = -xp.log(xp.maximum(xp.sum(legal, axis=-1), 1))
    habit = None if habit is None else options_first(habit)
    logs = log_choices(xp.where(is_open, first, BARRED), alpha, log_lapse, log_uniform, habit)
    is_possible = decides & is_legal & (is_open | (xp.asarray(lapse) > 0))
    return xp.moveaxis(xp.where(is_possible, logs, -np.inf), 0, -1)
