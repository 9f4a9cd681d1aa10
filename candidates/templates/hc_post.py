"""V4's hyper-connection write.

Parameters are filled by name: see `dsconform list hc/post`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor, norm_epsilon: float) -> dict[str, Tensor]:
    out = (post[..., None] * update[:, None] + torch.einsum("tij,tih->tjh", comb, streams.float())).to(streams.dtype)
    return {"out": out, "norm_factor": torch.rsqrt(out.float().square().mean((1, 2)) + norm_epsilon)}
