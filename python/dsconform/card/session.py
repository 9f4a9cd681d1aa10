"""Plugs the emulated GPU into this process."""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dsconform.card import runtime
from dsconform.card.imports import after_import
from dsconform.card.journal import Journal, Summary
from dsconform.card.redirection import redirect_cuda_python, redirect_cute_dsl, redirect_library
from dsconform.card.runtime import EmulationError
from dsconform.card.toolkit import use_nvcc_from_pip

SETTINGS = "DSCONFORM_EMULATION"
JOURNALS = "DSCONFORM_JOURNAL"


class KernelFault(AssertionError):
    """A kernel raced, left its bounds or misbehaved otherwise."""


class Inconclusive(RuntimeError):
    """The program needs something that the emulated GPU lacks, so nothing is known of its kernels."""


def _loaded(prefix: str) -> set[Path]:
    """The libraries of this process whose names start so."""
    paths = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return {path for path in paths if path.name.startswith(prefix)}


def _run_torch_on_cpu() -> None:
    from dsconform.card import torch_operators

    torch_operators.install()


@functools.cache
def attach() -> None:
    """Adapts the libraries that need more than the stand-ins, which this process has already."""
    # Machines without a GPU often hide all of them, and engines read this themselves.
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    use_nvcc_from_pip()
    after_import("torch", _run_torch_on_cpu)
    after_import("cutlass.base_dsl.env_manager", redirect_cute_dsl)
    after_import("cuda.bindings.cyruntime", redirect_cuda_python)


def _load_stand_ins(folder: Path) -> None:
    if sys.platform != "linux":
        raise EmulationError("the emulated GPU needs Linux")
    if _loaded("libcuda.so"):
        raise EmulationError("NVIDIA's driver is loaded already; ask for the emulated GPU before you import torch")
    runtimes = _loaded("libcudart") | _loaded("libcublasLt")
    os.environ.update(runtime.ask("install", folder=str(folder), library=str(runtime.find_library()), settings={}))
    for preloaded in os.environ["LD_PRELOAD"].split(":"):
        if Path(preloaded).parent == folder:
            ctypes.CDLL(preloaded, ctypes.RTLD_GLOBAL)
    for path in runtimes:
        redirect_library(path)


@functools.cache
def _journal_of_process() -> Path:
    folder = Path(tempfile.mkdtemp(prefix=".dsconform-", dir=os.environ.get("DSCONFORM_SCRATCH")))
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    journal = folder / "journal"
    if SETTINGS in os.environ:
        journal.touch()
        os.environ[JOURNALS] = ":".join(filter(None, [str(journal), os.environ.get(JOURNALS)]))
    else:
        _load_stand_ins(folder)
    attach()
    torch = sys.modules.get("torch")
    if torch is not None and torch.version.cuda and not torch.cuda.is_available():
        raise EmulationError("torch has looked for a GPU already, and remembers that it found none; ask for it earlier")
    return journal


def plug_in(card: str, waivers: str | os.PathLike[str] | None = None, **settings: object) -> Journal:
    """Gives this process and its children an emulated GPU, which stays. The journal has what happens from now on."""
    card, journal = card.strip().lower(), _journal_of_process()
    torch, present = sys.modules.get("torch"), json.loads(os.environ[SETTINGS])["card"]
    if card != present and torch is not None and torch.cuda.is_initialized():
        raise EmulationError(f"torch is using an emulated {present} already, so it cannot be changed for {card}")
    configure(card=card, **settings)
    if waivers is not None:
        configure(waivers=runtime.ask("waivers", path=os.fspath(waivers)))
    return Journal(journal)


def configure(**settings: object) -> None:
    """Changes those of runtime/src/settings.rs."""
    changed = json.loads(os.environ[SETTINGS]) | settings
    runtime.ask("configure", settings=changed)
    os.environ[SETTINGS] = json.dumps(changed)


class Emulation:
    """What `with emulate(...)` gives."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lines = ""

    def summary(self) -> Summary:
        """The kernels that have run since the block began."""
        self._lines += self._journal.take()
        return Summary.of(self._lines)


@contextlib.contextmanager
def emulate(card: str = "h100", *, seed: int = 0, waivers: str | os.PathLike[str] | None = None) -> Iterator[Emulation]:
    """Runs the block with an emulated GPU. It raises `KernelFault` if a kernel faulted, even if the error was caught.

    Otherwise it raises `Inconclusive` if the GPU lacked something. The GPU stays for the rest of the process.
    """
    emulation = Emulation(plug_in(card, waivers, seed=seed))
    try:
        yield emulation
    finally:
        summary = emulation.summary()
        if summary.faults:
            raise KernelFault("\n".join(summary.faults))
        if summary.gaps:
            raise Inconclusive("\n".join(summary.gaps))
