"""Rebuilds emulator/tests/corpus: all of it, or the cases whose names contain one of the arguments."""

import shutil
import sys
from pathlib import Path

from oracle.cases import all_cases
from oracle.folder import write_case

_CORPUS = Path(__file__).resolve().parents[1] / "tests" / "corpus"


def main(patterns: list[str]) -> None:
    cases = all_cases()
    chosen = [case for case in cases if not patterns or any(pattern in case.name for pattern in patterns)]
    if not chosen:
        sys.exit(f"error: no case's name contains any of {patterns}")
    for case in chosen:
        print(case.name, flush=True)
        write_case(case, _CORPUS / case.name)
    for folder in set(_CORPUS.iterdir()) - {_CORPUS / case.name for case in cases}:
        print(f"{folder.name}: no such case, so removed")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(sys.argv[1:])
