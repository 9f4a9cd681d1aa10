"""The error that float32 arithmetic gives the result of each torch operator. `docs/budgets.md` derives the figures."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dsconform.own import formats
from dsconform.own.operation import Operation

U = 2.0**-24
# The mean square of one rounding's relative error, in units of the unit roundoff squared.
_ROUNDING = 0.18
_FUNCTION_ULPS = 2.0
_FLAT_FUNCTION_ERROR = 8 * U
_TRUNCATION_PER_TERM = 0.18 * U
_TF32_ROUNDOFF = 2.0**-11
_FP8_COARSENESS, _FP8_RUN = 2.0**10, 128


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONSTANTS = _names("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye")
CASTS = CONSTANTS | _names("_to_copy copy fill")
GATHERS = _names("index _unsafe_index gather index_select embedding take masked_select")
# They only pick and move values.
_MOVES = GATHERS | _names(
    """clone cat stack where masked_fill masked_scatter index_put _index_put_impl index_copy index_fill scatter
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward constant_pad_nd reflection_pad1d
    reflection_pad2d replication_pad1d replication_pad2d repeat repeat_interleave flip roll tril triu diag_embed zero
    abs neg copysign relu hardtanh threshold threshold_backward max min amax amin aminmax maximum minimum fmax fmin
    clamp clamp_min clamp_max nan_to_num complex conj_physical im2col pixel_shuffle pixel_unshuffle lift_fresh_copy"""
)
_ADDITIONS = _names("add sub rsub addcmul addcdiv lerp")
_PRODUCTS = _names("mul square arange linspace leaky_relu")
_DIVISIONS = _names("div reciprocal")
_FLAT_FUNCTIONS = _names("sin cos tan polar log log2 log10 tanh erf logaddexp logaddexp2 logcumsumexp")
_POWERS = _names("exp2 pow ldexp")
_SUMS = _names("sum nansum cumsum index_add scatter_add")
GEMMS = _names("mm bmm mv dot vdot addmm baddbmm addmv addbmm convolution")
_KNOWN_FUNCTIONS = _FLAT_FUNCTIONS | _POWERS | _names("gelu silu softplus log_sigmoid_forward glu prod cumprod")


@dataclass
class Error:
    variance: Tensor
    shared: Tensor | float = 0.0
    """The bound of a relative error that all elements share, such as that of a rounded constant."""
    keeps_sign: bool = False
    terms: Tensor | None = None
    """`[elements, n]`, if each element is the sum of a loop."""


def _is_accumulation(operation: Operation) -> bool:
    arguments = operation.arguments
    return operation.name in _SUMS or bool(arguments.get("accumulate")) or arguments.get("reduce") in ("add", "sum")


def is_move(operation: Operation) -> bool:
    picks = operation.name in _MOVES | {"scatter_reduce"} and operation.arguments.get("reduce") in (
        None,
        "amax",
        "amin",
    )
    return operation.name in CASTS or (picks and not _is_accumulation(operation))


def _is_square(operation: Operation) -> bool:
    exponent = operation.arguments.get("exponent")
    return operation.name == "pow" and not isinstance(exponent, Tensor) and exponent == 2


def _is_simple(operation: Operation) -> bool:
    simple = _ADDITIONS | _PRODUCTS | _DIVISIONS | GEMMS
    return operation.name in simple or is_move(operation) or _is_accumulation(operation) or _is_square(operation)


def is_known(operation: Operation) -> bool:
    """Whether its error has a model of its own."""
    return _is_simple(operation) or operation.name in _KNOWN_FUNCTIONS or torch.Tag.pointwise in operation.operator.tags


def _float32_variance(values: Tensor) -> Tensor:
    return formats.rounding_variance(torch.float32, values)


def _magnitudes(values: Tensor) -> Tensor:
    return values.abs() if values.is_complex() else values.double()


def _accumulation_variance(count: Tensor | int, energy: Tensor, total: Tensor, roundoff: float = U) -> Tensor:
    return _ROUNDING * roundoff**2 * count * (energy / 2 + formats.finite(total).square() / 3)


def _are_integers(values: Tensor) -> bool:
    return not values.is_complex() and bool(((values.double().frac() == 0) & (values.double().abs() <= 1 / U)).all())


@dataclass(frozen=True)
class ErrorModel:
    """How the kernel accumulates a GEMM."""

    has_tensor_cores: bool = False
    has_fp8_sums: bool = False
    has_tf32_operands: bool = False

    def of_argument(self, operation: Operation, argument: Tensor) -> Error | None:
        """Hardware scales the argument of a function first, as by log2(e)."""
        if _is_simple(operation) or (operation.name in _POWERS and _are_integers(argument)):
            return None
        return Error(2 * _float32_variance(_magnitudes(argument)), U)

    def of_result(
        self,
        operation: Operation,
        exact: Callable[[Tensor], Tensor],
        result: Tensor,
        dtype: torch.dtype,
        is_noisy: bool,
    ) -> Error | None:
        """The error of `result`, stored as `dtype`, or None if it adds none. `exact` gives an operand's exact lane."""
        values = _magnitudes(result)
        stored = formats.as_computed(formats.real_part(dtype))
        if is_move(operation):
            # The source of `copy_` is its last operand.
            source = formats.real_part(operation.operands[-1].dtype) if operation.operands else torch.float64
            is_widening = source == stored or (stored == torch.float32 and source in formats.HALVES)
            if operation.name not in CASTS or (is_widening and operation.name in ("_to_copy", "copy")):
                return None
            error, is_exact = Error(torch.zeros_like(values)), torch.tensor(not is_noisy)
        else:
            error = self._of_arithmetic(operation, exact, values, stored)
            is_exact = self._is_exact(operation, exact, values, is_noisy) & (not result.is_complex())
        is_held = is_exact & formats.holds(stored, values)
        if is_held.all():
            return None
        # The error of inexact arithmetic includes its rounding to float32.
        is_rounded = ~is_held & (is_exact | (stored in formats.HALVES or is_move(operation)))
        error.variance = error.variance * ~is_exact + formats.rounding_variance(stored, values) * is_rounded
        error.shared = error.shared * (~is_exact).double()
        return error

    def _is_exact(
        self, operation: Operation, exact: Callable[[Tensor], Tensor], values: Tensor, is_noisy: bool
    ) -> Tensor:
        """Where float32 makes no error. Masks, and FP8 ties under a power-of-two scale, then stay decided."""
        name = operation.name
        operands = [exact(own) if isinstance(own, Tensor) else own for own in operation.args[:2]]
        scalars = (own for own in operands if isinstance(own, Tensor | int | float))
        factors = [
            _magnitudes(own) if isinstance(own, Tensor) else torch.tensor(own, dtype=torch.float64) for own in scalars
        ]
        counts = name in ("add", "sub", "rsub", "mul", "arange", "sum", "cumsum")
        if counts and not is_noisy and _are_integers(values) and all(map(_are_integers, factors)):
            return torch.tensor(True)
        if name == "mul" and len(factors) == 2:
            return formats.is_power_of_two(factors[0]) | formats.is_power_of_two(factors[1])
        if name in _DIVISIONS:
            return formats.is_power_of_two(factors[-1])
        return torch.tensor(name in _POWERS and not is_noisy and bool(formats.is_power_of_two(values).all()))

    def _of_arithmetic(
        self, operation: Operation, exact: Callable[[Tensor], Tensor], values: Tensor, stored: torch.dtype
    ) -> Error:
        name = operation.name
        floats = [own for own in operation.operands if formats.is_float(own.dtype)]
        if name in _ADDITIONS:
            terms = sum(_float32_variance(_magnitudes(exact(own))) for own in floats)
            return Error((_float32_variance(values) + terms) * (values != 0))
        if name in _PRODUCTS or _is_square(operation):
            return Error(2 * _float32_variance(values), U)
        if name in GEMMS or _is_accumulation(operation):
            return self._of_sum(operation, exact, values, stored)
        if name in _FLAT_FUNCTIONS or name == "gelu":
            size = exact(floats[0]) if name == "gelu" else values.abs().clamp(min=1)
            return Error(formats.finite(_FLAT_FUNCTION_ERROR * size).square() / 3, 2 * U)
        # A result below the least normal number may be flushed to zero.
        flush = torch.finfo(torch.float32).tiny * (values != 0).double()
        variance = torch.maximum(_FUNCTION_ULPS * formats.ulp(torch.float32, values), flush).square() / 3
        count = max((own.shape[-1] for own in floats if own.dim()), default=1)
        if name in ("prod", "cumprod"):
            variance += count * _float32_variance(values)
        if not is_known(operation):
            variance += _ROUNDING * U**2 * count * formats.finite(values).square().mean()
        return Error(variance, 2 * U, keeps_sign=is_known(operation))

    def _of_sum(
        self, operation: Operation, exact: Callable[[Tensor], Tensor], values: Tensor, stored: torch.dtype
    ) -> Error:
        """The operator is linear in each operand, so on their squares it gives the energy of its terms."""

        def on(change: Callable[[Tensor], Tensor]) -> Tensor:
            def replace(tensor: Tensor) -> Tensor:
                is_index = not formats.is_float(tensor.dtype) and tensor is not operation.operands[0]
                return exact(tensor) if is_index else change(_magnitudes(exact(tensor))).to(exact(tensor).dtype)

            return operation.run(replace)[1][0].abs()

        energy, count = on(lambda own: formats.finite(own).square()), on(torch.ones_like)
        if operation.name not in GEMMS:
            # Atomics and scatters add in the tensor's own type.
            is_reduction = operation.name in ("sum", "nansum", "cumsum")
            roundoff = U if is_reduction else torch.finfo(stored).eps / 2
            variance = _accumulation_variance(count * (count > 1), energy, values, roundoff)
            return Error(variance, terms=self._terms(operation, exact, values))
        # Truncation is about twice as noisy as rounding, and also shrinks the accumulator.
        roughness, shrinkage = (4.0, _TRUNCATION_PER_TERM * count) if self.has_tensor_cores else (1.0, 0.0)
        if self.has_fp8_sums:
            run = count.clamp(max=_FP8_RUN)
            roughness = 4 * _FP8_COARSENESS**2 * run / count.clamp(min=1)
            shrinkage = 4 * _TRUNCATION_PER_TERM * _FP8_COARSENESS * (run / 2).sqrt()
        variance = roughness * _accumulation_variance(count, energy, values) + _float32_variance(values)
        if self.has_tf32_operands:
            return Error(variance + 2 * _ROUNDING * _TF32_ROUNDOFF**2 * energy, shrinkage + 2 * _TF32_ROUNDOFF)
        return Error(variance, shrinkage)

    def _terms(self, operation: Operation, exact: Callable[[Tensor], Tensor], values: Tensor) -> Tensor | None:
        terms = exact(operation.operands[0])
        if operation.name != "sum" or terms.dtype != torch.float64 or terms.numel() <= 2 * values.numel():
            return None
        axes = operation.arguments.get("dim") or list(range(terms.dim()))
        return terms.movedim(axes, list(range(-len(axes), 0))).reshape(values.numel(), -1)
