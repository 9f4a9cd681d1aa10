//! Selects benchmarks. A benchmark's name is `CASE/BACKEND`.

use std::path::PathBuf;

use anyhow::{Error, Result, bail, ensure};
use dsconform_candidates::{Device, Manifest};
use dsconform_conformance::Backend;
use dsconform_reports::Filter;
use serde::{Deserialize, Serialize};

/// Filters and backends. The default is everything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    filters: Filter,
    backends: Vec<String>,
    #[serde(default)]
    candidates: Vec<PathBuf>,
    #[serde(default)]
    device: Option<Device>,
    #[serde(skip)]
    skips_peers: bool,
}

impl Selection {
    /// `filters` are regular expressions, or with `exact` whole names. An empty list of them, or of `backends`, allows all.
    pub fn new(filters: &[String], exact: bool, backends: &[Backend]) -> Result<Self> {
        if let Some(backend) = backends.iter().find(|own| matches!(own, Backend::Golden | Backend::Reference))
        {
            bail!(
                "{backend} has no benchmarks; the backends are cpu, gpu, emulator, torch, candle, ggml and candidate"
            );
        }
        let filters =
            if exact { Filter::exact(filters) } else { filters.to_vec().try_into().map_err(Error::msg)? };
        Ok(Self { filters, backends: backends.iter().map(ToString::to_string).collect(), ..Self::default() })
    }

    /// This selection with the candidates in these `files`. Other backends then run only if they are named.
    #[must_use]
    pub fn with_candidates(mut self, files: &[PathBuf], device: Option<Device>) -> Self {
        self.backends.extend((!files.is_empty()).then(|| Backend::Candidate.to_string()));
        Self { candidates: files.to_vec(), device, ..self }
    }

    pub(crate) fn candidate_files(&self) -> &[PathBuf] {
        &self.candidates
    }

    pub(crate) fn candidates(&self) -> Result<Vec<Manifest>> {
        let read = |file| Ok(self.device.into_iter().fold(Manifest::read(file)?, Manifest::on));
        self.candidates.iter().map(read).collect()
    }

    pub(crate) fn selects(&self, case: &str, backend: &str) -> bool {
        self.allows(backend) && self.filters.selects(&[&format!("{case}/{backend}")])
    }

    /// This selection without the peers, which are not gated.
    pub(crate) fn without_peers(&self) -> Self {
        Self { skips_peers: true, ..self.clone() }
    }

    pub(crate) fn allows(&self, backend: &str) -> bool {
        let is_peer = backend.parse().is_ok_and(Backend::is_peer);
        (self.backends.is_empty() || self.names(backend)) && !(self.skips_peers && is_peer)
    }

    pub(crate) fn names(&self, backend: &str) -> bool {
        self.backends.iter().any(|own| own == backend)
    }

    /// Each filter and each backend that was named must have one of these benchmarks.
    pub(crate) fn require_all_used(&self, names: &[String]) -> Result<()> {
        if let Some(filter) = self.filters.unused(names.iter()) {
            bail!("the filter `{filter}` selects no benchmark; `dsconform bench --list` names them");
        }
        for backend in &self.backends {
            let is_used = names.iter().any(|name| name.rsplit('/').next() == Some(backend));
            ensure!(is_used, "no benchmark is selected for the backend {backend}");
        }
        Ok(())
    }
}
