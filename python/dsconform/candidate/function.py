"""A user's function, whose parameters are filled by name."""

import functools
import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


@functools.cache
def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"_candidate_{path.stem}"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class Function:
    """What `file.py:name` or `module:name` names."""

    def __init__(self, reference: str) -> None:
        source, _, self._name = reference.rpartition(":")
        self._function = operator.attrgetter(self._name)(_module(source))
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters)
        self._named = [own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]

    def require_known(self, names: Collection[str]) -> None:
        for own in self._named:
            if own.name not in names and own.default is own.empty:
                raise TypeError(f"{self._name} takes `{own.name}`, which no call has. There are: {', '.join(names)}")

    def bind(self, values: Mapping[str, Any], names: Collection[str]) -> Callable[[], object]:
        """A parameter that the call lacks gets its default, or else None. `names` is all that any call has."""
        self.require_known([*names, *(name for name in values if name not in names)])
        arguments = {own.name: None for own in self._named if own.default is own.empty}
        wanted = values if self._takes_all else [own.name for own in self._named if own.name in values]
        return functools.partial(self._function, **arguments | {name: values[name] for name in wanted})
