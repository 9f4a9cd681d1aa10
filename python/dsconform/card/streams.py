"""Tells the runtime what torch's own operators touch, so that they race with other streams as their kernels would."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dsconform.card import runtime
from dsconform.operators import GATHERS, SCATTERS, Operator, mutated_by, name_of, tensors_in, touches_no_element

# torch's allocator reuses pinned memory only once its copy is over, and these copies are not torch's own.
_in_flight: list[torch.Tensor] = []


def _described(tensors: list[torch.Tensor]) -> list[dict[str, Any]]:
    return [
        {"address": own.data_ptr(), "element_bytes": own.element_size(), "shape": own.shape, "strides": own.stride()}
        for own in tensors
    ]


def _is_asynchronous_copy(operator: Operator, args: tuple[Any, ...], on_host: list[torch.Tensor]) -> bool:
    is_non_blocking = name_of(operator) == "copy" and len(args) > 2 and args[2]
    return bool(is_non_blocking and all(own.is_pinned() for own in on_host))


def _needs_values_on_host(operator: Operator, args: tuple[Any, ...]) -> bool:
    if name_of(operator) == "index":
        return any(own.dtype in (torch.bool, torch.uint8) for own in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in operator.tags or torch.Tag.data_dependent_output in operator.tags


class Footprint:
    """What one call of an operator reads and writes. It keeps no tensor of the GPU alive."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        operands = [] if touches_no_element(operator) else tensors_in(args, kwargs)
        written = mutated_by(operator, args, kwargs) or tensors_in(result)
        is_written = {id(own) for own in written}
        # A scalar on the host is passed by value.
        self._on_host = [own for own in operands if own.is_cpu and (own.dim() > 0 or id(own) in is_written)]
        blocks = bool(self._on_host) and not _is_asynchronous_copy(operator, args, self._on_host)
        read = [own for own in operands if id(own) not in is_written and (own.is_cuda or own.dim() > 0)]
        indexed = operands[:1] if name_of(operator) in GATHERS | SCATTERS else []
        self._request = {
            "name": str(operator),
            "parts": [
                {
                    "read": _described([own for own in read if any(own is it for it in indexed) != is_exact]),
                    "written": _described([own for own in written if any(own is it for it in indexed) != is_exact]),
                    "is_exact": is_exact,
                }
                for is_exact in ((False, True) if indexed else (True,))
            ],
            "waits": blocks or _needs_values_on_host(operator, args),
        }

    def note(self, stream: int | None) -> None:
        """Without a stream, it belongs to the node of a graph that is being replayed."""
        runtime.ask("operator", stream=stream, **(self._request | ({"waits": False} if stream is None else {})))
        _in_flight.extend(self._on_host)


@contextlib.contextmanager
def true_values() -> Iterator[None]:
    """Shows what the GPU has written to pinned memory, though the host has not waited for it."""
    runtime.ask("enter")
    try:
        yield
    finally:
        if not runtime.ask("leave"):
            _in_flight.clear()
