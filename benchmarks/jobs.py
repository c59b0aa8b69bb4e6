"""Measurements through the Python API. The harness calls each in a fresh process and reads its JSON."""

from __future__ import annotations

import json
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jbirl as jb
from benchmarks import numpy_policywalk, plain_routes, tasks
from benchmarks.dense import read_dense

TOLERANCE = 1e-6


def best_time(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=1, repeat=7))


def policywalk(folder: str) -> dict[str, float]:
    task = read_dense(Path(folder))
    mdp = jb.MDP.from_dense(task.transitions, task.discount)
    demos, prior = jb.Demonstrations.from_counts(mdp, task.counts), f"normal:0,{task.prior_sd}"
    problem = jb.Problem(mdp, demos, prior=prior, expert=jb.Boltzmann(task.alpha))
    posterior = jb.sample(jax.random.key(0), problem, jb.PolicyWalk(), progress=False, allow_unconverged=True)
    # A draw is one step for each parameter.
    steps = posterior.draws.size * posterior.checkpoint.counters.thinning
    return {
        "jbirl": steps / posterior.seconds["sampling"],
        "numpy": numpy_policywalk.steps_a_second(task),
        "ess_a_second": posterior.diagnostics.ess_bulk.min() / posterior.seconds["sampling"],
        "right": posterior.converged
        and tasks.agrees(Path(folder), posterior.mean, posterior.sd, posterior.diagnostics.ess_bulk),
    }


def solvers(size: int, count: int) -> dict[str, float]:
    """Seconds to solve `count` rewards in float64 to 1e-6, by jbirl and by each of QuantEcon's methods."""
    import scipy.sparse
    from quantecon.markov import DiscreteDP

    jax.config.update("jax_enable_x64", True)
    mdp, rewards = jb.grid_world(size), np.random.default_rng(0).normal(size=(count, size * size))
    solve = jax.jit(jax.vmap(lambda reward: jb.solve(mdp, reward, tolerance=TOLERANCE)))
    times = {"jbirl": best_time(lambda: jax.block_until_ready(solve(rewards)))}
    ours = jax.device_get(solve(rewards))

    state, action, next_state, probability = mdp.transitions
    pairs = np.nonzero(mdp.legal)
    sparse = scipy.sparse.csr_matrix((probability, (state * mdp.n_actions + action, next_state)))
    for form, matrix in {"sparse": sparse, **({"dense": sparse.toarray()} if size <= 30 else {})}.items():
        # Built once, outside the timing, so that QuantEcon pays only for its solves.
        programs = [DiscreteDP(reward[pairs[0]], matrix, mdp.discount, *pairs) for reward in rewards]
        for method in ("value_iteration", "policy_iteration", "modified_policy_iteration"):

            def solve_all(programs: list = programs, method: str = method) -> list[np.ndarray]:
                return [program.solve(method, epsilon=2 * TOLERANCE, max_iter=10_000).v for program in programs]

            if not ours.converged.all() or np.abs(solve_all() - ours.values).max() > 2 * TOLERANCE:
                raise RuntimeError(f"jbirl and QuantEcon's {method} disagree")
            times[f"{method}, {form}"] = best_time(solve_all)
    return times


def cost_of_a_fit(size: int, chains: int, decisions: int, features: int) -> dict[str, float]:
    problem, _ = tasks.grid_problem(size, decisions, features=features)
    posterior = jb.sample(jax.random.key(0), problem, chains=chains, progress=False, allow_unconverged=True)
    sampling = posterior.seconds["sampling"]
    return {
        "converged": posterior.converged,
        "precision": posterior.checkpoint.settings.precision,
        "fit seconds": posterior.seconds["warm-up"] + sampling,
        "ms an iteration": 1000 * sampling / posterior.checkpoint.counters.sampled,
        "ESS/s sampling": posterior.diagnostics.ess_bulk.min() / sampling,
    }


def cost_of_a_horizon(size: int, horizon: int) -> dict[str, float]:
    """The likelihood, alone and with its gradient, on a slippery grid with five features at discount 1."""
    jax.config.update("jax_enable_x64", True)
    mdp, generator = jb.grid_world(size, discount=1.0).with_horizon(horizon), np.random.default_rng(0)
    demos = jb.simulate(jax.random.key(0), mdp, np.zeros(mdp.n_states, int), episodes=10, steps=horizon)
    features = jb.Features(generator.normal(size=(mdp.n_states, 5)))
    problem, theta = jb.Problem(mdp, demos, reward=features, prior="normal:0,1"), generator.normal(size=5)
    both = jax.value_and_grad(problem.log_likelihood)
    return {
        "value ms": 1e3 * best_time(lambda: problem.log_likelihood(theta)),
        "with gradient ms": 1e3 * best_time(lambda: jax.block_until_ready(both(theta))),
    }


def routes_against_scipy(folder: str) -> dict[str, float]:
    """One evaluation of the likelihood, by jbirl and by SciPy's LU with a solve for every destination."""
    world = jb.read_mdp(Path(folder, "transitions.csv"), 1)
    demos = jb.read_demonstrations(Path(folder, "demos.csv"), world)
    features = jb.read_features(Path(folder, "features.csv"), world)
    problem = jb.Problem(world, demos, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    plain, theta = plain_routes.read(Path(folder)), np.array([-2.5, -0.9, -0.4, -4.5])
    return {
        "jbirl ms": 1e3 * best_time(lambda: problem.log_likelihood(theta)),
        "SciPy ms": 1e3 * best_time(lambda: plain(theta)),
        "right": bool(abs(problem.log_likelihood(theta) - plain(theta)) < TOLERANCE),
    }


def cost_of_routes(size: int, destinations: int) -> dict[str, float]:
    """The likelihood, alone and with its gradient, in a town with four trips to each destination."""
    town = jb.random_town(0, size, trips=1, destinations=1)
    walks, start = _walks_to_goals(town.network, destinations), time.perf_counter()
    mdp = jb.read_mdp(town.network, 1)
    trips, features = jb.read_demonstrations(walks, mdp, goal="last"), jb.read_features(town.features, mdp)
    problem = jb.Problem(mdp, trips, reward=features, prior="normal:0,5", expert=jb.MaxEnt())
    return {"links": mdp.n_states, "tasks": len(trips.mdp), **_one_evaluation(problem, town.truth, start)}


def _walks_to_goals(network: pd.DataFrame, destinations: int, steps: int = 20) -> pd.DataFrame:
    """Random walks, drawn backwards from their goals. Simulating the expert would take longer than what is timed."""
    generator, rows = np.random.default_rng(0), []
    before = network.groupby("next_state")["state"].agg(list).to_dict()
    for episode, goal in enumerate(np.repeat(generator.choice(list(before), destinations, replace=False), 4)):
        state = goal
        for step in range(steps, -1, -1):
            rows.append((episode, step, state))
            if (state := before[state][generator.integers(len(before[state]))]) == goal:
                break
    return pd.DataFrame(rows, columns=["episode", "step", "state"])


def cost_of_tasks(size: int, count: int) -> dict[str, float]:
    """The same off the linear path: a slippery grid with five features, and a goal for each task."""
    mdp, generator = jb.grid_world(size), np.random.default_rng(0)
    goals = generator.choice(mdp.n_states - size, count, replace=False)
    steps = pd.DataFrame({"episode": goals, "state": goals + size, "action": "U", "next_state": goals})
    start, features = time.perf_counter(), jb.Features(generator.normal(size=(mdp.n_states, 5)))
    problem = jb.Problem(mdp, jb.read_demonstrations(steps, mdp, goal="last"), reward=features, prior="normal:0,1")
    return {"states": mdp.n_states, "tasks": count, **_one_evaluation(problem, generator.normal(size=5), start)}


def _one_evaluation(problem: jb.Problem, theta: np.ndarray, start: float) -> dict[str, float]:
    jax.config.update("jax_enable_x64", True)
    if not np.isfinite(problem.log_likelihood(theta)):
        raise RuntimeError("the log likelihood is not finite")
    first, both = time.perf_counter() - start, jax.value_and_grad(problem.log_likelihood)
    return {
        "seconds to the first value": first,
        "value ms": 1e3 * min(timeit.repeat(lambda: problem.log_likelihood(theta), number=1, repeat=2)),
        "with gradient ms": 1e3 * min(timeit.repeat(lambda: jax.block_until_ready(both(theta)), number=1, repeat=2)),
    }


def plain_hierarchy(folder: str) -> dict[str, float]:
    from benchmarks.plain_hierarchy import sample

    draws, seconds = sample(Path(folder))
    ess = jb.diagnose(draws).ess_bulk
    return {
        "ESS/s sampling": ess.min() / seconds,
        "right": tasks.agrees(Path(folder), draws.mean((0, 1)), draws.std((0, 1)), ess),
    }


def cost_of_subjects(subjects: int, tasks_each: int) -> dict[str, float]:
    """The likelihood, alone and with its gradient, where no two subjects did the same 10×10 grids."""
    generator, grid, start = np.random.default_rng(0), jb.grid_world(10), time.perf_counter()
    task, goal = np.arange(subjects * tasks_each), generator.integers(1, 100, subjects * tasks_each)
    world = jb.read_mdp(pd.concat([jb.transitions_table(grid), pd.DataFrame({"task": task, "state": goal})]), 0.9)
    demos = pd.DataFrame({"subject": task // tasks_each, "task": task, "state": 0, "action": "R"})
    features = jb.Features(generator.normal(size=(grid.n_states, 3)))
    problem = jb.Problem(world, jb.read_demonstrations(demos, world), reward=features, prior="normal:0,1")
    theta = problem.sample_prior(jax.random.key(0), 1).draws[0]
    return {"subjects": subjects, "tasks": len(task), **_one_evaluation(problem, theta, start)}


def devices() -> str:
    return ", ".join(device.device_kind for device in jax.devices())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2])), default=float))
