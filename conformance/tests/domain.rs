//! What holds of the generated cases of every operation.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_conformance::{Backend, Effort, OPS, Op, Tier, generate};
use dsconform_tensor::Call;

/// The calls for a kernel that takes everything, but for their floats.
fn sketches(op: &dyn Op) -> Vec<Call> {
    let plan = generate(op, &|_: &Call| Vec::new(), Effort::new(Backend::Cpu, false, Tier::Quick));
    plan.cases.iter().map(|own| own.case.shape_only()).collect()
}

#[test]
fn no_setting_is_constant_and_no_optional_input_is_left_out() {
    let mut constant = Vec::new();
    for &op in OPS.iter().filter(|op| !op.domain().axes.is_empty()) {
        let calls = sketches(op);
        let mut values = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, setting) in calls.iter().flat_map(|call| call.settings.iter()) {
            values.entry(name).or_default().insert(format!("{setting:?}"));
        }
        values.retain(|&name, own| own.len() == 1 && calls.iter().all(|call| call.settings.contains(name)));
        constant.extend(values.keys().map(|name| format!("{} {name}", op.name())));

        let chosen = op.cases().into_iter().map(|case| case.shape_only());
        for name in BTreeSet::from_iter(chosen.flat_map(|call| Vec::from_iter(call.inputs.keys().cloned()))) {
            assert!(calls.iter().any(|call| call.inputs.contains_key(&name)), "{}: {name}", op.name());
        }
    }
    // The contract allows these one value.
    let fixed =
        ["fp8/matmul block_columns", "fp8/matmul block_rows", "fp8/matmul swiglu", "layer/linear swiglu"];
    assert_eq!(constant, fixed);
}

#[test]
fn scales_and_far_pages_are_free_of_each_other() {
    let calls = sketches(dsconform_conformance::op_named("indexer/scores").unwrap());
    let kind =
        |call: &Call| (call.inputs.contains_key("q_scales"), call.settings.count("first_page").unwrap() > 0);
    assert_eq!(BTreeSet::from_iter(calls.iter().map(kind)).len(), 4);
}

/// The same for a user's kernel on the emulator.
fn sketches_for_a_candidate(op: &str) -> Vec<Call> {
    let op = dsconform_conformance::op_named(op).unwrap();
    let effort = Effort::new(Backend::Emulator, true, Tier::Quick);
    generate(op, &|_: &Call| Vec::new(), effort).cases.iter().map(|own| own.case.shape_only()).collect()
}

#[test]
fn a_sequence_fills_a_page_table_of_odd_width() {
    let is_full = |call: &Call| {
        let table = &call.inputs["page_table"];
        table.row_len() % 2 == 1 && table.to_i64().last().is_some_and(|&page| page >= 0)
    };
    assert!(sketches_for_a_candidate("indexer/scores").iter().any(is_full));
}

#[test]
fn a_width_ends_halfway_through_each_size_of_tile() {
    let depths =
        Vec::from_iter(sketches_for_a_candidate("fp8/matmul").iter().map(|call| call.inputs["x"].row_len()));
    for tile in [32, 64, 128, 256, 512] {
        assert!(depths.iter().any(|&depth| depth > tile && depth % tile == tile / 2), "{tile}");
    }
}

#[test]
fn a_product_of_sizes_is_large_with_each_layout() {
    let mut calls = sketches_for_a_candidate("rope/heads");
    calls.retain(|call| call.inputs["x"].shape()[..2].iter().all(|&size| size > 64));
    let layouts = calls.iter().map(|call| call.settings.text("layout").unwrap());
    assert_eq!(BTreeSet::from_iter(layouts).len(), 2);
}
