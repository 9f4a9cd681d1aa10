"""Operators with a sum inside, restated in simpler ones. Each stays in float32 until its result, as torch's do."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Axes = Sequence[int] | None


def _count(x: Tensor, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim and x.dim() else int(x.numel())


def _shifted(x: Tensor, dim: int | Sequence[int]) -> tuple[Tensor, Tensor]:
    """`x` less its maximum, and the maximum. That is taken as 0 in a row that is masked throughout."""
    x = x.float()
    largest = x.amax(dim, keepdim=True).nan_to_num(math.nan, 0.0, 0.0) if x.numel() else x.sum(dim, keepdim=True)
    return x - largest, largest


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = _shifted(x, dim)[0].exp()
    return (powers / powers.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax(x, dim, True).masked_fill(x.isneginf().all(dim, keepdim=True), 0.0).to(dtype or x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)[0]
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(torch.float32 if half_to_float else x.dtype)


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    shifted, largest = _shifted(x, dim)
    result = largest + shifted.exp().sum(dim, keepdim=True).log()
    return (result if keepdim else result.squeeze(dim)).to(x.dtype if x.is_floating_point() else torch.float32)


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    terms = x if x.is_complex() else x.float()
    return (terms.sum(dim, keepdim) / _count(x, dim)).to(dtype or x.dtype)


def _var(x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    deviations = x.float() - _mean(x, dim, True, dtype=torch.float32)
    freedom = _count(x, dim) - (1 if correction is None else correction)
    return ((deviations * deviations).sum(dim, keepdim) / freedom).to(x.dtype)


def _std(x: Tensor, dim: Axes = None, **options: Any) -> Tensor:
    return _var(x.float(), dim, **options).sqrt().to(x.dtype)


def _var_mean(x: Tensor, dim: Axes = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _var(x, dim, **options), _mean(x, dim, options.get("keepdim", False))


def _vector_norm(
    x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    sizes = x.abs()
    if math.isinf(order):
        norm = (sizes.amax if order > 0 else sizes.amin)(dim or (), keepdim)
    elif order == 0:
        norm = (sizes != 0).sum(dim, keepdim)
    else:
        norm = sizes.float().pow(order).sum(dim, keepdim).pow(1 / order)
    return norm.to(dtype or sizes.dtype)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    dim = list(range(-len(shape), 0))
    variance, mean = _var_mean(x.float(), dim, correction=0, keepdim=True)
    factor = (variance + epsilon).rsqrt()
    out = (x.float() - mean) * factor
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(x.dtype), mean.to(x.dtype), factor.to(x.dtype)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """torch never picks this operator with dropout."""
    k, v = (own.repeat_interleave(q.shape[1] // own.shape[1], 1) for own in (k, v))
    logits = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = logits if attn_mask is None else logits + attn_mask
    if is_causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return (_safe_softmax(logits, -1) @ v.float()).to(q.dtype), _logsumexp(logits, [-1])


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    _scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    _use_fast_accum: bool = False,
) -> Tensor:
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Any:
    """For rows that are grouped by expert. Rows past the last group stay unwritten."""
    if offs is None or bias is not None or (a.dim(), b.dim()) != (2, 3):
        return NotImplemented
    out = a.new_empty(len(a), b.shape[-1], dtype=out_dtype or a.dtype)
    for weight, (start, end) in zip(b, itertools.pairwise([0, *offs.tolist()]), strict=True):
        out[start:end] = a[start:end].float() @ weight.float()
    return out


COMPOSITES: dict[str, Callable[..., Any]] = {
    "aten._softmax.default": _softmax,
    "aten._safe_softmax.default": _safe_softmax,
    "aten._log_softmax.default": _log_softmax,
    "aten.logsumexp.default": _logsumexp,
    "aten.mean.default": _mean,
    "aten.mean.dim": _mean,
    "aten.var.correction": _var,
    "aten.std.correction": _std,
    "aten.var_mean.correction": _var_mean,
    "aten.linalg_vector_norm.default": _vector_norm,
    "aten.native_layer_norm.default": _layer_norm,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "aten._scaled_mm.default": _scaled_mm,
    "aten._grouped_mm.default": _grouped_mm,
}
