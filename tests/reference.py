"""Writes docs/reference.md from the docstrings of the public names: `uv run python tests/reference.py`."""

import inspect
from pathlib import Path

import jbirl as jb

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
# By the first of these that a name's module starts with.
SECTIONS = {
    ("mdp",): "Worlds and solvers",
    ("data",): "Data",
    ("model", "problem"): "Models",
    ("inference", "sampling", "posterior", "estimates"): "Inference",
    ("analysis",): "Checks, decisions and predictions",
    ("io",): "Files",
    ("plot",): "Figures",
    ("worlds",): "Example worlds",
    ("core",): "Errors and settings",
}
# Users write these, or are shown them, so their members are listed too.
INTERFACES = "Agent", "Evidence", "Prior", "World", "Situation", "Step", "Problem", "Posterior"


def is_short(default):
    return default is inspect.Parameter.empty or len(repr(default)) < 20


def call(name, member):
    try:
        signature = inspect.signature(member)
    except (TypeError, ValueError):
        return name
    shown = [
        one.replace(annotation=one.empty, default=one.default if is_short(one.default) else ...)
        for one in signature.parameters.values()
        if one.name not in ("self", "cls")
    ]
    return name + str(inspect.Signature(shown)).replace("Ellipsis", "...")


def summary(member):
    return " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())


def entry(name):
    member = getattr(jb, name)
    is_made_by_jbirl = name in ("World", "Situation", "Step", "Posterior")
    lines = [f"- `{name if is_made_by_jbirl else call(name, member)}`: {summary(member)}".removesuffix(": ")]
    for key, one in vars(member).items() if name in INTERFACES else ():
        if not key.startswith("_") and isinstance(one, property) | inspect.isfunction(one) and one.__doc__:
            lines.append(f"  - `.{call(key, one)}`: {summary(one)}")
    return "\n".join(lines)


def page():
    names = sorted((name for name in jb.__all__ if callable(getattr(jb, name))), key=str.lower)
    parts = ["# Reference\n\nThe public names, each with the start of its docstring. `help(jbirl.NAME)` has the rest."]
    for layers, title in SECTIONS.items():
        own = [name for name in names if getattr(jb, name).__module__.split(".")[1] in layers]
        parts.append(f"## {title}\n\n" + "\n".join(map(entry, own)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
