"""Checkpoints from mlx-lm's converter."""

from typing import Any

import mlx_lm

from quantizers.arguments import parse

_RECIPES: dict[str, dict[str, Any]] = {
    "4bit": {"q_bits": 4},
    "mixed_3_6": {"quant_predicate": "mixed_3_6"},
    **{mode: {"q_mode": mode, "q_group_size": None} for mode in ("mxfp4", "mxfp8", "nvfp4")},
}


def main() -> None:
    """Writes the copy."""
    arguments = parse(_RECIPES)
    settings = {"quantize": True, "q_group_size": arguments.group} | _RECIPES[arguments.recipe]
    mlx_lm.convert(str(arguments.source), str(arguments.output), **settings)


if __name__ == "__main__":
    main()
