//! `validate`: does this checkpoint compute what this trace holds, and where does it first not?

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::{Checkpoint, CheckpointWeights, Module, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_reference::stage::{Kind, LOG_PROBABILITIES, Owner};
use dsconform_reference::{FeedForward, ModelSettings, WeightSpec, weight_specs};
use dsconform_reports::{Explanation, UnreachedExperts, ValidateReport, Verdict};

use crate::column_errors::ColumnErrors;
use crate::job::{Event, Job, JobFolder, checkpoint_folder};
use crate::noisy_weights::FormatError;
use crate::steps::Step;
use crate::walk::{Progress, Walk};
use crate::weight_check::{WeightCheck, WeightFindings, config_problems, modules};
use crate::{CheckpointVocabulary, Driver, Engine, LayerRange, ValidateOptions, cost, coverage, fingerprint};

const STATE_FILE: &str = "state.safetensors";
const WEIGHTS_FILE: &str = "weights.json";

/// Judges each stage of the trace, dump or responses at `golden` against the checkpoint at `source`.
pub fn validate(source: &str, golden: &Path, options: &ValidateOptions, job: &Job) -> Result<ValidateReport> {
    let checkpoint = Checkpoint::open(source)?;
    let file = TraceFile::import(golden, &options.import, &CheckpointVocabulary::of(Some(&checkpoint)))?;
    let in_trace = || file.trace.name.clone();
    let mut notes = file.trace.notes();
    let engine = Engine::of(&file, options, &mut notes).with_context(in_trace)?;
    let stored_settings = checkpoint.config().settings(Some(engine.profile))?;
    let weights = checkpoint.weights(&stored_settings);
    let specs = weight_specs(&stored_settings);
    let roles = HashMap::<_, _>::from_iter(specs.iter().map(|spec| (spec.name.as_str(), spec.role)));
    // A weight that cannot be read fails when it is used, with a better message.
    let format_error = |name: &str| match (weights.format_of(name), roles.get(name)) {
        (Ok(format), Some(&role)) => engine.format_error(format, role),
        _ => FormatError::default(),
    };
    let mut driver =
        Driver::new(&file, &engine, &stored_settings, &weights, options.layers).with_context(in_trace)?;
    let column_errors = ColumnErrors::new(&weights);
    let with_columns = |name: &str| FormatError {
        columns: options.quantized.then(|| column_errors.of(name)).flatten(),
        ..format_error(name)
    };
    driver.format_error = &with_columns;
    let formats = formats(&specs, &weights, &driver.steps)?;
    if engine.declares_quantization() {
        let errors =
            formats.iter().map(|(name, _)| format_error(name)).map(|error| error.weight.hypot(error.input));
        driver.precision.quantization = Some(errors.fold(0.0, f64::max));
    }
    let Driver { settings, layers, .. } = &driver;
    let tokens = driver.tokens();

    if options.limits.is_set() {
        require_whole_run(&driver).with_context(in_trace)?;
    }
    let mut problems = config_problems(&checkpoint, &file, layers.clone())?;

    let folder = job.folder(&[&checkpoint_folder(source), file.path()], (source, options));
    let check = WeightCheck { weights: &weights, file: &file, options };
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
    }
    folder.remove();

    let engine_name =
        ["engine", "engine_version"].iter().filter_map(|&key| file.trace.metadata.get(key).cloned());
    let mut report = ValidateReport::new(stages, layers.clone(), tokens.len());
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
    report.sketched_weights = weight_findings.sketched;
    problems.extend(weight_findings.problems());
    if runs_freely(options) {
        let figures = progress.agreement.figures();
        problems.extend(progress.agreement.unexplained_drift().filter(|_| options.quantized));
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
    let gaps = coverage::gaps(&driver, &report, options.layers == LayerRange::default());
    report.add_findings(problems, gaps);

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
    if report.stages.iter().all(|stage| Kind::of(&stage.name) == Kind::TopLogits) {
        notes.push(LOG_PROBABILITIES_HINT.to_owned());
    }
    report.notes = notes;
    Ok(report)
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

const QUANTIZATION_HINT: &str = "The checkpoint is quantised. If the trace is of the unquantised model, add --quantized; \
    if the engine quantised its activations, add --fp8-activations.";

/// The format of every weight of the layers in `steps`. This finds a missing shard or tensor before any work.
fn formats<'a>(
    specs: &'a [WeightSpec],
    weights: &CheckpointWeights,
    steps: &[Step],
) -> Result<Vec<(&'a str, WeightFormat)>> {
    let layers = BTreeSet::from_iter(steps.iter().filter_map(Step::layer));
    let is_needed = |name: &&str| Owner::layer_of(name).is_some_and(|layer| layers.contains(&layer));
    let names = specs.iter().map(|spec| spec.name.as_str()).filter(is_needed);
    names.map(|name| Ok((name, weights.format_of(name)?))).collect()
}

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
    let mut walk = Walk::load(&folder.path(STATE_FILE))
        .unwrap_or_else(|_| Walk::new(driver.start.clone(), runs_freely(check.options)));
    walk.free.iter_mut().for_each(|free| free.has_quantized_activations = engine.activations.is_some());
    let mut findings = WeightFindings::load(&folder.path(WEIGHTS_FILE));
    let (done, remaining) = driver.steps.split_at(walk.progress.steps_done.min(driver.steps.len()));
    if let Some(layer) = done.iter().rev().find_map(Step::layer) {
        job.report(Event::Resumed(layer + 1))?;
    }
    let free = walk.free.as_ref().map_or(0, |free| 1 + free.steered.len());
    let runs = 1 + driver.replicas.count() + free;
    job.report(Event::Estimate(cost::estimate(
        &driver.settings,
        driver.tokens(),
        remaining,
        runs,
        2 + free,
    )))?;

    let mut saved = Some(Instant::now());
    let progress = driver.walk_to_end(walk, |walk, step| {
        // The layer's shards are still in the page cache.
        if let Step::FeedForward(layer) = *step {
            check.run(Module::Layer(layer), &mut findings)?;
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
