"""Each `racy` case lacks the synchronisation that its twin has. test_card.py runs them under `--dsconform-card`."""

import pytest
import torch
from kernels import add

each = pytest.mark.parametrize("waits", [True, False], ids=["sound", "racy"])


def doubled(x):
    out = torch.empty_like(x)
    add[(1,)](x, x, out, len(x), 128)
    return out


@each
def test_a_kernel_after_an_operator(waits):
    x, side = torch.ones(100, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert doubled(x).sum().item() == 200


@each
def test_a_copy_after_a_kernel(waits):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        out = doubled(torch.ones(100, device="cuda"))
    if waits:
        side.synchronize()
    assert out.cpu().sum() == 200


@each
def test_columns_of_one_tensor(waits):
    x = torch.zeros(8, 10, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:, :5] += 1
    x[:, 5 if waits else 4 :] += 2


@each
def test_branches_of_a_graph(waits):
    x, side, graph = torch.ones(100, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    doubled(x)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = doubled(x)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        x += 1
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    graph.replay()
    assert out[0].item() == 4


@each
def test_a_download(waits):
    on_host = doubled(torch.ones(100, device="cuda")).to("cpu", non_blocking=True)
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    assert on_host.sum() == 200


@each
def test_a_staging_buffer_that_is_filled_again(waits):
    staging, parts = torch.empty(4, pin_memory=True), []
    for step in range(2):
        parts.append(staging.fill_(step).to("cuda", non_blocking=True))
        if waits:
            torch.cuda.synchronize()
    assert torch.cat(parts).sum().item() == 4


def test_sound_temporaries_in_pinned_memory():
    parts = [torch.full((4,), own).pin_memory().to("cuda", non_blocking=True) for own in (1, 2, 3)]
    assert torch.cat(parts).sum().item() == 24


def test_slots_that_indices_choose():
    cache, slots = torch.zeros(8, device="cuda"), torch.arange(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        cache.index_fill_(0, slots, 1.0)
    cache[4:] += 1
