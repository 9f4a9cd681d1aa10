"""Loads a user's function, and calls it with the tensors, dimensions and settings of a call."""

import functools
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from dsconform.candidate.binding import HELPERS, Binding, BindingError, suggest
from dsconform.candidate.parameters import is_triton_kernel, parameters_of, triton_parameters

_ANY_PARAMETERS = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


@functools.cache
def load_module(source: str) -> ModuleType:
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
    """What `file.py:name` or `module:name` refers to. A parameter that `binding` leaves out is filled by its name."""

    def __init__(self, reference: str, binding: Binding) -> None:
        source, _, self._name = reference.rpartition(":")
        self._module = load_module(source)
        self._function = operator.attrgetter(self._name)(self._module)
        self._binding = binding
        self._grid_names: set[str] = set()
        parameters = self._find_parameters()
        kinds = {own.kind for own in parameters}
        named = [own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
        self._require_fit(named, kinds)
        self._takes_all = Parameter.VAR_KEYWORD in kinds and not (binding.args or binding.kwargs)
        self._after_args = [
            own for index, own in enumerate(named) if index >= len(binding.args) or own.kind is own.KEYWORD_ONLY
        ]

    def _find_parameters(self) -> list[Parameter]:
        if is_triton_kernel(self._function):
            if not self._binding.grid:
                raise BindingError(f"{self._name} is a Triton kernel, so the manifest needs a `grid` to launch it")
            launched, supplied = triton_parameters(self._function)
            self._grid_names = {own.name for own in launched} | supplied
            return launched
        if self._binding.grid:
            raise BindingError(f"`grid` is for a kernel with @triton.jit, and {self._name} is not one")
        parameters = parameters_of(self._function)
        if parameters is None and not (self._binding.args or self._binding.kwargs):
            raise BindingError(f"Python cannot tell the parameters of {self._name}; list its arguments in `args`")
        return _ANY_PARAMETERS if parameters is None else parameters

    def _require_fit(self, named: list[Parameter], kinds: Collection[object]) -> None:
        count = len(self._binding.args)
        names = [own.name for own in named]
        positional = [own.name for own in named if own.kind is not own.KEYWORD_ONLY]
        if count > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
            raise BindingError(f"{self._name} takes {len(positional)} positional arguments, and `args` has {count}")
        for name in self._binding.kwargs:
            if name in positional[:count]:
                raise BindingError(f"`args` and `kwargs` both give {self._name} its `{name}`")
            if name not in names and Parameter.VAR_KEYWORD not in kinds:
                raise BindingError(f"`kwargs`: {self._name} has no parameter `{name}`. {suggest(name, names)}")

    def require_known(self, names: Collection[str]) -> None:
        """Raises unless `names` are enough to call it."""
        for expression in self._binding.arguments():
            expression.require_known(names, vars(self._module))
        for expression in self._binding.grid:
            expression.require_known(names, {*vars(self._module), *self._grid_names})
        for own in self._after_args:
            if own.name not in names and own.name not in self._binding.kwargs and own.default is own.empty:
                raise BindingError(
                    f"{self._name} takes `{own.name}`, which is not a name of this operation. "
                    f"Give it a value under `[kwargs]`. {suggest(own.name, names)}"
                )

    def bind(self, values: Mapping[str, Any], names: Collection[str]) -> Callable[[], object]:
        """The function with the `values` of one call. `names` is all that any call of the operation has.

        The expressions are evaluated each time that the result is called, so that a CUDA graph captures their copies.
        """
        self.require_known([*names, *(name for name in values if name not in names)])
        binding = self._binding
        scope = HELPERS | vars(self._module) | dict.fromkeys(names) | dict(values)
        absent = set(names) - values.keys()
        by_name = dict(values) if self._takes_all else {}
        kwargs = dict(binding.kwargs)
        for own in self._after_args:
            if own.name not in kwargs and (own.name in values or own.default is own.empty):
                by_name[own.name] = values.get(own.name)
            elif own.name in kwargs and kwargs[own.name].bare_name in absent and own.default is not own.empty:
                del kwargs[own.name]
        positional_only = [own for own in self._after_args if own.kind is own.POSITIONAL_ONLY]

        def grid(meta: dict[str, Any]) -> tuple[int, ...]:
            return tuple(side.evaluate(scope | meta | dict(values)) for side in binding.grid)

        def call() -> object:
            keywords = by_name | {name: expression.evaluate(scope) for name, expression in kwargs.items()}
            args = [expression.evaluate(scope) for expression in binding.args]
            args += [keywords.pop(own.name, own.default) for own in positional_only]
            if binding.grid:
                self._function[grid](*args, **keywords)
                return None
            return binding.name_results(self._function(*args, **keywords), values)

        # A function that needs none of this is timed without its overhead.
        return call if binding != Binding() or positional_only else functools.partial(self._function, **by_name)
