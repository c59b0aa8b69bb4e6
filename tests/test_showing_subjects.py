"""The figures and the report of runs with subjects, preferences and unknown probabilities."""

import dataclasses
import functools

import numpy as np
import pytest
from chosen import converged_of
from scipy.special import expit
from test_figures import texts
from test_report import Page
from test_simulation import gamble, takes

import jbirl as jb
from jbirl.plot import provenance

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

NAMES, LEVELS = ["<b>a", "$\\x$", "c", "d", "e", "f"], ["<i>old", "young"]
MEANS = {"prize": 1.0, "lapse": 0.2, "sd(prize)": 0.5, "sd(lapse)": 0.3, "cor(prize,lapse)": 0.6}
MEANS |= {"prize:group[young]": 2.0, "prize:age": 0.0, "lapse:group[young]": 1.0, "lapse:age": -0.5}
OWN = np.array([[3, 0.3], [1, 0.1], [2, 0.2], [0.5, 0.4], [4, 0.1], [0, 0.2]])


@functools.cache
def study():
    """Draws that are close to `MEANS` and `OWN`."""
    mdp, model = gamble()
    covariates = jb.Covariates(NAMES[::-1], {"group": LEVELS * 3, "age": [20, 30, 50, 40, 60, 70]})
    model |= {"expert": jb.Boltzmann(lapse="uniform:0,1"), "vary": ["prize", "lapse"], "covariates": covariates}
    problem = jb.Problem(mdp, takes(mdp, NAMES, 5), **model)
    own = OWN[[NAMES.index(name) for name in problem.subjects]]
    theta = np.append([MEANS[name] for name in problem.parameters[: len(MEANS)]], own)
    return converged_of(problem, theta + 0.001 * np.random.default_rng(0).normal(size=(4, 1000, len(theta))))


@functools.cache
def report():
    return jb.report_html(study())


def cells(page, *labels):
    return next(row for row in page.rows if tuple(row[: len(labels)]) == labels)[len(labels) :]


def first_number(cell):
    return float(cell.split()[0].replace("−", "-"))


def test_subjects_are_drawn_by_group_within_the_range_of_new_ones():
    ax = jb.plot_subjects(study()).axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["f", "d", "$\\x$", "c", "<b>a", "e"]
    means = np.concatenate([line.get_ydata() for line in ax.lines if line.get_marker() == "o"])
    np.testing.assert_allclose(means, [0, 0.5, 1, 2, 3, 4], atol=0.001)
    for band, centre in zip(ax.collections, (1, 3), strict=True):
        heights = band.get_paths()[0].vertices[:, 1]
        # The 5% point of 4,000 normal draws has a standard error of 0.034 sds.
        np.testing.assert_allclose([centre - heights.min(), heights.max() - centre], 1.645 * 0.5, atol=4.5 * 0.017)


def test_intervals_leave_the_subjects_out_and_give_each_kind_an_axis():
    figure = jb.plot_intervals(study())
    labelled = [[label.get_text() for label in ax.get_yticklabels()] for ax in figure.axes[::-1]]
    names = list(MEANS)
    assert list(filter(None, labelled)) == [names[:1], names[1:2], names[2:4], names[4:5], names[5:]]
    assert all(ax.get_xlabel() for ax in figure.axes)


@pytest.mark.parametrize("factor", [1, np.nan])
def test_an_unconverged_run_with_rewards_by_state_gets_every_figure_marked(factor):
    grid = jb.grid_world(3)
    problem = jb.Problem(grid, jb.Demonstrations.from_arrays(grid, [0, 1], ["L", "R"], subjects="ab"))
    draws = factor * np.random.default_rng(0).uniform(0.1, 1, (2, 20, len(problem.parameters)))
    draws[..., problem.parameters.positions["8[b]"]] += 5
    posterior = dataclasses.replace(converged_of(problem, draws), diagnostics=jb.diagnose(draws))
    subjects, world = jb.plot_subjects(posterior), jb.plot_world(posterior)
    assert all(any("NOT CONVERGED" in text for text in texts(figure)) for figure in (subjects, world))
    assert any("typical subject" in text.get_text() for text in world.texts)
    assert len(subjects.axes) == 6 and (factor != 1 or subjects.axes[-1].get_ylabel() == "reward at 8")


def test_the_report_leads_with_the_population_and_keeps_labels_as_text():
    page = Page(report())
    headings = [link for link in Page(report().partition("<nav>")[2]).links if link.startswith("#")]
    assert headings[:4] == ["#population", "#group-effects", "#subjects", "#episodes"]
    assert headings[-1] == "#policy-and-risk" and not page.tags & {"b", "i"}
    group, prize, _ = cells(page, "<b>a")
    assert group == "young" and first_number(prize) == pytest.approx(3, abs=0.001)


def test_effects_come_with_their_meaning_and_in_the_parameter_s_own_units():
    page = Page(report())
    meaning, effect, _, _, difference = cells(page, "lapse:group[young]")
    assert meaning == "the logit of lapse, group 'young' less '<i>old'"
    assert first_number(effect) == pytest.approx(1, abs=0.001)
    assert first_number(difference) == pytest.approx(expit(np.log(0.2 / 0.8) + 1) - 0.2, abs=0.001)
    assert cells(page, "prize:age")[0] == "prize, for age higher by one sd (18.7)"


def test_the_python_settings_make_the_same_problem_with_subjects_or_preferences():
    mdp, model = gamble()
    preferences = jb.Preferences.from_episodes(mdp, {"a": [("start", "take")], "b": [("near", "claim")]}, ["ab"])
    judged = jb.Problem(mdp, preferences=preferences, judge="regret", judge_alpha="uniform:0,2", **model)
    habit = jb.Problem(mdp, takes(mdp, "ab", 1), expert=jb.MaxEnt(repeat=0.5), vary="none", **model)
    for problem in (study().problem, judged, habit):
        parts = {name: getattr(problem, name, None) for name in ("mdp", "demos", "reward", "preferences", "covariates")}
        names = {"jbirl": jb, **parts}
        exec(provenance.python_settings(dataclasses.replace(study(), problem=problem)).splitlines()[0], names)
        assert names["problem"].fingerprint == problem.fingerprint


@pytest.mark.slow
def test_the_report_shows_inferred_probabilities_and_how_well_preferences_are_predicted():
    mdp, model = gamble(known=False)
    segments = {"safe": [("start", "take")], "won": [("near", "claim")]}
    preferences = jb.Preferences.from_episodes(mdp, segments, [("won", "safe")] * 3 + [("safe", "won")])
    problem = jb.Problem(mdp, takes(mdp, "a", 3), preferences=preferences, **model)
    theta = [1, 0.7 if problem.parameters[1].startswith("P(end") else 0.3]
    page = Page(jb.report_html(converged_of(problem, theta + 1e-4 * np.random.default_rng(0).normal(size=(2, 50, 2)))))
    assert first_number(cells(page, "start", "try", "near")[0]) == pytest.approx(0.3, abs=0.001)
    assert cells(page, "safe", "won") == ["1", "0.27"]
    assert "75.0% go to the segment" in page.text and "about 73.1% should" in page.text


def test_the_demo_s_subjects_choose_as_their_truth_says():
    balloons = jb.balloon_study(0, size=2, subjects=2, balloons=4000)
    last = balloons.demos[balloons.demos["state"] == "1"].groupby("subject", observed=True)["action"]
    assert balloons.subjects["group"].tolist() == ["control", "patient"] and len(last) == 2
    for subject, actions in last:
        points, pump = (balloons.truth[f"{name}[{subject}]"] for name in ("points", "pump"))
        chance = expit(pump + 0.5 * 2 * points - points)
        assert abs((actions == "pump").mean() - chance) < 4.5 * np.sqrt(chance * (1 - chance) / len(actions))
