"""The seeded generator of `tensor/src/random.rs`, bit for bit."""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_STRIDE = 0x9E3779B97F4A7C15


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)


def _fnv1a(text: str) -> int:
    digest = 0xCBF29CE484222325
    for byte in text.encode():
        digest = ((digest ^ byte) * 0x100000001B3) & _MASK
    return digest


class Generator:
    """SplitMix64, with one stream for each seed and name."""

    def __init__(self, seed: int, name: str) -> None:
        self._state = int(_mix(np.array([seed ^ _fnv1a(name)], dtype=np.uint64))[0])

    def words(self, count: int) -> NDArray[np.uint64]:
        """The next `count` random words."""
        states = np.uint64(self._state) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_STRIDE)
        self._state = (self._state + count * _STRIDE) & _MASK
        return _mix(states)

    def below(self, bound: int) -> int:
        """Uniform on `range(bound)`."""
        return (int(self.words(1)[0]) * bound) >> 64

    def bells(self, count: int) -> NDArray[np.float64]:
        """Nearly normal values, with mean 0 and deviation 1: each is the sum of a word's four 16-bit fields."""
        sums = self.words(count).view(np.uint16).reshape(count, 4).sum(axis=1, dtype=np.float64)
        return (sums - 131_070.0) / 37_837.0

    def permutation(self, length: int) -> list[int]:
        """The numbers of `range(length)` in a random order."""
        order = list(range(length))
        for last in reversed(range(1, length)):
            other = self.below(last + 1)
            order[last], order[other] = order[other], order[last]
        return order
