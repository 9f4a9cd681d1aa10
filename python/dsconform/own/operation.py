"""One call of a torch operator, which can be made again on other tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dsconform.own import formats


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with `change` applied to everything in it that is not a plain list, tuple or dict."""
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    return {key: mapped(item, change) for key, item in value.items()} if type(value) is dict else change(value)


@dataclass
class Operation:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def name(self) -> str:
        """The same for `add`, `add_` and `add.out`."""
        return str(self.operator.overloadpacket.__name__).removesuffix("_")

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By the names of its schema, with the defaults."""
        declared = self.operator._schema.arguments
        given = dict(zip((own.name for own in declared), self.args, strict=False))
        return {own.name: own.default_value for own in declared} | given | self.kwargs

    @cached_property
    def mutated(self) -> list[Tensor]:
        declared = self.operator._schema.arguments
        return tensors_in([self.arguments[own.name] for own in declared if own.alias_info and own.alias_info.is_write])

    @cached_property
    def operands(self) -> list[Tensor]:
        """The tensors that it may read, which leaves out `out=`."""
        return tensors_in([self.arguments[own.name] for own in self.operator._schema.arguments if not own.is_out])

    def run(self, replace: Callable[[Tensor], Tensor], is_wide: bool = True) -> tuple[Any, list[Tensor]]:
        """Its result on the tensors that `replace` gives, and what it computed: mutated tensors, then new ones.

        It mutates only copies. With `is_wide`, it computes in float64 whatever type it is asked for.
        """
        copies = {id(tensor): replace(tensor).clone() for tensor in self.mutated}

        def change(value: Any) -> Any:
            if isinstance(value, Tensor):
                return copies[id(value)] if id(value) in copies else replace(value)
            return formats.widest(value) if is_wide and isinstance(value, torch.dtype) else value

        default = torch.get_default_dtype()
        # Integers divide into the default type.
        torch.set_default_dtype(torch.float64 if is_wide else default)
        try:
            result = self.operator(*mapped(self.args, change), **mapped(self.kwargs, change))
        finally:
            torch.set_default_dtype(default)
        new = [own for own in tensors_in(result) if not any(own is copy for copy in copies.values())]
        return result, [*(copies[id(tensor)] for tensor in self.mutated), *new]
