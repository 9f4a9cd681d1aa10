"""Lets the harness choose among the configurations of Triton's autotuners, since a GPU might pick any of them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner

Benchmarker = Callable[..., list[float]]


def run_once(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """A benchmarker that only finds out whether a configuration can be launched."""
    launch()
    return [1.0] * len(quantiles)


class Tuning:
    """Takes over every autotuner. `trial` raises for a configuration that the GPU has no room for."""

    def __init__(self, trial: Benchmarker) -> None:
        self._trial = trial
        self._turn: int | None = 0
        self._tuners: weakref.WeakSet[Autotuner] = weakref.WeakSet()
        self.count = 1
        """The most configurations that an autotuner has had since `choose`."""
        self.chosen: dict[str, None] = {}
        """A description of each configuration that has run."""
        run = Autotuner.run

        def run_in_turn(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
            self._tuners.add(tuner)
            if self._turn is None:
                return run(tuner, *args, **kwargs)
            own = dict(vars(tuner))
            tuner.cache_results, tuner.do_bench = False, self._trial
            tuner.prune_configs = lambda _: [self._pick(tuner, args, kwargs)]
            try:
                return run(tuner, *args, **kwargs)
            finally:
                for name in ("cache_results", "do_bench", "prune_configs"):
                    delattr(tuner, name)
                    vars(tuner).update({name: own[name]} if name in own else {})

        Autotuner.run = run_in_turn

    def choose(self, turn: int | None) -> None:
        """From now on each autotuner takes its configuration number `turn`, modulo its count. With None it tunes."""
        self._turn, self.count, self.chosen = turn, 1, {}
        for tuner in self._tuners:
            tuner.cache.clear()
        self._tuners.clear()

    def _pick(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        configs = list(Autotuner.prune_configs(tuner, kwargs))
        self.count, first = max(self.count, len(configs)), (self._turn or 0) % len(configs)
        for config in configs[first:] + configs[:first]:
            words = f"`{tuner.base_fn.__name__}` with {config}".removesuffix(", maxnreg: None")
            self.chosen[words] = None
            if math.isfinite(tuner._bench(*args, config=config, **kwargs)[0]):
                return config
            del self.chosen[words]
        return configs[first]
