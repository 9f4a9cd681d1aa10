//! The goldens in `data/`, embedded so that an installed binary has them.

use dsconform_tensor::{FileError, TensorFile};
use include_dir::{Dir, include_dir};
use serde::Deserialize;

use crate::Trace;

static DATA: Dir = include_dir!("$CARGO_MANIFEST_DIR/data");

/// A part of the engine that could not run, and so proves nothing.
#[derive(Clone, Debug, Deserialize)]
pub struct StandIn {
    /// What was replaced.
    pub part: String,
    /// What replaced it.
    pub by: String,
    /// The stages that the replacement computed, without their `layers.L.` prefix.
    pub stages: Vec<String>,
}

/// A trace of a small model that carries its own config, weight recipe and provenance.
#[derive(Clone, Debug)]
pub struct Golden {
    /// The trace, named `ENGINE-VERSION/MODEL.DTYPE`.
    pub trace: Trace,
    /// The areas that it vouches for.
    pub areas: Vec<String>,
    /// What did not come from the engine.
    pub stand_ins: Vec<StandIn>,
}

impl Golden {
    /// Every embedded golden, in order of name.
    pub fn all() -> Result<Vec<Self>, FileError> {
        let mut goldens = Vec::new();
        for file in DATA.dirs().flat_map(Dir::files) {
            let path = file.path().to_string_lossy().replace('\\', "/");
            let Some(name) = path.strip_suffix(".safetensors") else { continue };
            let trace = Trace::new(name, TensorFile::parse(name, file.contents())?)?;
            goldens.push(Self { areas: trace.json("areas")?, stand_ins: trace.json("stand_ins")?, trace });
        }
        goldens.sort_by(|a, b| a.trace.name.cmp(&b.trace.name));
        Ok(goldens)
    }
}
