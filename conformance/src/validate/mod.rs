//! `validate`: does this checkpoint compute what this trace holds, and where does it first not?

mod agreement;
pub(crate) mod cost;
mod diagnose;
pub(crate) mod engine;
mod gap;
mod lockstep;
mod phases;
pub(crate) mod plan;
pub(crate) mod ranks;
pub(crate) mod resume;
mod rough_weights;
mod session;
pub(crate) mod stages;
pub(crate) mod steps;
pub(crate) mod tokens;
mod walk;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::{Checkpoint, CheckpointWeights, WeightFormat};
use dsconform_golden::{ImportOptions, TraceFile};
use dsconform_reference::{FeedForward, Model, ModelSettings, weight_specs};
use dsconform_reports::{SkippedStage, UnreachedExperts, ValidateReport, Verdict};

use engine::Engine;
pub use plan::LayerRange;
use session::{Session, replica_count};
use stages::{Stages, split_layer};
use steps::Step;
use tokens::Tokens;
use walk::{Progress, Walk};

use crate::CheckpointVocabulary;
use crate::fingerprint::fingerprint;
use crate::job::{Event, Job, JobFolder, checkpoint_folder};
use crate::judge::Precision;

const STATE_FILE: &str = "state.safetensors";

/// How to read a trace, and how much of it.
#[derive(Clone, Debug, Default, Hash)]
pub struct ValidateOptions {
    /// The engine's profile, in place of the one that the trace names.
    pub profile: Option<String>,
    /// How a dump is read.
    pub import: ImportOptions,
    /// The layers to judge.
    pub layers: LayerRange,
    /// The checkpoint is a quantised copy of the one that was traced.
    pub quantized: bool,
    /// The engine rounded the inputs of quantised products to FP8, though the trace does not say so.
    pub fp8_activations: bool,
    /// The same for its attention cache.
    pub fp8_cache: bool,
    /// The known faults are not tried on a failure.
    pub skips_diagnosis: bool,
}

/// Judges each stage of the trace, dump or responses at `golden` against the checkpoint at `source`.
pub fn validate(source: &str, golden: &Path, options: &ValidateOptions, job: &Job) -> Result<ValidateReport> {
    let checkpoint = Checkpoint::open(source)?;
    let file = TraceFile::import(golden, &options.import, &CheckpointVocabulary::of(Some(&checkpoint)))?;
    let in_trace = || file.trace.name.clone();
    let mut notes = Vec::from_iter(
        checkpoint.config().problems().iter().map(|problem| format!("In the config: {problem}")),
    );
    notes.extend(file.trace.notes());
    let engine = Engine::of(&file, options, &mut notes).with_context(in_trace)?;
    let mut tokens = Tokens::of(&file.trace);
    let has_ids = file.trace.input_ids.is_some();
    let stored_settings = checkpoint.config().settings(Some(engine.profile))?;
    let mut settings = engine.adapt(&stored_settings);
    plan::absorb_if_chunked(&mut settings, &tokens);
    tokens.check_ids(settings.vocabulary).with_context(in_trace)?;
    tokens.read_top_ids(&file, settings.vocabulary).with_context(in_trace)?;

    let layers = options.layers.within(&settings)?;
    let stages = Stages::new(&file, &settings, &tokens).with_context(in_trace)?;
    let offered = plan::steps(&settings, &stages, &tokens, &layers, has_ids);
    // Nothing vouches for the steps after the last recorded stage.
    let last = offered.iter().rposition(|step| stages.names().any(|name| step.owns(name)));
    let steps = &offered[..last.map_or(0, |last| last + 1)];
    ensure!(!steps.is_empty(), "{}: there is no stage to judge in layers {layers:?}", in_trace());

    let weights = checkpoint.weights(&stored_settings);
    let formats = formats(&stored_settings, &weights, steps)?;
    let roughness = |name: &str| engine.roughness(&weights, name);
    let mut precision = Precision::of_engine(engine.profile, settings.family, engine.dtype);
    if engine.declares_quantization() {
        let errors =
            formats.iter().map(|(name, _)| roughness(name)).map(|rough| rough.weight.hypot(rough.input));
        precision.quantization = Some(errors.fold(0.0, f64::max));
    }
    let session = Session {
        settings: &settings,
        weights: &weights,
        roughness: &roughness,
        precision,
        tokens: &tokens,
        stages: &stages,
        fault: None,
    };

    let flow =
        plan::start(Model { settings: &settings, weights: &weights }, &stages, &tokens, &layers, has_ids)
            .with_context(in_trace)?;
    let fresh = Walk::new(flow.clone(), options.quantized);
    let folder = job.folder(&[&checkpoint_folder(source), file.path()], (source, options));
    let mut progress = run(&session, steps, fresh, job, &folder, &mut notes)
        .with_context(|| format!("validating {}", in_trace()))?;
    let is_ours = |name: &str| belongs_to(name, &layers, settings.layers.len());
    ranks::fail_dissents(&stages.ranks, &tokens, &mut progress.stages, is_ours);
    let failed = progress.stages.iter().find(|stage| stage.verdict == Verdict::Fail);
    let breach = failed.and_then(|stage| stage.breach.as_ref()).filter(|_| !options.skips_diagnosis);
    let explanation = breach.map(|breach| diagnose::explain(&session, steps, &flow, breach, job)).transpose();
    let explanation = explanation.with_context(|| format!("diagnosing {}", in_trace()))?.unwrap_or_default();
    folder.remove();

    let engine_name =
        ["engine", "engine_version"].iter().filter_map(|&key| file.trace.metadata.get(key).cloned());
    let mut report = ValidateReport::new(progress.stages, layers.clone(), tokens.len());
    (report.engine, report.profile) = (Vec::from_iter(engine_name).join(" "), engine.profile.name.to_owned());
    report.explanation = explanation;
    (report.checkpoint, report.model_layers) = (checkpoint_name(source), settings.layers.len());
    let rounding = (engine.dtype.short_name(), options.quantized, options.fp8_activations, options.fp8_cache);
    report.subject = fingerprint(&(
        &stored_settings,
        &tokens.ids,
        &tokens.positions,
        &report.engine,
        &report.profile,
        rounding,
    ))?;
    report.dtype = engine.dtype.short_name().to_owned();
    report.agreement = options.quantized.then(|| progress.agreement.figures());
    report.unreached_experts = progress
        .reached_experts
        .iter()
        .filter_map(|(&layer, reached)| unreached(&settings, layer, reached))
        .collect();
    report.skipped = skipped(&stages, &offered, is_ours, &report);

    let last_layer = steps.iter().rev().find_map(Step::layer);
    if last_layer != Some(layers.end - 1) {
        let first = last_layer.map_or(layers.start, |layer| layer + 1);
        notes.push(format!("The trace has no stage from layer {first} on, so those layers are not checked."));
        // A trace of the first few layers is a fair question. Layers that were asked for by number must be answered.
        if last_layer.is_none() || options.layers != LayerRange::default() {
            report.verdict = report.verdict.max(Verdict::Inconclusive);
        }
    }
    if report.verdict == Verdict::Fail {
        let is_quantized = formats.iter().any(|(_, format)| !matches!(format, WeightFormat::Plain(_)));
        if is_quantized && !engine.declares_quantization() {
            notes.push(QUANTIZATION_HINT.to_owned());
        }
        let is_whole = layers.len() == settings.layers.len();
        if let Some(traced) =
            file.trace.metadata.get("checkpoint_fingerprint").filter(|_| is_whole && !options.quantized)
            && weights.fingerprint("").is_ok_and(|own| own != *traced)
        {
            notes.push(
                "The trace was recorded from other weights: its checkpoint fingerprint differs.".to_owned(),
            );
        }
    }
    if report.stages.iter().all(|stage| stage.name == stages::TOP_LOG_PROBABILITIES) {
        notes.push(LOG_PROBABILITIES_HINT.to_owned());
    }
    report.notes = notes;
    Ok(report)
}

/// Each machine may keep a checkpoint in another place.
fn checkpoint_name(source: &str) -> String {
    let folder = checkpoint_folder(source).canonicalize().ok();
    let name = folder.as_deref().and_then(Path::file_name);
    name.map_or(source.to_owned(), |name| name.to_string_lossy().into_owned())
}

const LOG_PROBABILITIES_HINT: &str = "Log-probabilities alone cannot show a small fault, or say where one is. \
    `dsconform-capture` records each layer and the router's ids.";

const QUANTIZATION_HINT: &str = "The checkpoint is quantised. If the trace is of the unquantised model, add --quantized; \
    if the engine quantised its activations, add --fp8-activations.";

/// The format of every weight of the layers in `steps`. This finds a missing shard or tensor before any work.
fn formats(
    settings: &ModelSettings,
    weights: &CheckpointWeights,
    steps: &[Step],
) -> Result<Vec<(String, WeightFormat)>> {
    let layers = std::collections::BTreeSet::from_iter(steps.iter().filter_map(Step::layer));
    let is_needed = |name: &String| split_layer(name).is_some_and(|(layer, _)| layers.contains(&layer));
    let names = weight_specs(settings).into_iter().map(|spec| spec.name).filter(is_needed);
    names.map(|name| Ok((weights.format_of(&name)?, name)).map(|(format, name)| (name, format))).collect()
}

/// Takes the steps that an earlier run has not.
fn run(
    session: &Session,
    steps: &[Step],
    fresh: Walk,
    job: &Job,
    folder: &JobFolder,
    notes: &mut Vec<String>,
) -> Result<Progress> {
    // State that cannot be read is only work lost.
    let mut walk = Walk::load(&folder.path(STATE_FILE)).unwrap_or(fresh);
    let remaining = steps.get(walk.progress.steps_done..).unwrap_or_default();
    if let Some(done) = steps[..steps.len() - remaining.len()].iter().rev().find_map(Step::layer) {
        job.report(Event::Resumed(done + 1))?;
    }
    let free = usize::from(walk.free.is_some());
    let runs = 1 + replica_count(session.settings) + free;
    job.report(Event::Estimate(cost::estimate(session.settings, session.tokens, remaining, runs, 2 + free)))?;

    let mut saved = Some(Instant::now());
    for step in remaining {
        walk.take(session, step)?;
        if matches!(step, Step::FeedForward(_))
            && saved.is_some_and(|saved| saved.elapsed() >= job.save_every)
        {
            let saving = folder.create().and_then(|()| walk.save(&folder.path(STATE_FILE)));
            saved = saving
                .map(|()| Instant::now())
                .map_err(|error| notes.push(format!("This run could not have resumed: {error:#}")))
                .ok();
        }
        job.report(Event::Step(walk.progress.steps_done, steps.len()))?;
    }
    Ok(walk.progress)
}

fn unreached(
    settings: &ModelSettings,
    layer: usize,
    reached: &std::collections::BTreeSet<usize>,
) -> Option<UnreachedExperts> {
    let FeedForward::Experts(moe) = &settings.layers[layer].feed_forward else { return None };
    let experts = Vec::from_iter((0..moe.routed).filter(|expert| !reached.contains(expert)));
    (!experts.is_empty()).then_some(UnreachedExperts { layer, experts })
}

/// Whether a job for `layers`, of `count`, answers for the tensor `name`. Those of no layer go with the last.
fn belongs_to(name: &str, layers: &std::ops::Range<usize>, count: usize) -> bool {
    split_layer(name).map_or(layers.end == count && name != "embed", |(layer, _)| layers.contains(&layer))
}

/// This job's tensors that were not judged.
fn skipped(
    stages: &Stages,
    steps: &[Step],
    is_ours: impl Fn(&str) -> bool,
    report: &ValidateReport,
) -> Vec<SkippedStage> {
    let unjudged =
        stages.names().filter(|&name| report.stages.iter().all(|stage| stage.name != *name)).map(|name| {
            let is_owned = steps.iter().any(|step| step.owns(name));
            (
                name,
                if is_owned {
                    "the reference does not compute it here"
                } else {
                    "it is no stage of this model"
                },
            )
        });
    let all = stages
        .unusable
        .iter()
        .map(|(name, &reason)| (name, reason))
        .chain(unjudged)
        .filter(|(name, _)| is_ours(name));
    all.map(|(name, reason)| SkippedStage { name: name.clone(), reason: reason.to_owned() }).collect()
}
