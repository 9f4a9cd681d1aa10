//! The forms that peers are timed in compute the operations. `--features torch` adds libtorch's.

use dsconform_conformance::{OPS, Outcome, try_call};
use dsconform_kernels::cpu;
use dsconform_peers::{Form, Library};
use dsconform_tensor::Call;

#[test]
fn both_formulations_pass_each_operations_first_cases() {
    let libraries =
        [Library::Torch, Library::Candle].into_iter().filter_map(|library| library.require().ok());
    for (library, is_alternative) in libraries.flat_map(|library| [(library, false), (library, true)]) {
        let mut peer =
            |op: &str, call: &mut Call| library.run(op, call, Form { is_alternative, ..Form::CHECKED });
        for &op in OPS.iter().filter(|op| cpu::kernel(op.name()).is_ok()) {
            for case in op.cases().into_iter().take(3) {
                let outcome = try_call(op, &case.call(0), &mut peer, 0);
                assert!(
                    matches!(outcome, Outcome::WithinBudget(_)),
                    "{} in {library:?}: {outcome:?}",
                    case.name
                );
            }
        }
    }
}
