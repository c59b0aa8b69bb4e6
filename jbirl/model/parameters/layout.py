"""From what a model's parts declare, and the user's priors, to θ's names, order and joint prior."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jbirl.core.errors import InputError
from jbirl.core.labels import Labels
from jbirl.core.wording import option
from jbirl.model.parameters.declared import Parameter, Setting
from jbirl.model.parameters.held import Held
from jbirl.model.parameters.learned_prior import LearnedBlock, Prior
from jbirl.model.parameters.prior_text import is_number
from jbirl.model.parameters.priors import JointPrior, compact
from jbirl.model.parameters.space import COMMON, ParameterSpace

# Saved runs and `ParameterSpace.split` use these names beside the settings'.
RESERVED = [
    "reward",
    "world",
    "chain",
    "draw",
    "parameter",
    "belief",
    "beliefs",
    "transition",
    "probabilities",
    "population",
    "subject",
    "varying",
    "shifts",
    "shift",
    "walks",
    "walk",
]


class Layout(NamedTuple):
    """Of the pooled model."""

    space: ParameterSpace
    names: Labels
    prior: JointPrior
    declared: dict[str, Parameter]
    learned: Prior | None

    @staticmethod
    def of(
        weights: Labels,
        prior: Any,
        declared: list[tuple[str, Parameter, Setting]],
        world: tuple[Labels, JointPrior] | None,
    ) -> Layout:
        priors: Any = prior if isinstance(prior, Mapping) else {None: prior}
        if (learned := priors.get(None) if isinstance(priors.get(None), Prior) else None) is not None:
            declared = declared + [(name, learned.declared[name], one) for name, one in learned.settings.items()]
        for name, uses in Counter([*RESERVED, *(name for name, _, _ in declared)]).items():
            if uses > 1:
                raise InputError(f"the name {name!r} is taken, so a parameter cannot be declared under it again")
        for name, parameter, setting in declared:
            parameter.check(name, setting)
        settings, known = {name: one for name, _, one in declared}, {name: one for name, one, _ in declared}

        for name in priors.keys() - {None, *weights}:
            raise InputError(f"a prior is given for an {Labels([*weights, *settings]).unknown(name, 'parameter')}")
        numbers = {at: one for at, name in enumerate(weights) if is_number(one := priors.get(name, priors.get(None)))}
        for at, number in numbers.items():
            Parameter(0.0).check(repr(weights[at]), number)
        of_world, prior_of_world = world or (Labels(), JointPrior((), ()))
        space = ParameterSpace.of(len(weights), Held.of(numbers, len(weights)), settings, len(of_world))

        free = [name for at, name in enumerate(weights) if at not in numbers]
        own = [at for at, name in enumerate(free) if learned is None or name in priors]
        joint = JointPrior.over(
            Labels(free[at] for at in own),
            {name: one for name, one in priors.items() if not (is_number(one) or one is learned)},
        )
        parts = [
            (block, [own[at] for at in covered]) for block, covered in zip(joint.blocks, joint.indices, strict=True)
        ]
        shared: Collection[str] = ()
        if learned is not None:
            if not (rest := [at for at, name in enumerate(free) if name not in priors]):
                raise InputError(f"the prior {learned.name} covers no parameter, since each has its own")
            block = LearnedBlock.of(learned, Labels(free[at] for at in rest))
            parts.append((block, rest + list(map(space.index, shared := block.inferred))))
        parts += [
            (known[name].block(name, settings[name]), [space.index(name)])
            for name in space.inferred
            if name not in shared
        ]
        joint = JointPrior(tuple(block for block, _ in parts), tuple(compact(covered) for _, covered in parts))
        return Layout(space, space.names(weights, of_world), joint.extended(prior_of_world), known, learned)

    def chosen(self, names: Iterable[str], among: int, purpose: str, verb: str = "vary") -> Int[np.ndarray, " chosen"]:
        """The places of those that a user has named, `among` the first so many. `reward` stands for all its weights."""
        known, chosen = Labels(self.names[:among]), list[int]()
        for name in names:
            if self.learned is not None and name in self.learned.declared:
                raise InputError(f"{name} belongs to the prior, so it cannot {purpose}")
            if known.find(name) >= 0:
                chosen.append(known.find(name))
            elif name == "reward":
                chosen += range(self.space.weights)
            elif name == "none":
                raise InputError(f"{option('vary', 'none')} pools the subjects, so it cannot stand beside other names")
            elif name in (*COMMON, *self.declared):
                raise InputError(f"{name} cannot {purpose}, since it is not inferred; give it a prior")
            else:
                raise InputError(f"cannot {verb} an {known.unknown(name, 'parameter')}; only one with a prior can")
        return np.unique(chosen).astype(int)


def priors_apart(prior: Any, is_apart: Callable[[str], bool]) -> tuple[Any, dict[str, Any]]:
    """The rest, and those whose names are of some part of the model."""
    if not isinstance(prior, Mapping):
        return prior, {}
    apart = {name: one for name, one in prior.items() if name is not None and is_apart(name)}
    return {name: one for name, one in prior.items() if name not in apart}, apart
