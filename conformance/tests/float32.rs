//! Correct float32 formulations pass, however they round, and wrong kernels beside them fail.

use dsconform_conformance::{Candidate, CpuKernels, OPS, Outcome, try_call};
use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, DType, FloatFormat, Generator, Tensor};

/// The call of a built-in case, which a test then gives tensors of its own.
fn call_of(case: &str) -> Call {
    let op = OPS.iter().find(|op| case.starts_with(op.name())).unwrap();
    op.cases().into_iter().find(|own| own.name == case).unwrap().call(0)
}

fn judged(op: &str, call: &Call, kernel: impl Fn(&mut Call)) -> Outcome {
    let mut candidate = |_: &str, call: &mut Call| -> Result<(), KernelError> {
        kernel(call);
        Ok(())
    };
    try_call(*OPS.iter().find(|own| own.name() == op).unwrap(), call, &mut candidate, 0)
}

fn input(call: &Call, name: &str) -> Vec<f32> {
    call.inputs[name].to_f64().into_iter().map(|value| value as f32).collect()
}

fn store(call: &mut Call, name: &str, values: &[f32]) {
    call.outputs.get_mut(name).unwrap().rewrite(|index, _| values[index].into());
}

#[track_caller]
fn assert_passes(outcome: Outcome, label: &str) {
    match outcome {
        Outcome::WithinBudget(measure) => println!("{label}: {:.2} of a budget", measure.budget_used),
        Outcome::OverBudget(_, breach) => panic!("{label}: {breach}"),
        other => panic!("{label}: {other:?}"),
    }
}

#[track_caller]
fn assert_fails_at(outcome: Outcome, stage: &str) {
    let Outcome::OverBudget(_, breach) = outcome else { panic!("{outcome:?}") };
    assert_eq!(breach.stage, stage, "{breach}");
}

/// A group's scale, from its amplitude.
type Scale = fn(f32) -> f32;
/// A value over its scale, from the value, the scale and the amplitude.
type Quotient = fn(f32, f32, f32) -> f32;

const DIVIDED: Quotient = |x, scale, _| x / scale;
const BY_INVERSE: Quotient = |x, scale, _| x * scale.recip();

fn raised(scale: f32) -> f32 {
    f32::from_bits((scale.to_bits() + 0x7f_ffff) & !0x7f_ffff)
}

fn quantize_call(x: Tensor, power_of_two: bool) -> Call {
    let mut call = call_of("fp8/quantize/v3.bf16");
    call.settings.set("power_of_two", power_of_two);
    call.outputs.set("scales", Tensor::poisoned(DType::F32, &x.shape()[..2]));
    call.outputs.set("codes", Tensor::poisoned(DType::F8E4M3, x.shape()));
    call.outputs.set("rounded", Tensor::poisoned(x.dtype(), x.shape()));
    call.inputs.set("x", x);
    call
}

fn quantized(call: &Call, scale: Scale, quotient: Quotient) -> Outcome {
    judged("fp8/quantize", call, |call| {
        let mut scales = Vec::new();
        let mut codes = Vec::new();
        let mut rounded = Vec::new();
        for group in input(call, "x").chunks(128) {
            let amplitude = group.iter().fold(1e-4f32, |largest, x| largest.max(x.abs()));
            let scale = scale(amplitude);
            scales.push(scale);
            for &x in group {
                let code = FloatFormat::E4M3.round(quotient(x, scale, amplitude).clamp(-448.0, 448.0).into());
                codes.push(code as f32);
                rounded.push(code as f32 * scale);
            }
        }
        store(call, "scales", &scales);
        store(call, "codes", &codes);
        store(call, "rounded", &rounded);
    })
}

#[test]
fn a_scale_may_come_from_a_reciprocal() {
    let forms: [(&str, Scale, Quotient); 5] = [
        ("quotients", |amplitude| amplitude / 448.0, DIVIDED),
        ("reciprocals", |amplitude| amplitude * (1.0 / 448.0), BY_INVERSE),
        ("inverse first", |amplitude| (448.0 / amplitude).recip(), |x, _, amplitude| x * (448.0 / amplitude)),
        ("unit first", |amplitude| amplitude / 448.0, |x, _, amplitude| x / amplitude * 448.0),
        (
            "rcp.approx",
            |amplitude| amplitude * 448f32.recip().next_down(),
            |x, scale, _| x * scale.recip().next_up(),
        ),
    ];
    let mut random = Generator::new(0, "x");
    // An amplitude of 7 · 2^k leaves many values on a tie.
    let tied = Tensor::from_fn(DType::BF16, &[32, 8, 128], |index| match index % 128 {
        0 => 3.5 * 0.75,
        _ => (random.below(33) as f64 - 16.0) * 0.75 * 21.0 / 128.0,
    });
    let drawn = [DType::BF16, DType::F32].map(|dtype| random.tensor(dtype, &[32, 8, 128], 0.0, 1.0));
    for x in drawn.into_iter().chain([tied]) {
        let call = quantize_call(x, false);
        for (label, scale, quotient) in forms {
            assert_passes(quantized(&call, scale, quotient), label);
        }
        assert_fails_at(quantized(&call, |amplitude| amplitude * 0.002_232_14, DIVIDED), "scales");
        assert_fails_at(
            quantized(&call, |amplitude| amplitude / 448.0, |x, scale, _| x / scale * 0.96),
            "codes",
        );
    }
}

#[test]
fn a_power_of_two_scale_may_tip_only_within_rounding() {
    let with_amplitudes = |amplitudes: &[f32]| {
        let mut random = Generator::new(0, "x");
        let value = |index: usize| {
            f64::from(amplitudes[index / 128]) * if index % 128 == 5 { 1.0 } else { random.bell() / 4.0 }
        };
        quantize_call(Tensor::from_fn(DType::F32, &[amplitudes.len(), 1, 128], value), true)
    };
    let around = |steps: &[i32]| {
        let of_power = |k| {
            steps
                .iter()
                .map(move |&step| f32::from_bits((448.0 * 2f32.powi(k)).to_bits().wrapping_add_signed(step)))
        };
        with_amplitudes(&Vec::from_iter((-18..4).flat_map(of_power)))
    };
    let forms: [(&str, Scale); 4] = [
        ("quotient", |amplitude| raised(amplitude / 448.0)),
        ("reciprocal", |amplitude| raised(amplitude * (1.0 / 448.0))),
        ("logarithm", |amplitude| (amplitude / 448.0).log2().ceil().exp2()),
        ("inverse first", |amplitude| (-(448.0 / amplitude).log2().floor()).exp2()),
    ];
    let call = around(&Vec::from_iter(-12..=12));
    for (label, scale) in forms {
        assert_passes(quantized(&call, scale, BY_INVERSE), label);
    }
    let always_up: Scale = |amplitude| raised((amplitude / 448.0).next_up());
    assert_fails_at(quantized(&around(&[0]), always_up, DIVIDED), "scales");
    let through_bf16: Scale = |amplitude| raised(FloatFormat::BF16.round((amplitude / 448.0).into()) as f32);
    assert_fails_at(quantized(&around(&[100]), through_bf16, DIVIDED), "scales");
}

#[test]
fn a_cache_scale_may_come_from_a_reciprocal() {
    let mut call = call_of("fp8/cache/indexer.fp32");
    call.settings.set("power_of_two", false);
    let written = |inverse: f32| {
        judged("fp8/cache", &call, |call| {
            let page_size = call.settings.count("page_size").unwrap();
            let entries = input(call, "entries");
            let cache = call.outputs.get_mut("cache").unwrap().elements_mut::<u8>();
            for (entry, slot) in entries.chunks(128).zip(call.inputs["slots"].to_i64()) {
                let scale = entry.iter().fold(1e-4f32, |largest, x| largest.max(x.abs())) * inverse;
                let page = &mut cache[slot as usize / page_size * page_size * 132..];
                let row = slot as usize % page_size;
                for (code, x) in page[row * 128..].iter_mut().zip(entry) {
                    *code = FloatFormat::E4M3.encode((x * scale.recip()).into()) as u8;
                }
                page[page_size * 128 + 4 * row..][..4].copy_from_slice(&scale.to_le_bytes());
            }
        })
    };
    assert_passes(written(1.0 / 448.0), "reciprocal");
    assert_fails_at(written(0.002_232_14), "scales");
}

/// An output row and its log-sum-exp.
type Part = (Vec<f32>, f32);
/// The weights of two parts and their joint log-sum-exp, from their own.
type Weigh = fn(f32, f32) -> [f32; 3];

fn log_add_exp(a: f32, b: f32) -> f32 {
    a.max(b) + (-(a - b).abs()).exp().ln_1p()
}

const BY_TOTAL: Weigh = |a, b| {
    let total = log_add_exp(a, b);
    [(a - total).exp(), (b - total).exp(), total]
};

fn join(weigh: Weigh, (a, a_lse): Part, (b, b_lse): Part) -> Part {
    let [of_a, of_b, lse] = weigh(a_lse, b_lse);
    (a.iter().zip(b).map(|(a, b)| of_a * a + of_b * b).collect(), lse)
}

fn in_turn(weigh: Weigh, parts: Vec<Part>) -> Part {
    parts.into_iter().reduce(|a, b| join(weigh, a, b)).unwrap()
}

fn as_tree(weigh: Weigh, mut parts: Vec<Part>) -> Part {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let right = parts.split_off(parts.len() / 2);
    join(weigh, as_tree(weigh, parts), as_tree(weigh, right))
}

/// `count` parts of 32 rows, whose log-sum-exps are `lse(part, z)`.
fn merge_call(count: usize, lse: impl Fn(usize, f64) -> f64) -> Call {
    let mut call = call_of("mla/merge/even.fp32");
    let mut random = Generator::new(0, "parts");
    call.inputs.set("parts", random.tensor(DType::F32, &[count, 8, 4, 8], 0.0, 1.0));
    call.inputs
        .set("part_lse", Tensor::from_fn(DType::F32, &[count, 8, 4], |index| lse(index / 32, random.bell())));
    call.outputs.set("out", Tensor::poisoned(DType::F32, &[8, 4, 8]));
    call.outputs.set("lse", Tensor::poisoned(DType::F32, &[8, 4]));
    call
}

fn merged(call: &Call, merge: impl Fn(Vec<Part>) -> Part) -> Outcome {
    judged("mla/merge", call, |call| {
        let rows = input(call, "parts");
        let logs = input(call, "part_lse");
        let of_row = |row| {
            rows.chunks(8).map(<[f32]>::to_vec).zip(logs.iter().copied()).skip(row).step_by(32).collect()
        };
        let (out, lse): (Vec<_>, Vec<_>) = (0..32).map(|row| merge(of_row(row))).unzip();
        store(call, "out", &out.concat());
        store(call, "lse", &lse);
    })
}

#[test]
fn parts_may_be_merged_two_at_a_time_in_any_order() {
    let forms: [(&str, Weigh); 4] = [
        ("by the total", BY_TOTAL),
        ("by sigmoids", |a, b| [1.0 / (1.0 + (b - a).exp()), 1.0 / (1.0 + (a - b).exp()), log_add_exp(a, b)]),
        ("by the larger", |a, b| {
            let [of_a, of_b] = [a, b].map(|own| (own - a.max(b)).exp());
            [of_a / (of_a + of_b), of_b / (of_a + of_b), (of_a + of_b).ln() + a.max(b)]
        }),
        ("in base 2", |a, b| {
            let [a, b] = [a, b].map(|own| own * std::f32::consts::LOG2_E);
            let total = a.max(b) + (1.0 + (-(a - b).abs()).exp2()).log2();
            [(a - total).exp2(), (b - total).exp2(), total * std::f32::consts::LN_2]
        }),
    ];
    let calls = [
        ("2 parts", merge_call(2, |_, z| z - 200.0)),
        ("5 parts", merge_call(5, |_, z| 6.0 + 2.0 * z)),
        ("300 parts", merge_call(300, |_, z| z - 200.0)),
        ("300 parts near 0", merge_call(300, |_, z| z - 6.2)),
        ("300 equal parts", merge_call(300, |_, _| 37.3)),
        ("a prefix and 299 equal parts", merge_call(300, |part, _| if part == 0 { 100.0 } else { 89.0 })),
        (
            "a prefix and 299 tiny parts",
            merge_call(300, |part, z| if part == 0 { 100.0 } else { 87.0 + z / 4.0 }),
        ),
    ];
    for (case, call) in &calls {
        for (form, weigh) in forms {
            assert_passes(merged(call, |parts| in_turn(weigh, parts)), &format!("{case} {form}"));
            let backwards = |parts: Vec<Part>| in_turn(weigh, parts.into_iter().rev().collect());
            assert_passes(merged(call, backwards), &format!("{case} {form}, backwards"));
            assert_passes(merged(call, |parts| as_tree(weigh, parts)), &format!("{case} {form}, as a tree"));
        }
    }
    let half_precision_total: Weigh = |a, b| {
        let [of_a, of_b, total] = BY_TOTAL(a, b);
        [of_a, of_b, FloatFormat::F16.round(total.into()) as f32]
    };
    for (_, call) in &calls[..5] {
        assert!(merged(call, |parts| in_turn(half_precision_total, parts)).is_failure());
        assert_fails_at(merged(call, |parts| in_turn(BY_TOTAL, parts[1..].to_vec())), "out");
    }
}

/// Routes by a softmax that subtracts `shift` of the largest logit, and whose loop leaves out `skipped` experts.
fn routed(logits: Tensor, shift: f32, skipped: usize) -> Outcome {
    let mut call = call_of("routing/topk/v2-lite.fp32");
    let tokens = logits.shape()[0];
    let experts = logits.row_len();
    call.inputs.set("logits", logits);
    call.outputs.set("ids", Tensor::poisoned(DType::I32, &[tokens, 6]));
    call.outputs.set("weights", Tensor::poisoned(DType::F32, &[tokens, 6]));
    judged("routing/topk", &call, |call| {
        let mut ids = Vec::new();
        let mut weights = Vec::new();
        for row in input(call, "logits").chunks(experts) {
            let mut order = Vec::from_iter(0..experts);
            order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            let score = |expert: usize| (row[expert] - shift * row[order[0]]).exp();
            let total: f32 = (0..experts - skipped).map(score).sum();
            ids.extend(order[..6].iter().map(|&expert| expert as f32));
            weights.extend(order[..6].iter().map(|&expert| score(expert) / total));
        }
        store(call, "ids", &ids);
        store(call, "weights", &weights);
    })
}

#[test]
fn a_loop_may_add_many_equal_scores() {
    for experts in [17, 64, 1024] {
        for level in [-0.3, 0.7, 1.9, -4.1] {
            let equal = Tensor::from_fn(DType::F32, &[24, experts], |_| level);
            let one_ahead =
                Tensor::from_fn(DType::F32, &[24, experts], |at| if at % experts == 0 { 2.0 } else { level });
            for logits in [equal, one_ahead] {
                for shift in [0.0, 1.0] {
                    assert_passes(routed(logits.clone(), shift, 0), &format!("{experts} scores of {level}"));
                }
                assert_fails_at(routed(logits, 1.0, 1), "weights");
            }
        }
    }
}

#[test]
fn a_loop_may_drop_scores_below_its_rounding() {
    let mut random = Generator::new(0, "logits");
    let logits =
        Tensor::from_fn(
            DType::F32,
            &[24, 1024],
            |at| if at % 1024 == 0 { 17.0 } else { random.bell() / 8.0 },
        );
    assert_passes(routed(logits, 1.0, 0), "tiny scores");
}

#[test]
fn attention_may_run_key_by_key_over_repeated_pages() {
    const KEYS: usize = 163_840;
    const WIDTH: usize = 8;
    for (pages, page_size) in [(4, 64), (1, 2)] {
        let mut call = call_of("mla/decode/16-heads-ragged.fp32");
        let mut random = Generator::new(0, "pages");
        call.inputs.set("q", random.tensor(DType::F32, &[1, 1, 1, WIDTH], 0.0, 2.0));
        call.inputs.set("cache", random.tensor(DType::F32, &[pages, page_size, WIDTH], 0.0, 1.0));
        call.inputs
            .set("page_table", Tensor::from_fn(DType::I32, &[1, KEYS / page_size], |at| (at % pages) as f64));
        call.inputs.set("lengths", Tensor::from_fn(DType::I32, &[1], |_| KEYS as f64));
        call.outputs.set("out", Tensor::poisoned(DType::F32, &[1, 1, 1, WIDTH]));
        call.outputs.set("lse", Tensor::poisoned(DType::F32, &[1, 1, 1]));
        let attended = |keys: usize| {
            judged("mla/decode", &call, |call| {
                let q = input(call, "q");
                let cache = input(call, "cache");
                let scale = call.settings.number("softmax_scale").unwrap() as f32;
                let mut largest = f32::NEG_INFINITY;
                let mut total = 0.0;
                let mut out = [0.0; WIDTH];
                for key in cache.chunks(WIDTH).cycle().take(keys) {
                    let logit = scale * q.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
                    let [kept, weight] = [largest, logit].map(|own| (own - largest.max(logit)).exp());
                    (largest, total) = (largest.max(logit), total * kept + weight);
                    out.iter_mut().zip(key).for_each(|(out, value)| *out = *out * kept + weight * value);
                }
                store(call, "out", &out.map(|sum| sum / total));
                store(call, "lse", &[largest + total.ln()]);
            })
        };
        assert_passes(attended(KEYS), &format!("{pages} pages of {page_size}"));
        assert_fails_at(attended(KEYS / 16 * 15), "lse");
    }
}

#[test]
fn a_failure_shows_where_its_numbers_differ() {
    let call = quantize_call(Tensor::from_fn(DType::F32, &[1, 1, 128], |_| 448.0 * 0.123_456_7), false);
    let Outcome::OverBudget(_, mut breach) = quantized(&call, |amplitude| amplitude / 447.0, DIVIDED) else {
        panic!()
    };
    (breach.expected, breach.got, breach.error, breach.budget) =
        (0.123_456_71, 0.123_456_74, 3.002e-8, 3.001e-8);
    let line = breach.to_string();
    assert!(line.contains("expected 0.123456710, got 0.123456740"), "{line}");
    assert!(line.contains("is 3.002e-8, with a budget of 3.001e-8"), "{line}");
}

#[test]
fn a_settled_sinkhorn_iteration_may_drift() {
    // The streams are zero, so the logits of `comb` are its biases: nearly a permutation.
    let logits =
        [39.5, 57.3, -9.8, -8.9, 23.2, 11.4, -24.7, -23.9, -6.4, -64.5, 47.7, -50.7, -28.1, -28.9, 8.0, 24.8];
    let mut call = call_of("hc/pre/narrow.fp32");
    call.inputs.get_mut("streams").unwrap().rewrite(|_, _| 0.0);
    call.inputs
        .get_mut("base")
        .unwrap()
        .rewrite(|index, base| index.checked_sub(8).map_or(base, |at| logits[at]));
    let epsilon = call.settings.number("hc_epsilon").unwrap() as f32;
    let balanced = |iterations: usize| {
        let mut comb = logits.map(|logit| logit as f32);
        for row in comb.chunks_mut(4) {
            let top = row.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = row.iter().map(|logit| (logit - top).exp()).sum();
            row.iter_mut().for_each(|logit| *logit = (*logit - top).exp() / total + epsilon);
        }
        for step in 0..2 * iterations - 1 {
            let line = |at: usize| if step % 2 == 0 { at % 4 } else { at / 4 };
            let sum = |own| (0..16).filter(|&at| line(at) == own).map(|at| comb[at]).sum::<f32>() + epsilon;
            comb = std::array::from_fn(|at| comb[at] / sum(line(at)));
        }
        judged("hc/pre", &call, |call| {
            CpuKernels.run("hc/pre", call).unwrap();
            call.outputs.get_mut("comb").unwrap().rewrite(|index, _| comb[index % 16].into());
        })
    };
    assert_passes(balanced(20), "20 iterations");
    // This input has all but settled, so a single step more or less is within the drift.
    assert_fails_at(balanced(18), "comb");
}
