"""Grouped-query attention, rewritten as MLA.

MLA normalises its latent, and grouped-query attention does not. But a layer's input has unit RMS before its gain, and
so has any rotation of it. The latent is therefore a random rotation of that input, which its norm leaves as it is, and
`kv_b_proj` rotates back before it applies the trained key and value matrices. That is exact, but for epsilon.

MLA has one rotary key for all heads, with no frequency in it twice. So each fast frequency becomes several neighbouring
ones, called slots. Each key head takes one slot, and its queries are zero in the others. The slow frequencies become
the part of the key that has no position. This is the approximation: a head's frequencies move by a few per cent.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trained.source import Config, ConversionError, Source, Weights


@dataclass(frozen=True)
class Heads:
    """The source's heads, and how their rotary pairs are spread over MLA's one rotary key."""

    queries: int
    keys: int
    width: int
    rotary_pairs: int
    """How many of a head's pairs still rotate."""

    @classmethod
    def of(cls, config: Config, rotary_pairs: int) -> "Heads":
        """The heads of a source's config."""
        queries = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // queries
        if not 0 < 2 * rotary_pairs < width:
            raise ConversionError(f"a head of width {width} allows 1 to {width // 2 - 1} rotary pairs")
        return cls(queries, config["num_key_value_heads"], width, rotary_pairs)

    @property
    def slots(self) -> int:
        """The least power of two that keeps the first frequency's slots clear of the second's."""
        needed = self.keys + (self.keys - 1) // 2
        return 1 << (needed - 1).bit_length()

    @property
    def rope(self) -> int:
        """`qk_rope_head_dim`."""
        return 2 * self.rotary_pairs * self.slots

    @property
    def nope(self) -> int:
        """`qk_nope_head_dim`."""
        return self.width - 2 * self.rotary_pairs

    def split(self, head: Tensor, key_head: int) -> tuple[Tensor, Tensor]:
        """A head's half-split rows `[width, d]`, as `[nope, d]` and the interleaved `[rope, d]`."""
        # Slots are centred on each trained frequency. Nothing is faster than the first, so its slots count upwards.
        slots = torch.arange(self.rotary_pairs) * self.slots + key_head - (self.keys - 1) // 2
        slots[0] = key_head
        pairs = torch.stack(head.chunk(2), dim=1)
        rotary = head.new_zeros(self.rope // 2, 2, head.shape[-1])
        rotary[slots] = pairs[: self.rotary_pairs]
        return pairs[self.rotary_pairs :].flatten(0, 1), rotary.flatten(0, 1)


def latent_attention(source: Source, prefix: str, heads: Heads, generator: torch.Generator) -> Weights:
    """One layer's attention as MLA, with the norm before it."""
    trained_gain = source[prefix + "input_layernorm.weight"]
    floor = trained_gain.abs().median() / 4  # The projections divide by the gain.
    gain = torch.copysign(trained_gain.abs().clamp(min=floor), trained_gain).bfloat16().float()
    q, k, v = ((source[f"{prefix}self_attn.{name}_proj.weight"] * trained_gain).split(heads.width) for name in "qkv")
    rotation = torch.linalg.qr(torch.randn(len(gain), len(gain), generator=generator)).Q

    key_heads = [head * heads.keys // heads.queries for head in range(heads.queries)]
    keys_nope, keys_rope = zip(*(heads.split(rows, index) for index, rows in enumerate(k)), strict=True)
    queries = torch.cat([torch.cat(heads.split(rows, index)) for rows, index in zip(q, key_heads, strict=True)])
    trained_scale = source.config.get("attention_multiplier", heads.width**-0.5)
    latent_scale = (heads.nope + heads.rope) ** -0.5
    weights = {
        "q_proj": queries * (trained_scale / latent_scale) / gain,
        "kv_a_proj_with_mqa": torch.cat([rotation, torch.stack(keys_rope).sum(0)]) / gain,
        "kv_a_layernorm": torch.ones_like(gain),
        "kv_b_proj": torch.cat([torch.cat([keys_nope[index], v[index]]) for index in key_heads]) @ rotation.T,
        "o_proj": source[prefix + "self_attn.o_proj.weight"] * source.config.get("residual_multiplier", 1.0),
    }
    return {"input_layernorm.weight": gain} | {f"self_attn.{name}.weight": value for name, value in weights.items()}
