"""Arithmetic on named draws. An expression is parsed and walked, and never run as code."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jbirl.core.errors import InputError

LONGEST = 2000
ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
COMPARISONS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
OF_ONE: dict[str, Any] = {"exp": np.exp, "log": np.log, "abs": np.abs}
OF_SEVERAL: dict[str, Any] = {"min": np.minimum, "max": np.maximum}
ALLOWED = (
    "it may have numbers, names, + - * / ^, comparisons, exp, log, abs, min and max, "
    "and other names than plain words go in backticks, as in `sd(points)`"
)
# Numbers are matched too, so that the e of 1e-3 is not taken for a name.
_TOKEN = re.compile(r"`([^`]*)`|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|([^\W\d]\w*)(\s*\()?|\^")


class Value(NamedTuple):
    draws: Any
    """An array, or one number."""
    pole: str | None = None
    """A denominator whose draws cross 0, if there is one. The value then has no mean."""


class Expression:
    def __init__(self, text: str) -> None:
        self.text, self._names = text.strip(), list[str]()
        if len(text) > LONGEST:
            raise InputError(f"an expression may have {LONGEST:,} characters, and one has {len(text):,}")
        self._source = " ".join(_TOKEN.sub(self._in_python, self.text).split())
        try:
            self._tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._unreadable() from None
        if "#" in self._source:
            raise self._unreadable()

    def alternatives(self) -> list[Expression]:
        """Those of `A,B,C`, or this one alone."""
        if not isinstance(self._tree, ast.Tuple):
            return [self]
        return [Expression(self._text_of(part)) for part in self._tree.elts]

    def __call__(self, named: Callable[[str], Value]) -> Value:
        """`named` gives the value of a name, or refuses it."""
        try:
            with np.errstate(all="ignore"):
                value = self._value(self._tree, named)
        except (RecursionError, OverflowError):
            raise self._unreadable() from None
        if share := np.mean(~np.isfinite(value.draws)):
            where = f" in {100 * share:.3g}% of the draws" * bool(np.ndim(value.draws))
            raise InputError(f"{self.text!r} is not a finite number{where}")
        return value

    def _value(self, node: ast.expr, named: Callable[[str], Value]) -> Value:
        def of(*nodes: ast.expr) -> tuple[list[Any], str | None]:
            values = [self._value(one, named) for one in nodes]
            return [one.draws for one in values], next(filter(None, (one.pole for one in values)), None)

        match node:
            case ast.Constant(value=int() | float() as number):
                return Value(np.float64(number))
            case ast.Name(id=placeholder) if re.fullmatch(r"_\d+", placeholder):
                return named(self._names[int(placeholder[1:])])
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                (draws,), pole = of(operand)
                return Value(-draws if isinstance(sign, ast.USub) else draws, pole)
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in ARITHMETIC:
                (one, other), pole = of(left, right)
                if isinstance(operator, ast.Div) and self._vanishes(right, named):
                    pole = self._text_of(right)
                elif isinstance(operator, ast.Pow) and np.any(other < 0) and self._vanishes(left, named):
                    pole = self._text_of(left)
                return Value(ARITHMETIC[type(operator)](one, other), pole)
            case ast.Compare(left=left, ops=tests, comparators=others) if {*map(type, tests)} <= COMPARISONS.keys():
                sides = of(left, *others)[0]
                holds = (COMPARISONS[type(test)](*sides[at : at + 2]) for at, test in enumerate(tests))
                is_undefined = functools.reduce(np.logical_or, map(np.isnan, sides))
                return Value(np.where(is_undefined, np.nan, functools.reduce(np.logical_and, holds)))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in OF_ONE:
                (draws,), pole = of(argument)
                return Value(OF_ONE[name](draws), pole)
            case ast.Call(func=ast.Name(id=name), args=[_, _, *_] as arguments, keywords=[]) if name in OF_SEVERAL:
                several, pole = of(*arguments)
                return Value(functools.reduce(OF_SEVERAL[name], several), pole)
        raise self._unreadable()

    def _vanishes(self, node: ast.expr, named: Callable[[str], Value]) -> bool:
        """Whether its draws pass through 0, which an absolute value or a power would hide."""
        match node:
            case ast.Call(func=ast.Name(id="abs"), args=[inner]) | ast.BinOp(inner, ast.Pow(), ast.Constant()):
                return self._vanishes(inner, named)
        draws = self._value(node, named).draws
        return bool(np.min(draws) <= 0 <= np.max(draws))

    def _in_python(self, token: re.Match[str]) -> str:
        """Each name becomes a placeholder, so that `lambda` is as good a name as any."""
        quoted, word, call = token.groups()
        if call and word not in OF_ONE | OF_SEVERAL:
            raise InputError(f"{self.text!r}: unknown function {word!r}; {ALLOWED}")
        if call or (quoted is None and word is None):
            return token[0].replace("^", "**")
        self._names.append(word or quoted)
        return f" _{len(self._names) - 1} "

    def _text_of(self, node: ast.expr) -> str:
        def spelt(placeholder: re.Match[str]) -> str:
            return name if (name := self._names[int(placeholder[1])]).isidentifier() else f"`{name}`"

        return re.sub(r"_(\d+)", spelt, (ast.get_source_segment(self._source, node) or "").replace(" ", ""))

    def _unreadable(self) -> InputError:
        return InputError(f"cannot read the expression {self.text!r}: {ALLOWED}")
