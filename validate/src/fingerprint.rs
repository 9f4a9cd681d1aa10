//! Short names for what a job is about, by which its parts are matched.

use dsconform_golden::TraceFile;
use sha2::{Digest, Sha256};

/// The same on every machine.
pub fn fingerprint(subject: &impl serde::Serialize) -> anyhow::Result<String> {
    let hash = Sha256::digest(serde_json::to_vec(subject)?);
    Ok(format!("{:016x}", u64::from_be_bytes(hash[..8].try_into()?)))
}

/// Tells runs of an engine apart by the last row of each stage, so that the parts of one run cannot vouch for another.
pub(crate) fn trace_fingerprint(file: &TraceFile) -> anyhow::Result<String> {
    let of_stage = |name: &String| {
        let last = file.stages[name].shape.first().and_then(|rows| rows.checked_sub(1));
        let row = last.map(|last| file.read(name, Some(&[last]))).transpose()?;
        fingerprint(&(name, row.map(|row| row.to_bytes())))
    };
    fingerprint(&file.stages.keys().map(of_stage).collect::<anyhow::Result<Vec<_>>>()?)
}
