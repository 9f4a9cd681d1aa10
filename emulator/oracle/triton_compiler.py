"""Compiles a Triton kernel without a GPU, and launches it as Triton's own launcher would."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from oracle.arrays import names
from oracle.case import Argument, Compiled, Json, Scratch, TensorMap, contents, launch_argument

_SWIZZLE_BYTES = (0, 32, 64, 128)  # By the driver's CUtensorMapSwizzle.


@dataclass(frozen=True)
class Triton:
    function: Any
    target: int
    grid: tuple[int, ...]
    constants: dict[str, Any] = field(default_factory=dict)
    options: dict[str, int] = field(default_factory=dict)  # Such as num_warps, num_stages and num_ctas.
    ptx_version: int = 88

    def compile(self, arguments: dict[str, Argument]) -> Compiled:
        parameters = self.function.arg_names
        assert list(arguments) == [name for name in parameters if name not in self.constants], parameters
        signature = {name: _type(arguments[name]) if name in arguments else "constexpr" for name in parameters}
        aligned = [(parameters.index(name),) for name, value in arguments.items() if _is_multiple_of_16(value)]
        language = GluonASTSource if self.function.is_gluon() else ASTSource
        source = language(self.function, signature, self.constants, {at: [["tt.divisibility", 16]] for at in aligned})
        with triton.knobs.nvidia.scope(), triton.knobs.compilation.scope():
            triton.knobs.compilation.disable_line_info = True
            if self.ptx_version >= 90:  # Only the newer of Triton's two assemblers reads PTX 9.
                triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell.path
            options = self.options | {"ptx_version": self.ptx_version, "enable_fp_fusion": True}
            kernel = triton.compile(source, target=GPUTarget("cuda", self.target, 32), options=options)
        launch = self._launch(kernel.metadata, arguments)
        return Compiled(kernel.asm["ptx"], launch, f"triton {triton.__version__}", _layouts(kernel.asm["ttgir"]))

    def _launch(self, metadata: Any, arguments: dict[str, Argument]) -> Json:
        maps = iter(metadata.tensordesc_meta or [])
        args = []
        for name, argument in arguments.items():
            if isinstance(argument, TensorMap):
                args += _descriptor(name, argument, next(maps))
            else:
                args.append(launch_argument(name, argument))
        grid = [self.grid[0] * metadata.num_ctas, *self.grid[1:]]
        scratch = metadata.global_scratch_size * math.prod(grid)
        args += [{"scratch": scratch} if scratch else {"u64": 0}, {"u64": 0}]
        cluster = {"cluster": [metadata.num_ctas, 1, 1]} if metadata.num_ctas > 1 else {}
        geometry = {"grid": grid, "block": [32 * metadata.num_warps], "shared_bytes": metadata.shared}
        return {"entry": metadata.name, **geometry, **cluster, "args": args}


def _type(argument: Argument) -> str:
    match argument:
        case int():
            return "i32"
        case float():
            return "fp32"
        case Scratch():
            return "*fp32"
        case TensorMap(buffer, box):
            return f"tensordesc<{names(buffer.dtype).triton}{list(box)}>"
        case _:
            return f"*{names(argument.dtype).triton}"


def _is_multiple_of_16(argument: Argument) -> bool:
    """Triton specialises on this, and only then vectorises and pipelines. It holds for every buffer's address."""
    return argument % 16 == 0 if isinstance(argument, int) else not isinstance(argument, float | TensorMap)


def _descriptor(name: str, argument: TensorMap, chosen: Json) -> list[Json]:
    """A descriptor is passed as its map, its shape and its strides."""
    _, shape = contents(argument.buffer)
    built = replace(argument, box=tuple(chosen["block_size"]), swizzle=_SWIZZLE_BYTES[chosen["swizzle"]])
    strides = [{"i64": math.prod(shape[axis + 1 :])} for axis in range(len(shape))]
    return [launch_argument(name, built), *({"i32": size} for size in shape), *strides]


def _layouts(ir: str) -> list[str]:
    """The swizzles that the kernel's wgmma descriptors and tensor maps select, from Triton's GPU-level IR."""
    encoding = r"(#\w+) = #ttg.nvmma_shared<\{swizzlingByteWidth = (\d+), transposed = (\w+)"
    encodings = {alias: (width, transposed == "true") for alias, width, transposed in re.findall(encoding, ir)}
    # The corpus spells a layout out only where it is unswizzled. The first basis runs along the contiguous side.
    spelled_out = re.findall(r"(#\w+) = #ttg.shared_linear<\{offset = \[\[(\d)", ir)
    encodings |= {alias: ("0", row == "1") for alias, row in spelled_out}
    in_shared = r"memdesc<\w+, (#\w+)"
    found = set()
    for left, right in re.findall(r"ttng\.warp_group_dot .* : (.*) \* (.*) -> ", ir):
        for operand, is_right in ((left, False), (right, True)):
            for alias in re.findall(in_shared, operand):
                width, transposed = encodings[alias]
                found.add(f"descriptor {'K' if transposed == is_right else 'MN'}-major swizzle {width}")
    for copy in re.findall(r"ttng\.async_tma_(?:copy|reduce).*", ir):
        aliases = [alias for alias in re.findall(in_shared, copy) if alias in encodings]
        found.update(f"tensor map swizzle {encodings[alias][0]}" for alias in aliases)
    return sorted(found)
