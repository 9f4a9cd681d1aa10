//! A trace's tokens, sequence by sequence. Every row index in `validate` counts in this order.

use std::ops::Range;

use anyhow::{Result, bail};
use dsconform_golden::Trace;
use dsconform_reference::Chunk;

/// The tokens of one or more sequences.
pub(crate) struct Tokens {
    /// Each token's id. Where embeddings stand in for them they are 0, and no layer may hash them.
    pub(crate) ids: Vec<usize>,
    pub(crate) positions: Vec<usize>,
    pub(crate) sequences: Vec<Range<usize>>,
    /// Each token's row in the trace.
    pub(crate) trace_rows: Vec<usize>,
}

impl Tokens {
    /// One sequence from position 0.
    pub(crate) fn sequence(ids: &[usize]) -> Self {
        let counting = Vec::from_iter(0..ids.len());
        Self {
            ids: ids.to_vec(),
            positions: counting.clone(),
            sequences: Vec::from([0..ids.len(); 1]),
            trace_rows: counting,
        }
    }

    pub(crate) fn of(trace: &Trace) -> Self {
        let (mut trace_rows, mut sequences) = (Vec::new(), Vec::new());
        for passes in trace.passes.chunk_by(|a, b| a.sequence == b.sequence) {
            let start = trace_rows.len();
            trace_rows.extend(passes.iter().flat_map(|pass| &pass.rows));
            sequences.push(start..trace_rows.len());
        }
        Self {
            ids: trace_rows.iter().map(|&row| trace.input_ids.as_ref().map_or(0, |ids| ids[row])).collect(),
            positions: trace_rows.iter().map(|&row| trace.positions[row]).collect(),
            sequences,
            trace_rows,
        }
    }

    pub(crate) fn check_ids(&self, vocabulary: usize) -> Result<()> {
        if let Some(token) = self.ids.iter().position(|&id| id >= vocabulary) {
            let (row, id) = (self.trace_rows[token], self.ids[token]);
            bail!("token {row} has the id {id}, which is out of range for a vocabulary of {vocabulary}");
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(super) fn longest_sequence(&self) -> usize {
        self.sequences.iter().map(Range::len).max().unwrap_or(0)
    }

    /// The first token of the sequence that `token` is in.
    pub(crate) fn sequence_start(&self, token: usize) -> usize {
        self.sequences[self.sequences.partition_point(|sequence| sequence.end <= token)].start
    }

    /// The tokens that have a next one, for the prediction module.
    pub(super) fn all_but_last(&self) -> Vec<usize> {
        self.sequences.iter().flat_map(|sequence| sequence.start..sequence.end - 1).collect()
    }

    pub(super) fn chunk(&self, tokens: Range<usize>) -> Chunk {
        Chunk {
            tokens: self.ids[tokens.clone()].to_vec(),
            positions: self.positions[tokens].to_vec(),
            selection: None,
        }
    }
}
