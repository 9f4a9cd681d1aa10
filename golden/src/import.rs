//! Opens whatever a user has as a trace: a trace itself, a dump, saved responses or llama-perplexity's logits.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use dsconform_tensor::{FileError, read_text};

use crate::formats::Format;
use crate::{
    ImportOptions, PERPLEXITY_MAGIC, TraceFile, Vocabulary, dump, perplexity_trace, responses_trace,
};

/// Responses with a million log-probabilities take about 100 MB.
const MAX_RESPONSE_BYTES: u64 = 256 << 20;

impl TraceFile {
    /// Opens `source`. All but a trace are converted to a temporary trace, which is removed on drop.
    pub fn import(
        source: &Path,
        options: &ImportOptions,
        vocabulary: &dyn Vocabulary,
    ) -> Result<Self, FileError> {
        let is_responses = source.extension().is_some_and(|ending| {
            ending.eq_ignore_ascii_case("json") || ending.eq_ignore_ascii_case("jsonl")
        });
        let mut start = [0; PERPLEXITY_MAGIC.len()];
        let is_perplexity = source.is_file()
            && File::open(source).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *PERPLEXITY_MAGIC;
        let is_dump = source.is_dir()
            || options.map.is_some()
            || matches!(Format::of(source), Some(Format::Npy | Format::Torch));
        if !is_dump && options.ranks.or(options.rank).is_some() {
            let cause = "--ranks and --rank are for a dump of several ranks";
            return Err(FileError::new(source.display(), cause));
        }
        let mut file = if is_dump || is_responses || is_perplexity {
            let scratch = dsconform_tensor::Scratch::new()
                .map_err(|error| FileError::new(std::env::temp_dir().display(), error))?;
            let path = scratch.path().join("trace");
            if is_dump {
                dump::import(source, options, &path, scratch.path())?;
            } else {
                let of_perplexity = || {
                    perplexity_trace(
                        &mut BufReader::new(File::open(source)?),
                        source.metadata()?.len(),
                        vocabulary,
                    )
                };
                let trace = if is_perplexity {
                    of_perplexity()
                } else {
                    responses_trace(&read_text(source, MAX_RESPONSE_BYTES)?, vocabulary)
                };
                let mut trace = trace.map_err(|cause| FileError::new(source.display(), cause))?;
                trace.metadata.extend(options.metadata());
                trace.write(&path)?;
            }
            let opened = Self::open(&path).map_err(|error| FileError::new(source.display(), error.cause))?;
            opened.converted_from(source, scratch)
        } else {
            Self::open(source)?
        };
        file.trace.metadata.extend(options.metadata());
        Ok(file)
    }
}
