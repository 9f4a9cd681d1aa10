"""Checkpoints in AWQ's own format, from AutoAWQ.

For a DeepSeek MoE layer, AutoAWQ divides the norm by its channel scales, but leaves the router as it was. The recipe
`awq` keeps that fault. `awq-with-router` adds the router to the matrices that take the scales: a sound copy.

Its search saves the weights with `.cpu()`, and then scales them in place. On a CPU that saves nothing and spoils them,
so here `.cpu()` makes a copy, as it does on a GPU.
"""

from typing import Any
from unittest import mock

import torch
from awq import AutoAWQForCausalLM
from awq.quantize import quantizer
from transformers import AutoTokenizer

from quantizers.arguments import parse


def _scaling_routers(apply_scale: Any) -> Any:
    def apply(layer: Any, scales: Any, **keywords: Any) -> None:
        apply_scale(layer, scales, **keywords)
        for before, _, factors in scales:
            if before == "post_attention_layernorm" and hasattr(layer.mlp, "gate"):
                layer.mlp.gate.weight.data.mul_(factors)

    return apply


def main() -> None:
    """Writes the copy."""
    arguments = parse(["awq", "awq-with-router"])
    model = AutoAWQForCausalLM.from_pretrained(arguments.source, torch_dtype="float32", device_map="cpu")
    tokenizer = AutoTokenizer.from_pretrained(arguments.source)
    settings = {"zero_point": True, "q_group_size": arguments.group, "w_bit": 4, "version": "GEMM"}
    apply = quantizer.apply_scale if arguments.recipe == "awq" else _scaling_routers(quantizer.apply_scale)
    with mock.patch.object(quantizer, "apply_scale", apply), mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
        model.quantize(tokenizer, settings, calib_data=arguments.texts, max_calib_seq_len=len(arguments.texts[0]))
    model.model.half()
    model.save_quantized(str(arguments.output))
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
