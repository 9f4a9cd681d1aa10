"""Measures the time model's error on public measurements, beside that of a plain roofline.

`.ci/upstream estimates` installs what this needs and runs it. The program is `$DSCONFORM`, or `dsconform` on the path.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import median

from emulation import Estimated, Skipped, estimate_all, parse_options
from plot import draw
from rows import CARDS, SOURCE, chosen_rows

COLUMNS = ["kernel", "card", "shape", "measured_seconds", "estimated_seconds", "roofline_seconds", "limit", "source"]


def write_table(results: list[Estimated | Skipped], path: Path) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for own in results:
            row = own.row
            if isinstance(own, Estimated):
                seconds, limit = f"{own.seconds:.4e}", own.limit
            else:
                seconds, limit = "", f"skipped: {own.reason}"
            times = f"{row.measured_seconds:.4e}", seconds, f"{row.roofline_seconds:.4e}"
            table.writerow([row.kernel, row.card, row.shape_text, *times, limit, f"{SOURCE}: {row.release}"])


def print_errors(results: list[Estimated]) -> None:
    groups = {"all": results}
    for kernel in sorted({own.row.kernel for own in results}):
        groups[kernel] = [own for own in results if own.row.kernel == kernel]
    for card in CARDS:
        groups[card] = [own for own in results if own.row.card == card]
    print("Median absolute relative error, and the model's median signed error")
    print(f"{'':16}{'rows':>5}{'model':>9}{'roofline':>10}{'signed':>9}")
    for name, group in groups.items():
        if group:
            errors = [own.seconds / own.row.measured_seconds - 1 for own in group]
            roofline = median(abs(own.row.roofline_seconds / own.row.measured_seconds - 1) for own in group)
            print(f"{name:16}{len(group):5}{median(map(abs, errors)):9.1%}{roofline:10.1%}{median(errors):+9.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run rows whose `KERNEL/CARD` contains this, and keep the outputs")
    parser.add_argument("--launches", type=Path, help="also write each launch's estimate to this JSON file")
    options = parse_options(parser)
    rows = [row for row in chosen_rows(options.releases) if options.only in f"{row.kernel}/{row.card}"]
    if not rows:
        parser.error(f"no `KERNEL/CARD` contains `{options.only}`")

    results = list(estimate_all(options, rows))
    estimated = [own for own in results if isinstance(own, Estimated)]
    print(f"\n{len(estimated)} rows ran, and {len(results) - len(estimated)} were skipped.")
    if not estimated:
        raise SystemExit(1)
    print_errors(estimated)
    if options.launches:
        launches = {f"{own.row.kernel}/{own.row.card} {own.row.shape_text}": own.launches for own in estimated}
        options.launches.write_text(json.dumps(launches, indent=1))
    if not options.only:
        options.output.mkdir(parents=True, exist_ok=True)
        write_table(results, options.output / "estimate-errors.csv")
        draw(estimated, options.output / "estimate-errors.svg")


if __name__ == "__main__":
    main()
