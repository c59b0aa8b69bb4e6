import dataclasses
import errno
import functools
import gc
import itertools
import shutil
import weakref
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from cases import assert_agrees, ferry, ferry_posterior, ferry_problem, interleaved_problem

import jbirl as jb
from jbirl.core.digest import changed_parts
from jbirl.io.netcdf import read_groups, write_groups
from jbirl.io.problems import problem_from, problem_groups

SAVED = Path(__file__).parent / "saved_runs"

fit = functools.partial(jb.sample, jax.random.key(0), progress=False)


@pytest.fixture
def run(tmp_path):
    jb.save_run(ferry_posterior(), tmp_path / "run")
    return tmp_path / "run"


def test_a_moved_run_loads_whole(run, tmp_path):
    loaded = jb.load_run(shutil.move(run, tmp_path / "elsewhere"))
    np.testing.assert_array_equal(loaded.draws, ferry_posterior().draws)
    pd.testing.assert_frame_equal(loaded.summary(), ferry_posterior().summary())
    assert loaded.problem.fingerprint == ferry_problem().fingerprint


def test_the_files_open_in_xarray_arviz_and_pandas(run):
    import arviz_stats.accessors  # noqa: F401

    summary = pd.read_csv(run / "summary.csv")
    assert ",".join(summary) == "parameter,mean,sd,q05,q95,prior_sd,ess_bulk,ess_tail,r_hat"
    with xr.open_datatree(run / "posterior.nc") as tree:
        reward = tree["posterior"]["reward"]
        assert reward.dims == ("chain", "draw", "parameter")
        assert list(reward["parameter"].values) == ["quay", "deck", "shore"]
        np.testing.assert_allclose(reward.quantile(0.05, ["chain", "draw"]), summary["q05"], rtol=1e-5)
        np.testing.assert_allclose(reward.std(["chain", "draw"], ddof=1), summary["sd"], rtol=1e-4)
        np.testing.assert_allclose(reward.azstats.rhat(), summary["r_hat"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "inferred"), [(1, ["lapse"]), (2, ["lapse", "discount"]), (3, ["lapse", "discount"])]
)
def test_every_format_opens_whole_and_can_be_extended(version, inferred):
    posterior = jb.load_run(SAVED / f"format_{version}")
    summary = pd.read_csv(SAVED / f"format_{version}" / "summary.csv", index_col=0)
    np.testing.assert_allclose(posterior.summary(), summary)
    assert list(posterior.parameters) == ["fare", "café", *inferred]
    assert posterior.problem.prior == {None: "normal:0,1", "fare": "uniform:-3,3"}
    assert posterior.problem.mdp.layout.tolist() == [[0, 0], [0, 1], [0, 2]]
    assert not changed_parts(posterior.problem.fingerprint, posterior.checkpoint.settings.fingerprint)
    longer = fit(posterior.problem, resume=posterior, ess=2 * posterior.diagnostics.ess_bulk.min())
    np.testing.assert_array_equal(longer.draws[:, : posterior.draws.shape[1]], posterior.draws)


def test_a_format_2_run_without_its_model_opens_with_episodes_in_the_order_lived():
    load = functools.partial(jb.load_run, SAVED / "format_2_interleaved", allow_unconverged=True)
    assert load().problem is None
    assert load(problem := interleaved_problem()).problem is problem


@pytest.mark.parametrize(("name", "length"), [("format_1_warming_up", 0), ("format_1_sampling", 32)])
def test_format_1_checkpoints_resume(tmp_path, name, length):
    folder = jb.RunFolder(shutil.copytree(SAVED / name, tmp_path / name), resume=True)
    assert (folder.checkpoint.counters.sampled, folder.checkpoint.draws.shape) == (length, (8, length, 3))
    posterior, other = fit(ferry_problem(), resume=folder.checkpoint, ess=4000), ferry_posterior()
    np.testing.assert_array_equal(posterior.draws[:, :length], folder.checkpoint.draws)
    assert_agrees(posterior, other.mean, other.sd, other.sd / np.sqrt(other.diagnostics.ess_bulk))
    with folder.writing(posterior):
        pass
    np.testing.assert_equal(jb.load_run(folder.path).checkpoint.stats, posterior.checkpoint.stats)
    assert not (folder.path / "checkpoint.nc").exists()


@pytest.mark.parametrize(
    "model",
    [
        {"expert": jb.MaxEnt("uniform:0,2", 0.1), "reward_on": "arrival", "discount": dist.Beta(8.0, 2.0)},
        {"reward": jb.Features(np.arange(18).reshape(3, 3, 2), ["NA", ""]), "prior": "beta:2,3,0,1", "discount": 0.5},
    ],
)
def test_each_part_of_a_model_is_saved(tmp_path, model):
    problem = ferry_problem(**model)
    write_groups(tmp_path / "parts.nc", {"": xr.Dataset(attrs={"format_version": 2}), **problem_groups(problem)})
    loaded = problem_from(read_groups(tmp_path / "parts.nc", 2))
    assert (loaded.fingerprint, loaded.describe()) == (problem.fingerprint, problem.describe())


def test_a_custom_prior_on_a_setting_is_not_saved_as_something_else():
    for model in ({"discount": dist.Kumaraswamy(8.0, 2.0)}, {"expert": jb.Boltzmann(dist.Gamma(2.0))}):
        assert set(problem_groups(ferry_problem(**model))) == {"world", "observed_data"}


def test_any_damage_is_refused(run, tmp_path, monkeypatch):
    # The checksum alone must find it, also where HDF5 would read on.
    monkeypatch.setattr("jbirl.io.netcdf._version_by_trial", lambda *_: 1)
    jb.RunFolder(tmp_path).write_checkpoint(ferry_posterior().checkpoint)
    for file, read in [
        (shutil.move(run / "posterior.nc", tmp_path / "alone.nc"), lambda: jb.load_run(tmp_path / "alone.nc")),
        (tmp_path / "checkpoint.nc", lambda: jb.RunFolder(tmp_path, resume=True)),
    ]:
        data = file.read_bytes()
        starts = [*range(0, len(data), 2048), len(data) - 4096]
        zeroed = (data[:start] + bytes(len(data[start : start + 4096])) + data[start + 4096 :] for start in starts)
        places = [*range(0, len(data), 1999), *range(len(data) - 110, len(data), 9)]
        flipped = (data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in places)
        for damaged in itertools.chain(zeroed, flipped, (data[:length] for length in starts)):
            if damaged != data:
                file.write_bytes(damaged)
                with pytest.raises(jb.InputError, match="damaged"):
                    read()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["heap", "draws", "transitions"])
def test_damage_to_a_file_without_a_checksum_is_refused(tmp_path, monkeypatch, place):
    monkeypatch.setattr("jbirl.io.netcdf.TRIAL_SECONDS", 3)
    data = (SAVED / "format_1" / "posterior.nc").read_bytes()
    with xr.open_datatree(SAVED / "format_1" / "posterior.nc") as tree:
        start, length = {
            # HDF5 never ends its walk through a heap of strings whose entries are zeroed.
            "heap": (data.index(b"GCOL") + 16, 4096),
            "draws": (data.index(tree["posterior/reward"].values.tobytes()), 4096),
            "transitions": (data.index(tree["world/transition_probability"].values.tobytes()), 8),
        }[place]
    (tmp_path / "posterior.nc").write_bytes(data[:start] + bytes(length) + data[start + length :])
    with pytest.raises(jb.InputError, match="damaged"):
        jb.load_run(tmp_path)


@pytest.mark.parametrize(
    "rows",
    [
        {"subject": ["Bo", "Al", "Al"], "episode": [1, 1, 1], "step": [0, 0, 1]},
        {"subject": ["Bo", "Al", "Al"], "count": [3, 1, 10**12]},
        {},
    ],
)
def test_episodes_and_subjects_are_saved(tmp_path, rows):
    pd.DataFrame({"state": ["deck", "quay", "deck"], "action": "sail", **rows}).to_csv(tmp_path / "d.csv", index=False)
    demos = jb.read_demonstrations(tmp_path / "d.csv", ferry())
    jb.save_run(dataclasses.replace(ferry_posterior(), problem=ferry_problem().with_demos(demos)), tmp_path)
    loaded = jb.load_run(tmp_path).problem.demos
    for field in ("counts", "n_episodes", "steps", "n_decisions", "subjects"):
        np.testing.assert_equal(getattr(loaded, field), getattr(demos, field))


def test_newer_damaged_and_missing_runs_are_refused(run, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("jbirl.io.runs.FORMAT_VERSION", 99)
        jb.save_run(ferry_posterior(), run, overwrite=True)
    with pytest.raises(jb.InputError, match=r"format version 99.*Upgrade"):
        jb.load_run(run)
    (run / "posterior.nc").write_bytes((run / "posterior.nc").read_bytes()[:5000])
    with pytest.raises(jb.InputError, match="damaged"):
        jb.load_run(run)
    with pytest.raises(jb.InputError, match="not a finished run"):
        jb.load_run(tmp_path)


def test_an_unconverged_run_is_marked_and_does_not_load_by_default(tmp_path):
    jb.save_run(fit(ferry_problem(), max_draws=10, allow_unconverged=True), tmp_path)
    assert "NOT CONVERGED" in (tmp_path / "summary.csv").read_text()
    with xr.open_dataset(tmp_path / "posterior.nc", group="posterior") as draws:
        assert draws.attrs["converged"] == 0
    with pytest.raises(jb.NotConvergedError):
        jb.load_run(tmp_path)
    assert not jb.load_run(tmp_path, allow_unconverged=True).converged


def test_a_custom_prior_loads_its_draws_alone(tmp_path):
    problem = ferry_problem(prior=dist.Normal(np.zeros(3), np.arange(1.0, 4)))
    jb.save_run(fit(problem), tmp_path)
    with pytest.raises(jb.InputError, match="pass its Problem again"):
        jb.mean_policy(jb.load_run(tmp_path))
    assert jb.load_run(tmp_path, problem).problem is problem
    with pytest.raises(jb.InputError, match="differs from this run's in the prior"):
        jb.load_run(tmp_path, ferry_problem())


def test_a_full_disk_leaves_the_earlier_run(run, monkeypatch):
    before = {file.name: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(jb.InputError, match="already holds a run"):
        jb.save_run(ferry_posterior(), run)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("jbirl.io.run_folder.write_table", full)
    with pytest.raises(OSError, match="No space"):
        jb.save_run(fit(ferry_problem(), max_draws=10, allow_unconverged=True), run, overwrite=True)
    assert {file.name: file.read_bytes() for file in run.iterdir()} == before


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("sampler", "lapse", "options", "stride"),
    [
        ("hmc", 0.0, {}, 1),
        ("hmc", 0.1, {}, 2),
        ("nuts", 0.0, {}, 5),
        ("policywalk", 0.0, {"draw_memory_mb": 0.08, "ess": 100}, 5),
    ],
)
def test_checkpoints_resume_to_the_unbroken_result(sampler, lapse, options, stride, tmp_path, monkeypatch):
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SHARE", np.inf)
    problem = ferry_problem(expert=jb.Boltzmann(2.0, lapse))
    if options:
        # More data slow the walk down until its draws outgrow the budget.
        problem = problem.with_demos(jb.Demonstrations.from_counts(ferry(), 30 * problem.demos.counts))
    run = functools.partial(fit, problem, jb.SAMPLERS[sampler], **options)
    checkpoints = []
    unbroken = run(on_checkpoint=checkpoints.append)
    assert any("window.state.point.theta" in checkpoint.arrays for checkpoint in checkpoints)
    assert ("scout" in checkpoints[0].counters.phases) == (lapse > 0)
    assert (checkpoints[-1].counters.thinning > 1) == bool(options)
    for checkpoint in checkpoints[::-stride]:
        jb.RunFolder(tmp_path, overwrite=True).write_checkpoint(checkpoint)
        np.testing.assert_array_equal(run(resume=jb.RunFolder(tmp_path, resume=True).checkpoint).draws, unbroken.draws)


@pytest.mark.slow
def test_resuming_keeps_the_coordinates_of_an_inferred_alpha(tmp_path, monkeypatch):
    expert = jb.Boltzmann("uniform:0.5,5")
    short = fit(ferry_problem(expert=expert), max_draws=20, allow_unconverged=True)
    jb.save_run(short, tmp_path / "run")
    expected = fit(short.problem, resume=short, max_draws=40, allow_unconverged=True)
    monkeypatch.setattr("jbirl.targets.coordinates.INFORMATION_A_CHOICE", 3.0)
    loaded = jb.load_run(tmp_path / "run", allow_unconverged=True)
    longer = fit(loaded.problem, resume=loaded, max_draws=40, allow_unconverged=True)
    np.testing.assert_array_equal(longer.draws, expected.draws)


def test_a_loaded_problem_orders_its_coordinates_as_the_original_did():
    problem = ferry_problem(prior={"quay": dist.Normal(5.0, 1.0), "shore": dist.Normal(5.0, 1.0)})
    loaded = problem_from(problem_groups(problem))
    assert loaded.fingerprint == problem.fingerprint
    np.testing.assert_array_equal(
        *(one.joint_prior.constrain(np.arange(3.0)[:, None]).values for one in (problem, loaded))
    )


def test_custom_models_that_look_alike_have_different_fingerprints():
    normal, laplace = (ferry_problem(prior=kind(0.0, 1.0).expand([3])) for kind in (dist.Normal, dist.Laplace))
    assert normal.fingerprint["prior"] != laplace.fingerprint["prior"]
    plain, folded = (ferry_problem(reward=jb.RewardFunction(f, "abc"), prior="normal:0,1") for f in (lambda x: x, abs))
    assert plain.fingerprint["reward model"] != folded.fingerprint["reward model"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: (ferry_problem(prior="normal:0,2"),), "the prior"),
        (lambda: (ferry_problem(expert=jb.Boltzmann(1.0)),), "the expert"),
        (lambda: (ferry_problem().with_demos(jb.Demonstrations.none(ferry())),), "the demonstrations"),
        (lambda: (ferry_problem(), jb.NUTS()), "the sampler"),
    ],
)
def test_resuming_something_else_is_refused(change, named):
    with pytest.raises(jb.InputError, match=f"cannot resume.*{named}"):
        fit(*change(), resume=ferry_posterior())


def test_a_written_checkpoint_is_not_kept_alive(tmp_path):
    checkpoint = dataclasses.replace(ferry_posterior().checkpoint, draws=ferry_posterior().draws.copy())
    draws = weakref.ref(checkpoint.draws)
    gc.disable()
    try:
        jb.RunFolder(tmp_path).write_checkpoint(checkpoint)
        del checkpoint
        assert draws() is None
    finally:
        gc.enable()
