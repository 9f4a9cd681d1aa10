//! `validate`, `record` and `diff` on real engines' traces: the embedded goldens, with their checkpoints on disk.

mod bench;
mod copies;
mod diagnosis;
mod drafts;
mod dumps;
mod goldens;
mod long;
mod responses;
mod settings;
mod short;
mod simulated;
mod stage_table;
mod v41;

use std::cell::RefCell;
use std::ops::ControlFlow;

use dsconform_checkpoint::WeightFormat;
use dsconform_golden::TraceFile;
use dsconform_reference::Family;
use dsconform_reports::{Record, Report, ValidateReport, Verdict};
use dsconform_tensor::{DType, Tensor};
use dsconform_validate::{Event, ValidateOptions, diff_traces, validate};

use bench::Bench;
use simulated::Simulated;

const V3: &str = "transformers-5.27.1/v3.bfloat16";
const V3_FLOAT32: &str = "transformers-5.27.1/v3.float32";
const COARSE: &[&str] = &["embed", "_in", "_out", ".out", "final_norm", "logits"];

#[track_caller]
fn assert_passes(report: &ValidateReport) {
    assert_eq!(report.verdict, Verdict::Pass, "{report}");
}

#[track_caller]
fn assert_diverges(report: &ValidateReport, stage: &str) {
    assert_eq!(report.first_divergence.as_deref(), Some(stage), "{report}");
}

fn layers(range: &str) -> ValidateOptions {
    ValidateOptions { layers: range.parse().unwrap(), ..Default::default() }
}

#[test]
fn sound_traces_pass_with_any_subset_of_their_stages() {
    for golden in [V3, "transformers-5.27.1/v4.bfloat16", "vllm-0.15.1/v2-overflow.float16"] {
        let whole = Bench::new(golden).validate();
        assert_passes(&whole);
        assert!(whole.skipped.is_empty(), "{whole}");
        for subset in [COARSE, &[".out", "logits"], &["_in", "logits"]] {
            assert_passes(&Bench::new(golden).keep(subset).validate());
        }
        assert_ne!(Bench::new(golden).keep(&["logits"]).validate().verdict, Verdict::Fail);
    }
}

#[test]
fn a_wrong_weight_is_found_at_its_own_stage_and_no_other() {
    for (weight, factor, stage) in [
        ("layers.1.attn.wo", 1.02, "layers.1.attn_out"),
        ("layers.2.ffn.shared_experts.w2", 1.03, "layers.2.ffn_out"),
        ("layers.0.ffn_norm", 1.02, "layers.0.ffn_in"),
    ] {
        let mut bench = Bench::new(V3).keep(COARSE);
        bench.scale(weight, factor);
        let report = bench.validate();
        assert_diverges(&report, stage);
        assert_eq!(
            report.stages.iter().filter(|stage| stage.verdict != Verdict::Pass).count(),
            1,
            "{report}"
        );
    }
}

#[test]
fn logits_alone_decide_in_float32_and_never_pass_a_fault() {
    let mut bench = Bench::new(V3_FLOAT32).keep(&["logits"]);
    assert_passes(&bench.validate());
    bench.scale("layers.0.attn.wo", 1.01);
    assert_diverges(&bench.validate(), "logits");
    let mut bench = Bench::new(V3).keep(&["logits"]);
    bench.scale("layers.0.attn.wo", 2.0);
    assert_ne!(bench.validate().verdict, Verdict::Pass);
}

#[test]
fn a_near_tie_is_excused_only_within_the_scores_error() {
    // The trace comes from a router whose bias is slightly off, and claims to be bf16.
    let with_bias_shifted = |shift: f64| {
        let mut bench = Bench::new(V3);
        let sound = bench.weights.clone();
        let bias = bench.weights.0.get_mut("layers.1.router.bias").unwrap();
        let mut sign = 1.0;
        *bias = dsconform_reference::math::map(bias, |value| {
            sign = -sign;
            value + sign * shift
        })
        .unwrap();
        bench.store(WeightFormat::BF16);
        bench = bench.with_recorded_trace(48).keep(&[".out", "logits"]);
        bench.trace.metadata.insert("dtype".to_owned(), "bfloat16".to_owned());
        bench.weights = sound;
        bench.store(WeightFormat::BF16);
        bench.validate()
    };
    let slight = with_bias_shifted(0.003);
    assert_passes(&slight);
    assert!(slight.stages[1].near_ties > 0, "{slight}");
    assert_diverges(&with_bias_shifted(0.1), "layers.1.out");
}

#[test]
fn a_nan_fails_at_its_element() {
    let mut bench = Bench::new(V3).keep(COARSE);
    bench.edit("layers.1.ffn_out", |index, value| if index == 3 * 64 + 5 { f64::NAN } else { value });
    let report = bench.validate();
    assert_diverges(&report, "layers.1.ffn_out");
    assert_eq!(report.stages.iter().find_map(|stage| stage.breach.as_ref()).unwrap().element, [3, 5]);
}

#[test]
fn a_trace_without_metadata_or_ids_is_inferred() {
    let mut bench = Bench::new(V3).keep(COARSE);
    bench.trace.metadata.clear();
    bench.trace.tensors.remove("input_ids");
    for (_, tensor) in bench.trace.tensors.iter_mut().filter(|(_, tensor)| tensor.dtype().is_float()) {
        let values = tensor.to_f64();
        *tensor = Tensor::from_fn(DType::F32, &[&[1], tensor.shape()].concat(), |index| values[index]);
    }
    let report = bench.validate();
    assert_passes(&report);
    assert_eq!((report.dtype.as_str(), report.profile.as_str(), report.notes.len()), ("bf16", "generic", 2));
}

#[test]
fn interleaved_sequences_and_some_rows_of_logits_are_read() {
    let mut bench = Bench::new(V3_FLOAT32).keep(COARSE);
    // The same sequence twice, token by token.
    let pick = |tensor: &Tensor, rows: &[usize]| {
        let values = tensor.to_f64();
        let width = tensor.element_count() / tensor.shape()[0];
        Tensor::from_fn(tensor.dtype(), &[&[rows.len()], &tensor.shape()[1..]].concat(), |at| {
            values[rows[at / width] * width + at % width]
        })
    };
    bench
        .trace
        .tensors
        .values_mut()
        .for_each(|tensor| *tensor = pick(tensor, &Vec::from_iter((0..32).map(|row| row / 2))));
    let logits = pick(&bench.trace.tensors["logits"], &[31, 4]);
    bench.trace.tensors.extend([
        ("sequence_ids".to_owned(), Tensor::from_fn(DType::I32, &[32], |row| (row % 2) as f64)),
        ("logit_rows".to_owned(), Tensor::from_fn(DType::I64, &[2], |place| [31.0, 4.0][place])),
        ("logits".to_owned(), logits),
    ]);
    assert_passes(&bench.validate());
    bench.edit("layers.2.attn_out", |index, value| if index / 64 == 7 { 1.001 * value } else { value });
    assert_eq!(bench.validate().stages.iter().find_map(|stage| stage.breach.as_ref()).unwrap().element[0], 7);
}

#[test]
fn a_range_of_layers_needs_only_its_own_shards() {
    let bench = Bench::new(V3).keep(COARSE);
    let index: serde_json::Value =
        serde_json::from_slice(&std::fs::read(bench.path("model/model.safetensors.index.json")).unwrap())
            .unwrap();
    let shards = index["weight_map"].as_object().unwrap();
    let is_needed = |shard| shards.iter().any(|(name, own)| own == shard && name.contains("layers.1."));
    for shard in shards.values().filter(|&shard| !is_needed(shard)) {
        let _ = std::fs::remove_file(bench.path("model").join(shard.as_str().unwrap()));
    }
    let report = bench.try_validate(&layers("1..2")).unwrap();
    assert_passes(&report);
    assert!(
        report.stages.len() == 5 && report.stages.iter().all(|stage| stage.name.starts_with("layers.1."))
    );
    assert!(bench.error().contains(".safetensors"));
    assert!(bench.try_validate(&layers("3..")).is_err());
}

#[test]
fn layers_that_the_trace_does_not_reach_are_never_passed() {
    for (kept, passing, undecided, gap) in [
        (&["layers.0.out"][..], "0..1", "0..2", "from layer 1 on"),
        (&["_in", "1.ffn_out"], "0..2", "0..3", "from layer 2 on"),
        (&[".out", "final_norm"], "0..3", "..", "LM head"),
    ] {
        let bench = Bench::new(V3).keep(kept);
        let report = bench.validate();
        assert!(report.verdict == Verdict::Inconclusive && report.gaps[0].message.contains(gap), "{report}");
        assert_eq!(bench.try_validate(&layers(undecided)).unwrap().verdict, Verdict::Inconclusive);
        assert_passes(&bench.try_validate(&layers(passing)).unwrap());
    }
    assert_eq!(Bench::new(V3).keep(&["embed"]).validate().verdict, Verdict::Inconclusive);
}

#[test]
fn merged_parts_need_the_head_too_and_keep_their_problems() {
    let merged = |bench: &Bench, expected| {
        let parts =
            ["0..1", "1..3"].map(|range| Record::Validate(bench.try_validate(&layers(range)).unwrap()));
        Report::merged(parts.into(), Vec::new(), expected)
    };
    let mut bench = Bench::new(V3).with_recorded_trace(2);
    assert_eq!(merged(&bench, None).verdict, Verdict::Pass);
    bench.trace.tensors.remove("logits");
    assert_eq!(merged(&bench, None).verdict, Verdict::Inconclusive);
    assert_eq!(merged(&bench, Some(0..3)).verdict, Verdict::Pass);
    bench.scale("head", 2.0);
    let report = merged(&bench, Some(0..3));
    assert!(report.verdict == Verdict::Fail && report.to_string().contains("lm_head.weight"), "{report}");
}

#[test]
fn parts_merge_only_if_they_saw_the_same_weights_trace_and_options() {
    let part = |bench: &Bench, options| Record::Validate(bench.try_validate(&options).unwrap());
    let stale = part(&Bench::new(V3), layers("0..1"));
    let merged = |bench: &Bench, options| {
        Report::merged(vec![stale.clone(), part(bench, options)], Vec::new(), None).verdict
    };
    // Each bench is in a folder of its own.
    let mut bench = Bench::new(V3);
    assert_eq!(merged(&bench, layers("1..")), Verdict::Pass);
    assert_eq!(
        merged(&bench, ValidateOptions { skips_sketches: true, ..layers("1..") }),
        Verdict::Inconclusive
    );
    bench.scale("layers.0.attn.wo", 2.0);
    assert_eq!(merged(&bench, layers("1..")), Verdict::Inconclusive);

    let mut bench = Bench::new(V3);
    let shard = bench.path("model").join(first_shard(&bench));
    let mut bytes = std::fs::read(&shard).unwrap();
    *bytes.iter_mut().nth_back(4321).unwrap() ^= 1;
    std::fs::write(&shard, bytes).unwrap();
    assert_eq!(merged(&bench, layers("1..")), Verdict::Inconclusive);
    std::fs::remove_file(bench.path("model").join(first_shard(&bench))).unwrap();
    assert_eq!(merged(&bench, layers("1..")), Verdict::Pass);
    std::fs::write(bench.path("model").join(first_shard(&bench)), "cut off").unwrap();
    assert_eq!(merged(&bench, layers("1..")), Verdict::Inconclusive);
    bench.store(WeightFormat::BF16);
    bench.edit("layers.0.attn_out", |index, value| if index == 70 { value + 1.0 } else { value });
    assert_eq!(merged(&bench, layers("1..")), Verdict::Inconclusive);
}

fn first_shard(bench: &Bench) -> String {
    let index = std::fs::read(bench.path("model/model.safetensors.index.json")).unwrap();
    let index: serde_json::Value = serde_json::from_slice(&index).unwrap();
    index["weight_map"]["model.layers.0.input_layernorm.weight"].as_str().unwrap().to_owned()
}

#[test]
fn the_prediction_module_is_judged() {
    let mut bench = Bench::new("vllm-0.15.1/v3-mtp.float32").keep(COARSE);
    assert_passes(&bench.validate());
    bench.scale("mtp.0.attn.wo", 1.02);
    assert_diverges(&bench.validate(), "mtp.0.attn_out");
}

#[test]
fn unreached_experts_are_those_that_the_engine_did_not_choose() {
    let bench = Bench::new("transformers-5.27.1/v3-384-experts.float32");
    let unreached = bench.validate().unreached_experts.remove(0);
    let chosen = bench.trace.tensors[&format!("layers.{}.router.ids", unreached.layer)].to_i64();
    assert_eq!(
        unreached.experts,
        Vec::from_iter((0..384).filter(|&expert| !chosen.contains(&(expert as i64))))
    );
}

#[test]
fn an_honest_quantisation_passes_once_declared_and_a_wrong_scale_does_not() {
    let declared = ValidateOptions { quantized: true, ..Default::default() };
    for format in [WeightFormat::FP8, WeightFormat::Mxfp4, WeightFormat::NVFP4] {
        let mut bench = Bench::new(V3).with_recorded_trace(48);
        bench.store(format);
        assert_eq!(bench.validate().verdict, Verdict::Fail, "{format}");
        let report = bench.try_validate(&declared).unwrap();
        assert_passes(&report);
        let agreement = report.agreement.unwrap();
        assert!(
            agreement.kl_divergence.unwrap() > 1e-5
                && agreement.top_1.unwrap() > 0.2
                && agreement.routing.unwrap() < 1.0,
            "{report}"
        );

        let busiest = bench.trace.tensors["layers.1.router.ids"].to_i64()[0];
        bench.scale(&format!("layers.1.ffn.experts.{busiest}.w2"), 2.0);
        bench.store(format);
        assert_diverges(&bench.try_validate(&declared).unwrap(), "layers.1.ffn_out");
    }
}

#[test]
fn a_declared_fp8_format_is_read_by_its_whole_name() {
    let measure = |key: &str, format: &str| {
        let mut bench = Bench::new(V3).keep(COARSE);
        if key == "activation_dtype" {
            bench.store(WeightFormat::FP8);
        }
        bench.trace.metadata.insert(key.to_owned(), format.to_owned());
        let report = bench.try_validate(&ValidateOptions { skips_diagnosis: true, ..Default::default() })?;
        anyhow::Ok(report.stages.iter().find(|stage| stage.name == "layers.0.attn_out").unwrap().measure)
    };
    for key in ["cache_dtype", "activation_dtype"] {
        let [fp8, e4m3, e5m2] =
            ["fp8", "torch.float8_e4m3fn", "FP8-E5M2"].map(|name| measure(key, name).unwrap());
        assert_eq!((fp8.relative_error, fp8.budget_used), (e4m3.relative_error, e4m3.budget_used));
        // e5m2 has twice the error, so the same trace lies half as many σ from exact.
        let finer = if key == "cache_dtype" { measure(key, "fp8_per_tensor").unwrap() } else { fp8 };
        let ratio = finer.typical_error / e5m2.typical_error;
        assert!((1.5..3.0).contains(&ratio), "{key}: {ratio}");
        assert!(format!("{:#}", measure(key, "fp8_e3m4").unwrap_err()).contains("`fp8_e3m4`"));
    }
}

#[test]
fn unusable_traces_get_an_error_that_names_the_cause() {
    let broken = |change: &dyn Fn(&mut Bench)| {
        let mut bench = Bench::new(V3).keep(COARSE);
        change(&mut bench);
        bench.error()
    };
    let insert = |name: &'static str, shape: &'static [usize]| {
        move |bench: &mut Bench| {
            drop(bench.trace.tensors.insert(name.to_owned(), Tensor::zeros(DType::F32, shape)))
        }
    };
    assert!(broken(&|bench| bench.edit("input_ids", |_, _| 48.0)).contains("out of range"));
    assert!(broken(&insert("layers.1.out", &[64, 16])).contains("`layers.1.out` has shape [64, 16]"));
    assert!(broken(&insert("layers.3.out", &[16, 64])).contains("3 layers"));
    assert!(broken(&|bench| bench.trace.tensors.retain(|name, _| name == "input_ids")).contains("no stage"));
}

#[test]
fn an_unjudged_tensor_prevents_a_pass_if_it_looks_like_a_stage() {
    let with = |name: &str| {
        let mut bench = Bench::new(V3).keep(COARSE);
        bench.trace.tensors.insert(name.to_owned(), Tensor::zeros(DType::F32, &[16, 2]));
        let report = bench.validate();
        assert_eq!(Vec::from_iter(report.skipped.iter().map(|stage| &stage.name)), [name]);
        report.verdict
    };
    assert_eq!(with("attention_mask"), Verdict::Pass);
    for name in ["layers.0.mystery", "model.layers.1.out", "layers.1.router.weights"] {
        assert_eq!(with(name), Verdict::Inconclusive, "{name}");
    }
}

fn stop_at(step: usize) -> impl Fn(Event) -> ControlFlow<()> {
    move |event| {
        if matches!(event, Event::Step(done, _) if done == step) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

#[test]
fn an_interrupted_validation_resumes_unless_a_file_changed() {
    let mut bench = Bench::new(V3).keep(&["logits"]);
    let whole = serde_json::to_value(bench.validate()).unwrap();
    let trace = bench.saved();
    let events = RefCell::new(Vec::new());
    let run = |bench: &Bench, observer: &dyn Fn(Event) -> ControlFlow<()>| {
        validate(&bench.checkpoint(), &trace, &ValidateOptions::default(), &bench.job(observer))
    };
    let log = |event| {
        events.borrow_mut().push(event);
        ControlFlow::Continue(())
    };
    assert!(run(&bench, &stop_at(6)).is_err());
    assert_eq!(serde_json::to_value(run(&bench, &log).unwrap()).unwrap(), whole);
    assert_eq!(events.take()[0], Event::Resumed(2));
    assert_eq!(std::fs::read_dir(bench.path("state")).unwrap().count(), 0);

    assert!(run(&bench, &stop_at(6)).is_err());
    bench.scale("layers.0.attn.wo", 2.0);
    assert_ne!(run(&bench, &log).unwrap().verdict, Verdict::Pass);
    assert!(matches!(events.take()[0], Event::Estimate(_)));
}

#[test]
fn an_interrupted_recording_resumes_and_leaves_no_partial_trace() {
    let bench = Bench::new("transformers-5.27.1/v4.float32");
    let whole = bench.record("whole", 9, &|_| ControlFlow::Continue(())).unwrap();
    assert!(bench.record("resumed", 9, &stop_at(2)).is_err() && !bench.path("resumed").exists());
    // Stopping at the same step again would fail, if it were taken again.
    let resumed = bench.record("resumed", 9, &stop_at(2)).unwrap();
    assert!(whole.tensors.iter().all(|(name, tensor)| resumed.tensors[name].to_bytes() == tensor.to_bytes()));
}

#[test]
fn a_recording_longer_than_a_chunk_validates() {
    assert_passes(&Bench::new(V3).with_recorded_trace(300).validate());
}

#[test]
fn diff_passes_no_systematic_difference_within_the_rounding_of_each_token() {
    let engine = |dtype| Simulated::new(Family::V3, dtype, 100);
    let dense = |mut engine: Simulated| {
        engine.config["first_k_dense_replace"] = 3.into();
        engine.bench()
    };
    let sound = dense(engine(DType::BF16));
    let report = diff_traces(dense(engine(DType::F32)).opened(), sound.opened()).unwrap();
    assert_eq!(report.verdict, Verdict::Pass, "{report}");

    let wrong = dense(engine(DType::BF16).editing("softmax_scale", &|_, _, scale| 1.01 * scale));
    let report = diff_traces(sound.opened(), wrong.opened()).unwrap();
    let first = report.stages.iter().find(|stage| stage.verdict != Verdict::Pass).expect("no pass");
    assert_eq!(first.name, "layers.0.attn_out");
    assert!(first.breach.as_ref().unwrap().test.contains("systematic"), "{report}");
}

#[test]
fn diff_excuses_no_rounding_in_runs_that_have_rounded_alike() {
    let mut engine = Simulated::new(Family::V3, DType::BF16, 8);
    engine.config["num_hidden_layers"] = 5.into();
    let mut bench = engine.bench();
    let sound = bench.trace.clone();
    sound.write(&bench.path("sound")).unwrap();
    for (stage, verdict) in
        [("layers.1.attn_out", Verdict::Pass), ("layers.4.attn_out", Verdict::Inconclusive)]
    {
        bench.trace = sound.clone();
        bench.edit(stage, |index, value| value * [0.992, 1.008][index % 2]);
        let report = diff_traces(TraceFile::open(&bench.path("sound")).unwrap(), bench.opened()).unwrap();
        assert_eq!(report.verdict, verdict, "{report}");
    }
}

#[test]
fn diff_passes_two_engines_and_finds_a_planted_fault() {
    let float32 = Bench::new(V3_FLOAT32);
    let vllm = Bench::new("vllm-0.15.1/v3.float32");
    assert_eq!(diff_traces(float32.opened(), vllm.opened()).unwrap().verdict, Verdict::Pass);
    let mut bfloat16 = Bench::new(V3);
    let report = diff_traces(float32.opened(), bfloat16.opened()).unwrap();
    assert_eq!(report.verdict, Verdict::Pass, "{report}");

    bfloat16.edit("layers.1.attn_out", |_, value| 1.1 * value);
    let report = diff_traces(float32.opened(), bfloat16.opened()).unwrap();
    assert_eq!(report.first_divergence.as_deref(), Some("layers.1.attn_out"), "{report}");
    bfloat16.edit("input_ids", |_, _| 0.0);
    assert!(
        diff_traces(float32.opened(), bfloat16.opened())
            .unwrap_err()
            .to_string()
            .contains("different tokens")
    );
}
