"""Element types, seeded inputs and tensor files."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

Array = Any  # numpy.ndarray; numpy is not installed where types are checked.
DType = Any

F64, F32, F16, BF16 = np.float64, np.float32, np.float16, ml_dtypes.bfloat16
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
I8, I32, I64, U8, U32 = np.int8, np.int32, np.int64, np.uint8, np.uint32


class TypeNames(NamedTuple):
    safetensors: str
    triton: str


_NAMES = {
    F64: TypeNames("F64", "fp64"),
    F32: TypeNames("F32", "fp32"),
    F16: TypeNames("F16", "fp16"),
    BF16: TypeNames("BF16", "bf16"),
    E4M3: TypeNames("F8_E4M3", "fp8e4nv"),
    E5M2: TypeNames("F8_E5M2", "fp8e5"),
    I8: TypeNames("I8", "i8"),
    I32: TypeNames("I32", "i32"),
    I64: TypeNames("I64", "i64"),
    U8: TypeNames("U8", "u8"),
    U32: TypeNames("U32", "u32"),
}


def names(dtype: DType) -> TypeNames:
    return _NAMES[np.dtype(dtype).type]


def is_integer(dtype: DType) -> bool:
    return bool(np.issubdtype(dtype, np.integer))


def roundoff(dtype: DType) -> float:
    """The largest relative error of rounding a normal value to the nearest `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def wide(*arrays: Array) -> list[Array]:
    return [array.astype(F64) for array in arrays]


class Random:
    """Inputs that depend only on a name."""

    def __init__(self, name: str) -> None:
        self._generator = np.random.default_rng(zlib.crc32(name.encode()))

    def values(self, dtype: DType, *shape: int) -> Array:
        """Standard normal floats, or integers from the type's whole range."""
        if is_integer(dtype):
            return self._generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return self._generator.standard_normal(shape).astype(dtype)

    def below(self, bound: int, *shape: int) -> Array:
        return self._generator.integers(0, bound, shape, I32)

    def permutation(self, length: int) -> Array:
        return self._generator.permutation(length).astype(I32)


def save(tensors: dict[str, Array], path: Path) -> None:
    path.write_bytes(safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in tensors.items()}))


def load(path: Path) -> dict[str, Array]:
    types = {spelling.safetensors: dtype for dtype, spelling in _NAMES.items()}
    stored = safetensors.deserialize(path.read_bytes())
    return {name: np.frombuffer(entry["data"], types[entry["dtype"]]).reshape(entry["shape"]) for name, entry in stored}
