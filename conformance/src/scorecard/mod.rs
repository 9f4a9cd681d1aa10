//! `faults`: injects each fault in each type, and sees whether the ordinary cases catch it.

mod case;
mod kernels;
mod models;
mod usual_rules;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use dsconform_faults::{Fault, MODEL};
use dsconform_reports::{FaultResult, FaultTrial, FaultsReport, Filter, UsualRules};
use dsconform_tensor::DType;

use crate::op_named;
use crate::threads::map_on_threads;
use case::{Caught, DTYPES, FaultCase};

/// After a catch by this many times the budget, no further case is tried.
const CLEAR_MARGIN: f64 = 2.0;

/// Injects the faults whose id or operation contains one of `filters`, or all of them.
pub fn score_faults(
    filters: &[String],
    seed: u64,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<FaultsReport> {
    let filter = Filter::substrings(filters);
    if let Some(idle) = filter.unused(Fault::all().flat_map(|fault| [fault.id, fault.op])) {
        bail!(
            "the filter `{idle}` selects no fault; give a part of an id, or an operation such as `routing/topk`"
        );
    }
    let faults = Vec::from_iter(Fault::all().filter(|fault| filter.selects(&[fault.id, fault.op])));
    let mut cases = BTreeMap::new();
    for fault in &faults {
        if !cases.contains_key(fault.op) {
            let own = match fault.op {
                MODEL => models::cases(seed)?,
                name => kernels::cases(
                    op_named(name).with_context(|| format!("`{}` names no operation", fault.id))?,
                    seed,
                ),
            };
            cases.insert(fault.op, own);
        }
    }
    let done = AtomicUsize::new(0);
    let results = map_on_threads(&faults, rayon::current_num_threads(), |&fault| {
        let start = Instant::now();
        let result = score(fault, &cases[fault.op]).with_context(|| format!("injecting `{}`", fault.id));
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, faults.len());
        Ok((result?, (fault.id.to_owned(), start.elapsed().as_secs_f64())))
    });
    let (results, seconds) = results.into_iter().collect::<Result<_>>()?;
    Ok(FaultsReport { seconds, ..FaultsReport::new(seed, results) })
}

fn score(fault: &'static Fault, cases: &[Box<dyn FaultCase>]) -> Result<FaultResult> {
    let mut result = FaultResult::new(fault.diagnosis(), fault.op, fault.required_dtype().short_name());
    result.reason = fault.only_in.map(|(_, reason)| reason.to_owned());
    for dtype in DTYPES {
        let mut trial = FaultTrial {
            dtype: dtype.short_name().to_owned(),
            catch: None,
            usual_rules: UsualRules::default(),
        };
        if let Some(Caught { catch, diagnose }) = clearest_catch(fault, cases, dtype)? {
            trial.catch = Some(catch);
            if dtype == fault.required_dtype() {
                result.caught = true;
                result.diagnosed_as = diagnose()?.diagnosis.into_iter().map(|named| named.fault).collect();
            }
        }
        for case in cases.iter().filter(|case| case.dtype() == dtype && case.is_published()) {
            trial.usual_rules = trial.usual_rules.best(case.usual_rules(fault)?);
        }
        result.trials.push(trial);
    }
    Ok(result)
}

/// The first catch in `dtype` with a clear margin, or else the best.
fn clearest_catch<'a>(
    fault: &'static Fault,
    cases: &'a [Box<dyn FaultCase>],
    dtype: DType,
) -> Result<Option<Caught<'a>>> {
    let mut best = None;
    let mut best_margin = 0.0;
    for case in cases.iter().filter(|case| case.dtype() == dtype) {
        let Some(caught) = case.catch(fault)? else { continue };
        let margin = caught.catch.margin.unwrap_or(f64::INFINITY);
        if margin > best_margin {
            (best, best_margin) = (Some(caught), margin);
        }
        if margin >= CLEAR_MARGIN {
            break;
        }
    }
    Ok(best)
}
