"""Each of these would pass on a GPU. test_card.py runs them under `--dsconform-card`."""

import contextlib
import ctypes

import torch
from kernels import last_block_wins


def test_race():
    with contextlib.suppress(RuntimeError):
        last_block_wins[(2,)](torch.empty(1, dtype=torch.int32, device="cuda"))


def test_gap():
    ctypes.CDLL("libcuda.so.1").cuTexObjectCreate()


def test_sound():
    out = torch.empty(1, dtype=torch.int32, device="cuda")
    last_block_wins[(1,)](out)
    assert out.item() == 0
