//! Short names for what a job is about, by which its parts are matched.

use dsconform_golden::TraceFile;
use sha2::{Digest, Sha256};

use crate::tokens::Tokens;

/// The rows of a stage that are read at a time.
const BATCH: usize = 256;

/// The same on every machine.
pub fn fingerprint(subject: &impl serde::Serialize) -> anyhow::Result<String> {
    let hash = Sha256::digest(serde_json::to_vec(subject)?);
    Ok(format!("{:016x}", u64::from_be_bytes(hash[..8].try_into()?)))
}

/// Tells runs of an engine apart, so that the parts of one run cannot vouch for another.
pub(crate) fn trace_fingerprint(file: &TraceFile) -> anyhow::Result<String> {
    let mut hash = Sha256::new();
    for (name, stored) in &file.stages {
        let count = stored.shape.first().copied().unwrap_or(0);
        hash.update(name);
        if stored.shape.len() <= 1 {
            hash.update(file.read(name, None)?.to_bytes());
            continue;
        }
        for rows in Vec::from_iter(0..count).chunks(BATCH) {
            hash.update(file.read(name, Some(rows))?.to_bytes());
        }
    }
    // The notes of an imported dump may name its folder.
    let metadata = Vec::from_iter(file.trace.metadata.iter().filter(|(key, _)| *key != "notes"));
    let Tokens { ids, places, .. } = Tokens::of(&file.trace);
    fingerprint(&(hash.finalize().to_vec(), metadata, file.sketches.len(), ids, places))
}
