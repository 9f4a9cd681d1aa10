import functools

import torch
from vllm.third_party.triton_kernels.numerics_details.mxfp import downcast_to_mxfp, upcast_from_mxfp

SIGNS = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 7).cuda()
hadamard = torch.compile(lambda x: ((x.float()[:, None] * SIGNS).sum(-1) / 128**0.5).to(x.dtype), dynamic=True)


def run(x: torch.Tensor, rounded: torch.Tensor | None) -> dict[str, torch.Tensor]:
    out = hadamard(x)
    if rounded is None:
        return {"out": out}
    return {"out": out, "rounded": upcast_from_mxfp(*downcast_to_mxfp(out, torch.uint8, -1), out.dtype, -1)}
