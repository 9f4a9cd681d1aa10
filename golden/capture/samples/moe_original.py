"""Writes a tiny V3 with one MoE layer, and the token ids to calibrate on: `moe_original.py FOLDER TEXTS`."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import tokenizers

import configs
import models
from engines import Checkpoint
from generator import Generator
from recipe import Recipe, Rule

_WORDS = 32
_CONFIG = configs.V3 | {
    "vocab_size": _WORDS,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rope_scaling": None,
    "eos_token_id": 1,
    "moe_intermediate_size": 64,  # AutoAWQ clips whole blocks of 64 rows.
    **dict.fromkeys(("q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 32),
}
# Norms this uneven give AWQ something to move.
_RULES = (Rule("e_score_correction_bias", deviation=0.05, float32=True), Rule("norm.weight", mean=0.5, deviation=1.0))


def main() -> None:
    """Writes both."""
    folder, texts = map(Path, sys.argv[1:])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{index}": index for index in range(_WORDS)}, "t0"))
    recipe = Recipe(50, (*_RULES, Rule("embed", deviation=1.0), Rule("", gain=1.0)))
    folder.mkdir(parents=True)
    Checkpoint(replace(models.V3, config=_CONFIG, recipe=recipe, tokenizer=words.to_str()), folder).write()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1", "pad_token": "t2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generator = Generator(0, "calibration")
    texts.write_text(json.dumps([[3 + generator.below(_WORDS - 3) for _ in range(64)] for _ in range(8)]))


if __name__ == "__main__":
    main()
