"""The manual's examples run as written."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import reference
from test_cli import jbirl  # noqa: F401

import jbirl as jb

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {}
        exec(compile(code(page, "python"), page, "exec"), names)
        return names

    return run


@pytest.fixture
def run_shell(jbirl):  # noqa: F811
    def run(page):
        """jbirl's commands run in this process, which spares each its imports."""
        parts = re.split(r"^jbirl (.*)$", code(page, "sh").replace("\\\n", ""), flags=re.MULTILINE)
        for script, line in zip(parts[::2], parts[1::2], strict=False):
            subprocess.run(["bash", "-ec", script], check=True)
            status, output = jbirl(line.partition(" #")[0])
            assert status == 0, output

    return run


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/tutorial.md", "docs/checking.md", "docs/decisions.md", "docs/runs.md"]
)
def test_pages_reach_a_converged_posterior(run_python, page):
    assert run_python(page)["posterior"].converged


@pytest.mark.slow
@pytest.mark.long
def test_a_left_turn_is_worth_half_a_minute(run_python):
    minutes = run_python("docs/routes.md")["minutes"]
    assert abs(minutes.mean() - 0.5) < 4 * minutes.std() < 0.25


@pytest.mark.slow
def test_the_method_from_scratch_agrees_with_jbirl(run_python):
    names = run_python("docs/from-scratch.md")
    draws, posterior = names["draws"], names["posterior"]
    assert names["ours"].r_hat.max() < 1.01 and posterior.mean.argmax() == 2
    assert (np.abs(draws.mean(axis=(0, 1)) - posterior.mean) < 4.5 * names["error"]).all()
    np.testing.assert_allclose(draws.std(axis=(0, 1)), posterior.sd, rtol=0.1)


@pytest.mark.slow
@pytest.mark.long
def test_your_own_model(run_python):
    names = run_python("docs/own-model.md")
    assert (np.abs(names["posterior"].mean - [4, 0.5]) < 4 * names["posterior"].sd).all()
    assert names["rated"].parameters == ("slope", "noise")


@pytest.mark.slow
@pytest.mark.long
def test_a_log_alone(run_shell, run_python):
    run_shell("docs/logs.md")
    assert "(end)" in run_python("docs/logs.md")["mdp"].states


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("page", ["predictions", "priors", "types"])
def test_longer_pages_reach_a_converged_posterior(run_python, page):
    assert run_python(f"docs/{page}.md")["posterior"].converged


@pytest.mark.slow
@pytest.mark.long
def test_the_page_for_economists(run_python, run_shell, tmp_path):
    run_python("docs/economists.md")
    run_shell("docs/economists.md")
    assert list(tmp_path.rglob("derived.csv")) and list(tmp_path.rglob("prediction.csv"))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("page", ["learners", "study-tables"])
def test_pages_of_commands(run_shell, tmp_path, page):
    run_shell(f"docs/{page}.md")
    assert list(tmp_path.rglob("summary.csv"))


def test_the_reference_is_made_of_todays_docstrings():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `python tests/reference.py`"


def test_the_files_and_gymnasium_pages(run_python):
    assert run_python("docs/files.md")["mdp"].n_states == 9
    assert run_python("docs/gymnasium.md")["demos"].n_episodes == 50


@pytest.mark.slow
@pytest.mark.long
def test_the_groups_differ_as_they_were_made_to(run_python):
    names = run_python("docs/subjects.md")
    assert abs(names["effect"].mean() - 0.5) < 3 * names["effect"].std() < 0.5
    assert names["recovery"].parameters == names["problem"].parameters


@pytest.mark.slow
@pytest.mark.long
def test_fit_your_own_data(run_shell, run_python, tmp_path):
    run_shell("docs/your-data.md")
    assert (tmp_path / "run" / "report.html").exists()
    ours, saved = run_python("docs/your-data.md")["posterior"], jb.load_run("run")
    error = np.hypot(*(run.sd / np.sqrt(run.diagnostics.ess_bulk) for run in (ours, saved)))
    assert (np.abs(ours.mean - saved.mean) < 4.5 * error).all()


@pytest.mark.slow
@pytest.mark.long
def test_the_preferences_page(run_shell, run_python):
    run_shell("docs/preferences.md")
    names = run_python("docs/preferences.md")
    assert names["learner"].posterior.problem.preferences.n_judgements == 20 + 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
