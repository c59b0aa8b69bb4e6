"""Where one more demonstration would teach the most."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy.special import entr

from jbirl.analysis.choices import mean_choices
from jbirl.errors import InputError
from jbirl.inference.driver import SAMPLERS, sample
from jbirl.inference.posterior import Posterior
from jbirl.inference.sampler import Sampler
from jbirl.model.demonstrations import Demonstrations
from jbirl.model.problem import Problem
from jbirl.tracing import key_words

# A state's label, or with a horizon that and a step.
Query = str | tuple[str, int]


def information_scores(posterior: Posterior) -> Float[np.ndarray, " states"]:
    """The mutual information in bits between θ and the expert's action at each state: H(E π) − E H(π).

    With a horizon it is [steps, states].
    """
    log_policy, entropy = mean_choices(posterior)
    total = entr(np.exp(log_policy)).sum(axis=1) / np.log(2)
    return posterior.require_problem().mdp.unrolled.by_step(np.where(total > entropy, total - entropy, 0.0))


def best_queries(posterior: Posterior, count: int | None = None) -> dict[Query, float]:
    """The labels and scores of the `count` most informative non-terminal states, or of all, best first."""
    if count is not None and count < 1:
        raise InputError(f"the number of queries must be at least 1, got {count}")
    scores, mdp = information_scores(posterior), posterior.require_problem().in_task().mdp
    order = np.argsort(-scores, axis=None, kind="stable")
    best = order[mdp.deciding[order % mdp.n_states]][:count]
    steps, states = (part.tolist() for part in np.divmod(best, mdp.n_states))
    labels = [mdp.states[state] for state in states]
    queries: Iterable[Query] = labels if mdp.horizon is None else zip(labels, steps, strict=True)
    return dict(zip(queries, scores.ravel()[best].tolist(), strict=True))


class ActiveLearner:
    """The loop of ask, demonstrate and refit. Each refit starts from the last one's chains and tuning.

    It begins by fitting a `Problem`, or from a `Posterior`. `options` go to every call of `sample`.
    """

    def __init__(
        self, key: PRNGKeyArray, start: Problem | Posterior, sampler: Sampler | None = None, **options: Any
    ) -> None:
        # Keys come from NumPy, because splitting one would compile a program.
        self._seeds = np.random.default_rng(key_words(key))
        self._sampler, self._options = sampler, {"progress": False, **options}
        if isinstance(start, Posterior):
            start.require_converged()
            start.require_problem()
            self._sampler = sampler or SAMPLERS[start.checkpoint.settings.sampler]
            self._options.setdefault("ess", start.target_ess)
            self.posterior = start
        else:
            self.posterior = self._fit(start, None)

    def ask(self, count: int = 1) -> list[Query]:
        """The labels of the states at which to demonstrate next, or with a horizon pairs of a label and a step."""
        return list(best_queries(self.posterior, count))

    def tell(self, demos: Demonstrations) -> Posterior:
        """Add `demos` to those so far, and refit."""
        problem = self.posterior.require_problem()
        self.posterior = self._fit(problem.with_demos(problem.demos + demos), self.posterior)
        return self.posterior

    def run(self, demonstrate: Callable[[Any], Demonstrations], rounds: int, *, count: int = 1) -> Posterior:
        """In each round, call `demonstrate` with each of the `count` best states, then refit."""
        for _ in range(rounds):
            first, *rest = map(demonstrate, self.ask(count))
            self.tell(sum(rest, first))
        return self.posterior

    def _fit(self, problem: Problem, last: Posterior | None) -> Posterior:
        words = jax.device_put(self._seeds.integers(2**32, size=2, dtype=np.uint32))
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return sample(key, problem, self._sampler, warm_start=last, **self._options)
