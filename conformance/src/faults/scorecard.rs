//! `faults`: plants each fault in each type, and holds it to its operation's ordinary cases.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsconform_reference::ModelSettings;
use dsconform_reports::{Catch, FaultResult, FaultTrial, FaultsReport, UsualRules};
use dsconform_tensor::{Call, DType};

use super::usual_rules::PlainTest;
use super::{Fault, Imitation, Seen};
use crate::ops::model_settings;
use crate::threads::map_on_threads;
use crate::trial::{assess, have_same_bytes};
use crate::{Case, Op, Outcome, diagnose, op_named};

const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
/// After a catch by this many times the budget, no further case is tried.
const CLEAR_MARGIN: f64 = 2.0;

/// Plants the faults whose id or operation contains one of `filters`, or all of them.
pub fn score_faults(
    filters: &[String],
    seed: u64,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<FaultsReport> {
    let selects = |filter: &String, fault: &Fault| fault.id.contains(filter) || fault.op.contains(filter);
    if let Some(idle) = filters.iter().find(|filter| !Fault::all().any(|fault| selects(filter, fault))) {
        bail!(
            "the filter `{idle}` selects no fault; give a part of an id, or an operation such as `routing/topk`"
        );
    }
    let is_wanted =
        |fault: &&Fault| filters.is_empty() || filters.iter().any(|filter| selects(filter, fault));
    let faults = Vec::from_iter(Fault::all().filter(is_wanted));
    let mut benches = BTreeMap::new();
    for fault in &faults {
        let op = op_named(fault.op).with_context(|| format!("`{}` names no operation", fault.id))?;
        benches
            .entry(fault.op)
            .or_insert_with(|| Vec::from_iter(op.cases().into_iter().map(|case| Bench::new(op, case, seed))));
    }
    let done = AtomicUsize::new(0);
    let results = map_on_threads(&faults, rayon::current_num_threads(), |&fault| {
        let result = score(fault, &benches[fault.op]).with_context(|| format!("planting `{}`", fault.id));
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, faults.len());
        result
    });
    Ok(FaultsReport::new(seed, results.into_iter().collect::<Result<_>>()?))
}

fn score(fault: &'static Fault, benches: &[Bench]) -> Result<FaultResult> {
    let mut result = FaultResult::new(fault.diagnosis(), fault.op, fault.required_dtype().short_name());
    result.reason = fault.only_in.map(|(_, reason)| reason.to_owned());
    for dtype in DTYPES {
        let own = || benches.iter().filter(move |bench| bench.case.dtype == dtype);
        let mut trial = FaultTrial {
            dtype: dtype.short_name().to_owned(),
            catch: None,
            usual_rules: UsualRules::default(),
        };
        if let Some((bench, catch, finished)) = clearest_catch(fault, own())? {
            trial.catch = Some(catch);
            if dtype == fault.required_dtype() {
                let explanation = diagnose(bench.op, &bench.prepared()?.call, &finished, bench.seed)?;
                result.caught = true;
                result.diagnosed_as = explanation.diagnosis.into_iter().map(|named| named.fault).collect();
            }
        }
        for bench in own().filter(|bench| bench.op.domain().published_cases.contains(&bench.case.label())) {
            trial.usual_rules = trial.usual_rules.best(bench.usual_rules(fault)?);
        }
        result.trials.push(trial);
    }
    Ok(result)
}

/// The first catch with a clear margin, or else the best, with its case and the call that shows it.
fn clearest_catch<'a>(
    fault: &'static Fault,
    benches: impl Iterator<Item = &'a Bench>,
) -> Result<Option<(&'a Bench, Catch, Call)>> {
    let mut best = None;
    let mut best_margin = 0.0;
    for bench in benches {
        let Some((catch, finished)) = bench.catch(fault)? else { continue };
        let margin = catch.margin.unwrap_or(f64::INFINITY);
        if margin > best_margin {
            (best, best_margin) = (Some((bench, catch, finished)), margin);
        }
        if margin >= CLEAR_MARGIN {
            break;
        }
    }
    Ok(best)
}

/// One case, and what all faults share of it. Each part is made when it is first needed.
struct Bench {
    op: &'static dyn Op,
    case: Case,
    seed: u64,
    prepared: OnceLock<Result<Prepared>>,
    sound_outcome: OnceLock<Outcome>,
    plain: OnceLock<Result<PlainTest>>,
}

struct Prepared {
    call: Call,
    /// The call as sound code leaves it.
    sound: Call,
    seen: Seen,
    model: Option<ModelSettings>,
}

fn shared<T>(result: &Result<T>) -> Result<&T> {
    result.as_ref().map_err(|error| anyhow!("{error:#}"))
}

impl Bench {
    fn new(op: &'static dyn Op, case: Case, seed: u64) -> Self {
        Self {
            op,
            case,
            seed,
            prepared: OnceLock::new(),
            sound_outcome: OnceLock::new(),
            plain: OnceLock::new(),
        }
    }

    fn prepared(&self) -> Result<&Prepared> {
        shared(self.prepared.get_or_init(|| {
            let call = self.case.call(self.seed);
            let mut sound = call.clone();
            Imitation(&Fault::NONE).fill(self.op, &mut sound)?;
            Ok(Prepared { seen: Seen::in_call(self.op, &call)?, model: model_settings(&call)?, sound, call })
        }))
    }

    /// How this case catches `fault`, if it does, and the call that shows it.
    fn catch(&self, fault: &'static Fault) -> Result<Option<(Catch, Call)>> {
        let Prepared { call, sound, seen, model } = self.prepared()?;
        if !fault.may_change(self.op, seen, model.as_ref()) {
            return Ok(None);
        }
        let mut finished = call.clone();
        Imitation(fault).fill(self.op, &mut finished)?;
        if have_same_bytes(&finished, sound) {
            return Ok(None);
        }
        let (margin, test) = match assess(self.op, call, &finished, self.seed)? {
            Outcome::Breached(_, breach) => {
                (breach.error / breach.budget, format!("`{}`: {}", breach.stage, breach.test))
            }
            Outcome::Faulted(message) => (f64::INFINITY, message),
            _ => return Ok(None),
        };
        let catch =
            Catch { case: self.case.name.clone(), margin: margin.is_finite().then_some(margin), test };
        // A case that fails everything would catch every fault.
        let control = self.sound_outcome.get_or_init(|| assess(self.op, call, sound, self.seed).into());
        ensure!(
            matches!(control, Outcome::Held(_)),
            "sound code does not pass {}: {control:?}",
            self.case.name
        );
        Ok(Some((catch, finished)))
    }

    fn usual_rules(&self, fault: &'static Fault) -> Result<UsualRules> {
        let Prepared { seen, model, .. } = self.prepared()?;
        let plain = shared(self.plain.get_or_init(|| PlainTest::new(self.op, &self.case, self.seed)))?;
        plain.outcomes(self.op, fault.may_change(self.op, seen, model.as_ref()).then_some(fault))
    }
}
