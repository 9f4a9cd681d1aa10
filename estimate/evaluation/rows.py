"""Chooses the measurements to compare with. The rule looks at shapes alone, never at a time or an estimate.

The tables are NVIDIA's, from aiconfigurator-core 0.12.0 (Apache-2.0). Their timer leaves L2 warm and the model takes
it to be cold, so a row is eligible only if its data do not fit L2. The eligible rows of each kernel and card are sorted
by their roofline time, and a few are taken at even steps from the first to the last.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DATA = "aiconfigurator-core-0.12.0/aiconfigurator_core/systems/data"
SOURCE = "NVIDIA aiconfigurator-core 0.12.0 (Apache-2.0)"
ROWS_PER_KERNEL_AND_CARD = 4
# These two bound the time and the memory that the emulation takes.
MAX_TOKENS = 16384
MAX_BYTES = 4 << 30

# Hidden size, an expert's width, experts and top-k of Mixtral-8x7B and Qwen3-235B. One has few experts and one has
# many. Both have a plain SwiGLU, and one tile configuration for both GEMMs.
MOE_MODELS = {(4096, 14336, 8, 2), (4096, 1536, 128, 8)}
TRITON_MOE_SOURCES = {
    "sglang_fused_moe_triton",
    "vllm_unquantizedfusedmoe_triton_tritonexperts",
    "vllm_fp8moe_triton_tritonexperts",
}
MHC_STREAMS = 4
MHC_MIXES = MHC_STREAMS * (MHC_STREAMS + 2)


@dataclass(frozen=True)
class Card:
    """The peaks are those of the package's `systems/*.yaml`."""

    device_name: str
    bytes_per_second: float
    bf16_flops: float
    l2_bytes: int


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 2039e9, 312e12, 40 << 20),
    "h100": Card("NVIDIA H100 80GB HBM3", 3350e9, 989e12, 50 << 20),
    "b200": Card("NVIDIA B200", 7700e9, 2250e12, 126 << 20),
}


@dataclass(frozen=True)
class Row:
    """One measurement, with the least work that its problem needs."""

    kernel: str
    card: str
    release: str
    shape: dict[str, int]
    measured_seconds: float
    min_bytes: int
    # An FP8 operation counts as half.
    bf16_flops: int

    @property
    def roofline_seconds(self) -> float:
        card = CARDS[self.card]
        return max(self.min_bytes / card.bytes_per_second, self.bf16_flops / card.bf16_flops)

    @property
    def shape_text(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.shape.items())


def read(data: Path, card: str, family: str, release: str, name: str, **wanted: object) -> list[dict[str, Any]]:
    from pyarrow import parquet  # type: ignore[import-not-found]

    path = data / f"{card}_sxm" / family / release.replace("-", "/") / f"{name}_perf.parquet"
    filters = [(column, "=", value) for column, value in wanted.items()]
    return list(parquet.read_table(path, filters=filters or None).to_pylist())


def attention_rows(data: Path, card: str) -> Iterator[Row]:
    release = "sglang-0.5.14"
    for own in read(data, card, "attention", release, "generation_attention", kernel_source="triton", window_size=0):
        batch, keys = own["batch_size"], own["step"] + 1
        heads, kv_heads, width = own["num_heads"], own["num_key_value_heads"], own["head_dim"]
        # The table has no column for it. The collector's only model with keys of 192 is MiMo-V2.
        v_width = 128 if width == 192 else width
        if keys > MAX_TOKENS or own["kv_cache_dtype"] != "bfloat16":
            continue
        yield Row(
            "decode-normal" if heads == kv_heads else "decode-grouped",
            card,
            release,
            {"batch": batch, "keys": keys, "heads": heads, "kv_heads": kv_heads, "width": width, "v_width": v_width},
            own["latency"] / 1e3,
            2 * batch * (keys * kv_heads + heads) * (width + v_width),
            2 * batch * keys * heads * (width + v_width),
        )


def triton_moe_rows(data: Path, card: str, release: str, models: set[tuple[int, int, int, int]]) -> Iterator[Row]:
    for own in read(data, card, "moe", release, "moe", distribution="balanced", moe_ep_size=1):
        tokens, hidden, experts, topk = own["num_tokens"], own["hidden_size"], own["num_experts"], own["topk"]
        if own["kernel_source"] not in TRITON_MOE_SOURCES or (hidden, own["inter_size"], experts, topk) not in models:
            continue
        kernel, weight_bytes = {"bfloat16": ("moe-bf16", 2), "fp8_block": ("moe-fp8", 1)}[own["moe_dtype"]]
        width = own["inter_size"] // own["moe_tp_size"]
        weights = 3 * hidden * width
        yield Row(
            kernel,
            card,
            release,
            {"tokens": tokens, "hidden": hidden, "width": width, "experts": experts, "topk": topk},
            own["latency"] / 1e3,
            min(experts, tokens * topk) * weights * weight_bytes + 2 * 2 * tokens * hidden,
            tokens * topk * weights * weight_bytes,
        )


def moe_rows(data: Path, card: str) -> Iterator[Row]:
    return triton_moe_rows(data, card, "sglang-0.5.10" if card == "a100" else "sglang-0.5.14", MOE_MODELS)


def mhc_rows(data: Path, card: str) -> Iterator[Row]:
    release = "vllm-0.24.0"
    for own in read(data, card, "mhc", release, "mhc_module", hc_mult=MHC_STREAMS):
        tokens, hidden, sites = own["num_tokens"], own["hidden_size"], own["num_sites"]
        if tokens > MAX_TOKENS:
            continue
        stream = tokens * hidden
        if own["op_name"] == "pre":
            min_bytes = 2 * stream * (MHC_STREAMS + 1) + 4 * MHC_MIXES * MHC_STREAMS * hidden
            flops = 2 * stream * MHC_STREAMS * (MHC_MIXES + 1)
        else:
            min_bytes = 2 * stream * (2 * MHC_STREAMS + 1)
            flops = 2 * stream * MHC_STREAMS * (MHC_STREAMS + 1)
        shape = {"tokens": tokens, "hidden": hidden, "sites": sites}
        yield Row(f"mhc-{own['op_name']}", card, release, shape, own["latency"] / 1e3, sites * min_bytes, sites * flops)


def chosen_rows(releases: Path) -> list[Row]:
    data = releases / DATA
    eligible: dict[tuple[str, str], list[Row]] = {}
    for card in CARDS:
        # The A100's tables have neither Triton's attention nor mHC.
        for table in [moe_rows] if card == "a100" else [attention_rows, moe_rows, mhc_rows]:
            for row in table(data, card):
                if CARDS[card].l2_bytes < row.min_bytes <= MAX_BYTES:
                    eligible.setdefault((row.kernel, card), []).append(row)
    chosen = []
    for rows in eligible.values():
        rows.sort(key=lambda row: (row.roofline_seconds, *row.shape.values()))
        steps = ROWS_PER_KERNEL_AND_CARD - 1
        chosen += [rows[rank] for rank in sorted({step * (len(rows) - 1) // steps for step in range(steps + 1)})]
    return chosen
