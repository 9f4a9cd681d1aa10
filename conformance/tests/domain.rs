//! What holds of the generated cases of every operation.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_conformance::{Backend, Effort, OPS, Op, Tier, generate};
use dsconform_tensor::Call;

/// The calls for a kernel that takes everything, but for their floats.
fn sketches(op: &dyn Op) -> Vec<Call> {
    let plan = generate(op, &|_: &Call| Vec::new(), Effort::new(Backend::Cpu, false, Tier::Quick));
    plan.cases.iter().map(|own| own.case.sketch()).collect()
}

#[test]
fn no_setting_is_constant_and_no_optional_input_is_left_out() {
    for &op in OPS.iter().filter(|op| !op.domain().axes.is_empty()) {
        let (calls, mut values) = (sketches(op), BTreeMap::<_, BTreeSet<_>>::new());
        for (name, setting) in calls.iter().flat_map(|call| call.settings.iter()) {
            values.entry(name).or_default().insert(format!("{setting:?}"));
        }
        values.retain(|&name, own| own.len() == 1 && calls.iter().all(|call| call.settings.contains(name)));
        assert!(values.is_empty(), "{}: {values:?}", op.name());

        let chosen = op.cases().into_iter().map(|case| case.sketch());
        for name in BTreeSet::from_iter(chosen.flat_map(|call| Vec::from_iter(call.inputs.keys().cloned()))) {
            assert!(calls.iter().any(|call| call.inputs.contains_key(&name)), "{}: {name}", op.name());
        }
    }
}

#[test]
fn scales_and_far_pages_are_free_of_each_other() {
    let calls = sketches(dsconform_conformance::op_named("indexer/scores").unwrap());
    let kind =
        |call: &Call| (call.inputs.contains_key("q_scales"), call.settings.count("first_page").unwrap() > 0);
    assert_eq!(BTreeSet::from_iter(calls.iter().map(kind)).len(), 4);
}
