//! What a user asked about and no stage judged. A result with such a gap is inconclusive at best.

use dsconform_reference::stage::{Kind, Owner, Part, Stage};
use dsconform_reports::{SkippedStage, StageResult, ValidateReport};

use crate::driver::Driver;

/// The names that one message lists.
const LISTED: usize = 4;

/// Each gap as a sentence. The head is asked about if the user named no layers, so that the question `is_whole`.
pub(crate) fn gaps(driver: &Driver, report: &ValidateReport, is_whole: bool) -> Vec<String> {
    let mut gaps = Vec::new();
    let layers = &driver.layers;
    let judged = report.stages.iter().filter_map(|stage| layers_before(driver, stage)).max();
    let first = judged.unwrap_or(0).max(layers.start);
    let narrower = match first {
        _ if first == layers.start => String::new(),
        _ => format!(" `--layers {}..{first}` asks only about what it covers.", layers.start),
    };
    if first < layers.end {
        gaps.push(format!(
            "The trace has no stage that shows the output of the layers from layer {first} on.{narrower}"
        ));
    } else if is_whole && !report.has_logits() {
        gaps.push(format!("The trace has no logits, so the LM head is not judged.{narrower}"));
    }
    gaps.extend(hidden_by_rounding(driver));
    let unjudged = Vec::from_iter(report.skipped.iter().filter(|tensor| looks_like_stage(&tensor.name)));
    if !unjudged.is_empty() {
        let describe = |tensor: &&SkippedStage| format!("`{}` ({})", tensor.name, tensor.reason);
        let listed = Vec::from_iter(unjudged.iter().take(LISTED).map(describe)).join(", ");
        let rest = if unjudged.len() > LISTED {
            format!(" and {} more", unjudged.len() - LISTED)
        } else {
            String::new()
        };
        gaps.push(format!(
            "Tensors that look like stages were not judged: {listed}{rest}. Correct them, or remove them from the trace."
        ));
    }
    gaps
}

/// FP4 moves a value by a tenth of its size, and a budget that allows for that lets even a wrong mask pass.
fn hidden_by_rounding(driver: &Driver) -> Option<String> {
    let needed =
        driver.layers.clone().flat_map(|layer| driver.settings.layers[layer].attention.fp4_stages(layer));
    let missing =
        needed.map(|(layer, leaf)| format!("layers.{layer}.{leaf}")).find(|name| !driver.stages.has(name))?;
    Some(format!(
        "The model's FP4 rounding could hide almost any fault in attention, unless the trace holds the rounded values. \
         It lacks `{missing}`."
    ))
}

/// The number of leading layers whose whole result flows into `stage`.
fn layers_before(driver: &Driver, stage: &StageResult) -> Option<usize> {
    let stage = Stage::parse(&stage.name)?;
    // Hyper-connections have weights between a sublayer's output and the stream.
    let is_output = stage.kind == Kind::Stream
        || (stage.kind == Kind::SublayerOutput && driver.settings.hyper_connections.is_none());
    match stage.owner {
        Owner::Layer(layer) => Some(layer + usize::from(stage.part == Part::FeedForward && is_output)),
        Owner::Model if stage.part == Part::Head => Some(driver.settings.layers.len()),
        Owner::Model | Owner::Prediction(_) => None,
    }
}

/// A stage's own name, or one that is misspelt or has a prefix, such as `model.layers.3.attn_output`.
fn looks_like_stage(name: &str) -> bool {
    let name = name.to_lowercase();
    let words = Vec::from_iter(name.split(['.', '_', '/', '-']));
    let names_layer =
        |pair: &[&str]| ["layers", "layer", "mtp"].contains(&pair[0]) && pair[1].parse::<usize>().is_ok();
    let leaf = name.rsplit(['.', '/']).next().unwrap_or(&name);
    words.windows(2).any(names_layer)
        || [name.clone(), leaf.to_owned(), format!("layers.0.{leaf}")]
            .iter()
            .any(|own| Stage::parse(own).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misspelt_stages_are_told_from_other_tensors() {
        for name in
            ["layers.0.attn_output", "model.layers.3.out", "layer_2/x", "Logits", "model.logits", "ffn_out"]
        {
            assert!(looks_like_stage(name), "{name}");
        }
        for name in ["attention_mask", "labels", "num_layers", "timing.3"] {
            assert!(!looks_like_stage(name), "{name}");
        }
    }
}
