from torch import Tensor, tensor
from vllm_rebuilt import rebuilt

concat_and_cache_mla = rebuilt("cache_kernels.cu", "_C_cache_ops.concat_and_cache_mla")


def run(entries: Tensor, slots: Tensor, cache: Tensor, layout: str, page_size: int, k_scale: float = 1.0) -> None:
    kind, width = ("fp8_ds_mla", 656) if layout == "v3.2" else ("fp8", 576)
    pages = cache[:, : page_size * width].unflatten(1, (page_size, width))
    concat_and_cache_mla(entries[:, :512], entries[:, 512:], pages, slots, kind, tensor(k_scale, device=cache.device))
