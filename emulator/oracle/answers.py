"""Answers that several kernels share, in float64, each with a worst-case bound from the kernel's precision."""

import numpy as np

from oracle.arrays import E4M3, E5M2, F16, F32, F64, I32, Array, DType, is_integer, roundoff, wide
from oracle.case import Output

U = roundoff(F32)
APPROXIMATE = 4 * U  # The PTX manual allows ex2, rcp, rsqrt and div two units in the last place.


def product(a: Array, b: Array, dtype: DType = F32, operand_error: float = 0.0) -> Output:
    """`a @ b`, stored as `dtype`, by a kernel that may first change each operand by a relative `operand_error`."""
    left, right = wide(a, b)
    if is_integer(a.dtype):
        return Output(I32, left @ right)
    # Tensor cores truncate: each of the k terms, and the sum of each block of 4 or more, loses less than one unit
    # in the last place kept, relative to the sum of magnitudes. Hopper keeps 13 fractional bits of FP8 sums.
    unit = {F64: 2.0**-52, E4M3: 2.0**-13, E5M2: 2.0**-13}.get(a.dtype.type, 2.0**-23)
    error = 1.5 * a.shape[-1] * unit + (1 + operand_error) ** 2 - 1
    return Output(dtype, left @ right, error * (abs(left) @ abs(right)).max(), roundoff(dtype))


def half_product(a: Array, b: Array) -> Output:
    """`a @ b` with a float16 accumulator, which is rounded after every 8 terms at most."""
    left, right = wide(a, b)
    partial_sums = np.cumsum(left[:, :, None] * right, axis=1)[:, 7::8]
    return Output(F16, left @ right, product(a, b).absolute + roundoff(F16) * abs(partial_sums).sum(1).max())


def attention(q: Array, k: Array, v: Array, scale: float, visible: Array | bool = True) -> Output:
    """`softmax(scale q kᵀ) v` over the `visible` keys. Weights and result are rounded to the type of `q`."""
    scores = product(q, k.T)
    logits = np.where(visible, scale * scores.answer, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    # An error in a logit is a relative error in a weight, above and below the fraction bar. Besides that of the
    # product, a logit takes four roundings; then come the exponentials, the rescalings and the sums over the keys.
    logit_error = scale * (scores.absolute + 8 * U * abs(scores.answer).max())
    error = roundoff(q.dtype) + 2 * (logit_error + len(k) * APPROXIMATE)
    (values,) = wide(v)
    return Output(q.dtype, weights @ values, error * (weights @ abs(values)).max(), roundoff(q.dtype))


def total(terms: Array, axis: int) -> Output:
    """A float32 sum in any order: each term goes through fewer roundings than there are terms."""
    (exact,) = wide(terms)
    return Output(F32, exact.sum(axis), terms.shape[axis] * U * abs(exact).sum(axis).max())
