"""`assert_close` on the kinds of reference that people write. Each kernel here is float32 or bf16 PyTorch."""

import collections
import math

import pytest
import torch
from torch.nn import functional

from dsconform.own import passes
from dsconform.own.reference import Reference
from dsconform.testing import Inconclusive, assert_close

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def assert_fails(words, got, reference, *args, **kwargs):
    with pytest.raises(AssertionError, match=words) as caught:
        assert_close(got, reference, *args, **kwargs)
    assert not isinstance(caught.value, Inconclusive), caught.value


def rms_norm(x, weight, epsilon=1e-6):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)


def rounding_norm(x, weight):
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)) * weight


def rope(x, positions):
    frequencies = 1.0 / (10000 ** (torch.arange(0, x.shape[-1], 2) / x.shape[-1]))
    angles = torch.outer(positions, frequencies)
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def float_mask(q, k):
    places = torch.arange(len(q), dtype=torch.float32)
    return (q @ k.T).masked_fill(places[:, None] + 1 <= places, -math.inf).softmax(-1) @ k


def gradient(x, weight, upstream):
    x = x.float().requires_grad_()
    return torch.autograd.grad(functional.silu(x) * weight, x, upstream.float())[0]


def scattered(x, index):
    return torch.zeros(4, x.shape[1]).index_add_(0, index, x.float())


def into_buffer(x):
    out = torch.empty(0)
    return torch.mul(x.float(), 1.7, out=out).t().contiguous().add_(1)


def packed_cache(x):
    cache = torch.zeros(len(x), 132, dtype=torch.uint8)
    scales = x.float().abs().amax(-1, keepdim=True) / 448
    cache[:, :128] = (x / scales).to(FP8).view(torch.uint8)
    cache[:, 128:].view(torch.float32).copy_(scales)
    return cache[:, :128].view(FP8).float() * cache[:, 128:].view(torch.float32)


REFERENCES = {
    "fused-norm": lambda: (rms_norm, randn(8, 512), randn(512)),
    "eager-norm": lambda: (rounding_norm, randn(64, 512), randn(512)),
    "float16": lambda: (rms_norm, randn(8, 512, dtype=torch.float16), randn(512)),
    "transposed-and-expanded": lambda: (rms_norm, randn(512, 8).T, randn(1).expand(512)),
    "module": lambda: (torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU()), torch.randn(9, 64)),
    "layer-norm": lambda: (torch.nn.LayerNorm(200), torch.randn(9, 200) + 30),
    "torch-rms-norm": lambda: (torch.nn.RMSNorm(200, dtype=BF16), randn(9, 200)),
    "attention": lambda: (functional.scaled_dot_product_attention, *randn(3, 1, 2, 70, 32)),
    "float-mask": lambda: (float_mask, *torch.randn(2, 12, 16)),
    "complex-rope": lambda: (rope, randn(6, 64), torch.tensor([0, 1, 7, 300, 4000, 9000])),
    "einsum": lambda: (lambda a, b: torch.einsum("thd,hde->the", a, b), randn(5, 3, 64), randn(3, 64, 40)),
    "loss": lambda: (functional.cross_entropy, torch.randn(7, 300), torch.arange(7)),
    "cumsum": lambda: (lambda x: x.cumsum(-1), torch.rand(3, 900)),
    "convolution": lambda: (functional.conv1d, torch.randn(2, 8, 90), torch.randn(4, 8, 3)),
    "backward": lambda: (gradient, *randn(3, 4, 100)),
    "index-add": lambda: (scattered, randn(50, 80), torch.randint(4, [50])),
    "out-argument": lambda: (into_buffer, randn(70, 3)),
    "packed-bytes": lambda: (packed_cache, randn(6, 128)),
    "python-number": lambda: (lambda x: x / x.std().item(), torch.randn(4, 100)),
    "fft": lambda: (lambda x: torch.fft.rfft(x), torch.randn(3, 256)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_passes_as_its_own_kernel_and_fails_if_two_percent_larger(name):
    reference, *args = REFERENCES[name]()
    got = reference(*args).detach()
    assert_close(got, reference, *args)
    assert_fails("budget", got * 1.02, reference, *args)


def test_the_types_of_the_reference_say_where_a_kernel_may_round():
    x, weight = randn(64, 512), randn(512)
    assert_close(rms_norm(x, weight), rounding_norm, x, weight)
    wide = torch.randn(8, 512)
    assert_fails("budget", rms_norm(wide.bfloat16().float(), weight), rms_norm, wide, weight)
    truncated = (rms_norm(x.float(), weight).view(torch.int32) & -0x10000).view(torch.float32).bfloat16()
    assert_fails("systematic", truncated, rms_norm, x, weight=weight)
    assert_fails("scale of 0.9", rms_norm(x, weight, 0.1), rms_norm, x, weight, epsilon=1e-6)


def test_attention_may_round_its_probabilities_but_not_its_logits():
    def attention(q, k, v, rounds=""):
        logits = q.float() @ k.float().mT
        weights = (logits.bfloat16().float() if rounds == "logits" else logits).softmax(-1)
        return (weights.bfloat16().float() if rounds == "weights" else weights) @ v.float()

    q, k, v = randn(3, 4, 40, 64)
    assert_close(attention(q, k, v, "weights"), attention, q, k, v)
    assert_fails("budget", attention(q, k, v, "logits"), attention, q, k, v)


def test_tf32_passes_only_if_the_reference_rounds_its_operands():
    x, weight = torch.randn(2, 64, 256)
    got = torch.mm(*((own.view(torch.int32) & -8192).view(torch.float32) for own in (x, weight.T)))
    assert_fails("budget", got, functional.linear, x, weight)
    assert_close(got, lambda x, weight: x.half().float() @ weight.half().float().T, x, weight)


def test_a_loop_over_equal_terms_passes():
    terms = torch.full([2, 20000], 0.1)
    total = torch.zeros(2)
    for column in terms.T:
        total += column
    assert_close(total, lambda x: x.sum(-1), terms)


def test_a_mask_of_float_positions_is_not_a_tie():
    q, k = torch.randn(2, 12, 16)
    one_too_far = (q @ k.T).masked_fill(torch.ones(12, 12).triu(2) > 0, -math.inf).softmax(-1) @ k
    assert_fails("budget", one_too_far, float_mask, q, k)


def quantize(x, by_inverse=False):
    amax = x.float().abs().amax(-1, keepdim=True)
    scales = amax / 448
    return (x * (448 / amax) if by_inverse else x / scales).clamp(-448, 448).to(FP8), scales


def test_an_fp8_code_may_differ_only_at_a_tie():
    x = randn(200, 128)
    codes, scales = quantize(x, by_inverse=True)
    assert (codes.view(torch.uint8) != quantize(x)[0].view(torch.uint8)).any()
    assert_close((codes, scales), quantize, x)
    codes.view(torch.uint8)[3, 5] ^= 1
    assert_fails(r"out0\[3, 5\]", (codes, scales), quantize, x)


@pytest.mark.parametrize("block", [(1, 128), (16, 16)])
def test_codes_follow_their_scale_through_a_tie(block):
    def quantize(x, gain, nudges=(1,)):
        y = (x.float() * gain).unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        amax = y.abs().amax((1, 3), keepdim=True) / 448
        scales = [(amax * nudge).log2().ceil().exp2() for nudge in nudges]
        return (y / scales[0]).clamp(-448, 448).to(FP8).view(x.shape), scales[-1][:, 0, :, 0]

    x, gain = randn(32, 256, dtype=torch.float32), torch.tensor(3.0)
    x[5, 130] = 28 / 3
    up, down = 1 + 1e-6, 1 - 1e-6
    for nudge in up, down:
        assert_close(quantize(x, gain, [nudge]), quantize, x, gain)
    for nudges in (up, down), (down, up):
        assert_fails("cannot change", quantize(x, gain, nudges), quantize, x, gain)


def test_a_cast_to_fp8_inside_is_required():
    def linear(x, weight, by_inverse=False):
        codes, scales = quantize(x, by_inverse)
        return (codes.float() @ weight.float().T * scales).bfloat16()

    x, weight = randn(100, 128), randn(48, 128)
    assert_close(linear(x, weight, by_inverse=True), linear, x, weight)
    assert_fails("budget", (x.float() @ weight.float().T).bfloat16(), linear, x, weight)


def test_a_scale_by_bit_arithmetic_is_exact():
    def scale(x):
        return ((x.float().abs().amax(-1) / 448).view(torch.int32) + 0x7FFFFF & ~0x7FFFFF).view(torch.float32)

    x = randn(40, 128)
    assert_close(scale(x), scale, x)
    assert_fails("cannot change", 2 * scale(x), scale, x)


def route(x, gate, k=4):
    weights, ids = (x @ gate.T).softmax(-1).topk(k)
    return {"weights": weights, "ids": ids}


def test_returned_ids_may_differ_at_near_ties_and_in_order():
    x, gate = randn(64, 32), randn(64, 32) / 16
    got = route(x.float(), gate.float())
    got = {"weights": got["weights"].bfloat16().flip(-1), "ids": got["ids"].int().flip(-1)}
    assert (got["ids"].sort().values != route(x, gate)["ids"].sort().values).any()
    assert_close(got, route, x, gate)
    assert_fails("weights", got | {"ids": got["ids"].flip(-1)}, route, x, gate)
    got["ids"][5, 0] = (x @ gate.T)[5].argmin()
    assert_fails(r"ids\[5, 0\].*score gap", got, route, x, gate)
    got["ids"][5, 0] = got["ids"][5, 1]
    assert_fails("twice", got, route, x, gate)


def test_a_reference_may_reorder_or_pad_its_ids():
    def by_number(x, gate):
        weights, ids = (x @ gate.T).topk(4)
        return weights.bfloat16(), ids.sort().values

    def padded(scores):
        best, ids = scores.topk(3)
        return ids.masked_fill(best.isinf(), -1)

    x, gate = randn(64, 32), randn(64, 32)
    assert_close(by_number(x.float(), gate.float()), by_number, x, gate)
    scores = torch.tensor([[1.0, -math.inf, 2.0, -math.inf], [4.0, 1.0, 1.0, 3.0]])
    assert_close(torch.tensor([[-1, 0, 2], [2, 0, 3]]), padded, scores)
    assert_fails("cannot change", torch.tensor([[1, 0, 2], [2, 0, 3]]), padded, scores)
    assert_fails("2 ids were written", torch.tensor([[-1, 0, 2], [-1, 0, 3]]), padded, scores)


def test_a_large_call_gets_fewer_replicas_and_then_no_verdict(monkeypatch):
    x, weight = randn(8, 512), randn(512)
    lane_bytes = Reference(rms_norm, (x, weight), {}).run().lane_bytes
    monkeypatch.setattr(passes, "_MOST_BYTES", 10 * lane_bytes)
    assert_close(rms_norm(x, weight), rms_norm, x, weight)
    assert_fails("budget", rms_norm(x, weight) * 1.02, rms_norm, x, weight)
    with pytest.raises(Inconclusive, match="smaller case"):
        assert_close(rms_norm(x.repeat(2, 1), weight), rms_norm, x.repeat(2, 1), weight)


def moe(x, gate, experts, k=2, shift=0):
    weights, ids = (x @ gate.T).sigmoid().topk(k + shift)
    out = torch.zeros(x.shape)
    for number, expert in enumerate(experts):
        tokens, slots = torch.where(ids[:, shift:] == number)
        out[tokens] += weights[tokens, slots + shift, None].float() * (x[tokens].float() @ expert.float())
    return out.to(BF16)


def test_a_hidden_top_k_may_differ_only_at_near_ties():
    x, gate, experts = randn(96, 32), randn(8, 32) / 32, randn(8, 32, 32)
    got = moe(x.float(), gate.float(), experts)
    assert ((got - moe(x, gate, experts)).norm(dim=-1) > 0.2 * got.norm(dim=-1)).any()
    assert_close(got, moe, x, gate, experts)
    got[7] = moe(x, gate, experts, shift=3)[7]
    assert_fails(r"out\[7,", got, moe, x, gate, experts)


def test_groups_that_tie_may_be_kept_in_any_combination():
    def grouped(scores, is_mirrored=False):
        worth = scores.unflatten(-1, (8, -1)).amax(-1)
        kept = 7 - worth.flip(-1).argsort(descending=True, stable=True)[:, :4] if is_mirrored else worth.topk(4).indices
        is_kept = torch.zeros(worth.shape, dtype=torch.bool).scatter(-1, kept, True).repeat_interleave(16, -1)
        return scores.masked_fill(~is_kept, -math.inf).topk(8).indices

    scores = torch.randn(100, 128).round().clamp(max=2)
    assert_close(grouped(scores, is_mirrored=True), grouped, scores)
    assert_fails("score gap", scores.topk(8).indices, grouped, scores)


def test_too_many_hidden_ties_are_inconclusive():
    def pooled(scores, values):
        return values[scores.topk(50).indices].sum(1)

    scores, values = torch.zeros(2, 400), torch.randn(400, 8)
    with pytest.raises(Inconclusive, match="too many near-ties"):
        assert_close(values[-50:].sum(0).expand(2, 8), pooled, scores, values)


def test_sort_and_argmax_allow_ties_but_a_stable_sort_does_not():
    x = torch.tensor([[2.0, 5.0, 5.0, 1.0]])
    assert_close(torch.tensor([2]), lambda x: x.argmax(-1), x)
    assert_fails("score gap", torch.tensor([0]), lambda x: x.argmax(-1), x)
    assert_close(torch.tensor([[3, 0, 2, 1]]), torch.argsort, x)
    assert_fails("score gap", torch.tensor([[0, 3, 1, 2]]), torch.argsort, x)
    assert_fails("cannot change", torch.tensor([[3, 0, 2, 1]]), torch.argsort, x, stable=True)
    assert_close(torch.tensor([[2, 1]]), lambda x: x.argsort(descending=True)[:, :2], x)


def test_integers_booleans_and_copies_are_exact():
    large = torch.tensor([2**60, 5])
    assert_close(large + 1, lambda x: x + 1, large)
    assert_fails("cannot change", large + torch.tensor([2, 1]), lambda x: x + 1, large)
    x = torch.randn(6, 50)

    def kept(x):
        scores = x.softmax(-1)
        return scores >= scores.topk(5).values[:, -1:]

    assert_close(kept(x), kept, x)
    assert_fails("cannot change", x > x.topk(5).values[:, -1:], kept, x)
    assert_fails("cannot change", x.flip(0).nextafter(x), lambda x: x.flip(0), x)


def test_a_tie_may_decide_what_is_masked():
    def above(x):
        return x.masked_fill(x * 1.1 < 0.5, -math.inf)

    def doubled(x):
        out = torch.zeros_like(x)
        out[x * 1.1 > 0.5] = 2 * x[x * 1.1 > 0.5]
        return out

    x = randn(40, 100)
    assert_close(above(x), above, x)
    assert_close(above(x.float()).bfloat16(), above, x)
    assert_fails("cannot change", above(x * 0.9), above, x)
    with pytest.raises(Inconclusive, match="may be no bug"):
        assert_close(doubled(x), doubled, x)


def test_a_reference_may_work_in_place():
    def append(cache, x, slots):
        cache[slots] = x * 0.3

    cache, x, slots = randn(16, 64), randn(2, 64), torch.tensor([3, 9])
    before, got = cache.clone(), cache.clone()
    append(got, x, slots)
    assert_close(got, append, cache, x, slots)
    assert torch.equal(cache, before)
    got.view(torch.int16)[4, 0] += 1
    assert_fails(r"cache\[4, 0\]", got, append, cache, x, slots)
    assert_fails(r"cache\[", before, append, cache, x, slots)


def test_infinities_and_nans_must_match_but_unwritten_memory_need_not():
    x = torch.tensor([[1.0, 0.0, -1.0, 3.0]])
    assert_close(x.log(), torch.log, x)
    assert_fails("is NaN", x.log().nan_to_num(0.0, neginf=-math.inf), torch.log, x)
    assert_fails("NaN", x.log().nan_to_num(math.nan, neginf=math.nan), torch.log, x)
    large = torch.tensor([6e4, 1.0], dtype=torch.float16)
    assert_close(large * 3, lambda x: x * 3, large)

    def partly(x):
        out = x.new_empty(2, 4)
        out[0] = x * 3
        return out

    assert_close(torch.cat([x * 3, x]), partly, x[0])
    assert_close(torch.cat([x * 3, x]).int(), partly, x[0].int())


def test_empty_tensors_and_named_tuples_pass():
    pair = collections.namedtuple("pair", ["norm", "total"])

    def both(x, weight):
        return pair(rms_norm(x, weight), x.float().sum())

    for x in randn(0, 64), randn(3, 64):
        assert_close(both(x, randn(1).fill_(2)), both, x, randn(1).fill_(2))


def test_code_for_a_gpu_runs_on_the_cpu():
    x = torch.randn(3, 8)
    assert_close(x + torch.arange(8), lambda x: x.cuda() + torch.arange(8, device="cuda:0").to("cuda"), x)
    with torch.inference_mode():
        assert_close(x.softmax(-1) @ x.T, lambda x: x.softmax(-1) @ x.T, x.clone())


def test_a_compiled_reference_runs_eagerly():
    x, weight = randn(4, 64), randn(64)
    assert_close(rms_norm(x, weight), torch.compile(rms_norm, fullgraph=True), x, weight)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: functional.dropout(x), "random"),
        (lambda x: (x + 300) - 300, "almost any output"),
        (lambda x: (x + 3000) - 3000 > 0, "almost any output"),
        (lambda x: x * math.nan, "NaN"),
        (torch.empty_like, "never written"),
        (lambda x: None, "nothing to compare"),
        (lambda x: (x, 3), "must be tensors"),
        (lambda x: torch.from_numpy(x.float().numpy() * 3), "numpy"),
    ],
)
def test_a_reference_that_cannot_decide_is_inconclusive(reference, words):
    x = randn(8, 64)
    with pytest.raises(Inconclusive, match=words):
        assert_close(reference(x), reference, x)


def test_another_shape_type_or_count_fails():
    x = randn(4, 8)
    assert_fails("shape", x.T, torch.clone, x)
    assert_fails("float32", x.float(), torch.clone, x)
    assert_fails("got 1 values", x, lambda x: (x, x * 2), x)
    assert_fails(r"got \['a'\]", {"a": x}, lambda x: {"a": x, "b": x}, x)
