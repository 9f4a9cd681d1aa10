"""compressed-tensors checkpoints from llm-compressor."""

from typing import Any
from unittest import mock

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from quantizers.arguments import Arguments, parse

_ROUNDED = ("W4A16", "W4A16_ASYM", "W3A16", "W8A8", "FP8_DYNAMIC")
_IGNORED = ["lm_head", "model.embed_tokens", "re:.*mlp.gate$"]


def _scheme(preset: str, group: int) -> Any:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group
    return scheme


def _calibrate(arguments: Arguments) -> None:
    rounding = {"config_groups": {"all": _scheme("W4A16", arguments.group)}, "ignore": _IGNORED}
    is_gptq = arguments.recipe == "GPTQ"
    recipe = [GPTQModifier(**rounding)] if is_gptq else [AWQModifier(), QuantizationModifier(**rounding)]
    model = AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.bfloat16)
    samples: Any = [{"input_ids": torch.tensor(text)} for text in arguments.texts]
    # AWQ pins its cache for a faster copy to the GPU, which fails without one.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        oneshot(model=model, dataset=DataLoader(samples), recipe=recipe)
    model.save_pretrained(arguments.output)


def main() -> None:
    """Writes the copy."""
    arguments = parse([*_ROUNDED, "GPTQ", "AWQ"])
    if arguments.recipe in _ROUNDED:
        scheme = _scheme(arguments.recipe, arguments.group)
        model_free_ptq(arguments.source, arguments.output, scheme, ignore=_IGNORED, max_workers=1, device="cpu")
    else:
        _calibrate(arguments)


if __name__ == "__main__":
    main()
