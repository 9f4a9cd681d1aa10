"""The number of threads of one call on the CPU."""

import contextlib
import os
from collections.abc import Iterator

import torch

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


@contextlib.contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    """Makes torch use `count` threads, and tells other libraries to. None changes nothing."""
    if count is None:
        yield
        return
    own_count, own_variables = torch.get_num_threads(), {name: os.environ.get(name) for name in _VARIABLES}
    os.environ.update(dict.fromkeys(_VARIABLES, str(count)))
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(own_count)
        for name, value in own_variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
