//! Builds a trace from the file of `llama-perplexity --kl-divergence-base`.
//!
//! After `_logits_` come the tokens in a chunk, the vocabulary's size, the number of chunks and all their tokens, each in 32
//! bits. Each token of a chunk's second half but its last then has a row: a step and a least log-probability in float32, and
//! for each successor the steps above that in 16 bits. 0 stands for anything 16 or more below the likeliest.

use std::io::Read;

use dsconform_tensor::TensorFile;

use crate::cause::{Cause, ensure};
use crate::predictions::{Sequence, TopLogprobs, Vocabulary, trace};

/// How such a file starts.
pub const PERPLEXITY_MAGIC: &[u8; 8] = b"_logits_";
/// A run over WikiText has 300,000 tokens, which would take the float64 reference days. Whole chunks are kept, up to so many.
const KEPT_TOKENS: usize = 1024;
/// The successors that are kept of each row.
const TOP: usize = 20;
const MAX_CHUNK: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 24;

fn words(file: &mut dyn Read, count: usize) -> Result<Vec<usize>, Cause> {
    let mut bytes = vec![0; 4 * count];
    file.read_exact(&mut bytes)?;
    Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect())
}

/// The trace of a `file` of `file_bytes` bytes.
pub fn perplexity_trace(
    file: &mut dyn Read,
    file_bytes: u64,
    vocabulary: &dyn Vocabulary,
) -> Result<TensorFile, Cause> {
    const HEADER_BYTES: u64 = 20;
    ensure!(
        file_bytes >= HEADER_BYTES,
        "llama-perplexity stopped before it wrote a chunk; its text must fill two contexts"
    );
    let header = words(file, 5)?;
    let (length, successors, chunks) = (header[2], header[3], header[4]);
    ensure!(
        (3..=MAX_CHUNK).contains(&length) && (1..=MAX_VOCABULARY).contains(&successors) && chunks > 0,
        "its header gives {chunks} chunks of {length} tokens from a vocabulary of {successors}, which cannot be"
    );
    let (predicting, row_bytes) = (length / 2..length - 1, 8 + 2 * successors.next_multiple_of(2));
    let kept = (KEPT_TOKENS / length).clamp(1, chunks);
    let needed = HEADER_BYTES + (4 * chunks * length + kept * predicting.len() * row_bytes) as u64;
    ensure!(
        file_bytes >= needed,
        "the file is truncated: it has {file_bytes} bytes, but its first {kept} chunks end at {needed}"
    );

    let mut ids = words(file, kept * length)?;
    std::io::copy(&mut file.take((4 * (chunks - kept) * length) as u64), &mut std::io::sink())?;
    // The file has the text's own tokens, but the model ran with this one at the start of each chunk.
    if let Some(start) = vocabulary.start_token()? {
        ids.iter_mut().step_by(length).for_each(|first| *first = start);
    }
    let mut row = vec![0; row_bytes];
    let mut sequences = Vec::new();
    for ids in ids.chunks(length) {
        let tops = predicting
            .clone()
            .map(|index| file.read_exact(&mut row).map(|()| (index, likeliest(&row, successors))));
        sequences.push(Sequence {
            ids: ids.to_vec(),
            prompt_length: length,
            tops: tops.collect::<Result<_, _>>()?,
        });
    }
    let mut trace = trace(&sequences)?;
    let notes = Vec::from_iter(
        (kept < chunks).then(|| format!("Only the first {kept} of the file's {chunks} chunks are judged.")),
    );
    let metadata = [("engine", "llama.cpp".to_owned()), ("notes", serde_json::to_string(&notes)?)];
    trace.metadata.extend(metadata.map(|(key, value)| (key.to_owned(), value)));
    Ok(trace)
}

/// Those that were clipped are left out.
fn likeliest(row: &[u8], successors: usize) -> TopLogprobs {
    let [step, least] = [0, 1].map(|index| f64::from(f32::from_le_bytes(row.as_chunks().0[index])));
    let codes = row[8..].as_chunks().0.iter().map(|&code| u16::from_le_bytes(code)).take(successors);
    let mut codes = Vec::from_iter(codes.enumerate().filter(|&(_, code)| code > 0));
    codes.sort_by_key(|&(_, code)| std::cmp::Reverse(code));
    codes.into_iter().take(TOP).map(|(id, code)| (id, least + step * f64::from(code))).collect()
}
