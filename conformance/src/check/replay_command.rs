//! Builds the command that runs one case again.

use std::path::Path;

use super::{CheckOptions, Entry};

/// `flag` and `path`, quoted for a shell if need be.
pub(super) fn path_flag(flag: &str, path: &Path) -> String {
    let text = path.display().to_string();
    match text.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character)) {
        true => format!("{flag} {text}"),
        false => format!("{flag} '{}'", text.replace('\'', r"'\''")),
    }
}

/// The command that runs `selector` with the options of this run. There is none for a kernel written as a Rust type.
pub(super) fn replay_command(selector: &str, entry: &Entry, options: &CheckOptions) -> Option<String> {
    let subject = match entry.candidate.map(|candidate| candidate.kernel.manifest()) {
        Some(manifest) => {
            let device = manifest.device().map(|device| format!(" --device {device}")).unwrap_or_default();
            path_flag("--candidate", manifest.path()?) + &device
        }
        None => format!("--backend {}", entry.backend),
    };
    let card = options.card.map(|card| format!(" --card {card}")).unwrap_or_default();
    Some(format!("dsconform check {selector} {subject} --seed {}{card}", options.seed))
}
