"""Files as people save them give the clean file's result."""

import csv
import io

import numpy as np
import pytest
from cases import ferry
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.io import delimited

ROWS = [
    ["state", "action", "next_state", "probability"],
    ["café", "go", "NA", "0.25"],
    ["café", "go", "007", "0.75"],
    ["NA", "go", "café", "1"],
]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)


def assert_is_the_clean_world(path):
    mdp = jb.read_mdp(path, 0.5)
    assert (mdp.states, mdp.actions) == (("café", "NA", "007"), ("go",))
    assert mdp.to_dense()[:, 0].tolist() == [[0, 0.25, 0.75], [1, 0, 0], [0, 0, 0]]


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    decimal=st.sampled_from(".,"),
    order=st.permutations(range(4)),
    pad=st.sampled_from(["", " ", "\xa0"]),
    title=st.sampled_from([[], [["State, action; and so on"], []]]),
    gap=st.sampled_from([[], [[]] * 300, [[""] * 4]]),
    index=st.booleans(),
)
def test_any_mix_of_variants(tmp_path_factory, encoding, delimiter, ending, decimal, order, pad, title, gap, index):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    writer.writerows(title)
    for number, row in enumerate([["State", "ACTION", "Next State", "Probability"], *ROWS[1:]]):
        cells = [pad + row[at].replace(".", decimal) + pad for at in order]
        writer.writerows([[number or ""] * index + cells, *gap])
    path = tmp_path_factory.mktemp("variant") / "in.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert_is_the_clean_world(path)


def test_labels_and_row_numbers_carry_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CELLS", 5)
    (tmp_path / "in.csv").write_text(CLEAN, encoding="utf-8")
    assert_is_the_clean_world(tmp_path / "in.csv")
    for last, cause in [("x", "row 6: 'x'"), ("1,5", "row 6: there are more cells")]:
        (tmp_path / "in.csv").write_text(f"{CLEAN}\n007,go,NA,{last}\n", encoding="utf-8")
        with pytest.raises(jb.InputError, match=cause):
            jb.read_mdp(tmp_path / "in.csv", 0.5)


@pytest.mark.parametrize("last", ["東,go,西,1".encode("shift_jis"), "007,go,café,1".encode("cp1252")])
def test_bytes_that_are_not_utf8_are_refused(tmp_path, last):
    (tmp_path / "in.csv").write_bytes(CLEAN.encode("utf-8-sig") + last)
    with pytest.raises(jb.InputError, match="line 5: the text is not UTF-8"):
        jb.read_mdp(tmp_path / "in.csv", 0.5)


@given(st.permutations(CLEAN.splitlines(keepends=True)))
def test_no_order_of_the_lines_loses_a_row(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("sorted") / "in.csv"
    path.write_text("".join(lines), encoding="utf-8")
    if lines[0].startswith("state"):
        assert len(jb.read_mdp(path, 0.5).transitions.state) == 3
    else:
        with pytest.raises(jb.InputError, match="move the header to the top"):
            jb.read_mdp(path, 0.5)


def rewards(tmp_path, delimiter, cells):
    rows = [("state", "reward"), *zip(ferry().states, cells, strict=True)]
    with open(tmp_path / "in.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return jb.read_rewards(tmp_path / "in.csv", ferry())


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (",", ["1.234", "1e3", "−2"], [1.234, 1000, -2]),
        (",", ["1,234.5", "1,234,567", "80%"], [1234.5, 1234567, 0.8]),
        (";", ["1,234", "0,5", "3"], [1.234, 0.5, 3]),
        (";", ["1.234", "2.000,5", "3"], [1234, 2000.5, 3]),
        (",", ["1,234", "1,234,567", "1.234"], [1234, 1234567, 1.234]),
        (";", ["1.234,5", "1 234", "1,5E-3"], [1234.5, 1234, 0.0015]),
        (";", ["1.234", "0.5", "3"], [1.234, 0.5, 3]),
        ("\t", ["1,234", "0,125", "3"], [1.234, 0.125, 3]),
    ],
)
def test_numbers_that_have_one_reading(tmp_path, delimiter, cells, numbers):
    np.testing.assert_allclose(rewards(tmp_path, delimiter, cells), numbers, rtol=1e-15)


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (",", ["1,234", "2", "3"]),
        ("\t", ["1,234", "0.5", "3"]),
        (";", ["1.234", "0,5", "3"]),
        (";", ["1.234", "2", "3"]),
        (";", ["1,200", "950", "12,500"]),
        ("\t", ["1,200", "950", "12,500"]),
        ("\t", ["1.200", "950", "12.500"]),
    ],
)
def test_numbers_that_have_two_are_refused(tmp_path, delimiter, cells):
    with pytest.raises(jb.InputError, match=f"row 2: '{cells[0]}' in the column 'reward' is ambiguous"):
        rewards(tmp_path, delimiter, cells)
