//! The catalogue, and the diagnosis of real kernels that were made to go wrong. `dsconform faults` injects every fault.

use std::collections::HashSet;

use dsconform_conformance::{Candidate, CpuKernels, CudaKernels, Op, explain_call, op_named, score_faults};
use dsconform_faults::{Fault, MODEL};
use dsconform_reports::{Explanation, Verdict};
use dsconform_tensor::{Call, Generator, Tensor};

fn find(case: &str) -> (&'static dyn Op, Call) {
    let op = op_named(case.rsplit_once('/').unwrap().0).unwrap();
    (op, op.cases().into_iter().find(|one| one.name == case).unwrap().call(0))
}

/// Runs the CPU kernel on a call that `misread` has changed, lets `spoil` change its values, and explains the result.
fn explain(
    case: &str,
    misread: impl Fn(&mut Call),
    mut spoil: impl FnMut(&[f64], usize) -> f64,
) -> Explanation {
    let (op, call) = find(case);
    let mut finished = call.clone();
    misread(&mut finished);
    CpuKernels.run(op.name(), &mut finished).unwrap();
    if let Some(out) = finished.outputs.get_mut("out") {
        let values = out.to_f64();
        *out = Tensor::from_fn(out.dtype(), out.shape(), |index| spoil(&values, index));
    }
    explain_call(op, &call, &finished, 0).unwrap()
}

fn named(case: &str, misread: impl Fn(&mut Call)) -> Vec<String> {
    explain(case, misread, |values, index| values[index]).diagnosis.into_iter().map(|one| one.fault).collect()
}

fn described(case: &str, spoil: impl FnMut(&[f64], usize) -> f64) -> String {
    let explanation = explain(case, |_| {}, spoil);
    assert!(explanation.diagnosis.is_empty(), "{explanation}");
    explanation.description.unwrap()
}

#[test]
fn ids_are_distinct_and_every_fault_has_an_operation() {
    let ids: HashSet<_> = Fault::all().map(|fault| fault.id).collect();
    assert_eq!(ids.len(), Fault::all().count());
    assert!(Fault::all().all(|fault| fault.op == MODEL || op_named(fault.op).is_some()));
}

#[test]
fn the_scorecard_says_what_plain_inputs_miss() {
    let report = score_faults(&["rejected-groups".to_owned()], 0, &|_, _| {}).unwrap();
    let [fault] = &report.faults[..] else { panic!("{report}") };
    assert_eq!((report.verdict, &fault.diagnosed_as[0]), (Verdict::Pass, &fault.id));
    assert_eq!(fault.trials[0].catch.as_ref().unwrap().case, "routing/topk/negative-bias.bf16");
    assert_eq!(fault.trials[0].usual_rules.assert_close, dsconform_reports::RuleOutcome::Missed);
}

#[test]
fn a_real_kernel_with_wrong_settings_gets_its_fault() {
    assert_eq!(
        named("rope/append/v3.bf16", |call| call.settings.set("layout", "half_split")),
        ["rotary-layout-swapped"]
    );
    assert_eq!(
        named("routing/topk/v3.fp32", |call| call.settings.set("scale", 6.25)),
        ["routed-scale-twice"]
    );
    let by_best = |call: &mut Call| call.settings.set("method", "group_limited_greedy");
    assert_eq!(named("routing/topk/v3.bf16", by_best), ["groups-ranked-by-best-expert"]);
    let one_epsilon = |call: &mut Call| call.settings.set("norm_epsilon", 2e-2);
    assert_eq!(named("hc/pre/unequal-epsilons.bf16", one_epsilon), ["stream-norm-uses-hc-epsilon"]);
    let no_amplitude = |call: &mut Call| call.settings.set("mscale", 0.6);
    assert_eq!(named("rope/append/unequal-mscales.bf16", no_amplitude)[0], "rotary-amplitude-dropped");
    // Near a known fault is not that fault.
    assert_eq!(named("routing/topk/v3.fp32", |call| call.settings.set("scale", 6.0)), [""; 0]);
}

#[test]
fn a_real_kernel_with_a_setting_that_no_fault_has_gets_its_value() {
    let fitted = |case: &str, setting: &'static str, factor: f64| {
        let misread =
            |call: &mut Call| call.settings.set(setting, factor * call.settings.number(setting).unwrap());
        let explanation = explain(case, misread, |values, index| values[index]);
        assert!(explanation.fitted.is_some(), "{explanation}");
        explanation.description.unwrap()
    };
    let scale = fitted("mla/decode/16-heads-ragged.bf16", "softmax_scale", 1.02);
    assert_eq!(scale, "The softmax scale is 1.02 times the call's.");
    assert_eq!(
        fitted("routing/topk/v3.fp32", "scale", 2.4),
        "The routed scaling factor is 2.4 times the call's."
    );
    let late =
        |call: &mut Call| call.inputs.get_mut("positions").unwrap().rewrite(|_, position| position + 2.0);
    let explanation = explain("rope/append/v3.bf16", late, |values, index| values[index]);
    assert!(explanation.to_string().contains("The positions are 2 too large."), "{explanation}");
}

#[test]
fn errors_outside_the_catalogue_are_described() {
    const CASE: &str = "mla/decode/16-heads-ragged.bf16";
    let head = |index: usize| index / 512 % 16;
    let scaled = described(CASE, |values, index| values[index] * if head(index) == 5 { 1.25 } else { 1.0 });
    // The CPU kernel's rounding, which differs among instruction sets, reaches the last printed digit.
    let scale = scaled.strip_prefix("The error lies in head 5. It is a scale of ").expect(&scaled);
    assert!((scale.trim_end_matches('.').parse::<f64>().unwrap() - 1.25).abs() < 1e-3, "{scaled}");

    let swapped = described(CASE, |values, index| match head(index) {
        2 => values[index + 7 * 512],
        9 => values[index - 7 * 512],
        _ => values[index],
    });
    assert_eq!(
        swapped,
        "The error lies in heads 2, 9. It is a permutation: head 2 holds the values of head 9."
    );

    let unwritten =
        described(CASE, |values, index| if index % 512 >= 504 { f64::NAN } else { values[index] });
    assert_eq!(unwritten, "The values that are wrongly NaN or infinite lie in channels 504 to 511.");
}

#[test]
fn a_sequence_without_keys_is_not_the_source_of_a_permutation() {
    let (op, call) = find("mla/decode/fp8-8-heads.bf16");
    let mut finished = call.clone();
    CudaKernels::emulated(None, 0).run(op.name(), &mut finished).unwrap();
    let mut random = Generator::new(0, "noise");
    finished.outputs.get_mut("lse").unwrap().rewrite(|_, value| value + 1e-2 * random.bell());
    let description = explain_call(op, &call, &finished, 0).unwrap().description.unwrap();
    assert!(description.ends_with("neither a scale nor a permutation."), "{description}");
}

#[test]
fn noise_is_not_blamed_on_a_fault_that_adds_noise() {
    let mut random = Generator::new(0, "noise");
    let text = described("fp16/add_norm/v2-scaled.bf16", |values, index| {
        values[index] * (1.0 + 0.02 * random.bell())
    });
    assert_eq!(text, "The error lies in the whole stage. It is neither a scale nor a permutation.");
}
