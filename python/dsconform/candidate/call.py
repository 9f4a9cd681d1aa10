"""The tensors of one call, with the padding and guard bands that they have in the harness."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dsconform.candidate.channel import Message
from dsconform.candidate.memory import memory, untouched_zeros
from dsconform.card import runtime

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": getattr(torch, "float8_e8m0fnu", torch.uint8),
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# From this size on, a launch names a buffer's file in place of copying it.
SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Span:
    """The addresses of a tensor's own elements. The rest of its storage is out of bounds."""

    name: str
    start: int
    size: int


def _held(placed: Message) -> list[list[int]]:
    """The start and the end of each range of the storage that holds data."""
    return [[0, placed["bytes"]]] if placed.get("held") is None else list(placed["held"])


def setting_of(value: Any) -> Any:
    """JSON has no dtypes and only finite numbers, so those come as strings."""
    if value in ("inf", "-inf", "nan"):
        return float(value)
    dtype = getattr(torch, value[6:], None) if isinstance(value, str) and value.startswith("torch.") else None
    return dtype if isinstance(dtype, torch.dtype) else value


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _regroups(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one shape becomes the other by merging neighbouring axes, and adding or dropping axes of size 1."""
    own, others = ({1, *itertools.accumulate(sizes, operator.mul)} for sizes in (shape, other))
    return math.prod(shape) == math.prod(other) and (own <= others or others <= own)


def _is_view_of(value: Any, output: torch.Tensor) -> bool:
    """Whether the function has returned the output that it was given to fill, in whichever shape."""
    return type(value) is torch.Tensor and bool(value.data_ptr() == output.data_ptr())


class Call:
    """`values` has the tensors, dimensions and settings by name."""

    def __init__(self, request: Message, device: str) -> None:
        self._device, self._file = device, Path(request["file"])
        self.layout: list[Message] = request["tensors"]
        self.values: dict[str, Any] = {}
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.spans: dict[int, Span] = {}
        """By the address of the storage."""
        self.huge: set[int] = set()
        """The addresses of the storages that are mostly untouched."""
        self._tensors: dict[str, torch.Tensor] = {}
        self._storages: dict[str, torch.Tensor] = {}
        self._tails: dict[str, tuple[int, int]] = {}
        for placed in self.layout:
            self._add(placed)
        self.fill(request)

    def _add(self, placed: Message) -> None:
        name, dtype, shape, strides = placed["name"], DTYPES[placed["dtype"]], placed["shape"], placed["strides"]
        skipped, whole_shape = 0, shape
        if placed["first_page"]:
            skipped = placed["first_page"] * strides[0] * dtype.itemsize
            whole_shape, self._tails[name] = [placed["first_page"] + shape[0], *shape[1:]], (0, shape[0])
        if placed.get("tail"):
            self._tails[name] = tuple(placed["tail"])
        if source := placed.get("in_place_of"):
            self._tensors[name] = self.outputs[name] = self._tensors[source]
            self._storages[name] = self._storages[source]
            return
        size, is_huge = skipped + placed["bytes"], skipped or placed.get("held") is not None
        # torch aligns to 64 bytes on a CPU, and a mapping starts a page.
        needs_page = size > 0 and placed.get("alignment", 0) > 64
        if is_huge or needs_page or (self._device == "emulator" and size >= SHARED_BYTES):
            whole = untouched_zeros(size, self._device)
        else:
            whole = torch.empty(size, dtype=torch.uint8, device="cuda" if self._device in ("gpu", "card") else "cpu")
        if is_huge:
            self.huge.add(whole.data_ptr())
        tensor = whole.view(dtype).as_strided(whole_shape, strides, placed["offset"] // dtype.itemsize)
        self._tensors[name], self._storages[name] = tensor, whole[skipped:]
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        start = whole.data_ptr() + skipped + placed["offset"]
        span = self.spans[whole.data_ptr()] = Span(name, start, reach * dtype.itemsize if all(shape) else 0)
        if self._device == "card" and size:
            runtime.ask("confine", label=name, start=span.start, size=span.size)
        if placed["role"] != "workspace":
            (self.inputs if placed["role"] == "input" else self.outputs)[name] = tensor

    def storage(self, name: str) -> torch.Tensor:
        """The bytes of a tensor, with its padding."""
        return self._storages[name]

    def fill(self, request: Message, only_inputs: bool = False) -> None:
        """Gives the same tensor objects the values of `request`, which has the same layout."""
        self._file = Path(request["file"])
        settings = {name: setting_of(value) for name, value in request["settings"].items()}
        self.values = request["dimensions"] | settings | self._tensors
        with self._file.open("rb") as file:
            for placed in self.layout:
                is_read = placed["role"] == "input" or placed.get("in_place")
                for start, end in _held(placed) if is_read or not only_inputs else ():
                    part = self._storages[placed["name"]][start:end]
                    on_host = torch.empty_like(part, device="cpu") if self._device == "gpu" else part
                    file.seek(placed["start"] + start)
                    file.readinto(memory(on_host.data_ptr(), end - start))
                    if on_host is not part:
                        part.copy_(on_host)

    def tail(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The part of `tensor` that lies where the tensor `name` holds data."""
        if name not in self._tails:
            return tensor
        axis, count = self._tails[name]
        return tensor.narrow(axis, tensor.shape[axis] - count, count)

    def _named(self, result: Any, items: Sequence[Any]) -> Any:
        """Names unnamed results as those of a user's reference are named: `out`, or `out0`, `out1` and so on."""
        if hasattr(result, "_asdict"):
            return result._asdict()
        in_place = {placed["name"]: self.outputs[placed["name"]] for placed in self.layout if placed.get("in_place")}
        new = [own for own in items if own is not None and not any(_is_view_of(own, it) for it in in_place.values())]
        names = ["out"] if len(new) == 1 else [f"out{index}" for index in range(len(new))]
        is_whole = not isinstance(result, dict) and self.outputs.keys() - in_place.keys() == set(names)
        return dict(zip(names, new, strict=True)) if is_whole else result

    def take(self, result: object) -> list[str]:
        """Copies what the function returned into the outputs, unless it is there already. Says what it converted."""
        items = result if isinstance(result, tuple | list) else [result]
        if all(item is None or any(_is_view_of(item, own) for own in self.outputs.values()) for item in items):
            return []
        if isinstance(result, torch.Tensor) and len(self.outputs) == 1:
            result = dict.fromkeys(self.outputs, result)
        result = self._named(result, items)
        if not isinstance(result, dict) or not result.keys() <= self.outputs.keys():
            found = list(result) if isinstance(result, dict) else f"a {type(result).__name__}"
            raise TypeError(
                f"the outputs are {list(self.outputs)}; got {found}. "
                "Fill them in place, return a dict of them, or list what the function returns in `returns`"
            )
        converted = []
        for name, value in result.items():
            output = self.outputs[name]
            if not isinstance(value, torch.Tensor) or not _regroups(value.shape, output.shape):
                found = list(value.shape) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise TypeError(f"`{name}` must be a tensor of shape {list(output.shape)}; got {found}")
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise TypeError(
                    f"`{name}` is a {type(value).__name__}, which may put off its work; return a plain tensor"
                )
            if value.is_floating_point() != output.is_floating_point():
                raise TypeError(f"`{name}` is {output.dtype}; got {value.dtype}")
            if value.dtype != output.dtype:
                converted.append(f"`{name}` from {_type_name(value.dtype)} to {_type_name(output.dtype)}")
            if not _is_view_of(value, output):
                self.tail(name, output).copy_(self.tail(name, value.reshape(output.shape)))
        return converted

    def write_back(self) -> None:
        """Inputs and padding go back too, so that any stray write shows."""
        with self._file.open("r+b") as file:
            for placed in self.layout:
                for start, end in _held(placed) if placed["role"] != "workspace" else ():
                    on_host = self._storages[placed["name"]][start:end].cpu()
                    file.seek(placed["start"] + start)
                    file.write(memory(on_host.data_ptr(), end - start))
