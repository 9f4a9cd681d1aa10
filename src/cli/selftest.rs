//! `dsconform selftest`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use dsconform::Device;
use dsconform_bench::{SelftestOptions, selftest};

use super::output::{Answer, log_progress};
use super::results::make_folder;

/// Check and time every CUDA kernel on this GPU, and compare the emulator with it. Without a GPU, do a dry run on the emulator
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform selftest -o selftest
  dsconform selftest mla/decode hc -o selftest --device gpu --seconds 120")]
pub struct Selftest {
    /// An area (`mla`), an op (`hc/pre`), or `laws` [default: all]
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Where to write selftest.json and selftest.txt, after each step
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The time limit, in seconds
    #[arg(long, value_name = "N", default_value_t = 470, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// gpu to insist on a GPU, or emulator for a dry run [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
}

impl Selftest {
    pub fn run(self) -> Result<Answer> {
        // An error must not leave an earlier pass in place. A folder that cannot be changed is reported below.
        for name in ["selftest.json", "selftest.txt"] {
            let _ = std::fs::remove_file(self.output.join(name));
        }
        ensure!(self.device != Some(Device::Cpu), "a self-test runs on the gpu or on the emulator");
        make_folder(&self.output)?;
        let options = SelftestOptions {
            folder: self.output,
            filters: self.filters,
            time_limit: Duration::from_secs(self.seconds.into()),
            on_gpu: self.device.map(|device| device == Device::Gpu),
        };
        let report = selftest(&options, &log_progress)?;
        Answer::of(report.verdict, &report)
    }
}
