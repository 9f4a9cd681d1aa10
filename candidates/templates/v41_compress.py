"""V4.1's compressor: each token, or each completed pair of tokens, gives one normalised latent.

Parameters are filled by name: see `dsconform list v41/compress`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    values: Tensor,
    gates: Tensor | None,
    norm_weight: Tensor,
    sequences: Tensor | None,
    positions: Tensor | None,
    state: Tensor | None,
    entries: Tensor,
    state_out: Tensor | None,
    width: int,
    epsilon: float,
) -> None:
    def normalized(x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, [width], norm_weight.float(), epsilon)

    if gates is None or sequences is None or positions is None or state is None or state_out is None:  # ratio 1
        entries.copy_(normalized(values))
        return
    rings = state.clone()
    for token, (sequence, position) in enumerate(zip(sequences.tolist(), positions.tolist(), strict=True)):
        rings[sequence, position % 2] = state_out[sequence, position % 2] = torch.stack([values[token], gates[token]])
        if position % 2 == 1:
            pair, logits = rings[sequence].unbind(1)
            entries[token] = normalized((logits.softmax(0) * pair).sum(0))
