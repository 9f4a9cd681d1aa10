//! A checkpoint's tokenizer, for the files that do not give every token as an id.

use std::cell::OnceCell;
use std::collections::HashMap;

use dsconform_checkpoint::Checkpoint;
use dsconform_golden::Vocabulary;

/// It is read only if it is needed.
pub struct CheckpointVocabulary<'a> {
    checkpoint: Option<&'a Checkpoint>,
    ids: OnceCell<Result<HashMap<String, Option<usize>>, String>>,
}

impl<'a> CheckpointVocabulary<'a> {
    /// Without a checkpoint, only tokens that are given as ids can be read.
    pub fn of(checkpoint: Option<&'a Checkpoint>) -> Self {
        Self { checkpoint, ids: OnceCell::new() }
    }

    fn checkpoint(&self) -> Result<&Checkpoint, String> {
        self.checkpoint.ok_or("it gives tokens as text, which takes a tokenizer: `dsconform import --checkpoint` makes a trace of it".to_owned())
    }
}

impl Vocabulary for CheckpointVocabulary<'_> {
    fn encode(&self, text: &str) -> Result<Vec<usize>, String> {
        self.checkpoint()?.tokenize(text).map_err(|error| error.to_string())
    }

    fn start_token(&self) -> Result<Option<usize>, String> {
        let checkpoint = self.checkpoint.ok_or("its first tokens depend on the model's tokenizer: `dsconform import --checkpoint` makes a trace of it")?;
        checkpoint.start_token().map_err(|error| error.to_string())
    }

    fn id_of(&self, text: &str) -> Result<Option<usize>, String> {
        let ids =
            self.ids.get_or_init(|| self.checkpoint()?.ids_by_text().map_err(|error| error.to_string()));
        Ok(ids.as_ref().map_err(String::clone)?.get(text).copied().flatten())
    }
}
