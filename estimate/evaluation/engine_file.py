"""Loads single files of an engine's release, which spares installing and importing the engine."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


class StandIn(ModuleType):
    """A module from which any name can be imported. Calling one that nobody provided is an error."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_arguments: object, **_keywords: object) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} has no stand-in")

        return missing


def stand_in(module: str, **names: object) -> None:
    vars(sys.modules.setdefault(module, StandIn(module))).update(names)


@functools.cache
def load(release: Path, module: str) -> Any:
    """Runs the file of `module`, but not its packages' `__init__.py`."""
    spec = importlib.util.spec_from_file_location(module, release / f"{module.replace('.', '/')}.py")
    assert spec is not None and spec.loader is not None
    sys.modules[module] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded
