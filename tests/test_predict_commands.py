"""`derive`, `predict`, `estimate` and `evaluate` in another world, as a user types them."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from cases import ferry_posterior
from folders import contents
from models import FEATURES, TRANSITIONS, model, study, walks
from posteriors import posterior_of

import jbirl as jb
from jbirl.plot.report_behaviour import in_behaviour


@pytest.fixture
def jbirl(command):
    jb.save_run(ferry_posterior(), "run")
    return command


def from_the_prior(problem, count=8):
    run = posterior_of(problem, problem.sample_prior(jax.random.key(0), count).draws[None])
    ones = np.ones(len(problem.parameters))
    vars(run).update(diagnostics=jb.Diagnostics(1e4 * ones, 1e4 * ones, ones), prior_sd=ones)
    return run


@pytest.mark.slow
def test_derive(jbirl):
    status, output = jbirl("derive run gap=shore-quay 'odd=1/(`deck`-quay-0.1)' 'sure=gap>=0'")
    table, (quay, deck, shore) = pd.read_csv("run/derived.csv", index_col=0), ferry_posterior().flat_draws.T
    assert status == 0 and list(table) == ["mean", "sd", "q05", "median", "q95", "above_zero"]
    assert table["mean"]["gap"] == pytest.approx(np.mean(shore - quay), abs=1e-5)
    assert table["mean"]["sure"] == pytest.approx(table["above_zero"]["gap"])
    assert table["median"]["odd"] == pytest.approx(np.median(1 / (deck - quay - 0.1)), rel=1e-3)
    assert table.loc["odd", ["mean", "sd"]].isna().all() and "cross 0" in output


@pytest.mark.slow
def test_predict_a_curve(jbirl):
    assert jbirl("predict run --set 'quay=0,min(quay,deck)' --start quay --steps 3 --draws 50 --figures svg")[0] == 0
    table = pd.read_csv("run/prediction.csv")
    assert list(table) == ["case", "quantity", "label", "mean", "sd", "q05", "q95"]
    cases = [f"{kind} quay={value}" for kind in ("scenario", "difference") for value in ("0", "min(quay,deck)")]
    assert list(table["case"].unique()) == ["baseline", *cases]
    assert "action" in Path("run/prediction.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["derive run x=quai", "derive run quay", "predict run --long-run", "predict run --given age=1"]
)
def test_refusals_write_nothing(jbirl, line):
    before = contents()
    assert jbirl(line)[0] == 2 and contents() == before


@pytest.mark.slow
def test_estimate_is_a_logistic_regression(command):
    rows = {"situation": 1, "action": ["bus", "car"], "chosen": [30, 10], "is_bus": [1, 0]}
    jb.write_table(pd.DataFrame(rows), "choices.csv")
    status, output = command("estimate --choices choices.csv --prior normal:0,0.1 --out found")
    table, nats = pd.read_csv("found/estimate.csv", index_col="parameter"), 30 * np.log(0.75) + 10 * np.log(0.25)
    assert status == 0 and list(table) == ["estimate", "se"]
    assert table.loc["is_bus"].tolist() == pytest.approx([np.log(3), (1 / 30 + 1 / 10) ** 0.5], rel=1e-4)
    assert f"log likelihood: {nats:.4f}\nAIC: {2 - 2 * nats:.4f}\nBIC: {np.log(40) - 2 * nats:.4f}" in output
    assert command("estimate --choices choices.csv --prior normal:0,1 --vary is_bus")[0] == 2
    assert command("estimate --choices choices.csv --prior is_bus=uniform:-9,9 --out bounded")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("vary", ["none", None])
def test_decisions_in_another_world_are_scored_by_its_own_policy(vary):
    posterior, names = from_the_prior(study(features=FEATURES, vary=vary), 1), {"yard": "shed"}
    transitions, features = TRANSITIONS.replace(names), FEATURES.replace(names).assign(sun=[0, 1, 3, 0])
    log, moved = walks(transitions, seed=1), jb.transfer(posterior, transitions, features)
    scores = jb.evaluate(moved, jb.read_demonstrations(log, moved.problem.mdp))
    world = jb.read_mdp(transitions, 0.9)
    reward, demos = jb.read_features(features, world), jb.read_demonstrations(log, world)
    there = jb.Problem(world, demos, reward=reward, prior="normal:0,1", vary=vary)
    expected = there.log_likelihood(posterior.flat_draws[0]) / len(log) / np.log(2)
    assert scores["model_bits"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_report_compares_groups_in_units_of_behaviour():
    posterior = from_the_prior(model("subjects"))
    page = "".join(in_behaviour(posterior, posterior.problem))
    assert "hand right" in page and "times that wait is taken" in page
