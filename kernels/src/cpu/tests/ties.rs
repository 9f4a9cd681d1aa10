//! The judge accepts any of the experts that tie. These kernels promise the lowest.

use dsconform_tensor::{DType, Tensor};

use super::calls;
use crate::cpu::{InstructionSet, kernel};

#[test]
fn routing_gives_ties_and_nan_to_the_lowest_experts() {
    for (logit, experts) in [(0.5, 256), (f64::NAN, 256), (0.5, 1024)] {
        for set in InstructionSet::available() {
            let mut call = calls::routing(DType::BF16, [1, experts, 8, 4, 8], "sigmoid", "noaux_tc");
            call.inputs.remove("bias");
            call.inputs.set("logits", Tensor::from_fn(DType::BF16, &[1, experts], |_| logit));
            (kernel("routing/topk").unwrap().run_with)(set, &mut call).unwrap();
            assert_eq!(call.outputs["ids"].to_i64(), [0, 1, 2, 3, 4, 5, 6, 7], "{}", set.name());
        }
    }
}
