//! `dsconform validate`.

use std::path::PathBuf;

use anyhow::Result;
use dsconform_reports::Record;
use dsconform_validate::{Job, LayerRange, Limits, ValidateOptions, validate};

use super::import::DumpFlags;
use super::output::{Answer, show_event};
use super::results::ReportFlag;

/// Judge a checkpoint against a trace, stage by stage, and name the first that diverges
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform validate ./model --golden engine.safetensors
  dsconform validate ./model --golden /tmp/dumper/run
  dsconform validate ./model-fp8 --golden bf16.safetensors --quantized
  dsconform validate ./model --golden engine.safetensors --layers 8..16")]
pub struct Validate {
    /// A folder, a GGUF file or a hub id
    checkpoint: String,
    /// A trace, a folder of dumped tensors, saved responses with log-probabilities, or llama-perplexity's logits
    #[arg(long, value_name = "TRACE")]
    golden: PathBuf,
    /// The engine's conventions, such as transformers or vllm [default: the trace's engine]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Judge the layers from A up to but not including B; only their shards are needed
    #[arg(long, value_name = "A..B")]
    layers: Option<LayerRange>,
    /// The checkpoint is a quantised copy of the traced one: allow what its formats should cost
    #[arg(long, alias = "quantised")]
    quantized: bool,
    /// The quantiser moved scales between weights, as AWQ does [default: what the checkpoint says]
    #[arg(long, requires = "quantized")]
    moved_scales: bool,
    /// Fail if the mean KL divergence from the trace's next-token distributions is larger
    #[arg(long, value_name = "NATS", value_parser = nats)]
    max_kl: Option<f64>,
    /// Fail if a smaller fraction of the tokens has the trace's likeliest successor
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    min_top_1: Option<f64>,
    /// The weights were changed on purpose, as by training: do not hold them to the golden's sketches
    #[arg(long)]
    no_sketches: bool,
    /// The engine rounded the inputs of quantised matrices to FP8
    #[arg(long)]
    fp8_activations: bool,
    /// The engine kept its KV cache in DeepSeek's FP8 format
    #[arg(long)]
    fp8_cache: bool,
    /// The format of the engine's KV cache, such as bfloat16 or fp8_per_tensor [default: the trace's]
    #[arg(long, value_name = "FORMAT", conflicts_with = "fp8_cache")]
    cache_dtype: Option<String>,
    /// Do not try the known faults on a failure
    #[arg(long)]
    no_diagnosis: bool,
    #[command(flatten)]
    report: ReportFlag,
    #[command(flatten)]
    dump: DumpFlags,
}

fn nats(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|nats| (0.0..f64::INFINITY).contains(nats)).ok_or("write a number from 0 up")
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("write a fraction from 0 to 1, such as 0.95")
}

impl Validate {
    pub fn run(self, json: bool) -> Result<Answer> {
        let is_stored = json || self.report.is_given();
        let pending = self.report.open(self.dump.inputs(&self.golden).and_checkpoint(&self.checkpoint))?;
        let Self {
            checkpoint,
            golden,
            profile,
            layers,
            quantized,
            fp8_activations,
            fp8_cache,
            cache_dtype,
            no_diagnosis,
            ..
        } = self;
        let options = ValidateOptions {
            profile,
            import: self.dump.options(),
            layers: layers.unwrap_or_default(),
            quantized,
            fp8_activations,
            fp8_cache,
            cache_dtype,
            moved_scales: self.moved_scales,
            skips_diagnosis: no_diagnosis,
            skips_sketches: self.no_sketches,
            skips_hashes: !is_stored,
            limits: Limits { max_kl: self.max_kl, min_top_1: self.min_top_1 },
        };
        let mut report = validate(&checkpoint, &golden, &options, &Job::new(&show_event))?;
        report.seconds = pending.seconds();
        pending.write(Record::Validate(report.clone()))?;
        Answer::of(report.verdict, &report)
    }
}
