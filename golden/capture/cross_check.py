"""Holds another engine's trace against transformers' on the same checkpoint, before it may become a golden.

Each check raises if the trace does not show what it is meant to, and otherwise says what it saw.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from environments import TRANSFORMERS
from layouts import Config
from recording import Stages
from traces import Divergence

_WITNESS = f"{TRANSFORMERS.engine} {TRANSFORMERS.version}"
# These catch a capture that is wired wrongly. They are not the harness's budgets.
_LIMITS = {torch.float32: 1e-5, torch.bfloat16: 0.05, torch.float16: 0.01}
# Channel order after rotation, and the order of the chosen experts, are each engine's own.
_UNORDERED = ("attn.q_rope", "attn.k_rope", "router.ids", "router.weights", "indexer.ids")


@dataclass(frozen=True)
class Witness:
    """transformers' traces of a model: in float32, and in the golden's number format, which is `dtype`."""

    dtype: torch.dtype
    float32: Stages
    same_format: Stages
    with_bug: Stages = field(default_factory=dict)
    """In float32, with the settings that imitate the golden's bug."""


Check = Callable[[Stages, Witness], list[str]]


def row_errors(stage: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative L2 error of each token; a stage with one axis is one row."""
    if stage.endswith(_UNORDERED):
        got, expected = got.sort().values, expected.sort().values
    got, expected = (torch.atleast_2d(x.double()).flatten(1) for x in (got, expected))
    return (got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)


def require_finite(stages: Stages) -> None:
    """Raises unless every value is finite."""
    for stage, value in stages.items():
        _require(bool(value.isfinite().all()), f"{stage} is not finite")


def agrees(stages: Stages, witness: Witness) -> list[str]:
    """Every shared stage matches: in all tokens in float32, and otherwise in the median one, as near ties flip."""
    require_finite(stages)
    dtype = witness.dtype
    summarize, token = (torch.max, "worst") if dtype == torch.float32 else (torch.median, "median")
    error, stage = max(
        (float(summarize(row_errors(stage, stages[stage], witness.float32[stage]))), stage)
        for stage in stages.keys() & witness.float32.keys()
    )
    seen = f"Against {_WITNESS} in float32, the {token} token's relative error is largest in {stage}: {error:.1e}."
    _require(error <= _LIMITS[dtype], seen)
    return [seen]


def survives_overflow(stages: Stages, witness: Witness) -> list[str]:
    """The residual passes float16's range, which breaks transformers but not this engine."""
    peak = max(float(value.abs().max()) for stage, value in stages.items() if stage.endswith(".out"))
    _require(peak > torch.finfo(torch.float16).max, f"the residual reaches only {peak:.0f}")
    logits = witness.same_format["logits"]
    broken = int((~logits.isfinite()).sum())
    _require(broken > 0, f"{_WITNESS} does not overflow")
    return [
        f"The true residual reaches {peak:.0f}.",
        f"{_WITNESS} in float16 gives non-finite logits on the same checkpoint: {broken} of {logits.numel()}.",
        *agrees(stages, witness),
    ]


def shows_changed_epsilon(stages: Stages, witness: Witness) -> list[str]:
    """The logits are far from the plain model's, and float16 alone is not the reason."""
    require_finite(stages)
    moved, rounded = (
        float(row_errors("logits", trace["logits"], witness.float32["logits"]).median())
        for trace in (stages, witness.same_format)
    )
    seen = (
        f"Against {_WITNESS} in float32, the median token's logits have a relative error of {moved:.2f}; "
        f"transformers' own float16 has {rounded:.1e}."
    )
    _require(moved > 100 * rounded, seen)
    return [seen]


@dataclass(frozen=True)
class Bug:
    """A check that the engine diverges, and computes what transformers would with the settings `acts_like`."""

    divergence: Divergence
    acts_like: Config | None
    """`None` if no setting imitates the bug."""
    spares_most_tokens: bool = False

    def __call__(self, stages: Stages, witness: Witness) -> list[str]:
        require_finite(stages)
        stage = self.divergence.stage
        summarize, token = (torch.max, "worst") if self.spares_most_tokens else (torch.median, "median")
        error = float(summarize(row_errors(stage, stages[stage], witness.float32[stage])))
        seen = f"Against {_WITNESS} in float32, the {token} token's relative error in {stage} is {error:.2f}."
        _require(error > 10 * _LIMITS[witness.dtype], seen)
        if self.acts_like is None:
            return [seen]
        outputs = {name: stages[name] for name in (stage, "logits") if name in stages}
        [explained] = agrees(outputs, Witness(witness.dtype, witness.with_bug, {}))
        return [seen, f"transformers then ran with {json.dumps(self.acts_like)}.", explained]
