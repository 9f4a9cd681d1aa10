"""The program that runs on the emulated GPU: `launch_rows.py RELEASE ROWS.json FAILURES.json`.

An empty kernel before and after each row's launches tells them from those of its set-up and of other rows.
"""

import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import launch_attention
import launch_mhc
import launch_moe
import launch_vllm_moe
import torch
import triton
from rows import Row


def prepare_gemms(release: Path, row: Row) -> Callable[[], object]:
    if row.release.startswith("vllm"):
        return launch_vllm_moe.prepare(release, row)
    return launch_moe.prepare(release, row, only_gemms=True)


FAMILIES: dict[str, Callable[[Path, Row], Callable[[], object]]] = {
    "decode": launch_attention.prepare,
    "gemms": prepare_gemms,
    "mhc": launch_mhc.prepare,
    "moe": launch_moe.prepare,
}


@triton.jit
def row_begins() -> None:
    pass


@triton.jit
def row_ends() -> None:
    pass


def failure_of(release: Path, row: Row) -> str | None:
    try:
        launch = FAMILIES[row.kernel.partition("-")[0]](release, row)
        row_begins[(1,)]()
        launch()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    finally:
        row_ends[(1,)]()
    return None


if __name__ == "__main__":
    release, rows, failures = map(Path, sys.argv[1:])
    torch.set_default_device("cuda")
    failures.write_text(json.dumps([failure_of(release, Row(**row)) for row in json.loads(rows.read_text())]))
