import torch
from torch import Tensor
from vllm.third_party.deep_gemm import get_mk_alignment_for_contiguous_layout, m_grouped_fp8_gemm_nt_contiguous


def prepare(x: Tensor, x_scales: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    """The layout that an engine's dispatch writes: each expert's rows start a tile, and the scales are column-major."""
    tile, counts = get_mk_alignment_for_contiguous_layout(), offsets.diff().long()
    room = (counts + tile - 1) // tile * tile
    experts = torch.repeat_interleave(counts)
    places = torch.arange(len(experts), device=x.device) + (room.cumsum(0) - room - offsets[:-1])[experts]
    rows = max(int(room.sum()), tile)
    codes = x.new_zeros(rows, x.shape[1], dtype=torch.uint8)
    scales = x_scales.new_zeros(x_scales.shape[1], rows).T
    owners = offsets.new_full((rows,), -1)
    used = slice(len(places))
    codes[places], scales[places], owners[places] = x.view(torch.uint8)[used], x_scales[used], experts.int()
    return {"codes": codes.view(x.dtype), "scales": scales, "owners": owners, "places": places}


def run(
    codes: Tensor, scales: Tensor, owners: Tensor, places: Tensor, w: Tensor, w_scales: Tensor, out: Tensor
) -> None:
    padded = out.new_empty(len(codes), out.shape[1])
    m_grouped_fp8_gemm_nt_contiguous((codes, scales), (w, w_scales), padded, owners)
    out[: len(places)] = padded[places]
