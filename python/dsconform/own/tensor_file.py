"""Reads and writes safetensors files, since the package that does may not be installed."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from dsconform.candidate.call import DTYPES
from dsconform.own import UnusableError

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Each key is a prefix, a dot and a name."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _NAMES:
            name = key.partition(".")[2]
            raise UnusableError(f"`{name}` is {tensor.dtype}, which dsconform cannot hold; view it as another type")
        start, end = end, end + tensor.numel() * tensor.itemsize
        header[key] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
            flat.view(tensor.shape).copy_(tensor.detach())
            file.write(flat.view(torch.uint8).numpy())


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file that the `dsconform` program wrote."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata, start = header.pop("__metadata__"), file.tell()
        tensors = {}
        for key, entry in header.items():
            flat = torch.empty(math.prod(entry["shape"]), dtype=DTYPES[entry["dtype"]])
            file.seek(start + entry["data_offsets"][0])
            file.readinto(flat.view(torch.uint8).numpy())
            tensors[key] = flat.view(entry["shape"])
    return tensors, metadata
