"""Which folders may import which."""

import ast
import graphlib
from pathlib import Path

import jbirl

ROOT = Path(jbirl.__file__).parent
# Each may import only from those before it. A module at the top counts as a folder.
LAYERS = [
    *("core", "mdp", "data", "inference", "model", "targets", "fast", "paths", "problem"),
    *("posterior", "sampling", "estimates", "io", "analysis", "plot", "worlds", "cli"),
]


def imports():
    """Pairs of modules, with those that are imported late or only for their types."""
    for file in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jbirl"):
                for name in node.names:
                    whole = ROOT.joinpath(*node.module.split(".")[1:], name.name)
                    other = whole if whole.with_suffix(".py").exists() or whole.is_dir() else whole.parent
                    yield file.relative_to(ROOT).with_suffix("").parts, other.relative_to(ROOT).parts


IMPORTS = [(own, other) for own, other in imports() if not own[0].startswith("__")]


def test_imports_point_one_way():
    assert [pair for pair in IMPORTS if LAYERS.index(pair[1][0]) > LAYERS.index(pair[0][0])] == []


def test_inference_knows_no_model():
    assert {other[0] for own, other in IMPORTS if own[0] == "inference"} == {"core", "inference"}


def test_the_command_line_uses_public_names_alone():
    assert {other[0] for own, other in IMPORTS if own[0] == "cli"} == {"cli"}


def test_no_folders_import_each_other_in_a_circle():
    """Within a folder, each subfolder counts as one of its modules."""
    order = graphlib.TopologicalSorter()
    for own, other in IMPORTS:
        depth = next((at for at, pair in enumerate(zip(own, other, strict=False)) if pair[0] != pair[1]), None)
        if depth is not None and (len(own) > depth + 1 or len(other) > depth + 1):
            order.add(own[: depth + 1], other[: depth + 1])
    assert len(list(order.static_order())) > len(LAYERS)
