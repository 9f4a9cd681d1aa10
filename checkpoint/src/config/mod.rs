//! Model configs as people have them, and the reference's settings that they describe.
//!
//! `dialect` and `gguf` rewrite every spelling into the hub's. `model` and the files of its blocks read that through
//! `keys`, which checks types and limits. `audit` reports what nothing read.

mod attention;
mod audit;
mod dialect;
mod engram;
mod experts;
mod gguf;
mod keys;
mod model;
mod numpy_random;
mod remarks;
mod rotary;
mod sharing;
mod storage;
mod values;

use std::path::Path;

use dsconform_reference::ModelSettings;
use dsconform_reference::profile::Profile;
use dsconform_tensor::{DType, read_text};
use serde_json::Value;

use dialect::{Dialect, Normalized};
use gguf::{HasTensor, Translation};
use keys::Keys;
pub use remarks::ConfigError;
use remarks::{Remarks, Result, require, require_divisor};
pub(crate) use storage::SIDECAR;
use values::Object;
pub(crate) use values::number;

/// Configs that list every quantised module reach a few megabytes.
const MAX_BYTES: u64 = 64 << 20;
/// The hub's name for a config, and Mistral's.
pub(crate) const CONFIG_FILES: &[&str] = &["config.json", "params.json"];

/// A model's config, in any dialect.
#[derive(Clone, Debug)]
pub struct Config {
    /// The file, for messages.
    file: Option<String>,
    model: Normalized,
    is_from_gguf: bool,
    quantization: Option<Value>,
    stored_dtype: Option<DType>,
    notes: Vec<String>,
    problems: Vec<String>,
}

impl Config {
    /// Reads a config file, and the `hf_quant_config.json` beside it if there is one.
    pub fn read(path: &Path) -> Result<Self> {
        let read = |path: &Path| {
            let text = read_text(path, MAX_BYTES).map_err(|error| ConfigError(error.to_string()))?;
            object(&text).map_err(|error| error.within(path.display()))
        };
        let keys = read(path)?;
        let sidecar = path.with_file_name(SIDECAR);
        let sidecar = sidecar.exists().then(|| read(&sidecar)).transpose()?;
        let config =
            Self::new(keys, sidecar, Remarks::default()).map_err(|error| error.within(path.display()))?;
        Ok(Self { file: Some(path.display().to_string()), ..config })
    }

    /// Reads the text of a config.
    pub fn parse(text: &str) -> Result<Self> {
        Self::new(object(text)?, None, Remarks::default())
    }

    /// The model that llama.cpp makes of the GGUF `file` with this `metadata`.
    pub(crate) fn from_gguf(file: &str, metadata: &Object, has_tensor: HasTensor) -> Result<Self> {
        let read = || {
            let remarks = Remarks::default();
            let translation = Translation::new(metadata, has_tensor, &remarks)?;
            let keys = translation.translate()?;
            translation.check_hashes(&Self::new(keys.clone(), None, Remarks::default())?.settings(None)?)?;
            Self::new(keys, None, remarks)
        };
        let mut config = read().map_err(|error| error.within(file))?;
        config.notes.retain(|note| !note.contains("transformers") && !note.contains("DeepSeek's V2 code"));
        Ok(Self { file: Some(file.to_owned()), is_from_gguf: true, ..config })
    }

    fn new(keys: Object, sidecar: Option<Object>, remarks: Remarks) -> Result<Self> {
        let model = Normalized::new(keys, &remarks)?;
        let quantization = storage::quantization(&model, sidecar, &remarks);
        let stored_dtype = storage::dtype(&model.keys, &remarks);
        audit::unknown_keys(&model, &remarks);
        // Read here for its remarks. An error is left to `settings`, since a profile may supply what is missing.
        drop(model::settings(Keys::new(&model, None, &remarks)));
        let (notes, problems) = remarks.into_lists();
        Ok(Self { file: None, model, is_from_gguf: false, quantization, stored_dtype, notes, problems })
    }

    /// The model. Missing keys take the defaults of `profile`, or else the values that [`Self::notes`] states.
    pub fn settings(&self, profile: Option<&Profile>) -> Result<ModelSettings> {
        // No other engine's defaults bear on a GGUF.
        let profile = profile.filter(|_| !self.is_from_gguf);
        let settings = model::settings(Keys::new(&self.model, profile, &Remarks::default()));
        let Some(file) = &self.file else { return settings };
        settings.map_err(|error| error.within(file))
    }

    /// The `quantization_config`, wherever it was found, with the native `dtype`, `scale_fmt` and `expert_dtype`.
    pub fn quantization(&self) -> Option<&Value> {
        self.quantization.as_ref()
    }

    /// Whether it is in the hub's dialect, which transformers reads.
    pub(crate) fn is_for_transformers(&self) -> bool {
        self.model.dialect == Dialect::Hub && !self.is_from_gguf
    }

    /// Whether it was read from a GGUF's metadata.
    pub(crate) fn is_from_gguf(&self) -> bool {
        self.is_from_gguf
    }

    /// The type of the weights that are not quantised.
    pub fn stored_dtype(&self) -> Option<DType> {
        self.stored_dtype
    }

    /// What was assumed in reading the config without a profile.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether it describes a DSpark drafter, which the reference lacks.
    pub fn has_dspark(&self) -> bool {
        self.model.keys.get("dspark_block_size").and_then(number).is_some_and(|size| size > 0.0)
    }

    /// Unknown keys that could change the numbers, conflicts between keys, and known traps.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

/// The settings that the text of a config describes.
pub fn parse_config(text: &str) -> Result<ModelSettings> {
    Config::parse(text)?.settings(None)
}

fn object(text: &str) -> Result<Object> {
    let is_pointer = text.starts_with("version https://git-lfs");
    require!(!is_pointer, "this is a Git LFS pointer, not the file; run `git lfs pull`");
    match serde_json::from_str(text) {
        Ok(Value::Object(keys)) => Ok(keys),
        Ok(_) => Err(ConfigError("a config is a JSON object, and this is not".to_owned())),
        Err(error) => Err(ConfigError(format!("not JSON: {error}"))),
    }
}
