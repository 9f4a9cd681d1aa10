"""Copies of a checkpoint from real quantisers. Each module but this one is a script for its tool's environment."""

from pathlib import Path

from environments import AUTO_AWQ, DEFAULT_ROOT, GPTQ_MODEL, LLM_COMPRESSOR, MLX

TOOLS = {"llm_compressor": LLM_COMPRESSOR, "gptq_model": GPTQ_MODEL, "auto_awq": AUTO_AWQ, "mlx_convert": MLX}


def quantize(tool: str, recipe: str, group: int, *, source: Path, texts: Path, output: Path) -> None:
    """Writes the folder `output`. `texts` is a JSON file of the token ids to calibrate on."""
    TOOLS[tool].run(DEFAULT_ROOT, f"quantizers/{tool}.py", source, output, recipe, str(group), texts)
