"""The library that stands in for CUDA's, and runs kernels on the emulator."""

import ctypes
import functools
import json
import os
from pathlib import Path
from typing import Any

from dsconform.program import find_program

_LIBRARY = "libdsconform_runtime.so"


class EmulationError(RuntimeError):
    """The emulated GPU cannot be set up."""


def find_library() -> Path:
    """The one that the environment names, or else where Cargo or pip puts it for the program."""
    if named := os.environ.get("DSCONFORM_RUNTIME"):
        return Path(named).resolve()
    program = find_program().resolve()
    for folder in ("deps", ".", "../lib"):
        if (path := program.parent / folder / _LIBRARY).exists():
            return path.resolve()
    raise EmulationError(
        f"{program} has no {_LIBRARY} beside it. `cargo install` leaves that out: run `pip install .` in a clone"
    )


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(find_library()))
    loaded.dsconform_ask.restype = ctypes.c_char_p
    return loaded


def ask(kind: str, **fields: object) -> Any:
    """Makes one of the requests of runtime/src/api/control.rs."""
    answer = json.loads(library().dsconform_ask(json.dumps({"type": kind, **fields}).encode()))
    if "error" in answer:
        raise EmulationError(answer["error"])
    return answer["value"]
