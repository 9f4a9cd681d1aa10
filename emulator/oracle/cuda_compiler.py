"""Compiles CUDA C++ with the pinned NVRTC, and has the pinned ptxas confirm that a GPU would take the PTX."""

import ctypes
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import triton

from oracle.case import Argument, Compiled, launch_argument

SOURCES = Path(__file__).resolve().parent / "cuda"
_WHEELS = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia")))


@dataclass(frozen=True)
class Cuda:
    entry: str  # Defined in cuda/{entry}.cu.
    target: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    macros: tuple[str, ...] = ()
    cluster: tuple[int, ...] = ()

    def compile(self, arguments: dict[str, Argument]) -> Compiled:
        folders = [SOURCES, _WHEELS / "cuda_runtime" / "include", _WHEELS / "cuda_nvcc" / "include"]
        # The pinned NVRTC is older than Blackwell, but passes inline PTX on as it is. Triton has an assembler for it.
        is_newer = self.target == "100a"
        options = [
            f"--gpu-architecture=compute_{'90a' if is_newer else self.target}",
            "--std=c++17",
            "--generate-line-info",
        ]
        options += [f"-I{folder}" for folder in folders] + [f"-D{macro}" for macro in self.macros]
        ptx = _translate(SOURCES / f"{self.entry}.cu", options)
        ptxas = str(_WHEELS / "cuda_nvcc" / "bin" / "ptxas")
        if is_newer:
            ptx = ptx.replace(".version 8.4", ".version 8.8").replace(".target sm_90a", f".target sm_{self.target}")
            ptxas = triton.knobs.nvidia.ptxas_blackwell.path
        assemble = [ptxas, f"-arch=sm_{self.target}", "-o", os.devnull, "-"]
        subprocess.run(assemble, input=ptx, text=True, check=True)
        cluster = {"cluster": list(self.cluster)} if self.cluster else {}
        args = [launch_argument(name, argument) for name, argument in arguments.items()]
        launch = {"entry": self.entry, "grid": list(self.grid), "block": list(self.block), **cluster, "args": args}
        return Compiled(ptx, launch, "nvrtc 12.4.127")


@cache
def _nvrtc() -> ctypes.CDLL:
    folder = _WHEELS / "cuda_nvrtc" / "lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.4"))  # NVRTC opens it by name, so it must be loaded already.
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def _translate(source: Path, options: list[str]) -> str:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, buffer)
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), flags) != 0:
            raise RuntimeError(text("ProgramLog"))
        return text("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
