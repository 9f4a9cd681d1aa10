"""What the number formats can hold."""

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
_REAL_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_EXPONENT = 0x7FF << 52
_MANTISSA = (1 << 52) - 1
# A quiet NaN that no arithmetic makes by itself.
_UNWRITTEN = 0x7FF8_0000_D5C0_F04D
_UNWRITTEN_INTEGER, _WIDE_INTEGERS = -0x55C0_F04D, (torch.int32, torch.int64)


def real_part(dtype: torch.dtype) -> torch.dtype:
    return _REAL_PARTS.get(dtype, dtype)


def is_continuous(dtype: torch.dtype) -> bool:
    """Whether a kernel may round to it or not, as it likes. Rounding to FP8 or an integer is part of the operation."""
    return real_part(dtype) in (*HALVES, torch.float32, torch.float64)


def is_float(dtype: torch.dtype) -> bool:
    return is_continuous(dtype) or str(dtype).startswith("torch.float8")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def widest(dtype: torch.dtype) -> torch.dtype:
    """The type that the passes compute a value of `dtype` in."""
    return torch.complex128 if dtype.is_complex else torch.float64 if is_float(dtype) else dtype


def as_computed(dtype: torch.dtype) -> torch.dtype:
    """The type of a kernel's value, which is float32 at best."""
    return dtype if dtype in HALVES else torch.float32


def as_real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def finite(values: Tensor) -> Tensor:
    """`values`, with 0 for each NaN and infinity."""
    return values.nan_to_num(0.0, 0.0, 0.0)


def ulp(dtype: torch.dtype, values: Tensor) -> Tensor:
    """0 for zeros and infinities, which come from masks and stay exact."""
    values = finite(values)
    binades = (values.view(torch.int64) & _EXPONENT).view(torch.float64)
    return binades.clamp_(min=torch.finfo(dtype).tiny).mul_(torch.finfo(dtype).eps).mul_(values != 0)


def rounding_variance(dtype: torch.dtype, values: Tensor) -> Tensor:
    return ulp(dtype, values).square_().div_(12)


def holds(dtype: torch.dtype, values: Tensor) -> Tensor:
    """Which `values` need no rounding to `dtype`."""
    return (values.to(dtype).double() == values) | values.isnan()


def is_power_of_two(values: Tensor) -> Tensor:
    """Of either sign. Zeros and infinities count, since they too multiply exactly."""
    return values.view(torch.int64) & _MANTISSA == 0


def unwritten(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """What `torch.empty` holds, in its widest type. Copies keep the mark, so an output shows where nothing was written.

    Types of fewer than 32 bits have no value to spare, unless they are continuous.
    """
    if is_continuous(dtype) and not dtype.is_complex:
        return torch.full(shape, _UNWRITTEN, dtype=torch.int64).view(torch.float64)
    return torch.full(shape, _UNWRITTEN_INTEGER if dtype in _WIDE_INTEGERS else 0, dtype=widest(dtype))


def is_unwritten(values: Tensor) -> Tensor:
    if values.dtype in _WIDE_INTEGERS:
        return values == _UNWRITTEN_INTEGER
    if values.dtype != torch.float64:
        return torch.zeros(values.shape, dtype=torch.bool)
    return values.view(torch.int64) & (_EXPONENT | _MANTISSA) == _UNWRITTEN
