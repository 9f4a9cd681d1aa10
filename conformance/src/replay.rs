//! Runs the reference over the tokens of a trace, and turns the trace's stages into evidence.

use anyhow::{Context, Result, ensure};
use dsconform_golden::Trace;
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::math::{tensor, values};
use dsconform_reference::{Chunk, Model, ModelSettings, State};
use dsconform_tensor::Tensor;

use crate::judge::{Computation, Evidence, Observation, ObservedChoice};

/// The stage `[T, vocabulary]` of an engine that shows no logits.
pub(crate) const LOG_PROBABILITIES: &str = "log_probabilities";

/// How a sequence's tokens are fed to the reference. The results are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feed {
    /// All at once.
    Whole,
    /// In the engine's own forward calls, through the caches.
    Steps,
}

/// The reference's computation of `trace`: sequence by sequence, in the order of [`evidence`].
pub fn computation<'a>(model: Model<'a>, trace: &Trace, feed: Feed) -> Result<Computation<'a>> {
    let ids =
        trace.input_ids.as_ref().with_context(|| format!("{}: there are no `input_ids`", trace.name))?;
    let chunk = |rows: &[usize]| Chunk {
        tokens: rows.iter().map(|&row| ids[row]).collect(),
        positions: rows.iter().map(|&row| trace.positions[row]).collect(),
        selection: None,
    };
    let sequences = trace.passes.chunk_by(|a, b| a.sequence == b.sequence).map(|passes| match feed {
        Feed::Whole => vec![chunk(&Vec::from_iter(passes.iter().flat_map(|pass| pass.rows.clone())))],
        Feed::Steps => passes.iter().map(|pass| chunk(&pass.rows)).collect(),
    });
    let sequences: Vec<Vec<Chunk>> = sequences.collect();
    let modules = trace.stages.keys().map(|name| lookahead(name)).max().unwrap_or(0);
    ensure!(
        modules <= model.settings.prediction_layers.len(),
        "{}: the model has no `mtp.{}`",
        trace.name,
        modules - 1
    );
    let has_log_probabilities = trace.stages.contains_key(LOG_PROBABILITIES);
    Ok(Box::new(move |probe| {
        for chunks in &sequences {
            let tokens = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.tokens.clone()));
            let mut state = State::default();
            let mut start = 0;
            for chunk in chunks {
                let output = model.forward(chunk, &mut state, probe)?;
                if has_log_probabilities {
                    let lse = softmax(&probe.enter("sampler").wide(), &output.logits, None)?.lse;
                    probe.add(LOG_PROBABILITIES, &output.logits, &lse.neg()?)?;
                }
                model.predictions(
                    modules,
                    &output,
                    &chunk.positions,
                    &tokens[start + 1..],
                    &mut state,
                    probe,
                )?;
                start += chunk.tokens.len();
            }
        }
        Ok(())
    }))
}

/// How many later tokens the stage `name` needs: `K + 1` in prediction module `K`, otherwise none.
fn lookahead(name: &str) -> usize {
    let depth = || name.strip_prefix("mtp.")?.split('.').next()?.parse::<u8>().ok();
    depth().map_or(0, |depth| usize::from(depth) + 1)
}

/// The rows of a stage in the order computed. The stage has none for each sequence's last `lookahead` tokens.
fn row_order(trace: &Trace, lookahead: usize) -> Vec<usize> {
    let mut tokens = Vec::new();
    for passes in trace.passes.chunk_by(|a, b| a.sequence == b.sequence) {
        let own = Vec::from_iter(passes.iter().flat_map(|pass| &pass.rows));
        tokens.extend(&own[..own.len().saturating_sub(lookahead)]);
    }
    let mut stored: Vec<&usize> = tokens.clone();
    stored.sort();
    tokens.iter().map(|token| stored.partition_point(|other| other < token)).collect()
}

/// The stages of `trace`, each followed, so that every stage is judged from the trace's own earlier values.
pub fn evidence(trace: &Trace, settings: &ModelSettings) -> Result<Evidence> {
    let mut evidence = Evidence::default();
    for (name, stage) in &trace.stages {
        let is_per_token = stage.shape().len() != 1;
        let ordered = is_per_token.then(|| in_order(stage, &row_order(trace, lookahead(name)))).transpose();
        let ordered = ordered.with_context(|| format!("{}: `{name}`", trace.name))?;
        observe(&mut evidence, name, ordered.as_ref().unwrap_or(stage), trace, settings)?;
    }
    Ok(evidence)
}

/// Adds one stage of `trace`, whose rows are in the order that the reference computes them.
pub(crate) fn observe(
    evidence: &mut Evidence,
    name: &str,
    stage: &Tensor,
    trace: &Trace,
    settings: &ModelSettings,
) -> Result<()> {
    if name.ends_with(".ids") {
        evidence.choices.push(ObservedChoice::new(name, stage));
        return Ok(());
    }
    let mut observation = Observation::new(name, stage).follow();
    if stage.shape().len() == 1 {
        // A table or a scalar, whose small entries matter as much as its large ones.
        observation = observation.elementwise();
    } else if name.ends_with("attn.q_rope") || name.ends_with("attn.k_rope") {
        repair(&mut observation, trace, settings)?;
    }
    evidence.values.push(observation);
    Ok(())
}

/// The rows of `stage`, one for each token, in `order`.
fn in_order(stage: &Tensor, order: &[usize]) -> Result<Tensor> {
    ensure!(
        stage.shape().first() == Some(&order.len()),
        "its shape is {:?}, for {} tokens",
        stage.shape(),
        order.len()
    );
    let bytes = stage.to_bytes();
    let size = bytes.len() / order.len().max(1);
    let rows: Vec<_> = order.iter().map(|row| &bytes[row * size..][..size]).collect();
    Ok(Tensor::from_bytes(stage.dtype(), stage.shape(), &rows.concat())?)
}

/// Puts rotated channels back in the model's own pairing. Some engines read interleaved pairs and write them
/// half-split, which changes no score.
fn repair(rotated: &mut Observation, trace: &Trace, settings: &ModelSettings) -> Result<()> {
    let (Some(written), Some(layer)) = (trace.metadata.get("rotated_layout"), settings.layers.first()) else {
        return Ok(());
    };
    let written: Layout = serde_json::from_value(written.as_str().into())?;
    let (a, b) = written.unpair(&tensor(std::mem::take(&mut rotated.values), rotated.shape.clone())?)?;
    rotated.values = values(&layer.attention.rotary().layout.pair(&a, &b)?)?;
    Ok(())
}
