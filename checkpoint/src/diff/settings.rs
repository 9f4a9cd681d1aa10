//! Where two models' settings differ. Configs are compared by what they resolve to, so spellings do not matter.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dsconform_reference::profile::TRANSFORMERS;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::gguf_settings as gguf;
use crate::Config;
use crate::config::ConfigError;

/// What a config resolves to, in the form that a golden stores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolvedSettings {
    model: Model,
    /// The same with the defaults of transformers, through which vLLM and SGLang read a config too. A copy that lost
    /// a key may differ only in these.
    in_transformers: Option<Model>,
    /// A GGUF does not keep the settings that have no effect.
    #[serde(default)]
    is_from_gguf: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Model {
    layers: Vec<Value>,
    prediction_layers: Vec<Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl ResolvedSettings {
    /// Resolves `config`.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let model =
            |settings| serde_json::from_value(json!(settings)).expect("settings have lists of layers");
        let in_transformers =
            config.settings(Some(&TRANSFORMERS)).ok().filter(|_| config.is_for_transformers());
        Ok(Self {
            model: model(config.settings(None)?),
            in_transformers: in_transformers.map(model),
            is_from_gguf: config.is_from_gguf(),
        })
    }

    /// One line for each difference of the whole model or of `layers`. The MTP modules go with the last layer.
    pub fn differences(&self, other: &Self, layers: Range<usize>) -> Vec<String> {
        if self.is_from_gguf || other.is_from_gguf {
            let models = [self, other].map(|own| own.model.clone().by_effect());
            return differences(models.each_ref(), &layers).into_iter().map(gguf::with_cause).collect();
        }
        let lines = differences([&self.model, &other.model], &layers);
        match (&self.in_transformers, &other.in_transformers) {
            (Some(own), Some(other)) if lines.is_empty() => {
                let lines = differences([own, other], &layers).into_iter();
                lines.map(|line| format!("{line}, once transformers fills in the missing keys")).collect()
            }
            _ => lines,
        }
    }
}

impl Model {
    fn by_effect(mut self) -> Self {
        gguf::NOT_STORED.iter().for_each(|key| drop(self.rest.remove(*key)));
        self.layers.iter_mut().chain(&mut self.prediction_layers).for_each(gguf::keep_effects);
        self
    }
}

/// Layers that share a difference are named together.
fn differences([a, b]: [&Model; 2], layers: &Range<usize>) -> Vec<String> {
    let mut lines = Vec::new();
    let whole = |model: &Model| {
        let mut whole = json!(model.rest);
        // Whether MTP modules and an untied head are present is decided from the tensors.
        whole["layers"] = json!(model.layers.len());
        whole["tied_embeddings"] = Value::Null;
        whole
    };
    walk("", [&whole(a), &whole(b)], &mut lines);

    let mut layers_of: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    let last = a.layers.len().min(b.layers.len()).saturating_sub(1);
    let pairs = a.layers.iter().zip(&b.layers).chain(a.prediction_layers.iter().zip(&b.prediction_layers));
    for (layer, (a, b)) in pairs.enumerate().filter(|(layer, _)| layers.contains(layer.min(&last))) {
        let mut own = Vec::new();
        walk("", [a, b], &mut own);
        own.into_iter().for_each(|line| layers_of.entry(line).or_default().push(layer));
    }
    lines.extend(layers_of.into_iter().map(|(line, layers)| match layers[..] {
        [layer] => format!("{line} in layer {layer}"),
        _ => format!("{line} in {} layers, from layer {}", layers.len(), layers[0]),
    }));
    lines
}

fn walk(path: &str, [a, b]: [&Value; 2], lines: &mut Vec<String>) {
    match (a, b) {
        (Value::Object(_), Value::Object(_)) if a["kind"] != b["kind"] => {
            walk(path, [&a["kind"], &b["kind"]], lines)
        }
        (Value::Object(keys_a), Value::Object(keys_b)) => {
            let [keys_a, keys_b] = [keys_a, keys_b].map(|keys| BTreeSet::from_iter(keys.keys()));
            // A golden lacks the settings that later releases add. An enum's variants share no key.
            let shared = Vec::from_iter(keys_a.intersection(&keys_b));
            if shared.is_empty() && a != b {
                lines.push(format!("`{path}` is {a} against {b}"));
            }
            for key in shared {
                walk(format!("{path}.{key}").trim_start_matches('.'), [&a[key], &b[key]], lines);
            }
        }
        // A GGUF has float32 numbers.
        (Value::Number(x), Value::Number(y))
            if x.is_f64() && x.as_f64().map(|x| x as f32) == y.as_f64().map(|y| y as f32) => {}
        _ if a != b => lines.push(format!("`{path}` is {a} against {b}")),
        _ => {}
    }
}
