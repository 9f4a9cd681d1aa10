//! A time counts only if the timed calls did the work.

use dsconform_conformance::{Op, Outcome, try_large_call};
use dsconform_reports::{Peaks, Verdict, Work};
use dsconform_tensor::Call;

use crate::SEED;
use crate::refusal::Refusal;
use crate::target::Timer;

/// Judges one more call of `timer`, on the inputs of `call`. Its timed calls have had other values.
pub(crate) fn judge(op: &dyn Op, call: &Call, timer: &mut Timer) -> Result<(), Refusal> {
    let (verdict, cause) =
        match try_large_call(op, call, &mut |_: &str, call: &mut Call| timer.finish(call), SEED) {
            Outcome::WithinBudget(_) | Outcome::KnownDivergence(..) => return Ok(()),
            Outcome::OverBudget(_, violation) => (Verdict::Fail, violation.to_string()),
            Outcome::Faulted(fault) => (Verdict::Fail, fault),
            Outcome::Unsupported(reason) | Outcome::Undecided(reason) => {
                return Err(Refusal::undecided(reason));
            }
        };
    Err(Refusal { verdict, reason: format!("a timed call gave a wrong output at this size\n{cause}") })
}

/// Rejects `seconds` for `work` if no kernel can be that fast within `limits`.
pub(crate) fn require_possible(limits: Peaks, work: Work, seconds: f64) -> Result<(), Refusal> {
    let rates = [
        (work.bytes as f64 / seconds, limits.bytes_per_second, "GB/s"),
        (work.flops as f64 / seconds, limits.flops_per_second, "GFLOP/s"),
    ];
    match rates.into_iter().find(|(rate, limit, _)| rate > limit) {
        None => Ok(()),
        Some((rate, limit, unit)) => Err(Refusal::undecided(format!(
            "its time of {seconds:.3e} s means {:.0} {unit}, and this machine cannot exceed {:.0}",
            rate / 1e9,
            limit / 1e9
        ))),
    }
}
