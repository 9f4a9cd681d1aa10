"""Writes the copies of a tiny MoE model that the tests read, each with its real quantiser.

    python golden/capture/integer_samples.py

They go to `tests/inspect/samples/integers`. A copy that is there already is kept.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from environments import DEFAULT_ROOT, MLX
from quantizers import TOOLS, quantize

_FOLDER = Path(__file__).resolve().parents[2] / "tests" / "inspect" / "samples" / "integers"
_GROUP = 32
_RECIPES = {
    "llm_compressor": ("W4A16", "W4A16_ASYM", "W3A16", "W8A8", "GPTQ", "AWQ"),
    "gptq_model": ("gptq", "gptq-reordered", "gptq-v2-3bit"),
    "auto_awq": ("awq", "awq-with-router"),
    "mlx_convert": ("4bit", "mixed_3_6", "mxfp4", "mxfp8", "nvfp4"),
}
_KEPT = ("config.json", "model.safetensors", "recipe.yaml", "decoded.json")


def _keep(folder: Path, name: str) -> None:
    (_FOLDER / name).mkdir(parents=True, exist_ok=True)
    for file in _KEPT:
        if (folder / file).exists():
            shutil.copyfile(folder / file, _FOLDER / name / file)


def main() -> None:
    """Writes the original and the copies."""
    with TemporaryDirectory() as scratch:
        source, texts = Path(scratch, "original"), Path(scratch, "texts.json")
        MLX.run(DEFAULT_ROOT, "samples/moe_original.py", source, texts)
        _keep(source, "original")
        for tool, recipes in _RECIPES.items():
            for recipe in recipes:
                name = f"{tool}-{recipe.lower()}"
                if not (_FOLDER / name).exists():
                    quantize(tool, recipe, _GROUP, source=source, texts=texts, output=Path(scratch, name))
                    TOOLS[tool].run(DEFAULT_ROOT, "samples/decoded.py", tool, Path(scratch, name))
                    _keep(Path(scratch, name), name)


if __name__ == "__main__":
    main()
