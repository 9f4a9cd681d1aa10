"""A Triton driver for a GPU that is not there. Triton specialises and compiles as usual; only the launch differs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from dsconform.candidate.pretend_cuda import DEVICE, Gpu
from dsconform.candidate.triton_launch import Emulator, Launcher

_OLDEST = (3, 4)


class Driver:
    """The part of Triton's driver, and of its `utils`, that launching a kernel needs."""

    def __init__(self, emulator: Emulator, gpu: Gpu) -> None:
        self._emulator, self._gpu = emulator, gpu
        self.utils = self
        self.launcher_cls = functools.partial(Launcher, emulator)

    def install(self) -> None:
        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
            raise RuntimeError(f"the emulator needs Triton 3.4 or later, and this is {triton.__version__}")
        triton.runtime.driver.set_active(self)
        # Engines look for an active backend before they import their kernels.
        backends["nvidia"].driver.is_active = staticmethod(lambda: True)

    def compile_only(self, launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        """Replaces the benchmark. Nothing can be timed, but compiling rules out what the GPU has no room for."""
        self._emulator.only_compiles = True
        try:
            launch()
        finally:
            self._emulator.only_compiles = False
        return [1.0] * len(quantiles)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return self.compile_only

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 10 * self._gpu.major + self._gpu.minor, self._gpu.warp_size)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return DEVICE

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._gpu.shared_memory_per_block_optin,
            "multiprocessor_count": self._gpu.multi_processor_count,
            "max_num_regs": 65536,
            "warpSize": self._gpu.warp_size,
        }

    def load_binary(self, name: str, *_: object) -> tuple[str, str, int, int, int]:
        """A module, a function, registers, spills, and the most threads. Wrappers divide by the registers."""
        return name, name, 64, 0, 1024

    def unload_module(self, module: str) -> None:
        pass
