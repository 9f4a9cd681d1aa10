"""Pairs what a test's kernel returned with the outputs of its reference."""

from typing import Any

import torch
from torch import Tensor

from dsconform.own import formats, results
from dsconform.own.reference import Run, copy_on_cpu


def paired(got: Any, exact: Run) -> dict[str, Tensor]:
    """The tensors in `got` on the CPU, by the names of the outputs. It raises AssertionError if they do not match.

    `got` has all that the reference returned. The inputs that the reference changed may follow, and must if it returned
    nothing.
    """
    fields = results.fields_of(got)
    required = exact.returned or list(exact.outputs)
    if fields is None or isinstance(got, tuple):
        items = results.items_of(got)
        if len(items) not in (len(required), len(exact.outputs)):
            raise AssertionError(f"got {len(items)} values, and the reference's outputs are {list(exact.outputs)}")
        fields = dict(zip(exact.outputs, items, strict=False))
    fields = {name: own for name, own in fields.items() if own is not None}
    if not set(required) <= fields.keys() <= exact.outputs.keys():
        raise AssertionError(f"got {list(fields)}, and the reference's outputs are {list(exact.outputs)}")
    return {name: _like(name, fields[name], own.stored) for name, own in exact.outputs.items() if name in fields}


def _like(name: str, value: Any, stored: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise AssertionError(f"`{name}` is a {type(value).__name__}, and not a tensor")
    value = formats.as_real(copy_on_cpu(value))
    if value.shape != stored.shape:
        raise AssertionError(f"`{name}` has shape {list(value.shape)}, and the reference's {list(stored.shape)}")
    if value.dtype == stored.dtype:
        return value
    if (
        formats.is_integer(value.dtype)
        and formats.is_integer(stored.dtype)
        and torch.equal(value.to(stored.dtype).long(), value.long())
    ):
        return value.to(stored.dtype)
    raise AssertionError(
        f"`{name}` is {value.dtype}, and the reference's is {stored.dtype}. If that is meant, cast it there too"
    )
