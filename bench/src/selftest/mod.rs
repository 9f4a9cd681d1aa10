//! `selftest` checks and times as much as fits in a few minutes on a GPU, the most useful first.
//!
//! Each step runs in a process of its own, so that the time limit can end it, and its findings are kept as they come.

mod checks;
mod finding;
mod plan;
mod probes;
mod process;
mod step;
mod target_times;
mod timings;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dsconform_kernels::device::{Device, GpuDevice};
use dsconform_reports::{SelftestReport, SelftestStep, Verdict};
use dsconform_tensor::write_atomically;

use crate::Log;
use finding::Finding;
use plan::Phase;
use process::Running;
pub(crate) use process::work;
pub(crate) use step::Step;

const POLL: Duration = Duration::from_millis(20);
/// Each step that runs beside others has a context, and at times tens of gigabytes, on the GPU.
const MOST_AT_ONCE: usize = 8;

/// What to test, where, and for how long.
#[derive(Clone, Debug)]
pub struct SelftestOptions {
    /// Gets `selftest.json` and `selftest.txt`, which are rewritten after each step.
    pub folder: PathBuf,
    /// Areas or operations; all if there are none.
    pub filters: Vec<String>,
    /// Steps that are still running after this are ended.
    pub time_limit: Duration,
    /// `Some(true)` insists on a GPU, and `Some(false)` on a rehearsal.
    pub on_gpu: Option<bool>,
}

/// The GPU that is tested.
struct Subject {
    description: String,
    is_hopper: bool,
}

/// The GPU, or why there is a rehearsal in its place.
fn subject(on_gpu: Option<bool>) -> Result<Result<Subject, String>> {
    if on_gpu == Some(false) {
        return Ok(Err("that was asked for".to_owned()));
    }
    let gpu = match GpuDevice::open() {
        Err(error) if on_gpu.is_none() => return Ok(Err(error.to_string())),
        opened => opened?,
    };
    let capability = gpu.compute_capability();
    let properties = gpu.properties();
    let release = gpu.monitor().and_then(|monitor| monitor.driver_release());
    let description = format!(
        "{} (sm_{capability}, {} SMs), driver {}for {}",
        gpu.name(),
        properties.multiprocessors,
        release.map(|release| release + " ").unwrap_or_default(),
        gpu.cuda_version()
    );
    Ok(Ok(Subject { description, is_hopper: properties.is_hopper }))
}

/// Tests the kernels and the emulator on the first GPU, or else rehearses that on the emulator. The steps run in
/// children, which are this program again: its `main` must call [`work_if_asked`](crate::work_if_asked).
pub fn selftest(options: &SelftestOptions, log: Log) -> Result<SelftestReport> {
    let start = Instant::now();
    dsconform_kernels::ptx::verify()?;
    let subject = subject(options.on_gpu)?;
    let phases = plan::phases(&options.filters, subject.as_ref().ok().map(|gpu| gpu.is_hopper))?;
    let mut report = SelftestReport::new(subject.map(|subject| subject.description));
    let waiting = |step: &Step| SelftestStep {
        name: step.to_string(),
        seconds: 0.0,
        unfinished: Some("it was not reached".to_owned()),
    };
    report.steps = phases.iter().flat_map(|phase| &phase.steps).map(waiting).collect();
    report.rehearsal.iter().for_each(|cause| log(&format!("Rehearsing on the emulator, because {cause}")));
    let mut run = Run { options, start, report, log };
    run.save()?;
    for phase in phases {
        run.phase(phase)?;
    }
    run.save()?;
    Ok(run.report)
}

struct Run<'a> {
    options: &'a SelftestOptions,
    start: Instant,
    report: SelftestReport,
    log: Log<'a>,
}

impl Run<'_> {
    fn save(&mut self) -> Result<()> {
        self.report.seconds = self.start.elapsed().as_secs_f64();
        self.report.conclude();
        let files = [
            ("selftest.json", serde_json::to_string_pretty(&self.report)?),
            ("selftest.txt", self.report.to_string()),
        ];
        files.into_iter().try_for_each(|(name, text)| {
            let path = self.options.folder.join(name);
            write_atomically(&path, (text + "\n").as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))
        })
    }

    fn phase(&mut self, Phase { steps, ends_at }: Phase) -> Result<()> {
        let deadline = self.start + self.options.time_limit.mul_f64(ends_at);
        let at_once = rayon::current_num_threads().min(MOST_AT_ONCE);
        let is_crowded = at_once.min(steps.len()) > 1;
        let short_of_memory = self.run_steps(steps, at_once, deadline)?;
        // The steps that ran beside them may have held the memory, so they are tried again one at a time.
        self.run_steps(Vec::from_iter(short_of_memory.into_iter().filter(|_| is_crowded)), 1, deadline)
            .map(drop)
    }

    /// Gives the steps that ran out of the GPU's memory.
    fn run_steps(&mut self, steps: Vec<Step>, at_once: usize, deadline: Instant) -> Result<Vec<Step>> {
        let mut waiting = VecDeque::from(steps);
        let mut running = Vec::new();
        let mut short_of_memory = Vec::new();
        loop {
            let is_late = Instant::now() >= deadline;
            while !is_late
                && running.len() < at_once
                && let Some(step) = waiting.pop_front()
            {
                running.push(Running::start(step.knowing(&self.report))?);
            }
            if running.is_empty() {
                return Ok(short_of_memory);
            }
            std::thread::sleep(POLL);
            for ended in Vec::from_iter(running.extract_if(.., |own| own.has_ended() || is_late)) {
                let step = ended.step.clone();
                let seconds = ended.start.elapsed().as_secs_f64();
                let (findings, unfinished) = ended.finish()?;
                short_of_memory.extend(findings.iter().any(Finding::lacked_memory).then(|| step.clone()));
                self.record(SelftestStep { name: step.to_string(), seconds, unfinished }, findings);
                self.save()?;
            }
        }
    }

    fn record(&mut self, step: SelftestStep, findings: Vec<Finding>) {
        let verdict = findings.iter().map(Finding::verdict).max().unwrap_or(Verdict::Pass);
        let outcome = step.unfinished.clone().unwrap_or(verdict.to_string());
        (self.log)(&format!("[{:3.0} s] {}: {outcome}", self.start.elapsed().as_secs_f64(), step.name));
        let report = &mut self.report;
        for finding in findings {
            match finding {
                Finding::Check(check) => {
                    // A step that is run again replaces what it found.
                    report.kernels.retain(|own| {
                        [&own.op, &own.architecture, &own.tier, &own.backend]
                            != [&check.op, &check.architecture, &check.tier, &check.backend]
                    });
                    report.kernels.push(check);
                }
                Finding::Distance(distance) => {
                    report.distances.retain(|own| own.op != distance.op);
                    report.distances.push(distance);
                }
                // In a rehearsal the emulator was only compared with itself.
                Finding::Probe(probe) if report.rehearsal.is_some() && probe.contradictions == 0 => {}
                Finding::Probe(probe) => report.probes.push(probe),
                Finding::Timing(timing) => report.timings.push(*timing),
                Finding::Untimed(untimed) => report.untimed.push(untimed),
            }
        }
        report.kernels.sort_by_key(|own| (own.op.clone(), own.architecture.clone()));
        // A second try that was cut short leaves the findings of the first.
        let is_open = |own: &&mut SelftestStep| own.name == step.name && own.unfinished.is_some();
        if let Some(own) = report.steps.iter_mut().find(is_open) {
            *own = step;
        }
    }
}
