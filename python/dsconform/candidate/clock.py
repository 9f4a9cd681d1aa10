"""Times calls on tensors that are already in place."""

import functools
import time
from collections.abc import Callable

import torch


def on_cpu(work: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return time.perf_counter() - start


@functools.cache
def _flush_buffer() -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def on_gpu(work: Callable[[], object], calls: int) -> float:
    """By device events, each call from a cold L2 cache. Time that the card spends waiting for Python counts."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in events:
        _flush_buffer().zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return float(sum(start.elapsed_time(end) for start, end in events)) / 1e3
