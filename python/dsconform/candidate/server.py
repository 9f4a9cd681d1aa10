"""Answers the harness's requests with a user's function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from dsconform import Unsupported
from dsconform.candidate.binding import Binding
from dsconform.candidate.call import Call
from dsconform.candidate.card_ops import CardOps
from dsconform.candidate.channel import Channel, Message
from dsconform.candidate.clock import Clock, GraphClock
from dsconform.candidate.function import Function
from dsconform.candidate.graph import capture_on_gpu, refreshed
from dsconform.candidate.host_ops import EmulatedOps, GuardedOps
from dsconform.candidate.pretend_cuda import Gpu, PretendCuda, describe_gpu
from dsconform.candidate.site import Site
from dsconform.candidate.threads import on_threads
from dsconform.card import runtime

if TYPE_CHECKING:
    from dsconform.candidate.triton_launch import Emulator
    from dsconform.candidate.tuning import Tuning

PROTOCOL = "dsconform-protocol-1"
_ABILITIES = ["graphs", "hollow", "threads", "data_flow", "timing"]


class Server:
    """Serves one function, with its `prepare`."""

    def __init__(
        self,
        channel: Channel,
        opening: Message,
        site: Site,
        function: str,
        binding: Binding,
        prepare: str | None,
        kind: str,
    ) -> None:
        self._site, self._is_triton = site, kind == "triton"
        self.device = "emulator" if site == "card" else site
        """As the protocol names it."""
        self._card = CardOps(channel, has_one_device=self._is_triton) if site == "card" else None
        self._uncredited: dict[str, str] = {}
        self.needs_restart = False
        """Whether the harness must start a new process for the next case."""
        self._names = opening["names"]
        self._software = f"torch {torch.__version__}"
        self._emulator: Emulator | None = None
        self._tuning: Tuning | None = None
        self._call: Call | None = None
        self._prepared: dict[str, Any] = {}
        self._replay: Callable[[], object] | None = None
        """The graph of this run of calls, which gives what the function returned."""
        self._clock: Clock | None = None
        if kind != "python":
            self._set_up_triton(channel, Gpu(**opening["gpu"]))
        torch.set_grad_enabled(False)
        with self._as_on_device():
            self._function = Function(function, binding)
            self._prepare = Function(prepare, Binding()) if prepare else None
        binding.require_known_outputs(self._names)
        # The names that `prepare` adds are known only once it has run.
        (self._prepare or self._function).require_known(self._names)

    def _set_up_triton(self, channel: Channel, gpu: Gpu) -> None:
        import triton

        from dsconform.candidate.triton_driver import Driver
        from dsconform.candidate.triton_launch import Emulator
        from dsconform.candidate.tuning import Tuning, run_once

        self._software += f" and triton {triton.__version__}"
        if self._site == "gpu":
            self._tuning = Tuning(run_once)
            return
        if card_ops := self._card:
            triton.runtime.driver.active.get_benchmarker = lambda: card_ops.compile_only
            self._tuning = Tuning(card_ops.compile_only)
            return
        self._emulator = Emulator(channel, EmulatedOps())
        driver = Driver(self._emulator, gpu)
        driver.install()
        describe_gpu(gpu)
        self._tuning = Tuning(driver.compile_only)

    def _as_on_device(self) -> contextlib.AbstractContextManager[object]:
        return PretendCuda(self._emulator.ops.flow) if self._emulator else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watching(self, call: Call) -> Iterator[None]:
        """Guards everything that runs on the tensors of `call` against running out of memory."""
        if self.device == "gpu" or not (self._card or self._emulator or call.huge):
            try:
                yield
            except torch.cuda.OutOfMemoryError as error:
                if not call.huge:
                    raise
                raise Unsupported("the GPU has no room for a call of this size") from error
            return
        ops = self._card or (self._emulator.ops if self._emulator else GuardedOps(self.device))
        ops.huge = set(call.huge)
        with ops:
            yield

    def greeting(self) -> Message:
        hardware = torch.cuda.get_device_name() if self.device == "gpu" else None
        threads = torch.get_num_threads() if self.device == "cpu" else None
        site = {"device": self.device, "hardware": hardware, "software": self._software, "threads": threads}
        return {"type": "ready", "protocol": PROTOCOL, "abilities": _ABILITIES, **site}

    def autotuner_state(self) -> Message:
        """The keys of a reply that describe the autotuners."""
        if self._tuning is None or not self._tuning.chosen:
            return {}
        return {"tunings": self._tuning.count, "tuning": " and ".join(self._tuning.chosen)}

    def answer(self, request: Message) -> Message:
        with self._card.serving() if self._card else contextlib.nullcontext():
            return self._answer(request)

    def _answer(self, request: Message) -> Message:
        if request["type"] == "time" or request.get("timed"):
            return {"type": "done"} | self._time(request)
        self._clock = None
        with on_threads(request["settings"].get("threads") if self.device == "cpu" else None):
            call = self._load(request)
            if request["type"] == "run":
                return {"type": "done"} | self._run(call, request)
        self._start_clock(call, request.get("graph", False))
        return {"type": "done"}

    def _start_clock(self, call: Call, is_graph: bool) -> None:
        def prepared() -> Callable[[], object]:
            self._run_prepare(call, is_replay=is_graph)
            return self._bound(call)

        self.needs_restart = is_graph  # A capture that fails leaves its stream unusable.
        self._clock = GraphClock(call, prepared) if is_graph else Clock(call, prepared, self.device == "gpu")
        self.needs_restart = False

    def _time(self, request: Message) -> Message:
        assert self._clock is not None and self._call is not None, "timed calls follow `load`"
        if request["type"] == "time":
            return self._clock.batch(request["calls"])
        # Outputs that were poisoned again would tell the function that this call is judged.
        self._call.fill(request, only_inputs=True)
        self._call.take(self._clock.once_more())
        self._call.write_back()
        return {}

    def _load(self, request: Message) -> Call:
        follows = request.get("follows", False)
        if self._tuning and not follows:
            self._tuning.choose(request.get("tuning"))
        if follows and self._call is not None and self._call.layout == request["tensors"]:
            self._call.fill(request)
        else:
            self._call, self._prepared, self._replay = None, {}, None  # Their memory is free for the next.
            self._call = Call(request, self._site)
        self._run_prepare(self._call, is_replay=self._replay is not None)
        return self._call

    def _run_prepare(self, call: Call, is_replay: bool) -> None:
        if self._emulator:
            self._emulator.spans, self._emulator.is_preparing = call.spans, True
            self._emulator.ops.flow.start(call)
        if self._card:
            self._card.is_preparing = True
            self._card.start(call)
        with self._watching(call):
            with self._as_on_device():
                prepared = self._prepare.bind(call.values, self._names)() if self._prepare else None
            if not isinstance(prepared, dict | None):
                raise TypeError(f"`prepare` returns a dict of more arguments; got a {type(prepared).__name__}")
            self._prepared = refreshed(self._prepared, prepared or {}, set(call.spans)) if is_replay else prepared or {}
        if self._emulator:
            self._emulator.is_preparing = False
        if self._card:
            self._card.is_preparing = False

    def _bound(self, call: Call) -> Callable[[], object]:
        return self._function.bind(call.values | self._prepared, self._names)

    def _compute(self, call: Call) -> object:
        with self._as_on_device():
            return self._bound(call)()

    def _run(self, call: Call, request: Message) -> Message:
        is_capture = request.get("graph", False) and self._replay is None
        if is_capture and self.device != "cpu":
            # An engine warms a function up before it captures it, so what is set up once is not in the graph.
            with self._watching(call):
                call.take(self._compute(call))
            self._uncredited = self._card.flow.uncredited(call) if self._card else {}
            call.fill(request)
            self._run_prepare(call, is_replay=True)
            if self._card and self._is_triton:
                self._replay = self._replay_with_stale_reads(self._card, call, request)
        # The card's graphs are replayed by its runtime, out of torch's sight, so the warm-up stands for them.
        is_unseen = self._card is not None and (is_capture or self._replay is not None)
        with contextlib.nullcontext() if is_unseen else self._watching(call):
            result = self._replay() if self._replay else self._capture(call) if is_capture else self._compute(call)
            reply: Message = {"converted": call.take(result)}
        call.write_back()
        if self._emulator:
            reply["uncredited"] = self._emulator.ops.flow.uncredited(call)
        if self._card:
            reply["uncredited"] = self._uncredited if is_unseen else self._card.flow.uncredited(call)
        return reply | self.autotuner_state()

    def _replay_with_stale_reads(self, card: CardOps, call: Call, request: Message) -> Callable[[], object] | None:
        """For a function that waits for the GPU, and so cannot be captured. A graph would keep the host's values."""
        waits = runtime.ask("waits")
        with self._watching(call), card.reading() as reads:
            self._compute(call)
        has_waited = runtime.ask("waits") > waits
        call.fill(request)
        self._run_prepare(call, is_replay=True)

        def replay() -> object:
            with self._watching(call), card.reading(reads):
                return self._compute(call)

        return replay if reads or has_waited else None

    def _capture(self, call: Call) -> object:
        """Computes `call`, and keeps a function that replays it."""
        if self.device == "cpu":
            self._replay = lambda: self._compute(call)
            return self._replay()
        if self._emulator:
            with self._emulator.ops.capturing() as graph:
                result = self._compute(call)
        else:
            self.needs_restart = True  # A capture that fails leaves its stream unusable.
            graph, result = capture_on_gpu(self._bound(call))
            self.needs_restart = False
            graph.replay()

        def replay() -> object:
            graph.replay()
            return result

        self._replay = replay
        return result
