//! Runs one call in each configuration of a candidate's autotuners.

use dsconform_candidates::{HAZARDS, Tunings};
use dsconform_reports::Breach;
use dsconform_tensor::Call;

use crate::Outcome;
use crate::same_bytes::have_same_bytes;

/// Runs `call` once for each configuration, and assesses each distinct result. Returns the first outcome that is not a
/// pass, or else the worst measure, together with the second value of the latest `assess`.
///
/// `run` returns the finished call, or the outcome that ends the case.
pub(crate) fn in_every_tuning<T: Default>(
    call: &Call,
    mut run: impl FnMut(&Call) -> Result<Call, Outcome>,
    mut assess: impl FnMut(&Call) -> (Outcome, T),
) -> (Outcome, T) {
    let mut judged = Vec::new();
    let mut worst = Default::default();
    let mut beside = T::default();
    let mut call = call.clone();
    let mut count = 1;
    let mut turn = 0;
    while turn < count {
        let finished = match run(&call) {
            Ok(finished) => finished,
            Err(outcome) => return (outcome, T::default()),
        };
        let tunings = Tunings::of(&finished.settings);
        (count, turn) = (if turn == 0 { tunings.count } else { count }, turn + 1);
        Tunings::ask(turn, &mut call.settings);
        let hazards = finished.settings.text(HAZARDS).ok();
        if hazards.is_none() && judged.iter().any(|own| have_same_bytes(own, &finished)) {
            continue;
        }
        let outcome;
        (outcome, beside) = assess(&finished);
        let outcome = if let Some(hazards) = hazards { outcome.after_hazards(hazards) } else { outcome };
        match (outcome, tunings.blame()) {
            (Outcome::WithinBudget(measure), _) => worst = measure.max(worst),
            (Outcome::Faulted(fault), Some(blame)) => {
                return (Outcome::Faulted(format!("{fault}\n{blame}")), beside);
            }
            (Outcome::OverBudget(measure, breach), tuning) => {
                return (Outcome::OverBudget(measure, Box::new(Breach { tuning, ..*breach })), beside);
            }
            (other, _) => return (other, beside),
        }
        judged.push(finished);
    }
    (Outcome::WithinBudget(worst), beside)
}
