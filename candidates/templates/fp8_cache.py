"""Quantises KV entries to FP8, and writes them to their slots in the KV cache.

Parameters are filled by name: see `dsconform list fp8/cache`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def quantize(groups: Tensor, floor: float, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of each run of the last axis, and its scale."""
    scales = groups.abs().amax(-1).clamp(min=floor) / 448
    if power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    return (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def run(
    entries: Tensor, slots: Tensor, cache: Tensor, layout: str, page_size: int, power_of_two: bool, k_scale: float
) -> None:
    x, slots = entries[slots >= 0].float(), slots[slots >= 0]

    def write(start: int, stride: int, *parts: Tensor) -> None:
        """Each page has a record for each entry, `stride` bytes apart from `start` on."""
        record = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], -1)
        records = cache[:, start : start + stride * page_size].unflatten(1, (page_size, stride))
        records[slots // page_size, slots % page_size, : record.shape[1]] = record

    if layout == "e4m3":
        return write(0, 576, (x / k_scale).clamp(-448, 448).to(torch.float8_e4m3fn))
    plain, group = {"v3.2": (512, 128), "v4": (448, 64), "indexer": (128, 128)}[layout]
    codes, scales = quantize(x[:, :plain].unflatten(1, (-1, group)), 1e-4, power_of_two)
    if layout == "v3.2":
        write(0, 656, codes, scales, x[:, plain:].bfloat16())
    elif layout == "v4":
        write(0, 576, codes, x[:, plain:].bfloat16())
        write(576 * page_size, 8, (scales.view(torch.int32) >> 23).to(torch.uint8))
    else:
        write(0, 128, codes)
        write(128 * page_size, 4, scales)
