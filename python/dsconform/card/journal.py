"""What has happened on the emulated GPU, in this process and in those that it started."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsconform.card import runtime


@dataclass(frozen=True)
class Summary:
    """The kernels that ran, and what went wrong."""

    kernels: list[dict[str, Any]]
    """For each, its `name`, its number of `launches`, and the sum of their `counters`."""
    estimates: list[dict[str, Any]]
    """The estimated time of each launch, if estimates were asked for."""
    faults: list[str]
    gaps: list[str]
    """What the program needed and the emulated GPU lacks."""
    refused: list[str]
    """The launches that a GPU would refuse too. The program got their errors."""
    remarks: list[str]
    """What became of each waiver, and the notices."""
    text: str

    @staticmethod
    def of(lines: str) -> "Summary":
        return Summary(**runtime.ask("summarize", lines=lines))

    def __str__(self) -> str:
        return self.text


class Journal:
    """Reads the lines that are added to a journal from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = path.stat().st_size

    def take(self) -> str:
        with self._path.open("rb") as file:
            file.seek(self._position)
            lines = file.read()
        # Another process may be in the middle of a line.
        lines = lines[: lines.rfind(b"\n") + 1]
        self._position += len(lines)
        return lines.decode()
