//! Typed and bounded access to a config's keys.

use std::fmt::Display;
use std::ops::RangeInclusive;

use dsconform_reference::profile::Profile;
use dsconform_reference::{AttentionKind, Family};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::dialect::{Dialect, Normalized};
use super::values::{Kind, excerpt};
use super::{ConfigError, Object, Remarks, Result};

/// One object of a config. A key that is absent takes the engine's default; one that is null is unset.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub(super) object: &'a Object,
    /// The object's name in a profile's defaults and in messages, with its dot.
    prefix: &'static str,
    pub(super) model: &'a Normalized,
    pub(super) profile: Option<&'a Profile>,
    pub(super) remarks: &'a Remarks,
}

impl<'a> Keys<'a> {
    pub(super) fn new(model: &'a Normalized, profile: Option<&'a Profile>, remarks: &'a Remarks) -> Self {
        Self { object: &model.keys, prefix: "", model, profile, remarks }
    }

    pub(super) fn family(self) -> Family {
        self.model.family
    }

    pub(super) fn dialect(self) -> Dialect {
        self.model.dialect
    }

    /// The object under `key`, whose own keys are called `PREFIXkey`.
    pub(super) fn section(self, key: &str, prefix: &'static str) -> Result<Option<Self>> {
        match self.object.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Object(object)) => Ok(Some(Self { object, prefix, ..self })),
            Some(other) => Err(self.wrong(key, other, "an object")),
        }
    }

    /// The key as the file spells it, in backquotes.
    pub(super) fn name(self, key: &str) -> String {
        format!("`{}`", self.model.spelling(&format!("{}{key}", self.prefix)))
    }

    fn wrong(self, key: &str, value: &Value, expected: &str) -> ConfigError {
        ConfigError(format!("{} is {}, but must be {expected}", self.name(key), excerpt(value)))
    }

    pub(super) fn get<K: Kind>(self, key: &str, kind: K) -> Result<Option<K::Value>> {
        let default = self.engine_default(key);
        let value = self.object.get(key).or(default.as_ref()).filter(|value| !value.is_null());
        value.map(|value| kind.read(value).map_err(|expected| self.wrong(key, value, &expected))).transpose()
    }

    fn engine_default<T: DeserializeOwned>(self, key: &str) -> Option<T> {
        serde_json::from_str(self.profile?.default_for(self.family(), &format!("{}{key}", self.prefix))?).ok()
    }

    pub(super) fn need<K: Kind>(self, key: &str, kind: K) -> Result<K::Value> {
        self.get(key, kind)?.ok_or_else(|| ConfigError(format!("{} is missing", self.name(key))))
    }

    /// A key whose default is the same in every engine.
    pub(super) fn or<K: Kind>(self, key: &str, kind: K, default: K::Value) -> Result<K::Value> {
        Ok(self.get(key, kind)?.unwrap_or(default))
    }

    /// A key whose default is not, so that its absence is worth a note.
    pub(super) fn assume<K: Kind<Value: Display>>(
        self,
        key: &str,
        kind: K,
        default: K::Value,
    ) -> Result<K::Value> {
        match self.object.get(key) {
            None => self.remarks.note(format!("{} is missing; assumed {default}", self.name(key))),
            Some(Value::Null) => self.remarks.note(format!("{} is null; assumed {default}", self.name(key))),
            Some(_) => {}
        }
        self.or(key, kind, default)
    }

    /// The items of a list. One that is absent has none.
    pub(super) fn list<K: Kind>(self, key: &str, kind: K) -> Result<Vec<K::Value>> {
        match self.object.get(key) {
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(Value::Array(list)) if list.len() <= LAYERS => {
                let read = |(index, value)| {
                    kind.read(value)
                        .map_err(|expected| self.wrong(&format!("{key}[{index}]"), value, &expected))
                };
                list.iter().enumerate().map(read).collect()
            }
            Some(other) => Err(self.wrong(key, other, &format!("a list of at most {LAYERS} items"))),
        }
    }

    /// A list of main layers of the model that has `layer`, in ascending order.
    pub(super) fn layers(self, key: &str, layer: Layer) -> Result<Vec<usize>> {
        let layers = self.list(key, 0..=layer.main - 1)?;
        match layers.is_sorted_by(|a, b| a < b) {
            true => Ok(layers),
            false => Err(self.wrong(key, &self.object[key], "in ascending order, without repeats")),
        }
    }

    /// The id of the tokens of an image, in a model that treats them apart.
    pub(super) fn image_token(self) -> Result<Option<usize>> {
        if self.family().attention != AttentionKind::SharedCompressed {
            return Ok(None);
        }
        let encoder_layers = match self.section("vision_config", "vision_config.")? {
            Some(vision) => vision.or("num_hidden_layers", 0..=LAYERS, 0)?,
            None => self.or("vision_n_layers", 0..=LAYERS, 0)?,
        };
        let ids = 0..=self.need("vocab_size", VOCABULARY)? - 1;
        (encoder_layers > 0).then(|| self.need("image_token_id", ids)).transpose()
    }

    /// The entry of `layer` in a list with one for each main layer. Prediction modules may lack theirs.
    pub(super) fn of_layer<K: Kind>(self, key: &str, layer: Layer, kind: K) -> Result<Option<K::Value>> {
        match self.object.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Array(list)) if list.len() >= layer.main => {
                let read = |value| {
                    kind.read(value)
                        .map_err(|expected| self.wrong(&format!("{key}[{}]", layer.index), value, &expected))
                };
                list.get(layer.index).map(read).transpose()
            }
            Some(other) => Err(self.wrong(key, other, &format!("a list for all {} layers", layer.main))),
        }
    }
}

/// A layer's place in its model.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) index: usize,
    /// The number of main layers. Prediction modules follow them.
    pub(super) main: usize,
}

impl Layer {
    pub(super) fn is_main(self) -> bool {
        self.index < self.main
    }
}

// The limits are far above any published model, and low enough that no size computed from them overflows.
pub(super) const LAYERS: usize = 1 << 10;
pub(super) const HEADS: RangeInclusive<usize> = 1..=1 << 12;
pub(super) const WIDTH: RangeInclusive<usize> = 1..=1 << 18;
pub(super) const VOCABULARY: RangeInclusive<usize> = 1..=1 << 24;
pub(super) const LENGTH: RangeInclusive<usize> = 1..=1 << 30;
pub(super) const EPSILON: RangeInclusive<f64> = 0.0..=1.0;
