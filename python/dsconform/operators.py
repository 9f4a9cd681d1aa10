"""The kinds of torch's operators, by the names that its dispatcher has for them."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Operator = Any

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
ZEROS = {"zeros", "zeros_like", "new_zeros"}
# They take a tensor only for its shape and type.
CONSTANTS = UNINITIALISED | ZEROS | {"ones_like", "full_like", "new_ones", "new_full", "zero", "fill"}
# They reach only the elements of their first operand that an index names.
GATHERS = {"index", "index_select", "gather", "take", "embedding"}
SCATTERS = {"index_put", "_index_put_impl", "index_copy", "index_add", "index_fill", "put"}
SCATTERS |= {"scatter", "scatter_add", "scatter_reduce"}
_METADATA = {"_unsafe_view", "is_same_size", "is_pinned", "is_set_to", "record_stream"}


def name_of(operator: Operator) -> str:
    """The same for the form that works in place."""
    return str(operator.overloadpacket.__name__).removesuffix("_")


def tensors_in(*values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def touches_no_element(operator: Operator) -> bool:
    """Whether it is a view, or concerns only a tensor's layout."""
    name = name_of(operator)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return bool(is_view or name in _METADATA or name.startswith("sym_"))


def mutated_by(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    parameters = operator._schema.arguments
    values = dict(zip((own.name for own in parameters), args, strict=False)) | kwargs
    return tensors_in([values.get(own.name) for own in parameters if own.alias_info and own.alias_info.is_write])
