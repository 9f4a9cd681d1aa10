//! The harness against candidates that are wrong in known ways: each must fail, and for the right reason.

use dsconform_conformance::{
    Architecture, Candidate, Card, CpuKernels, CudaKernels, OPS, Op, Outcome, try_call,
};
use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, DType, Tensor};

fn find(case: &str) -> (&'static dyn Op, Call) {
    let in_op =
        |&op: &&'static dyn Op| Some((op, op.cases().into_iter().find(|one| one.name == case)?.call(0)));
    OPS.iter().find_map(in_op).unwrap_or_else(|| panic!("no case {case}"))
}

/// Runs the CPU kernel on a call changed by `before`, and then lets `after` change the result.
fn tampered(case: &str, before: impl Fn(&mut Call), after: impl Fn(&mut Call)) -> Outcome {
    let (op, call) = find(case);
    let mut candidate = |op: &str, call: &mut Call| {
        let mut changed = call.clone();
        before(&mut changed);
        CpuKernels.run(op, &mut changed)?;
        call.outputs = changed.outputs;
        after(call);
        Ok(())
    };
    try_call(op, &call, &mut candidate, 0)
}

fn wrong_output(case: &str, after: impl Fn(&mut Call)) -> Outcome {
    tampered(case, |_| {}, after)
}

fn edit(tensor: &mut Tensor, change: impl Fn(usize, f64) -> f64) {
    let dtype = tensor.dtype();
    let values = tensor.to_f64();
    let bytes: Vec<_> = tensor.row_ranges().flat_map(|row| row.step_by(dtype.size())).collect();
    for (index, (byte, value)) in bytes.into_iter().zip(values).enumerate() {
        dtype.encode(change(index, value), &mut tensor.storage_mut()[byte..byte + dtype.size()]);
    }
}

fn output<'a>(call: &'a mut Call, name: &str) -> &'a mut Tensor {
    call.outputs.get_mut(name).unwrap()
}

#[track_caller]
fn assert_breach(outcome: Outcome, expected: &[&str]) {
    let Outcome::OverBudget(_, breach) = outcome else { panic!("{outcome:?}") };
    assert!(expected.iter().all(|part| breach.to_string().contains(part)), "{breach}");
}

#[track_caller]
fn assert_fault(outcome: Outcome, expected: &str) {
    assert!(matches!(&outcome, Outcome::Faulted(message) if message.contains(expected)), "{outcome:?}");
}

#[test]
fn a_candidate_that_writes_nothing_fails_every_op() {
    for op in OPS {
        let outcome = try_call(*op, &op.cases()[0].call(0), &mut |_: &str, _: &mut Call| Ok(()), 0);
        assert!(outcome.is_failure(), "{}: {outcome:?}", op.name());
    }
}

#[test]
fn one_unwritten_element_is_named() {
    let forget = |call: &mut Call| {
        edit(output(call, "out"), |index, value| if index == 8 * 5 + 2 { f64::NAN } else { value })
    };
    assert_breach(wrong_output("hc/head/narrow.bf16", forget), &["out[5, 2]", "never written"]);
}

#[test]
fn one_wrong_element_of_a_wide_row_is_named() {
    let nudge = |call: &mut Call| {
        edit(output(call, "out"), |index, value| value + if index == 7168 + 99 { 0.2 } else { 0.0 })
    };
    assert_breach(wrong_output("fp16/add_norm/v3-first-layer.bf16", nudge), &["out[1, 99]"]);
}

#[test]
fn one_head_scaled_by_one_percent_fails_in_bf16() {
    let scale = |call: &mut Call| {
        edit(output(call, "out"), |index, value| value * if index / 512 % 128 == 77 { 1.01 } else { 1.0 })
    };
    assert_breach(wrong_output("mla/decode/128-heads.bf16", scale), &["head 77"]);
}

#[test]
fn truncating_instead_of_rounding_fails() {
    let widen = |call: &mut Call| {
        for tensor in call.inputs.values_mut().chain(call.outputs.values_mut()) {
            let values = tensor.to_f64();
            *tensor = Tensor::from_fn(DType::F32, tensor.shape(), |index| values[index]);
        }
    };
    let (op, call) = find("fp16/add_norm/v2-lite.bf16");
    let mut truncating = |op: &str, call: &mut Call| {
        let mut wide = call.clone();
        widen(&mut wide);
        CpuKernels.run(op, &mut wide)?;
        for (name, tensor) in call.outputs.iter_mut() {
            let bits = wide.outputs[name].elements::<u32>();
            edit(tensor, |index, _| f32::from_bits(bits[index] & 0xffff_0000).into());
        }
        Ok(())
    };
    assert_breach(try_call(op, &call, &mut truncating, 0), &["systematic"]);
}

#[test]
fn a_base_two_log_sum_exp_fails() {
    let rebase = |call: &mut Call| edit(output(call, "lse"), |_, value| value * std::f64::consts::LOG2_E);
    assert_breach(wrong_output("mla/decode/flat.bf16", rebase), &["lse["]);
}

#[test]
fn stray_writes_fail() {
    let case = "rope/append/padded-strided.bf16";
    let poke = |name: &'static str, byte: fn(&Tensor) -> usize| {
        move |call: &mut Call| {
            let tensor = call.outputs.get_mut(name).or(call.inputs.get_mut(name)).unwrap();
            let byte = byte(tensor);
            tensor.storage_mut()[byte] ^= 1;
        }
    };
    assert_fault(wrong_output(case, poke("q_out", |tensor| tensor.byte_offset() - 1)), "before its start");
    assert_fault(
        wrong_output(case, poke("q_out", |tensor| tensor.byte_offset() + 128)),
        "past the end of row 0",
    );
    assert_fault(wrong_output(case, poke("q_out", |tensor| tensor.storage().len() - 1)), "past the end");
    assert_fault(wrong_output(case, poke("kv", Tensor::byte_offset)), "input `kv` was changed");
    let fill_unused_slots =
        |call: &mut Call| edit(output(call, "cache"), |_, value| if value.is_nan() { 0.0 } else { value });
    assert_fault(wrong_output(case, fill_unused_slots), "must stay as it is");
}

#[test]
fn a_crash_fails_and_a_refusal_does_not_pass() {
    let (op, call) = find("hc/head/narrow.bf16");
    assert_fault(try_call(op, &call, &mut |_: &str, _: &mut Call| panic!("lost"), 0), "lost");
    let outcome =
        try_call(op, &call, &mut |_: &str, _: &mut Call| Err(KernelError::Unsupported("no".to_owned())), 0);
    assert!(matches!(outcome, Outcome::Unsupported(_)));
}

#[test]
fn a_case_that_zeros_would_pass_is_refused_unless_they_are_the_answer() {
    let (op, mut call) = find("hc/post/narrow.fp16");
    // The update cancels the streams, but for a rest that is below the rounding of their sum.
    edit(call.inputs.get_mut("streams").unwrap(), |_, _| 1024.0);
    edit(call.inputs.get_mut("comb").unwrap(), |_, _| 0.25);
    edit(call.inputs.get_mut("update").unwrap(), |_, _| -1024.0);
    edit(call.inputs.get_mut("post").unwrap(), |_, _| 1.0 + f64::from(f32::EPSILON));
    let outcome = try_call(op, &call, &mut CpuKernels, 0);
    assert!(matches!(&outcome, Outcome::Undecided(reason) if reason.contains("all zeros")), "{outcome:?}");

    let (op, mut idle) = find("hc/head/narrow.bf16");
    edit(idle.inputs.get_mut("streams").unwrap(), |_, _| 0.0);
    assert!(matches!(try_call(op, &idle, &mut CpuKernels, 0), Outcome::WithinBudget(_)));
    assert!(try_call(op, &idle, &mut |_: &str, _: &mut Call| Ok(()), 0).is_failure());
}

#[test]
fn unscaled_fp16_overflows_and_scaled_fp16_holds() {
    let infinities = |case| {
        let (op, mut call) = find(case);
        CpuKernels.run(op.name(), &mut call).unwrap();
        call.outputs["residual_out"].to_f64().iter().filter(|value| value.is_infinite()).count()
    };
    assert!(infinities("fp16/add_norm/overflow-unscaled.fp16") > 0);
    assert_eq!(infinities("fp16/add_norm/overflow-scaled.fp16"), 0);
    let saturate =
        |call: &mut Call| edit(output(call, "residual_out"), |_, value| value.clamp(-65504.0, 65504.0));
    assert_breach(wrong_output("fp16/add_norm/overflow-unscaled.fp16", saturate), &["residual_out["]);
}

#[test]
fn an_exact_tie_may_go_either_way() {
    // Reversing the experts reverses which of two equal scores wins.
    let reverse = |call: &mut Call| {
        let logits = call.inputs["logits"].to_f64();
        edit(call.inputs.get_mut("logits").unwrap(), |index, _| logits[index ^ 255]);
    };
    let outcome =
        tampered("routing/topk/ties.fp32", reverse, |call| edit(output(call, "ids"), |_, id| 255.0 - id));
    assert!(matches!(outcome, Outcome::WithinBudget(_)), "{outcome:?}");
}

#[test]
fn a_wrong_choice_fails_even_with_weights_to_match() {
    let round_bias = |call: &mut Call| {
        edit(call.inputs.get_mut("bias").unwrap(), |_, bias| dsconform_tensor::FloatFormat::BF16.round(bias))
    };
    assert_breach(tampered("routing/topk/offset-bias.fp32", round_bias, |_| {}), &["ids[", "gap"]);
    for method in ["greedy", "group_limited_greedy"] {
        assert_breach(
            tampered("routing/topk/v3.bf16", |call| call.settings.set("method", method), |_| {}),
            &["ids["],
        );
    }
    let repeat = |call: &mut Call| edit(output(call, "ids"), |index, id| if index < 2 { 3.0 } else { id });
    assert_breach(wrong_output("routing/topk/v3.bf16", repeat), &["ids[0, 1]", "twice"]);
}

#[test]
fn the_cases_expose_settings_that_published_configs_hide() {
    for (case, setting, value) in [
        ("rope/append/unequal-mscales.bf16", "mscale_all_dim", 1.3),
        ("rope/append/v3.bf16", "beta_fast", 16.0),
        ("rope/append/small-latent.bf16", "epsilon", 1e-5),
        ("fp16/add_norm/small-activations.fp16", "epsilon", 0.0),
        ("hc/pre/unequal-epsilons.bf16", "norm_epsilon", 2e-2),
        ("hc/head/unequal-epsilons.bf16", "hc_epsilon", 1e-5),
        ("mla/decode/16-heads-ragged.bf16", "softmax_scale", 0.134),
    ] {
        assert!(
            tampered(case, |call| call.settings.set(setting, value), |_| {}).is_failure(),
            "{case}: {setting}"
        );
    }
    let one_step_short = |call: &mut Call| call.settings.set("iterations", 19usize);
    assert_breach(tampered("hc/pre/unconverged-sinkhorn.bf16", one_step_short, |_| {}), &["comb["]);
}

#[test]
fn noise_within_budget_shows_in_the_typical_error() {
    let typical_error = |size: f64| {
        let noisy = |index: usize, value: f64| value * (1.0 + size * ((index * index) as f64).sin());
        match wrong_output("fp16/add_norm/v2-scaled.bf16", |call| edit(output(call, "out"), noisy)) {
            Outcome::WithinBudget(measure) => measure.typical_error,
            other => panic!("{other:?}"),
        }
    };
    let correct = typical_error(0.0);
    let noisy = typical_error(4e-3);
    assert!((0.8..1.1).contains(&correct) && noisy > 1.9, "{correct} {noisy}");
}

#[test]
fn attention_passes_with_the_shared_memory_of_a_desktop_gpu() {
    for name in ["mla/decode", "mla/sparse", "v4/attention"] {
        let op = dsconform_conformance::op_named(name).unwrap();
        let mut kernels = CudaKernels::emulated(Some(Card::Rtx4090), 0);
        for case in op.cases().into_iter().filter(|case| case.name.ends_with(".bf16")) {
            let outcome = try_call(op, &case.call(0), &mut kernels, 0);
            assert!(matches!(outcome, Outcome::WithinBudget(_)), "{}: {outcome:?}", case.name);
        }
    }
}

#[test]
fn coarse_fp8_sums_pass_only_if_they_are_declared() {
    let op = dsconform_conformance::op_named("moe/matmul").unwrap();
    let outcome = |call: &Call, declares: bool| {
        let mut hopper = CudaKernels::emulated(Some(Card::H100), 0).asking_for(Some(Architecture::Sm90a));
        let mut candidate = |op: &str, call: &mut Call| {
            hopper.run(op, call).map(|()| call.settings.set("fp8_sums", declares))
        };
        try_call(op, call, &mut candidate, 0)
    };
    let calls = op.cases().into_iter().map(|case| case.call(0));
    let call = calls.into_iter().find(|call| outcome(call, false).is_failure()).unwrap();
    assert!(matches!(outcome(&call, true), Outcome::WithinBudget(_)));
}
