"""The problem that `jbirl demo` fits."""

from __future__ import annotations

import jax

from jbirl.model.agents.planners import Boltzmann
from jbirl.problem import Problem
from jbirl.worlds.demonstrators import simulate, tutor_policy
from jbirl.worlds.grids import RandomWorld, random_world

EPISODES_A_CELL = 4
STEPS = 5


def demo_problem(seed: int, size: int) -> tuple[RandomWorld, Problem]:
    """A random world, and a tutor's many short walks in it, since long ones only sit on the treasure.

    The prior is as wide as the world's rewards are spread. α is on the same scale, which brings the treasure out
    near its true size, and the lapse rate takes up the tutor's slips.
    """
    world_key, tutor_key = jax.random.split(jax.random.key(seed))
    world = random_world(world_key, size)
    mdp, spread = world.mdp, round(float(world.reward.std()))
    tutor = tutor_policy(mdp, world.reward)
    demos = simulate(tutor_key, mdp, tutor, episodes=EPISODES_A_CELL * mdp.n_states, steps=STEPS)
    expert = Boltzmann(alpha=round(3 / spread, 2), lapse=0.05)
    return world, Problem(mdp, demos, prior=f"normal:0,{spread}", expert=expert)
