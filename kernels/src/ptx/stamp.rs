//! The comment at the top of a PTX file, which ties it to what it was built from.

use sha2::{Digest, Sha256};

use super::nvrtc::{self, File};

/// Changes whenever the stamp's form, or what `build` does to NVRTC's output, changes.
const FORMAT: &str = "dsconform-ptx-1";

/// Lengths are hashed too, so that text cannot move from one part to the next unseen.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn inputs_stamp(source: File, headers: &[File]) -> String {
    let files = [&source].into_iter().chain(headers).flat_map(|&(name, text)| [name, text]);
    let hash = digest([nvrtc::VERSION].into_iter().chain(nvrtc::options(source.0)).chain(files));
    format!(
        "// {FORMAT}: generated from {} by `dsconform ptx build`. Do not edit.\n// inputs: {hash}\n",
        source.0
    )
}

fn body_stamp(body: &str) -> String {
    format!("// body: {}", digest([body]))
}

/// `body` under its stamp.
pub(super) fn apply(body: &str, source: File, headers: &[File]) -> String {
    format!("{}{}\n{body}", inputs_stamp(source, headers), body_stamp(body))
}

/// Says what is wrong with `ptx`, unless it was built from these files and not changed since.
pub(super) fn check(ptx: &str, source: File, headers: &[File]) -> Result<(), &'static str> {
    let rest = ptx.strip_prefix(&inputs_stamp(source, headers)).ok_or("was built from other sources")?;
    match rest.split_once('\n') {
        Some((stamp, body)) if stamp == body_stamp(body) => Ok(()),
        _ => Err("was changed after it was built"),
    }
}
