import torch
from torch import Tensor
from vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache import fused_save_compress_norm as compress


def run(
    values: Tensor,
    gates: Tensor | None,
    norm_weight: Tensor,
    sequences: Tensor | None,
    positions: Tensor | None,
    state: Tensor | None,
    entries: Tensor,
    epsilon: float,
) -> None:
    if gates is None or sequences is None or positions is None or state is None:  # ratio 1
        zeros = torch.zeros(len(values), dtype=torch.int64)
        compress(values, zeros, None, zeros, None, None, norm_weight, epsilon, 1, entries)
        return
    _, requests, lengths = sequences.unique_consecutive(return_inverse=True, return_counts=True)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    both, slots = torch.cat([values, gates], 1), 2 * sequences + positions % 2
    compress(both, positions, state.flatten(2), slots, starts, requests.int(), norm_weight, epsilon, 2, entries)
