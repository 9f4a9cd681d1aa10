"""Hands one launch of a compiled Triton kernel to the harness, which runs its PTX on the emulator."""

import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

from dsconform.candidate.call import Span, memory
from dsconform.candidate.channel import Channel, Message

_SCALARS = {"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "fp16": "e", "fp32": "f", "fp64": "d"}
_SCALARS |= {"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_SWIZZLE_BYTES = (0, 32, 64, 128)  # By the driver's CUtensorMapSwizzle.


class LaunchError(RuntimeError):
    """The kernel faulted, or the emulator cannot run it. The harness reports which."""


@dataclass
class Emulator:
    """The way to the harness's emulator, and what it needs to know of the current call."""

    channel: Channel
    spans: dict[int, Span] = field(default_factory=dict)
    is_preparing: bool = False
    only_compiles: bool = False


def _scalar(kind: str, value: float) -> Message:
    packed = struct.pack("<f", value)[2:] if kind == "bf16" else struct.pack(f"<{_SCALARS[kind]}", value)
    return {"bytes": list(packed)}


class _Arguments:
    """Turns Triton's arguments into the PTX's, and gathers the buffers that they point to."""

    def __init__(self, known: dict[int, Span], maps: list[Message] | None) -> None:
        self._known, self._maps = known, iter(maps or [])
        self._indices: dict[int, int] = {}
        self.buffers: list[Span] = []

    def pointer(self, name: str, tensor: Any) -> Message:
        storage = (tensor if isinstance(tensor, torch.Tensor) else tensor.base).untyped_storage()
        start = storage.data_ptr()
        if start not in self._indices:
            self._indices[start] = len(self.buffers)
            self.buffers.append(self._known.get(start, Span(name, start, storage.nbytes())))
        index = self._indices[start]
        return {"buffer": index, "offset": tensor.data_ptr() - self.buffers[index].start}

    def flatten(self, name: str, kind: str | tuple[Any, ...], value: Any) -> Iterator[Message]:
        if isinstance(kind, tuple):
            for part_kind, part in zip(kind, value, strict=True):
                yield from self.flatten(name, part_kind, part)
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(name, value)
        elif kind.startswith("*"):
            is_address = value is None or isinstance(value, int)
            yield _scalar("u64", value or 0) if is_address else {"pointer": self.pointer(name, value)}
        elif kind != "constexpr":
            yield _scalar(kind, value)

    def _descriptor(self, name: str, descriptor: Any) -> Iterator[Message]:
        base, shape, strides = self.pointer(name, descriptor.base), descriptor.shape, descriptor.strides
        if (chosen := next(self._maps, None)) is None:  # Before Hopper, a descriptor is passed field by field.
            yield {"pointer": base}
            yield from (_scalar("i64", size) for size in (*shape, *strides))
            if hasattr(descriptor, "padding"):
                yield _scalar("i1", descriptor.padding == "nan")
            if hasattr(descriptor, "round_f32_to_tf32"):
                yield _scalar("i1", descriptor.round_f32_to_tf32)
        else:
            dtype = descriptor.base.dtype
            layout = {"shape": list(shape), "strides": [dtype.itemsize * stride for stride in strides[:-1]]}
            tile = {"box": chosen["block_size"], "swizzle": _SWIZZLE_BYTES[chosen["swizzle"]]}
            yield {"tensor_map": {"base": base, "dtype": str(dtype), **layout, **tile}}
        yield from (_scalar("i32", size) for size in shape)
        yield from (_scalar("i64", stride) for stride in strides)


class Launcher:
    """Stands where Triton's own launcher does, and is called as that is."""

    def __init__(self, emulator: Emulator, source: Any, metadata: Any) -> None:
        self._emulator, self._signature, self._metadata = emulator, source.signature, metadata
        self._ptx = get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ptx")

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        metadata, values = self._metadata, rest[len(rest) - len(self._signature) :]
        grid = [int(x) * metadata.num_ctas, int(y), int(z)]
        if self._emulator.only_compiles or not all(grid):
            return
        arguments = _Arguments(self._emulator.spans, getattr(metadata, "tensordesc_meta", None))
        named = zip(self._signature.items(), values, strict=True)
        args = [own for (name, kind), value in named for own in arguments.flatten(name, kind, value)]
        sizes = [getattr(metadata, f"{use}_scratch_size", None) for use in ("global", "profile")]
        scratches = [torch.empty(size * math.prod(grid), dtype=torch.uint8) for size in sizes if size is not None]
        args += [{"pointer": arguments.pointer("scratch", own)} for own in scratches]
        geometry = {"grid": grid, "block": [32 * metadata.num_warps, 1, 1], "shared_bytes": metadata.shared}
        cluster = {"cluster": [metadata.num_ctas, 1, 1]} if metadata.num_ctas > 1 else {}
        self._run({"ptx": self._ptx, "entry": metadata.name, "args": args, **geometry, **cluster}, arguments.buffers)

    def _run(self, launch: Message, buffers: list[Span]) -> None:
        path = Path(os.environ["DSCONFORM_SCRATCH"], "launch")
        contents = [memory(buffer.start, buffer.size) for buffer in buffers if buffer.size]
        with path.open("wb") as file:
            file.writelines(contents)
        sizes = [{"name": buffer.name, "bytes": buffer.size} for buffer in buffers]
        order = {"type": "launch", "file": str(path), "buffers": sizes, "preparing": self._emulator.is_preparing}
        self._emulator.channel.send(order | launch | {"replicates_values": True})
        reply = self._emulator.channel.receive() or {"error": "the harness has ended"}
        if reply["error"] is not None:
            raise LaunchError(reply["error"])
        with path.open("rb") as file:
            for content in contents:
                file.readinto(content)
