//! Which benchmarks are meant. A benchmark's name is `CASE/BACKEND`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use dsconform_candidates::{Device, Manifest};
use dsconform_conformance::Backend;
use regex::Regex;
use serde::{Deserialize, Serialize};

/// Filters and backends. The default is everything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// Regular expressions, as in criterion.
    filters: Vec<String>,
    backends: Vec<String>,
    #[serde(default)]
    candidates: Vec<PathBuf>,
    #[serde(default)]
    device: Option<Device>,
    #[serde(skip)]
    skips_peers: bool,
}

/// Says whether a case on a backend is selected.
pub(crate) type Selects<'a> = Box<dyn Fn(&str, &str) -> bool + 'a>;

fn compiled(filter: &str) -> Result<Regex> {
    Regex::new(filter).with_context(|| format!("the filter `{filter}` is not a regular expression"))
}

impl Selection {
    /// What any of `filters` matches, or with `exact` is, on any of `backends`. An empty list allows all.
    pub fn new(filters: &[String], exact: bool, backends: &[Backend]) -> Result<Self> {
        if let Some(backend) = backends.iter().find(|own| matches!(own, Backend::Golden | Backend::Reference))
        {
            bail!(
                "{backend} has no benchmarks; the backends are cpu, gpu, emulator, torch, candle and candidate"
            );
        }
        let pattern =
            |filter: &String| if exact { format!("^{}$", regex::escape(filter)) } else { filter.clone() };
        let backends = backends.iter().map(ToString::to_string).collect();
        let selection = Self { filters: filters.iter().map(pattern).collect(), backends, ..Self::default() };
        drop(selection.selects()?);
        Ok(selection)
    }

    /// The same with the candidates in these `files`. Other backends then run only if they are named.
    #[must_use]
    pub fn with_candidates(mut self, files: &[PathBuf], device: Option<Device>) -> Self {
        self.backends.extend((!files.is_empty()).then(|| Backend::Candidate.to_string()));
        Self { candidates: files.to_vec(), device, ..self }
    }

    pub(crate) fn candidate_files(&self) -> &[PathBuf] {
        &self.candidates
    }

    pub(crate) fn candidates(&self) -> Result<Vec<Manifest>> {
        self.candidates
            .iter()
            .map(|file| Ok(self.device.into_iter().fold(Manifest::read(file)?, Manifest::on)))
            .collect()
    }

    pub(crate) fn selects(&self) -> Result<Selects<'_>> {
        let patterns = self.filters.iter().map(|filter| compiled(filter)).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(move |case, backend| {
            let name = format!("{case}/{backend}");
            self.allows(backend)
                && (patterns.is_empty() || patterns.iter().any(|pattern| pattern.is_match(&name)))
        }))
    }

    /// The same without other libraries, which are not gated.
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
        for filter in &self.filters {
            let pattern = compiled(filter)?;
            let is_used = names.iter().any(|name| pattern.is_match(name));
            ensure!(
                is_used,
                "the filter `{filter}` selects no benchmark; `dsconform bench --list` names them"
            );
        }
        for backend in &self.backends {
            let is_used = names.iter().any(|name| name.rsplit('/').next() == Some(backend));
            ensure!(is_used, "no benchmark is selected for the backend {backend}");
        }
        Ok(())
    }
}
