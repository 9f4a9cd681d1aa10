"""Chooses pairs of measurements of one MoE layer under two releases. The rule never looks at an estimate.

Both rows of a pair time a whole layer, from the router's logits to the sum over experts, on an H100 with the same
shape, type and `balanced` routing. Only the two GEMMs can be estimated under both, so a pair is eligible only if the
other launches are small by its shape. The measured times say just whether a pair is far enough apart. Every
eligible pair is taken.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from rows import CARDS, DATA, MAX_BYTES, MAX_TOKENS, Row, triton_moe_rows

CARD = "h100"
RELEASES = [("sglang-0.5.14", "vllm-0.24.0"), ("sglang-0.5.10", "sglang-0.5.14")]
MIN_RATIO = 1.2
# The router, the sort and some copies take tens of microseconds, however small the layer is.
MIN_ROOFLINE_SECONDS = 200e-6
# The activation, the quantisation and the sum at the peak bandwidth, as a share of the roofline's time.
MAX_OTHER_SHARE = 0.1

# Hidden size, an expert's width, experts and top-k of the families in the tables that have a plain SwiGLU and a plain
# softmax router. Other routers may not select the experts that `balanced` means them to.
MODELS = {
    (4096, 14336, 8, 2),  # Mixtral
    (6144, 16384, 8, 2),
    (2048, 768, 128, 8),  # Qwen3
    (4096, 1536, 128, 8),
    (6144, 2560, 160, 8),
    (2048, 512, 256, 8),  # Qwen3.5
    (3072, 1024, 256, 8),
    (4096, 1024, 512, 10),
}


@dataclass(frozen=True)
class Pair:
    """Two rows of one problem, in the order of their measured times."""

    faster: Row
    slower: Row

    @property
    def releases(self) -> frozenset[str]:
        return frozenset((self.faster.release, self.slower.release))

    @property
    def group(self) -> tuple[str, str, str]:
        return self.faster.release, self.slower.release, self.faster.kernel


def other_bytes(row: Row) -> int:
    tokens, hidden, width, _, topk = row.shape.values()
    activation = 2 * 3 * tokens * topk * width
    total = 2 * tokens * (topk + 1) * hidden
    quantisation = 3 * tokens * (hidden + topk * width) if row.kernel.endswith("-fp8") else 0
    return activation + total + quantisation


def gemms_decide(row: Row) -> bool:
    other_seconds = other_bytes(row) / CARDS[row.card].bytes_per_second
    return row.roofline_seconds >= max(MIN_ROOFLINE_SECONDS, other_seconds / MAX_OTHER_SHARE)


def is_balanced(row: Row) -> bool:
    """With few tokens the routing has a division. vLLM's collector does it in bf16, and so selects fewer experts."""
    tokens, _, _, experts, topk = row.shape.values()
    return not (row.release.startswith("vllm") and 1 < tokens < experts / topk)


def rows_by_problem(data: Path, release: str) -> dict[tuple[str, str], Row]:
    return {
        (row.kernel, row.shape_text): replace(row, kernel=row.kernel.replace("moe", "gemms"))
        for row in triton_moe_rows(data, CARD, release, MODELS)
        if row.shape["tokens"] <= MAX_TOKENS and row.min_bytes <= MAX_BYTES and gemms_decide(row) and is_balanced(row)
    }


def chosen_pairs(releases: Path) -> list[Pair]:
    pairs = []
    for both in RELEASES:
        first, second = (rows_by_problem(releases / DATA, release) for release in both)
        for problem in first.keys() & second.keys():
            faster, slower = sorted((first[problem], second[problem]), key=lambda row: row.measured_seconds)
            if slower.measured_seconds >= MIN_RATIO * faster.measured_seconds:
                pairs.append(Pair(faster, slower))
    return sorted(pairs, key=lambda pair: (pair.group, pair.faster.roofline_seconds, *pair.faster.shape.values()))
