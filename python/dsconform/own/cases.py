"""The cases that a user's `inputs` yields, and their files. `docs/check.md` has the format."""

import itertools
import json
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from dsconform.candidate.call import setting_of
from dsconform.own import UnusableError, tensor_file
from dsconform.own.on_cpu import OnCpu
from dsconform.own.reference import Run, copy_on_cpu, parameters_of

_FORMAT = "dsconform-case-1"
_MOST_CASES = 1000
_MOST_BYTES, _MOST_BYTES_OF_ONE = 4 << 30, 1 << 30
# The settings through which the harness instructs a kernel.
_RESERVED = ("allowances", "dirty_workspace", "first_page", "multiprocessors", "threads")


def _setting(name: str, value: Any, is_item: bool = False) -> Any:
    """`value` as JSON."""
    value = value.item() if isinstance(value, numpy.generic) else value
    if isinstance(value, tuple | list) and not is_item:
        return [_setting(name, item, is_item=True) for item in value]
    if not is_item and (isinstance(value, torch.dtype) or (isinstance(value, float) and not math.isfinite(value))):
        return str(value)
    if isinstance(value, bool | str) or (
        isinstance(value, int | float) and abs(value) < (2**63 if isinstance(value, int) else math.inf)
    ):
        return value
    raise UnusableError(
        f"`{name}` holds a {type(value).__name__}. A case may hold tensors, numbers, booleans, strings, dtypes, None "
        "and lists of finite numbers"
    )


@dataclass
class Case:
    label: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    """As JSON."""
    names: list[str]
    """These, and those that are None."""

    @classmethod
    def of(cls, item: Any, index: int) -> "Case":
        """`item` is a dict, or a label and a dict."""
        label, values = item if isinstance(item, tuple) and len(item) == 2 else (f"case-{index}", item)
        if not isinstance(values, Mapping):
            raise UnusableError(f"`inputs` yielded a {type(values).__name__}; a case is a dict, or a label and a dict")
        for name in values:
            if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED:
                raise UnusableError(f"a case cannot have the name {name!r}; use an identifier other than {_RESERVED}")
        tensors = {name: copy_on_cpu(own) for name, own in values.items() if isinstance(own, Tensor)}
        settings = {
            name: _setting(name, own) for name, own in values.items() if name not in tensors and own is not None
        }
        return cls(re.sub(r"[^\w=+-]+", "-", str(label))[:100] or f"case-{index}", tensors, settings, list(values))

    @classmethod
    def read(cls, path: Path) -> "Case":
        """An output that is updated in place is an input to the reference."""
        stored, metadata = tensor_file.read(path)
        settings = json.loads(metadata["settings"])
        strides, gaps = json.loads(metadata["strides"]), json.loads(metadata["row_gaps"])
        tensors = {}
        for key, tensor in stored.items():
            role, _, name = key.partition(".")
            if role == "inputs" or f"in_place.{name}" in settings:
                tensors[name] = _laid_out(tensor, strides.get(key), gaps[key])
        settings = {name: own for name, own in settings.items() if "." not in name}
        return cls(metadata["case"], tensors, settings, [*tensors, *settings])

    def write(self, path: Path, exact: Run) -> None:
        """With the outputs that the reference gave."""
        settings = self.settings | {"work.flops": exact.flops, "work.bytes": exact.bytes_moved}
        tensors = {f"inputs.{name}": own for name, own in self.tensors.items() if name not in exact.outputs}
        for name, output in exact.outputs.items():
            if not name.isidentifier() or (name in self.names and output.initial is None):
                raise UnusableError(
                    f"the reference cannot call an output `{name}`. A name is an identifier, and may be that of an "
                    "input only if the output has the input's shape and type"
                )
            tensors[f"outputs.{name}"] = output.stored if output.initial is None else self.tensors[name]
            settings |= {} if output.initial is None else {f"in_place.{name}": 1}
        given = {key: own for key, own in tensors.items() if key.partition(".")[2] in self.tensors}
        strides = {key: own.stride() for key, own in given.items() if not own.is_contiguous()}
        metadata = {"settings": json.dumps(settings), "strides": json.dumps(strides), "row_gaps": "{}"}
        tensor_file.write(path, tensors, {"format": _FORMAT, "case": self.label} | metadata)

    def arguments_for(self, function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
        """Each parameter gets the value of its name, or else its default, or else None."""
        values = {name: setting_of(own) for name, own in self.settings.items()} | self.tensors
        declared = parameters_of(function)
        if declared is None:
            return [], values
        named = [own for own in declared if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
        filled = {own.name: values.get(own.name, None if own.default is own.empty else own.default) for own in named}
        args = [filled.pop(own.name) for own in named if own.kind is own.POSITIONAL_ONLY]
        takes_all = any(own.kind is own.VAR_KEYWORD for own in declared)
        rest = {name: own for name, own in values.items() if takes_all and all(name != it.name for it in named)}
        return args, filled | rest


def _laid_out(tensor: Tensor, strides: list[int] | None, row_gap: int) -> Tensor:
    """`tensor` with the strides that the kernel sees, since a reference may ask for them."""
    if not tensor.numel() or not (strides or row_gap):
        return tensor
    strides = strides or list(torch.empty(*tensor.shape[:-1], tensor.shape[-1] + row_gap, device="meta").stride())
    places = sum(
        torch.arange(extent).view(-1, *[1] * (tensor.dim() - 1 - axis)) * stride
        for axis, (extent, stride) in enumerate(zip(tensor.shape, strides, strict=True))
    )
    places = torch.as_tensor(places).flatten()
    data = torch.zeros(int(places.max()) + 1, tensor.itemsize, dtype=torch.uint8)
    data[places] = tensor.reshape(-1, 1).view(torch.uint8)
    return data.view(tensor.dtype).as_strided(tensor.shape, strides)


def drawn(inputs: Callable[[int], Any], seed: int) -> list[Case]:
    """What `inputs(seed)` yields, with the global generators of Python, numpy and torch seeded too."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    cases: list[Case] = []
    total = 0
    for index, item in enumerate(_items(inputs, seed)):
        case = Case.of(item, index)
        size = sum(own.untyped_storage().nbytes() for own in case.tensors.values())
        total += size
        if index == _MOST_CASES or total > _MOST_BYTES or size > _MOST_BYTES_OF_ONE:
            raise UnusableError(f"`inputs` must end within {_MOST_CASES} cases and 4 GiB, with up to 1 GiB in one case")
        cases.append(case)
    if not cases:
        raise UnusableError("`inputs` yielded no case")
    return cases


def _items(inputs: Callable[[int], Any], seed: int) -> Iterator[Any]:
    with OnCpu():
        items = inputs(seed)
    if not isinstance(items, Iterable) or isinstance(items, Tensor):
        raise UnusableError(f"`inputs` returned a {type(items).__name__}; it must yield a dict for each case")
    remaining = iter([items] if isinstance(items, Mapping) else items)
    while True:
        with OnCpu():
            item = list(itertools.islice(remaining, 1))
        if not item:
            return
        yield item[0]
