//! What a golden says of a whole checkpoint, and of a quantised copy that runs on its own.

use dsconform_checkpoint::WeightFormat;
use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_reports::{ValidateReport, Verdict};
use dsconform_tensor::{DType, Tensor, TensorFile};
use dsconform_validate::{Limits, ValidateOptions, validate};
use serde_json::{Value, json};

use crate::bench::Bench;
use crate::{V3, assert_passes, layers, stop_at};

fn quantized() -> ValidateOptions {
    ValidateOptions { quantized: true, skips_diagnosis: true, ..Default::default() }
}

#[track_caller]
fn assert_problem(report: &ValidateReport, words: &str) {
    let is_named = report.problems.iter().any(|problem| problem.message.contains(words));
    assert!(report.verdict == Verdict::Fail && is_named, "{report}");
}

impl Bench {
    fn set(&mut self, key: &str, value: Value) {
        let mut config: Value = serde_json::from_str(&self.config).unwrap();
        config[key] = value;
        self.config = config.to_string();
    }

    /// The golden as an earlier release recorded it.
    fn without_sketches(mut self) -> Self {
        self.trace.tensors.retain(|name, _| !name.starts_with("sketch."));
        self.trace.metadata.remove("resolved_settings");
        self
    }

    /// Stores `scale` as the input scale of the matrices whose stored names have `part`, under the name `leaf`.
    fn set_input_scales(&self, part: &str, leaf: &str, scale: f64) {
        let is_chosen = |name: &str| name.contains(part) && name.ends_with(".input_scale");
        let _ = std::fs::remove_file(self.path("model/model.safetensors.index.json"));
        for entry in std::fs::read_dir(self.path("model")).unwrap() {
            let path = entry.unwrap().path();
            let Ok(mut shard) = TensorFile::read(&path) else { continue };
            for name in Vec::from_iter(shard.tensors.keys().filter(|name| is_chosen(name)).cloned()) {
                shard.tensors.remove(&name);
                shard
                    .tensors
                    .insert(name.replace("input_scale", leaf), Tensor::from_fn(DType::F32, &[], |_| scale));
            }
            shard.write(&path).unwrap();
        }
    }

    fn unreached_expert(&self) -> String {
        format!("layers.2.ffn.experts.{}.w2", self.validate().unreached_experts.last().unwrap().experts[0])
    }
}

#[test]
fn an_expert_that_no_token_reaches_is_held_to_its_sketch() {
    let mut bench = Bench::new(V3).with_recorded_trace(2);
    let expert = bench.unreached_expert();
    bench.scale(&expert, 1.1);
    assert_problem(&bench.validate(), &expert);
    assert_passes(&bench.try_validate(&layers("0..2")).unwrap());
    for format in [WeightFormat::FP8, WeightFormat::NVFP4] {
        bench.store(format);
        let report = bench.try_validate(&quantized()).unwrap();
        assert_problem(&report, &expert);
        assert_eq!((report.problems.len(), &report.first_divergence), (1, &None));
    }
    assert_passes(&bench.try_validate(&ValidateOptions { skips_sketches: true, ..quantized() }).unwrap());

    bench.trace.tensors.insert(format!("sketch.{expert}"), Tensor::zeros(DType::F32, &[4]));
    assert!(bench.error().contains(&format!("the sketch of `{expert}` is damaged")));
}

#[test]
fn without_sketches_it_is_still_scanned() {
    let mut bench = Bench::new(V3).with_recorded_trace(2).without_sketches();
    assert_passes(&bench.validate());
    bench.scale(&bench.unreached_expert(), f64::NAN);
    assert_problem(&bench.validate(), "NaN");
}

#[test]
fn without_sketches_a_4_bit_copy_never_passes_unasked() {
    let mut bench = Bench::new(V3).with_recorded_trace(2).without_sketches();
    bench.scale(&bench.unreached_expert(), 1.25);
    bench.store(WeightFormat::NVFP4);
    let report = bench.try_validate(&quantized()).unwrap();
    assert!(
        report.verdict == Verdict::Inconclusive && report.gaps[0].message.contains("no sketch"),
        "{report}"
    );
    assert_passes(&bench.try_validate(&ValidateOptions { skips_sketches: true, ..quantized() }).unwrap());
}

#[test]
fn a_prediction_module_is_sketched_and_may_not_be_lost_silently() {
    let mut bench = Bench::new("vllm-0.15.1/v3-mtp.float32").with_recorded_trace(2);
    bench.scale("mtp.0.eh_proj", 1.02);
    assert_problem(&bench.validate(), "`mtp.0.eh_proj`");
    for (declared, verdict) in [(1, Verdict::Fail), (0, Verdict::Pass)] {
        bench.set("num_nextn_predict_layers", json!(declared));
        std::fs::remove_dir_all(bench.path("model")).unwrap();
        let options = WriteOptions { prediction_modules: false, ..Default::default() };
        write(&bench.path("model"), &bench.config, &bench.weights, &options).unwrap();
        assert_eq!(bench.validate().verdict, verdict);
    }
}

#[test]
fn a_setting_that_the_tokens_cannot_show_is_compared() {
    let mut bench = Bench::new(V3).with_recorded_trace(1);
    bench.set("rope_theta", json!(123_456));
    bench.store(WeightFormat::BF16);
    assert_problem(&bench.validate(), "`attention.rotary.theta` is 123456");
    assert_eq!(bench.without_sketches().validate().verdict, Verdict::Inconclusive);
}

#[test]
fn a_wrong_rotary_base_drifts_further_than_fp8_explains() {
    let golden = || Bench::new(V3).with_recorded_trace(40).without_sketches();
    // What a bf16 engine might record: rounded values, and no ids.
    let mut engine = golden().keep(&["_out", ".out", "logits"]);
    engine.trace.metadata = [("dtype".to_owned(), "bfloat16".to_owned())].into();
    for stage in engine.trace.tensors.values_mut().filter(|stage| stage.dtype().is_float()) {
        let values = stage.to_f64();
        *stage = Tensor::from_fn(DType::BF16, stage.shape(), |index| values[index]);
    }
    for mut bench in [golden(), engine] {
        bench.store(WeightFormat::FP8);
        assert_passes(&bench.try_validate(&quantized()).unwrap());
        let theta = serde_json::from_str::<Value>(&bench.config).unwrap()["rope_theta"].as_f64().unwrap();
        bench.set("rope_theta", json!(5.0 * theta));
        bench.store(WeightFormat::FP8);
        assert_problem(&bench.try_validate(&quantized()).unwrap(), "Running on its own");
    }
}

/// A trained norm has a few large gains, and the matrices after it are small in those columns. This validates an FP4 copy of
/// such a model, in which one channel of each `period` has the `gain`.
fn with_small_columns(period: usize, gain: f64) -> ValidateReport {
    let mut bench = Bench::new(V3);
    let gains = Vec::from_iter((0..64).map(|channel| if channel % period == 3 { gain } else { 1.0 }));
    let gains = dsconform_reference::math::tensor(gains, 64).unwrap();
    for (name, weight) in &mut bench.weights.0 {
        match name.as_str() {
            "layers.0.ffn_norm" => *weight = weight.broadcast_mul(&gains).unwrap(),
            "layers.0.ffn.w1" | "layers.0.ffn.w3" => *weight = weight.broadcast_div(&gains).unwrap(),
            _ => {}
        }
    }
    bench.store(WeightFormat::BF16);
    let bench = bench.with_recorded_trace(24);
    bench.store(WeightFormat::nvfp4(16, false));
    bench.try_validate(&quantized()).unwrap()
}

#[test]
fn a_sound_fp4_copy_passes_when_small_columns_meet_large_activations() {
    let report = with_small_columns(16, 16.0);
    assert_passes(&report);
    // Normal weights would give each of the MLP's three matrices the format's usual error.
    let output = report.stages.iter().find(|stage| stage.name == "layers.0.ffn_out").unwrap();
    assert!(
        output.measure.relative_error > 2.0 * 3f64.sqrt() * WeightFormat::NVFP4.relative_error(),
        "{output:?}"
    );
}

#[test]
fn a_column_that_rounding_wipes_out_is_no_fault() {
    let report = with_small_columns(4, 64.0);
    assert_ne!(report.verdict, Verdict::Fail, "{report:#?}");
}

#[test]
fn a_massive_activation_ahead_of_a_latents_norm_is_no_fault() {
    let mut bench = Bench::new(V3);
    let gains = (0..64).map(|channel| if channel == 3 { 256.0 } else { 1.0 }).collect();
    bench
        .weights
        .0
        .insert("layers.0.attn_norm".to_owned(), dsconform_reference::math::tensor(gains, 64).unwrap());
    bench.store(WeightFormat::BF16);
    let bench = bench.with_recorded_trace(24);
    bench.store(WeightFormat::FP8);
    let report = bench.try_validate(&quantized()).unwrap();
    for name in ["layers.0.attn.q_latent", "layers.0.attn.latent"] {
        let latent = report.stages.iter().find(|stage| stage.name == name).unwrap();
        assert_eq!(latent.verdict, Verdict::Pass, "{report}");
    }
}

#[test]
fn input_scales_must_fit_the_inputs() {
    let bench = Bench::new(V3).with_recorded_trace(3);
    let unreached = bench.unreached_expert();
    let stored = unreached.replace("ffn", "mlp").replace("w2", "down_proj");
    let with = |part: &str, leaf, range: f64| {
        bench.store(WeightFormat::NVFP4);
        bench.set_input_scales(part, leaf, range / (6.0 * 448.0));
        bench.try_validate(&quantized()).unwrap()
    };
    for range in [16.0, 1e3, 1e4] {
        assert_passes(&with("", "input_scale", range));
    }
    assert_problem(
        &with("layers.0.mlp.up_proj", "input_scale", 0.5),
        "`layers.0.ffn.w3` an input range of 5.00e-1",
    );
    assert_problem(&with(&stored, "input_scale", 0.01), &format!("`{unreached}`"));
    assert_problem(&with("layers.1.", "input_scale", 1e7), "underflow");
    // compressed-tensors' name for it holds the reciprocal.
    assert_problem(&with("", "input_global_scale", 8.0), "underflow");
    assert_passes(&with("", "input_global_scale", (6.0f64 * 448.0).powi(2) / 16.0));

    // A lossless conversion, which no stage and no sketch tells from its original.
    bench.store(WeightFormat::NVFP4);
    let bench = bench.with_recorded_trace(3);
    assert_passes(&bench.validate());
    bench.set_input_scales("layers.0.", "input_scale", 1e-5);
    assert_problem(&bench.validate(), "clips most tokens");
}

#[test]
fn static_scales_of_fp8_activations_must_fit_too() {
    let bench = Bench::new(V3).with_recorded_trace(3);
    let with = |range: f64| {
        bench.store(WeightFormat::nvfp4(32, true));
        bench.set_input_scales("", "input_scale", range / 448.0);
        bench.try_validate(&quantized()).unwrap()
    };
    for range in [16.0, 1e3] {
        assert_passes(&with(range));
    }
    assert_problem(&with(0.5), "an input range of 5.00e-1, which clips most tokens");
    assert_problem(&with(1e6), "underflow");
}

#[test]
fn an_interrupted_free_run_resumes_to_the_same_result() {
    let mut bench = Bench::new(V3).with_recorded_trace(12);
    bench.scale("layers.0.ffn.w2", 1.1);
    bench.store(WeightFormat::FP8);
    let whole = serde_json::to_value(bench.try_validate(&quantized()).unwrap()).unwrap();
    let trace = bench.saved();
    let run = |stop| validate(&bench.checkpoint(), &trace, &quantized(), &bench.job(&stop_at(stop)));
    assert!(run(4).is_err());
    assert_eq!(serde_json::to_value(run(2).unwrap()).unwrap(), whole);
}

#[test]
fn limits_decide_and_are_never_passed_unmeasured() {
    let bench = Bench::new(V3).with_recorded_trace(24);
    bench.store(WeightFormat::NVFP4);
    let within = |max_kl, min_top_1| ValidateOptions { limits: Limits { max_kl, min_top_1 }, ..quantized() };
    let figures = bench.try_validate(&quantized()).unwrap().agreement.unwrap();
    let [kl, top_1] = [figures.kl_divergence, figures.top_1].map(Option::unwrap);
    assert_passes(&bench.try_validate(&within(Some(kl), Some(top_1))).unwrap());
    assert_problem(&bench.try_validate(&within(Some(0.99 * kl), None)).unwrap(), "--max-kl");
    assert_problem(&bench.try_validate(&within(None, Some(top_1 + 0.01))).unwrap(), "--min-top-1");

    let lax = within(Some(100.0), None);
    assert!(bench.try_validate(&ValidateOptions { layers: "1..".parse().unwrap(), ..lax.clone() }).is_err());
    assert!(format!("{:#}", bench.keep(&[".out"]).try_validate(&lax).unwrap_err()).contains("`logits`"));
}

#[test]
fn layers_are_ranked_by_the_error_that_they_add() {
    for kept in [&["_in", "_out", ".out", "ids", "logits"][..], &[".out", "ids", "logits"]] {
        let mut bench = Bench::new(V3);
        // Layer 1 then adds little to the stream, and so little error.
        for name in Vec::from_iter(bench.weights.0.keys().cloned()) {
            if name.starts_with("layers.1.") && (name.ends_with("w2") || name.ends_with("wo")) {
                bench.weights.0.entry(name).and_modify(|weight| *weight = (&*weight / 16.0).unwrap());
            }
        }
        bench.store(WeightFormat::BF16);
        let bench = bench.with_recorded_trace(12).keep(kept);
        bench.store(WeightFormat::FP8);
        let costs = bench.try_validate(&quantized()).unwrap().layer_costs;
        assert_eq!(Vec::from_iter(costs.iter().map(|cost| cost.layer)), [0, 2, 1]);
        assert!((0.01..0.06).contains(&costs[0].error) && costs[2].error < costs[1].error / 8.0, "{costs:?}");
    }
}

#[test]
fn a_layers_error_includes_what_arises_before_its_latents() {
    let bench = Bench::new(V3).with_recorded_trace(12);
    bench.store(WeightFormat::FP8);
    let costs =
        |bench: &Bench| serde_json::to_value(bench.try_validate(&quantized()).unwrap().layer_costs).unwrap();
    let with_latents = costs(&bench);
    assert_eq!(with_latents, costs(&bench.keep(&["embed", "_in", "_out", ".out", "ids", "logits"])));
}
