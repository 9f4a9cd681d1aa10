//! Instruction sets agree within rounding, and thread counts to the bit.

use dsconform_tensor::{Call, DType, Tensor};
use rayon::ThreadPoolBuilder;

use super::calls;
use crate::contract::{AddNorm, HcHead, HcPost, HcPre, MlaDecode, RopeAppend, RoutingTopK};
use crate::cpu::simd::Level;
use crate::cpu::{Kernel, run_at};

/// Each type, and how far two results may differ as a share of their row's largest value: one step of the
/// stored type, or the reordering of float32 sums.
const TYPES: [(DType, f64); 3] = [(DType::BF16, 1.0 / 128.0), (DType::F16, 1.0 / 1024.0), (DType::F32, 2e-5)];

fn computed<K: Kernel>(call: &Call, level: Level, threads: usize) -> Call {
    let mut call = call.clone();
    let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    pool.install(|| run_at::<K>(level, &mut call)).unwrap();
    call
}

fn assert_padding_untouched(name: &str, tensor: &Tensor) {
    let mut storage = tensor.storage().to_vec();
    tensor.row_ranges().for_each(|row| storage[row].fill(Tensor::POISON));
    assert!(storage.iter().all(|&byte| byte == Tensor::POISON), "wrote outside `{name}`");
}

fn assert_close(what: &str, got: &Tensor, expected: &Tensor, tolerance: f64) {
    let (got, width, expected) = (got.to_f64(), expected.row_len().max(1), expected.to_f64());
    for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
        let scale = expected
            .iter()
            .filter(|value| value.is_finite())
            .fold(0.0, |scale, value| value.abs().max(scale));
        for (got, expected) in got.iter().zip(expected) {
            let close = got.total_cmp(expected).is_eq() || (got - expected).abs() <= tolerance * scale;
            assert!(close, "{what}, row {row}: {got} against {expected}");
        }
    }
}

fn assert_agreement<K: Kernel>(build: impl Fn(DType) -> Call) {
    for (dtype, tolerance) in TYPES {
        let call = build(dtype);
        let best = computed::<K>(&call, Level::best(), 1);
        for level in Level::available() {
            let (alone, shared) = (computed::<K>(&call, level, 1), computed::<K>(&call, level, 5));
            for (name, tensor) in alone.outputs.iter() {
                let what = format!("{} {dtype} `{name}`", level.name());
                assert!(tensor.storage() == shared.outputs[name].storage(), "{what} depends on the threads");
                assert_padding_untouched(name, tensor);
                assert!(
                    name == "cache" || !tensor.to_f64().iter().any(|value| value.is_nan()),
                    "{what} has NaN"
                );
                let tolerance = if tensor.dtype() == DType::I32 { 0.0 } else { tolerance };
                assert_close(&what, tensor, &best.outputs[name], tolerance);
            }
        }
    }
}

#[test]
fn mla_decode() {
    assert_agreement::<MlaDecode>(|dtype| calls::mla(dtype, [3, 16, 576, 512], &[150, 0, 2, 49], 3));
    assert_agreement::<MlaDecode>(|dtype| calls::mla(dtype, [2, 5, 43, 37], &[1700, 97], 0));
    assert_agreement::<MlaDecode>(|dtype| calls::mla(dtype, [1, 16, 576, 512], &[], 0));
}

#[test]
fn rope_append() {
    for layout in ["interleaved", "half_split"] {
        assert_agreement::<RopeAppend>(|dtype| calls::rope(dtype, [130, 16, 64, 512], layout));
        assert_agreement::<RopeAppend>(|dtype| calls::rope(dtype, [7, 3, 22, 21], layout));
    }
}

#[test]
fn add_norm() {
    for shape in [[70, 2056], [3, 8], [0, 64]] {
        assert_agreement::<AddNorm>(|dtype| calls::add_norm(dtype, shape));
    }
}

#[test]
fn routing() {
    let routers = [
        ([150, 256, 8, 4, 8], "sigmoid", "noaux_tc"),
        ([40, 160, 8, 3, 6], "softmax", "group_limited_greedy"),
        ([40, 384, 1, 1, 32], "sqrtsoftplus", "greedy"),
        ([40, 6, 3, 2, 4], "sigmoid", "noaux_tc"),
    ];
    for (shape, scoring, method) in routers {
        assert_agreement::<RoutingTopK>(|dtype| calls::routing(dtype, shape, scoring, method));
    }
}

#[test]
fn routing_gives_ties_and_nan_to_the_lowest_experts() {
    for logit in [0.5, f64::NAN] {
        let mut call = calls::routing(DType::BF16, [1, 256, 8, 4, 8], "sigmoid", "noaux_tc");
        call.inputs.remove("bias");
        call.inputs.set("logits", Tensor::from_fn(DType::BF16, &[1, 256], |_| logit));
        for level in Level::available() {
            assert_eq!(
                computed::<RoutingTopK>(&call, level, 1).outputs["ids"].to_i64(),
                [0, 1, 2, 3, 4, 5, 6, 7]
            );
        }
    }
}

#[test]
fn hyper_connections() {
    for shape in [[37, 2056], [1, 8], [0, 64]] {
        assert_agreement::<HcPre>(|dtype| calls::hc_pre(dtype, shape));
        assert_agreement::<HcPost>(|dtype| calls::hc_post(dtype, shape));
        assert_agreement::<HcHead>(|dtype| calls::hc_head(dtype, shape));
    }
}
