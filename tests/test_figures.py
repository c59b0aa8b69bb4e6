import dataclasses
import subprocess
import sys

import cases
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from matplotlib.text import Text

import jbirl as jb
from jbirl.core.labels import Labels
from jbirl.plot.canvas import as_png
from jbirl.plot.intervals import Intervals
from jbirl.plot.traces import rank_shares

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

AWKWARD = ["$x$", "$\\frac$", "<b>", "=1+1", "_a", "café", "報酬", "tab\tand\nline", "long " * 200]


def with_draws(draws, problem=None, names=None):
    """The ferry's posterior with other draws in it, which costs no fit."""
    base = cases.ferry_posterior()
    return dataclasses.replace(
        base,
        parameters=problem.parameters if problem else Labels.of(names, draws.shape[-1], "parameter"),
        expert_parameters=problem.expert_parameters if problem else (),
        diagnostics=jb.diagnose(draws),
        target_ess=400,
        prior_sd=np.ones(draws.shape[-1]),
        checkpoint=dataclasses.replace(base.checkpoint, draws=draws, stats={}),
        problem=problem,
    )


def normal_draws(parameters, length=500):
    return np.random.default_rng(0).normal(size=(4, length, parameters))


def texts(figure):
    as_png(figure)
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


def walk(layout, moves, actions):
    """A deterministic world from (state, action, next_state)."""
    state, action, next_state = np.array(moves).T
    return jb.MDP.from_sparse(state, action, next_state, np.ones(len(state)), 0.9, actions=actions, layout=layout)


@pytest.mark.parametrize("slip", [0, 0.2, 2 / 3])
def test_arrows_follow_the_transitions_and_not_the_names_even_into_walls(slip):
    grid = jb.grid_world(3, slip=slip)
    misnamed = dataclasses.replace(grid, actions=Labels(["down", "up", "right", "left"]))
    assert jb.policy_as_text(misnamed, np.array([0, 2, 1, 0, 3, 1, 3, 3, 2])) == "← ↑ →\n← ↓ →\n↓ ↓ ↑"


def test_an_action_named_for_its_destination_points_there_from_each_side():
    layout = [(0, 1), (1, 0), (1, 1), (0, 0), (-1, -1)]
    mdp = walk(layout, [(0, 0, 2), (1, 0, 2), (3, 1, 3), (4, 0, 2)], ["to the goal", "wait"])
    assert jb.policy_as_text(mdp, np.array([0, 0, -1, 1, 0])) == "• ↓\n→ ■"


def test_drawn_arrows_point_where_the_moves_go():
    ax = Figure().subplots()
    jb.draw_policy(ax, jb.grid_world(2), np.arange(4))
    (arrows,) = ax.findobj(Quiver)
    assert ax.yaxis_inverted()
    np.testing.assert_array_equal(np.sign([arrows.U, arrows.V]), [[-1, 1, 0, 0], [0, 0, -1, 1]])


def test_a_map_averages_shared_cells_skips_hidden_states_and_closes_wide_gaps():
    layout = [(5, 0), (5, 0), (10**6, 10**6), (-1, -1)]
    mdp = walk(layout, [(0, 0, 1), (1, 0, 2), (2, 0, 3)], ["go"])
    image = jb.draw_map(Figure().subplots(), mdp, [1, 2, -4, 99], annotate=True)
    np.testing.assert_array_equal(image.get_array().filled(np.nan), [[1.5, np.nan], [np.nan, -4]])
    assert image.get_clim() == (-4, 4)


def test_bad_input_is_refused():
    with pytest.raises(jb.InputError, match="needs a world with a layout"):
        jb.plot_world(cases.ferry_posterior())
    with pytest.raises(jb.InputError, match="expected 4 values"):
        jb.draw_map(Figure().subplots(), jb.grid_world(2), [1, 2])
    with pytest.raises(jb.InputError, match="true values of 3 parameters"):
        jb.plot_intervals(cases.ferry_posterior(), truth=[1, 2])


@pytest.mark.parametrize("kind", ["features", "pairs", "function"])
def test_maps_show_the_moments_of_the_reward_itself(kind):
    mdp = dataclasses.replace(cases.ferry(), layout=np.array([(0, 0), (0, 1), (0, 2)]))
    table = np.random.default_rng(1).normal(size=(3, 3, 2) if kind == "pairs" else (3, 2))
    draws = normal_draws(2) @ [[1, 0.8], [0, 0.6]] + 1
    flat = draws.reshape(-1, 2)
    if kind == "function":
        reward, rewards = jb.RewardFunction(lambda w: table @ jnp.square(w), "ab"), table @ flat.T**2
    else:
        reward, rewards = jb.Features(table), table @ flat.T
    if kind == "pairs":
        rewards = np.stack([rewards[0, :2].mean(0), rewards[1].mean(0), 0 * rewards[2, 0]])
    posterior = with_draws(draws, jb.Problem(mdp, reward=reward, prior="normal:0,1"))
    maps = [ax.images[0].get_array()[0] for ax in jb.plot_world(posterior, truth=[1, 0]).axes if ax.images]
    np.testing.assert_allclose(maps[2], rewards.mean(axis=1), rtol=1e-4)
    np.testing.assert_allclose(maps[3], rewards.std(axis=1), rtol=1e-3)
    if kind != "pairs":
        np.testing.assert_allclose(maps[0], table[:, 0], rtol=1e-6)


def test_maps_compile_nothing():
    posterior = with_draws(
        normal_draws(12),
        jb.Problem(jb.MDP.from_dense(np.ones((12, 1, 12)) / 12, 0.9, layout=np.argwhere(np.ones((3, 4))))),
    )
    with cases.compilations() as compiled:
        jb.plot_world(posterior, truth=np.ones(12))
    assert not compiled


def test_the_prior_interval_is_the_normal_one():
    intervals = Intervals.of(cases.ferry_posterior())
    # The 5% quantile of 12,288 normal draws has a standard error of 0.02.
    np.testing.assert_allclose([-intervals.prior_low, intervals.prior_high], 1.645, atol=0.08)


def test_ranks_expose_a_chain_that_is_apart():
    draws = np.stack([np.arange(50.0), 100 + np.arange(50.0)])
    np.testing.assert_array_equal(rank_shares(draws), [[2] * 5 + [0] * 5, [0] * 5 + [2] * 5])


def test_traces_begin_with_the_worst_parameter():
    draws = normal_draws(20)
    draws[0, :, 13] += 3
    assert jb.plot_traces(with_draws(draws)).axes[-2].get_title().startswith("13: R-hat")


def test_a_converged_run_without_a_layout_gets_one_figure_and_changes_no_setting(tmp_path):
    before = dict.copy(matplotlib.rcParams)
    assert jb.save_figures(cases.ferry_posterior(), tmp_path) == [tmp_path / "intervals.png"]
    assert (tmp_path / "intervals.png").read_bytes().startswith(b"\x89PNG")
    assert dict.copy(matplotlib.rcParams) == before
    assert not any("NOT CONVERGED" in text for text in texts(jb.plot_intervals(cases.ferry_posterior())))


@pytest.mark.slow
@pytest.mark.parametrize("draws", [normal_draws(3, 1), np.ones((4, 20, 3)), np.full((4, 20, 3), np.nan)])
def test_every_figure_of_an_unconverged_run_says_so(draws, tmp_path):
    mdp = dataclasses.replace(cases.ferry(), layout=np.array([(0, 0), (0, 1), (0, 2)]))
    posterior = with_draws(draws, jb.Problem(mdp))
    assert {path.name for path in jb.save_figures(posterior, tmp_path)} == {
        "intervals.png",
        "world.png",
        "traces.png",
    }
    for plot in (jb.plot_intervals, jb.plot_world, jb.plot_traces):
        assert any("NOT CONVERGED" in text.get_text() for text in plot(posterior).texts)


@pytest.mark.parametrize("copies", [1, 120])
def test_labels_stay_plain_text(copies, caplog):
    names = AWKWARD + [f"{name}{copy}" for copy in range(1, copies) for name in AWKWARD]
    posterior = with_draws(normal_draws(len(names), 20), names=names)
    shown = texts(jb.plot_intervals(posterior)) + texts(jb.plot_traces(posterior))
    assert copies > 1 or set(AWKWARD[:6]) <= set(shown)
    assert max(map(len, shown)) < 100 and len(shown) < 200
    assert not caplog.records


@pytest.mark.slow
def test_figures_do_not_load_pyplot():
    script = "import sys, jbirl; jbirl.save_figures; assert 'matplotlib.pyplot' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
