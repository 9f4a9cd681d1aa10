//! What only `--scan` shows.

use dsconform_checkpoint::WeightFormat;
use dsconform_checkpoint::writer::{Naming, WriteOptions};
use dsconform_reference::Family;
use dsconform_tensor::{DType, Tensor};
use serde_json::json;

use crate::Model;

const FP8: WeightFormat = WeightFormat::fp8([4, 16], false);

/// A V4 checkpoint whose tensor `name` has `value` as its last element.
fn with_value(format: WeightFormat, name: &str, value: f64) -> Model {
    let model = Model::new(Family::V4, format);
    model.edit(name, |tensor| {
        let dtype = tensor.dtype();
        dtype.encode(value, tensor.storage_mut().rchunks_mut(dtype.size()).next().unwrap());
    });
    model
}

#[test]
fn sound_checkpoints_have_no_problem() {
    for (family, naming, format) in [
        (Family::V1, Naming::Fused, WeightFormat::Plain(DType::F16)),
        (Family::V2, Naming::Stacked, WeightFormat::Plain(DType::F32)),
        (Family::V3, Naming::Native, FP8),
        (Family::V32, Naming::Fused, WeightFormat::NVFP4),
        (Family::V4, Naming::Published, WeightFormat::Mxfp4),
    ] {
        let run =
            Model::with(family, &WriteOptions { naming, format, ..Default::default() }).inspect(&["--scan"]);
        assert_eq!((run.code, &run.json["weights"]["scanned"]), (0, &json!(true)), "{:#}", run.json);
    }
}

#[test]
fn one_bad_value_is_found_in_any_format() {
    for (format, leaf, value, cause) in [
        (WeightFormat::BF16, "weight", f64::NAN, "NaN at [6, 63]"),
        (WeightFormat::Plain(DType::F16), "weight", f64::NEG_INFINITY, "infinity"),
        (FP8, "weight", f64::NAN, "NaN"),
        (FP8, "scale", f64::INFINITY, "infinity"),
        (FP8, "scale", -1.0, "negative scale"),
        (FP8, "scale", 0.0, "erases the block of `layers.2.ffn.experts.9.w1` at [4, 48]"),
        (WeightFormat::Mxfp4, "scale", f64::NAN, "NaN"),
        (WeightFormat::Mxfp4, "scale", 0.0, "zero scale"),
        (WeightFormat::Mxfp4, "scale", 1e38, "overflow float32"),
        (WeightFormat::NVFP4, "weight_scale", 0.0, "zero scale"),
        (WeightFormat::NVFP4, "weight_scale_2", 0.0, "zero scale"),
        (WeightFormat::NVFP4, "input_scale", 0.0, "zero scale"),
    ] {
        let name = format!("layers.2.ffn.experts.9.w1.{leaf}");
        let model = with_value(format, &name, value);
        assert_eq!(model.inspect(&[]).code, 0);
        model.inspect(&["--scan"]).fails(&[&model.shard_of(&name), &name, cause]);
    }
}

#[test]
fn expert_ids_must_be_in_range() {
    for id in [12.0, -1.0] {
        let model = with_value(WeightFormat::BF16, "layers.0.ffn.gate.tid2eid", id);
        model.inspect(&["--scan"]).fails(&["tid2eid", "range 0..12", "[36, 2]"]);
    }
}

#[test]
fn risks_are_warnings() {
    let bias = "model.layers.1.mlp.gate.e_score_correction_bias";
    let scale = "model.layers.0.mlp.up_proj.weight_scale_inv";
    let precise = |name: &str, edit: &dyn Fn(&mut Tensor)| {
        let model = Model::new(Family::V3, FP8);
        for layer in ["1", "2", "3"] {
            model.edit(&bias.replace('1', layer), |bias| {
                *bias = Tensor::from_fn(DType::F32, &[12], |index| 0.1 * index as f64)
            });
        }
        model.edit(name, edit);
        model
    };
    precise(bias, &|_| {}).inspect(&["--scan"]).passes_cleanly();
    let rounded =
        precise(bias, &|bias| bias.elements_mut::<u32>().iter_mut().for_each(|bits| *bits &= !0xffff));
    rounded.inspect(&["--scan"]).warns(&[bias, "bfloat16"]);
    precise(scale, &|scale| scale.elements_mut::<f32>()[0] = 200.0).inspect(&["--scan"]).warns(&["fp16"]);

    let emptied = precise(scale, &|scale| scale.elements_mut::<f32>()[..4].fill(0.0));
    emptied.edit("model.layers.0.mlp.up_proj.weight", |codes| codes.storage_mut()[..4 * 64].fill(0));
    emptied.inspect(&["--scan"]).warns(&[scale, "hold nothing"]);
}
