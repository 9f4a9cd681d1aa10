"""Quantises groups of 128 to e4m3.

Parameters are filled by name: see `dsconform list fp8/quantize`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def quantize(groups: Tensor, floor: float, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of each run of the last axis, and its scale."""
    scales = groups.abs().amax(-1).clamp(min=floor) / 448
    if power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    return (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def run(x: Tensor, rounded: Tensor | None, floor: float, power_of_two: bool) -> dict[str, Tensor]:
    codes, scales = quantize(x.float(), floor, power_of_two)
    if rounded is not None:
        rounded.copy_(codes.float() * scales[..., None])
    return {"codes": codes, "scales": scales}
