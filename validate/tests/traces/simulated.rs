//! An engine for traces of any length and with any bug: the reference, rounded, with edits of its values.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use dsconform_checkpoint::presets::small_keys;
use dsconform_checkpoint::{Checkpoint, Config, Recipe, SeededWeights, WeightFormat, parse_config};
use dsconform_judge::Precision;
use dsconform_reference::math::{map, values};
use dsconform_reference::profile::GENERIC;
use dsconform_reference::stage::{Kind, Owner, Stage, has_ending};
use dsconform_reference::{
    Chosen, Chunk, Family, Hook, Model, ModelSettings, Point, Probe, Result, State, Tensor, TopK,
};
use dsconform_tensor::{DType, Tensor as Stored, TensorFile};
use serde_json::{Value, json};

use super::Bench;

pub const DECODE_STEPS: usize = 6;

/// The ending of a value's name, and its new element for each old one, given the index and the value's shape.
pub type Edit<'a> = (&'a str, &'a dyn Fn(usize, &[usize], f64) -> f64);

pub struct Simulated<'a> {
    pub config: Value,
    pub tokens: usize,
    pub precision: Precision,
    pub format: WeightFormat,
    pub edits: Vec<Edit<'a>>,
    /// Changes the settings that the engine runs with.
    pub misread: fn(&mut ModelSettings),
    /// Replaces each row of the router's selection.
    pub reroute: Option<fn(&mut Vec<usize>)>,
}

impl<'a> Simulated<'a> {
    pub fn new(family: Family, dtype: DType, tokens: usize) -> Self {
        let changes = json!({"hidden_size": 64, "num_nextn_predict_layers": 0});
        let mut config = small_keys(family, changes);
        let unused = Config::parse(&config.to_string()).unwrap().problems().join(" ");
        config.as_object_mut().unwrap().retain(|key, _| !unused.contains(&format!("`{key}`")));
        Self {
            config,
            tokens,
            precision: Precision::of_engine(&GENERIC, family, dtype),
            format: WeightFormat::BF16,
            edits: Vec::new(),
            misread: |_| {},
            reroute: None,
        }
    }

    pub fn editing(mut self, ending: &'a str, edit: &'a dyn Fn(usize, &[usize], f64) -> f64) -> Self {
        self.edits.push((ending, edit));
        self
    }

    /// A checkpoint, and the trace of a prefill and a few decode steps.
    pub fn bench(&self) -> Bench {
        let config = self.config.to_string();
        let mut settings = parse_config(&config).unwrap();
        let weights = SeededWeights::new(&settings, &Recipe::exposing(0)).unwrap();
        let mut bench =
            Bench { folder: tempfile::tempdir().unwrap(), config, weights, trace: TensorFile::default() };
        bench.store(self.format);
        let checkpoint = Checkpoint::open(&bench.checkpoint()).unwrap();
        let weights = checkpoint.weights(&settings);
        (self.misread)(&mut settings);
        let ids = Vec::from_iter((0..self.tokens).map(|token| token * token * 5 % 31));
        let prefill = self.tokens - DECODE_STEPS;
        let recorder = Recorder {
            engine: self,
            layer: Cell::default(),
            values: RefCell::default(),
            choices: RefCell::default(),
        };
        let mut state = State::default();
        for range in std::iter::once(0..prefill).chain((prefill..self.tokens).map(|token| token..token + 1)) {
            let model = Model { settings: &settings, weights: &weights };
            model.forward(&Chunk::at(range.start, &ids[range]), &mut state, &Probe::new(&recorder)).unwrap();
        }

        let trace = &mut bench.trace;
        let dtype = self.precision.dtype;
        trace
            .metadata
            .extend([("engine".into(), "generic".into()), ("dtype".into(), dtype.short_name().into())]);
        let column = |value: &dyn Fn(usize) -> usize| {
            Stored::from_fn(DType::I64, &[self.tokens], |at| value(at) as f64)
        };
        trace.tensors.insert("input_ids".into(), column(&|token| ids[token]));
        trace.tensors.insert("step".into(), column(&|token| (token + 1).saturating_sub(prefill)));
        for (name, calls) in recorder.values.into_inner() {
            let stage = Tensor::cat(&calls, 0).unwrap();
            let elements = values(&stage).unwrap();
            trace.tensors.insert(name, Stored::from_fn(dtype, stage.dims(), |at| elements[at]));
        }
        for (name, rows) in recorder.choices.into_inner() {
            let width = rows.iter().map(Vec::len).max().unwrap();
            let id = |at: usize| rows[at / width].get(at % width).map_or(-1.0, |&id| id as f64);
            trace.tensors.insert(name, Stored::from_fn(DType::I32, &[rows.len(), width], id));
        }
        bench
    }
}

struct Recorder<'a> {
    engine: &'a Simulated<'a>,
    /// The layer that is running. In V4.1 it passes through some stages of earlier layers again.
    layer: Cell<Option<usize>>,
    values: RefCell<BTreeMap<String, Vec<Tensor>>>,
    choices: RefCell<BTreeMap<String, Chosen>>,
}

impl Hook for Recorder<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> Result<Tensor> {
        for (_, edit) in self.engine.edits.iter().filter(|(ending, _)| has_ending(point.name, ending)) {
            let mut indices = 0..;
            value = map(&value, |element| edit(indices.next().unwrap(), value.dims(), element))?;
        }
        let is_kept = Stage::parse(point.name).is_some_and(|stage| stage.is_at_module_boundary());
        let precision = &self.engine.precision;
        let value = precision.round(point, precision.dtype.float_format().filter(|_| is_kept), value)?;
        if Kind::of(point.name) != Kind::Rounded && is_kept {
            self.layer.set(Owner::layer_of(point.name));
        }
        if is_kept && Owner::layer_of(point.name) == self.layer.get() {
            self.values.borrow_mut().entry(point.name.to_owned()).or_default().push(value.clone());
        }
        Ok(value)
    }

    fn choice(&self, top_k: TopK<'_>, mut chosen: Chosen) -> Result<Chosen> {
        if let Some(reroute) = self.engine.reroute.filter(|_| has_ending(top_k.name, "router.ids")) {
            chosen.iter_mut().for_each(reroute);
        }
        self.choices.borrow_mut().entry(top_k.name.to_owned()).or_default().extend(chosen.clone());
        Ok(chosen)
    }
}
