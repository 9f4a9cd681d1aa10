//! `dsconform bench`, `bench compare` and `bench history`.

mod compare;
mod criterion;
mod history;
mod options;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dsconform::{Tier, Verdict};
use dsconform_bench::{BenchOptions, History, Selection};
use dsconform_reports::{BenchReport, Record, Report, Untimed};
use serde_json::json;

use super::candidates::CandidateFlags;
use super::inputs::Inputs;
use super::output::{Answer, log, log_progress};
use super::results::{self, PendingReport};
use criterion::CriterionFlags;
use options::{HistoryFile, SelectionFlags, Threshold, Tools, target_folder};

/// Time the kernels, count the CUDA kernels' memory traffic, and compare with earlier runs
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Examples:
  dsconform bench
  dsconform bench '^mla/' --backend gpu --tier full --json > new.json
  dsconform bench --backend emulator --against main
  dsconform bench --candidate router.toml
  dsconform bench compare old.json new.json"
)]
pub struct Bench {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Run,
}

#[derive(clap::Subcommand)]
enum Command {
    Compare(compare::Compare),
    History(history::Show),
}

#[derive(clap::Args)]
struct Run {
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    candidates: CandidateFlags,
    /// Print the names of the selected benchmarks, and run none
    #[arg(long)]
    list: bool,
    /// quick, or full: longer samples and more rounds
    #[arg(long, default_value = "quick")]
    tier: Tier,
    /// Where to write the report, the history and criterion's baselines [default: in target and .dsconform]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    history: HistoryFile,
    /// Do not add this run to the history
    #[arg(long)]
    no_history: bool,
    /// Fail on a regression from this result file, or from this commit of the history
    #[arg(long, value_name = "OLD")]
    against: Option<String>,
    #[command(flatten)]
    threshold: Threshold,
    #[command(flatten)]
    tools: Tools,
    #[command(flatten)]
    criterion: CriterionFlags,
}

impl Bench {
    pub fn run(self) -> Result<Answer> {
        match self.command {
            Some(Command::Compare(compare)) => compare.run(),
            Some(Command::History(show)) => show.run(),
            None if self.run.list => {
                let names = dsconform_bench::list(&self.run.selection()?, self.run.tier)?;
                Ok(Answer::pass(names.join("\n"), json!({"benchmarks": names})))
            }
            None => self.run.run(),
        }
    }
}

impl Run {
    fn selection(&self) -> Result<Selection> {
        Ok(self.selection.selection()?.with_candidates(&self.candidates.files, self.candidates.device))
    }

    fn run(self) -> Result<Answer> {
        let folder = self.output.clone().unwrap_or_else(|| target_folder().join("dsconform"));
        let history_path = self.history.locate(self.output.as_deref())?;
        let inputs = Inputs::of(&self.candidates.files).and(&self.against);
        let spares_inputs = inputs.spare_file(&history_path).context("--history");
        let is_reported = self.criterion.measures() || self.against.is_some();
        let pending = PendingReport::open(is_reported.then_some(&*folder), inputs.and([&history_path]))?;
        spares_inputs?;
        let criterion_home = std::env::var_os("CRITERION_HOME").map(PathBuf::from);
        let options = BenchOptions {
            selection: self.selection()?,
            tier: self.tier,
            registers: self.tools.registers(),
            criterion_flags: self.criterion.arguments.clone(),
            criterion_home: criterion_home
                .unwrap_or_else(|| self.output.clone().unwrap_or_else(target_folder).join("criterion")),
        };
        // Mistakes in the input are reported before the long run starts.
        dsconform_bench::list(&options.selection, options.tier)?;
        let mut history = History::read_if_any(&history_path)?;
        history.damage.as_deref().inspect(|damage| log(damage));
        let old = self.against.as_deref().map(|name| compare::find_run(name, &history_path)).transpose()?;
        ensure!(old.is_none() || self.criterion.measures(), "--against needs a run that measures");
        results::make_folder(&folder)?;

        let mut run = dsconform_bench::run(&options, &log_progress)?;
        run.seconds = pending.seconds();
        if !self.criterion.measures() {
            return Ok(tried(&run));
        }
        let is_kept = !self.no_history && (run.has_figures() || !run.untimed.is_empty());
        let appended = is_kept.then(|| history.append(&run)).transpose();
        let mut answer = Answer::of(run.verdict, &run)?;
        let mut records = vec![Record::Bench(run.clone())];
        if let Some((old, label)) = old {
            let labels = [label, format!("this run ({})", run.revision)];
            let comparison =
                dsconform_bench::compare([&old, &run], labels, &options.selection, self.threshold.share)?;
            answer.verdict = answer.verdict.max(comparison.verdict);
            answer.text = format!("{}\n\n{comparison}", answer.text);
            answer.json["comparison"] = serde_json::to_value(&comparison)?;
            records.push(Record::Comparison(comparison));
        }
        history.runs.push(run);
        let problems = Vec::from_iter(appended.as_ref().err().map(|error| format!("{error:#}")));
        pending.write_report(&Report::new(records, problems).with_history(history.runs))?;
        appended.map(|_| answer)
    }
}

/// The answer of a run that criterion took no samples in.
fn tried(run: &BenchReport) -> Answer {
    let verdict = run.untimed.iter().map(|untimed| untimed.verdict).max().unwrap_or(Verdict::Pass);
    let line = |own: &Untimed| format!("{} on {} did not run: {}\n", own.name, own.backend, own.reason);
    let text = format!("{}{verdict}: nothing was recorded", String::from_iter(run.untimed.iter().map(line)));
    Answer { verdict, text, json: json!({"untimed": run.untimed}) }
}
