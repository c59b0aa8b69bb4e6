import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbirl as jb
from jbirl.analysis.expressions import Expression, Value

DRAWS = {"a": np.array([1.0, 2, 4]), "lambda": np.array([-1.0, 1, 3]), "sd(a)": np.array([0.5, 0.25, 2])}


def value(text):
    return Expression(text)(lambda name: Value(DRAWS[name]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-a^2 + 1e-1*`sd(a)`", [-0.95, -3.975, -15.8]),
        ("max(lambda, 0, a - 2) / abs(-2)", [0, 0.5, 1.5]),
        ("0 < lambda <= 1", [0, 1, 0]),
        ("exp(log(a)) - min(a, 2)", [0, 0, 2]),
    ],
)
def test_arithmetic(text, expected):
    np.testing.assert_allclose(value(text).draws, expected, atol=1e-12)


def test_only_a_denominator_that_crosses_0_leaves_no_mean():
    poles = [value(text).pole for text in ("lambda / a", "1 + a / (2 * lambda)", "lambda^-1", "a / lambda > 0")]
    assert poles == [None, "2*lambda", "lambda", None]
    assert [value(text).pole for text in ("a / abs(lambda)", "1 / abs(a)")] == ["abs(lambda)", None]
    assert value("1 / lambda^2").pole


@pytest.mark.parametrize(
    "text", ["a.real", "open('x')", "[a]", "a if a else a", "'a'", "a # b", "log(lambda)", "9^9^9"]
)
def test_all_else_is_refused(text):
    with pytest.raises(jb.InputError):
        value(text)


@given(st.text("a1e.()`,+-*/^<=_ ", max_size=12))
def test_any_text_gives_numbers_or_a_refusal(text):
    try:
        found = Expression(text)(lambda name: Value(DRAWS["a"]))
    except jb.InputError:
        return
    assert np.isfinite(found.draws).all()


def test_alternatives_are_parted_only_by_outer_commas():
    assert [one.text for one in Expression("2, min(a,3),`cor(a,b)`/2").alternatives()] == [
        "2",
        "min(a,3)",
        "`cor(a,b)`/2",
    ]
