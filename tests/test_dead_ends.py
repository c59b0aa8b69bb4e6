"""With goals, only the goal ends a trip: a world with dead ends is as good as one without the ways into them."""

import jax
import numpy as np
import pandas as pd
import pytest

import jbirl as jb
from jbirl.fast.routes.likelihood import likelihood as route_likelihood

MINUTES = {"OA": 5, "OB": 6, "AG": 5, "BG": 5}
TRAPS, LOOP = {"OX": 1, "AY": 1, "YZ": 1}, {"BO": 3}
TRIPS = ["OAG"] * 73 + ["OBG"] * 27


def tables(minutes, trips=TRIPS):
    edges = pd.DataFrame([(*edge, time) for edge, time in minutes.items()], columns=["state", "next_state", "minutes"])
    rows = [(number, state) for number, trip in enumerate(trips) for state in trip]
    return edges, pd.DataFrame(rows, columns=["episode", "state"])


def problem(minutes, trips=TRIPS, discount=1.0, horizon=None, expert=None):
    edges, rows = tables(minutes, trips)
    network = jb.read_mdp(edges.drop(columns="minutes"), discount, horizon=horizon)
    demos, features = jb.read_demonstrations(rows, network, goal="last"), jb.read_features(edges, network)
    return jb.Problem(network, demos, reward=features, prior="normal:0,5", expert=expert or jb.MaxEnt())


def test_a_dead_end_is_no_way_to_finish():
    routes, share = problem(MINUTES | TRAPS), 1 / (1 + np.exp(-1.0))
    assert route_likelihood(routes)
    for form in (routes, routes.in_one_world):
        assert form.log_likelihood([-1.0]) == pytest.approx(73 * np.log(share) + 27 * np.log(1 - share))


def test_a_lapse_may_still_turn_into_one():
    routes, share = problem(MINUTES | {"OX": 1}, expert=jb.MaxEnt(lapse=0.3)), 1 / (1 + np.exp(-1.0))
    expected = 73 * np.log(0.7 * share + 0.1) + 27 * np.log(0.7 * (1 - share) + 0.1)
    for form in (routes, routes.in_one_world):
        assert form.log_likelihood([-1.0]) == pytest.approx(expected)


def test_the_goal_of_one_trip_is_a_dead_end_for_another():
    routes, share = problem(MINUTES | {"OX": 1}, [*TRIPS, "OX"]), 1 / (1 + np.exp(-1.0))
    for form in (routes, routes.in_one_world):
        assert form.log_likelihood([-1.0]) == pytest.approx(73 * np.log(share) + 27 * np.log(1 - share))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("more", "discount", "horizon", "expert"),
    [
        (LOOP, 1, None, jb.MaxEnt()),
        (LOOP, 1, None, jb.Boltzmann()),
        (LOOP, 0.9, None, jb.Boltzmann()),
        (LOOP, 0.999, None, jb.MaxEnt()),
        (LOOP, 1, 4, jb.MaxEnt()),
        ({}, 0.9, None, jb.MaxEnt()),
    ],
)
def test_every_solver_avoids_them(more, discount, horizon, expert):
    trapped, plain = (problem(MINUTES | more | traps, TRIPS, discount, horizon, expert) for traps in (TRAPS, {}))
    assert trapped.log_likelihood([-0.4]) == pytest.approx(plain.log_likelihood([-0.4]))
    world, reward = trapped.in_task("G").mdp, trapped.in_task("G").reward_of([-0.4])
    values = expert.solve(world, reward).values.reshape(-1, world.n_states)[0]
    assert {state for state, value in zip(world.states, values, strict=True) if value == -np.inf} == set("XYZ")
    rash = pd.Series({"O": "A", "A": "Y", "B": "G"})
    values = jb.policy_evaluation(world, reward, rash).values.reshape(-1, world.n_states)[0]
    assert {state for state, value in zip(world.states, values, strict=True) if value > -np.inf} == set("BG")


def test_subjects_avoid_them_too():
    def likelihood(minutes):
        edges, rows = tables(minutes, [*TRIPS, "OA", "OBOA"])
        network = jb.read_mdp(edges.drop(columns="minutes"), 0.9)
        demos = jb.read_demonstrations(rows.assign(subject=rows["episode"] % 2), network, goal="last")
        model = jb.Problem(network, demos, reward=jb.read_features(edges, network), prior="normal:0,5")
        return model.log_likelihood(model.sample_prior(jax.random.key(0), 1).draws[0])

    edges = MINUTES | LOOP | {"GO": 1}
    assert likelihood(edges | TRAPS) == pytest.approx(likelihood(edges))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("discount", [1, 0.99])
def test_the_commands_avoid_them_and_carry_the_goal_to_another_network(command, tmp_path, discount):
    edges, trips = tables(MINUTES | TRAPS | {"GO": 9} | ({} if discount == 1 else LOOP))
    edges.to_csv("features.csv", index=False)
    edges.drop(columns="minutes").to_csv("network.csv", index=False)
    edges.drop(columns="minutes").drop(index=2).to_csv("closed.csv", index=False)
    trips.to_csv("trips.csv", index=False)
    files = "--transitions network.csv --features features.csv --demos trips.csv"
    status, output = command(
        f"fit {files} --goal last --discount {discount} --expert maxent --prior normal:0,5 --out run"
    )
    assert status == 0, output
    assert "MISFIT" not in output
    assert pd.read_csv("run/summary.csv")["mean"][0] == pytest.approx(-1.01, abs=0.05)
    for options, first in (
        ("", "A"),
        ("--objective cvar", "A"),
        ("--transitions network.csv", "A"),
        ("--transitions closed.csv", "B"),
    ):
        status, output = command(f"decide run {options} --overwrite")
        assert status == 0, output
        assert pd.read_csv("run/policy.csv").set_index("state")["action"]["O"] == first
    (tmp_path / "rash.csv").write_text("state,action,probability\nO,X,1\nA,G,1\nB,G,1\n")
    status, output = command("decide run --policy rash.csv --start O --out rash")
    assert status == 2
    assert "after action 'X' at state 'O'" in output
    for line in ("simulate run", "report run", "ask run"):
        status, output = command(line)
        assert status == 0, output
    assert set(pd.read_csv("run/simulated.csv")["next_state"]) == set("ABG")
