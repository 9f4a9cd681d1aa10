"""Times calls on tensors that are already in place, and whose values change from call to call."""

import functools
import statistics
from collections.abc import Callable
from time import perf_counter

import torch

from dsconform.candidate.call import Call
from dsconform.candidate.graph import capture_on_gpu

Work = Callable[[], object]

# The finite values at each end of an input that are shuffled, and the elements among which they are sought.
_MOVED, _SEARCHED = 1024, 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# In one batch, `prepare` may take this many seconds, or as long as the calls. The other calls then go without.
_PREPARING = 0.02
_GRAPH_CALLS = 32
# More seconds than a synchronisation takes.
_DRAIN = 2e-4
# Taken before the candidate is imported, as `perf_counter` is.
_milliseconds = torch.cuda.Event.elapsed_time


def _shuffler(values: torch.Tensor) -> Work:
    """Shuffles the ends of a flat tensor, which are what the harness judges. Padding is NaN, and stays."""
    count, start = len(values), max(0, len(values) - _SEARCHED)
    first, last = (values[own].float().isfinite().nonzero()[:, 0] for own in (slice(_SEARCHED), slice(start, count)))
    indices = torch.cat([first[:_MOVED], start + last[-_MOVED:]]).unique()
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0), device="cpu")
    bits, sources = values.view(_INTEGERS[values.element_size()]), indices[order.to(indices.device)]
    return lambda: bits.index_copy_(0, indices, bits.index_select(0, sources))


@functools.cache
def _flush_buffer() -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _by_events(work: Work) -> tuple[float, float]:
    """The seconds of `work` from a cold L2 cache, and those for which the GPU went on after its stream had finished."""
    start, end, drained = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    _flush_buffer().zero_()
    start.record()
    work()
    end.record()
    torch.cuda.synchronize()
    drained.record()
    drained.synchronize()
    return _milliseconds(start, end) / 1e3, _milliseconds(end, drained) / 1e3


class Clock:
    """By the wall clock on a CPU, and by events on a GPU, where time that it waits for Python counts.

    `prepared` runs `prepare`, and gives the function with its arguments.
    """

    def __init__(self, call: Call, prepared: Callable[[], Work], is_on_gpu: bool) -> None:
        self._prepared, self._is_on_gpu = prepared, is_on_gpu
        floats = (call.storage(name).view(own.dtype) for name, own in call.inputs.items() if own.is_floating_point())
        self._shufflers = [_shuffler(values) for values in floats]
        workspaces = (call.storage(own["name"]) for own in call.layout if own["role"] == "workspace")
        self._zeroed = [storage for storage in workspaces if not storage.any()]

    def _clear(self) -> None:
        for storage in self._zeroed:
            storage.zero_()

    def _shuffle(self) -> None:
        self._clear()
        for shuffle in self._shufflers:
            shuffle()

    def batch(self, calls: int) -> dict[str, float]:
        """The `seconds` of so many calls, and the `untimed` ones between them."""
        start = perf_counter()
        seconds = self._time(calls)
        return {"seconds": seconds, "untimed": perf_counter() - start - seconds}

    def _time(self, calls: int) -> float:
        timed, preparing, drains = 0.0, 0.0, []
        for _ in range(calls):
            self._shuffle()
            start = perf_counter()
            if preparing <= max(_PREPARING, timed):
                work = self._prepared()
                preparing += perf_counter() - start
            if self._is_on_gpu:
                seconds, drain = _by_events(work)
                drains.append(drain - seconds)
            else:
                start = perf_counter()
                work()
                seconds = perf_counter() - start
            timed += seconds
        if len(drains) > 2 and statistics.median(drains) > _DRAIN:
            raise RuntimeError("most of its work goes on after it returns, on a stream that it does not wait for")
        return timed

    def once_more(self) -> object:
        """The result of one more call, on the inputs as they are."""
        self._clear()
        return self._prepared()()


class GraphClock(Clock):
    """Two events cost as much as a tiny kernel. So this takes what many calls add to a graph of as many flushes."""

    def __init__(self, call: Call, prepared: Callable[[], Work]) -> None:
        super().__init__(call, prepared, is_on_gpu=True)
        work = prepared()
        _by_events(work)  # It compiles and tunes, which a capture does not allow.

        def steps(own: Work) -> None:
            for _ in range(_GRAPH_CALLS):
                self._shuffle()
                _flush_buffer().zero_()
                own()

        self._whole, self._flushes = (capture_on_gpu(functools.partial(steps, own))[0] for own in (work, lambda: None))
        self._single, self._result = capture_on_gpu(work)

    def _time(self, calls: int) -> float:
        self._prepared()
        replays = -(-calls // _GRAPH_CALLS)
        added = sum(_by_events(self._whole.replay)[0] - _by_events(self._flushes.replay)[0] for _ in range(replays))
        return calls * added / (replays * _GRAPH_CALLS)

    def once_more(self) -> object:
        self._clear()
        self._prepared()
        self._single.replay()
        return self._result
