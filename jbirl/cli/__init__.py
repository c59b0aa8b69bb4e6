"""The `jbirl` command: options and messages over the public API."""

from __future__ import annotations

import gc
import io
import sys
import warnings
from typing import Annotated, Any

import typer

import jbirl as jb
from jbirl.cli.analyse import ask, decide, report
from jbirl.cli.compare import compare
from jbirl.cli.demo import demo
from jbirl.cli.estimate import estimate
from jbirl.cli.evaluate import evaluate
from jbirl.cli.explain import explain
from jbirl.cli.fit import fit
from jbirl.cli.grouping import GroupedHelp
from jbirl.cli.options import BAD_INPUT
from jbirl.cli.predict import derive, predict
from jbirl.cli.simulate import simulate
from jbirl.cli.solve import solve

app = typer.Typer(
    help="Bayesian inverse reinforcement learning: the posterior over the reward behind observed behaviour.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo, fit, estimate, solve, evaluate, explain, compare, derive, predict, decide, ask, simulate, report):
    app.command(cls=GroupedHelp)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jbirl {jb.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None: ...


def _print_input_warnings() -> None:
    """As plain lines among those that say what was read."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, jb.InputWarning):
            print(f"Note: {message}")
        else:
            show_others(message, category, *place, **more)

    warnings.simplefilter("always", jb.InputWarning)
    warnings.showwarning = show  # type: ignore[assignment]


def main() -> None:
    # Imports and tracing make millions of lasting objects, which the default collector would scan again and again.
    gc.set_threshold(200_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _print_input_warnings()
    try:
        with jb.options_as_flags():
            app(prog_name="jbirl")
    except OSError as error:
        if isinstance(error, jb.InputError):
            sys.exit(f"Error: {error}")
        sys.exit(f"Error: could not write ({error}). Earlier results are untouched, and a fit can go on with --resume.")
    except jb.InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    finally:
        gc.freeze()
