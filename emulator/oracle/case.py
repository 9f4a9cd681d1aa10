"""What a case of the corpus is made of."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from oracle.arrays import Array, DType, names

Json = dict[str, Any]


@dataclass(frozen=True)
class Output:
    """A buffer that the kernel writes. Each element must be within `absolute + relative * |answer|` of `answer`."""

    dtype: DType
    answer: Array
    absolute: float = 0.0
    relative: float = 0.0
    initial: Array | None = None  # Without it, the buffer starts uninitialised.


@dataclass(frozen=True)
class Scratch:
    """Uninitialised bytes that are not checked."""

    size: int


@dataclass(frozen=True)
class TensorMap:
    """A host-built map of a buffer. Triton picks the swizzle itself, and may narrow the box to suit it."""

    buffer: Array | Output
    box: tuple[int, ...]
    swizzle: int = 0


Argument = Array | Output | Scratch | TensorMap | int | float


@dataclass(frozen=True)
class Compiled:
    ptx: str
    launch: Json  # A launch file without its format and the name of its PTX.
    compiler: str
    layouts: list[str] = field(default_factory=list)  # Those chosen at run time, which no opcode shows.


class Kernel(Protocol):
    def compile(self, arguments: dict[str, Argument]) -> Compiled: ...


@dataclass(frozen=True)
class Fault:
    """The report that a faulty twin must get: its kind, and a part of the instruction that it blames."""

    kind: str
    instruction: str
    source: str = ""  # The file and the line that it must name too, if any.


@dataclass(frozen=True)
class Case:
    name: str
    kernel: Kernel
    arguments: dict[str, Argument]  # In the order of the kernel's parameters.
    fault: Fault | None = None


def contents(buffer: Array | Output) -> tuple[DType, tuple[int, ...]]:
    """A buffer's element type and shape."""
    return buffer.dtype, (buffer.answer if isinstance(buffer, Output) else buffer).shape


def launch_argument(name: str, argument: Argument) -> Json:
    """The argument as a launch file spells it."""
    match argument:
        case int():
            return {"i32": argument}
        case float():
            return {"f32": argument}
        case Scratch(size):
            return {"scratch": size}
        case TensorMap(buffer, box, swizzle):
            return {"tensor_map": launch_argument(name, buffer) | {"box": list(box), "swizzle": swizzle}}
        case Output(dtype, answer, initial=None):
            return {"output": name, "dtype": names(dtype).safetensors, "shape": list(answer.shape)}
        case _:
            return {"tensor": name}
