"""Measures how often the time model puts two kernels for one problem in the order of their public measurements.

`.ci/upstream ranking` installs what this needs and runs it. The program is `$DSCONFORM`, or `dsconform` on the path.
"""

import argparse
import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from emulation import Estimated, Skipped, estimate_all, parse_options
from pairs import Pair, chosen_pairs
from rows import SOURCE, Row

# The default threshold of `dsconform bench --against`.
CLOSE_RATIO = 1.05
SIDES = ("faster", "slower")
COLUMNS = [
    *("kernel", "card", "shape", *SIDES),
    *(f"{side}_{figure}" for figure in ("measured_seconds", "estimated_seconds", "limit") for side in SIDES),
    *("order", "source"),
]


@dataclass(frozen=True)
class Ranked:
    pair: Pair
    # Of the faster row, and then of the slower.
    results: tuple[Estimated | Skipped, Estimated | Skipped]

    @property
    def is_close(self) -> bool:
        """Whether the model sees little difference."""
        seconds = [own.seconds for own in self.results if isinstance(own, Estimated)]
        return max(seconds) <= CLOSE_RATIO * min(seconds)

    @property
    def order(self) -> str:
        """`right`, `wrong`, which a tie is too, or `skipped` with the reason."""
        faster, slower = self.results
        if isinstance(faster, Estimated) and isinstance(slower, Estimated):
            return "right" if faster.seconds < slower.seconds else "wrong"
        reasons = [f"{own.row.release}: {own.reason}" for own in self.results if isinstance(own, Skipped)]
        return f"skipped: {'; '.join(reasons)}"


def key(row: Row) -> tuple[str, str, str]:
    return row.kernel, row.release, row.shape_text


def write_table(ranked: list[Ranked], path: Path) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for own in ranked:
            rows = own.pair.faster, own.pair.slower
            problem = rows[0].kernel, rows[0].card, rows[0].shape_text
            measured = [f"{row.measured_seconds:.4e}" for row in rows]
            estimated = [f"{side.seconds:.4e}" if isinstance(side, Estimated) else "" for side in own.results]
            limits = [side.limit if isinstance(side, Estimated) else "" for side in own.results]
            table.writerow(
                [*problem, *(row.release for row in rows), *measured, *estimated, *limits, own.order, SOURCE]
            )


def usual_winners(pairs: list[Pair]) -> dict[frozenset[str], str]:
    """Of each two releases, the one that wins more of their pairs."""
    wins = Counter((pair.releases, pair.faster.release) for pair in pairs)
    most_last = sorted(wins, key=lambda own: (wins[own], own[1]))
    return dict(most_last)


def print_shares(ranked: list[Ranked]) -> None:
    groups = {"all": ranked}
    for own in ranked:
        groups.setdefault("{} beats {}, {}".format(*own.pair.group), []).append(own)
    for own in sorted(ranked, key=lambda own: own.is_close):
        groups.setdefault(f"estimates {'within' if own.is_close else 'beyond'} {CLOSE_RATIO - 1:.0%}", []).append(own)
    winners = usual_winners([own.pair for own in ranked])
    print("Pairs in the right order, by the model and by always picking the release that usually wins")
    print(f"{'':48}{'pairs':>6}{'layers':>8}{'model':>12}{'usual winner':>14}")
    for name, group in groups.items():
        # Pairs that differ only in their tokens are nearly duplicates.
        layers = len({(own.pair.faster.kernel, *list(own.pair.faster.shape.values())[1:]) for own in group})
        model = sum(own.order == "right" for own in group)
        usual = sum(own.pair.faster.release == winners[own.pair.releases] for own in group)
        print(f"{name:48}{len(group):6}{layers:8}{model:5}{model / len(group):7.1%}{usual:7}{usual / len(group):7.1%}")


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    pairs = chosen_pairs(options.releases)
    rows = {key(row): row for pair in pairs for row in (pair.faster, pair.slower)}
    results = {key(own.row): own for own in estimate_all(options, list(rows.values()))}
    ranked = [Ranked(pair, (results[key(pair.faster)], results[key(pair.slower)])) for pair in pairs]
    ran = [own for own in ranked if not own.order.startswith("skipped")]
    print(f"\n{len(ran)} pairs ran, and {len(ranked) - len(ran)} were skipped.")
    if not ran:
        raise SystemExit(1)
    print_shares(ran)
    options.output.mkdir(parents=True, exist_ok=True)
    write_table(ranked, options.output / "estimate-ranking.csv")


if __name__ == "__main__":
    main()
