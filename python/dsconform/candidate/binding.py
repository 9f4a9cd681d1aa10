"""The manifest's `args`, `kwargs`, `grid` and `returns`, which map a function's own names to dsconform's."""

import ast
import builtins
import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

IGNORED = "_"
"""In `returns`, stands for a returned value that is not an output."""

HELPERS: dict[str, Any] = {
    "torch": torch,
    "cdiv": lambda count, size: -(-count // size),
    "next_power_of_2": lambda count: 1 << max(count - 1, 0).bit_length(),
}


class BindingError(TypeError):
    """The manifest does not fit the function or the operation."""


def suggest(name: str, known: Collection[str]) -> str:
    """The end of a message about the unknown `name`: the nearest known name, and then all of them."""
    nearest = "".join(f"Did you mean `{own}`? " for own in difflib.get_close_matches(name, known, n=1))
    return f"{nearest}The names are: {', '.join(known)}"


class Expression:
    """A Python expression over the tensors, dimensions and settings of a call."""

    def __init__(self, key: str, source: str) -> None:
        self._place = f"{key}, `{source}`"
        try:
            tree = ast.parse(source.strip(), mode="eval")
        except SyntaxError as error:
            raise BindingError(f"{self._place}, is not a Python expression: {error.msg}") from None
        nodes = list(ast.walk(tree))
        local = {own.id for own in nodes if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Store)}
        local |= {own.arg for own in nodes if isinstance(own, ast.arg)}
        self._names = {own.id for own in nodes if isinstance(own, ast.Name)} - local
        self._code = compile(tree, f"<{key}>", "eval")
        self.bare_name = tree.body.id if isinstance(tree.body, ast.Name) else None
        """The name that it consists of, if it is nothing more."""

    def require_known(self, names: Collection[str], others: Collection[str]) -> None:
        """Raises unless it uses only `names`, `others` and Python's builtins. The message lists only `names`."""
        for name in sorted(self._names - {*names, *others, *HELPERS, *vars(builtins)}):
            quotes = f""" To pass a string, write "'{name}'".""" if self.bare_name else ""
            raise BindingError(f"{self._place}: the operation has no `{name}`.{quotes} {suggest(name, names)}")

    def evaluate(self, scope: dict[str, Any]) -> Any:
        try:
            return eval(self._code, scope)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise BindingError(f"{self._place}: {type(error).__name__}: {error}") from None


@dataclass(frozen=True)
class Binding:
    """Empty for a function that uses dsconform's names."""

    args: tuple[Expression, ...] = ()
    kwargs: dict[str, Expression] = field(default_factory=dict)
    grid: tuple[Expression, ...] = ()
    returns: tuple[str, ...] = ()

    @classmethod
    def parse(cls, keys: dict[str, Any]) -> "Binding":
        """`keys` has any of the manifest's four keys, with each expression as Python source."""
        return cls(
            tuple(Expression(f"`args[{index}]`", source) for index, source in enumerate(keys.get("args", ()))),
            {name: Expression(f"`kwargs.{name}`", source) for name, source in keys.get("kwargs", {}).items()},
            tuple(Expression("`grid`", source) for source in keys.get("grid", ())),
            tuple(keys.get("returns", ())),
        )

    def arguments(self) -> Iterator[Expression]:
        yield from self.args
        yield from self.kwargs.values()

    def require_known_outputs(self, names: Collection[str]) -> None:
        for name in self.returns:
            if name != IGNORED and name not in names:
                raise BindingError(f"`returns`: the operation has no `{name}`. {suggest(name, names)}")
            if name != IGNORED and self.returns.count(name) > 1:
                raise BindingError(f"`returns` lists `{name}` twice")

    def name_results(self, result: object, present: Collection[str]) -> object:
        """What the function returned, as a dict of outputs. Those that are not `present` in this call are dropped."""
        if not self.returns:
            return result
        if set(self.returns) == {IGNORED}:
            return None
        items = result if isinstance(result, tuple | list) else [result]
        if len(items) != len(self.returns):
            raise BindingError(f"the function returned {len(items)} values, and `returns` lists {len(self.returns)}")
        return {name: item for name, item in zip(self.returns, items, strict=True) if name in present}
