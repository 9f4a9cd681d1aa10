"""Gets the model's estimates of rows from `dsconform emulate`."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rows import Row

# How the emulated driver words the error of a launch.
FAULTED = "the kernel faulted"
# A process reports only when it ends.
ROWS_PER_PROCESS = 24
CACHE_VARIABLES = ("TRITON_HOME", "TILELANG_CACHE_DIR", "DG_JIT_CACHE_DIR")


@dataclass(frozen=True)
class Estimated:
    """A row with its launches, as `estimates` lists them."""

    row: Row
    launches: list[dict[str, Any]]

    @property
    def seconds(self) -> float:
        # The sites of a row are alike, so only one is run.
        return self.row.shape.get("sites", 1) * sum(float(own["seconds"]) for own in self.launches)

    @property
    def limit(self) -> str:
        return str(max(self.launches, key=lambda own: own["seconds"])["limit"])


@dataclass(frozen=True)
class Skipped:
    row: Row
    reason: str


def launches_by_row(estimates: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Splits at the markers of `launch_rows.py`."""
    rows = []
    launches: list[dict[str, Any]] = []
    for estimate in estimates:
        if estimate["kernel"] == "row_ends":
            rows.append(launches)
        launches = [] if estimate["kernel"] in ("row_begins", "row_ends") else [*launches, estimate]
    return rows


def skip_reason(failure: str | None, faults: list[str]) -> str:
    """The report lists a fault once, however many rows met it, so a row that faulted gets all of its process's."""
    if failure is None:
        return "no launch got an estimate"
    if FAULTED not in failure:
        return failure
    found = [re.match(r"`([\w:]+).*?`: ([\w-]+): .*?`(?:@\S+ )?([\w.]+)", fault) for fault in faults]
    reasons = {f"the emulator faults in {own[1]} ({own[2]} at {own[3]})" for own in found if own}
    return "; ".join(sorted(reasons)) or failure


def estimate(dsconform: str, releases: Path, rows: list[Row]) -> list[Estimated | Skipped]:
    """Runs rows of one card and one release in one process."""
    release = releases / rows[0].release
    caches = {name: str(releases / "caches" / name) for name in CACHE_VARIABLES}
    # A release's folder may hold the Triton that it pins.
    environment = {**os.environ, **caches, "PYTHONPATH": str(release)}
    with tempfile.TemporaryDirectory() as folder:
        rows_file, failures_file = Path(folder, "rows.json"), Path(folder, "failures.json")
        rows_file.write_text(json.dumps([asdict(row) for row in rows]))
        program = [sys.executable, Path(__file__).with_name("launch_rows.py"), release, rows_file, failures_file]
        command = [dsconform, "emulate", "--card", rows[0].card, "--sample", "--json", "--", *map(str, program)]
        # A sampled run has no verdict, so its exit code says nothing.
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if not failures_file.exists():
            raise SystemExit(f"{run.stderr}\nthe rows of {release.name} on {rows[0].card} did not run to their end")
        failures = json.loads(failures_file.read_text())
    report = json.loads(run.stdout)
    if any(failure and FAULTED not in failure for failure in failures):
        print(run.stderr, file=sys.stderr)
    for finding in report["faults"] + report["gaps"]:
        print(f"{release.name} on {rows[0].card}: {finding}", file=sys.stderr)
    return [
        Estimated(row, launches) if launches and not failure else Skipped(row, skip_reason(failure, report["faults"]))
        for row, launches, failure in zip(rows, launches_by_row(report["estimates"]), failures, strict=True)
    ]


def by_process(rows: list[Row]) -> Iterator[list[Row]]:
    for setting in dict.fromkeys((row.card, row.release) for row in rows):
        alike = [row for row in rows if (row.card, row.release) == setting]
        for first in range(0, len(alike), ROWS_PER_PROCESS):
            yield alike[first : first + ROWS_PER_PROCESS]


def estimate_all(options: argparse.Namespace, rows: list[Row]) -> Iterator[Estimated | Skipped]:
    """Prints each result too. They come by card and release, and not in the order of `rows`."""
    for together in by_process(rows):
        for own in estimate(options.dsconform, options.releases.resolve(), together):
            row = own.row
            outcome = f"skipped: {own.reason}" if isinstance(own, Skipped) else f"{own.seconds * 1e6:.1f} ({own.limit})"
            times = f"measured {row.measured_seconds * 1e6:.1f} µs, estimated {outcome}"
            print(f"{row.kernel}/{row.card} {row.release} {row.shape_text}: {times}", flush=True)
            yield own


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that both evaluations have, and finds the program."""
    parser.add_argument("--releases", type=Path, default=Path(sys.prefix, "releases"), help="the unpacked packages")
    parser.add_argument("--output", type=Path, default=Path(__file__).resolve().parents[2] / "reports/results")
    options = parser.parse_args()
    options.dsconform = shutil.which(os.environ.get("DSCONFORM", "dsconform"))
    if options.dsconform is None:
        parser.error("set DSCONFORM to the program, or put `dsconform` on the path")
    if not options.releases.is_dir():
        parser.error(f"there is no {options.releases}; `.ci/upstream estimates` makes it")
    return options
