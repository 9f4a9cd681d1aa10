"""Where a candidate runs. It is decided before torch is imported, since the emulated GPU has to be there first."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Literal

from dsconform.card import runtime, session

# On the `card`, torch has an emulated GPU. Without that, the `emulator` still gets Triton's launches.
Site = Literal["cpu", "gpu", "card", "emulator"]


def _may_have_gpu() -> bool:
    # The second is Windows' device for Linux programs.
    has_device = sys.platform != "linux" or any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg"))
    return has_device and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and session.SETTINGS not in os.environ


def _has_gpu() -> bool:
    if not _may_have_gpu():
        return False
    import torch

    return bool(torch.cuda.is_available())


def _can_have_card() -> bool:
    """torch's build for CPUs cannot use the card, and `cargo install` leaves out its library."""
    torch = importlib.util.find_spec("torch")
    with contextlib.suppress(runtime.EmulationError, FileNotFoundError):
        runtime.find_library()
        return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libc10_cuda.so").exists())
    return False


def choose_site(asked: str | None, kind: str, card: str) -> Site:
    launches_kernels = kind != "python"
    without_gpu = "emulator" if launches_kernels else "cpu"
    if asked not in (None, "gpu", without_gpu):
        raise RuntimeError(f"a {kind} candidate runs on the gpu or the {without_gpu}")
    if asked != without_gpu and _has_gpu():
        return "gpu"
    if asked == "gpu":
        raise RuntimeError("torch finds no GPU")
    if not launches_kernels:
        return "cpu"
    # torch remembers that it has found no GPU. A `launcher` has no other way, and gets the reason as an error.
    if kind == "triton" and ("torch" in sys.modules or not _can_have_card()):
        return "emulator"
    session.plug_in(card)
    # The harness judges these launches, and an emulation around it must not.
    del os.environ[session.JOURNALS]
    return "card"
