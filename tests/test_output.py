"""No file of the user's is lost through the Python API."""

import concurrent.futures
import dataclasses
import shutil
from pathlib import Path

import pytest
from cases import ferry_posterior
from folders import contents

import jbirl as jb


def write(folder, text, **options):
    with jb.staged(folder, **options) as scratch:
        (scratch / "notes.txt").write_text(text)


def test_staged_replaces_its_own_files_and_sets_the_results_aside_for_others(tmp_path):
    write(tmp_path, "first")
    write(tmp_path, "second")
    assert (tmp_path / "notes.txt").read_text() == "second"
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jb.InputError, match=r"jbirl-new-1.*notes.txt.*overwrite=True"):
        write(tmp_path, "third")
    assert [(tmp_path / folder / "notes.txt").read_text() for folder in (".", "jbirl-new-1")] == ["mine", "third"]
    write(tmp_path, "fourth", overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "fourth"


def test_a_link_is_the_users_and_a_folder_is_never_replaced(tmp_path):
    write(tmp_path, "first")
    (tmp_path / "notes.txt").rename(tmp_path / "kept.txt")
    (tmp_path / "notes.txt").symlink_to("kept.txt")
    with pytest.raises(jb.InputError, match="did not write"):
        jb.OutputFolder(tmp_path, ["notes.txt"])
    write(tmp_path, "second", overwrite=True)
    assert (tmp_path / "kept.txt").read_text() == "first"
    (tmp_path / "values.csv").mkdir()
    with pytest.raises(jb.InputError, match="is a folder"):
        jb.OutputFolder(tmp_path, ["values.csv"], overwrite=True)


@pytest.mark.parametrize(("save", "name"), [(jb.save_run, "summary.csv"), (jb.save_figures, "intervals.png")])
def test_saving_replaces_only_when_told_and_deletes_nothing(tmp_path, save, name):
    others = [tmp_path / other for other in ("world.png", "traces.png", "checkpoint.nc")]
    for file in (tmp_path / name, *others):
        file.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(jb.InputError, match=name) as refusal:
        save(ferry_posterior(), tmp_path)
    assert (contents(tmp_path), " --" in str(refusal.value)) == (before, False)
    save(ferry_posterior(), tmp_path, overwrite=True)
    assert (tmp_path / name).read_bytes() != b"mine"
    assert [file.read_text() for file in others] == ["mine"] * 3


def test_a_folder_is_locked_until_its_run_is_saved(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        folder = jb.RunFolder(tmp_path)
        with pytest.raises(jb.InputError, match="in use"):
            other.submit(jb.RunFolder, tmp_path, overwrite=True).result()
        with folder.writing(ferry_posterior()):
            pass
        assert other.submit(jb.RunFolder, tmp_path, resume=True).result().checkpoint is not None


def test_of_two_fits_in_one_thread_neither_is_lost(tmp_path):
    folder = jb.RunFolder(tmp_path)
    jb.save_run(dataclasses.replace(ferry_posterior(), command="first"), tmp_path)
    with pytest.raises(FileExistsError), folder.writing(dataclasses.replace(ferry_posterior(), command="second")):
        pass
    assert [jb.load_run(tmp_path / name).command for name in (".", "jbirl-new-1")] == ["first", "second"]


def test_a_checkpoint_spares_a_file_that_took_its_place(tmp_path):
    folder = jb.RunFolder(tmp_path)
    folder.write_checkpoint(ferry_posterior().checkpoint)
    (tmp_path / "checkpoint.nc").write_text("mine")
    folder.write_checkpoint(ferry_posterior().checkpoint)
    with folder.writing(ferry_posterior()):
        pass
    assert (tmp_path / "checkpoint.nc").read_text() == "mine"


def test_a_folder_without_a_record_is_extended_and_its_files_are_kept(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "saved_runs" / "format_1", tmp_path / "run")
    before = (run / "summary.csv").read_bytes()
    with pytest.warns(jb.InputWarning, match="jbirl-old-1"), jb.RunFolder(run, resume=True).writing(jb.load_run(run)):
        pass
    assert jb.load_run(run).converged
    assert (run / "jbirl-old-1" / "summary.csv").read_bytes() == before


def test_an_edited_inferred_world_outlives_overwrite(tmp_path):
    with jb.staged(tmp_path) as scratch:
        (scratch / "inferred_world.csv").write_text("state,next_state\na,b\n")
    jb.RunFolder(tmp_path, overwrite=True, extras=["inferred_world.csv"]).close()
    (tmp_path / "inferred_world.csv").write_text("state,next_state\na,b\nb,a\n")
    with pytest.raises(jb.InputError, match=r"inferred_world.csv has been edited"):
        jb.RunFolder(tmp_path, overwrite=True, extras=["inferred_world.csv"])


def test_a_figure_in_another_format_goes_with_its_run(tmp_path):
    for suffix in ("png", "svg"):
        with jb.RunFolder(tmp_path, overwrite=True).writing(ferry_posterior()) as scratch:
            (scratch / f"intervals.{suffix}").write_text(suffix)
    assert [file.name for file in tmp_path.glob("intervals.*")] == ["intervals.svg"]
