//! Which of a trace's tensors can be judged, and their values as evidence.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use dsconform_golden::{RankFacts, Trace, TraceFile};
use dsconform_reference::{Attention, ModelSettings};
use dsconform_reports::StageResult;

use super::ranks::rank_facts;
use super::steps::{Flow, Step};
use super::tokens::Tokens;
use crate::judge::Evidence;
use crate::replay;

/// The optional list of the tokens that `logits` has rows for.
pub(super) const LOGIT_ROWS: &str = "logit_rows";
/// The log-probabilities of a few successors of each of those tokens, and which successors they are.
pub(super) const TOP_LOG_PROBABILITIES: &str = "top_log_probabilities";
pub(super) const TOP_TOKENS: &str = "top_tokens";
/// The most logits in one step of the head.
const MAX_LOGITS: usize = 1 << 22;

pub(super) struct Stages<'a> {
    file: &'a TraceFile,
    settings: &'a ModelSettings,
    tokens: &'a Tokens,
    /// The row of the logits for each token that has one, if not all do.
    logit_rows: Option<BTreeMap<usize, usize>>,
    pub(super) ranks: RankFacts,
    /// Tensors that cannot be judged, and why.
    pub(super) unusable: BTreeMap<String, &'static str>,
}

fn is_logits(name: &str) -> bool {
    ["logits", "log_probabilities", TOP_LOG_PROBABILITIES].contains(&name)
}

/// Whether it only says what a stage is of.
fn is_index(name: &str) -> bool {
    [LOGIT_ROWS, TOP_TOKENS].contains(&name)
}

/// The layer of a stage, and the rest of its name.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, leaf) = name.strip_prefix("layers.")?.split_once('.')?;
    Some((layer.parse().ok()?, leaf))
}

impl<'a> Stages<'a> {
    /// Checks the shapes that can be known up front, so that a wrong one does not end a long run.
    pub(super) fn new(file: &'a TraceFile, settings: &'a ModelSettings, tokens: &'a Tokens) -> Result<Self> {
        let mut stages = Self {
            file,
            settings,
            tokens,
            logit_rows: None,
            ranks: rank_facts(&file.trace)?,
            unusable: BTreeMap::new(),
        };
        if file.stages.contains_key(LOGIT_ROWS) {
            let token_of: BTreeMap<i64, usize> =
                tokens.trace_rows.iter().map(|&row| row as i64).zip(0..).collect();
            let listed = file.read(LOGIT_ROWS, None)?.to_i64();
            let rows = BTreeMap::from_iter(
                listed.iter().zip(0..).filter_map(|(row, place)| Some((*token_of.get(row)?, place))),
            );
            ensure!(
                rows.len() == listed.len(),
                "`{LOGIT_ROWS}` must list distinct rows below {}",
                tokens.len()
            );
            stages.logit_rows = Some(rows);
        }
        for (name, stored) in file.stages.iter().filter(|(name, _)| !is_index(name)) {
            if let Some((layer, _)) = split_layer(name).filter(|(layer, _)| *layer >= settings.layers.len()) {
                bail!(
                    "`{name}` is of layer {layer}, but the checkpoint has {} layers",
                    settings.layers.len()
                );
            }
            if let Some(expected) = stages.shape_of(name) {
                ensure!(
                    stored.shape == expected,
                    "`{name}` has shape {:?}, but the model gives {expected:?}",
                    stored.shape
                );
                ensure!(stored.dtype.is_float(), "`{name}` is {}, not a floating-point type", stored.dtype);
            }
            ensure!(
                !name.ends_with(".ids") || stored.shape.len() == 2,
                "`{name}` has shape {:?}, not [tokens, k]",
                stored.shape
            );
            let lacks_ids = name
                .strip_suffix("router.weights")
                .is_some_and(|layer| !stages.has(&format!("{layer}router.ids")));
            let is_table = stored.shape.len() == 1
                && (name.ends_with("rope.frequencies") || name.ends_with("softmax_scale"));
            if lacks_ids {
                stages.unusable.insert(name.clone(), "their order is unknown without the router's ids");
            } else if !is_table && (stored.shape.len() < 2 || stored.shape[0] != stages.row_count(name)) {
                stages.unusable.insert(name.clone(), "it does not have one row for each token");
            }
        }
        Ok(stages)
    }

    fn row_count(&self, name: &str) -> usize {
        match &self.logit_rows {
            Some(rows) if is_logits(name) => rows.len(),
            _ if name.starts_with("mtp.") => self.tokens.len() - self.tokens.sequences.len(),
            _ => self.tokens.len(),
        }
    }

    /// The shape of a stage that every engine can record.
    fn shape_of(&self, name: &str) -> Option<Vec<usize>> {
        let rows = self.row_count(name);
        let d = self.settings.hidden;
        let streams = self.settings.hyper_connections.as_ref().map(|hyper| hyper.streams);
        match split_layer(name).map(|(_, leaf)| leaf).or(name.strip_prefix("mtp.0.")).unwrap_or(name) {
            "out" | "mid" => Some([rows].into_iter().chain(streams).chain([d]).collect()),
            "embed" | "attn_in" | "attn_out" | "ffn_in" | "ffn_out" | "final_norm" => Some(vec![rows, d]),
            TOP_LOG_PROBABILITIES => Some(vec![rows, self.tokens.top_ids.values().next()?.len()]),
            leaf if is_logits(leaf) => Some(vec![rows, self.settings.vocabulary]),
            _ => None,
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.file.stages.contains_key(name)
    }

    /// The stages that could be judged.
    pub(super) fn names(&self) -> impl Iterator<Item = &'a String> {
        self.file.stages.keys().filter(|&name| !is_index(name) && !self.unusable.contains_key(name))
    }

    /// The steps of the head, over the tokens that have logits.
    pub(super) fn head_steps(&self) -> Vec<Step> {
        let rows = self
            .logit_rows
            .as_ref()
            .map_or_else(|| Vec::from_iter(0..self.tokens.len()), |rows| rows.keys().copied().collect());
        rows.chunks((MAX_LOGITS / self.settings.vocabulary).max(1))
            .map(|rows| Step::Head(rows.to_vec()))
            .collect()
    }

    /// The stage's row for each of `tokens`.
    pub(super) fn stored_rows(&self, name: &str, tokens: &[usize]) -> Vec<usize> {
        match &self.logit_rows {
            Some(rows) if is_logits(name) => tokens.iter().map(|token| rows[token]).collect(),
            _ if name.starts_with("mtp.") => {
                let mut kept = Vec::from_iter(
                    self.tokens.all_but_last().into_iter().map(|token| self.tokens.trace_rows[token]),
                );
                kept.sort_unstable();
                tokens
                    .iter()
                    .map(|&token| kept.partition_point(|&row| row < self.tokens.trace_rows[token]))
                    .collect()
            }
            _ => tokens.iter().map(|&token| self.tokens.trace_rows[token]).collect(),
        }
    }

    /// The stage `name` as the input of the first step.
    pub(super) fn flow(&self, name: &str) -> Result<Flow> {
        let stream = dsconform_reference::math::widen(&self.file.read(name, Some(&self.tokens.trace_rows))?)?;
        Ok(Flow { stream, selection: None })
    }

    /// The stages that `step` reaches, for `tokens`.
    pub(super) fn evidence(&self, step: &Step, tokens: &[usize]) -> Result<Evidence> {
        let mut evidence = Evidence::default();
        let trace: &Trace = &self.file.trace;
        for name in
            self.names().filter(|name| step.owns(name) || (*step == Step::Predict && *name == "final_norm"))
        {
            let rows = (self.file.stages[name].shape.len() > 1).then(|| self.stored_rows(name, tokens));
            replay::observe(
                &mut evidence,
                name,
                &self.file.read(name, rows.as_deref())?,
                trace,
                self.settings,
            )?;
        }
        let ratio = step.layer().map(|layer| match &self.settings.layers[layer].attention {
            Attention::Compressed(attention) => attention.ratio.max(1),
            _ => 1,
        });
        // Engines take a top-k of fixed width, and mask afterwards the entries that a token cannot see yet.
        for choice in evidence.choices.iter_mut().filter(|choice| choice.name.ends_with("indexer.ids")) {
            for (ids, &token) in choice.rows.iter_mut().zip(tokens) {
                let visible = (token - self.tokens.sequence_start(token) + 1) / ratio.unwrap_or(1);
                ids.iter_mut().filter(|id| **id >= visible as i64).for_each(|id| *id = -1);
            }
        }
        Ok(evidence)
    }

    /// Makes a breach's first index count the trace's own rows.
    pub(super) fn locate(&self, mut result: StageResult, tokens: &[usize]) -> StageResult {
        if let Some([row, _, ..]) = result.breach.as_mut().map(|breach| breach.element.as_mut_slice()) {
            *row = self.stored_rows(&result.name, &tokens[*row..=*row])[0];
        }
        result
    }
}
