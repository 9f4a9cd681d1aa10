"""vLLM's Triton quantiser of activations, through its own wrapper."""

from torch import Tensor
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8


def run(x: Tensor, group_size: int, floor: float, power_of_two: bool) -> dict[str, Tensor]:
    codes, scales = per_token_group_quant_fp8(x.flatten(1), group_size, eps=floor, use_ue8m0=power_of_two)
    return {"codes": codes.view(x.shape), "scales": scales}
