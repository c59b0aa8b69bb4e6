import base64
import dataclasses
import functools
from html.parser import HTMLParser

import cases
import jax
import numpy as np
import pandas as pd
import pytest

import jbirl as jb
from jbirl.core.labels import Labels
from jbirl.plot import report_tables
from jbirl.plot.choices import plot_choices
from jbirl.plot.provenance import python_settings

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    """A page as a browser would take it apart."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.rows, self.in_cell = set(), [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.in_cell = tag == "td"
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self.in_cell = False

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1].append(data)

    def numbers(self, *labels):
        row = next(row for row in self.rows if tuple(row[: len(labels)]) == labels)
        return [float(cell.replace("−", "-").replace(",", "")) for cell in row[len(labels) :]]


@functools.cache
def ferry_page():
    return Page(jb.report_html(cases.ferry_posterior()))


def test_the_page_needs_nothing_beyond_itself():
    images = [link for link in ferry_page().links if not link.startswith("#")]
    assert len(images) == 3 and not ferry_page().tags & {"script", "link", "iframe"}
    for link in images:
        assert base64.b64decode(link.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_the_page_gives_the_fit_the_verdict_and_the_intervals():
    page, deck = ferry_page(), cases.ferry_posterior().flat_draws[:, 1]
    for fact in (
        "3 states (1 terminal)",
        "5 episodes, 18 decisions at 2 states",
        "normal:0,1",
        "alpha 2",
        "Converged with",
    ):
        assert fact in page.text
    expected = [deck.mean(), *np.quantile(deck, [0.05, 0.95]), deck.std(), 1]
    np.testing.assert_allclose(page.numbers("deck")[:5], expected, atol=0.051)


def test_a_given_policy_gets_its_own_regret():
    posterior, mdp = cases.ferry_posterior(), cases.ferry()
    wait = np.array([[1.0, 0, 0], [1, 0, 0], [0, 0, 0]])
    page = Page(jb.report_html(posterior, policy=wait, level=0.8, start="quay"))

    def values(policy):
        return posterior.flat_draws @ [cases.exact_values(mdp, unit, policy)[0] for unit in np.eye(3)]

    regret = np.max([values(policy) for policy in cases.deterministic_policies(mdp)], axis=0) - values(wait)
    # The page gives three digits.
    assert page.numbers("mean")[0] == pytest.approx(regret.mean(), rel=0.005)
    assert page.numbers("80% value at risk (VaR)")[0] == pytest.approx(np.quantile(regret, 0.8), rel=0.006)
    assert "the given policy" in page.text and "from state 'quay'" in page.text


def test_labels_and_the_command_are_escaped_and_long_tables_say_what_they_leave_out(monkeypatch):
    monkeypatch.setattr(report_tables, "MAX_ROWS", 2)
    states, actions = Labels(["<b>café</b>", "<i>$\\x$ 報酬", '"><u>&amp;']), Labels(["<s>", "<em>", "<q>"])
    layout = np.array([(0, 0), (0, 1), (0, 2)])
    mdp = dataclasses.replace(cases.ferry(), states=states, actions=actions, layout=layout)
    demos = jb.Demonstrations.from_counts(mdp, cases.ferry_problem().demos.counts)
    command = "jbirl fit --demos '</pre><mark>.csv'"
    html = jb.report_html(
        dataclasses.replace(cases.ferry_posterior(), parameters=states, problem=jb.Problem(mdp, demos), command=command)
    )
    page = Page(html)
    assert html.isascii() and page.tags == ferry_page().tags
    assert all(text in page.text for text in (*states[:2], command, "Of 3 rows, the table lists the 2"))
    assert sum(link.startswith("data:") for link in page.links) == 5


def test_the_python_settings_repeat_the_run():
    posterior = cases.ferry_posterior()
    settings = python_settings(posterior)
    assert settings in ferry_page().text
    names = {"jbirl": jb, "jax": jax, "numpy": np, "mdp": cases.ferry(), "demos": posterior.problem.demos}
    exec(settings, names)
    np.testing.assert_array_equal(names["posterior"].draws, posterior.draws)


def test_choices_are_pooled_by_their_decisions():
    counts = {"decisions": [7, 7, 11, 11, 11], "observed": [2, 5, 4, 6, 1], "expected": [1.75, 5.25, 2.42, 8.03, 0.55]}
    pooled = plot_choices(pd.DataFrame(counts)).axes[1].lines[0]
    np.testing.assert_allclose(pooled.get_ydata(), [1 / 11, 6 / 18, 11 / 18])
    np.testing.assert_allclose(pooled.get_xdata(), [0.05, (1.75 + 2.42) / 18, (5.25 + 8.03) / 18])


def test_an_unconverged_run_and_one_without_its_problem_are_refused():
    with pytest.raises(jb.NotConvergedError, match="resume=posterior"):
        jb.report_html(dataclasses.replace(cases.ferry_posterior(), target_ess=1e9))
    with pytest.raises(jb.InputError, match="pass its Problem again"):
        jb.report_html(dataclasses.replace(cases.ferry_posterior(), problem=None))
