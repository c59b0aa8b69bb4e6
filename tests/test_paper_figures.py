"""Figures that a paper can use: vector formats, and colour scales that show the differences."""

import dataclasses
from xml.etree import ElementTree

import cases
import numpy as np
import pytest
from chosen import certain_of

import jbirl as jb
from jbirl.core.labels import Labels
from jbirl.plot.scales import Scale


def test_labels_stay_text_in_svg(tmp_path):
    states = Labels(["<b>café</b>", "$x_1$ & y", "shore"])
    problem = jb.Problem(dataclasses.replace(cases.ferry(), states=states))
    posterior = dataclasses.replace(cases.ferry_posterior(), parameters=states, problem=problem)
    assert jb.save_figures(posterior, tmp_path, format="svg") == [tmp_path / "intervals.svg"]
    drawing = ElementTree.parse(tmp_path / "intervals.svg")
    assert set(states) <= {text.text for text in drawing.iter("{http://www.w3.org/2000/svg}text")}


@pytest.mark.parametrize(("format", "start"), [("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_a_vector_figure_is_the_same_every_time(tmp_path, format, start):
    (first,), (second,) = (jb.save_figures(cases.ferry_posterior(), tmp_path / to, format=format) for to in "ab")
    assert first.read_bytes().startswith(start) and first.read_bytes() == second.read_bytes()


def test_another_format_is_refused(tmp_path):
    with pytest.raises(jb.InputError, match="'png', 'svg' or 'pdf', got 'jpg'"):
        jb.save_figures(cases.ferry_posterior(), tmp_path / "figures", format="jpg")
    assert not (tmp_path / "figures").exists()


def test_mud_shows_on_a_map_where_a_step_cost_dominates():
    mud, goal = np.arange(16) % 5 == 1, np.arange(16) == 15
    features = jb.Features(np.column_stack([np.ones(16), mud, goal]))
    figure = jb.plot_world(
        certain_of(jb.Problem(jb.grid_world(4), reward=features, prior="normal:0,9"), [-5, -0.1, 20])
    )
    (image,) = next(ax for ax in figure.axes if ax.get_title() == "Posterior mean reward").images
    assert image.get_clim() == pytest.approx((-5.1, -4.9)) and image.colorbar.extend == "max"


@pytest.mark.parametrize(
    ("values", "limits", "extend"),
    [
        ([0, 0, 0, 0, 1, -2], (-2, 2), "neither"),
        ([-3, -1, 0.5, 2, 6], (-6, 6), "neither"),
        ([-1, -1, -1, -1, -1.5, -1.5, np.nan, 0, 100], (-2, 0), "max"),
        ([-1, -1, -1 + 1e-16], (-2, 0), "neither"),
        ([np.nan], (-1, 1), "neither"),
    ],
)
def test_white_is_0_unless_the_cells_share_a_cost(values, limits, extend):
    scale = Scale.of_rewards(np.array(values, float))
    assert (scale.limits, scale.extend) == (pytest.approx(limits), extend)


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_replaces_its_figures_with_those_of_another_format(command, tmp_path):
    assert command("demo --size 3 --out run")[0] == 0
    status, output = command("demo --size 3 --figures svg --overwrite --out run")
    figures = sorted(path.name for path in (tmp_path / "run").iterdir() if path.suffix in (".png", ".svg"))
    assert (status, "world.svg to see" in output, figures) == (0, True, ["intervals.svg", "world.svg"])
