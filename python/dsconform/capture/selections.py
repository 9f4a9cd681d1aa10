"""An indexer's top-k as a trace holds it: `[T, k]` positions within each row's own sequence, padded with -1."""

import torch

from dsconform.capture.teacher import Teacher


def dense_prefill(teacher: Teacher, top_k: int) -> torch.Tensor | None:
    """Every visible key, if the latest batch is a prefill with nothing to drop. Engines then skip the indexer."""
    if not teacher.is_prefill or max(teacher.positions) >= top_k:
        return None
    keys = torch.arange(top_k, dtype=torch.int32)
    return torch.where(keys <= torch.tensor(teacher.positions)[:, None], keys, -1)


def from_slots(slots: torch.Tensor, page_table: torch.Tensor, teacher: Teacher) -> torch.Tensor:
    """Undoes the lookup in `page_table`, which has each sequence's KV slot for each position.

    A slot of another sequence becomes padding. Its row is then short of a key, and fails.
    """
    parts = []
    starts = [0, *(row + 1 for row in teacher.last_rows)]
    for sequence, last in enumerate(teacher.last_rows):
        own_slots, positions = page_table[sequence, : teacher.positions[last] + 1].long().sort()
        chosen = slots[starts[sequence] : last + 1].long()
        found = torch.searchsorted(own_slots, chosen).clamp(max=len(own_slots) - 1)
        parts.append(torch.where(own_slots[found] == chosen, positions[found], -1))
    return torch.cat(parts).int()


def from_columns(columns: torch.Tensor, row_starts: torch.Tensor) -> torch.Tensor:
    """Undoes the offset of each row's sequence among the keys of the whole batch."""
    return (columns - row_starts[:, None]).clamp(min=-1).int()
