//! What a user asks of `validate`.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, ensure};
use dsconform_golden::ImportOptions;
use dsconform_reference::ModelSettings;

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
    /// Its quantiser moved scales between neighbouring weights, though the checkpoint does not say so.
    pub moved_scales: bool,
    /// The engine rounded the inputs of quantised GEMMs to FP8, though the trace does not say so.
    pub fp8_activations: bool,
    /// The same for its KV cache.
    pub fp8_cache: bool,
    /// The format of its KV cache, in place of the trace's `cache_dtype`.
    pub cache_dtype: Option<String>,
    /// The known faults are not tried on a failure.
    pub skips_diagnosis: bool,
    /// The weights were changed on purpose, so they are not held to a golden's sketches.
    pub skips_sketches: bool,
    /// The result will not be stored, so it needs no hashes of the shards and the trace, by which `report` matches parts.
    pub skips_hashes: bool,
    /// What the checkpoint must reach when it runs on its own.
    pub limits: Limits,
}

/// Limits on the figures of a checkpoint that runs on its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The largest mean KL divergence from the trace's next-token distributions, in nats.
    pub max_kl: Option<f64>,
    /// The least fraction of tokens whose likeliest successor is the trace's.
    pub min_top_1: Option<f64>,
}

impl Limits {
    pub(crate) fn is_set(&self) -> bool {
        self.max_kl.or(self.min_top_1).is_some()
    }
}

impl Hash for Limits {
    fn hash<H: Hasher>(&self, state: &mut H) {
        [self.max_kl, self.min_top_1].map(|limit| limit.map(f64::to_bits)).hash(state);
    }
}

/// Layers `A..B`, without `B`. Either end may be left out; `A..=B` and `A` work too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LayerRange {
    start: usize,
    end: Option<usize>,
}

impl FromStr for LayerRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.parse::<u32>().ok().map(|number| number as usize);
        let range = || match text.split_once("..") {
            None => Some(Self { start: number(text)?, end: Some(number(text)? + 1) }),
            Some((start, end)) => Some(Self {
                start: if start.is_empty() { 0 } else { number(start)? },
                end: match end.strip_prefix('=') {
                    Some(last) => Some(number(last)? + 1),
                    None if end.is_empty() => None,
                    None => Some(number(end)?),
                },
            }),
        };
        range().filter(|range| range.end.is_none_or(|end| end > range.start)).ok_or_else(|| {
            format!("`{text}` is not a range of layers: write A..B for the layers from A up to but not including B")
        })
    }
}

impl From<LayerRange> for Range<usize> {
    fn from(LayerRange { start, end }: LayerRange) -> Self {
        start..end.unwrap_or(usize::MAX)
    }
}

impl LayerRange {
    /// An end past the last layer is cut, so that the jobs of an array can all be as wide.
    pub(crate) fn within(self, settings: &ModelSettings) -> Result<Range<usize>> {
        let count = settings.layers.len();
        ensure!(self.start < count, "there is no layer {}: the checkpoint has {count} layers", self.start);
        Ok(self.start..self.end.unwrap_or(count).min(count))
    }
}
