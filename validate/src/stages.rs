//! Which of a trace's tensors can be judged, and their values as evidence.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use dsconform_golden::{RankFacts, TraceFile};
use dsconform_judge::{Evidence, Observation};
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::math::{tensor, values, widen};
use dsconform_reference::stage::{Block, Kind, Owner, Stage};
use dsconform_reference::{ModelSettings, Tensor};
use dsconform_reports::{SkippedStage, StageResult};

use crate::ranks::rank_facts;
use crate::steps::Step;
use crate::tokens::{LOGIT_ROWS, TOP_TOKENS, Tokens, renumbered};

/// The most logits in one step of the head.
const MAX_LOGITS: usize = 1 << 22;

pub(crate) struct Stages<'a> {
    file: &'a TraceFile,
    settings: ModelSettings,
    pub(crate) tokens: Tokens,
    /// The row of the logits for each token that has one, if not all do.
    logit_rows: Option<BTreeMap<usize, usize>>,
    pub(crate) ranks: RankFacts,
    /// Tensors that cannot be judged, and why.
    unusable: BTreeMap<String, &'static str>,
}

/// Whether `logit_rows` applies to it.
fn is_logits(name: &str) -> bool {
    Stage::parse(name).is_some_and(|stage| stage.owner == Owner::Model && stage.block == Block::Head)
}

/// For the stage of a draft step, the tokens at the end of each sequence that have no row.
fn lookahead(name: &str) -> Option<usize> {
    if let Owner::Prediction(depth) = Owner::split(name).0 { Some(depth.saturating_add(1)) } else { None }
}

/// Whether it only says what a stage is of.
fn is_index(name: &str) -> bool {
    [LOGIT_ROWS, TOP_TOKENS].contains(&name)
}

impl<'a> Stages<'a> {
    /// Checks the shapes that can be known up front, so that a wrong one does not end a long run.
    pub(crate) fn new(file: &'a TraceFile, settings: &ModelSettings) -> Result<Self> {
        let mut tokens = Tokens::of(&file.trace);
        tokens.check_ids(settings.vocabulary)?;
        tokens.read_top_ids(file, settings.vocabulary)?;
        let mut stages = Self {
            file,
            settings: settings.clone(),
            tokens,
            logit_rows: None,
            ranks: rank_facts(&file.trace)?,
            unusable: BTreeMap::new(),
        };
        if file.stages.contains_key(LOGIT_ROWS) {
            let token_of: BTreeMap<i64, usize> =
                stages.tokens.trace_rows.iter().map(|&row| row as i64).zip(0..).collect();
            let listed = file.read(LOGIT_ROWS, None)?.to_i64();
            let rows = BTreeMap::from_iter(
                listed.iter().zip(0..).filter_map(|(row, place)| Some((*token_of.get(row)?, place))),
            );
            ensure!(
                rows.len() == listed.len(),
                "`{LOGIT_ROWS}` must list distinct rows below {}",
                stages.tokens.len()
            );
            stages.logit_rows = Some(rows);
        }
        for (name, stored) in file.stages.iter().filter(|(name, _)| !is_index(name)) {
            if let Some(layer) = Owner::layer_of(name).filter(|&layer| layer >= settings.layers.len()) {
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
                Kind::of(name) != Kind::Ids || stored.shape.len() == 2,
                "`{name}` has shape {:?}, not [tokens, k]",
                stored.shape
            );
            let lacks_ids =
                Kind::of(name) == Kind::RouterWeights && !stages.has(&name.replace("weights", "ids"));
            let is_table = stored.shape.len() == 1 && Kind::of(name) == Kind::Constant;
            if lacks_ids {
                stages.unusable.insert(name.clone(), "their order is unknown without the router's ids");
            } else if !is_table && (stored.shape.len() < 2 || stored.shape[0] != stages.row_count(name)) {
                stages.unusable.insert(name.clone(), "it does not have one row for each token");
            }
        }
        settings.image_token.map(|id| stages.tokens.read_images(file, id)).transpose()?;
        Ok(stages)
    }

    /// The same stages, with these `tokens` alone.
    pub(crate) fn subset(&self, tokens: &[usize]) -> Self {
        Self {
            file: self.file,
            settings: self.settings.clone(),
            tokens: self.tokens.subset(tokens),
            logit_rows: self.logit_rows.as_ref().map(|rows| renumbered(rows, tokens)),
            ranks: self.ranks.clone(),
            unusable: self.unusable.clone(),
        }
    }

    fn row_count(&self, name: &str) -> usize {
        match &self.logit_rows {
            Some(rows) if is_logits(name) => rows.len(),
            _ => self.tokens.shortened(lookahead(name).unwrap_or(0)).map(|sequence| sequence.len()).sum(),
        }
    }

    /// The shape of a stage that every engine can record.
    fn shape_of(&self, name: &str) -> Option<Vec<usize>> {
        let rows = self.row_count(name);
        let d = self.settings.hidden;
        let streams = self.settings.hyper_connections.as_ref().map(|hyper| hyper.streams);
        match Kind::of(name) {
            Kind::Stream => Some([rows].into_iter().chain(streams).chain([d]).collect()),
            Kind::LatePre => Some([rows].into_iter().chain(streams).collect()),
            Kind::Embedding | Kind::SublayerInput | Kind::SublayerOutput | Kind::FinalNorm => {
                Some(vec![rows, d])
            }
            Kind::TopLogits => Some(vec![rows, self.tokens.top_ids.values().next()?.len()]),
            Kind::Logits => Some(vec![rows, self.settings.vocabulary]),
            _ => None,
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.file.stages.contains_key(name)
    }

    /// The stages that could be judged.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'a String> {
        self.file.stages.keys().filter(|&name| !is_index(name) && !self.unusable.contains_key(name))
    }

    /// The steps of the head, over the tokens that have logits.
    pub(crate) fn head_steps(&self) -> Vec<Step> {
        let rows = self.tokens_with_logits();
        rows.chunks((MAX_LOGITS / self.settings.vocabulary).max(1))
            .map(|rows| Step::Head(rows.to_vec()))
            .collect()
    }

    pub(crate) fn tokens_with_logits(&self) -> Vec<usize> {
        self.logit_rows
            .as_ref()
            .map_or_else(|| Vec::from_iter(0..self.tokens.len()), |rows| rows.keys().copied().collect())
    }

    /// The stage's row for each of `tokens`.
    pub(crate) fn stored_rows(&self, name: &str, tokens: &[usize]) -> Vec<usize> {
        match &self.logit_rows {
            Some(rows) if is_logits(name) => tokens.iter().map(|token| rows[token]).collect(),
            _ if let Some(count) = lookahead(name) => {
                let mut kept = Vec::from_iter(
                    self.tokens.all_but_last(count).into_iter().map(|token| self.tokens.trace_rows[token]),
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

    /// The rows of the stage `name` for `tokens`.
    pub(crate) fn read(&self, name: &str, tokens: Range<usize>) -> Result<Tensor> {
        Ok(widen(&self.file.read(name, Some(&self.tokens.trace_rows[tokens]))?)?)
    }

    /// The stages that `step` reaches, for `tokens`.
    pub(crate) fn evidence(&self, step: &Step, tokens: &[usize]) -> Result<Evidence> {
        self.evidence_of(tokens, |name| step.reaches(name) || self.is_shared_with(step, name))
    }

    /// Whether `step` reads the stage `name` of an earlier layer.
    pub(crate) fn is_shared_with(&self, step: &Step, name: &str) -> bool {
        let (&Step::Attention(layer), (Owner::Layer(source), leaf)) = (step, Owner::split(name)) else {
            return false;
        };
        self.settings.layers[layer].attention.borrowed_stages().contains(&(source, leaf))
    }

    /// The stages whose names are `wanted`, for `tokens`.
    pub(crate) fn evidence_of(&self, tokens: &[usize], wanted: impl Fn(&str) -> bool) -> Result<Evidence> {
        let mut evidence = Evidence::default();
        for name in self.names().filter(|name| wanted(name)) {
            let rows = (self.file.stages[name].shape.len() > 1).then(|| self.stored_rows(name, tokens));
            evidence.follow_stage(name, &self.file.read(name, rows.as_deref())?);
        }
        let mut rotated = evidence.values.iter_mut().filter(|stage| Kind::of(&stage.name) == Kind::Rotated);
        rotated.try_for_each(|stage| self.restore_layout(stage))?;
        Ok(evidence)
    }

    /// Puts RoPE's output back in the model's own layout. Some engines read interleaved pairs and write them
    /// half-split, which changes no attention logit.
    fn restore_layout(&self, rotated: &mut Observation) -> Result<()> {
        let Some(written) = self.file.trace.metadata.get("rotated_layout") else { return Ok(()) };
        let written: Layout = serde_json::from_value(written.as_str().into())?;
        let (a, b) = written.unpair(&tensor(std::mem::take(&mut rotated.values), rotated.shape.clone())?)?;
        rotated.values = values(&self.settings.layers[0].attention.rotary().layout.pair(&a, &b)?)?;
        Ok(())
    }

    /// The tensors that are not among the `judged` stages, each with the reason.
    pub(crate) fn skipped(&self, judged: &[StageResult]) -> Vec<SkippedStage> {
        let unjudged = self.names().filter(|&name| judged.iter().all(|stage| stage.name != *name));
        let reason = |name: &str| match Stage::parse(name) {
            Some(_) => "the reference does not compute it here",
            None => "it is no stage of this model",
        };
        let all = self.unusable.iter().map(|(name, &reason)| (name, reason));
        let all = all.chain(unjudged.map(|name| (name, reason(name))));
        all.map(|(name, reason)| SkippedStage { name: name.clone(), reason: reason.to_owned() }).collect()
    }

    /// Makes a violation's first index count the trace's own rows.
    pub(crate) fn locate(&self, mut result: StageResult, tokens: &[usize]) -> StageResult {
        if let Some([row, _, ..]) = result.breach.as_mut().map(|breach| breach.element.as_mut_slice()) {
            *row = self.stored_rows(&result.name, &tokens[*row..=*row])[0];
        }
        result
    }
}
