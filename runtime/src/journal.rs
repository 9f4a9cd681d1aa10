//! What happened on the emulated GPU, as lines of JSON that all of a program's processes append to.

use std::fs::File;
use std::io::Write;

use dsconform_emulator::{Counters, Fault, Hazards};
use dsconform_estimate::Estimate;
use serde::{Deserialize, Serialize};

/// A list of files, since one emulation can run within another.
pub const JOURNAL_VARIABLE: &str = "DSCONFORM_JOURNAL";

/// One line of the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[allow(missing_docs, reason = "the variants say it")]
pub enum Event {
    /// A kernel ran to its end. It still fails if one of its hazards does.
    Launch {
        kernel: String,
        blocks: usize,
        counters: Box<Counters>,
        estimate: Option<Box<Estimate>>,
        hazards: Hazards,
    },
    /// A kernel misbehaved.
    Fault { kernel: String, fault: Fault },
    /// Two streams, or a stream and the host, use the same memory in no order.
    Race { message: String },
    /// A launch that a GPU would refuse too. The program got the error.
    Refused { message: String },
    /// The chosen blocks of a launch cannot stand for it.
    OutOfReach { message: String },
    /// The program needs something that the emulated GPU lacks.
    Gap { message: String },
}

impl Event {
    /// A fault that cannot be recorded would be a pass, so that ends the process.
    pub(crate) fn record(&self) {
        let line = serde_json::to_string(self).expect("an event is plain data") + "\n";
        for path in std::env::var_os(JOURNAL_VARIABLE).iter().flat_map(std::env::split_paths) {
            let written =
                File::options().append(true).open(&path).and_then(|mut file| file.write_all(line.as_bytes()));
            if let Err(error) = written {
                eprintln!("dsconform: cannot write to {}: {error}", path.display());
                std::process::exit(2);
            }
        }
    }
}
