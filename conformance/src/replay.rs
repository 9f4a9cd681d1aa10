//! Runs the reference over the tokens of a trace, and turns the trace's stages into evidence.

use anyhow::{Context, Result, ensure};
use dsconform_golden::Trace;
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::math::{tensor, values};
use dsconform_reference::{Chunk, Model, ModelSettings, State};
use dsconform_tensor::Tensor;

use crate::judge::{Computation, Evidence, Observation, ObservedChoice};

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
    Ok(Box::new(move |probe| {
        sequences.iter().try_for_each(|chunks| {
            let mut state = State::default();
            chunks.iter().try_for_each(|chunk| model.forward(chunk, &mut state, probe).map(drop))
        })
    }))
}

/// The stages of `trace`, each followed, so that every stage is judged from the trace's own earlier values.
pub fn evidence(trace: &Trace, settings: &ModelSettings) -> Result<Evidence> {
    let order: Vec<usize> = trace.passes.iter().flat_map(|pass| pass.rows.clone()).collect();
    let mut evidence = Evidence::default();
    for (name, stage) in &trace.stages {
        let is_per_token = stage.shape().len() != 1;
        let ordered = is_per_token.then(|| in_order(stage, &order)).transpose();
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
    let size = bytes.len() / order.len();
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
