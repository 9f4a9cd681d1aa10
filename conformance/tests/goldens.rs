//! The goldens that are kept for an engine's bug.

use dsconform_conformance::{Judgement, Outcome};
use dsconform_golden::Golden;
use dsconform_validate::GoldenModel;

#[test]
fn a_known_divergence_must_show_where_it_was_recorded() {
    let outcome =
        |golden: &Golden| Judgement::of(&GoldenModel::new(golden).unwrap(), 0).unwrap().outcome("model");
    let mut divergent = Golden::all().unwrap();
    let correct = divergent
        .iter()
        .find(|golden| golden.trace.name == "transformers-5.27.1/v2.float32")
        .unwrap()
        .clone();
    divergent.retain(|golden| golden.known_divergence.is_some());
    assert!(!divergent.is_empty());
    for mut golden in divergent {
        assert!(matches!(outcome(&golden), Outcome::KnownDivergence(..)), "{}", golden.trace.name);
        golden.known_divergence.as_mut().unwrap().stage = "embed".to_owned();
        assert!(matches!(outcome(&golden), Outcome::Faulted(_)), "{}", golden.trace.name);
        // A correct engine must not be taken to have the bug.
        let mislabelled = Golden { known_divergence: golden.known_divergence, ..correct.clone() };
        assert!(outcome(&mislabelled).is_failure());
    }
}
