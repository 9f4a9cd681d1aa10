"""Sends the calls of NVIDIA's runtime to the stand-ins, where the loader can no longer be made to choose them."""

import ctypes
import functools
import importlib.metadata
import os
import sys
from pathlib import Path

from dsconform.card import runtime

_CAPSULE_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], ctypes.c_void_p).value if hasattr(library, name) else None


@functools.cache
def _library(file: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(os.environ["DSCONFORM_STAND_INS"], file)))


def _stand_in(name: str, release: str) -> int | None:
    if name.startswith("cublas"):
        return _address(_library("libdsconform_cublas.so"), name)
    return _address(
        _library(f"libcudart.so.{release}" if name.lstrip("_").startswith("cuda") else "libcuda.so.1"), name
    )


def _redirect(address: int | None, name: str, release: str) -> bool:
    target = address and _stand_in(name, release)
    return not target or target == address or runtime.ask("redirect", **{"from": address, "to": target})


def redirect_library(path: Path) -> None:
    """For a library that was loaded before the stand-ins."""
    library, release = ctypes.CDLL(str(path)), "12" if ".so.12" in path.name else "13"
    if not all(_redirect(_address(library, name), name, release) for name in runtime.ask("names")):
        raise runtime.EmulationError(f"{path.name} is loaded already; run the program with `dsconform emulate`")


def redirect_cute_dsl() -> None:
    """Its library exports each call under another name, and also makes those calls itself."""
    paths = sys.modules["cutlass.base_dsl.env_manager"].get_prefix_dsl_libs("CUTE_DSL")
    for path in filter(None, (paths or "").split(":")):
        library, release = ctypes.CDLL(path), "12" if "/cu12/" in path else "13"
        for name in runtime.ask("names"):
            address = _address(library, f"_{name.replace('KernelExC', 'KernelEx')}")
            if address and name.startswith("cuda"):
                address = runtime.ask("alias_target", address=address)
            _redirect(address, name, release)


def redirect_cuda_python() -> None:
    """Its Python functions call those of its interface for Cython."""
    release = importlib.metadata.version("cuda-bindings").partition(".")[0]
    for name, capsule in sys.modules["cuda.bindings.cyruntime"].__pyx_capi__.items():
        _redirect(_CAPSULE_POINTER(capsule, _CAPSULE_NAME(capsule)), name, release)
