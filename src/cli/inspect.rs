//! `dsconform inspect`.

use anyhow::Result;
use dsconform_checkpoint::{Checkpoint, Depth, Findings, Inspection};
use dsconform_reports::{InspectReport, LayerKind, ModelSummary, Remark, Remarks, WeightSummary};

use super::output::{Answer, show_progress};

/// Show what a config resolves to, and find what is missing or broken in a checkpoint
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform inspect config.json
  dsconform inspect models/DeepSeek-V3 --scan
  dsconform inspect deepseek-ai/DeepSeek-V3@main --json")]
pub struct Inspect {
    /// A checkpoint's folder, one of its safetensors files, a GGUF file, a hub id, or a config alone
    #[arg(value_name = "CHECKPOINT|CONFIG")]
    source: String,
    /// Read every value too: NaN, infinity, zeroed data, bad scales, expert ids, lost precision, fp16 overflow
    #[arg(long)]
    scan: bool,
}

impl Inspect {
    pub fn run(self) -> Result<Answer> {
        let checkpoint = Checkpoint::open(&self.source)?;
        let depth = match (self.scan, checkpoint.is_named_by_config()) {
            (true, _) => Depth::Values,
            (false, true) => Depth::Config,
            (false, false) => Depth::Headers,
        };
        let inspection = checkpoint.inspect(depth, &show_progress)?;
        let model = model_summary(&inspection);
        let weights = inspection.inventory.map(|inventory| WeightSummary {
            shards: inventory.shards,
            tensors: inventory.tensors,
            bytes: inventory.bytes,
            formats: inventory.formats.iter().map(|(format, &count)| (format.to_string(), count)).collect(),
            scanned: self.scan,
        });
        let report = InspectReport::new(&self.source, model, weights, remarks(inspection.findings));
        Answer::of(report.verdict, &report)
    }
}

fn model_summary(inspection: &Inspection) -> ModelSummary {
    let Inspection { settings, parameters, .. } = inspection;
    let kinds = inspection.layer_kinds.iter().cloned();
    ModelSummary {
        family: settings.family.name.to_owned(),
        layers: settings.layers.len(),
        hidden_size: settings.hidden,
        vocab_size: settings.vocabulary,
        softmax_scale: settings.layers.first().map_or(0.0, |layer| layer.attention.softmax_scale()),
        streams: settings.hyper_connections.as_ref().map_or(1, |hyper| hyper.streams),
        parameters: parameters.total,
        active_parameters: parameters.active,
        prediction_parameters: parameters.prediction,
        quantization: inspection.quantization.clone(),
        layer_kinds: kinds
            .map(|kind| LayerKind {
                part: kind.part.to_owned(),
                description: kind.description,
                layers: kind.layers,
            })
            .collect(),
    }
}

pub(super) fn remarks(Findings { problems, warnings, notes }: Findings) -> Remarks {
    let list = |messages: Vec<String>| messages.into_iter().map(|message| Remark { message }).collect();
    Remarks { problems: list(problems), warnings: list(warnings), notes: list(notes) }
}
