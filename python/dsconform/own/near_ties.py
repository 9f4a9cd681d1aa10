"""Finds the selections that the kernel made, so that the reference can continue with them.

This only proposes. The judge then tests that the scores' error allows each one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from dsconform.own import expectations, formats
from dsconform.own.lanes import REACH
from dsconform.own.reference import Output, Reference, Run
from dsconform.own.selections import MASKED, Selection

# Misfits are squared errors in units of their variance. Above the first a token is searched, and above the second it
# would fail. The third stands for a wrong integer or a NaN.
_SUSPECT, _FAILING, _WRONG = 4.0, 36.0, 1e30
_PASSES_FOR_ONE_SELECTION, _MOST_PASSES = 48, 192


def _shown_by(selection: Selection, own: Tensor, got: Tensor, is_reordered: bool) -> Tensor | None:
    """The kernel's ids, if each row of the reference's output `own` starts with those of `selection`.

    With `is_reordered`, the reference may have put them in another order, which is then undone.
    """
    rows, count = selection.ids.shape
    width = min(own.numel() // rows, count)
    if own.numel() % rows or (width < count and not selection.is_ordered) or not selection.indices.was_read:
        return None
    ids, claimed = (tensor.long().reshape(rows, -1)[:, :width] for tensor in (own, got))
    forms = [form[:, :width] for form in (selection.ids, selection.padded())]
    if not is_reordered:
        return claimed if any(torch.equal(ids, form) for form in forms) else None
    if not any(torch.equal(ids.sort().values, form.sort().values) for form in forms):
        return None
    scores = selection.scores.gather(1, claimed.clamp(0, selection.scores.shape[1] - 1))
    return claimed.gather(1, scores.masked_fill(claimed < 0, -math.inf).argsort(descending=True, stable=True))


def _observed(exact: Run, got: Mapping[str, Tensor]) -> dict[int, tuple[str, Tensor]]:
    """For each selection whose indices are an output, by its number: that output, and the kernel's ids."""
    outputs = {name: exact.outputs[name].stored for name in got}
    integers = [name for name, own in outputs.items() if own.numel() and formats.is_integer(own.dtype)]
    observed: dict[int, tuple[str, Tensor]] = {}
    for is_reordered, name in itertools.product((False, True), integers):
        for number in reversed(range(len(exact.selections))):
            if number in observed or any(name == other for other, _ in observed.values()):
                continue
            if (ids := _shown_by(exact.selections[number], outputs[name], got[name], is_reordered)) is not None:
                observed[number] = name, ids
    return observed


def _reach(selection: Selection) -> Tensor:
    """How far each score may be off."""
    variance = selection.errors.double().square().mean(0)
    return REACH[len(selection.errors)] * variance.sqrt()


def _inversions(selection: Selection, reach: Tensor) -> Tensor:
    """In each row, the pairs of a selected option and one left out that beats it by more than twice the `reach`."""
    left_out = selection.scores.scatter(1, selection.ids, -math.inf).sort().values
    bars = selection.scores.gather(1, selection.ids) + 2 * reach[:, None]
    return (
        (left_out.shape[1] - torch.searchsorted(left_out.contiguous(), bars.contiguous(), right=True)).sum(1).double()
    )


def _moves(ids: list[int], scores: Tensor, reach: Tensor, is_ordered: bool) -> Iterator[list[int]]:
    """The rows that one exchange of near-tied options leads to from `ids`."""
    low, high = scores - reach, scores + reach
    is_left_out = torch.ones_like(scores, dtype=torch.bool).index_fill(0, torch.tensor(ids), False) & (scores > MASKED)
    rivals = (is_left_out & (high >= low[ids].min())).nonzero()[:, 0].tolist()
    lows, highs, exact = low.tolist(), high.tolist(), scores.tolist()
    rivals.sort(key=lambda option: -lows[option])
    best = max((highs[option] for option in rivals), default=-math.inf)
    leavers = sorted((option for option in ids if lows[option] <= best), key=exact.__getitem__)
    for leaving, entering in itertools.product(leavers, rivals):
        row = sorted([entering if own == leaving else own for own in ids], key=lambda option: -exact[option])
        left_out = [leaving, *(own for own in rivals[:2] if own != entering)]
        if min(highs[own] for own in row) >= max(lows[own] for own in left_out):
            yield row
    for place, (first, second) in enumerate(itertools.pairwise(ids)):
        is_in_order = not is_ordered or lows[first] <= min(highs[own] for own in [*ids[:place], second])
        if lows[first] <= highs[second] and exact[second] > MASKED and is_in_order:
            yield [*ids[:place], second, first, *ids[place + 2 :]]


def _misfit(output: Output, noisy: Output, got: Tensor, tokens: int) -> Tensor:
    """Of each token. `noisy` is the same output in a run with replicas."""
    if output.exact.shape != got.shape:
        return torch.full([tokens], _WRONG, dtype=torch.float64)
    values, stored = got.double(), output.stored.double()
    differs = (values != stored) & ~(values.isnan() & stored.isnan()) & ~formats.is_unwritten(output.exact)
    if noisy.errors is None:
        low, high = expectations.leeway(noisy)
        return _FAILING * 2 * (differs & (low == high)).reshape(tokens, -1).sum(1).double()
    differs &= ~expectations.is_masked_at_tie(noisy)
    squares = (values - output.exact).square().nan_to_num(math.inf).where(differs, 0)
    floor = formats.rounding_variance(formats.as_computed(got.dtype), noisy.exact)
    variance = torch.maximum(noisy.errors.double().square().mean(0), floor)
    error, expected = (own.reshape(tokens, -1).sum(1) for own in (squares, variance))
    return (error / expected).nan_to_num(0.0).clamp(max=_WRONG)


def _leading_sizes(shape: torch.Size) -> set[int]:
    return {math.prod(shape[:axes]) for axes in range(len(shape) + 1)}


class Search:
    """For the selections that no output shows, tries near-ties on the tokens that do not fit.

    A token is an index of the leading axes that the scores share with an output. Each pass of the exact lane tries one
    exchange for every such token, and keeps those that bring the outputs closer to the kernel's.
    """

    def __init__(self, reference: Reference, got: Mapping[str, Tensor], exact: Run, replicas: int, seed: int) -> None:
        observed = _observed(exact, got)
        self.asked = {number: ids for number, (_, ids) in observed.items()}
        self.shown = {number: name for number, (name, _) in observed.items()}
        """The output that holds each selection's indices."""
        self.undetermined: str | None = None
        """Set if a token that fails has more near-ties than could be tried. `unsettled` marks its elements."""
        self.unsettled = {name: torch.zeros(own.shape, dtype=torch.bool) for name, own in got.items()}
        self._reference, self._got = reference, got
        self._passes = 0
        self._unsettled_tokens: list[tuple[int, list[int]]] = []
        self.run = reference.run(replicas, seed, self.asked)
        for number in itertools.takewhile(lambda own: own < len(self.run.selections), itertools.count()):
            if number not in self.shown and self.run.selections[number].indices.was_read and self._settle(number):
                self.run = reference.run(replicas, seed, self.asked)

    def _outputs(self, tokens: int) -> list[str]:
        return [name for name, own in self._got.items() if own.numel() and tokens in _leading_sizes(own.shape)]

    def _misfits(self, run: Run, tokens: int) -> Tensor:
        misfits = torch.zeros(tokens, dtype=torch.float64)
        for name in self._outputs(tokens):
            misfits += _misfit(run.outputs[name], self.run.outputs[name], self._got[name], tokens)
        for number in self.shown.keys() & set(range(min(len(run.selections), len(self.run.selections)))):
            selection, reach = run.selections[number], _reach(self.run.selections[number]).amax(1)
            if len(selection.ids) == len(reach) and len(reach) % tokens == 0:
                misfits += _WRONG * _inversions(selection, reach).reshape(tokens, -1).sum(1)
        return misfits

    def _settle(self, number: int) -> bool:
        """Searches one selection, and says whether that changed it."""
        selection = self.run.selections[number]
        tokens = max((size for size in _leading_sizes(selection.row_shape) if self._outputs(size)), default=1)
        best, ids, reach = self._misfits(self.run, tokens), selection.ids.clone(), _reach(selection)
        rows_each = len(ids) // tokens
        tried: set[tuple[int, ...]] = set()

        def untried(token: int) -> tuple[int, list[int]] | None:
            for row in range(token * rows_each, (token + 1) * rows_each):
                for move in _moves(ids[row].tolist(), selection.scores[row], reach[row], selection.is_ordered):
                    if (row, *move) not in tried:
                        return row, move
            return None

        suspects = set((best > _SUSPECT).nonzero()[:, 0].tolist())
        matters = torch.zeros(tokens, dtype=torch.bool)
        limit = min(self._passes + _PASSES_FOR_ONE_SELECTION, _MOST_PASSES)
        is_spent = self._passes >= limit
        while (moves := {token: own for token in suspects if (own := untried(token))}) and self._passes < limit:
            trial = ids.clone()
            for row, move in moves.values():
                trial[row] = torch.tensor(move)
                tried |= {(row, *move), (row, *ids[row].tolist())}
            misfits = self._misfits(self._reference.run(asked=self.asked | {number: trial}), tokens)
            self._passes += 1
            # A smaller change may come from the order of float64's own sums.
            is_change = (misfits - best).abs() > 1 + 1e-6 * best
            matters |= is_change
            for token, (row, _) in moves.items():
                if is_change[token] and misfits[token] < best[token]:
                    ids[row], best[token] = trial[row], misfits[token]
            suspects = {token for token in moves if best[token] > _SUSPECT}
        self._give_up([own for own in moves if best[own] > _FAILING and (matters[own] or is_spent)], tokens, selection)
        is_changed = not torch.equal(ids, selection.ids)
        self.asked |= {number: ids} if is_changed else {}
        return is_changed

    def _give_up(self, unsettled: list[int], tokens: int, selection: Selection) -> None:
        if not unsettled:
            return
        self.undetermined = (
            f"{len(unsettled)} of {tokens} tokens do not fit, and their `{selection.name}` has too many near-ties "
            "to try. Have the reference and the kernel return its indices"
        )
        for name in self._outputs(tokens):
            self.unsettled[name].view(tokens, -1)[unsettled] = True
        self._unsettled_tokens.append((tokens, unsettled))

    def claimed(self, number: int) -> Tensor:
        """The ids of a selection for the judge. The tokens that are left undetermined get the exact ones."""
        selection = self.run.selections[number]
        claimed = selection.claimed.clone()
        for tokens, unsettled in self._unsettled_tokens:
            if len(claimed) % tokens == 0:
                rows = torch.arange(len(claimed)).view(tokens, -1)[unsettled].flatten()
                claimed[rows] = selection.scores[rows].argsort(descending=True)[:, : claimed.shape[1]]
        return claimed
