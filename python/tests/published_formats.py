"""Stores a tiny V4.1 as the published one is: dense matrices in FP8 with 32 x 32 blocks, routed experts in MXFP4."""

import torch

_BLOCK = 32
_IN_FP8 = (".wq_a.", ".wq_b.", ".attn.wkv.", ".wo_a.", ".wo_b.", ".shared_experts.")
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantize(checkpoint) -> None:
    """Replaces those matrices with codes and scales. Their widths must be multiples of 32."""
    for name, weight in list(checkpoint.weights.items()):
        if ".experts." in name:
            scaled, scales = _scaled(weight, 1, float(_FP4[-1]))
            nibbles = (scaled.abs()[..., None] - _FP4).abs().argmin(-1) + 8 * (scaled < 0)
            codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).view(torch.int8)
        elif any(part in name for part in _IN_FP8):
            scaled, scales = _scaled(weight, _BLOCK, torch.finfo(torch.float8_e4m3fn).max)
            codes = scaled.to(torch.float8_e4m3fn)
        else:
            continue
        checkpoint.weights |= {name: codes, name.removesuffix("weight") + "scale": scales}
    checkpoint.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }


def _scaled(weight: torch.Tensor, block_rows: int, largest_code: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix divided by a power of two for each block, and those powers."""
    blocks = weight.float().reshape(-1, block_rows, weight.shape[1] // _BLOCK, _BLOCK)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest_code).log2().ceil().exp2()
    return (blocks / scales).reshape(weight.shape), scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
