"""Draws each replica's error."""

import random
import zlib

import numpy
import torch
from torch import Tensor

from dsconform.own import formats
from dsconform.own.error_model import Error
from dsconform.own.lanes import EXACT, Values

# Independent roundings stay within this many standard deviations.
_CHANCE_SIGMAS = 3.0


class Noise:
    def __init__(self, replicas: range, seed: int) -> None:
        self._random = random.Random(seed)
        self._multipliers = {lane: self._random.getrandbits(63) | 1 for lane in replicas}

    def add(self, kind: str, values: Values, error: Error) -> Values:
        """`values` with `error` in each replica.

        Arithmetic repeats its errors, so equal results of one `kind` of operator get equal draws. They then do not
        average out over repeated keys, or over the steps of an iteration that has converged.
        """
        exact = formats.as_real(values[EXACT])
        keys = exact.float().view(torch.int32).long() + (zlib.crc32(kind.encode()) << 31)
        for multiplier in (0x5851_F42D_4C95_7F2D, 0x2545_F491_4F6C_DD1D):
            keys *= multiplier
            keys ^= keys >> 32
        is_complex = values[EXACT].is_complex()
        # The keys fill the range of int64, and the variance of a uniform error is a third of its bound squared.
        scale = formats.finite(3 * error.variance).sqrt() * 2.0**-63
        scale = scale[..., None] if is_complex else scale
        shared = formats.as_real(torch.where(values[EXACT].isfinite(), values[EXACT], 0) * error.shared)
        terms = None if error.terms is None else _from_largest(error.terms)
        noisy = dict(values)
        for lane, multiplier in self._multipliers.items():
            before = formats.as_real(values.get(lane, values[EXACT]))
            after = torch.addcmul(before, scale, (keys * multiplier).double())
            after.add_(shared, alpha=self._random.uniform(-1, 1))
            if terms is not None:
                after += self._loop_error(terms, error.variance)
            if error.keeps_sign:
                # An exponential that underflows stops at zero. A negative one would poison a logarithm or a root.
                after *= after.signbit() == before.signbit()
            noisy[lane] = torch.view_as_complex(after.contiguous()) if is_complex else after
        return noisy

    def _loop_error(self, terms: Tensor, variance: Tensor) -> Tensor:
        """The error of a float32 loop where chance cannot explain it: equal or tiny terms all round the same way."""
        factor = 1 + self._random.random()
        scaled = (terms * factor).float()
        # torch's own cumsum accumulates in float64.
        with numpy.errstate(all="ignore"):
            rounded = torch.from_numpy(numpy.add.accumulate(scaled.numpy(), -1)[:, -1])
        error = formats.finite((rounded - scaled.sum(-1, dtype=torch.float64)) / factor).view(variance.shape)
        return error * (error.square() > _CHANCE_SIGMAS**2 * variance)


def _from_largest(terms: Tensor) -> Tensor:
    """Each row from its largest term on, so that every later one meets a large accumulator."""
    count = terms.shape[1]
    return terms.gather(1, (terms.abs().argmax(1, keepdim=True) + torch.arange(count)) % count)
