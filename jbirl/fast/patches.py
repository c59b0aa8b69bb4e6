"""Patches of states whose values move together, and the turns in which they do.

The smallest patches are single states. Each joins the one that it is most closely tied to, and so on until all are
one. Patches share a turn only if no state's term of the density depends on two of them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import connected_components

from jbirl.core.tracing import AnyArray, pytree
from jbirl.model.model import Model

# Each turn costs a pass over all states. Grids need about 25, and a world in which all states are close needs more.
MAX_TURNS = 64


@pytree
class Patches:
    # The number, within its turn, of the patch that each state is in, and of the one that its term depends on.
    moved: Int[AnyArray, "turns states"]
    felt: Int[AnyArray, "turns states"]
    # The states in each patch. 0 is for padding, and the last number in each turn, which stands for none.
    sizes: Float[AnyArray, "turns patches"]
    # The turn and the number of each patch that there is.
    places: tuple[Int[AnyArray, " all"], ...]

    @staticmethod
    def of(model: Model, matters: Bool[np.ndarray, " states"], alpha: float) -> Patches | None:
        """The term of a state that neither `matters` nor is visited depends on nothing but itself."""
        mdp, visits, (state, action, next_state, _) = model.mdp, model.demos.visits, model.mdp.transitions
        share = (model.demos.counts[state, action] + 1) / (visits + mdp.legal.sum(axis=1))[state]
        is_read = (matters | (visits > 0))[state]
        moves = csr_array((share[is_read], (state[is_read], next_state[is_read])), (mdp.n_states,) * 2)
        # Choices tie the values of a state's successors to one another, and the prior ties them to its own.
        of_prior = diags_array(1.0 * matters) @ moves
        ties = moves.T @ diags_array(alpha**2 * visits) @ moves + of_prior + of_prior.T
        moved, felt = list[np.ndarray](), list[np.ndarray]()
        for members in _levels(ties):
            readers = (moves + eye_array(mdp.n_states)) @ members
            if (colours := _colours(readers, MAX_TURNS - len(moved))) is None:
                return None
            for colour in range(colours.max() + 1):
                numbers = np.cumsum(colours == colour) * (colours == colour)
                moved.append((members > 0) @ numbers - 1)
                felt.append((readers > 0) @ numbers - 1)
        width = np.max(moved) + 2
        sizes = np.array([np.bincount(turn[turn >= 0], minlength=width) for turn in moved], float)
        return Patches(np.mod(moved, width), np.mod(felt, width), sizes, np.nonzero(sizes))


def _levels(ties: csr_array) -> Iterator[csr_array]:
    """Each patch's states [states, patches], by Borůvka's rounds. One that has stopped growing is left out."""
    yield (members := eye_array(ties.shape[0], format="csr"))
    while True:
        between = members.T @ ties @ members
        between = csr_array((between - diags_array(between.diagonal())) @ diags_array(1 / members.sum(axis=0)))
        if not len(growing := np.flatnonzero(between.sum(axis=1))):
            return
        nearest = between[growing].argmax(axis=1)
        _, joined = connected_components(csr_array((np.ones(len(growing)), (growing, nearest)), between.shape))
        number = np.unique(joined[growing], return_inverse=True)[1]
        yield (members := members[:, growing] @ csr_array((np.ones(len(number)), (np.arange(len(number)), number))))


def _colours(readers: csr_array, most: int) -> Int[np.ndarray, " patches"] | None:
    """Greedily, so that no state reads two patches of one colour. None if that takes more than `most`."""
    by_patch, is_taken, colours = readers.tocsc(), np.zeros((readers.shape[0], most + 1), bool), []
    for states in np.split(by_patch.indices, by_patch.indptr[1:-1]):
        if (colour := is_taken[states].any(axis=0).argmin()) == most:
            return None
        is_taken[states, colour] = True
        colours.append(colour)
    return np.array(colours)
