//! Each law against a fault that breaks it. The fault is on both of the law's routes, as a real one would be.

use std::cell::RefCell;

use anyhow::Result;
use dsconform_checkpoint::presets::small;
use dsconform_conformance::laws::{self, KERNEL_LAWS, Subject};
use dsconform_conformance::{Candidate, CpuKernels, CudaKernels, Outcome, try_call};
use dsconform_kernels::KernelError;
use dsconform_reference::{Family, Hook, Point, Probe, Tensor};
use dsconform_tensor::{Call, Fp8Cache, Quantizer, ScaleRule};
use serde_json::json;

type Value = dsconform_reference::Result<Tensor>;

/// Changes each value whose name has this ending.
struct Fault<F>(&'static str, F);

impl<F: Fn(Tensor) -> Value> Hook for Fault<F> {
    fn value(&self, point: Point<'_>, value: Tensor) -> Value {
        if point.name.ends_with(self.0) { self.1(value) } else { Ok(value) }
    }
}

#[track_caller]
fn assert_broken(outcome: Result<Outcome>) {
    assert!(matches!(outcome, Ok(Outcome::OverBudget(..))), "{outcome:?}");
}

#[track_caller]
fn breaks(family: Family, fault: &dyn Hook, law: impl Fn(&Subject) -> Result<Outcome>) {
    let correct = Subject::new(small(family, json!({"moe_intermediate_size": 8})).unwrap(), 12, 0).unwrap();
    assert!(matches!(law(&correct), Ok(Outcome::WithinBudget(_))));
    assert_broken(law(&correct.with_fault(fault)));
}

#[test]
fn a_missing_mask_breaks_causality_and_chunks() {
    for (family, mask) in
        [(Family::V1, "attn.mask"), (Family::V32, "indexer.mask"), (Family::V3, "mtp.0.attn.mask")]
    {
        let fault = Fault(mask, |mask: Tensor| mask.zeros_like());
        breaks(family, &fault, |subject| laws::later_tokens_change_nothing(subject, 7));
        breaks(family, &fault, |subject| laws::chunks_equal_prefill(subject, &[5, 1]));
    }
}

#[test]
fn a_compressor_that_remembers_another_sequence_is_noticed() {
    let last = RefCell::new(None::<Tensor>);
    let fault = Fault("layers.1.attn.compressor.entries", |entries: Tensor| {
        last.replace(Some(entries.get(0)?)).map_or(Ok(entries.clone()), |stale| entries.broadcast_add(&stale))
    });
    breaks(Family::V4, &fault, |subject| laws::sequences_are_independent(subject, 3));
}

#[test]
fn a_rotary_table_that_ends_too_soon_breaks_relative_positions() {
    let fault = Fault("rope.angles", |angles: Tensor| angles.minimum(100.0));
    breaks(Family::V4, &fault, |subject| laws::positions_are_relative(subject, 200));
    let rotary = small(Family::V3, json!({})).unwrap().layers[0].attention.rotary().clone();
    assert_broken(laws::scores_are_relative(&Probe::new(&fault), &rotary, 200, 0));
    let by_channel = Fault("rotated.across", |x: Tensor| x.roll(1, 2));
    assert_broken(laws::layouts_agree(&Probe::new(&by_channel), &rotary, 0));
}

#[test]
fn a_wrong_factor_on_one_path_is_noticed() {
    let off = |name| Fault(name, |x: Tensor| x * 1.001);
    breaks(Family::V3, &off("q_absorbed"), laws::absorbed_equals_expanded);
    breaks(Family::V2, &off("ffn.scaled"), |subject| laws::scaling_changes_epsilon(subject, 16.0));
    breaks(Family::V3, &off("ffn.routed"), |subject| laws::expert_shards_recombine(subject, 3, 4));
    assert_broken(laws::handed_norm_factor(&Probe::new(&off("handed.norm_factor")), 4, 24, 0));
    assert_broken(laws::hadamard_keeps_products(&Probe::new(&off("k")), 16, 0));
}

#[test]
fn a_bias_on_every_rank_breaks_tensor_parallelism() {
    for (family, output) in [(Family::V3, "attn.wo"), (Family::V4, "shared_experts.w2")] {
        breaks(family, &Fault(output, |y: Tensor| y + 0.01), |subject| {
            laws::tensor_shards_recombine(subject, 2)
        });
    }
}

#[test]
fn angles_kept_from_the_first_layer_break_a_pipeline() {
    struct KeptAngles(RefCell<Option<Tensor>>);

    impl Hook for KeptAngles {
        fn value(&self, point: Point<'_>, value: Tensor) -> Value {
            if point.name == "layers.0.rope.angles" {
                self.0.replace(Some(value.clone()));
            }
            Ok(self.0.borrow().clone().filter(|_| point.name.ends_with("rope.angles")).unwrap_or(value))
        }
    }

    breaks(Family::V2, &KeptAngles(RefCell::default()), |subject| {
        laws::pipeline_stages_recombine(subject, 2, &[4])
    });
}

#[test]
fn one_wrong_bit_or_swapped_nibbles_break_a_format() {
    let flip: fn(&mut [u8]) = |bytes| bytes[5] ^= 1;
    assert_broken(laws::blocks_are_independent([9, 20], Quantizer::fp8(8, ScaleRule::Quotient), 4, 0, flip));
    assert_broken(laws::blocks_are_independent([2, 64], Quantizer::fp4(), 1, 0, |bytes| {
        bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
    }));
    assert_broken(laws::cache_round_trips(Fp8Cache::V4, 2, 0, flip));
}

/// The CPU kernels, with the second element of the main output changed on the calls that `is_affected`.
fn wrong_when(is_affected: impl Fn(&Call) -> bool, change: fn(&mut [u8])) -> impl Candidate {
    move |op: &str, call: &mut Call| {
        CpuKernels.run(op, call)?;
        if is_affected(call) {
            let output = call
                .outputs
                .iter_mut()
                .find(|(name, _)| ["out", "q_out", "weights"].contains(&name.as_str()));
            let (_, output) = output.unwrap();
            let start = output.byte_offset();
            let size = output.dtype().size();
            change(&mut output.storage_mut()[start + size..][..size]);
        }
        Ok(())
    }
}

fn differs_from(plain: &Call) -> impl Fn(&Call) -> bool {
    let content = |call: &Call| {
        (Vec::from_iter(call.inputs.values().map(|input| input.to_bytes())), format!("{:?}", call.settings))
    };
    move |call| content(call) != content(plain)
}

#[test]
fn a_kernel_that_passes_a_case_can_fail_each_law_on_it() {
    let far_off: fn(&mut [u8]) = |element| *element.last_mut().unwrap() = 0x50;
    for law in KERNEL_LAWS
        .iter()
        .filter(|law| !law.name.ends_with("relative-positions") && !law.name.ends_with("graph-replay"))
    {
        let case = law.case();
        let plain = law.case().call(0);
        let mut candidate = wrong_when(differs_from(&plain), far_off);
        assert!(
            matches!(try_call(law.op(), &plain, &mut candidate, 0), Outcome::WithinBudget(_)),
            "{}",
            law.name
        );
        assert!(law.run(&case, &mut candidate, 0).is_failure(), "{}", law.name);
    }
    let law = KERNEL_LAWS.iter().find(|law| law.name.ends_with("relative-positions")).unwrap();
    let is_near = |call: &Call| call.inputs["positions"].to_i64().contains(&0);
    assert!(law.run(&law.case(), &mut wrong_when(is_near, far_off), 0).is_failure());
}

#[test]
fn one_bit_that_depends_on_the_page_order_fails() {
    let law = KERNEL_LAWS.iter().find(|law| law.name.ends_with("page-order")).unwrap();
    let plain = law.case().call(0);
    let outcome = law.run(&law.case(), &mut wrong_when(differs_from(&plain), |element| element[0] ^= 1), 0);
    assert!(matches!(outcome, Outcome::Faulted(_)), "{outcome:?}");
}

/// Keeps the lengths that it was captured with, as a launcher that reads them on the host would.
struct StaleLengths(CudaKernels);

impl Candidate for StaleLengths {
    fn run(&mut self, op: &str, call: &mut Call) -> Result<(), KernelError> {
        self.0.run(op, call)
    }

    fn follow(&mut self, op: &str, earlier: &[Call], _: bool, call: &mut Call) -> Result<(), KernelError> {
        let mut stale = earlier[0].clone();
        self.0.run(op, &mut stale)?;
        call.outputs = stale.outputs;
        Ok(())
    }
}

#[test]
fn a_replay_with_the_captured_lengths_fails() {
    let laws = Vec::from_iter(KERNEL_LAWS.iter().filter(|law| law.name.ends_with("graph-replay")));
    assert_eq!(laws.len(), 3);
    for law in laws {
        let outcome = law.run(&law.case(), &mut StaleLengths(CudaKernels::emulated(None, 0)), 0);
        assert!(outcome.is_failure(), "{}: {outcome:?}", law.name);
    }
}
