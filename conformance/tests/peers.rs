//! The forms that peers are timed in compute the operations. `--features torch,ggml` adds those libraries'.

use dsconform_conformance::{OPS, Outcome, try_call};
use dsconform_peers::{Form, Library};
use dsconform_tensor::Call;

#[test]
fn both_formulations_pass_each_operations_first_cases() {
    let libraries = [Library::Torch, Library::Candle, Library::Ggml]
        .into_iter()
        .filter_map(|library| library.require().ok());
    for (library, is_alternative) in libraries.flat_map(|library| [(library, false), (library, true)]) {
        let mut peer =
            |op: &str, call: &mut Call| library.run(op, call, Form { is_alternative, ..Form::CHECKED });
        for &op in OPS.iter().filter(|op| library.has(op.name())) {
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

/// These forms are too coarse for the budgets, but a wrong layout would be off by about the size of the output.
#[cfg(feature = "ggml")]
#[test]
fn every_timed_form_of_ggml_is_near_its_checked_form() {
    for &op in OPS.iter().filter(|op| Library::Ggml.has(op.name())) {
        let output = if op.name() == "indexer/scores" { "scores" } else { "out" };
        // Q8_0 stores a row of weights as blocks of 32.
        let suits = |call: Call| call.inputs.get("w").is_none_or(|w| w.row_len() % 32 == 0);
        let cases = Vec::from_iter(op.cases().into_iter().filter(|case| suits(case.call(0))).take(3));
        assert!(!cases.is_empty(), "{}", op.name());
        for case in cases {
            let values = |form| {
                let mut call = case.call(0);
                let mut prepared = Library::Ggml.prepare(op.name(), &call, form).unwrap();
                // A benchmark repeats the call, so the first must leave the inputs as they were.
                (0..2).for_each(|_| prepared.compute().unwrap());
                prepared.store(&mut call).unwrap();
                call.outputs.require(output).unwrap().to_f64()
            };
            let expected = values(Form::CHECKED);
            let size: f64 = expected.iter().filter(|own| own.is_finite()).map(|own| own * own).sum();
            for form in Library::Ggml.timed_forms(op.name()) {
                let pairs = values(form).into_iter().zip(&expected).filter(|(_, own)| own.is_finite());
                let error: f64 = pairs.map(|(found, expected)| (found - expected).powi(2)).sum();
                assert!(error.sqrt() <= 0.03 * size.sqrt(), "{} in {form}: {error} of {size}", case.name);
            }
        }
    }
}
