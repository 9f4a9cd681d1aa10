//! Hazards: broken rules after which the emulator still knows every value, so that the launch can go on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::location::Location;

/// A failure names this many hazards, and counts the rest.
const MOST_NAMED: usize = 4;

/// The hazards, under the names that waivers use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HazardKind {
    /// A bulk copy or a `wgmma` follows an ordinary write with no proxy fence between them.
    MissingProxyFence,
    /// A warp's first `wgmma` has no `wgmma.fence` before it.
    MissingWgmmaFence,
    /// A block exits while asynchronous work may still use its shared memory.
    ExitDuringCopy,
    /// The same, where that work is a committed bulk store to global memory. This is a notice, and never fails.
    ExitDuringStore,
    /// A block uses the shared memory of another that may not have started.
    PeerNotStarted,
    /// A block uses the shared memory of another that may have exited.
    PeerExited,
    /// An mbarrier may complete its next phase before a warp has seen the one that it waits for.
    MissedPhase,
    /// A read of bytes that nothing wrote. It is a fault unless it is waived, and then it reads poison.
    UninitializedRead,
}

impl fmt::Display for HazardKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The first occurrence of one kind of hazard at one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hazard {
    /// Its name.
    pub kind: HazardKind,
    /// What happened, with the block, the thread, the instruction and the memory involved.
    pub message: String,
    /// The instruction that a waiver has to name.
    pub location: Location,
}

impl fmt::Display for Hazard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.kind == HazardKind::UninitializedRead { "uninitialized" } else { "race" };
        write!(formatter, "{family}: {} (the hazard `{}`)", self.message, self.kind)
    }
}

/// Accepts one kind of hazard at one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "StoredWaiver", into = "StoredWaiver")]
pub struct Waiver {
    hazard: HazardKind,
    /// The end of a source file's path, or `None` for the PTX.
    file: Option<String>,
    line: u32,
    reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredWaiver {
    hazard: HazardKind,
    /// `FILE:LINE`, or `ptx:LINE`.
    at: String,
    reason: String,
}

impl TryFrom<StoredWaiver> for Waiver {
    type Error = String;

    fn try_from(StoredWaiver { hazard, at, reason }: StoredWaiver) -> Result<Self, String> {
        let parts = at.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse::<u32>().ok()?)));
        let Some((file, line)) = parts.filter(|&(file, line)| !file.is_empty() && line > 0) else {
            return Err(format!(
                "a waiver's `at` is one line, as `kernel.cu:42` or `ptx:42`, and not {at:?}"
            ));
        };
        let reason = Vec::from_iter(reason.split_whitespace()).join(" ");
        if reason.is_empty() {
            return Err(format!("the waiver of `{hazard}` at {at:?} needs a `reason`"));
        }
        Ok(Self { hazard, file: (file != "ptx").then(|| file.to_owned()), line, reason })
    }
}

impl From<Waiver> for StoredWaiver {
    fn from(waiver: Waiver) -> Self {
        Self { hazard: waiver.hazard, at: waiver.at(), reason: waiver.reason }
    }
}

impl Waiver {
    fn at(&self) -> String {
        format!("{}:{}", self.file.as_deref().unwrap_or("ptx"), self.line)
    }

    /// PTX lines move with every compilation, so they count only where there is no source line.
    pub(crate) fn covers(&self, kind: HazardKind, location: &Location) -> bool {
        let is_there = match &self.file {
            Some(file) => {
                location.source.iter().any(|own| own.line == self.line && ends_with(&own.file, file))
            }
            None => location.source.is_empty() && location.ptx_line == self.line,
        };
        kind == self.hazard && is_there
    }
}

/// Whether `end` is the last components of `path`.
fn ends_with(path: &str, end: &str) -> bool {
    let [mut path, end] =
        [path, end].map(|own| own.rsplit(['/', '\\']).filter(|part| !matches!(*part, "" | ".")));
    let mut end = end.peekable();
    end.peek().is_some() && end.all(|part| path.next() == Some(part))
}

/// The hazards of any number of launches, with one of each kind for each line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hazards {
    /// Those that fail the kernel.
    pub failing: Vec<Hazard>,
    /// Notices, and those that a waiver covers.
    pub tolerated: Vec<Hazard>,
}

fn add_once(known: &mut Vec<Hazard>, new: Hazard) {
    if !known.iter().any(|old| old.kind == new.kind && old.location.is_same_line(&new.location)) {
        known.push(new);
    }
}

impl Hazards {
    pub(crate) fn add(&mut self, hazard: Hazard, waivers: &[Waiver]) {
        let is_tolerated = hazard.kind == HazardKind::ExitDuringStore
            || waivers.iter().any(|waiver| waiver.covers(hazard.kind, &hazard.location));
        add_once(if is_tolerated { &mut self.tolerated } else { &mut self.failing }, hazard);
    }

    /// Adds those of later launches.
    pub fn merge(&mut self, later: Self) {
        later.failing.into_iter().for_each(|hazard| add_once(&mut self.failing, hazard));
        later.tolerated.into_iter().for_each(|hazard| add_once(&mut self.tolerated, hazard));
    }

    /// Why the kernel fails, if it does, with a line for each hazard.
    pub fn failure(&self) -> Option<String> {
        (!self.failing.is_empty()).then(|| in_lines(&self.failing))
    }

    /// The sentences that a report owes its reader: one for each of `waivers`, used or not, and one for each notice.
    pub fn remarks(&self, waivers: &[Waiver]) -> Vec<String> {
        let covers = |waiver: &Waiver, hazard: &Hazard| waiver.covers(hazard.kind, &hazard.location);
        let of_waiver = |waiver: &Waiver| {
            let Waiver { hazard, reason, .. } = waiver;
            let at = waiver.at();
            match self.tolerated.iter().any(|own| covers(waiver, own)) {
                true => format!("The hazard `{hazard}` at {at} occurred, and is waived: {reason}"),
                false => format!("The waiver of `{hazard}` at {at} matched nothing."),
            }
        };
        let notices = self.tolerated.iter().filter(|own| !waivers.iter().any(|waiver| covers(waiver, own)));
        let of_notice = |Hazard { kind, location, .. }: &Hazard| {
            format!(
                "A block exits without waiting for its bulk store at {location} (`{kind}`). CUTLASS and DeepGEMM do the \
                 same, but the PTX manual does not promise that it works."
            )
        };
        let mut notices = Vec::from_iter(notices.map(of_notice));
        notices.sort();
        notices.dedup();
        waivers.iter().map(of_waiver).chain(notices).collect()
    }
}

/// A line for each of the first few `hazards`.
pub(crate) fn in_lines(hazards: &[Hazard]) -> String {
    let mut lines = Vec::from_iter(hazards.iter().take(MOST_NAMED).map(Hazard::to_string));
    if hazards.len() > MOST_NAMED {
        lines.push(format!("and hazards at {} more lines", hazards.len() - MOST_NAMED));
    }
    lines.join("\n")
}
