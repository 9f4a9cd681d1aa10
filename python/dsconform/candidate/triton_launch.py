"""Hands one launch of a compiled Triton kernel to the harness, which runs its PTX on the emulator."""

import functools
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

from dsconform.candidate.call import Span
from dsconform.candidate.channel import Channel, Message
from dsconform.candidate.host_ops import EmulatedOps
from dsconform.candidate.memory import file_of, memory

_SCALARS = {"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "fp16": "e", "fp32": "f", "fp64": "d"}
_SCALARS |= {"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_SWIZZLE_BYTES = (0, 32, 64, 128)  # By the driver's CUtensorMapSwizzle.


class LaunchError(RuntimeError):
    """The kernel faulted, or the emulator cannot run it. The harness reports which."""


@dataclass
class Emulator:
    """The connection to the harness's emulator, and what it needs to know about the current call."""

    channel: Channel
    ops: EmulatedOps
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
        self.tensors: list[torch.Tensor] = []
        """For each buffer, the first argument that lies in it."""

    def pointer(self, name: str, tensor: Any) -> Message:
        base = tensor if isinstance(tensor, torch.Tensor) else tensor.base
        storage = base.untyped_storage()
        start = storage.data_ptr()
        if start not in self._indices:
            self._indices[start] = len(self.buffers)
            self.buffers.append(self._known.get(start, Span(name, start, storage.nbytes())))
            self.tensors.append(base)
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
        elif chosen.get("fp4_padded"):
            raise RuntimeError("a descriptor of padded FP4 needs a torch that is built for CUDA")
        else:
            dtype = descriptor.base.dtype
            layout = {"shape": list(shape), "strides": [dtype.itemsize * stride for stride in strides[:-1]]}
            tile = {"box": chosen["block_size"], "swizzle": _SWIZZLE_BYTES[chosen["swizzle"]]}
            yield {"tensor_map": {"base": base, "dtype": str(dtype), **layout, **tile}}
        yield from (_scalar("i32", size) for size in shape)
        yield from (_scalar("i64", stride) for stride in strides)


class Launcher:
    """Replaces Triton's own launcher, and has the same interface."""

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
        launch = {"ptx": self._ptx, "entry": metadata.name, "args": args, **geometry, **cluster}
        self._emulator.ops.launch(functools.partial(self._run, launch, arguments))

    def _run(self, launch: Message, arguments: _Arguments) -> None:
        path = Path(os.environ["DSCONFORM_SCRATCH"], "launch")
        buffers: list[Message] = []
        with path.open("wb") as file:
            for span, tensor in zip(arguments.buffers, arguments.tensors, strict=True):
                buffers.append({"name": span.name, "bytes": span.size})
                address = tensor.untyped_storage().data_ptr()
                if span.size and (own := file_of(address)):
                    buffers[-1] |= {"file": str(own), "start": span.start - address}
                elif span.size:
                    file.write(memory(span.start, span.size))
        order = {"type": "launch", "file": str(path), "buffers": buffers, "preparing": self._emulator.is_preparing}
        self._emulator.channel.send(order | launch | {"replicates_values": True})
        reply = self._emulator.channel.receive() or {"error": "the harness has ended"}
        if reply["error"] is not None:
            raise LaunchError(reply["error"])
        with path.open("rb") as file:
            for span, buffer, use in zip(arguments.buffers, buffers, reply["uses"], strict=True):
                if "file" not in buffer and use["bytes_written"]:
                    file.readinto(memory(span.start, span.size))
                elif "file" not in buffer:
                    file.seek(span.size, os.SEEK_CUR)
        uses = list(zip(arguments.tensors, reply["uses"], strict=True))
        read = [tensor for tensor, use in uses if use["is_read"]]
        written = [(tensor, use["bytes_written"]) for tensor, use in uses if use["bytes_written"]]
        self._emulator.ops.flow.note_launch(launch["entry"], reply["operations"], read, written)
