"""vLLM's hyper-connections, as aiconfigurator's `collector/vllm/collect_mhc_module.py` times them.

`post` is one TileLang kernel. `pre` is DeepGEMM's TF32 GEMM and a TileLang kernel. No launch is left out.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from engine_file import load, stand_in
from rows import MHC_MIXES, MHC_STREAMS, Row

EPSILON = 1e-6
SINKHORN_ITERATIONS = 20


def load_wrappers(release: Path) -> Any:
    stand_in("vllm")
    platform = SimpleNamespace(is_cuda=lambda: True, is_cuda_alike=lambda: True, is_arch_support_pdl=lambda: True)
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.utils.import_utils", has_tilelang=lambda: True)
    stand_in("vllm.utils.torch_utils", direct_register_custom_op=lambda **_operator: None)
    stand_in("vllm.third_party", __path__=[str(release / "vllm/third_party")])
    deep_gemm = importlib.import_module("vllm.third_party.deep_gemm")
    deep_gemm.set_pdl(True)
    gemm = deep_gemm.tf32_hc_prenorm_gemm
    stand_in("vllm.utils.deep_gemm", is_deep_gemm_supported=lambda: True, tf32_hc_prenorm_gemm=gemm)
    load(release, "vllm.utils.math_utils")
    load(release, "vllm.model_executor.kernels.mhc.tilelang_kernels")
    return load(release, "vllm.model_executor.kernels.mhc.tilelang")


def prepare(release: Path, row: Row) -> Callable[[], object]:
    """The launches of one site."""
    mhc = load_wrappers(release)
    tokens, hidden = row.shape["tokens"], row.shape["hidden"]
    residual = torch.empty(tokens, MHC_STREAMS, hidden, dtype=torch.bfloat16)
    if row.kernel == "mhc-post":
        mixes = torch.empty(tokens, MHC_STREAMS, 1), torch.empty(tokens, MHC_STREAMS, MHC_STREAMS)
        return lambda: mhc.mhc_post_tilelang(residual.new_empty(tokens, hidden), residual, *mixes)
    weights = torch.zeros(MHC_MIXES, MHC_STREAMS * hidden), torch.ones(3), torch.zeros(MHC_MIXES)
    return lambda: mhc.mhc_pre_tilelang(residual, *weights, EPSILON, EPSILON, EPSILON, 2.0, SINKHORN_ITERATIONS)
