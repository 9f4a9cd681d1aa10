"""`fp8/quantize` as an operation of your own: e4m3 codes with a scale for each 128 values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def reference(x: Tensor, floor: float, power_of_two: bool) -> dict[str, Tensor]:
    scales = x.float().abs().amax(-1).clamp(min=floor) / 448
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    codes = (x / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"scales": scales, "codes": codes, "rounded": (codes.float() * scales[..., None]).to(x.dtype)}


def inputs(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    uneven = torch.randn(5, 7, 128) * torch.tensor([1, 0, 1e-5, 300, 1])[:, None, None]
    uneven[4, :, 3] = 2e5
    for label, power_of_two in ("quotient", False), ("power-of-two", True):
        settings = {"floor": 1e-4, "power_of_two": power_of_two}
        yield f"plain-{label}", settings | {"x": torch.randn(5, 56, 128).bfloat16()}
        yield f"plain-{label}", settings | {"x": torch.randn(5, 7, 128)}
        yield f"uneven-{label}", settings | {"x": uneven.bfloat16()}
