//! What `validate` says of a failure.

use dsconform_checkpoint::presets::small;
use dsconform_checkpoint::{Recipe, SeededWeights, WeightFormat, parse_config};
use dsconform_faults::Fault;
use dsconform_golden::{Golden, Trace};
use dsconform_judge::Precision;
use dsconform_reference::math::matrix;
use dsconform_reference::profile::TRANSFORMERS;
use dsconform_reference::{Family, Model};
use dsconform_reports::Verdict;
use dsconform_tensor::{DType, Tensor, TensorFile};
use dsconform_validate::{ValidateOptions, simulate};
use serde_json::json;

use super::{Bench, COARSE, V3, V3_FLOAT32};

const V4: &str = "transformers-5.27.1/v4.bfloat16";

#[track_caller]
fn description(bench: &Bench) -> String {
    bench.store(WeightFormat::BF16);
    let report = bench.validate();
    assert!(report.explanation.diagnosis.is_empty(), "{report}");
    report.explanation.description.clone().unwrap_or_else(|| panic!("{report}"))
}

#[test]
fn the_real_engines_bugs_are_named_first() {
    let goldens = Golden::all().unwrap();
    let known = Vec::from_iter(
        goldens.iter().filter_map(|one| Some((&one.trace.name, one.known_divergence.as_ref()?))),
    );
    assert!(known.len() >= 4);
    for (name, known) in known {
        let report = Bench::new(name).validate();
        let first = report.explanation.diagnosis.first().map(|named| &named.fault);
        assert_eq!(first, Some(&known.fault), "{report}");
    }
}

#[test]
fn a_fault_in_what_the_kv_cache_carries_between_calls_is_named() {
    for id in ["overlap-lost-between-calls", "overlap-inherited", "entries-inherited", "padding-pooled"] {
        let fault = Fault::named(id).unwrap();
        let mut bench = Bench::new("transformers-5.27.1/v4-compressed.bfloat16").keep(&[]);
        // Two requests, each a prompt and then one token at a time.
        let column =
            |value: fn(usize) -> usize| Tensor::from_fn(DType::I64, &[30], |token| value(token) as f64);
        bench.trace.tensors.remove("positions");
        bench.trace.tensors.extend([
            ("input_ids".to_owned(), column(|token| token * 7 % 40)),
            ("sequence_ids".to_owned(), column(|token| token / 18)),
            ("step".to_owned(), column(|token| if token < 18 { token.max(10) } else { token.max(20) })),
        ]);
        let settings = parse_config(&bench.config).unwrap();
        let precision = Precision::of_engine(&TRANSFORMERS, settings.family, DType::BF16);
        let request = Trace::new("request", bench.trace.clone()).unwrap();
        let model = Model { settings: &settings, weights: &bench.weights };
        bench.trace.tensors.extend(simulate(model, &request, Some(&precision), fault).unwrap().0.stages);
        let report = bench.validate();
        assert_eq!(
            report.explanation.diagnosis.first().map(|named| &*named.fault),
            Some(fault.id),
            "{report}"
        );
    }
}

/// Diagnosis runs the others on whole sequences, whatever calls the engine made.
#[test]
fn every_fault_that_depends_on_the_forward_calls_says_so() {
    let request = |step: fn(usize) -> usize| {
        let column =
            |value: fn(usize) -> usize| Tensor::from_fn(DType::I64, &[14], |token| value(token) as f64);
        let tensors =
            [("input_ids".to_owned(), column(|token| token)), ("step".to_owned(), column(step))].into();
        Trace::new("request", TensorFile { tensors, ..Default::default() }).unwrap()
    };
    let requests = [request(|_| 0), request(|token| token.clamp(8, 10))];
    let mut undeclared = Vec::new();
    for (family, layers) in [(Family::V32, 1), (Family::V4, 3)] {
        let changes =
            json!({"num_hidden_layers": layers, "compress_ratios": [0, 4, 7], "num_nextn_predict_layers": 0});
        let settings = small(family, changes).unwrap();
        let model = Model {
            settings: &settings,
            weights: &SeededWeights::new(&settings, &Recipe::exposing(0)).unwrap(),
        };
        for fault in Fault::all().filter(|fault| !fault.depends_on_calls) {
            let logits =
                |request| Some(simulate(model, request, None, fault).ok()?.0.stages["logits"].to_f64());
            let [Some(whole), Some(in_calls)] = requests.each_ref().map(logits) else { continue };
            if whole.iter().zip(in_calls).any(|(a, b)| (a - b).abs() > 1e-4 || a.is_nan() != b.is_nan()) {
                undeclared.push((fault.id, family.name));
            }
        }
    }
    assert_eq!(undeclared, []);
}

#[test]
fn a_fault_is_named_across_missing_stages() {
    for stages in [COARSE, &[".out"], &["logits"]] {
        let report = Bench::new("vllm-0.9.0/v3-yarn-prefill.float32").keep(stages).validate();
        assert_eq!(report.explanation.diagnosis[0].fault, "softmax-scale-without-mscale", "{report}");
    }
}

#[test]
fn one_scaled_head_is_located_and_gets_no_fault() {
    for (golden, weight, heads) in [(V3, "wo", 4), (V3_FLOAT32, "wo", 4), (V4, "wo_a", 2)] {
        let mut bench = Bench::new(golden).keep(COARSE);
        let weight = bench.weights.0.get_mut(&format!("layers.1.attn.{weight}")).unwrap();
        let (rows, columns) = weight.dims2().unwrap();
        // In V4 the first half of the rows reads the first group of heads.
        let is_head_1 = |row, column| column / (columns / heads) == 1 && (golden != V4 || row < rows / 2);
        let factors = matrix(rows, columns, |row, column| if is_head_1(row, column) { 0.5 } else { 1.0 });
        *weight = (&*weight * factors.unwrap()).unwrap();
        let text = description(&bench);
        let scale: f64 = text.strip_prefix("The error comes from head 1. It is a scale of ").expect(&text)
            [..5]
            .parse()
            .unwrap();
        assert!((scale - 2.0).abs() < 0.05, "{text}");
    }
}

#[test]
fn an_expert_with_swapped_matrices_is_located_and_gets_no_fault() {
    for golden in [V3, V3_FLOAT32, V4] {
        let mut bench = Bench::new(golden);
        let expert = bench.trace.tensors["layers.1.router.ids"].to_i64()[0];
        bench = bench.keep(COARSE);
        let [gate, up] = ["w1", "w3"].map(|leaf| format!("layers.1.ffn.experts.{expert}.{leaf}"));
        let old_gate = bench.weights.0.insert(gate, bench.weights.0[&up].clone()).unwrap();
        bench.weights.0.insert(up, old_gate);
        let text = description(&bench);
        assert!(text.contains(&format!(" expert {expert}.")) && !text.contains(" and "), "{text}");
    }
}

#[test]
fn wrong_tokens_are_listed() {
    let mut bench = Bench::new(V3).keep(COARSE);
    bench.edit(
        "layers.0.ffn_in",
        |index, value| if (3..6).contains(&(index / 64)) { 1.5 * value } else { value },
    );
    assert!(description(&bench).starts_with("The error lies in tokens 3 to 5. It is a scale of 1.50"));

    let report =
        bench.try_validate(&ValidateOptions { skips_diagnosis: true, ..Default::default() }).unwrap();
    assert_eq!((report.verdict, report.explanation.description), (Verdict::Fail, None));
}
