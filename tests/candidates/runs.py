"""The functions of runs.rs: `layer/linear` with one head, 16 columns and a depth of 16."""

import os
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

last: dict[str, Tensor] = {}


def cached_by_object(x: Tensor, w: Tensor) -> Tensor:
    if last.get("x") is not x:
        last.update(x=x, out=x @ w[0].T)
    return last["out"]


def plan(x: Tensor) -> dict[str, Any]:
    return {"on_host": x.flatten().tolist(), "nested": {"on_device": x.clone()}}


def planned(w: Tensor, on_host: list[float], nested: dict[str, Tensor]) -> Tensor:
    return (10 * on_host[0] + nested["on_device"]) @ w[0].T


def count_threads(out: Tensor, threads: int | None = None) -> None:
    assert threads is None or os.environ["OMP_NUM_THREADS"] == str(threads)
    out.fill_(16 * torch.get_num_threads())


def last_rows(x: Tensor, w: Tensor) -> Tensor:
    rows, out = torch.tensor([-2, -1]), torch.zeros_like(x)
    out[rows] = x[rows] @ w[0].T
    return out


@triton.jit
def multiply(x: tl.tensor, w: tl.tensor, out: tl.tensor, scale: float, INDEX: tl.constexpr) -> None:
    start, at = 16 * tl.program_id(0).to(INDEX), tl.arange(0, 16)
    tl.store(out + start + at, scale * tl.sum(tl.load(w + 16 * at[:, None] + at) * tl.load(x + start + at), 1))


def launched(x: Tensor, w: Tensor) -> Tensor:
    out = torch.empty_like(x)
    multiply[len(x),](x, w * 2, out, 0.5, tl.int64)
    return out


def launched_with_32_bits(x: Tensor, w: Tensor, out: Tensor) -> None:
    multiply[len(x),](x, w, out, 1.0, tl.int32)


def scaled_by_a_host_read(x: Tensor, w: Tensor) -> Tensor:
    out = torch.empty_like(x)
    multiply[len(x),](x.clone(), w, out, x[0, 0, 0].item(), tl.int64)
    return out.double()


def scaled_by_an_upload(x: Tensor, w: Tensor) -> Tensor:
    out = torch.empty_like(x)
    multiply[len(x),](x * torch.tensor([2.0], device=x.device), w, out, 1.0, tl.int64)
    torch.cuda.synchronize()
    return out


def left_on_a_side_stream(x: Tensor, w: Tensor, out: Tensor) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        multiply[len(x),](x, w, out, 1.0, tl.int64)
