//! `record`: the reference's own trace of a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::Checkpoint;
use dsconform_golden::{TRACE_FORMAT, merge_parts};
use dsconform_reference::{GroupChoice, Hook, Model, Point, Probe, Tensor};
use dsconform_tensor::{DType, TensorFile};

use crate::job::{Event, Job, checkpoint_folder};
use crate::validate::engine::REFERENCE_ENGINE;
use crate::validate::resume::put;
use crate::validate::stages::split_layer;
use crate::validate::steps::{Flow, Step};
use crate::validate::tokens::Tokens;
use crate::validate::{cost, plan};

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

/// Keeps the stages that every engine can record, and the choices.
#[derive(Default)]
struct Recorder {
    values: RefCell<BTreeMap<String, Vec<Tensor>>>,
    choices: RefCell<BTreeMap<String, Vec<Vec<usize>>>>,
}

impl Hook for Recorder {
    fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
        let is_kept = match split_layer(point.name) {
            Some((_, leaf)) => ["attn_in", "attn_out", "ffn_in", "ffn_out", "out"].contains(&leaf),
            None => ["embed", "final_norm", "logits"].contains(&point.name),
        };
        if is_kept {
            self.values
                .borrow_mut()
                .entry(point.name.to_owned())
                .or_default()
                .push(dsconform_reference::math::narrow(&value)?);
        }
        Ok(value)
    }

    fn choice(
        &self,
        name: &str,
        _: &Tensor,
        _: Option<GroupChoice<'_>>,
        chosen: Vec<Vec<usize>>,
    ) -> dsconform_reference::Result<Vec<Vec<usize>>> {
        self.choices.borrow_mut().entry(name.to_owned()).or_default().extend(chosen.iter().cloned());
        Ok(chosen)
    }
}

impl Recorder {
    fn into_file(self) -> Result<TensorFile> {
        let mut file = TensorFile::default();
        for (name, chunks) in self.values.into_inner() {
            put(&mut file, &name, DType::F32, &Tensor::cat(&chunks, 0)?)?;
            let is_finite = file.tensors[&name].elements::<f32>().iter().all(|value| value.is_finite());
            ensure!(
                is_finite,
                "`{name}` is not finite, so this is no golden; `dsconform inspect --scan` finds bad weights"
            );
        }
        for (name, rows) in self.choices.into_inner() {
            let width = rows.iter().map(Vec::len).max().unwrap_or(0).max(1);
            let id = |index: usize| rows[index / width].get(index % width).map_or(-1.0, |&id| id as f64);
            file.tensors
                .insert(name, dsconform_tensor::Tensor::from_fn(DType::I32, &[rows.len(), width], id));
        }
        Ok(file)
    }
}

/// Runs `prompt` through the checkpoint at `source` in float64, writes the trace to `output`, and returns the ids.
pub fn record(source: &str, prompt: &Prompt, output: &Path, job: &Job) -> Result<Vec<usize>> {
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
    let fingerprint = weights.fingerprint("")?;
    plan::absorb_if_chunked(&mut settings, &tokens);

    // Each part is one file of the job: the embedding, a layer, or the head.
    let all = Vec::from_iter(0..ids.len());
    let mut parts = vec![vec![Step::Embed]];
    parts.extend((0..settings.layers.len()).map(|layer| Step::of_layers(layer..layer + 1).collect()));
    parts.push(
        all.chunks((MAX_LOGITS / settings.vocabulary).max(1)).map(|rows| Step::Head(rows.to_vec())).collect(),
    );
    let folder = job.folder(&[&checkpoint_folder(source)], ("record", source, &ids, &fingerprint));
    let paths = Vec::from_iter((0..parts.len()).map(|part| folder.path(&format!("{part}.safetensors"))));
    folder.create()?;

    let saved = || {
        let state = TensorFile::read(&folder.path(STATE_FILE)).ok()?;
        let done: usize = state.metadata.get("done")?.parse().ok()?;
        Some((done, Flow::stored(&state, "flow").ok()??))
            .filter(|_| paths.iter().take(done).all(|path| path.is_file()))
    };
    let (done, mut flow) = saved().unwrap_or((0, Flow::empty(ids.len())?));
    if done > 1 {
        job.report(Event::Resumed((done - 1).min(settings.layers.len())))?;
    }
    job.report(Event::Estimate(cost::estimate(&settings, &tokens, &parts[done..].concat(), 1, 1)))?;
    for (index, steps) in parts.iter().enumerate().skip(done) {
        let recorder = Recorder::default();
        for step in steps {
            let rows = step.rows(&tokens);
            let model = Model { settings: &settings, weights: &weights };
            let out = step.run(model, &tokens, &rows, &flow.gather(&rows)?, &Probe::new(&recorder))?;
            flow = if step.advances() { out } else { flow };
        }
        let mut part = recorder.into_file().with_context(|| source.to_owned())?;
        if index == 0 {
            let input_ids =
                dsconform_tensor::Tensor::from_fn(DType::I64, &[ids.len()], |token| ids[token] as f64);
            part.tensors.insert("input_ids".to_owned(), input_ids);
        }
        part.write(&paths[index])?;
        let mut state = TensorFile::default();
        state.metadata.insert("done".to_owned(), (index + 1).to_string());
        flow.store(&mut state, "flow")?;
        state.write(&folder.path(STATE_FILE))?;
        job.report(Event::Step(index + 1, parts.len()))?;
    }

    let metadata = [
        ("format", TRACE_FORMAT),
        ("engine", REFERENCE_ENGINE),
        ("engine_version", env!("CARGO_PKG_VERSION")),
        ("dtype", "float64"),
        ("checkpoint_fingerprint", &fingerprint),
    ];
    merge_parts(
        &paths,
        &metadata.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        output,
    )?;
    folder.remove();
    Ok(ids)
}
