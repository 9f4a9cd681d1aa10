"""The two GEMMs of vLLM's `TritonExperts`, as aiconfigurator's `collector/vllm/collect_moe.py` runs them.

The kernel, its tiles and the choice to skip the sort by expert are the release's. All its other launches are CUDA
without PTX, and are left out.
"""

import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from engine_file import load, stand_in
from launch_moe import FP8_BLOCK, balanced_experts, sorted_by_expert, unwritten_fp8
from rows import CARDS, Row

PACKAGE = "vllm.model_executor.layers.fused_moe"


def ignore(*_arguments: object, **_keywords: object) -> None:
    pass


def align(ids: Any, tile: int, experts: int, _expert_map: None, **_options: object) -> list[Any]:
    pairs = ids.numel()
    room = pairs * tile if pairs < experts else pairs + experts * (tile - 1)
    return sorted_by_expert(ids.flatten().tolist(), experts, tile, room)


def load_kernels(release: Path, row: Row) -> Any:
    stand_in(PACKAGE, get_config=lambda: None)
    for module in ("modular_kernel", "utils"):
        stand_in(f"{PACKAGE}.{module}")
    stand_in(f"{PACKAGE}.moe_align_block_size", moe_align_block_size=align)
    stand_in(f"{PACKAGE}.activation", MoEActivation=Enum("MoEActivation", "SILU"))
    stand_in(f"{PACKAGE}.config", FusedMoEQuantConfig=object)
    stand_in("vllm.envs", VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None)
    logger = SimpleNamespace(info_once=ignore, warning_once=ignore)
    stand_in("vllm.logger", init_logger=lambda _name: logger)
    platform = SimpleNamespace(get_device_name=lambda: CARDS[row.card].device_name, is_rocm=lambda: False)
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.triton_utils", tl=tl, triton=triton)
    stand_in("vllm.utils.torch_utils", direct_register_custom_op=ignore)
    # `import a.b.c as d` goes from attribute to attribute.
    for module in ("vllm.envs", "vllm.model_executor", "vllm.model_executor.layers", PACKAGE):
        stand_in(module)
        parent, _, name = module.rpartition(".")
        stand_in(parent, **{name: sys.modules[module]})
    return load(release, f"{PACKAGE}.fused_moe")


def prepare(release: Path, row: Row) -> Callable[[], object]:
    kernels = load_kernels(release, row)
    tokens, hidden, width, experts, topk = row.shape.values()
    is_fp8 = row.kernel.endswith("-fp8")
    block_shape = [FP8_BLOCK, FP8_BLOCK] if is_fp8 else None
    weight_type = torch.float8_e4m3fn if is_fp8 else torch.bfloat16
    up = torch.empty(experts, 2 * width, hidden, dtype=weight_type)
    down = torch.empty(experts, hidden, width, dtype=weight_type)
    config = kernels.try_get_optimal_moe_config(
        up.shape, down.shape, topk, "fp8_w8a8" if is_fp8 else None, tokens, block_shape=block_shape
    )
    ids = torch.tensor(balanced_experts(tokens, experts, topk), dtype=torch.int32).view(tokens, topk)
    routing = kernels._prepare_expert_assignment(ids, config, tokens, topk, experts, None, block_shape=block_shape)

    def gemm(weights: Any) -> None:
        is_down = weights is down
        _, columns, depth = weights.shape
        inputs = torch.empty(tokens * topk if is_down else tokens, depth, dtype=torch.bfloat16)
        outputs = inputs.new_empty(tokens, topk, columns)
        inputs, input_scales = unwritten_fp8(inputs, FP8_BLOCK) if is_fp8 else (inputs, None)
        scales = torch.empty(experts, columns // FP8_BLOCK, depth // FP8_BLOCK) if is_fp8 else None
        kernels.invoke_fused_moe_triton_kernel(
            *(inputs, weights, outputs, input_scales, scales, torch.empty(tokens, topk) if is_down else None, *routing),
            mul_routed_weight=is_down,
            top_k=1 if is_down else topk,
            config=config,
            compute_type=tl.bfloat16,
            use_fp8_w8a8=is_fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=block_shape,
        )

    def gemms() -> None:
        gemm(up)
        gemm(down)

    return gemms
