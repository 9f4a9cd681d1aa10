//! The kernels that ran, and what went wrong.

use std::fmt;
use std::io::{self, BufRead};

use dsconform_emulator::{Counters, FaultKind, Hazards, Waiver};
use dsconform_estimate::Estimate;
use serde::Serialize;

use crate::Event;

const NAME_WIDTH: usize = 56;
/// An autotuner or a parametrised test can repeat one fault many times.
const MOST_SHOWN: usize = 10;

/// The totals of one kernel.
#[derive(Debug, Serialize)]
pub struct KernelTotals {
    name: String,
    launches: u64,
    counters: Counters,
}

/// The estimated time of one launch.
#[derive(Debug, Serialize)]
pub struct LaunchEstimate {
    kernel: String,
    #[serde(flatten)]
    estimate: Estimate,
}

/// What a journal comes to.
#[derive(Debug, Default, Serialize)]
pub struct Summary {
    /// In the order of their first launch.
    pub kernels: Vec<KernelTotals>,
    /// In the order of the launches, if they were asked for.
    pub estimates: Vec<LaunchEstimate>,
    /// What kernels did wrong.
    pub faults: Vec<String>,
    /// What the emulated GPU lacked.
    pub gaps: Vec<String>,
    /// The launches that a GPU would refuse too.
    pub refused: Vec<String>,
    /// What became of each waiver, and the notices.
    pub remarks: Vec<String>,
}

impl Summary {
    /// Reads the lines of a journal.
    pub fn read(journal: impl BufRead, waivers: &[Waiver]) -> io::Result<Self> {
        let mut summary = Self::default();
        let mut hazards = Hazards::default();
        for line in journal.lines() {
            summary.add(serde_json::from_str(&line?)?, &mut hazards);
        }
        summary.faults.extend(hazards.failing.iter().map(ToString::to_string));
        summary.remarks = hazards.remarks(waivers);
        Ok(summary)
    }

    fn add(&mut self, event: Event, all_hazards: &mut Hazards) {
        let (list, text) = match event {
            Event::Launch { kernel, counters, estimate, hazards, .. } => {
                self.estimates
                    .extend(estimate.map(|own| LaunchEstimate { kernel: kernel.clone(), estimate: *own }));
                all_hazards.merge(hazards);
                return self.count(kernel, &counters);
            }
            // It may be only long, or wait for a block that the emulator runs later.
            Event::Fault { kernel, fault } if fault.kind == FaultKind::StepLimit => {
                (&mut self.gaps, format!("`{kernel}` did not end on the emulator: {fault}"))
            }
            Event::Fault { kernel, fault } => (&mut self.faults, format!("`{kernel}`: {fault}")),
            Event::Race { message } => (&mut self.faults, format!("{}: {message}", FaultKind::Race)),
            Event::Refused { message } => (&mut self.refused, message),
            Event::Gap { message } | Event::OutOfReach { message } => (&mut self.gaps, message),
        };
        if !list.contains(&text) {
            list.push(text);
        }
    }

    fn count(&mut self, name: String, counters: &Counters) {
        let index = self.kernels.iter().position(|kernel| kernel.name == name).unwrap_or_else(|| {
            self.kernels.push(KernelTotals { name, launches: 0, counters: Counters::default() });
            self.kernels.len() - 1
        });
        let totals = &mut self.kernels[index];
        totals.launches += 1;
        totals.counters += counters;
        // Each launch has buffers of its own.
        totals.counters.sectors_read_by_buffer.clear();
        totals.counters.bytes_written_by_buffer.clear();
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headings = [
            "launches",
            "warp instructions",
            "tensor FLOPs",
            "bytes read",
            "bytes written",
            "bank conflicts",
        ];
        let longest = self.kernels.iter().map(|kernel| kernel.name.chars().count()).max();
        let width = longest.unwrap_or(0).clamp("kernel".len(), NAME_WIDTH);
        match longest {
            Some(_) => write!(formatter, "{:width$}  {}", "kernel", headings.join("  "))?,
            None => write!(formatter, "No kernel ran to its end.")?,
        }
        for KernelTotals { name, launches, counters } in &self.kernels {
            write!(formatter, "\n{name:width$.width$}")?;
            let counts = [
                *launches,
                counters.warp_instructions,
                counters.tensor_core_flops,
                counters.global_bytes_read,
                counters.global_bytes_written,
                counters.shared_bank_conflicts,
            ];
            for (heading, count) in headings.iter().zip(counts) {
                write!(formatter, "  {count:>0$}", heading.len())?;
            }
        }
        for KernelTotals { name, .. } in &self.kernels {
            let own = self.estimates.iter().filter(|own| own.kernel == *name).map(|own| &own.estimate);
            if let Some(longest) = own.max_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
                write!(formatter, "\n{name:.width$}, its longest launch: {longest}")?;
            }
        }
        self.remarks.iter().try_for_each(|remark| write!(formatter, "\n{remark}"))?;
        for (word, list) in [("refused", &self.refused), ("inconclusive", &self.gaps), ("fail", &self.faults)]
        {
            list.iter().take(MOST_SHOWN).try_for_each(|text| write!(formatter, "\n{word}: {text}"))?;
            if list.len() > MOST_SHOWN {
                write!(formatter, "\n{word}: and {} more", list.len() - MOST_SHOWN)?;
            }
        }
        Ok(())
    }
}
