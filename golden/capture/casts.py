"""Records torch's own casts to and from the 8-bit formats. `run.py` starts it, as `casts.py OUTPUT`."""

import sys
from pathlib import Path

import torch

from environments import TORCH
from traces import file_content, provenance, write_atomically

# torch has a type for float4 (e2m1), but no cast to or from it.
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")


def _inputs(decoded: torch.Tensor) -> torch.Tensor:
    """Every value and midpoint, the steps past each end of the range, their float32 neighbours, and the specials."""
    values = decoded[decoded.isfinite()].double().abs().unique()
    past_largest = values[-1] + (values[-1] - values[-2]) * torch.tensor([1.0, 2.0, 4.0])
    limits = torch.finfo(torch.float32)
    grid = torch.cat([torch.zeros(1), values, past_largest]).unique()
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([limits.tiny, limits.max, torch.inf])]).float()
    sizes = torch.cat([points, points.nextafter(torch.tensor(0.0)), points.nextafter(torch.tensor(torch.inf))]).unique()
    return torch.cat([sizes, -sizes, torch.tensor([torch.nan])])


def _content() -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    for name in _FORMATS:
        dtype = getattr(torch, name)
        decoded = torch.arange(256).to(torch.uint8).view(dtype).float()
        inputs = _inputs(decoded)
        tensors |= {
            f"{name}.decoded": decoded,
            f"{name}.inputs": inputs,
            f"{name}.codes": inputs.to(dtype).view(torch.uint8),
        }
    description = "The value of every code of the 8-bit formats, and the codes that float32 values are cast to."
    return file_content(tensors, provenance(TORCH) | {"format": "dsconform-casts-1", "description": description})


if __name__ == "__main__":
    write_atomically(Path(sys.argv[1]) / "casts.safetensors", _content())
