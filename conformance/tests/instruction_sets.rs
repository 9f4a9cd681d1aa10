//! `check` runs the CPU kernels with the fastest instruction set. These tests judge them with the others too.

use dsconform_conformance::{Case, Op, Outcome, op_named, try_call};
use dsconform_kernels::KernelError;
use dsconform_kernels::cpu::{CpuKernel, InstructionSet, KERNELS};
use dsconform_tensor::Call;
use rayon::ThreadPoolBuilder;

/// About this many of each operation's cases are judged, spread evenly over its table.
const CASES: usize = 8;

fn kernels() -> impl Iterator<Item = (&'static CpuKernel, &'static dyn Op)> {
    KERNELS.iter().map(|kernel| (kernel, op_named(kernel.op).unwrap()))
}

#[test]
fn every_instruction_set_passes_the_judge() {
    for (kernel, op) in kernels() {
        let cases = op.cases();
        let mut judged = 0;
        // Tables have two or three types of each shape, so a step that is prime to 6 meets them all.
        for case in cases.iter().step_by((cases.len() / CASES).next_multiple_of(6) + 1) {
            let call = case.call(0);
            for set in InstructionSet::available() {
                let mut candidate = |_: &str, call: &mut Call| (kernel.run_with)(set, call);
                match try_call(op, &call, &mut candidate, 0) {
                    Outcome::WithinBudget(_) => judged += 1,
                    Outcome::Unsupported(_) => {}
                    other => panic!("{} with {}: {other:?}", case.name, set.name()),
                }
            }
        }
        assert!(judged >= 2 * InstructionSet::available().count(), "{} supports too little", kernel.op);
    }
    println!(
        "judged: {}",
        InstructionSet::available().map(InstructionSet::name).collect::<Vec<_>>().join(", ")
    );
}

/// A cheap benchmark that is shared among threads. Most of the first ones are, but these two stay on one.
fn threaded_case(op: &dyn Op) -> Case {
    let label = match op.name() {
        "rope/append" => "v2-lite-prefill",
        "routing/topk" => "v3-prefill",
        _ => "",
    };
    op.benchmarks().into_iter().find(|case| case.name.contains(label)).unwrap()
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let pools = [1, 5].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for (kernel, op) in kernels() {
        let case = threaded_case(op);
        let call = case.call(0);
        for set in InstructionSet::available() {
            let [alone, shared] = pools.each_ref().map(|pool| {
                let mut call = call.clone();
                pool.install(|| (kernel.run_with)(set, &mut call))?;
                Ok::<_, KernelError>(call.outputs)
            });
            let alone = alone.unwrap();
            let shared = shared.unwrap();
            for (name, tensor) in alone.iter() {
                let is_same = tensor.storage() == shared[name].storage();
                assert!(is_same, "`{name}` of {} with {} depends on the threads", case.name, set.name());
            }
        }
    }
}
