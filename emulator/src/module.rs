//! A parsed PTX file.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::decode::decode;
use crate::kernel::Kernel;
use crate::syntax::{self, Function, Source};
use crate::{Card, LaunchError, ParseError};

/// A parsed PTX file. Each entry is decoded when it is first needed, and only once.
pub struct Module {
    /// Tells modules apart, so that each has its own variables on a device.
    pub(crate) id: u64,
    pub(crate) source: Source,
    /// One for each function.
    kernels: Vec<OnceLock<Result<Kernel, LaunchError>>>,
}

impl Module {
    /// Parses PTX text. An instruction that the emulator lacks is no error until its entry is needed.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let source = syntax::parse(text)?;
        let kernels = source.functions.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), source, kernels })
    }

    /// The names of the kernels.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.source.functions.iter().filter(|function| function.is_entry).map(|entry| entry.name.as_str())
    }

    /// Checks, without running anything, that the emulator has the target and every entry's instructions.
    pub fn check(&self) -> Result<(), LaunchError> {
        self.card(None)?;
        self.entries().try_for_each(|entry| self.check_entry(entry))
    }

    /// Checks that the emulator has the instructions of `entry`.
    pub fn check_entry(&self, entry: &str) -> Result<(), LaunchError> {
        self.kernel(entry).map(drop)
    }

    /// The card that runs this module: the one asked for, or else the oldest that can.
    pub(crate) fn card(&self, asked: Option<Card>) -> Result<Card, LaunchError> {
        let target = &self.source.target;
        let oldest = match target.strip_prefix("sm_").map(|version| (version, version.parse::<u32>())) {
            Some((_, Ok(..=80))) => Card::A100,
            Some((_, Ok(81..=90)) | ("90a", _)) => Card::H100,
            _ => {
                return Err(LaunchError::Invalid(format!(
                    "the emulator lacks the target {target}; its newest is sm_90a"
                )));
            }
        };
        match asked {
            Some(card) if card < oldest => {
                Err(LaunchError::Invalid(format!("an {card} cannot run PTX for {target}")))
            }
            _ => Ok(asked.unwrap_or(oldest)),
        }
    }

    pub(crate) fn kernel(&self, entry: &str) -> Result<(&Function, &Kernel), LaunchError> {
        let mut functions = self.source.functions.iter().zip(&self.kernels);
        let Some((function, kernel)) =
            functions.find(|(function, _)| function.is_entry && function.name == entry)
        else {
            let known: Vec<_> = self.entries().collect();
            return Err(LaunchError::Invalid(format!("the PTX has no entry `{entry}`, only {known:?}")));
        };
        Ok((function, kernel.get_or_init(|| decode(&self.source, function)).as_ref().map_err(Clone::clone)?))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Module({}, {:?})", self.source.target, self.entries().collect::<Vec<_>>())
    }
}
