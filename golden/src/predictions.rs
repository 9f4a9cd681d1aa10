//! A trace of nothing but tokens and their likeliest successors.

use std::collections::BTreeMap;

use dsconform_tensor::{DType, Tensor, TensorFile};

use crate::TRACE_FORMAT;
use crate::cause::Cause;

/// A model's tokenizer, for files that do not give every token as an id.
pub trait Vocabulary {
    /// The ids of a prompt.
    fn encode(&self, text: &str) -> Result<Vec<usize>, String>;

    /// The token that it puts ahead of every text, if there is one.
    fn start_token(&self) -> Result<Option<usize>, String>;

    /// The one token that decodes to `text`, if there is exactly one.
    fn id_of(&self, text: &str) -> Result<Option<usize>, String>;
}

/// A step's top-k tokens, with their log-probabilities.
pub(crate) type TopLogprobs = Vec<(usize, f64)>;

#[derive(Default)]
pub(crate) struct Sequence {
    pub ids: Vec<usize>,
    pub prompt_length: usize,
    /// Keyed by the index of the token that they follow.
    pub tops: BTreeMap<usize, TopLogprobs>,
}

pub(crate) fn trace(sequences: &[Sequence]) -> Result<TensorFile, Cause> {
    let mut tokens = Vec::new();
    for (number, own) in sequences.iter().enumerate() {
        tokens.extend((0..own.ids.len()).map(|index| (own, number, index)));
    }
    let tops =
        tokens.iter().enumerate().filter_map(|(row, (own, _, index))| Some((row, own.tops.get(index)?)));
    let tops = Vec::from_iter(tops);
    let mut lengths = Vec::from_iter(tops.iter().map(|(_, top)| top.len()));
    lengths.sort_unstable();
    // One short list should not truncate all the others, so up to a tenth of them are left out.
    let width = *lengths
        .get(lengths.len() / 10)
        .ok_or("it has no top log-probabilities; ask for `logprobs`, and in a chat for `top_logprobs`")?;
    let tops = Vec::from_iter(tops.into_iter().filter(|(_, top)| top.len() >= width));

    let column = |value: &dyn Fn(&Sequence, usize, usize) -> usize| {
        Tensor::from_fn(DType::I64, &[tokens.len()], |row| {
            value(tokens[row].0, tokens[row].1, tokens[row].2) as f64
        })
    };
    let table = |dtype, value: fn((usize, f64)) -> f64| {
        Tensor::from_fn(dtype, &[tops.len(), width], |at| value(tops[at / width].1[at % width]))
    };
    let tensors = [
        ("input_ids", column(&|own, _, index| own.ids[index])),
        ("sequence_ids", column(&|_, number, _| number)),
        ("step", column(&|own, _, index| (index + 1).saturating_sub(own.prompt_length))),
        ("logit_rows", Tensor::from_fn(DType::I64, &[tops.len()], |at| tops[at].0 as f64)),
        ("top_tokens", table(DType::I64, |(id, _)| id as f64)),
        ("top_log_probabilities", table(DType::F32, |(_, number)| number)),
    ];
    let metadata = [("format".to_owned(), TRACE_FORMAT.to_owned())].into();
    Ok(TensorFile { tensors: tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into(), metadata })
}
