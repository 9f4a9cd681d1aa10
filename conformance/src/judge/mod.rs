//! Whether observed values are as close to the reference as their declared precision allows.
//!
//! The computation runs once exactly and then as noisy replicas, which err wherever a correct implementation may.
//! The replicas' spread is the budget, so no tolerance is picked by hand. `docs/budgets.md` has the derivation.

mod choices;
mod evidence;
mod noise;
mod passes;
mod precision;
mod values;

use anyhow::{Result, bail};
use dsconform_reference::Probe;
use dsconform_reports::{Breach, Measure};
use dsconform_tensor::Generator;

pub use evidence::{Evidence, Observation, ObservedChoice};
use passes::{Ledger, Pass};
pub use precision::{Accumulator, Precision, Storage};

/// With fewer, the estimate of a narrow row's spread gets unlucky often enough to raise false alarms.
const REPLICAS: usize = 16;

/// The reference for one case: it shows its values to the probe.
pub type Computation<'a> = Box<dyn Fn(&Probe) -> dsconform_reference::Result<()> + 'a>;

/// The judgement of one stage.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The stage.
    pub stage: String,
    /// The size of its error.
    pub measure: Measure,
    /// The rule that it broke by most, if it broke one.
    pub breach: Option<Breach>,
    /// Whether all zeros would have passed too, so that passing says nothing.
    pub vacuous: bool,
}

/// Judges each stage of `evidence`, in the order that the computation reaches them.
pub fn judge(
    computation: &Computation,
    evidence: &Evidence,
    precision: &Precision,
    seed: u64,
) -> Result<Vec<Finding>> {
    let ledger = exact_run(computation, evidence, precision)?;
    for replica in 0..REPLICAS {
        let generator = Generator::new(seed, &format!("replica {replica}"));
        computation(&Probe::new(&Pass::replica(&ledger, generator)))?;
    }
    Ok(ledger.findings())
}

/// Compares each stage of `evidence` with the exact value, allowing each row a fixed relative error.
///
/// This measures agreement with a stated figure. It does not judge choices, and is no substitute for [`judge`].
pub fn compare(
    computation: &Computation,
    evidence: &Evidence,
    precision: &Precision,
    limit: f64,
) -> Result<Vec<Finding>> {
    Ok(exact_run(computation, evidence, precision)?.findings_within(limit))
}

fn exact_run<'a>(
    computation: &Computation,
    evidence: &'a Evidence,
    precision: &'a Precision,
) -> Result<Ledger<'a>> {
    let ledger = Ledger::new(evidence, precision);
    computation(&Probe::new(&Pass::exact(&ledger)))?;
    if let Some(stage) = ledger.unreached() {
        bail!("the reference does not compute all of `{stage}`, so it cannot be judged");
    }
    Ok(ledger)
}
