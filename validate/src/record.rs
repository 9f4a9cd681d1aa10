//! `record`: the reference's own trace of a checkpoint.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dsconform_checkpoint::{Checkpoint, CheckpointWeights, Depth, Module, ResolvedSettings};
use dsconform_golden::{SKETCH_PREFIX, TRACE_FORMAT, merge_parts};
use dsconform_reference::Model;
use dsconform_tensor::{DType, TensorFile};

use crate::engine::REFERENCE_ENGINE;
use crate::forward::Forward;
use crate::job::{Event, Job, checkpoint_folder};
use crate::recorder::Recorder;
use crate::steps::{Activations, Step};
use crate::tokens::Tokens;
use crate::weight_check::{CLASSES_KEY, SETTINGS_KEY, modules};
use crate::{cost, plan};

const STATE_FILE: &str = "state.safetensors";
/// The most logits in one step of the head.
const MAX_LOGITS: usize = 1 << 24;

/// The tokens to record.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Their ids.
    Ids(Vec<usize>),
    /// Text, for the checkpoint's tokenizer.
    Text(String),
}

/// Runs `prompt` through the checkpoint at `source` in float64, writes the trace to `output`, and returns the ids.
/// The trace also has that many `draft_steps` of the MTP modules.
pub fn record(
    source: &str,
    prompt: &Prompt,
    draft_steps: usize,
    output: &Path,
    job: &Job,
) -> Result<Vec<usize>> {
    let checkpoint = Checkpoint::open(source)?;
    let ids = match prompt {
        Prompt::Ids(ids) => ids.clone(),
        Prompt::Text(text) => checkpoint.tokenize(text)?,
    };
    ensure!(!ids.is_empty(), "there are no tokens to record");
    let destination =
        output.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(destination.is_dir() && !output.is_dir(), "{}: a file cannot be written there", output.display());
    let tokens = Tokens::sequence(&ids);
    let mut settings = checkpoint.config().settings(None)?;
    tokens.check_ids(settings.vocabulary).with_context(|| checkpoint.config_file().to_owned())?;
    let weights = checkpoint.weights(&settings);
    refuse(source, checkpoint.inspect(Depth::Headers, &|_, _| {})?.findings.problems)?;
    check_draft_steps(draft_steps, &ids, &weights, settings.prediction_layers.len())
        .context(source.to_owned())?;
    let fingerprint = weights.fingerprint("")?;
    plan::absorb_if_chunked(&mut settings, &tokens);

    // Each part is one file of the job: the embedding, a layer, or the head with the draft steps.
    let all = Vec::from_iter(0..ids.len());
    let mut parts = vec![vec![Step::Embed]];
    parts.extend((0..settings.layers.len()).map(|layer| Step::of_layers(layer..layer + 1).collect()));
    let head = all.chunks((MAX_LOGITS / settings.vocabulary).max(1)).map(|rows| Step::Head(rows.to_vec()));
    parts.push(head.chain((0..draft_steps).map(Step::Predict)).collect());
    let modules = modules(&(0..settings.layers.len()), settings.layers.len());
    let folder =
        job.folder(&[&checkpoint_folder(source)], ("record", source, &ids, draft_steps, &fingerprint));
    let paths = Vec::from_iter((0..parts.len()).map(|part| folder.path(&format!("{part}.safetensors"))));
    folder.create()?;

    let saved = || {
        let state = TensorFile::read(&folder.path(STATE_FILE)).ok()?;
        let done: usize = state.metadata.get("done")?.parse().ok()?;
        Some((done, Activations::stored(&state, "flow").ok()??))
            .filter(|_| paths.iter().take(done).all(|path| path.is_file()))
    };
    let (done, mut flow) = saved().unwrap_or((0, Activations::empty(ids.len())?));
    if done > 1 {
        job.report(Event::Resumed((done - 1).min(settings.layers.len())))?;
    }
    job.report(Event::Estimate(cost::estimate(&settings, &tokens, &parts[done..].concat(), 1, 1)))?;
    let model = Model { settings: &settings, weights: &weights };
    let forward = Forward::new(model, &tokens);
    for (index, steps) in parts.iter().enumerate().skip(done) {
        refuse(source, weights.defects(modules[index])?)?;
        let recorder = Recorder::of_golden();
        recorder.run(&forward, steps, &mut flow)?;
        let mut part = recorder.into_file()?;
        for (name, stage) in part.tensors.iter().filter(|(_, stage)| stage.dtype().is_float()) {
            ensure!(
                stage.elements::<f32>().iter().all(|value| value.is_finite()),
                "{source}: `{name}` is not finite, so this is no golden"
            );
        }
        if index == 0 {
            let input_ids =
                dsconform_tensor::Tensor::from_fn(DType::I64, &[ids.len()], |token| ids[token] as f64);
            part.tensors.insert("input_ids".to_owned(), input_ids);
        }
        add_sketches(&mut part, &weights, modules[index])?;
        part.write(&paths[index])?;
        let mut state = TensorFile::default();
        state.metadata.insert("done".to_owned(), (index + 1).to_string());
        flow.store(&mut state, "flow")?;
        state.write(&folder.path(STATE_FILE))?;
        job.report(Event::Step(index + 1, parts.len()))?;
    }

    let resolved = serde_json::to_string(&ResolvedSettings::new(checkpoint.config())?)?;
    let classes = weights.token_class_fingerprint()?;
    let metadata = [
        ("format", TRACE_FORMAT),
        ("engine", REFERENCE_ENGINE),
        ("engine_version", env!("CARGO_PKG_VERSION")),
        ("dtype", "float64"),
        ("checkpoint_fingerprint", &fingerprint),
        (SETTINGS_KEY, &resolved),
    ];
    merge_parts(
        &paths,
        &metadata
            .into_iter()
            .chain(classes.as_deref().map(|classes| (CLASSES_KEY, classes)))
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect(),
        output,
    )?;
    folder.remove();
    Ok(ids)
}

fn check_draft_steps(steps: usize, ids: &[usize], weights: &CheckpointWeights, modules: usize) -> Result<()> {
    ensure!(steps <= plan::MAX_DRAFT_STEPS, "at most {} draft steps can be recorded", plan::MAX_DRAFT_STEPS);
    ensure!(steps < ids.len(), "{steps} draft steps need more than {steps} tokens");
    ensure!(steps == 0 || modules > 0, "it has no multi-token prediction (MTP) module to draft with");
    match (0..steps.min(modules)).find(|module| !weights.contains(&format!("mtp.{module}.enorm"))) {
        Some(module) => bail!("the weights of multi-token prediction (MTP) module {module} are absent"),
        None => Ok(()),
    }
}

/// A golden vouches for its checkpoint, so a checkpoint with `problems` gets none.
fn refuse(source: &str, problems: Vec<String>) -> Result<()> {
    let Some(first) = problems.first() else { return Ok(()) };
    bail!(
        "{source} has a problem, so no golden is recorded (`dsconform inspect --scan` lists them all): {first}"
    )
}

fn add_sketches(part: &mut TensorFile, weights: &CheckpointWeights, module: Module) -> Result<()> {
    for (name, sketch) in weights.sketches(module)? {
        let numbers = sketch.to_numbers();
        let tensor =
            dsconform_tensor::Tensor::from_fn(DType::F32, &[numbers.len()], |index| numbers[index].into());
        part.tensors.insert(format!("{SKETCH_PREFIX}{name}"), tensor);
    }
    Ok(())
}
