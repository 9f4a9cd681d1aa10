//! A checkpoint as a user names it.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use dsconform_reference::ModelSettings;
use dsconform_reference::stage::has_ending;
use dsconform_tensor::read_text;

use crate::config::CONFIG_FILES;
use crate::declared::Declared;
use crate::error::{CheckpointError, Result};
use crate::gguf::Gguf;
use crate::hub::Repository;
use crate::layout::Layout;
use crate::store::{Container, Folder, Safetensors, Store};
use crate::{CheckpointWeights, Config, tokenizer};

/// Where llm-compressor records its algorithms.
const RECIPE_FILE: &str = "recipe.yaml";
const MAX_RECIPE_BYTES: u64 = 16 << 20;

/// A config, and the weights and tokenizer that go with it. Opening one reads only the config, or a GGUF's headers.
pub struct Checkpoint {
    folder: Arc<Folder>,
    config: Config,
    config_file: String,
    /// The file that the user named, if not a folder.
    named: Option<String>,
    store: OnceLock<Result<Arc<Store>>>,
}

impl Checkpoint {
    /// Opens a folder, a config, index, safetensors or GGUF file in one, or a hub id such as `org/model@revision`.
    pub fn open(source: &str) -> Result<Self> {
        let path = Path::new(source);
        let (folder, named) = match path.metadata() {
            Ok(metadata) if metadata.is_dir() => (Folder::local(path), None),
            Ok(_) => {
                let name = path.file_name().map(|name| name.to_string_lossy().into_owned());
                (Folder::local(path.parent().unwrap_or(path)), name)
            }
            Err(error) => match Repository::open(source)? {
                Some((repository, file)) => (Folder::hub(repository), file),
                None => return Err(CheckpointError::unusable(source, error)),
            },
        };
        let folder = Arc::new(folder);
        if named.as_deref().map_or_else(|| has_only_gguf(&folder), |file| Gguf.holds_weights(file)) {
            return Self::open_gguf(folder, named);
        }
        let no_config =
            || folder.unusable("", "there is no config.json and no GGUF, so this is not a checkpoint");
        let config_file = match named.as_deref().filter(|file| !Safetensors.holds_weights(file)) {
            Some(file) => file,
            None => folder.find(CONFIG_FILES)?.ok_or_else(no_config)?,
        };
        // Ollama's blobs and those of the hub's cache have no extension.
        if path.is_file() && folder.read_range(config_file, 0..4).is_ok_and(|(start, _)| start == b"GGUF") {
            return Err(
                folder.unusable(config_file, "this is a GGUF; name a link to it that ends in `.gguf`")
            );
        }
        let config = Config::read(&folder.fetch(config_file)?)?;
        let config_file = folder.describe(config_file);
        Ok(Self { folder, config, config_file, named, store: OnceLock::new() })
    }

    fn open_gguf(folder: Arc<Folder>, named: Option<String>) -> Result<Self> {
        let store = Store::open(&folder, &Gguf, named.as_deref())?;
        let is_complete = store.shards.iter().all(|shard| shard.header().is_ok());
        let has_tensor = |ending: &str| {
            let is_listed = store.tensors.iter().any(|(name, _)| has_ending(name, ending));
            (is_listed || is_complete).then_some(is_listed)
        };
        let (metadata, first) = (store.metadata()?, &store.shards[0]);
        // A later split under the first one's name has no settings.
        let config = Config::from_gguf(&first.describe(), metadata, &has_tensor)
            .map_err(|error| first.header().err().unwrap_or(error.into()))?;
        Ok(Self {
            folder,
            config,
            config_file: first.describe(),
            named,
            store: OnceLock::from(Ok(Arc::new(store))),
        })
    }

    /// Whether `path` is a GGUF file, or a folder with one or with a config, and so may be a checkpoint.
    pub fn is_at(path: &Path) -> bool {
        let folder = Folder::local(path);
        match path.is_dir() {
            true => folder.find(CONFIG_FILES).is_ok_and(|file| file.is_some()) || has_only_gguf(&folder),
            false => Gguf.holds_weights(&path.to_string_lossy()),
        }
    }

    /// The config.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The ids that the checkpoint's tokenizer gives to `text`, with its BOS token and no chat template.
    pub fn tokenize(&self, text: &str) -> Result<Vec<usize>> {
        tokenizer::tokenize(self.tokenizer()?, text, self.config.settings(None)?.vocabulary)
    }

    /// The token that decodes to each text; `None` where several do.
    pub fn ids_by_text(&self) -> Result<std::collections::HashMap<String, Option<usize>>> {
        tokenizer::ids_by_text(self.tokenizer()?)
    }

    /// The token that its tokenizer puts ahead of every text, if there is one.
    pub fn start_token(&self) -> Result<Option<usize>> {
        self.tokenizer()?.start_token()
    }

    fn tokenizer(&self) -> Result<tokenizer::Source<'_>> {
        let metadata = self.config.is_from_gguf().then(|| self.store()?.metadata()).transpose()?;
        Ok(tokenizer::Source {
            folder: &self.folder,
            gguf: metadata.map(|metadata| (self.config_file(), metadata)),
        })
    }

    fn store(&self) -> Result<&Arc<Store>> {
        let chosen = self.named.as_deref().filter(|file| Safetensors.holds_weights(file));
        self.store
            .get_or_init(|| Store::open(&self.folder, &Safetensors, chosen).map(Arc::new))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// The weights of the model that `settings` describe. This reads the index; shards are opened lazily, so a
    /// damaged file gives its error only when one of its weights is used.
    pub fn weights(&self, settings: &ModelSettings) -> CheckpointWeights {
        CheckpointWeights(self.layout(settings))
    }

    pub(crate) fn layout(&self, settings: &ModelSettings) -> Result<Layout> {
        let mut declared = Declared::new(self.config.quantization());
        if let Some(refusal) = declared.refusal(&self.config_file) {
            return Err(refusal);
        }
        if declared.method.as_ref().is_some_and(|method| method.starts_with("compressed"))
            && self.folder.find(&[RECIPE_FILE])?.is_some()
        {
            declared = declared.with_recipe(&read_text(&self.folder.fetch(RECIPE_FILE)?, MAX_RECIPE_BYTES)?);
        }
        Ok(Layout::new(self.store()?.clone(), settings, declared, &self.config_file))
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
        !self.config.is_from_gguf()
            && self.named.as_deref().is_some_and(|file| !Safetensors.holds_weights(file))
    }
}

/// Publishers often put the original's config beside their GGUF files. The hub's cache has only the files that were asked for.
fn has_only_gguf(folder: &Folder) -> bool {
    let has_shards = folder.list().iter().any(|file| Safetensors.holds_weights(file));
    let has_config = || folder.find(CONFIG_FILES).is_ok_and(|file| file.is_some());
    folder.is_local() && !Gguf.models(folder).is_empty() && !(has_shards && has_config())
}
