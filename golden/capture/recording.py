"""Collects an engine's values under stage names, through hooks and wrappers that change nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

Stages = dict[str, torch.Tensor]


def first(result: Any) -> torch.Tensor:
    """A module's main result, whether or not others come with it."""
    return result[0] if isinstance(result, tuple) else result


class Recorder:
    """The stages of one sequence. Values arrive with the token axis first, one forward call after another."""

    def __init__(self, batched: bool = False) -> None:
        """`batched` says that values carry a leading batch axis of 1, which is dropped."""
        self._batched = batched
        self._pieces: defaultdict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, stage: str, value: torch.Tensor) -> None:
        """Appends rows to a stage. They are copied, since engines overwrite their buffers."""
        self._pieces[stage].append((value.squeeze(0) if self._batched else value).detach().clone())

    def add_unbatched(self, stage: str, value: torch.Tensor) -> None:
        """As `add`, for a value that has no batch axis in any engine."""
        self.add(stage, value.unsqueeze(0) if self._batched else value)

    def add_number(self, stage: str, value: float) -> None:
        """Stores a Python float as `[1]`."""
        self.add_unbatched(stage, torch.tensor([value], dtype=torch.float64))

    def output(self, stage: str, module: torch.nn.Module, pick: Callable[[Any], torch.Tensor] = lambda x: x) -> None:
        """Records `pick` of whatever `module` returns."""
        module.register_forward_hook(lambda _module, _args, result: self.add(stage, pick(result)))

    def input(self, stage: str, module: torch.nn.Module, pick: Callable[[Any], torch.Tensor] = lambda x: x) -> None:
        """Records `pick` of the first argument of `module`."""
        module.register_forward_pre_hook(lambda _module, args: self.add(stage, pick(args[0])))

    def arguments(self, prefix: str, module: torch.nn.Module, pick: Callable[..., Stages]) -> None:
        """Records the stages that `pick` finds in the positional arguments of `module`."""

        def called(_module: torch.nn.Module, args: tuple[Any, ...]) -> None:
            for stage, value in pick(*args).items():
                self.add(prefix + stage, value)

        module.register_forward_pre_hook(called)

    def stages(self) -> Stages:
        """Everything recorded so far."""
        return {stage: torch.cat(pieces).contiguous() for stage, pieces in self._pieces.items()}


@contextmanager
def observing(owner: object, name: str, observe: Callable[[Any], None]) -> Iterator[None]:
    """Shows `observe` every result of the function `owner.name`."""
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observe(result)
        return result

    with patch.object(owner, name, wrapper):
        yield
