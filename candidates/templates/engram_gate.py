"""Adds Engram's value to each residual stream, by a gate of how well the stream matches its key.

Parameters are filled by name: see `dsconform list engram/gate`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    streams: Tensor, kv: Tensor, q_weight: Tensor, k_weight: Tensor, is_text: Tensor | None, hidden: int, epsilon: float
) -> Tensor:
    x, parts = streams.float(), kv.float().unflatten(1, (-1, hidden))
    keys, value = parts[:, :-1], parts[:, -1:]
    unit_x, unit_keys = (torch.nn.functional.rms_norm(own, [hidden], eps=epsilon) for own in (x, keys))
    dots = (unit_x * q_weight * unit_keys * k_weight).sum(-1, keepdim=True) / hidden**0.5
    gates = dots.abs().clamp(min=1e-6).sqrt().copysign(dots).sigmoid()
    return x + (gates if is_text is None else gates * is_text[:, None, None]) * value
