"""Builds one of vLLM's CUDA files from its source, unedited, and puts an operator of it in place of the wheel's.

The wheel holds only SASS. `VLLM_SOURCE` names the unpacked source package of the same release. torch keeps the build.
"""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

_BINDING = """
#include <torch/csrc/stable/library.h>
#include "{file}"
STABLE_TORCH_LIBRARY_IMPL({namespace}, CUDA, m) {{ m.impl("{name}", TORCH_BOX(&{function})); }}
"""
_TORCH_DEFINES = ["HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS"]


def rebuilt(file: str, operator: str, function: str | None = None, *flags: str) -> Any:
    """`operator` is as in `_C.rms_norm`. `function` is its launcher, if that has another name. `flags` go to nvcc."""
    namespace, name = operator.split(".")
    wheel = importlib.util.find_spec("vllm")
    assert wheel and wheel.origin, "vLLM is not installed"
    torch.ops.load_library(
        Path(wheel.origin).with_name(f"{namespace.removesuffix('_cache_ops')}_stable_libtorch.abi3.so")
    )
    cpp_extension.load_inline(
        f"vllm_{name}",
        cpp_sources="",
        cuda_sources=_BINDING.format(file=file, namespace=namespace, name=name, function=function or name),
        extra_include_paths=[str(Path(os.environ["VLLM_SOURCE"], "csrc"))],
        extra_cuda_cflags=[
            *flags,
            "-w",
            "-DUSE_CUDA",
            "-DENABLE_FP8",
            *(f"-U__CUDA_NO_{own}__" for own in _TORCH_DEFINES),
        ],
        is_python_module=False,
        no_implicit_headers=True,
    )
    return getattr(getattr(torch.ops, namespace), name)
