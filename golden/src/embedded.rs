//! The goldens in `data/`, embedded so that an installed binary has them.

use std::collections::BTreeMap;

use dsconform_tensor::{DType, FileError, TensorFile};
use include_dir::{Dir, File, include_dir};
use serde::Deserialize;

use crate::Trace;

static DATA: Dir = include_dir!("$CARGO_MANIFEST_DIR/data");

/// The suffix of the files that hold casts rather than traces.
const CASTS: &str = "/casts";
const CASTS_FORMAT: &str = "dsconform-casts-1";

/// A part of the engine that could not run during capture and was stubbed. Its stages are not evidence.
#[derive(Clone, Debug, Deserialize)]
pub struct StandIn {
    /// What was replaced.
    pub part: String,
    /// What replaced it.
    pub by: String,
    /// The stages that the replacement computed, without their `layers.L.` prefix.
    pub stages: Vec<String>,
}

/// An upstream bug that a golden shows.
#[derive(Clone, Debug, Deserialize)]
pub struct KnownDivergence {
    /// The name of the fault that explains it.
    pub fault: String,
    /// What the engine does wrong.
    pub summary: String,
    /// The first stage that diverges.
    pub stage: String,
}

/// A trace of a small model that carries its own config, weight recipe and provenance.
#[derive(Clone, Debug)]
pub struct Golden {
    /// The trace, named `ENGINE-VERSION/MODEL.DTYPE`.
    pub trace: Trace,
    /// The areas of the reference that it checks.
    pub areas: Vec<String>,
    /// The parts that were stubbed.
    pub stand_ins: Vec<StandIn>,
    /// The upstream bug that it reproduces.
    pub known_divergence: Option<KnownDivergence>,
}

impl Golden {
    /// Every embedded golden, in order of name.
    pub fn all() -> Result<Vec<Self>, FileError> {
        let golden = |(name, bytes): (String, _)| {
            let trace = Trace::new(&name, TensorFile::parse(&name, bytes)?)?;
            let is_divergent = trace.metadata.contains_key("known_divergence");
            Ok(Self {
                areas: trace.json("areas")?,
                stand_ins: trace.json("stand_ins")?,
                known_divergence: is_divergent.then(|| trace.json("known_divergence")).transpose()?,
                trace,
            })
        };
        files().into_iter().filter(|(name, _)| !name.ends_with(CASTS)).map(golden).collect()
    }

    /// Whether a stand-in computed `stage`, given with or without its `layers.L.` or `mtp.K.`.
    pub fn is_stand_in(&self, stage: &str) -> bool {
        let in_layer = match stage.splitn(3, '.').collect::<Vec<_>>()[..] {
            ["layers" | "mtp", _, rest] => rest,
            _ => stage,
        };
        self.stand_ins.iter().flat_map(|stand_in| &stand_in.stages).any(|name| name == in_layer)
    }
}

/// How a library converts between float32 and one 8-bit format.
#[derive(Clone, Debug)]
pub struct Cast {
    /// `LIBRARY-VERSION/FORMAT`.
    pub name: String,
    /// The format.
    pub dtype: DType,
    /// The value of each code.
    pub decoded: Vec<f64>,
    /// Values, each with the code that it was cast to.
    pub encoded: Vec<(f64, u8)>,
}

impl Cast {
    /// Every embedded cast, in order of name.
    pub fn all() -> Result<Vec<Self>, FileError> {
        let mut casts = Vec::new();
        for (name, bytes) in files() {
            let Some(library) = name.strip_suffix(CASTS) else { continue };
            let TensorFile { tensors, metadata } = TensorFile::parse(&name, bytes)?;
            if metadata.get("format").is_none_or(|format| format != CASTS_FORMAT) {
                return Err(FileError::new(&name, format!("the format is not `{CASTS_FORMAT}`")));
            }
            for format in tensors.keys().filter_map(|key| key.strip_suffix(".decoded")) {
                let part = |part| {
                    let missing = || FileError::new(&name, format!("there is no `{format}.{part}`"));
                    tensors.get(&format!("{format}.{part}")).ok_or_else(missing)
                };
                casts.push(Self {
                    name: format!("{library}/{format}"),
                    dtype: format.parse().map_err(|error| FileError::new(&name, error))?,
                    decoded: part("decoded")?.to_f64(),
                    encoded: part("inputs")?.to_f64().into_iter().zip(part("codes")?.to_bytes()).collect(),
                });
            }
        }
        Ok(casts)
    }
}

/// The content of each file, by its path without the extension.
fn files() -> BTreeMap<String, &'static [u8]> {
    let named = |file: &'static File| {
        let path = file.path().to_string_lossy().replace('\\', "/");
        Some((path.strip_suffix(".safetensors")?.to_owned(), file.contents()))
    };
    DATA.dirs().flat_map(Dir::files).filter_map(named).collect()
}
