"""Single choices, where every action ends the episode. Q is then the reward, so nothing is solved, and each subject
pays only for the situations that they met. This is the conditional logit, and with subjects the mixed logit.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbirl.core.sparse import add_up, rank_in_group
from jbirl.core.tracing import AnyArray, pytree
from jbirl.fast.shortcut import PLAIN_PLANNER, remembered, shortcut
from jbirl.mdp.kernel import BARRED, slot_of
from jbirl.mdp.moves import PerLane, PerState
from jbirl.model.agents.choice_rule import log_choices, log_of_lapse
from jbirl.model.likelihood import Likelihood, Theta
from jbirl.model.model import Model
from jbirl.model.rewards import Features
from jbirl.model.subject_likelihood import PerSubject, ThetaBySubject

# Below this many alternatives in all, solving the whole world costs no more.
MIN_PAIRS = 200


@pytree
class Menus:
    """Each subject's situations, in rows of one length. Padding has no counts. It is called as `Blocks` is."""

    features: Float[AnyArray, "features slots rows menus 1"]
    barred: Float[AnyArray, "slots rows menus 1"]
    counts: Float[AnyArray, "slots rows menus"]
    subject: Int[AnyArray, " rows"]

    baseline: ClassVar[float] = 0.0
    unknowns: ClassVar[int] = 0
    may_be_zero: ClassVar[bool] = False

    @staticmethod
    def of(model: Model, subject: Int[np.ndarray, " decisions"]) -> Menus:
        assert isinstance(model.reward, Features)
        mdp, (_, state, column, _) = model.mdp, model.demos.steps
        keys, menu = np.unique(subject * np.int64(mdp.n_states) + state, return_inverse=True)
        owner, situation = np.divmod(keys, mdp.n_states)
        # With rows of the mean length, at most half of the table is padding.
        length = math.ceil(len(keys) / len(np.unique(owner)))
        place = rank_in_group(owner) % length
        row, slot = np.cumsum(place == 0) - 1, slot_of(mdp.legal)
        shape = slot.max() + 1, row[-1] + 1, length
        features, barred, counts = np.zeros((*shape, len(model.reward.names))), np.full(shape, BARRED), np.zeros(shape)
        offer, action = np.nonzero(mdp.legal[situation])
        cells = slot[situation[offer], action], row[offer], place[offer]
        features[cells], barred[cells], barred[0] = model.reward.values[situation[offer], action], 0, 0
        np.add.at(counts, (slot[state, column], row[menu], place[menu]), model.demos.table.weights)
        return Menus(np.moveaxis(features, -1, 0)[..., None].copy(), barred[..., None], counts, owner[place == 0])

    @property
    def observations(self) -> Any:
        return self.counts.sum()

    @property
    def cost(self) -> float:
        return float(self.features.size + 20 * self.counts.size)

    def __call__(self, whole: Likelihood, theta: ThetaBySubject, guess: PerState) -> tuple[PerSubject, PerState]:
        by_row = theta[:, self.subject]
        parts = whole.space.split(by_row.reshape(len(theta), -1), axis=0)

        def of_rows(values: Array) -> Float[Array, "*features rows lanes"]:
            return values.reshape(*values.shape[:-1], *by_row.shape[1:])

        weights = of_rows(parts["reward"] * parts["alpha"])
        logits = add_up(self.features[at] * weights[at, :, None] for at in range(len(weights))) + self.barred
        log_lapse = log_uniform = None
        if "lapse" in whole.space:
            log_lapse = log_of_lapse(of_rows(parts["lapse"] * whole.lapse_scale))[:, None]
            log_uniform = -jnp.log((self.barred == 0).sum(0).astype(theta.dtype))
        # As a product, the sum takes XLA a third of the time.
        logs = log_choices(logits, 1.0, log_lapse, log_uniform)
        totals = jnp.einsum("srm,srml->rl", self.counts, logs, precision="highest")
        return jnp.zeros(theta.shape[1:], theta.dtype).at[self.subject].add(totals), guess


@pytree
class MenuLikelihood(Likelihood):
    """Of all decisions, as one subject's."""

    menus: Menus

    def __call__(self, theta: Theta, guess: PerState | None = None) -> tuple[PerLane, PerState]:
        totals, guess = self.menus(self, theta[:, None], jnp.zeros_like(theta[:1]))
        return totals[0], guess

    @property
    def observations(self) -> Any:
        return self.menus.observations

    @property
    def cost(self) -> float:
        return self.menus.cost

    @property
    def memory(self) -> int:
        return 6 * self.menus.counts.size


def _is_of_single_choices(model: Model) -> bool:
    mdp, has_features = model.mdp, isinstance(model.reward, Features) and model.reward_on == "pair"
    is_large = mdp.legal.sum() >= MIN_PAIRS and model.demos.n_decisions > 0
    return has_features and is_large and mdp.dead_ends is None and mdp.terminal[mdp.transitions.next_state].all()


@remembered
@shortcut(PLAIN_PLANNER)
def likelihood(pooled: Model) -> MenuLikelihood | None:
    if not _is_of_single_choices(pooled):
        return None
    return MenuLikelihood(pooled.space, Menus.of(pooled, 0 * pooled.demos.table.state))


@shortcut(PLAIN_PLANNER)
def by_subject(pooled: Model) -> tuple[Menus] | None:
    return (Menus.of(pooled, pooled.demos.table.subject),) if _is_of_single_choices(pooled) else None
