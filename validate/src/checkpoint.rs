//! `validate`: does this checkpoint compute what this trace holds, and where does it first not?

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::{Checkpoint, Derivation, Module};
use dsconform_golden::TraceFile;
use dsconform_reference::stage::{Block, Kind, LOG_PROBABILITIES, Part, Stage};
use dsconform_reference::{FeedForward, ModelSettings};
use dsconform_reports::{Explanation, UnreachedExperts, ValidateReport, Verdict};

use crate::fingerprint::{fingerprint, trace_fingerprint};
use crate::job::{Event, Job, JobFolder, checkpoint_folder};
use crate::steps::Step;
use crate::stored_model::StoredModel;
use crate::undeclared::undeclared_precision;
use crate::walk::{Progress, Walk};
use crate::weight_check::{WeightCheck, WeightFindings, config_problems, modules};
use crate::{CheckpointVocabulary, Driver, Engine, LayerRange, ValidateOptions, coverage, unexercised};

const STATE_FILE: &str = "state.safetensors";
const WEIGHTS_FILE: &str = "weights.json";

/// Judges each stage of the trace, dump or responses at `golden` against the checkpoint at `source`.
pub fn validate(source: &str, golden: &Path, options: &ValidateOptions, job: &Job) -> Result<ValidateReport> {
    let checkpoint = Checkpoint::open(source)?;
    let mut file = TraceFile::import(golden, &options.import, &CheckpointVocabulary::of(Some(&checkpoint)))?;
    let trace_name = file.trace.name.clone();
    let in_trace = || trace_name.clone();
    let mut notes = file.trace.notes();
    let engine = Engine::of(&file, options, &mut notes).with_context(in_trace)?;
    let stored_settings = checkpoint.config().settings(Some(engine.profile))?;
    let weights = checkpoint.weights(&stored_settings);
    let derivation = match options.quantized {
        false => Derivation::Converted,
        true if options.moved_scales || weights.has_moved_scales() => Derivation::MovedScales,
        true => Derivation::Quantized,
    };
    if derivation == Derivation::MovedScales {
        file.stages.retain(|name, _| Stage::parse(name).is_none_or(|stage| !has_channel_scales(stage)));
        notes.push(MOVED_SCALES_NOTE.to_owned());
    }
    let stored = StoredModel::new(&stored_settings, &weights);
    let driver = stored.driver(&file, &engine, options.layers).with_context(in_trace)?;
    let Driver { settings, layers, .. } = &driver;
    let tokens = driver.tokens();

    if options.limits.is_set() {
        require_whole_run(&driver).with_context(in_trace)?;
    }
    let mut problems = config_problems(&checkpoint, &file, layers.clone())?;

    let file_fingerprints = match options.skips_hashes {
        true => Default::default(),
        false => weights.file_fingerprints(&job.state_folder.with_file_name("hashes"))?,
    };
    let folder = job.folder(&[&checkpoint_folder(source), file.path()], (source, options));
    let check = WeightCheck { weights: &weights, watched: &stored.watched, file: &file, options, derivation };
    let (progress, weight_findings) = run(&driver, &engine, &check, job, &folder, &mut notes)
        .with_context(|| format!("validating {}", in_trace()))?;
    let (stages, skipped) = driver.conclude(progress.stages);
    let failed = stages.iter().find(|stage| stage.verdict == Verdict::Fail);
    let mut explanation = Explanation::default();
    if let Some(breach) = failed.and_then(|stage| stage.breach.as_ref()).filter(|_| !options.skips_diagnosis)
    {
        job.report(Event::Diagnosing)?;
        explanation = driver
            .explain(breach, &|done, count| job.report(Event::Step(done, count)))
            .with_context(|| format!("diagnosing {}", in_trace()))?;
        let passes = |coarser: &Engine| {
            stored.driver(&file, coarser, options.layers)?.span_of(breach)?.passes_at(&breach.stage)
        };
        if !explanation.names_a_cause() {
            notes.extend(undeclared_precision(&engine, passes)?);
        }
    }
    folder.remove();

    let engine_name =
        ["engine", "engine_version"].iter().filter_map(|&key| file.trace.metadata.get(key).cloned());
    let mut report = ValidateReport::new(stages, layers.clone(), tokens.len());
    (report.engine, report.profile) = (Vec::from_iter(engine_name).join(" "), engine.profile.name.to_owned());
    report.explanation = explanation;
    (report.checkpoint, report.model_layers) = (checkpoint_name(source), settings.layers.len());
    report.subject = subject(&stored_settings, &file, &engine, options)?;
    report.weights = file_fingerprints;
    report.dtype = engine.dtype.short_name().to_owned();
    report.sketched_weights = weight_findings.sketched;
    problems.extend(weight_findings.problems());
    if report.first_divergence.is_none() {
        problems.extend_from_slice(&weight_findings.misfits);
    }
    let mut gaps = Vec::new();
    if runs_freely(options) {
        let figures = progress.agreement.figures();
        match progress.agreement.unexplained_drift().filter(|_| options.quantized) {
            Some((Verdict::Fail, message)) => problems.push(message),
            doubt => gaps.extend(doubt.map(|(_, message)| message)),
        }
        problems.extend(options.limits.broken_by(&figures));
        report.agreement = Some(figures);
        report.layer_costs = progress.agreement.layer_costs();
    }
    report.unreached_experts = progress
        .reached_experts
        .iter()
        .filter_map(|(&layer, reached)| unreached(settings, layer, reached))
        .collect();
    report.skipped = skipped;
    gaps.extend(coverage::gaps(&driver, &report, options.layers == LayerRange::default()));
    gaps.extend(unexercised::gaps(&driver, &report.stages, &check));
    gaps.extend(check.unsketched(&stored.formats(&driver.steps)?));
    report.add_findings(problems, gaps);

    if report.verdict == Verdict::Fail {
        let is_quantized = stored.formats(&driver.steps)?.iter().any(|(_, format)| format.is_quantized());
        if is_quantized && !engine.declares_quantization() {
            notes.push(QUANTIZATION_HINT.to_owned());
        }
        let starts_at_norm =
            report.first_divergence.as_ref().is_some_and(|stage| Kind::of(stage) == Kind::SublayerInput);
        if derivation == Derivation::Quantized && starts_at_norm {
            notes.push(MOVED_SCALES_HINT.to_owned());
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
    if report.stages.iter().all(|stage| Kind::of(&stage.name) == Kind::TopLogits) {
        notes.push(LOG_PROBABILITIES_HINT.to_owned());
    }
    if !tokens.images.is_empty() {
        let count = tokens.images.len();
        notes.push(format!(
            "The image encoder is not judged: the `embed` of {count} image tokens is taken as given."
        ));
    }
    if checkpoint.config().has_dspark() {
        notes.push("The DSpark drafter is not judged: its weights are scanned, but never run.".to_owned());
    }
    report.notes = notes;
    Ok(report)
}

/// What the parts of one validation have in common, apart from the weights.
fn subject(
    settings: &ModelSettings,
    file: &TraceFile,
    engine: &Engine,
    options: &ValidateOptions,
) -> Result<String> {
    // The engine and the trace show the effect of `profile` and `import`. Only a whole run has `limits`.
    let ValidateOptions {
        quantized,
        moved_scales,
        fp8_activations,
        fp8_cache,
        cache_dtype,
        skips_sketches,
        skips_hashes,
        profile: _,
        import: _,
        limits: _,
        layers: _,
        skips_diagnosis: _,
    } = options;
    let options = (quantized, moved_scales, fp8_activations, fp8_cache, cache_dtype, skips_sketches);
    let engine = (engine.profile.name, engine.dtype.short_name());
    let trace = (!skips_hashes).then(|| trace_fingerprint(file)).transpose()?;
    fingerprint(&(env!("CARGO_PKG_VERSION"), settings, engine, options, trace))
}

/// Whether a stage may lie between a weight that has given up a scale and those that have taken it.
fn has_channel_scales(stage: Stage) -> bool {
    let is_kept = matches!(stage.kind, Kind::Stream | Kind::SublayerOutput | Kind::Ids);
    matches!(stage.part, Part::Attention | Part::FeedForward)
        && !is_kept
        && !matches!(stage.block, Block::Router | Block::HyperConnections)
}

fn runs_freely(options: &ValidateOptions) -> bool {
    options.quantized || options.limits.is_set()
}

/// KL divergence and top-1 agreement are those of the whole model, and need every logit of some tokens.
fn require_whole_run(driver: &Driver) -> Result<()> {
    const FLAGS: &str = "--max-kl and --min-top-1";
    let is_whole = driver.layers.len() == driver.settings.layers.len();
    ensure!(is_whole, "{FLAGS} measure the whole model, so they cannot go with --layers");
    let has_logits = driver.stages.names().any(|name| ["logits", LOG_PROBABILITIES].contains(&name.as_str()));
    ensure!(has_logits, "{FLAGS} need `logits` or `{LOG_PROBABILITIES}`, and the trace has neither");
    Ok(())
}

/// Each machine may keep a checkpoint in another place.
fn checkpoint_name(source: &str) -> String {
    let folder = checkpoint_folder(source).canonicalize().ok();
    let name = folder.as_deref().and_then(Path::file_name);
    name.map_or(source.to_owned(), |name| name.to_string_lossy().into_owned())
}

const LOG_PROBABILITIES_HINT: &str = "Log-probabilities alone cannot show a small fault, or say where one is. \
    `dsconform-capture` records each layer and the router's ids.";

const MOVED_SCALES_NOTE: &str = "The quantiser moved scales between neighbouring weights, which changes the values within \
    a sublayer. Only each sublayer's output and its top-k selections are judged.";

const MOVED_SCALES_HINT: &str = "If the quantiser moved scales from the norms into the matrices, as AWQ and SmoothQuant do, add --moved-scales.";

const QUANTIZATION_HINT: &str =
    "The checkpoint is quantised. If the trace is of the unquantised model, add --quantized.";

/// Takes the steps that an earlier run has not, checks the weights, and saves its state between layers.
fn run(
    driver: &Driver,
    engine: &Engine,
    check: &WeightCheck,
    job: &Job,
    folder: &JobFolder,
    notes: &mut Vec<String>,
) -> Result<(Progress, WeightFindings)> {
    // State that cannot be read is only work lost.
    let mut walk =
        Walk::load(&folder.path(STATE_FILE)).or_else(|_| driver.new_walk(runs_freely(check.options)))?;
    walk.free.iter_mut().for_each(|free| free.has_quantized_activations = engine.rounds_inputs());
    let mut findings = WeightFindings::load(&folder.path(WEIGHTS_FILE));
    let (done, remaining) = driver.steps.split_at(walk.progress.steps_done.min(driver.steps.len()));
    if let Some(layer) = done.iter().rev().find_map(Step::layer) {
        job.report(Event::Resumed(layer + 1))?;
    }
    let free = walk.free.as_ref().map_or(0, |free| 1 + free.steered.len());
    job.report(Event::Estimate(driver.estimate(remaining, free)))?;

    let mut saved = Some(Instant::now());
    let progress = driver.walk_to_end(walk, |walk, step| {
        // The layer's shards are still in the page cache.
        if let Step::FeedForward(layer) = *step {
            check.run(Module::Layer(layer), &mut findings)?;
            check.judge_input_scales(&driver.settings, &mut findings)?;
        }
        if matches!(step, Step::FeedForward(_))
            && saved.is_some_and(|saved| saved.elapsed() >= job.save_every)
        {
            let saving = folder.create().and_then(|()| walk.save(&folder.path(STATE_FILE)));
            let saving = saving.and_then(|()| findings.save(&folder.path(WEIGHTS_FILE)));
            saved = saving
                .map(|()| Instant::now())
                .map_err(|error| notes.push(format!("This run could not have resumed: {error:#}")))
                .ok();
        }
        job.report(Event::Step(walk.progress.steps_done, driver.steps.len()))
    })?;
    check.judge_input_scales(&driver.settings, &mut findings)?;
    for module in modules(&driver.layers, driver.settings.layers.len()) {
        check.run(module, &mut findings)?;
    }
    Ok((progress, findings))
}

fn unreached(settings: &ModelSettings, layer: usize, reached: &BTreeSet<usize>) -> Option<UnreachedExperts> {
    let FeedForward::Experts(moe) = &settings.layers[layer].feed_forward else { return None };
    let experts = Vec::from_iter((0..moe.routed).filter(|expert| !reached.contains(expert)));
    (!experts.is_empty()).then_some(UnreachedExperts { layer, experts })
}
