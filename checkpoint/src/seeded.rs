//! Weights from a seeded recipe, so that goldens and laws need not store theirs.

use std::collections::BTreeMap;

use dsconform_reference::blocks::ngram_hash::{NgramHash, TOKEN_CLASSES};
use dsconform_reference::math::tensor;
use dsconform_reference::{Error, ModelSettings, Result, Role, Tensor, WeightSpec, Weights, weight_specs};
use dsconform_tensor::{FloatFormat, Generator};
use serde::Deserialize;

use crate::{published_name, token_classes};

/// A seed, and how the values of each tensor are distributed.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    seed: u64,
    rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    /// The first rule whose pattern is part of a tensor's published name applies.
    #[serde(rename = "match")]
    pattern: String,
    mean: f64,
    deviation: f64,
    /// Sets the deviation to `gain / sqrt(last dimension)`.
    gain: Option<f64>,
    /// Keeps float32's precision; other values are rounded on to bfloat16.
    float32: bool,
}

impl Recipe {
    /// Weights that make faults visible: norms far from 1, negative router biases, and Sinkhorn far from converged.
    pub fn exposing(seed: u64) -> Self {
        let rule =
            |part: &str, mean, deviation| Rule { pattern: part.into(), mean, deviation, ..Rule::default() };
        let rules = vec![
            rule("norm.weight", 1.0, 0.3),
            rule("correction_bias", -1.0, 0.05),
            rule("gate.bias", -2.0, 0.2),
            rule("bias", 0.0, 0.3),
            rule("_scale", 2.0, 0.4),
            rule("_base", 0.0, 2.0),
            rule("attn_sink", 0.0, 1.0),
            rule(".ape", 0.0, 1.0),
            rule("embed", 0.0, 1.0),
            rule("_weight", 1.0, 0.3),
            Rule { gain: Some(1.0), ..Rule::default() },
        ];
        Self { seed, rules }
    }

    fn values(&self, name: &str, spec: &WeightSpec) -> Result<Vec<f64>> {
        let mut generator = Generator::new(self.seed, name);
        let width = spec.shape[spec.shape.len() - 1];
        if let Role::ExpertIds(experts) = spec.role {
            let rows =
                (0..spec.shape[0]).flat_map(|_| generator.permutation(experts).into_iter().take(width));
            return Ok(rows.map(|id| id as f64).collect());
        }
        let rule = (self.rules.iter().find(|rule| name.contains(&rule.pattern)))
            .ok_or_else(|| Error::Msg(format!("no rule of the weight recipe matches `{name}`")))?;
        let deviation = rule.gain.map_or(rule.deviation, |gain| gain / (width as f64).sqrt());
        let stored = if rule.float32 { FloatFormat::F32 } else { FloatFormat::BF16 };
        let draw = |_| stored.round(FloatFormat::F32.round(rule.mean + deviation * generator.bell()));
        Ok((0..spec.shape.iter().product()).map(draw).collect())
    }
}

/// Every weight of a small model, in memory.
#[derive(Clone, Debug)]
pub struct SeededWeights(pub BTreeMap<String, Tensor>);

impl SeededWeights {
    /// Follows `recipe` for each weight of the model. Engram's class of a token is its id, modulo the classes.
    pub fn new(settings: &ModelSettings, recipe: &Recipe) -> Result<Self> {
        let generate = |spec: WeightSpec| {
            let values = recipe.values(&published_name(settings, &spec.name), &spec)?;
            Ok((spec.name, tensor(values, spec.shape)?))
        };
        let weights = Self(weight_specs(settings).into_iter().map(generate).collect::<Result<_>>()?);
        weights
            .with_classes(settings, |hash| Ok((0..settings.vocabulary).map(|id| id % hash.classes).collect()))
    }

    /// The same with the classes that the text of a `tokenizer.json` gives.
    pub fn with_tokenizer(self, settings: &ModelSettings, text: &str) -> Result<Self> {
        let classes = |hash: &NgramHash| token_classes::classes(&text.parse()?, hash, settings.vocabulary);
        self.with_classes(settings, |hash| classes(hash).map_err(|cause| Error::Msg(cause.to_string())))
    }

    fn with_classes(
        mut self,
        settings: &ModelSettings,
        classes: impl Fn(&NgramHash) -> Result<Vec<usize>>,
    ) -> Result<Self> {
        for (index, layer) in settings.layers.iter().enumerate() {
            let Some(engram) = &layer.engram else { continue };
            let classes = classes(&engram.hash)?.into_iter().map(|class| class as f64).collect();
            self.0.insert(
                format!("layers.{index}.engram.{TOKEN_CLASSES}"),
                tensor(classes, settings.vocabulary)?,
            );
        }
        Ok(self)
    }
}

impl Weights for SeededWeights {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.0.tensor(name)
    }
}
