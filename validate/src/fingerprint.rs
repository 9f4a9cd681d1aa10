//! Short names for what a job is about, by which its parts are matched.

use sha2::{Digest, Sha256};

/// The same on every machine.
pub fn fingerprint(subject: &impl serde::Serialize) -> anyhow::Result<String> {
    let hash = Sha256::digest(serde_json::to_vec(subject)?);
    Ok(format!("{:016x}", u64::from_be_bytes(hash[..8].try_into()?)))
}
