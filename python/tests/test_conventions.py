"""A starter is edited to differ in one way. It must fail as it stands, and pass once that is declared."""

import pytest
from conftest import starter

from dsconform.testing import assert_conforms, check

HALF_SPLIT = [('settings["layout"] == "interleaved"', "False")]
READ = "cache[page_table[sequence, key // page_size], key % page_size].float()"

DIFFERENCES = [
    ("rope/append", HALF_SPLIT, "rotation = 'half_split'"),
    ("rope/heads", HALF_SPLIT, "rotation = 'neox'"),
    ("v4/compress", HALF_SPLIT, "rotation = 'half_split'"),
    ("rope/heads", [('settings["layout"] == "interleaved"', "True")], "rotation = 'interleaved'"),
    ("rope/append", [("-1 if is_interleaved else -2", "-2")], "rotation = 'interleaved_to_half_split'"),
    (
        "rope/append",
        [("[slots[slots >= 0]] = entries[", "[slots[slots >= 0]] = entries.roll(64, -1)[")],
        "key_first = 'cache'",
    ),
    (
        "rope/append",
        [
            ("    is_interleaved =", "    cos, sin = cos.to(DTYPE), sin.to(DTYPE)\n    is_interleaved ="),
            ("DTYPE", "torch.bfloat16"),
        ],
        "rounds = ['cos', 'sin']",
    ),
    ("mla/decode", [("entries[:, :latent]", "entries[:, -latent:]")], "key_first = ['q', 'cache']"),
    ("mla/decode", [("// page_size], key % page_size]", "// 48], key % 48]")], "page_size = 48"),
    (
        "mla/decode",
        [(READ, "cache[key % page_size, page_table[sequence, key // page_size]].float()")],
        "axes.cache = ['page_size', 'pages', 'entry']",
    ),
    ("mla/decode", [(READ, f"({READ} + 0 * cache[page_table].float().sum())")], "finite_padding = true"),
    ("mla/decode", [("logits.logsumexp(-1)", "logits.logsumexp(-1) * 1.4426950408889634")], "lse_base = 2"),
    ("mla/decode", [(".nan_to_num(0.0)", "")], "ignores_empty = true"),
    (
        "hc/post",
        [
            ("post[..., None]", "post[..., None].to(update.dtype)"),
            ("comb, streams.float()", "comb.to(update.dtype), streams"),
        ],
        "rounds = ['all', 'written.input', 'carried.input']",
    ),
]
FILTERS = {"mla/decode": ["heads-ragged.bf16", "padding-rows.fp16", "law/page-order"]}


@pytest.mark.parametrize(("op", "edits", "convention"), DIFFERENCES, ids=[row[2] for row in DIFFERENCES])
def test_a_difference_passes_only_if_declared(op, edits, convention):
    manifest, filters = starter(op, edits=edits), FILTERS.get(op, [".bf16"])
    assert check(manifest, *filters, flags=["--no-diagnosis"]).verdict == "fail"
    manifest.write_text(f"{manifest.read_text()}\n[conventions]\n{convention}")
    assert_conforms(manifest, *filters)


def test_the_loosest_declaration_hides_no_bug():
    loosest = "[conventions]\nrounds = ['all', 'cos', 'sin']\nsums = 'tensor_cores'\nrotation = 'half_split'"
    manifest = starter("rope/append", edits=[("(gain / all_dim)", "(1.02 * gain / all_dim)")], keys=loosest)
    cases = check(manifest, flags=["--no-diagnosis"]).cases
    # That case rotates one head of one token in bf16, at a position where float32 blurs the angles.
    assert {case.verdict for case in cases if "/context-1048576." not in case.name} == {"fail"}


def test_far_pages_move_with_the_page_size():
    manifest = starter("mla/decode", keys="far_pages = true\n[conventions]\npage_size = 64")
    assert len(assert_conforms(manifest, "far-pages").cases) == 2
