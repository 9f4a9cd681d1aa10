"""Teacher forcing inside a serving engine, whose scheduler decides what is in a batch."""

import torch

from dsconform.capture.dump import Dump
from dsconform.capture.plan import CaptureError, Plan


class Teacher:
    """Follows each sequence through the batches, and puts the planned tokens in place of the sampled ones."""

    def __init__(self, plan: Plan, dump: Dump) -> None:
        self._plan, self._dump = plan, dump
        self._next = [0] * len(self._plan.sequences)
        self.last_rows: list[int] = []
        """The row of each sequence's last token in the latest batch."""
        self.positions: list[int] = []
        """The position of each of its rows."""
        self.is_prefill = False
        """Whether all of its tokens are of prompts."""

    def force(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The ids for this batch. They are dumped, with their positions and sequences."""
        ids, places = input_ids.tolist(), positions.tolist()
        owners: list[int] = []
        self.last_rows = []
        while (row := len(owners)) < len(ids):
            lengths = [
                self._match(index, ids[row:], places[row:]) * (index not in owners) for index in range(len(self._next))
            ]
            if (length := max(lengths)) == 0:
                raise CaptureError(f"the engine ran a token at position {places[row]} that is in no planned sequence")
            owner = lengths.index(length)
            ids[row : row + length] = self._plan.sequences[owner][places[row] : places[row] + length]
            self._next[owner] += length
            owners += [owner] * length
            self.last_rows.append(len(owners) - 1)
        self.positions = places
        self.is_prefill = all(places[row] < len(self._plan.prompt(owners[row])) for row in self.last_rows)
        for name, column in {"input_ids": ids, "positions": places, "sequence_ids": owners}.items():
            self._dump.add(name, torch.tensor(column))
        return input_ids.new_tensor(ids)

    def _match(self, index: int, ids: list[int], positions: list[int]) -> int:
        """How many of the leading tokens could be the next of one sequence."""
        start, prompt = self._next[index], self._plan.prompt(index)
        if start >= len(prompt):
            return int(positions[0] == start < len(self._plan.sequences[index]))
        planned = zip(ids, positions, prompt[start:], range(start, len(prompt)), strict=False)
        same = [(token, position) == (wanted, place) for token, position, wanted, place in planned]
        return [*same, False].index(False)
