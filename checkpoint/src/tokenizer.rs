//! Text to token ids, through a checkpoint's `tokenizer.json` or a GGUF's metadata.

use std::collections::HashMap;

use dsconform_tensor::read_text;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::error::{CheckpointError, Result};
use crate::gguf;
use crate::store::{Folder, Metadata};

pub(crate) const FILE: &str = "tokenizer.json";
const NO_TEXT: &str = "text cannot be tokenized; give token ids instead";
const SETTINGS_FILE: &str = "tokenizer_config.json";
/// The largest published tokenizers have about 35 MB.
const MAX_BYTES: u64 = 256 << 20;

/// `loss` says what follows if the file is missing.
pub(crate) fn load(folder: &Folder, loss: &str) -> Result<Tokenizer> {
    if folder.find(&[FILE])?.is_none() {
        return Err(folder.unusable(FILE, format_args!("the file is missing, so {loss}")));
    }
    let mut tokenizer: Tokenizer = (read_text(&folder.fetch(FILE)?, MAX_BYTES)?.parse())
        .map_err(|cause| folder.unusable(FILE, format_args!("not a valid tokenizer: {cause}")))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| folder.unusable(FILE, cause))?;
    Ok(tokenizer)
}

/// Where a checkpoint keeps its tokenizer.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub folder: &'a Folder,
    /// A GGUF's name, as messages give it, and its metadata.
    pub gguf: Option<(&'a str, &'a Metadata)>,
}

impl Source<'_> {
    /// A GGUF's own tokenizer comes first, since a `tokenizer.json` beside it may be another model's.
    fn load(self) -> Result<Tokenizer> {
        let Some((file, metadata)) = self.gguf else { return load(self.folder, NO_TEXT) };
        gguf::tokenizer(metadata).map_err(|cause| {
            CheckpointError::unusable(file, format_args!("its tokenizer {cause}, so {NO_TEXT}"))
        })
    }

    /// The token that starts every text, if there is one.
    pub fn start_token(self) -> Result<Option<usize>> {
        match self.gguf {
            Some((_, metadata)) => Ok(gguf::bos_token(metadata).map(|id| id as usize)),
            None if self.folder.find(&[FILE])?.is_none() => Ok(None),
            None => Ok(tokenize(self, "", usize::MAX)?.first().copied()),
        }
    }
}

/// The token that decodes to each text; `None` where several do, as with the bytes of a multi-byte character.
pub(crate) fn ids_by_text(source: Source) -> Result<HashMap<String, Option<usize>>> {
    let tokenizer = source.load()?;
    let mut ids = HashMap::new();
    for id in tokenizer.get_vocab(true).into_values() {
        if let Ok(text) = tokenizer.decode(&[id], false) {
            ids.entry(text).and_modify(|shared| *shared = None).or_insert(Some(id as usize));
        }
    }
    Ok(ids)
}

/// The ids that transformers gives for `text`, with no chat template. Each is below `vocabulary`.
pub(crate) fn tokenize(source: Source, text: &str, vocabulary: usize) -> Result<Vec<usize>> {
    let (folder, tokenizer) = (source.folder, source.load()?);
    let mut ids =
        tokenizer.encode(text, true).map_err(|cause| folder.unusable(FILE, cause))?.get_ids().to_vec();
    let start = match source.gguf {
        Some((_, metadata)) => gguf::bos_token(metadata),
        None => bos_token(folder)?.and_then(|token| tokenizer.token_to_id(&token)),
    };
    // llama.cpp adds it even to a text that has it.
    if let Some(start) = start.filter(|start| source.gguf.is_some() || ids.first() != Some(start)) {
        ids.insert(0, start);
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        let cause = format!("token id {id} is out of range: the vocabulary has {vocabulary}");
        return Err(folder.unusable(FILE, cause));
    }
    Ok(ids.into_iter().map(|id| id as usize).collect())
}

/// DeepSeek's tokenizers set `add_bos_token` in a second file.
fn bos_token(folder: &Folder) -> Result<Option<String>> {
    let Some(file) = folder.find(&[SETTINGS_FILE])? else { return Ok(None) };
    let settings: Value = serde_json::from_str(&read_text(&folder.fetch(file)?, MAX_BYTES)?)
        .map_err(|cause| folder.unusable(file, format_args!("not JSON: {cause}")))?;
    let token = settings["bos_token"].as_str().or(settings["bos_token"]["content"].as_str());
    Ok(token.filter(|_| settings["add_bos_token"] == true).map(str::to_owned))
}
