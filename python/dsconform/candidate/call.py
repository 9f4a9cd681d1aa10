"""The tensors of one call, with the padding and guard bands that they have in the harness."""

import ctypes
import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dsconform import Unsupported
from dsconform.candidate.channel import Message

_DTYPES = {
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
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def memory(address: int, size: int) -> memoryview:
    """Bytes of a tensor on the CPU, without numpy."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


@dataclass(frozen=True)
class Span:
    """The addresses of a tensor's own elements. What else its storage has belongs to nobody."""

    name: str
    start: int
    size: int


def _pool(size: int, device: str) -> torch.Tensor:
    """Gigabytes of which only the end is used. On a CPU the rest takes no memory."""
    try:
        if device != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8)
    except (OSError, torch.cuda.OutOfMemoryError) as error:
        raise Unsupported(f"there is no room for a pool of {size >> 30} GiB") from error


class Call:
    """`values` has the tensors, dimensions and settings by name."""

    def __init__(self, request: Message, device: str) -> None:
        self._file = Path(request["file"])
        settings = {name: math.inf if value == "inf" else value for name, value in request["settings"].items()}
        self.values: dict[str, Any] = request["dimensions"] | settings
        self.outputs: dict[str, torch.Tensor] = {}
        self.spans: dict[int, Span] = {}
        """By the address of the storage."""
        self._storages: list[tuple[int, torch.Tensor]] = []
        with self._file.open("rb") as file:
            for placed in request["tensors"]:
                storage = torch.empty(placed["bytes"], dtype=torch.uint8, device="cpu")
                file.seek(placed["start"])
                file.readinto(memory(storage.data_ptr(), placed["bytes"]))
                self._add(placed, storage.to(device), device)

    def _add(self, placed: Message, storage: torch.Tensor, device: str) -> None:
        name, dtype, shape, strides = placed["name"], _DTYPES[placed["dtype"]], placed["shape"], placed["strides"]
        whole, whole_shape = storage, shape
        if placed["first_page"]:
            skipped = placed["first_page"] * strides[0] * dtype.itemsize
            whole, whole_shape = _pool(skipped + len(storage), device), [placed["first_page"] + shape[0], *shape[1:]]
            storage = whole[skipped:].copy_(storage)
        self.values[name] = whole.view(dtype).as_strided(whole_shape, strides, placed["offset"] // dtype.itemsize)
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        size = reach * dtype.itemsize if all(shape) else 0
        self.spans[whole.data_ptr()] = Span(name, storage.data_ptr() + placed["offset"], size)
        self._storages.append((placed["start"], storage))
        if placed["role"] == "output":
            self.outputs[name] = self.values[name]

    def take(self, result: object) -> None:
        """Copies what the function returned into the outputs, unless it is there already."""
        items = result if isinstance(result, tuple | list) else [result]
        if all(item is None or any(item is own for own in self.outputs.values()) for item in items):
            return
        if isinstance(result, torch.Tensor) and len(self.outputs) == 1:
            result = dict.fromkeys(self.outputs, result)
        if not isinstance(result, dict) or not result.keys() <= self.outputs.keys():
            found = list(result) if isinstance(result, dict) else f"a {type(result).__name__}"
            raise TypeError(f"return a dict whose keys are among {list(self.outputs)}, or fill those; got {found}")
        for name, value in result.items():
            output = self.outputs[name]
            if not isinstance(value, torch.Tensor) or value.shape != output.shape:
                found = list(value.shape) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise TypeError(f"`{name}` must be a tensor of shape {list(output.shape)}; got {found}")
            if value.is_floating_point() != output.is_floating_point():
                raise TypeError(f"`{name}` is {output.dtype}; got {value.dtype}")
            if value is not output:
                output.copy_(value)

    def write_back(self) -> None:
        """Inputs and padding go back too, so that any stray write shows."""
        with self._file.open("r+b") as file:
            for start, storage in self._storages:
                on_host = storage.cpu()
                file.seek(start)
                file.write(memory(on_host.data_ptr(), len(on_host)))
