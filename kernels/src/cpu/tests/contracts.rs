//! A call that breaks its contract is refused, with a message that names the cause.

use dsconform_tensor::{Call, DType, Setting, Tensor};

use super::calls;
use crate::KernelError;
use crate::cpu::KERNELS;

fn run(op: &str, call: &mut Call) -> Result<(), KernelError> {
    (KERNELS.iter().find(|kernel| kernel.op == op).unwrap().run)(call)
}

/// A valid call, to be broken in one way at a time.
struct Valid(&'static str, Call);

impl Valid {
    #[track_caller]
    fn refuses(&self, edit: impl FnOnce(&mut Call), message: &str) {
        let Self(op, call) = self;
        run(op, &mut call.clone()).unwrap();
        let mut broken = call.clone();
        edit(&mut broken);
        match run(op, &mut broken) {
            Err(KernelError::Call(error)) => assert!(error.0.contains(message), "{error}"),
            other => panic!("expected a contract error, got {other:?}"),
        }
    }

    #[track_caller]
    fn refuses_setting(&self, name: &str, value: impl Into<Setting>, message: &str) {
        self.refuses(|call| call.settings.set(name, value), message);
    }

    #[track_caller]
    fn refuses_input(&self, name: &str, tensor: Tensor, message: &str) {
        self.refuses(|call| call.inputs.set(name, tensor), message);
    }

    #[track_caller]
    fn refuses_indices(&self, name: &str, values: &[i64], message: &str) {
        let valid = &self.1.inputs[name];
        let tensor = Tensor::from_fn(valid.dtype(), valid.shape(), |index| values[index] as f64);
        self.refuses_input(name, tensor, message);
    }
}

#[test]
fn an_empty_call_is_an_error_for_every_kernel() {
    for kernel in KERNELS {
        assert!(matches!((kernel.run)(&mut Call::default()), Err(KernelError::Call(_))), "{}", kernel.op);
    }
}

#[test]
fn types_shapes_and_strides() {
    let valid = Valid("fp16/add_norm", calls::add_norm(DType::F16, [2, 16]));
    let zeros = |shape: &[usize]| Tensor::zeros(DType::F16, shape);
    valid.refuses_input("x", Tensor::zeros(DType::F64, &[2, 16]), "must be BF16, F16 or F32");
    valid.refuses_input(
        "weight",
        Tensor::zeros(DType::BF16, &[16]),
        "`weight` is BF16[16], but must be F16[16]",
    );
    valid.refuses_input("residual", zeros(&[3, 16]), "must be F16[2, 16]");
    valid.refuses_input("x", zeros(&[32]), "needs 2 axes");
    valid.refuses_input("x", zeros(&[2, 12]), "multiple of 8");
    valid.refuses_input("x", zeros(&[2, 16]).padded(3, 0), "6 bytes between rows");
    valid.refuses_input("x", zeros(&[2, 16]).padded(0, 3), "16-byte boundary");
    valid.refuses(|call| drop(call.outputs.remove("out")), "no tensor `out`");
    valid.refuses_setting("epsilon", -1.0, "must not be negative");
    valid.refuses_setting("x_scale", f64::NAN, "must be finite");
}

#[test]
fn pages_and_lengths() {
    let valid = Valid("mla/decode", calls::mla(DType::BF16, [1, 2, 24, 16], &[20, 3], 0));
    valid.refuses_indices("lengths", &[33, 3], "`lengths[0]` is 33");
    valid.refuses_indices("lengths", &[20, -1], "`lengths[1]` is -1");
    valid.refuses_indices("lengths", &[20, 17], "`page_table[1, 1]` is -1");
    valid.refuses_indices("page_table", &[0, 4, 1, -1], "the cache has 4 pages");
    valid.refuses_setting("first_page", 2, "the cache has 4 pages from 2 on");
    valid.refuses_setting("first_page", 1 << 31, "below 2^31");
    valid.refuses_input("cache", Tensor::zeros(DType::BF16, &[4, 12, 24]), "not a power of two");
    valid.refuses_input("cache", Tensor::zeros(DType::BF16, &[4, 16, 24]).padded(8, 0), "must be contiguous");
    valid.refuses_input("q", Tensor::zeros(DType::BF16, &[2, 0, 2, 24]), "no queries");
}

#[test]
fn a_valid_call_beyond_the_kernel_is_unsupported() {
    let mut call = calls::mla(DType::BF16, [1, 2, 640, 512], &[3], 0);
    assert!(matches!(run("mla/decode", &mut call), Err(KernelError::Unsupported(_))));
}

#[test]
fn slots_positions_and_rotation_settings() {
    let valid = Valid("rope/append", calls::rope(DType::BF16, [2, 1, 8, 8], "interleaved"));
    valid.refuses_indices("slots", &[0, 4], "the cache has 4 slots");
    valid.refuses_setting("first_page", 2, "the cache has 4 slots from 4 on");
    valid.refuses_indices("slots", &[-2, 0], "`slots[0]` is -2");
    valid.refuses_indices("slots", &[3, 3], "slot 3 twice");
    valid.refuses_indices("positions", &[0, 1 << 24], "`positions[1]`");
    valid.refuses_setting("layout", "neox", "one of interleaved, half_split");
    valid.refuses_setting("theta", 1.0, "above 1");
    valid.refuses_setting("original_length", 0, "YaRN needs");
}

#[test]
fn groups_and_top_k() {
    let valid = Valid("routing/topk", calls::routing(DType::F32, [1, 16, 4, 2, 6], "sigmoid", "noaux_tc"));
    valid.refuses_setting("groups", 3, "do not make 3 equal groups");
    valid.refuses_setting("groups", 0, "`groups` is 0");
    valid.refuses_setting("kept_groups", 5, "`kept_groups` is 5");
    valid.refuses_setting("kept_groups", 1, "`top_k` is 6, but must be from 1 to 4");
    valid.refuses_setting("scoring", "tanh", "`scoring` is `tanh`");
    valid.refuses_input("bias", Tensor::zeros(DType::BF16, &[16]), "must be F32[16]");
}

#[test]
fn streams_and_iterations() {
    let valid = Valid("hc/pre", calls::hc_pre(DType::BF16, [2, 8]));
    valid.refuses_setting("iterations", 0, "at least 1");
    valid.refuses_input("streams", Tensor::zeros(DType::BF16, &[2, 3, 8]), "must be BF16[2, 4, 8]");
    valid.refuses_input("norm_factor", Tensor::zeros(DType::F32, &[3]), "must be F32[2]");
}
