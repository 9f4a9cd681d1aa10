"""Memory that takes no room until it is written, and that the harness can map too."""

import ctypes
import mmap
import os
import tempfile
import weakref
from pathlib import Path

import torch

from dsconform import Unsupported

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
# A larger allocation of the emulated GPU starts as untouched zeros.
_POISONED_ON_CARD = 256 << 20
_files: dict[int, Path] = {}


def memory(address: int, size: int) -> memoryview:
    """Bytes of a tensor on the CPU, without numpy."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def file_of(address: int) -> Path | None:
    """The file behind the shared storage that starts at `address`."""
    return _files.get(address)


def _forget(address: int, path: Path) -> None:
    if _files.get(address) == path:
        del _files[address]
    path.unlink(missing_ok=True)


def _shared(size: int) -> torch.Tensor:
    descriptor, name = tempfile.mkstemp(dir=os.environ["DSCONFORM_SCRATCH"], prefix="buffer-")
    try:
        os.ftruncate(descriptor, size)
        mapping = mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
    storage = torch.frombuffer(mapping, dtype=torch.uint8)
    _files[storage.data_ptr()] = Path(name)
    weakref.finalize(mapping, _forget, storage.data_ptr(), Path(name))
    return storage


def untouched_zeros(size: int, device: str) -> torch.Tensor:
    """`size` bytes for a site. The emulator's are a sparse file, which a launch only names."""
    try:
        if device == "gpu":
            return torch.zeros(size, dtype=torch.uint8, device="cuda")
        if device == "card":
            storage = torch.empty(size, dtype=torch.uint8, device="cuda")
            return storage.zero_() if size <= _POISONED_ON_CARD else storage
        if device == "emulator":
            return _shared(size)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8)
    except (OSError, RuntimeError) as error:
        raise Unsupported(f"there is no room for a tensor of {size / 2**30:.1f} GiB") from error
