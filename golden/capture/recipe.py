"""The recipe that a golden stores in place of its weights."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from generator import Generator


@dataclass(frozen=True)
class Rule:
    """How to draw the tensors whose names contain `match`. Give either `deviation` or `gain`."""

    match: str
    mean: float | None = None
    deviation: float | None = None
    gain: float | None = None
    float32: bool | None = None

    def spread(self, shape: tuple[int, ...]) -> float:
        """The standard deviation for a tensor of this shape."""
        if self.deviation is not None and self.gain is None:
            return self.deviation
        if self.gain is not None and self.deviation is None:
            return self.gain / math.sqrt(shape[-1])
        raise ValueError(f"the rule for {self.match!r} needs exactly one of `deviation` and `gain`")


@dataclass(frozen=True)
class Recipe:
    """A seed and rules, of which the first that matches a name applies."""

    seed: int
    rules: tuple[Rule, ...]

    def weight(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """The floating-point tensor that the checkpoint calls `name`."""
        rule = next(rule for rule in self.rules if rule.match in name)
        values = (rule.mean or 0.0) + rule.spread(shape) * Generator(self.seed, name).bells(math.prod(shape))
        tensor = torch.from_numpy(values).reshape(shape).float()
        return tensor if rule.float32 else tensor.bfloat16()

    def expert_table(self, name: str, shape: tuple[int, ...], experts: int) -> torch.Tensor:
        """A hash router's table `[vocabulary, chosen]`, with distinct experts in each row."""
        rows, chosen = shape
        generator = Generator(self.seed, name)
        return torch.tensor([generator.permutation(experts)[:chosen] for _ in range(rows)])

    def to_json(self) -> dict[str, Any]:
        """The form stored in a golden's metadata."""
        rules = [{key: value for key, value in asdict(rule).items() if value is not None} for rule in self.rules]
        return {"seed": self.seed, "rules": rules}
