"""Folders that take long to fill."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory


def kept(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`folder`, which is filled unless it exists. An interrupted run leaves none of it."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Path(scratch, folder.name)
            unfinished.mkdir()
            fill(unfinished)
            unfinished.rename(folder)
    return folder
