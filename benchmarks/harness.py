"""Runs each measurement in a process of its own, on chosen cores, and keeps the results. Linux only."""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jbirl as jb
from benchmarks import tasks

# Some machines pin OpenBLAS to an older kernel, which would slow the baselines' dense solves.
IGNORED_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "XLA_FLAGS", "JAX_NUM_CPU_DEVICES", "JAX_PLATFORMS")
# A process starts with its parent's peak memory on record, so a small one stands between.
LAUNCHER = """
import os, resource, subprocess, sys
os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
status = subprocess.call(sys.argv[2:])
print("peak KiB:", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""

Row = dict[str, Any]


class Process(NamedTuple):
    seconds: float
    import_seconds: float
    peak_gb: float
    output: str

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


class MissingDataError(Exception):
    pass


@dataclass(eq=False)
class Bench:
    scratch: Path
    repeats: int
    beside: Path | None = None
    """Another checkout, on which each fit is timed too."""
    tables: dict[str, list[Row]] = field(default_factory=dict)

    def fresh_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def reference(self, name: str) -> Path:
        if "JBIRL_REFERENCE_DATA" not in os.environ:
            raise MissingDataError(f"{name} needs JBIRL_REFERENCE_DATA, the folder of reference tasks")
        return Path(os.environ["JBIRL_REFERENCE_DATA"]).absolute() / name

    def grid(self, name: str, size: int, decisions: int, **options: Any) -> Path:
        return tasks.write_task(self.fresh_folder() / name, *tasks.grid_problem(size, decisions, **options))

    def run(
        self, *arguments: object, cores: int | None = 1, cache: Path | None = None, checkout: Path | None = None
    ) -> Process:
        """Run a module, by default with an empty compilation cache. `cores=None` gives all cores, and any GPU."""
        environment = {name: value for name, value in os.environ.items() if name not in IGNORED_SETTINGS}
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache or self.fresh_folder())
        if cores is not None:
            environment["JAX_PLATFORMS"] = "cpu"
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        command = [sys.executable, "-S", "-c", LAUNCHER, allowed, sys.executable, "-X", "importtime", "-m"]
        start = time.perf_counter()
        done = subprocess.run(
            [*command, *map(str, arguments)], env=environment, cwd=checkout, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode not in (0, 3):
            raise RuntimeError(f"{arguments} failed:\n" + re.sub(r"import time:.*\n", "", done.stderr))
        imports = sum(map(int, re.findall(r"import time: +(\d+)", done.stderr))) / 1e6
        return Process(seconds, imports, int(done.stderr.split("peak KiB:")[-1]) * 1024 / 1e9, done.stdout)

    def job(self, name: str, *arguments: object, cores: int = 1) -> Process:
        """Call a function of `benchmarks.jobs`."""
        return self.run("benchmarks.jobs", name, json.dumps(arguments, default=str), cores=cores)

    @functools.cache  # noqa: B019 - a Bench lives as long as the process
    def fit(self, task: Path, *options: str, cores: int | None = 1, warm: bool = False, repeat: bool = True) -> Row:
        """`jbirl fit`: the run of median time among `repeats` seeds, which count only if all are right."""
        cache, rows = self.fresh_folder() if warm else None, []
        for seed in range(-warm, self.repeats if repeat else 1):
            out = self.fresh_folder()
            command = "jbirl", "fit", *tasks.fit_options(task, *options), f"--seed={abs(seed)}", f"--out={out}"
            process = self.run(*command, cores=cores, cache=cache)
            posterior = jb.load_run(out, allow_unconverged=True)
            label = " ".join([task.name, *options]) + ", from the cache" * warm
            row = _split(label, cores, process, posterior.seconds, posterior.diagnostics)
            # A reference is for the task's own model.
            is_own = not any(option.startswith(("--prior", "--alpha")) for option in options)
            summary = posterior.summary()
            agrees = tasks.agrees(task, *summary[["mean", "sd", "ess_bulk"]].to_numpy().T) if is_own else None
            row |= {"converged": posterior.converged, "agrees": agrees}
            rows.append(row | {"coverage": tasks.coverage(task, posterior), "folder": out})
            print(f"  seed {seed}: {process.seconds:.1f} s", flush=True)
            rows[-1]["population ESS/s"] = summary["ess_bulk"].min() / posterior.seconds["sampling"]
            if self.beside is not None and not warm:
                other = self.run(*command[:-1], f"--out={self.fresh_folder()}", cores=cores, checkout=self.beside)
                self.record("beside", {"run": label, "seconds": process.seconds, "the other's": other.seconds})
        rows = sorted(rows[warm:], key=lambda row: row["total"])
        median = rows[len(rows) // 2] | {"counts": all(row["converged"] and row["agrees"] is not False for row in rows)}
        self.record(
            "runs",
            {name: value for name, value in median.items() if name not in ("folder", "counts", "population ESS/s")},
        )
        return median

    @functools.cache  # noqa: B019 - a Bench lives as long as the process
    def plain_nuts(self, task: Path) -> Row:
        """On grid10, which most targets are measured against, the run of median ESS a second among `repeats` seeds."""
        file, rows = self.fresh_folder() / "draws.npy", []
        for seed in range(self.repeats if task.name == "grid10" else 1):
            process = self.run("benchmarks.plain_nuts", task, file, seed)
            process = process._replace(seconds=process.seconds - process.result["uncharged"])
            draws = np.load(file)
            found = jb.diagnose(draws)
            row = _split(f"{task.name}, plain NUTS", 1, process, process.result["seconds"], found)
            agrees = tasks.agrees(task, draws.mean((0, 1)), draws.std((0, 1)), found.ess_bulk)
            rows.append(row | {"converged": found.shortfall(400) <= 1, "agrees": agrees})
        median = sorted(rows, key=lambda row: row["ESS/s"])[len(rows) // 2]
        self.record("runs", median)
        return median

    @property
    def unit(self) -> float:
        """U: plain NUTS's whole time on grid10, in seconds."""
        return self.plain_nuts(self.reference("grid10"))["total"]

    def within(self, work: str, process: Process, most: float, memory: float | None = None, counts: Any = True) -> None:
        """Targets for the time in U, and for the peak in GB."""
        self.target(f"{work}: time in U", process.seconds / self.unit, high=most, counts=bool(counts))
        if memory is not None:
            self.target(f"{work}: peak GB", process.peak_gb, high=memory, counts=bool(counts))

    def fit_within(self, fit: Row, most: float, memory: float | None = None) -> None:
        self.within(fit["run"], Process(fit["total"], 0, fit["peak GB"], ""), most, memory, fit["counts"])

    def fit_with(self, *options: str) -> tuple[Process, jb.Posterior]:
        """One `jbirl fit`, of no task's folder."""
        process = self.run("jbirl", "fit", *options, f"--out={(out := self.fresh_folder())}")
        return process, jb.load_run(out, allow_unconverged=True)

    def target(
        self, work: str, value: float, low: float = -np.inf, high: float = np.inf, *, counts: bool = True
    ) -> None:
        wanted = f"≥ {low:g}" if high == np.inf else f"≤ {high:.3g}" if low == -np.inf else f"{low:g} to {high:g}"
        verdict = "did not converge or agree" if not counts else "met" if low <= value <= high else "missed"
        self.record("targets", {"work": work, "measured": value, "target": wanted, "verdict": verdict})

    def record(self, table: str, row: Row) -> None:
        self.tables.setdefault(table, []).append(row)
        print(", ".join(f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items()), flush=True)


def _split(label: str, cores: int | None, process: Process, seconds: dict[str, float], found: jb.Diagnostics) -> Row:
    phases = {
        "import": process.import_seconds,
        **{name: seconds[name] for name in ("compilation", "warm-up", "sampling")},
    }
    ess = float(found.ess_bulk.min())
    return {
        "run": label,
        "cores": cores or "all",
        **phases,
        "diagnostics, input, output": process.seconds - sum(phases.values()),
        "total": process.seconds,
        "peak GB": process.peak_gb,
        "ESS": ess,
        "R-hat": float(found.r_hat.max()),
        "ESS/s": ess / process.seconds,
        "ESS/s sampling": ess / seconds["sampling"],
    }
