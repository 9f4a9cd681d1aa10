import torch
from vllm.third_party.triton_kernels.numerics_details.mxfp import downcast_to_mxfp, upcast_from_mxfp
from vllm_rebuilt import rebuilt

hadacore_transform = rebuilt("quantization/hadamard/hadacore/hadamard_transform_cuda.cu", "_C.hadacore_transform")


def run(x: torch.Tensor, out: torch.Tensor, rounded: torch.Tensor | None) -> None:
    out.copy_(hadacore_transform(x.clone(), True))
    if rounded is not None:
        rounded.copy_(upcast_from_mxfp(*downcast_to_mxfp(out, torch.uint8, -1), out.dtype, -1))
