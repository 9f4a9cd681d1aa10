"""Finds the parameters of a Python function, a torch operator or a Triton kernel."""

import inspect
from inspect import Parameter
from typing import Any

import torch

# What a Triton launch takes besides the kernel's own parameters.
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl")


def is_triton_kernel(function: object) -> bool:
    """Whether it is launched as `function[grid](...)`. This does not import Triton, which may be absent."""
    return any(own.__name__ == "KernelInterface" for own in type(function).__mro__)


def triton_parameters(kernel: Any) -> tuple[list[Parameter], set[str]]:
    """The parameters that a launch passes, and the names of those that `autotune` and `heuristics` supply."""
    supplied: set[str] = set()
    while is_triton_kernel(kernel):
        supplied.update(getattr(kernel, "values", ()), *(own.kwargs for own in getattr(kernel, "configs", ())))
        kernel = kernel.fn
    declared = inspect.signature(kernel).parameters
    options = [Parameter(own, Parameter.KEYWORD_ONLY, default=None) for own in _LAUNCH_OPTIONS if own not in declared]
    return [own for own in (*declared.values(), *options) if own.name not in supplied], supplied


def _of_schema(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)


def parameters_of(function: Any) -> list[Parameter] | None:
    """None if Python cannot tell them, as for a pybind11 function or an operator with several overloads."""
    try:
        if isinstance(function, torch._ops.OpOverloadPacket):
            overloads = function.overloads()
            return parameters_of(getattr(function, overloads[0])) if len(overloads) == 1 else None
        if isinstance(function, torch._ops.OpOverload):
            return [_of_schema(own) for own in function._schema.arguments]
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return None
