"""Top-k, sort, argmax and argmin, as rows of scores of which the largest win."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsconform.own.lanes import EXACT, Lanes, Shadow, Values
from dsconform.own.operation import Operation

# The score of a masked option. It is finite, since torch selects such options when there are no others.
MASKED = -float(torch.finfo(torch.float32).max)
_PADDING = -1


@dataclass
class Selection:
    """One call of such an operator."""

    name: str
    row_shape: torch.Size
    scores: Tensor
    """`[rows, options]`."""
    errors: Tensor
    """`[replicas, rows, options]`."""
    ids: Tensor
    """`[rows, k]`: what the passes continued with."""
    claimed: Tensor
    """The same, but with the rows that were asked for and are malformed, for the judge to reject."""
    is_ordered: bool
    indices: Shadow
    """Of the operator's result, which tells whether the reference used it."""

    def padded(self) -> Tensor:
        """The ids, with -1 for masked options."""
        return self.ids.masked_fill(self.scores.gather(1, self.ids) <= MASKED, _PADDING)


def is_selection(operation: Operation, lanes: Lanes) -> bool:
    ranks = operation.name in ("topk", "sort", "argmax", "argmin")
    if not (ranks or (operation.name in ("max", "min") and "dim" in operation.arguments)):
        return False
    scores = operation.operands[0]
    # A stable sort of values without error has only one right result.
    is_decided = operation.arguments.get("stable") and not lanes.shadow(scores).history.is_computed
    return bool(scores.numel() and scores.dim() and operation.arguments.get("k") != 0 and not is_decided)


def _completed(asked: list[int], own: list[int], scores: list[float]) -> list[int] | None:
    """A whole row that starts with `asked`, with masked options for its padding. None if there is no such row."""
    taken = {option for option in asked if option != _PADDING}
    masked = [option for option, score in enumerate(scores) if score <= MASKED and option not in taken]
    is_set = len(taken) + asked.count(_PADDING) == len(asked) and all(0 <= option < len(scores) for option in taken)
    if not is_set or len(masked) < asked.count(_PADDING):
        return None
    row = [masked.pop() if option == _PADDING else option for option in asked]
    taken = set(row)
    return (row + [option for option in own if option not in taken])[: len(own)]


def select(operation: Operation, lanes: Lanes, indices: Tensor, asked: Tensor | None) -> tuple[Selection, list[Values]]:
    """The selection, and the operator's results in each lane. All lanes take the ids that are `asked`, if any.

    `indices` is the operator's own last result.
    """
    name, arguments = operation.name, operation.arguments
    values = lanes.read(operation.operands[0])
    axis = arguments["dim"]
    last = {lane: own.flatten() if axis is None else own.movedim(axis, -1) for lane, own in values.items()}
    is_descending = name in ("max", "argmax") or arguments.get("largest") or arguments.get("descending")
    signed = {
        lane: own.reshape(-1, own.shape[-1]).double() * (1 if is_descending else -1) for lane, own in last.items()
    }
    count = arguments.get("k", signed[EXACT].shape[1] if name == "sort" else 1)
    ids = signed[EXACT].nan_to_num(torch.inf if is_descending or name.endswith("min") else -torch.inf, -MASKED, MASKED)
    ids = ids.sort(descending=True, stable=True).indices[:, :count] if count > 1 else ids.argmax(1, keepdim=True)
    # NaN has no rank, so a row that holds one may select anything.
    scores = signed[EXACT].clamp(MASKED, -MASKED).masked_fill(signed[EXACT].isnan().any(1, keepdim=True), 0.0)
    claimed = ids.clone()
    if asked is not None and len(asked) == len(ids) and asked.shape[1] <= count:
        for row in (asked != ids[:, : asked.shape[1]]).any(1).nonzero()[:, 0].tolist():
            completed = _completed(asked[row].tolist(), ids[row].tolist(), scores[row].tolist())
            if completed is None:
                claimed[row, : asked.shape[1]] = asked[row]
            else:
                ids[row] = claimed[row] = torch.tensor(completed)

    def shaped(rows: Tensor) -> Tensor:
        return (rows if axis is None else rows.movedim(-1, axis)).reshape(indices.shape)

    row_shape = last[EXACT].shape[:-1]
    picks = ids.reshape(*row_shape, count)
    results = [{lane: shaped(own.gather(-1, picks)) for lane, own in last.items()}, {EXACT: shaped(picks)}]
    errors = lanes.errors(signed)
    selection = Selection(name, row_shape, scores, errors, ids, claimed, name == "sort", lanes.shadow(indices))
    return selection, results[1:] if name.startswith("arg") else results
