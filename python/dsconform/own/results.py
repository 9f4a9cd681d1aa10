"""Names the outputs of a reference."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dsconform.own import UnusableError


def fields_of(result: Any) -> Mapping[str, Any] | None:
    """The items of a dict, a named tuple or a dataclass."""
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if hasattr(result, "_asdict"):
        return dict(result._asdict())
    return result if isinstance(result, Mapping) else None


def items_of(result: Any) -> list[Any]:
    """The items of nested tuples and lists, without None."""
    if isinstance(result, tuple | list):
        return [item for own in result for item in items_of(own)]
    return [] if result is None else [result]


def named(result: Any, mutated: Mapping[str, Tensor], returns: Sequence[str]) -> dict[str, Tensor]:
    """What the reference returned, in order. An input that it has `mutated` and returned keeps its name.

    Other unnamed values take the names in `returns`, or else `out`, or else `out0`, `out1` and so on.
    """
    fields = fields_of(result)
    items = items_of(result) if fields is None else [own for own in fields.values() if own is not None]
    for item in items:
        if not isinstance(item, Tensor):
            raise UnusableError(f"the reference returned a {type(item).__name__}; its results must be tensors")
    if fields is not None:
        return {str(name): own for name, own in fields.items() if own is not None}
    names = [name for name in returns if name != "_"]
    if len(names) != len(items):
        inputs = [next((name for name, own in mutated.items() if own is item), None) for item in items]
        numbered = iter(["out"] if inputs.count(None) == 1 else [f"out{index}" for index in range(len(items))])
        names = [name or next(numbered) for name in inputs]
    return dict(zip(names, items, strict=True))
