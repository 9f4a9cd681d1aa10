//! A trace's tokens, sequence by sequence. Every row index in `validate` counts in this order.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use dsconform_golden::{Pass, Trace, TraceFile};
use dsconform_reference::math::widen;
use dsconform_reference::stage::TOP_LOG_PROBABILITIES;
use dsconform_reference::{Chunk, Tensor};
use dsconform_reports::{Phase, Place};

/// The optional list of the tokens that `logits` has rows for.
pub(crate) const LOGIT_ROWS: &str = "logit_rows";
/// The ids of the successors that `top_log_probabilities` is of.
pub(crate) const TOP_TOKENS: &str = "top_tokens";

/// The tokens of one or more sequences.
pub(crate) struct Tokens {
    /// Each token's id. Where embeddings stand in for them they are 0, and no layer may hash them.
    pub(crate) ids: Vec<usize>,
    pub(crate) has_ids: bool,
    pub(crate) positions: Vec<usize>,
    pub(crate) sequences: Vec<Range<usize>>,
    /// Each token's row in the trace.
    pub(crate) trace_rows: Vec<usize>,
    pub(crate) places: Vec<Place>,
    pub(crate) phases: Vec<Phase>,
    /// The successors whose log-probabilities the trace gives, for the tokens that have such.
    pub(crate) top_ids: BTreeMap<usize, Vec<usize>>,
    /// The embeddings `[1, d]` of the tokens of images, which the trace gives in place of the image encoder.
    pub(crate) images: BTreeMap<usize, Tensor>,
}

impl Tokens {
    /// One sequence from position 0.
    pub(crate) fn sequence(ids: &[usize]) -> Self {
        let counting = Vec::from_iter(0..ids.len());
        Self {
            ids: ids.to_vec(),
            has_ids: true,
            positions: counting.clone(),
            sequences: Vec::from([0..ids.len(); 1]),
            places: counting.iter().map(|&position| Place { step: 0, sequence: 0, position }).collect(),
            phases: vec![Phase::Prefill; ids.len()],
            trace_rows: counting,
            top_ids: BTreeMap::new(),
            images: BTreeMap::new(),
        }
    }

    pub(crate) fn of(trace: &Trace) -> Self {
        let mut trace_rows = Vec::new();
        let mut sequences = Vec::new();
        let mut places = Vec::new();
        let mut phases = Vec::new();
        for passes in trace.passes.chunk_by(|a, b| a.sequence == b.sequence) {
            let start = trace_rows.len();
            trace_rows.extend(passes.iter().flat_map(|pass| &pass.rows));
            sequences.push(start..trace_rows.len());
            for (index, &Pass { sequence, step, ref rows }) in passes.iter().enumerate() {
                places.extend(rows.iter().map(|&row| Place {
                    step,
                    sequence,
                    position: trace.positions[row],
                }));
                phases.resize(
                    places.len(),
                    if index > 0 && rows.len() == 1 { Phase::Decode } else { Phase::Prefill },
                );
            }
        }
        Self {
            ids: trace_rows.iter().map(|&row| trace.input_ids.as_ref().map_or(0, |ids| ids[row])).collect(),
            has_ids: trace.input_ids.is_some(),
            positions: trace_rows.iter().map(|&row| trace.positions[row]).collect(),
            sequences,
            trace_rows,
            places,
            phases,
            top_ids: BTreeMap::new(),
            images: BTreeMap::new(),
        }
    }

    /// These `tokens` alone, which are in order.
    pub(crate) fn subset(&self, tokens: &[usize]) -> Self {
        fn pick<T: Copy>(all: &[T], tokens: &[usize]) -> Vec<T> {
            tokens.iter().map(|&token| all[token]).collect()
        }
        let before = |end: usize| tokens.partition_point(|&token| token < end);
        let sequences = self.sequences.iter().map(|sequence| before(sequence.start)..before(sequence.end));
        Self {
            ids: pick(&self.ids, tokens),
            has_ids: self.has_ids,
            positions: pick(&self.positions, tokens),
            sequences: sequences.filter(|sequence| !sequence.is_empty()).collect(),
            trace_rows: pick(&self.trace_rows, tokens),
            places: pick(&self.places, tokens),
            phases: pick(&self.phases, tokens),
            top_ids: renumbered(&self.top_ids, tokens),
            images: renumbered(&self.images, tokens),
        }
    }

    /// Reads [`Self::top_ids`], if the trace has top log-probabilities.
    pub(crate) fn read_top_ids(&mut self, file: &TraceFile, vocabulary: usize) -> Result<()> {
        let Some(values) = file.stages.get(TOP_LOG_PROBABILITIES) else { return Ok(()) };
        let ids = file.read(TOP_TOKENS, None)?;
        let is_table =
            ids.shape() == values.shape && matches!(ids.shape(), [_, (1..)]) && !ids.dtype().is_float();
        ensure!(
            is_table,
            "`{TOP_TOKENS}` is {ids:?}, but needs an id for each of `{TOP_LOG_PROBABILITIES}`, as [rows, k]"
        );
        let listed = file.stages.contains_key(LOGIT_ROWS).then(|| file.read(LOGIT_ROWS, None)).transpose()?;
        let rows = listed.map_or_else(|| Vec::from_iter(0..self.len() as i64), |rows| rows.to_i64());
        let flat = ids.to_i64();
        let width = ids.row_len();
        ensure!(
            flat.len() == rows.len() * width,
            "`{TOP_TOKENS}` is {ids:?}, but {} tokens have logits",
            rows.len()
        );
        if let Some(id) = flat.iter().find(|&&id| !(0..vocabulary as i64).contains(&id)) {
            bail!("`{TOP_TOKENS}` holds {id}, which is out of range for a vocabulary of {vocabulary}");
        }
        let by_row = BTreeMap::from_iter(rows.into_iter().zip(flat.chunks(width)));
        let own = |(token, row): (usize, &usize)| {
            Some((token, by_row.get(&(*row as i64))?.iter().map(|&id| id as usize).collect()))
        };
        self.top_ids = self.trace_rows.iter().enumerate().filter_map(own).collect();
        Ok(())
    }

    /// Reads [`Self::images`], for the tokens whose id is `image_token`.
    pub(crate) fn read_images(&mut self, file: &TraceFile, image_token: usize) -> Result<()> {
        for token in (0..self.len()).filter(|&token| self.has_ids && self.ids[token] == image_token) {
            let row = self.trace_rows[token];
            ensure!(
                file.stages.contains_key("embed"),
                "token {row} is of an image, so the trace needs `embed`"
            );
            self.images.insert(token, widen(&file.read("embed", Some(&[row]))?)?);
        }
        Ok(())
    }

    pub(crate) fn check_ids(&self, vocabulary: usize) -> Result<()> {
        if let Some(token) = self.ids.iter().position(|&id| id >= vocabulary) {
            let row = self.trace_rows[token];
            let id = self.ids[token];
            bail!("token {row} has the id {id}, which is out of range for a vocabulary of {vocabulary}");
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn longest_sequence(&self) -> usize {
        self.sequences.iter().map(Range::len).max().unwrap_or(0)
    }

    /// The first token of the sequence that `token` is in.
    pub(crate) fn sequence_start(&self, token: usize) -> usize {
        self.sequences[self.sequences.partition_point(|sequence| sequence.end <= token)].start
    }

    /// Whether `token` is the first of its sequence in one of the engine's forward calls.
    pub(crate) fn starts_call(&self, token: usize) -> bool {
        token == self.sequence_start(token) || self.places[token].step != self.places[token - 1].step
    }

    /// Each sequence without its last `count` tokens, which a draft step looks ahead to.
    pub(crate) fn shortened(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        self.sequences.iter().map(move |sequence| sequence.start..sequence.end.saturating_sub(count))
    }

    /// The tokens of those sequences.
    pub(crate) fn all_but_last(&self, count: usize) -> Vec<usize> {
        self.shortened(count).flatten().collect()
    }

    pub(crate) fn chunk(&self, tokens: Range<usize>) -> Chunk {
        Chunk {
            tokens: self.ids[tokens.clone()].to_vec(),
            positions: self.positions[tokens].to_vec(),
            ..Chunk::default()
        }
    }

    /// Whether each of `tokens` is of a decode step.
    pub(crate) fn decodes(&self, tokens: Range<usize>) -> Vec<bool> {
        self.phases[tokens].iter().map(|&phase| phase == Phase::Decode).collect()
    }
}

/// The entries of `by_token` for these `tokens`, each under its index among them.
pub(crate) fn renumbered<T: Clone>(by_token: &BTreeMap<usize, T>, tokens: &[usize]) -> BTreeMap<usize, T> {
    tokens
        .iter()
        .enumerate()
        .filter_map(|(index, token)| Some((index, by_token.get(token)?.clone())))
        .collect()
}
