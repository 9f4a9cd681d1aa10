//! `dsconform emulate`

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use dsconform::Card;

/// Run any program with an emulated GPU, and check each kernel that it launches
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform emulate -- python my_script.py
  dsconform emulate --card a100 --estimate -- ./my_cuda_program

The exit code is 1 if a kernel faulted, 2 if the emulated GPU lacked something, and otherwise the program's own.")]
pub struct Emulate {
    /// The GPU to emulate: a100, h100, b200, rtx4090 or rtx5090
    #[arg(long, default_value = "h100")]
    card: Card,
    /// Seed of the order of warps
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// A TOML file of hazards to tolerate, each at one source line
    #[arg(long, value_name = "FILE")]
    waivers: Option<PathBuf>,
    /// Estimate the time of each launch on that GPU
    #[arg(long)]
    estimate: bool,
    /// Estimate from a sample of each launch's blocks, which is quick at any size but gives wrong results and no verdict
    #[arg(long)]
    sample: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[cfg(not(target_os = "linux"))]
impl Emulate {
    pub fn run(self, _as_json: bool) -> Result<ExitCode> {
        anyhow::bail!("the emulated GPU needs Linux")
    }
}

#[cfg(target_os = "linux")]
impl Emulate {
    /// Standard output is the program's, unless it is wanted for JSON.
    pub fn run(self, as_json: bool) -> Result<ExitCode> {
        use dsconform::Verdict;
        use dsconform_emulator::ChosenBlocks;
        use dsconform_runtime::{Settings, read_waivers, run_emulated};

        use super::output::{Answer, log, print_answer};

        let waivers = self.waivers.as_deref().map(read_waivers).transpose().map_err(anyhow::Error::msg)?;
        let settings = Settings {
            card: self.card,
            seed: self.seed,
            waivers: waivers.unwrap_or_default(),
            estimates: self.estimate,
            // A program's own cubins say how many registers they use.
            chosen_blocks: self.sample.then_some(ChosenBlocks::Sample { counts_registers: false }),
            ..Settings::default()
        };
        let mut command = std::process::Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        if as_json {
            command.stdout(std::io::stderr());
        }
        let (own_code, summary) = run_emulated(command, &settings)?;
        let (verdict, code) = match (&summary.faults[..], &summary.gaps[..]) {
            _ if self.sample => (Verdict::Inconclusive, 2),
            ([_, ..], _) => (Verdict::Fail, 1),
            (_, [_, ..]) => (Verdict::Inconclusive, 2),
            _ => (if own_code == 0 { Verdict::Pass } else { Verdict::Fail }, own_code),
        };
        if as_json {
            let mut answer = Answer::of(verdict, &summary)?;
            answer.json["format"] = "dsconform-emulation-1".into();
            answer.json["card"] = serde_json::json!(self.card);
            answer.json["exit_code"] = own_code.into();
            return Ok(if print_answer(&answer, true) == verdict { code } else { 2 }.into());
        }
        log(&format!("\nOn an emulated {}:\n{summary}", self.card.to_string().to_uppercase()));
        Ok(code.into())
    }
}
