//! Engram's classes of tokens, which follow from the tokenizer.

use std::collections::HashMap;

use dsconform_reference::blocks::ngram_hash::NgramHash;
use tokenizers::normalizers::{Lowercase, NFD, NFKC, Sequence, StripAccents};
use tokenizers::{NormalizedString, Normalizer, Tokenizer};

use crate::error::{CheckpointError, Result};
use crate::store::Store;
use crate::tokenizer::{FILE, load};

/// The class of each of the `vocabulary` ids. A GGUF lists them.
pub(crate) fn read(store: &Store, hash: &NgramHash, vocabulary: usize) -> Result<Vec<usize>> {
    let folder = &store.folder;
    if store.container.conventions().is_self_contained {
        const KEY: &str = "deepseek41.engram.token_map";
        let listed =
            store.metadata()?.get(KEY).and_then(|map| serde_json::from_value::<Vec<usize>>(map.clone()).ok());
        let wrong = || {
            folder.defect(
                &store.shards[0].file,
                format_args!("`{KEY}` does not list a class for each of {vocabulary} tokens"),
            )
        };
        return listed.filter(|classes| classes.len() == vocabulary).ok_or_else(wrong);
    }
    let tokenizer = load(folder, "Engram's token classes are unknown")?;
    classes(&tokenizer, hash, vocabulary)
        .map_err(|cause| CheckpointError::defect(folder.describe(FILE), cause))
}

/// Classes are numbered as they first appear. An id that the tokenizer never gives counts as the pad token.
pub(crate) fn classes(
    tokenizer: &Tokenizer,
    hash: &NgramHash,
    vocabulary: usize,
) -> tokenizers::Result<Vec<usize>> {
    let folding = Sequence::new(vec![NFKC.into(), NFD.into(), StripAccents.into(), Lowercase.into()]);
    let mut numbers = HashMap::new();
    let mut classes = Vec::new();
    for id in 0..tokenizer.get_vocab_size(true) as u32 {
        let text = tokenizer.decode(&[id], false)?;
        // A piece of a multi-byte character has no text of its own.
        let key = match text.contains(char::REPLACEMENT_CHARACTER) {
            true => tokenizer.id_to_token(id).unwrap_or(text),
            false => {
                let mut folded = NormalizedString::from(text.as_str());
                folding.normalize(&mut folded)?;
                Some(without_spare_space(folded.get())).filter(|key| !key.is_empty()).unwrap_or(text)
            }
        };
        let next = numbers.len();
        classes.push(*numbers.entry(key).or_insert(next));
    }
    if numbers.len() != hash.classes {
        let (found, stated) = (numbers.len(), hash.classes);
        return Err(format!(
            "its tokens fall into {found} classes, but `engram_compressed_vocab_size` is {stated}"
        )
        .into());
    }
    let pad = *classes.get(hash.pad_token).ok_or("it has no token with Engram's pad id")?;
    classes.resize(vocabulary, pad);
    Ok(classes)
}

/// Makes each run of white space one space, and trims the ends unless nothing else is there.
fn without_spare_space(text: &str) -> String {
    let words = Vec::from_iter(text.split([' ', '\t', '\r', '\n']).filter(|word| !word.is_empty()));
    if words.is_empty() && !text.is_empty() {
        return " ".to_owned();
    }
    // Engines protect the lone space as this private character, so a token that has it gets a space too.
    words.join(" ").trim().replace('\u{e000}', " ")
}
