//! `dsconform ptx build`, `ptx run`, `ptx mutate` and `ptx table`.

use std::path::PathBuf;

use anyhow::Result;
use dsconform::{Card, Verdict};
use dsconform_conformance::{MutationOptions, kernel_table, try_mutants};
use dsconform_emulator::{LaunchFile, Options, Outcome};
use dsconform_kernels::device::show_printed;
use dsconform_kernels::ptx::{Assembler, BuildOptions, build, count_registers};
use dsconform_tensor::TensorFile;
use serde_json::json;

use super::inputs::Inputs;
use super::output::{Answer, show_progress};

#[derive(clap::Subcommand)]
pub enum Ptx {
    Build(Build),
    Run(Run),
    Mutate(Mutate),
    Table(Table),
}

impl Ptx {
    pub fn run(self) -> Result<Answer> {
        match self {
            Self::Build(build) => build.run(),
            Self::Run(run) => run.run(),
            Self::Mutate(mutate) => mutate.run(),
            Self::Table(table) => table.run(),
        }
    }
}

/// Compile kernels/cuda to kernels/ptx with the pinned NVRTC; needs no GPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform ptx build
  dsconform ptx build --check")]
pub struct Build {
    /// A folder with the pinned NVRTC [default: installed with pip into the user's cache]
    #[arg(long, value_name = "DIR")]
    nvrtc: Option<PathBuf>,
    /// Write nothing, and fail if the committed PTX differs
    #[arg(long)]
    check: bool,
}

impl Build {
    fn run(self) -> Result<Answer> {
        let report = build(&BuildOptions { nvrtc: self.nvrtc, kernels_dir: None, check_only: self.check })?;
        let verb = if self.check { "differs" } else { "written" };
        let mut lines =
            Vec::from_iter(report.changed.iter().map(|path| format!("{verb}: {}", path.display())));
        lines.push(format!("{} up to date", report.unchanged.len()));
        let texts = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
        Ok(Answer {
            verdict: if self.check && !report.changed.is_empty() { Verdict::Fail } else { Verdict::Pass },
            text: lines.join("\n"),
            json: json!({"changed": texts(&report.changed), "unchanged": texts(&report.unchanged)}),
        })
    }
}

/// Run one kernel launch on the emulator, with its sanitizers
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  dsconform ptx run launch.json --inputs in.safetensors -o out.safetensors"
)]
pub struct Run {
    /// The PTX file, kernel name, grid, block and arguments
    #[arg(value_name = "LAUNCH.json")]
    launch: PathBuf,
    /// The input tensors that the launch names
    #[arg(long, value_name = "IN.safetensors")]
    inputs: Option<PathBuf>,
    /// Where to write the outputs; they are written after a hazard, but not after a fault
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: Option<PathBuf>,
    /// The GPU that the emulator imitates: a100, h100, b200, rtx4090 or rtx5090 [default: the PTX's target]
    #[arg(long)]
    card: Option<Card>,
    /// Seed of the warp order
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Have ptxas count the registers, which may limit the occupancy in the estimate
    #[arg(long)]
    registers: bool,
}

impl Run {
    fn run(self) -> Result<Answer> {
        let launch = LaunchFile::read(&self.launch)?;
        let read = Inputs::of([&*self.launch, launch.ptx_path()]).and(&self.inputs);
        self.output.iter().try_for_each(|output| read.spare_file(output))?;
        let inputs = self.inputs.as_deref().map(TensorFile::read).transpose()?.unwrap_or_default();
        let name = launch.ptx_path().display().to_string();
        launch.ask_for_registers(self.registers, self.card, |ptx, card| count_registers(&name, ptx, card));
        let outcome = launch.run(
            &inputs,
            Options { card: self.card, seed: self.seed, keeps_trace: true, ..Options::default() },
        )?;
        let Outcome { outputs, counters, fault, hazards, remarks, trace, printed } = outcome;
        let estimate = trace.as_ref().map(dsconform_estimate::estimate);
        show_printed(&printed);
        let json = json!({"fault": fault, "hazards": hazards, "remarks": remarks, "counters": counters, "estimate": estimate});
        let mut lines = Vec::new();
        if fault.is_none() {
            lines.extend(outputs.tensors.iter().map(|(name, tensor)| format!("{name}: {tensor:?}")));
            if let Some(path) = &self.output {
                outputs.write(path)?;
                lines.push(format!("written to {}", path.display()));
            }
        }
        lines.extend(estimate.map(|estimate| estimate.to_string()));
        lines.extend(remarks);
        let failures =
            Vec::from_iter(fault.map(|fault| fault.to_string()).into_iter().chain(hazards.failure()));
        let verdict = if failures.is_empty() { Verdict::Pass } else { Verdict::Fail };
        lines.push(match verdict {
            Verdict::Pass => format!("pass: no fault in {} warp instructions", counters.warp_instructions),
            _ => format!("FAIL: {}", failures.join("\n")),
        });
        Ok(Answer { verdict, text: lines.join("\n"), json })
    }
}

/// Mutate single PTX instructions of the kernels, and count how many mutants the cases catch
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform ptx mutate
  dsconform ptx mutate mla_decode --count 200 --seed 3")]
pub struct Mutate {
    /// A file of kernels/ptx without its extension, or a mutant's id
    #[arg(value_name = "MODULE|ID")]
    filters: Vec<String>,
    /// Mutants to sample from each file
    #[arg(long, value_name = "N", default_value_t = 50)]
    count: usize,
    /// Seed of the sample, the inputs and the warp order
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl Mutate {
    fn run(self) -> Result<Answer> {
        let Self { filters, count, seed } = self;
        let report = try_mutants(&MutationOptions { filters, count, seed }, &show_progress)?;
        Answer::of(report.verdict, &report)
    }
}

/// Print each CUDA kernel's registers, spills, traffic and bank conflicts, and fail if one is past its limit
#[derive(clap::Args)]
#[command(after_help = "Example:\n  dsconform ptx table > docs/kernel-table.md")]
pub struct Table {
    /// A folder with the pinned ptxas and nvdisasm [default: installed with pip into the user's cache]
    #[arg(long, value_name = "DIR")]
    tools: Option<PathBuf>,
}

impl Table {
    fn run(self) -> Result<Answer> {
        let table = kernel_table(&Assembler::new(self.tools.as_deref())?, &show_progress)?;
        Answer::of(table.verdict, &table)
    }
}
