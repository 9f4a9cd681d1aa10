"""Checkpoints in GPTQ's own format, from GPTQModel."""

from typing import Any

from gptqmodel import GPTQModel
from gptqmodel.quantization import GPTQConfig

from quantizers.arguments import parse

_RECIPES: dict[str, dict[str, Any]] = {
    "gptq": {"bits": 4},
    "gptq-reordered": {"bits": 4, "sym": False, "desc_act": True, "act_group_aware": False},
    "gptq-v2-3bit": {"bits": 3, "sym": False, "format": "gptq_v2"},
}


def main() -> None:
    """Writes the copy."""
    arguments = parse(_RECIPES)
    config = GPTQConfig(group_size=arguments.group, device="cpu", offload_to_disk=False, **_RECIPES[arguments.recipe])
    # The library insists on this flag for V3, but the folder has no code, so transformers' own class runs.
    model = GPTQModel.load(str(arguments.source), config, trust_remote_code=True)
    samples = [{"input_ids": text, "attention_mask": [1] * len(text)} for text in arguments.texts]
    model.quantize(samples, batch_size=1)
    model.save(str(arguments.output))


if __name__ == "__main__":
    main()
