//! What a trace's stages cannot show of a checkpoint, because its few tokens reach only some of the weights.
//!
//! Every weight is scanned. A golden from `record` also holds the original's settings and a sketch of each weight.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use dsconform_checkpoint::{
    Checkpoint, CheckpointWeights, Derivation, Module, ResolvedSettings, Sketch, WeightFormat,
};
use dsconform_golden::TraceFile;
use dsconform_reference::ModelSettings;
use serde::{Deserialize, Serialize};

use crate::ValidateOptions;
use crate::input_scales::WatchedWeights;

/// The key of a golden's metadata that holds its [`ResolvedSettings`].
pub(crate) const SETTINGS_KEY: &str = "resolved_settings";
/// The key that holds the fingerprint of its model's token classes, if it has Engram.
pub(crate) const CLASSES_KEY: &str = "token_class_fingerprint";
/// The most problems that a report lists. One wrong format can give one for each of 45,000 matrices.
const MAX_PROBLEMS: usize = 200;

/// The modules that go with `layers` of a model that has `count`.
pub(crate) fn modules(layers: &Range<usize>, count: usize) -> Vec<Module> {
    let embedding = (layers.start == 0).then_some(Module::Embedding);
    let head = (layers.end == count).then_some(Module::Head);
    embedding.into_iter().chain(layers.clone().map(Module::Layer)).chain(head).collect()
}

/// The problems of the config, and how its `layers` differ from those that the golden was recorded from.
pub(crate) fn config_problems(
    checkpoint: &Checkpoint,
    file: &TraceFile,
    layers: Range<usize>,
) -> Result<Vec<String>> {
    let mut problems = Vec::from_iter(checkpoint.config_problems());
    if file.trace.metadata.contains_key(SETTINGS_KEY) {
        let lines =
            ResolvedSettings::new(checkpoint.config())?.differences(&file.trace.json(SETTINGS_KEY)?, layers);
        let config = checkpoint.config_file();
        problems.extend(lines.iter().map(|line| format!("{config} is not the golden's model: {line}")));
    }
    Ok(problems)
}

/// The results so far. They are saved, since reading a large model again takes long.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct WeightFindings {
    done: BTreeSet<Module>,
    problems: Vec<String>,
    unlisted_problems: usize,
    /// The number of weights that had a sketch.
    pub(crate) sketched: usize,
    /// Input scales that do not fit. They count only if the trace's own values are right.
    pub(crate) misfits: Vec<String>,
}

impl WeightFindings {
    /// State that cannot be read is only work lost.
    pub(crate) fn load(path: &Path) -> Self {
        std::fs::read(path).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        Ok(dsconform_tensor::write_atomically(path, &serde_json::to_vec(self)?)?)
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = String> {
        let count = self.unlisted_problems;
        let rest =
            (count > 0).then(|| format!("At least {count} more problems of the weights are not listed"));
        self.problems.iter().cloned().chain(rest)
    }
}

/// A checkpoint, and the trace whose sketches it is held to.
pub(crate) struct WeightCheck<'a> {
    pub(crate) weights: &'a CheckpointWeights,
    pub(crate) watched: &'a WatchedWeights<'a>,
    pub(crate) file: &'a TraceFile,
    pub(crate) options: &'a ValidateOptions,
    pub(crate) derivation: Derivation,
}

impl WeightCheck<'_> {
    /// Adds the results of `module`, unless `findings` have them.
    pub(crate) fn run(&self, module: Module, findings: &mut WeightFindings) -> Result<()> {
        if !findings.done.insert(module) {
            return Ok(());
        }
        let mut problems = self.weights.defects(module)?;
        if let Some(recorded) = self.file.trace.metadata.get(CLASSES_KEY).filter(|_| module == Module::Head)
            && self.weights.token_class_fingerprint().is_ok_and(|own| own.as_ref() != Some(recorded))
        {
            problems.push(
                "The tokenizer gives Engram other token classes than the golden's model has".to_owned(),
            );
        }
        // A damaged weight departs from its sketch too, which would only say the same less clearly.
        if problems.is_empty() {
            let sketches = self.sketches(module)?;
            findings.sketched += sketches.keys().filter(|label| !Sketch::is_folded(label)).count();
            problems = self.weights.departures(&sketches, self.derivation)?;
        }
        for problem in problems {
            match findings.problems.len() {
                _ if findings.problems.contains(&problem) => {}
                MAX_PROBLEMS => findings.unlisted_problems += 1,
                _ => findings.problems.push(problem),
            }
        }
        Ok(())
    }

    /// Adds what the steps since the last call have shown of the input scales.
    pub(crate) fn judge_input_scales(
        &self,
        settings: &ModelSettings,
        findings: &mut WeightFindings,
    ) -> Result<()> {
        findings.misfits.extend(self.watched.misfits(settings)?);
        findings.misfits.truncate(MAX_PROBLEMS);
        Ok(())
    }

    /// Whether the weight `name` is held to a sketch.
    pub(crate) fn has_sketch(&self, name: &str) -> bool {
        !self.options.skips_sketches && self.file.sketches.contains_key(name)
    }

    /// Says so if some of these weights of a quantised copy have no sketch, and so coarse a format that their rounding
    /// hides a wrong scale from the stages. `--no-sketches` asks for the stages alone.
    pub(crate) fn unsketched(&self, formats: &[(&str, WeightFormat)]) -> Option<String> {
        let is_unjudged = |(name, format): &&(&str, WeightFormat)| {
            format.relative_error() > WeightFormat::FP8.relative_error() && !self.has_sketch(name)
        };
        let (name, format) = formats
            .iter()
            .find(is_unjudged)
            .filter(|_| self.options.quantized && !self.options.skips_sketches)?;
        Some(format!(
            "The trace has no sketch of `{name}`, and the rounding of {format} can hide a wrong scale from the stages. Use a \
             golden from `dsconform record`, or run `dsconform diff` and then pass --no-sketches."
        ))
    }

    fn sketches(&self, module: Module) -> Result<BTreeMap<String, Sketch>> {
        let read = |name: &String| {
            let numbers =
                Vec::from_iter(self.file.read_sketch(name)?.to_f64().into_iter().map(|own| own as f32));
            let damaged = || format!("{}: the sketch of `{name}` is damaged", self.file.trace.name);
            Ok((name.clone(), Sketch::from_numbers(&numbers).with_context(damaged)?))
        };
        let names = self.file.sketches.keys().filter(|name| self.has_sketch(name));
        names.filter(|name| Module::of(name) == module).map(read).collect()
    }
}
