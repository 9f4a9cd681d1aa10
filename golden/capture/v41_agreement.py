"""Compares mlx-lm with llama.cpp on a tiny V4.1 that both compute alike: it has no Engram, and rounds no cache.

    python golden/capture/v41_agreement.py

The exit code is 1 unless every token of every shared stage agrees to 1e-5.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from environments import DEFAULT_ROOT, LLAMA_CPP, MLX


def _trace(driver: str, path: Path) -> None:
    """Runs inside an engine's environment. The second engine finds the first one's stages at `path`."""
    from safetensors.torch import load_file, save_file

    import models
    from cross_check import row_errors
    from worker import traced

    # mlx-lm skips its rounding at widths that are no multiple of 16.
    model = replace(models.V41, config=models.V41.config | {"head_dim": 40, "index_head_dim": 24})
    stages = traced(driver, model, "float32", {}).stages
    if not path.exists():
        save_file(stages, path)
        return
    earlier = load_file(path)
    shared = stages.keys() & earlier.keys()
    error, stage = max((float(row_errors(name, stages[name], earlier[name]).max()), name) for name in shared)
    print(f"Among {len(shared)} stages, the worst token's relative error is largest in {stage}: {error:.1e}.")
    sys.exit(0 if error <= 1e-5 else 1)


def main() -> None:
    """Starts itself in each engine's environment."""
    if sys.argv[1:]:
        _trace(sys.argv[1], Path(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for environment, driver in ((MLX, "engines.mlx_models"), (LLAMA_CPP, "engines.llama_cpp_graph")):
            environment.run(DEFAULT_ROOT, Path(__file__).name, driver, Path(folder, "stages"))


if __name__ == "__main__":
    main()
