"""SGLang's Triton fused MoE, as aiconfigurator's `collector/sglang/collect_moe.py` times it.

Both GEMMs are the release's, with the tiles that it picks. Its Triton kernels for the activation and for the sum over
experts take the place of the CUDA ones, and move the same bytes. Left out: the router's top-k, three small copies, the
sort by expert, and the quantisation of both GEMMs' inputs to FP8.
"""

import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from engine_file import load, stand_in
from rows import CARDS, Row

PACKAGES = {
    "sglang-0.5.10": "sglang.srt.layers.moe.fused_moe_triton",
    "sglang-0.5.14": "sglang.srt.layers.moe.moe_runner.triton_utils",
}
FP8_BLOCK = 128
MIXTRAL_EXPERTS = 8


def unwritten_fp8(values: Any, group: int) -> tuple[Any, Any]:
    rows, columns = values.shape
    return torch.empty(rows, columns, dtype=torch.float8_e4m3fn), torch.empty(rows, columns // group)


def load_kernels_and_tiles(release: Path, row: Row) -> tuple[Any, Any]:
    package = PACKAGES[row.release]
    stand_in(package, get_config=lambda: None)
    stand_in("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=lambda: False)
    stand_in("sglang.srt.layers.moe.utils", get_moe_padding_size=lambda _uses_aiter: 0)
    stand_in("sglang.srt.layers.quantization.fp8_kernel", sglang_per_token_group_quant_fp8=unwritten_fp8)
    stand_in("sglang.srt.layers.quantization.int8_kernel")
    settings = SimpleNamespace(enable_deterministic_inference=False)
    stand_in("sglang.srt.server_args", get_global_server_args=lambda: settings)
    stand_in(
        "sglang.srt.utils",
        cpu_has_amx_support=lambda: False,
        get_bool_env_var=lambda _name: False,
        get_device_name=lambda: CARDS[row.card].device_name,
        is_cpu=lambda: False,
        is_cuda=lambda: True,
        is_hip=lambda: False,
        is_sm90_supported=lambda: torch.cuda.get_device_capability()[0] == 9,
    )
    return load(release, f"{package}.fused_moe_triton_kernels"), load(release, f"{package}.fused_moe_triton_config")


def balanced_experts(tokens: int, experts: int, topk: int) -> list[int]:
    """Each token's experts in turn, under the collector's `balanced` routing."""
    stride = math.ceil(experts / topk)
    firsts = [token if tokens >= stride else token * stride // tokens for token in range(tokens)]
    return [(first + choice * stride) % experts for first in firsts for choice in range(topk)]


def sorted_by_expert(chosen: list[int], experts: int, tile: int, room: int) -> list[Any]:
    """What `moe_align_block_size` returns. `room` is the size of its first result, which sets the GEMMs' grids."""
    pairs = len(chosen)
    by_expert: list[list[int]] = [[] for _ in range(experts)]
    for pair, expert in enumerate(chosen):
        by_expert[expert].append(pair)
    order: list[int] = []
    owners: list[int] = []
    for expert, own in enumerate(by_expert):
        order += own + [pairs] * (-len(own) % tile)
        owners += [expert] * math.ceil(len(own) / tile)
    results = order + [pairs] * (room - len(order)), owners + [0] * (math.ceil(room / tile) - len(owners)), [len(order)]
    return [torch.tensor(own, dtype=torch.int32) for own in results]


def prepare(release: Path, row: Row, only_gemms: bool = False) -> Callable[[], object]:
    kernels, tiles = load_kernels_and_tiles(release, row)
    tokens, hidden, width, experts, topk = row.shape.values()
    is_fp8 = row.kernel.endswith("-fp8")
    block_shape = [FP8_BLOCK, FP8_BLOCK] if is_fp8 else None
    weight_type = torch.float8_e4m3fn if is_fp8 else torch.bfloat16
    up = torch.empty(experts, 2 * width, hidden, dtype=weight_type)
    down = torch.empty(experts, hidden, width, dtype=weight_type)
    config = tiles.try_get_optimal_moe_config(
        up.shape, down.shape, topk, "fp8_w8a8" if is_fp8 else None, tokens, block_shape=block_shape
    )
    chosen = balanced_experts(tokens, experts, topk)
    ids = torch.tensor(chosen, dtype=torch.int32).view(tokens, topk)
    pairs, tile = len(chosen), config["BLOCK_SIZE_M"]
    room = pairs + min(pairs, experts + 1) * (tile - 1)
    routing = torch.empty(tokens, topk), ids, *sorted_by_expert(chosen, experts, tile, room)
    # The collector runs the Qwen models through `FusedMoE`, which knows that no expert is on another rank.
    is_whole_layer = row.release == "sglang-0.5.14" and experts != MIXTRAL_EXPERTS

    def gemm(inputs: Any, weights: Any, outputs: Any) -> None:
        scales = torch.empty(experts, *(size // FP8_BLOCK for size in weights.shape[1:])) if is_fp8 else None
        is_down = weights is down
        kernels.invoke_fused_moe_kernel(
            *(inputs, weights, None, outputs, None, scales, None, *routing),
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
            filter_expert=not is_whole_layer,
        )

    def layer() -> None:
        states = torch.empty(tokens, hidden, dtype=torch.bfloat16)
        gate_up = states.new_empty(tokens * topk, 2 * width)
        activated = states.new_empty(tokens * topk, width)
        outputs = states.new_empty(tokens, topk, hidden)
        gemm(states, up, gate_up)
        if not only_gemms:
            kernels.act_and_mul_triton(gate_up, activated, config, ids)
        gemm(activated, down, outputs)
        if not only_gemms:
            kernels.moe_sum_reduce_triton(outputs, states, 1.0)

    return layer
