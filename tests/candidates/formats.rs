//! Kernels that round to FP8 or to TF32 on the way.

use dsconform::{Candidate, CheckOptions, CheckReport, Error, Inputs, Kernel, Outputs, Verdict};
use dsconform_tensor::FloatFormat;

/// `mla/decode`, which passes the operands of its two matmuls through these functions.
#[derive(Clone, Copy)]
struct Decode {
    /// For the queries, and for the weights before they are normalised.
    left: fn(f64) -> f64,
    /// For the KV cache.
    right: fn(f64) -> f64,
    scale_error: f64,
    gain: f64,
}

const FP8: Decode =
    Decode { left: |x| FloatFormat::E4M3.round(x), right: |x| x, scale_error: 1.0, gain: 1.0 };
const TF32: Decode = Decode { left: truncated::<13>, right: truncated::<13>, ..FP8 };

fn truncated<const BITS: u32>(value: f64) -> f64 {
    f32::from_bits((value as f32).to_bits() >> BITS << BITS).into()
}

impl Kernel for Decode {
    fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
        let &[batch, queries, heads, width] = inputs.tensor("q")?.shape() else { panic!("four axes") };
        let page_size = inputs.tensor("cache")?.shape()[1];
        let [q, cache, table, lengths] =
            ["q", "cache", "page_table", "lengths"].map(|name| inputs.tensor(name).unwrap().values());
        let q = Vec::from_iter(q.into_iter().map(self.left));
        let k_scale = inputs.number("k_scale").unwrap_or(1.0);
        let cache = Vec::from_iter(cache.into_iter().map(|x| k_scale * (self.right)(x)));
        let scale = self.scale_error * inputs.number("softmax_scale")?;
        let mut out = Vec::new();
        let mut lse = Vec::new();
        for (row, q) in q.chunks(width).enumerate() {
            let sequence = row / heads / queries;
            let seen = (lengths[sequence] as usize + row / heads % queries + 1).saturating_sub(queries);
            let page = |key: usize| table[sequence * table.len() / batch + key / page_size] as usize;
            let keys = Vec::from_iter(
                (0..seen).map(|key| &cache[(page(key) * page_size + key % page_size) * width..]),
            );
            let logits = Vec::from_iter(
                keys.iter().map(|key| scale * q.iter().zip(*key).map(|(a, b)| a * b).sum::<f64>()),
            );
            let top = logits.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
            let weights = Vec::from_iter(
                logits.iter().map(|logit| self.gain * (self.left)((logit - top).exp()) / total),
            );
            out.extend(
                (0..512)
                    .map(|at| keys.iter().zip(&weights).map(|(key, weight)| key[at] * weight).sum::<f64>()),
            );
            lse.push(top + total.ln());
        }
        let [mut out_tensor, mut lse_tensor] = outputs.tensors(["out", "lse"])?;
        out_tensor.fill(&out)?;
        lse_tensor.fill(&lse)
    }
}

fn try_check(kernel: Decode, conventions: &str, case: &str) -> Result<CheckReport, Error> {
    let mut options = CheckOptions::default();
    options
        .candidates
        .push(Candidate::of("mla/decode", kernel).declaring(&format!("[conventions]\n{conventions}"))?);
    options.filters = vec![format!("mla/decode/{case}")];
    options.skips_diagnosis = true;
    dsconform::check(&options)
}

#[track_caller]
fn assert_verdict(kernel: Decode, conventions: &str, case: &str, verdict: Verdict) -> String {
    let report = try_check(kernel, conventions, case).unwrap();
    assert_eq!((report.verdict, report.cases.len()), (verdict, 1), "{report}");
    format!("{:?} {:?}", report.notes, report.cases[0].message)
}

#[test]
fn fp8_queries_and_weights_pass_only_if_both_are_declared() {
    let both = "rounds = { q = 'e4m3', weights = 'e4m3' }";
    let case = "fp8-11-rows-every-length.bf16";
    assert!(
        assert_verdict(FP8, both, case, Verdict::Pass).contains("rounds `q` to e4m3 and `weights` to e4m3")
    );
    assert_verdict(FP8, "rounds.weights = 'e4m3'", case, Verdict::Fail);
    assert_verdict(Decode { gain: 1.1, ..FP8 }, both, case, Verdict::Fail);
    assert_verdict(Decode { scale_error: 1.1, ..FP8 }, both, case, Verdict::Fail);
}

#[test]
fn a_format_may_follow_a_tensor() {
    let as_cache = "rounds = { dots.input = 'cache.dtype', weights = 'cache.dtype' }";
    assert_verdict(FP8, as_cache, "fp8-11-rows-every-length.bf16", Verdict::Pass);
    assert_verdict(FP8, as_cache, "16-heads-ragged.bf16", Verdict::Fail);
}

#[test]
fn formats_that_leave_nothing_to_judge_are_inconclusive() {
    let coarse = "rounds = { q = 'e5m2', dots = 'e5m2', logits = 'e5m2', weights = 'e5m2' }";
    assert!(
        assert_verdict(FP8, coarse, "logits-near-100.bf16", Verdict::Inconclusive)
            .contains("too much to judge")
    );
}

#[test]
fn tf32_operands_pass_only_if_they_are_declared() {
    let declared = "operands = 'tf32'";
    let case = "16-heads-ragged.fp32";
    assert!(assert_verdict(TF32, declared, case, Verdict::Pass).contains("TF32 operands"));
    assert_verdict(TF32, "", case, Verdict::Fail);
    assert_verdict(
        Decode { left: truncated::<16>, right: truncated::<16>, ..TF32 },
        declared,
        case,
        Verdict::Fail,
    );
    assert_verdict(Decode { gain: 1.01, ..TF32 }, declared, case, Verdict::Fail);
}

#[test]
fn a_format_or_a_value_that_does_not_exist_is_refused() {
    for (conventions, words) in [
        ("rounds.q = 'fp8'", "the formats are"),
        ("rounds.q = 'tf32'", "`operands"),
        ("rounds.q = 'keys.dtype'", "the formats are"),
        ("rounds.q = 8", "a table such as"),
        ("rounds.query = 'e4m3'", "there is no `query`"),
        ("rounds.all = 'e4m3'", "only be rounded"),
    ] {
        let error = format!("{:#}", try_check(FP8, conventions, "flat.bf16").unwrap_err());
        assert!(error.contains(words), "{error}");
    }
}
