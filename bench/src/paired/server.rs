//! A build's side of a paired comparison: it answers the requests on standard input, until that closes.

use std::io::Write;
use std::iter::Peekable;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use dsconform_conformance::{Candidate, Tier};
use dsconform_reports::BenchReport;
use serde::Serialize;

use super::protocol::{Greeting, Listing, PROTOCOL, Request};
use crate::plan::{Benchmark, Plan};
use crate::refusal::Refusal;
use crate::rounds::{batch, calls_in_batch, relocated};
use crate::target::Timer;
use crate::{Selection, counting, revision};

fn print(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(value)?)?)
}

fn reply<T: Serialize>(result: Result<T, impl Into<Refusal>>) -> Result<()> {
    print(&result.map_err(Into::<Refusal>::into))
}

/// Serves requests, with `kernels` as the backend `cpu`.
pub fn serve(kernels: impl Candidate + Send + 'static) -> Result<()> {
    serve_with(kernels, &[])
}

/// Serves these candidates, or if there are none our own kernels.
pub(crate) fn serve_with(kernels: impl Candidate + Send + 'static, candidates: &[PathBuf]) -> Result<()> {
    let with_candidates = |selection: Selection| selection.with_candidates(candidates, None);
    let revision = revision::of(&with_candidates(Selection::default()));
    // In a checkout both builds would run the same files.
    dsconform_kernels::ptx::ignore_checkouts();
    print(&Greeting { protocol: PROTOCOL.to_owned(), revision: revision.clone() })?;
    let requests = std::io::stdin().lines().map(|line| Ok(serde_json::from_str::<Request>(&line?)?));
    let mut requests = requests.peekable();
    let Some(first) = requests.next().transpose()? else { return Ok(()) };
    let Request::List(selection) = first else { bail!("the first request must be `list`") };
    let selection = with_candidates(selection);
    let mut plan = match Plan::with_cpu_kernels(&selection.without_peers(), Tier::Quick, kernels) {
        Ok(plan) => plan,
        Err(error) => return reply(Err::<(), _>(error)),
    };
    print(&Ok::<_, Refusal>(listing(&plan, &selection)))?;

    while let Some(request) = requests.next() {
        match request? {
            Request::Count(selection, registers) => {
                let mut report = BenchReport::new(revision.clone());
                plan.count_candidates(&registers, &mut report);
                let counted = counting::count(
                    &with_candidates(selection),
                    Tier::Quick,
                    &registers,
                    &mut report,
                    &|_| {},
                );
                reply(counted.map(|()| report))?;
            }
            Request::Check(name) => {
                let benchmark = named(&plan, &name)?;
                reply(plan.admit(&benchmark).and_then(|()| plan.vetted(&benchmark, one_sample).map(drop)))?;
            }
            Request::Prepare(name) => time(&mut plan, &name, &mut requests)?,
            Request::List(_) | Request::Time(_) => bail!("a request came out of turn"),
        }
    }
    Ok(())
}

/// Makes enough timed calls for their output to be checked.
fn one_sample(timer: &mut Timer) -> Result<Vec<f64>, Refusal> {
    let seconds = batch(timer, 1)?;
    Ok(vec![batch(timer, calls_in_batch(seconds))?])
}

fn listing(plan: &Plan, selection: &Selection) -> Listing {
    let timed = plan.benchmarks.iter().map(|own| (own.label.clone(), plan.targets[own.target].platform()));
    let counted = plan.counted_names().chain(counting::names(selection, Tier::Quick));
    Listing { timed: timed.collect(), counted: counted.collect(), notes: plan.notes.clone() }
}

fn named(plan: &Plan, name: &str) -> Result<Benchmark> {
    let found = plan.benchmarks.iter().find(|own| own.name == name);
    found.cloned().with_context(|| format!("there is no `{name}`"))
}

/// Answers a `Prepare`, and each `Time` that follows it.
fn time(
    plan: &mut Plan,
    name: &str,
    requests: &mut Peekable<impl Iterator<Item = Result<Request>>>,
) -> Result<()> {
    let benchmark = named(plan, name)?;
    let call = &plan.call(&benchmark);
    let mut timer = match plan.targets[benchmark.target].timer(benchmark.op, relocated(call)) {
        Ok(timer) => timer,
        Err(error) => return reply(Err::<(), _>(error)),
    };
    reply(benchmark.op.work(call))?;
    while let Some(Ok(Request::Time(calls))) = requests.next_if(|next| matches!(next, Ok(Request::Time(_)))) {
        reply(batch(&mut timer, calls))?;
    }
    Ok(())
}
