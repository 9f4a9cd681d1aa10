"""Runs a reference on copies of its inputs, and collects its outputs in every lane."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsconform.own import UnusableError, formats, results
from dsconform.own.error_model import ErrorModel
from dsconform.own.interpreter import Interpreter
from dsconform.own.lanes import EXACT, TIPPED, Lanes
from dsconform.own.on_cpu import OnCpu
from dsconform.own.operation import mapped
from dsconform.own.selections import Selection

# Two float64 runs differ by less than this share of the largest value, in whichever order their threads add.
_REPEATABLE = 1e-9


@dataclass
class Output:
    stored: Tensor
    """The exact result in its own type."""
    exact: Tensor
    errors: Tensor | None
    """`[replicas, ...]`, for a continuous type."""
    tipped: list[Tensor]
    """Every tipped lane in order, or none if they all equal the exact one."""
    has_replicas: bool
    roundings: tuple[torch.dtype, ...]
    """Those before the one that stores it."""
    initial: Tensor | None
    """What it held before, if it is an input that is updated in place."""


@dataclass
class Run:
    outputs: dict[str, Output]
    returned: list[str]
    selections: list[Selection]
    has_escapes: bool
    has_lost_ties: bool
    unknown_operators: set[str]
    lane_bytes: int
    flops: int
    bytes_moved: int


def copy_on_cpu(tensor: Tensor) -> Tensor:
    """With the same strides, even if they overlap."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise UnusableError("only dense tensors with data can be judged")
    plain = tensor.detach().resolve_conj().resolve_neg()
    reach = 1 + sum((extent - 1) * stride for extent, stride in zip(plain.shape, plain.stride(), strict=True))
    data = plain.as_strided([reach if plain.numel() else 0], [1]).to("cpu", copy=True)
    return data.as_strided(plain.shape, plain.stride())


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None if Python cannot tell them."""
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        return None


def _output(lanes: Lanes, tensor: Tensor, initial: Tensor | None) -> Output:
    values, roundings = lanes.read(tensor), lanes.shadow(tensor).history.roundings
    return Output(
        stored=formats.as_real(tensor.detach()).clone(),
        exact=formats.as_real(values[EXACT]).clone(),
        errors=lanes.errors(values) if formats.is_continuous(tensor.dtype) else None,
        tipped=[formats.as_real(values.get(lane, values[EXACT])) for lane in TIPPED if min(values) < EXACT],
        has_replicas=any(lane > EXACT for lane in values),
        roundings=roundings[:-1] if tensor.dtype in formats.HALVES else roundings,
        initial=None if initial is None else formats.as_real(initial),
    )


@dataclass
class Reference:
    """A function with the arguments of one call."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """The case's tensors that only the kernel takes."""
    returns: Sequence[str] = ()
    model: ErrorModel = field(default_factory=ErrorModel)

    def _names(self) -> list[str]:
        """Of the positional arguments."""
        declared = parameters_of(self.function) or []
        names = [own.name for own in declared if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
        return (names + [f"arg{index}" for index in range(len(names), len(self.args))])[: len(self.args)]

    def run(self, replicas: int = 0, seed: int = 0, asked: Mapping[int, Tensor] | None = None) -> Run:
        """Without `replicas`, only the exact lane is computed."""

        def copy(value: Any) -> Any:
            return copy_on_cpu(value).requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

        originals = dict(zip(self._names(), self.args, strict=True)) | dict(self.kwargs)
        copies = mapped(originals, copy)
        inputs = {name: own for name, own in copies.items() if isinstance(own, Tensor)}
        interpreter = Interpreter(replicas, seed % 2**63, self.model, asked or {})
        lanes = interpreter.lanes
        shadows = {name: lanes.shadow(own) for name, own in inputs.items()}
        with OnCpu(interpreter.note_escape), interpreter:
            result = self.function(*map(copies.get, self._names()), **{name: copies[name] for name in self.kwargs})

        mutated = {name: own for name, own in inputs.items() if shadows[name].was_written}
        returned = results.named(result, mutated, self.returns)
        outputs = {}
        for name, tensor in (returned | {name: own for name, own in mutated.items() if name not in returned}).items():
            given = originals.get(name, self.others.get(name))
            updates = isinstance(given, Tensor) and (given.shape, given.dtype) == (tensor.shape, tensor.dtype)
            initial = copy_on_cpu(given) if updates else None
            outputs[name] = _output(lanes, tensor if tensor.is_cpu else copy_on_cpu(tensor), initial)
        read = (
            min(interpreter.elements_read[id(shadows[name])], own.numel()) * own.itemsize
            for name, own in inputs.items()
        )
        written = (own.stored.nbytes for own in outputs.values() if own.initial is None)
        return Run(
            outputs=outputs,
            returned=list(returned),
            selections=interpreter.selections,
            has_escapes=interpreter.has_escapes,
            has_lost_ties=interpreter.has_lost_ties,
            unknown_operators=interpreter.unknown,
            lane_bytes=lanes.peak_bytes,
            flops=interpreter.flops,
            bytes_moved=sum(read) + sum(written),
        )

    def survey(self) -> Run:
        """The exact lane, of a reference that has outputs and always gives the same ones."""
        first, second = self.run(), self.run()
        if not first.outputs:
            raise UnusableError("the reference returns no tensor and changes no input, so there is nothing to compare")
        for name, output in first.outputs.items():
            if output.stored.dtype == torch.float64:
                raise UnusableError(f"`{name}` is float64, so the reference is no more precise than the kernel")
            if name not in second.outputs or not _are_close(output.exact, second.outputs[name].exact):
                raise UnusableError(
                    f"two runs of the reference gave different values of `{name}`. "
                    "Pass its random numbers and its state as inputs, so that the kernel gets the same ones"
                )
        return first


def _are_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != torch.float64 or not a.numel():
        return bool(torch.equal(a, b))
    return bool(torch.allclose(a, b, 0, _REPEATABLE * float(formats.finite(a).abs().max()), equal_nan=True))
