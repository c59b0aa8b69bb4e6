"""The loop of ask, answer and refit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jbirl.analysis.queries import By, Query, best_queries
from jbirl.core.errors import InputError
from jbirl.core.tracing import key_words
from jbirl.data.demonstrations import Demonstrations
from jbirl.data.preferences import Preferences
from jbirl.data.task_demonstrations import TaskDemonstrations
from jbirl.inference.sampler import Sampler
from jbirl.posterior import Posterior
from jbirl.problem import Problem
from jbirl.sampling import SAMPLERS, sample


class ActiveLearner:
    """Each refit starts from the last one's chains and tuning.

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
            self._sampler = sampler or SAMPLERS.get(start.checkpoint.settings.sampler)
            self._options.setdefault("ess", start.target_ess)
            self.posterior = start
        else:
            self.posterior = self._fit(start, None)

    def ask(self, count: int = 1, *, by: By = "regret", task: Any = None, **options: Any) -> list[Query]:
        """The best states, or with preferences the best pairs of segments. `options` are those of `best_queries`."""
        return list(best_queries(self.posterior.in_task(task), count, by=by, **options))

    def tell(self, *evidence: Demonstrations | TaskDemonstrations | Preferences) -> Posterior:
        """Add demonstrations or preferences to those so far, and refit."""
        problem = self.posterior.require_problem()
        demos: Any = problem.demos
        preferences = problem.preferences
        for more in evidence:
            if isinstance(more, Preferences):
                preferences = more if preferences is None else preferences + more
            elif isinstance(more, Demonstrations | TaskDemonstrations):
                demos = demos + more
            else:
                raise InputError(f"an answer must be jbirl.Demonstrations or jbirl.Preferences, got {more!r}")
        self.posterior = self._fit(problem.with_demos(demos, preferences), self.posterior)
        return self.posterior

    def run(self, demonstrate: Callable[[Any], Any], rounds: int, *, count: int = 1, **options: Any) -> Posterior:
        """In each round, `tell` what `demonstrate` answers to each of the `count` queries that `ask` gives."""
        for _ in range(rounds):
            self.tell(*map(demonstrate, self.ask(count, **options)))
        return self.posterior

    def _fit(self, problem: Problem, last: Posterior | None) -> Posterior:
        words = jax.device_put(self._seeds.integers(2**32, size=2, dtype=np.uint32))
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        # A new subject brings new parameters, which the last chains know nothing of.
        warm = last if last is not None and last.parameters == problem.parameters else None
        return sample(key, problem, self._sampler, warm_start=warm, **self._options)
