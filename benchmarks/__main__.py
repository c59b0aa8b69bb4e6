"""Run the benchmarks beside their baselines. Run nothing else on the machine meanwhile."""

from __future__ import annotations

import argparse
import compileall
import tempfile
from pathlib import Path

import jax

import jbirl
from benchmarks.harness import Bench, MissingDataError
from benchmarks.output import write_results
from benchmarks.suites import SUITES, USUAL


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, help="by default, all but `hardest` and `device`")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each short fit; the median counts")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"), metavar="DIR")
    parser.add_argument("--beside", type=Path, metavar="DIR", help="another checkout, to time the same fits on")
    options = parser.parse_args()
    # This process only prepares tasks, and must leave a GPU's memory to those that it measures.
    jax.config.update("jax_platforms", "cpu")
    # As an install leaves it, even where Python is told to write no bytecode.
    compileall.compile_dir(Path(jbirl.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.repeats, options.beside)
        for suite in [SUITES[name] for name in options.only] if options.only else USUAL:
            print(f"\n{suite.__name__}", flush=True)
            try:
                suite(bench)
            except MissingDataError as error:
                print(f"Skipped: {error}.")
            write_results(bench.tables, options.out)
    print(f"\nWrote {options.out / 'benchmarks.md'}")


if __name__ == "__main__":
    main()
