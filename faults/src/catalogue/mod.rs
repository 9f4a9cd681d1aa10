//! The faults, by block. If two explain a failure equally well, the earlier one is named first.

mod attention;
mod compression;
mod drafts;
mod edits;
mod engram;
mod experts;
mod formats;
mod hyper;
mod indexer;
mod norms;
mod rope;
mod routing;
mod sharing;
mod splits;

use anyhow::{Context, Result};

use crate::Fault;

const GROUPS: &[&[Fault]] = &[
    rope::FAULTS,
    attention::FAULTS,
    splits::FAULTS,
    experts::FAULTS,
    routing::FAULTS,
    norms::FAULTS,
    formats::FAULTS,
    indexer::FAULTS,
    hyper::FAULTS,
    compression::FAULTS,
    sharing::FAULTS,
    engram::FAULTS,
    drafts::FAULTS,
];

impl Fault {
    /// Every known fault.
    pub fn all() -> impl Iterator<Item = &'static Self> + Clone {
        GROUPS.iter().copied().flatten()
    }

    /// The fault called `id`.
    pub fn named(id: &str) -> Result<&'static Self> {
        Self::all().find(|fault| fault.id == id).with_context(|| format!("there is no known fault `{id}`"))
    }
}
