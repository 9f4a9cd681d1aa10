//! A checkpoint as a user names it.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use dsconform_reference::ModelSettings;

use crate::config::CONFIG_FILES;
use crate::declared::Declared;
use crate::error::{CheckpointError, Result};
use crate::hub::Repository;
use crate::layout::Layout;
use crate::store::{Folder, GGUF_REFUSAL, INDEX_ENDING, SHARD_ENDING, Store};
use crate::{CheckpointWeights, Config};

/// A config, and the weights and tokenizer that go with it. Opening one reads only the config.
pub struct Checkpoint {
    folder: Arc<Folder>,
    config: Config,
    config_file: String,
    /// The file that the user named, if not a folder.
    named: Option<String>,
    store: OnceLock<Result<Arc<Store>>>,
}

impl Checkpoint {
    /// Opens a folder, a config, index or safetensors file in one, or a hub id such as `org/model@revision`.
    pub fn open(source: &str) -> Result<Self> {
        let path = Path::new(source);
        let (folder, named) = match path.metadata() {
            Ok(metadata) if metadata.is_dir() => (Folder::local(path), None),
            Ok(_) => {
                let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
                (Folder::local(path.parent().unwrap_or(path)), name)
            }
            Err(error) => match Repository::open(source)? {
                Some(repository) => (Folder::hub(repository), None),
                None => return Err(CheckpointError::unusable(source, error)),
            },
        };
        if let Some(file) = named.as_deref().filter(|file| is_gguf(file)) {
            return Err(folder.unusable(file, GGUF_REFUSAL));
        }
        let no_config = || match folder.list().into_iter().find(|file| is_gguf(file)) {
            Some(file) => folder.unusable(&file, GGUF_REFUSAL),
            None => folder.unusable("", "there is no config.json, so this is not a checkpoint"),
        };
        let config_file = match named.as_deref().filter(|file| !holds_weights(file)) {
            Some(file) => file,
            None => folder.find(CONFIG_FILES)?.ok_or_else(no_config)?,
        };
        let config = Config::read(&folder.fetch(config_file)?)?;
        let config_file = folder.describe(config_file);
        Ok(Self { folder: Arc::new(folder), config, config_file, named, store: OnceLock::new() })
    }

    /// Whether `folder` has a config, and so may be a checkpoint.
    pub fn has_config(folder: &Path) -> bool {
        Folder::local(folder).find(CONFIG_FILES).is_ok_and(|file| file.is_some())
    }

    /// The config.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The ids that the checkpoint's tokenizer gives to `text`, with its BOS token and no chat template.
    pub fn tokenize(&self, text: &str) -> Result<Vec<usize>> {
        crate::tokenizer::tokenize(&self.folder, text, self.config.settings(None)?.vocabulary)
    }

    /// The token that decodes to each text; `None` where several do.
    pub fn ids_by_text(&self) -> Result<std::collections::HashMap<String, Option<usize>>> {
        crate::tokenizer::ids_by_text(&self.folder)
    }

    /// The weights of the model that `settings` describe. This reads the index; shards are opened lazily, so a
    /// damaged file gives its error only when one of its weights is used.
    pub fn weights(&self, settings: &ModelSettings) -> CheckpointWeights {
        CheckpointWeights(self.layout(settings))
    }

    pub(crate) fn layout(&self, settings: &ModelSettings) -> Result<Layout> {
        let declared = Declared::new(self.config.quantization());
        if let Some(refusal) = declared.refusal(&self.config_file) {
            return Err(refusal);
        }
        let chosen = self.named.as_deref().filter(|file| holds_weights(file));
        let store = self.store.get_or_init(|| Store::open(&self.folder, chosen).map(Arc::new));
        Ok(Layout::new(store.clone()?, settings, declared, &self.config_file))
    }

    /// How messages name the config.
    pub fn config_file(&self) -> &str {
        &self.config_file
    }

    /// The config's problems, each with the file's name. No command passes a checkpoint that has one.
    pub fn config_problems(&self) -> impl Iterator<Item = String> {
        self.config.problems().iter().map(|problem| format!("{}: {problem}", self.config_file))
    }

    /// Whether the user named a config, and not a folder or its weights.
    pub fn is_named_by_config(&self) -> bool {
        self.named.as_deref().is_some_and(|file| !holds_weights(file))
    }
}

fn is_gguf(file: &str) -> bool {
    file.to_lowercase().ends_with(".gguf")
}

fn holds_weights(file: &str) -> bool {
    file.ends_with(SHARD_ENDING) || file.ends_with(INDEX_ENDING)
}
