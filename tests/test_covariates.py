"""Whether a covariate has a slope or makes groups."""

import re
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbirl as jb
from jbirl.core.labels import Labels
from jbirl.io.netcdf import read_groups, write_groups

NAMES = Labels("abcdef")


def refused(message):
    return pytest.raises(jb.InputError, match=re.escape(message))


@pytest.fixture(params=["python", "frame", "csv", "xlsx", "parquet"])
def make(request, tmp_path):
    """The covariate `x`, by each way in."""

    def covariates(values, **kinds):
        names = "abcdefghijkl"[: len(values)]
        if request.param == "python":
            return jb.Covariates(names, {"x": values}, **kinds)
        frame, path = pd.DataFrame({"subject": list(names), "x": values}), tmp_path / f"in.{request.param}"
        if request.param != "frame":
            getattr(frame, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=False)
        return jb.read_subjects(frame if request.param == "frame" else path, **kinds)

    return covariates


def assert_is_slope(covariates, values):
    design = covariates.design(NAMES)
    assert design.names == ["x"]
    np.testing.assert_allclose(design.values[:6, 0], (values - np.mean(values)) / np.std(values, ddof=1))


@pytest.mark.parametrize("codes", [[1, 2, 3], [0, 1, 2], [1.0, 2.0, 4.0], [1, 2, 99]])
def test_codes_must_be_named_as_groups_or_amounts(make, codes):
    with refused('Pass factor="x" to compare the groups, or numeric="x" for one slope'):
        make(codes * 2)
    design = make(codes * 2, factor="x").design(NAMES)
    assert design.names == [f"x[{code:.0f}]" for code in codes[1:]]
    assert design.values.tolist() == [[0, 0], [1, 0], [0, 1]] * 2
    assert_is_slope(make(codes * 2, numeric=["x"]), codes * 2)


def test_a_row_of_means_does_not_hide_codes(make):
    with refused("has the values 1, 2, 3, which may be groups"):
        make([1, 2, 3, 1, 2, 2, 1.83]).design(NAMES)


@pytest.mark.parametrize(
    "values", [[0, 1] * 3, [20, 30, 40] * 2, [0, 0.5, 1] * 2, [0, 50, 100] * 2, [1, 2, 3, 4, 5, 6]]
)
def test_other_numbers_have_a_slope(make, values):
    assert_is_slope(make(values), values)


@pytest.mark.parametrize(
    "levels", [["01", "02"], ["01", "02", "03"], ["18-25", "26-40", "41+"], ["1st", "2nd", "3rd"], ["g1", "g2", "g3"]]
)
def test_codes_in_text_make_groups(make, levels):
    assert make((levels * 3)[:6]).design(NAMES).names == [f"x[{level}]" for level in levels[1:]]


@pytest.mark.parametrize("form", ["{}y", "{} years", "${}", "19{}-01-02"])
def test_amounts_in_text_make_no_groups_unasked(make, form):
    values = [form.format(age) for age in (23, 31, 45, 23, 31, 45)]
    with refused(f"{values[0]!r} looks like an amount"):
        make(values)
    with refused("is not a number"):
        make(values, numeric="x")
    assert len(make(values, factor="x").design(NAMES).names) == 2


def test_a_level_spelt_two_ways_is_one_or_refused(make):
    with refused("'Old' is ambiguous beside 'old'"):
        make(["old", "young", "Old", "old", "young", "young"])
    assert make(["old", "young", "old\u200e", "old ", "young", "young"]).design(NAMES).names == ["x[young]"]


@pytest.mark.parametrize("values", [[20, 30, 25, 41, 33, 28], ["old", "young"] * 3])
@pytest.mark.parametrize("empty", [None, "NA"])
def test_only_fitted_subjects_need_a_value(make, values, empty):
    cells = [*values, None if isinstance(values[0], int) else empty]
    assert np.isnan(make(cells).design(NAMES).values[:, 0]).tolist() == [False] * 6 + [True]
    with refused("the covariate 'x' is empty for subject 'g'"):
        make(cells).design(Labels("abcdefg"))


def test_a_category_keeps_its_order(tmp_path):
    dose = pd.Categorical(["high", "low", "mid"] * 2, ["none", "low", "mid", "high"])
    frame = pd.DataFrame({"subject": NAMES, "dose": dose, "site": pd.Categorical([20, 20, 10, 10, 10, 20])})
    frame.to_parquet(tmp_path / "in.parquet")
    direct = jb.Covariates(frame["subject"], frame[["dose", "site"]])
    for covariates in (direct, jb.read_subjects(frame), jb.read_subjects(tmp_path / "in.parquet")):
        design = covariates.design(NAMES)
        assert design.names == ["dose[mid]", "dose[high]", "site[20]"]
        assert design.values[:3].tolist() == [[0, 1, 1], [0, 0, 1], [1, 0, 0]]
    assert jb.read_subjects(frame, numeric="site").design(NAMES).names[-1] == "site"


def test_ages_have_a_slope_in_any_container():
    ages = [20, 30, 20, 41, 33, 30]
    labelled = pd.Series(ages, list(NAMES))[::-1]
    for values in (jnp.array(ages), list(jnp.array(ages)), list(map(Decimal, ages)), labelled, labelled.to_dict()):
        assert_is_slope(jb.Covariates(NAMES, {"x": values}), ages)
    with refused("one value for each subject"):
        jb.Covariates(NAMES, {"x": np.array(ages)[:, None]})


def test_kinds_must_name_a_covariate_once(make):
    with refused("factor=\"y\": unknown covariate 'y'"):
        make([1, 2], factor="y")
    with refused("clash"):
        make([1, 2], factor="x", numeric="x")


def test_saved_covariates_keep_their_kinds_and_levels(tmp_path):
    columns = {
        "group": [1, 2, 3, 1, 2, 3, None],
        "rank": [1, 1, 2, 2, 3, 3, None],
        "dose": pd.Categorical(["high", "low", "low", "low", "high", "low", None], ["low", "high"]),
    }
    covariates = jb.Covariates("abcdefg", columns, factor="group", numeric="rank")
    write_groups(tmp_path / "run.nc", {"": covariates.to_dataset().assign_attrs(format_version=1)})
    saved = read_groups(tmp_path / "run.nc", 1)[""]
    design = jb.Covariates.from_dataset(saved).design(NAMES)
    assert design.names == ["group[2]", "group[3]", "rank", "dose[high]"]
    np.testing.assert_array_equal(design.values, covariates.design(NAMES).values)
    # Runs from before categories had an order have no such entry.
    del saved.attrs["levels"]
    assert jb.Covariates.from_dataset(saved).design(NAMES).names == ["group[2]", "group[3]", "rank", "dose[low]"]


@pytest.mark.slow
@pytest.mark.long
def test_groups_coded_as_numbers_show_their_effect_and_reopen(command, tmp_path):
    """The second group takes `a` at log odds of 2, and the others at 0."""
    taken = {f"é{at}": 176 if at % 3 == 1 else 100 for at in range(18)}
    files = {
        "t": "state,action,next_state,probability\ns,a,end,1\ns,b,end,1\n",
        "f": "state,action,x\ns,a,1\ns,b,0\n",
        "d": "subject,state,action,count\n"
        + "".join(f"{who},s,a,{n}\n{who},s,b,{200 - n}\n" for who, n in taken.items()),
        "s": "subject,group\n" + "".join(f"{who},{at % 3 + 1}\n" for at, who in enumerate(taken)),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="cp1252")
    fit = "fit --transitions t --features f --demos d --subjects s --discount 0.9 --prior normal:0,2 --out run"
    for options, advice in [("", "--encoding NAME"), ("--encoding cp1252", "--factor group")]:
        status, printed = command(f"{fit} {options}")
        assert (status, advice in printed, (tmp_path / "run").exists()) == (2, True, False)
    assert command(f"{fit} --encoding cp1252 --factor group")[0] == 0
    means = pd.read_csv(tmp_path / "run/summary.csv", index_col="parameter")["mean"]
    np.testing.assert_allclose(means[["x:group[2]", "x:group[3]"]], [np.log(176 / 24), 0], atol=0.05)
    problem = jb.load_run(tmp_path / "run").problem
    assert problem.covariates.levels("group", problem.subjects) == ["1", "2", "3"]
