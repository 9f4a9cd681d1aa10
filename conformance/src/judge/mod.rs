//! Whether observed values are as close to the reference as their declared precision allows.
//!
//! The computation runs once exactly and then as noisy replicas, which err wherever a correct implementation may.
//! The replicas' spread is the budget, so no tolerance is picked by hand. `docs/budgets.md` has the derivation.

mod bias;
mod choices;
mod drift;
mod evidence;
mod exact;
mod near_ties;
mod noise;
mod parts;
mod precision;
mod replica;
mod values;

use anyhow::{Result, bail};
use dsconform_reference::Probe;
use dsconform_reports::{Breach, Measure};
use dsconform_tensor::Generator;

pub(crate) use bias::Share;
pub(crate) use choices::ChoiceRow;
pub use evidence::{Evidence, Observation, ObservedChoice};
pub(crate) use exact::{Chooser, Exact};
pub(crate) use near_ties::Spread;
pub(crate) use precision::has_ending;
pub use precision::{Accumulator, Precision, Storage};
pub(crate) use replica::Replica;
use values::ValueStage;

/// With fewer, σ is known so poorly that the budgets of narrow rows must grow to match.
pub(crate) const REPLICAS: usize = 16;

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
    /// Each index of the stage's first axis by itself. Empty for a choice.
    pub tokens: Vec<TokenError>,
}

/// One token's part of a stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenError {
    /// The L2 distance from exact.
    pub distance: f64,
    /// The replicas' typical distance.
    pub sigma: f64,
    /// The L2 norm of the exact values.
    pub norm: f64,
    /// The largest share of a row's or an element's budget that it used.
    pub budget_used: f64,
}

/// Judges each stage of `evidence`, in the order that the computation reaches them.
pub fn judge(
    computation: &Computation,
    evidence: &Evidence,
    precision: &Precision,
    seed: u64,
) -> Result<Vec<Finding>> {
    let judge = Judge { evidence, precision };
    let exact = judge.whole_exact(computation)?;
    let replica =
        |index| judge.replica(&exact, Generator::new(seed, &format!("replica {index}")), computation);
    let replicas = (0..REPLICAS).map(replica).collect::<Result<Vec<_>>>()?;
    Ok(judge.findings(&exact, &replicas))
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
    let judge = Judge { evidence, precision };
    let exact = judge.whole_exact(computation)?;
    let finding = |name: &String| Some(judge.value_stage(name, &exact, &[])?.finding_within(limit));
    Ok(exact.order.iter().filter_map(finding).collect())
}

/// The steps of [`judge`], for callers that run them in their own way.
#[derive(Clone, Copy)]
pub(crate) struct Judge<'a> {
    pub(crate) evidence: &'a Evidence,
    pub(crate) precision: &'a Precision,
}

impl Judge<'_> {
    /// The verdict on each observed stage that `exact` reached.
    ///
    /// The replicas may stem from an earlier exact pass with a few other choices: their errors are as typical.
    pub(crate) fn findings(&self, exact: &Exact, replicas: &[Replica]) -> Vec<Finding> {
        let finding = |name: &String| match self.value_stage(name, exact, replicas) {
            Some(stage) => Some(stage.finding(self.precision, exact.shares_of(name))),
            None => {
                Some(choices::finding(self.evidence.choice(name)?, &exact.choices[name], replicas, |_| true))
            }
        };
        exact.order.iter().filter_map(finding).collect()
    }

    fn value_stage<'s>(
        &'s self,
        name: &str,
        exact: &'s Exact,
        replicas: &'s [Replica],
    ) -> Option<ValueStage<'s>> {
        let errors = replicas
            .iter()
            .map(|replica| replica.errors.get(name).map(Vec::as_slice))
            .collect::<Option<_>>()?;
        Some(ValueStage::new(self.evidence.value(name)?, exact.values.get(name)?, errors))
    }

    /// An exact pass that must reach every stage of the evidence.
    pub(crate) fn whole_exact(&self, computation: &Computation) -> Result<Exact> {
        let exact = self.exact(&|_, _, _| None, None, computation)?;
        if let Some(stage) =
            self.evidence.names().find(|&name| !exact.order.iter().any(|reached| reached == name))
        {
            bail!("the reference computes no stage `{stage}`, so it cannot be judged");
        }
        Ok(exact)
    }

    /// An engine that shows its frequencies forms `t · ω` in float32, a rounding that can be followed exactly.
    fn rounds_angles(&self, name: &str) -> bool {
        matches!(self.precision.storage, Storage::Eager { .. })
            && precision::has_ending(name, "rope.angles")
            && self.evidence.value(&name.replace("angles", "frequencies")).is_some()
    }
}

/// The multiple of an estimated σ that is as rarely exceeded as `sigmas` of the true one: Student's `t`.
/// For 6σ it is 6.0 with many degrees of freedom, and 12.1 with 16.
pub fn student(sigmas: f64, freedom: f64) -> f64 {
    (freedom * (sigmas * sigmas * (freedom - 1.5) / (freedom - 1.0).powi(2)).exp_m1()).sqrt()
}
