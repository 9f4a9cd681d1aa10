//! `diff` of two traces, on the embedded goldens.

use dsconform::Verdict;
use dsconform_golden::{Golden, Trace, TraceFile};
use dsconform_reports::TraceDiffReport;
use dsconform_tensor::{DType, Tensor};
use dsconform_validate::diff_traces;

const FLOAT32: &str = "transformers-5.27.1/v3.float32";
const BFLOAT16: &str = "transformers-5.27.1/v3.bfloat16";

fn golden(name: &str) -> Trace {
    Golden::all().unwrap().into_iter().find(|golden| golden.trace.name == name).unwrap().trace
}

fn diff(first: &Trace, second: &Trace) -> TraceDiffReport {
    diff_traces(TraceFile::from(first.clone()), TraceFile::from(second.clone())).unwrap()
}

fn keeping(trace: &Trace, keep: impl Fn(&str) -> bool) -> Trace {
    let mut trace = trace.clone();
    trace.stages.retain(|name, _| keep(name));
    trace
}

/// `change` gets each element's row, column and value.
fn edited(trace: &Trace, stage: &str, change: impl Fn(usize, usize, f64) -> f64) -> Trace {
    let mut trace = trace.clone();
    let tensor = trace.stages.get_mut(stage).unwrap();
    let values = tensor.to_f64();
    let width = values.len() / tensor.shape()[0];
    *tensor =
        Tensor::from_fn(tensor.dtype(), tensor.shape(), |at| change(at / width, at % width, values[at]));
    trace
}

#[track_caller]
fn assert_first_doubt(report: &TraceDiffReport, stage: &str, verdict: Verdict) {
    let first = report.stages.iter().find(|stage| stage.verdict != Verdict::Pass);
    assert_eq!((first.map(|first| first.name.as_str()), report.verdict), (Some(stage), verdict), "{report}");
}

#[test]
fn no_two_sound_traces_of_one_model_fail_with_any_of_their_stages() {
    let mut traces = Vec::from_iter(Golden::all().unwrap().into_iter().map(|golden| golden.trace));
    // vLLM 0.15.1 has a known bug in this model.
    traces.retain(|trace| trace.name != "vllm-0.15.1/v2-unshared.float16");
    let model = |trace: &Trace| {
        let config: serde_json::Value = trace.json("config").unwrap();
        (config, trace.text("weights").unwrap().to_owned(), trace.input_ids.clone(), trace.positions.clone())
    };
    let mut pairs = 0;
    let mut passes = 0;
    for (index, first) in traces.iter().enumerate() {
        for second in traces[..index].iter().filter(|second| model(second) == model(first)) {
            for endings in
                [&[""][..], &["_in", "out"], &["out", "router.ids"], &[".out"], &["_in"], &["logits"]]
            {
                let subset =
                    |trace| keeping(trace, |name| endings.iter().any(|ending| name.ends_with(ending)));
                let Ok(report) = diff_traces(subset(first).into(), subset(second).into()) else { continue };
                assert_ne!(
                    report.verdict,
                    Verdict::Fail,
                    "{} {} {endings:?}\n{report}",
                    first.name,
                    second.name
                );
                pairs += 1;
                passes += usize::from(report.verdict == Verdict::Pass);
            }
        }
    }
    assert!(pairs > 400 && 2 * passes > pairs, "{passes} of {pairs}");
}

#[test]
fn the_limits_follow_the_precision() {
    let float32 = golden(FLOAT32);
    for (other, harmless, doubtful, wrong) in [(FLOAT32, 2e-7, 2e-5, 2e-3), (BFLOAT16, 2e-3, 0.05, 0.1)] {
        let scaled = |by: f64| {
            diff(&float32, &edited(&golden(other), "layers.1.attn_out", |_, _, own| own + by * own))
        };
        assert_eq!(scaled(harmless).verdict, Verdict::Pass, "{}", scaled(harmless));
        assert_first_doubt(&scaled(doubtful), "layers.1.attn_out", Verdict::Inconclusive);
        assert_first_doubt(&scaled(wrong), "layers.1.attn_out", Verdict::Fail);
    }
    let one_token =
        edited(&float32, "layers.1.ffn_out", |token, _, own| if token == 9 { 1.1 * own } else { own });
    assert_first_doubt(&diff(&float32, &one_token), "layers.1.ffn_out", Verdict::Fail);
    // In bf16 one token proves nothing.
    let coarse = edited(
        &golden(BFLOAT16),
        "layers.1.ffn_out",
        |token, _, own| if token == 9 { 2.0 * own } else { own },
    );
    assert_first_doubt(&diff(&float32, &coarse), "layers.1.ffn_out", Verdict::Inconclusive);
    let shuffled = edited(
        &golden(BFLOAT16),
        "layers.1.ffn_out",
        |_, column, own| if column % 4 == 0 { -own } else { own },
    );
    assert_first_doubt(&diff(&float32, &shuffled), "layers.1.ffn_out", Verdict::Fail);
    // Without the ids, a single token may have gone to another expert.
    let without_ids = keeping(&one_token, |name| !name.ends_with(".ids"));
    assert_first_doubt(&diff(&float32, &without_ids), "layers.1.ffn_out", Verdict::Inconclusive);
}

#[test]
fn a_difference_cannot_creep_past_the_limits() {
    let first = keeping(&golden(FLOAT32), |name| name.ends_with("_in") || name.ends_with("out"));
    let mut second = first.clone();
    let leaves = ["attn_in", "attn_out", "ffn_in", "ffn_out", "out"];
    for (step, name) in
        (0..).zip((0..3).flat_map(|layer| leaves.map(|leaf| format!("layers.{layer}.{leaf}"))))
    {
        second = edited(&second, &name, |_, _, own| own * (1.0 + 2e-7 * 1.7f64.powi(step)));
    }
    assert_eq!(diff(&first, &second).verdict, Verdict::Inconclusive);
}

#[test]
fn sixteen_bit_runs_pass_only_where_a_fault_would_show() {
    let [exact, rounded] =
        ["float32", "bfloat16"].map(|dtype| golden(&format!("transformers-5.27.1/v2-lite.{dtype}")));
    let only = |trace, stage: &str| keeping(trace, |name| name == stage);
    for stage in ["logits", "layers.1.out"] {
        let report = diff(&only(&exact, stage), &only(&rounded, stage));
        assert_first_doubt(&report, stage, Verdict::Inconclusive);
        assert!(report.to_string().contains("`attn_out`"), "{report}");
        assert_eq!(diff(&only(&rounded, stage), &only(&rounded, stage)).verdict, Verdict::Pass);
    }
    let first_layer = diff(&only(&exact, "layers.0.out"), &only(&rounded, "layers.0.out"));
    assert_eq!(first_layer.verdict, Verdict::Pass, "{first_layer}");

    // Rounding alone takes these two runs 3.9% apart in this stage.
    let [exact, rounded] =
        ["float32", "bfloat16"].map(|dtype| golden(&format!("transformers-5.27.1/v2.{dtype}")));
    let report = diff(&exact, &rounded);
    let drifted = report.stages.iter().find(|stage| stage.name == "layers.2.attn_out").unwrap();
    assert_eq!(drifted.verdict, Verdict::Inconclusive, "{report}");
}

#[test]
fn other_experts_pass_only_as_near_ties_that_the_logits_show() {
    const IDS: &str = "layers.2.router.ids";
    let float32 = golden(FLOAT32);
    let misrouted =
        |count| edited(&float32, IDS, |token, _, id| if token < count { (id + 1.0) % 16.0 } else { id });
    assert_first_doubt(&diff(&float32, &misrouted(1)), IDS, Verdict::Inconclusive);
    assert_first_doubt(&diff(&float32, &misrouted(12)), IDS, Verdict::Fail);

    // V2-Lite's router has neither a bias nor groups, and one token of these two traces is at a near-tie.
    let [a, b] = ["float32", "bfloat16"].map(|dtype| golden(&format!("transformers-5.27.1/v2-lite.{dtype}")));
    let shown = diff(&a, &b);
    let near_ties: usize = shown.stages.iter().map(|stage| stage.near_ties).sum();
    assert_eq!((shown.verdict, near_ties), (Verdict::Pass, 1), "{shown}");
    assert_first_doubt(
        &diff(&a, &keeping(&b, |name| !name.ends_with("router.logits"))),
        IDS,
        Verdict::Inconclusive,
    );
}

#[test]
fn what_is_not_compared_is_no_pass() {
    let whole = golden(FLOAT32);
    let against = |keep: fn(&str) -> bool| diff(&whole, &keeping(&whole, keep)).verdict;
    assert_eq!(against(|name| name.ends_with(".out") || name == "logits"), Verdict::Pass);
    assert_eq!(against(|name| name == "layers.0.attn_in"), Verdict::Inconclusive);
    assert_eq!(against(|name| name != "logits"), Verdict::Inconclusive);
    assert_eq!(against(|name| !name.starts_with("layers.1.")), Verdict::Inconclusive);

    let mut misnamed = whole.clone();
    misnamed.stages.insert("model.layers.1.out".to_owned(), whole.stages["layers.1.out"].clone());
    assert_first_doubt(&diff(&whole, &misnamed), "model.layers.1.out", Verdict::Inconclusive);
    let predicting = golden("vllm-0.35.0/v3-mtp.float32");
    assert_eq!(
        diff(&predicting, &keeping(&predicting, |name| !name.starts_with("mtp."))).verdict,
        Verdict::Inconclusive
    );
    for (trace, stage) in
        [(&misnamed, "model.layers.1.out"), (&whole, "layers.1.attn.heads"), (&predicting, "mtp.0.logits")]
    {
        assert_first_doubt(
            &diff(trace, &edited(trace, stage, |_, _, own| 1.01 * own)),
            stage,
            Verdict::Inconclusive,
        );
    }
}

#[test]
fn logits_of_some_tokens_are_compared_where_both_traces_have_them() {
    let whole = golden(FLOAT32);
    let logits = &whole.stages["logits"];
    let values = logits.to_f64();
    let width = logits.row_len();
    let of_tokens = |tokens: [usize; 2]| {
        let mut trace = whole.clone();
        let rows =
            Tensor::from_fn(DType::F32, &[2, width], |at| values[tokens[at / width] * width + at % width]);
        trace.stages.insert("logits".to_owned(), rows);
        trace
            .stages
            .insert("logit_rows".to_owned(), Tensor::from_fn(DType::I64, &[2], |at| tokens[at] as f64));
        trace
    };
    let some = of_tokens([15, 7]);
    assert_eq!(diff(&whole, &some).verdict, Verdict::Pass);
    assert_first_doubt(
        &diff(&whole, &edited(&some, "logits", |_, _, own| 1.61 * own)),
        "logits",
        Verdict::Fail,
    );
    assert_first_doubt(&diff(&some, &of_tokens([3, 4])), "logits", Verdict::Inconclusive);
}
