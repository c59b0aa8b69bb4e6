"""An agent gives its logits once. The likelihood, simulation and every check follow from them."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbirl.core.errors import InputError
from jbirl.core.tracing import is_traced
from jbirl.core.wording import either, option
from jbirl.mdp.kernel import BARRED
from jbirl.model.agents.world import ByAction, Index, Number, Situation, Step, World
from jbirl.model.parameters.declared import Parameter, Parametric, Setting
from jbirl.model.parameters.prior_text import is_prior

Memory = Any
# What only the built-in learners take, so that a message can say where it belongs.
OF_LEARNERS = frozenset(
    {"learning_rate", "negative_rate", "trace", "forgetting", "initial_value", "lookahead", "stickiness"}
    | {"stickiness_rate", "outcomes", "reset", "values_by"}
)


class Agent(Parametric):
    """A kind of behaviour. Declare its `Parameter`s, write `logits`, and for one that learns `start` and `update`.

    Each method handles one decision under one value of the parameters, in `jax.numpy`. Memory is any pytree of arrays.
    It lasts over a subject's episodes and tasks, in the order lived, or with `reset=COLUMN` until that column changes.

    Every agent has `alpha`, for its `logits` to use. jbirl adds `repeat` to the logit of the action that the episode
    took last, and mixes in a share `lapse` of random choices.
    """

    plans: ClassVar[bool] = False
    """Whether the world is solved for it, which gives `here.q`, `world.q` and `world.values`."""
    soft: ClassVar[bool] = False
    """Whether that plan takes a soft maximum at `alpha`, in place of a hard one."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Columns of numbers in the demonstrations that it sees before each decision."""
    outcomes: ClassVar[tuple[str, ...]] = ()
    """Those that it sees only afterwards, since they depend on what it did."""
    weighs_outcomes: ClassVar[bool] = False
    """Whether each outcome has a weight among the reward's parameters, and so counts in `step.reward`."""
    optional: ClassVar[tuple[str, ...]] = ("repeat",)
    """Parameters that it lacks while they are at their defaults, so that they cost nothing. See `has`."""
    reset: ClassVar[str | None] = None

    alpha = Parameter(1.0, 0, excluded=(0,))
    lapse = Parameter(0.0, 0, 1, excluded=(1,))
    repeat = Parameter(0.0)

    def __init__(self, *settings: Setting, **named: Any) -> None:
        for name in sorted(OF_LEARNERS & named.keys() - self.declared.keys() - self.options.keys()):
            flag = either(name, "--outcome" if name == "outcomes" else f"--{name.replace('_', '-')}")
            learners = either("jbirl.QLearning or jbirl.Sarsa", f"{option('expert', 'q-learning')} or sarsa")
            raise InputError(f"{flag} is for a learner, and {self.name} has no such setting; use {learners}")
        if (outcomes := named.get("outcomes")) is not None:
            named["outcomes"] = (outcomes,) if isinstance(outcomes, str) else tuple(outcomes)
        vars(self).update({name: named.pop(name) for name in self.options if name in named})
        super().__init__(*settings, **named)
        self.check()

    def start(self, world: World) -> Memory:
        """Its memory before its first decision."""
        return None

    def logits(self, memory: Memory, here: Situation) -> Float[Array, " actions"]:
        """A number for each of the world's actions. Those of illegal ones are ignored."""
        raise NotImplementedError

    def update(self, memory: Memory, step: Step) -> Memory:
        """Its memory after a decision."""
        return memory

    def explain(self, memory: Memory, step: Step, next_action: Index) -> dict[str, Number]:
        """Numbers for `jbirl.explain`, from its memory before a decision. `next_action` follows, unless it is last."""
        return {"value": self.logits(memory, step.here)[step.action] / self.alpha}

    def has(self, name: str) -> bool:
        """Whether a parameter is other than its default. For an `optional` one, its methods may branch on this."""
        setting, default = getattr(self, name), self.declared[name].default
        return is_prior(setting) or is_traced(setting) or bool(np.any(setting != default))

    def check(self) -> None:
        """Refuse options that have no meaning."""
        if not isinstance(self.reset, str | None):
            raise InputError(f"reset must name a column of the demonstrations, got {self.reset!r}")
        names = self.outcomes or ()
        if self.outcomes is None or not all(isinstance(name, str) for name in names):
            raise InputError(f"outcomes must name columns of the demonstrations, got {self.outcomes!r}")
        for name in (name for name in names if names.count(name) > 1):
            raise InputError(f"the outcome {name!r} is named twice")

    @property
    def options(self) -> dict[str, Any]:
        """What its constructor takes beside its parameters."""
        options: dict[str, Any] = {"outcomes": self.outcomes} if self.weighs_outcomes else {}
        return options | ({"reset": self.reset} if self.remembers else {})

    @property
    def weighed(self) -> tuple[str, ...]:
        """The outcomes that have weights."""
        return self.outcomes if self.weighs_outcomes else ()

    @property
    def reads(self) -> tuple[str, ...]:
        """All the columns that its decisions depend on."""
        return tuple(dict.fromkeys((*self.columns, *self.outcomes, *filter(None, [self.reset]))))

    @property
    def remembers(self) -> bool:
        return type(self).update is not Agent.update

    @property
    def is_stationary(self) -> bool:
        """Whether its logits depend on the place alone, so that decisions there can be counted."""
        return not (self.remembers or self.columns)

    @property
    def is_planner(self) -> bool:
        """Whether its logits are α·Q, and nothing else."""
        return False

    @property
    def settings(self) -> dict[str, Setting]:
        """Without the optional ones that it lacks."""
        return {name: one for name, one in super().settings.items() if name not in self.optional or self.has(name)}

    def with_settings(self, **settings: Any) -> Self:
        """A copy with other numbers, priors or options."""
        other = copy.copy(self)
        Agent.__init__(other, **settings)
        return other

    @property
    def form(self) -> Self:
        """It keeps the defaults of those that it lacks, so that `has` still tells."""
        return self.at(dict.fromkeys(self.settings, ...)).with_own_arrays()

    def describe(self) -> str:
        words = {name: ", ".join(one) if isinstance(one, tuple) else one for name, one in self.options.items() if one}
        return "; ".join([super().describe(), *(f"{name.replace('_', ' ')} {one}" for name, one in words.items())])

    @property
    def content(self) -> tuple[Any, ...]:
        lacked = [name for name in self.optional if name != "repeat" and not self.has(name)]
        return *super().content, *lacked, *(f"{name} {one}" for name, one in self.options.items() if one)


def masked_logits(agent: Agent, memory: Memory, here: Situation) -> Float[Array, " actions"]:
    """`BARRED` for the actions that it never means to take."""
    logits, places = agent.logits(memory, here), here.world.places
    if jnp.shape(logits) != (len(places.actions),):
        raise InputError(
            f"{agent.name}.logits must give one number for each of the {len(places.actions):,} actions, "
            f"got the shape {jnp.shape(logits)}"
        )
    is_open = jnp.asarray(places.is_safe if agent.plans else places.legal)[here.place]
    return jnp.where(is_open, jnp.maximum(logits, BARRED), BARRED).astype(here.world.reward.dtype)


def logits_everywhere(agent: Agent, world: World) -> ByAction:
    """Of one that `is_stationary`."""
    memory, places = agent.start(world), jnp.arange(len(world.reward))
    return jax.vmap(lambda place: masked_logits(agent, memory, Situation(world, place, {})))(places)
