//! The parts of attention that a trace is too short to exercise. No stage depends on them, so a pass says nothing of them.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_reference::blocks::mla::Sparsity;
use dsconform_reference::stage::Owner;
use dsconform_reference::{Attention, weight_specs};
use dsconform_reports::StageResult;

use crate::driver::Driver;
use crate::weight_check::{SETTINGS_KEY, WeightCheck};

/// A wrong indexer may escape with a chance of `e` to the minus this, which is that of an error of 6σ.
const SURPRISE: f64 = 18.0;

/// A sentence for each such part of the driver's layers, given the stages that were `judged`. A golden from `record`
/// vouches for the weights and settings that it describes, whatever its tokens reach.
pub(crate) fn gaps(driver: &Driver, judged: &[StageResult], check: &WeightCheck) -> Vec<String> {
    let unsketched = weight_specs(&driver.settings).into_iter().filter(|spec| !check.has_sketch(&spec.name));
    let unsketched = BTreeSet::from_iter(unsketched.filter_map(|spec| Owner::layer_of(&spec.name)));
    let has_settings = check.file.trace.metadata.contains_key(SETTINGS_KEY);
    let mut layers_of = BTreeMap::<_, Vec<String>>::new();
    for layer in driver.layers.clone() {
        let has = |leaf: &str| judged.iter().any(|stage| stage.name == format!("layers.{layer}.{leaf}"));
        let attention = &driver.settings.layers[layer].attention;
        let of_weights = unsketched.contains(&layer).then(|| idle_weights(driver, attention, has));
        let of_settings =
            attention.late_parts().into_iter().map(|(part, tokens)| needing(driver, part, tokens));
        let of_settings = of_settings.chain([idle_setting(driver, attention)]);
        let of_settings = of_settings.flatten().filter(|_| !has_settings);
        for gap in of_weights.into_iter().flatten().chain(of_settings) {
            layers_of.entry(gap).or_default().push(layer.to_string());
        }
    }
    let sentence = |((part, remedy), layers): (Gap, Vec<String>)| {
        let layers = match &layers[..] {
            [only] => format!("layer {only}"),
            _ => format!("{} layers from layer {} on", layers.len(), layers[0]),
        };
        format!("The trace is too short to judge {part} of {layers}. It needs {remedy}.")
    };
    layers_of.into_iter().map(sentence).collect()
}

/// A part of a layer, and the trace that would exercise it.
type Gap = (&'static str, String);

fn needing(driver: &Driver, part: &'static str, tokens: usize) -> Option<Gap> {
    (driver.tokens().longest_sequence() < tokens).then(|| (part, format!("a sequence of {tokens} tokens")))
}

fn idle_weights(driver: &Driver, attention: &Attention, has: impl Fn(&str) -> bool) -> Vec<Gap> {
    // A softmax over one key is 1, whatever its logit.
    let mut gaps = Vec::from_iter(needing(driver, "the queries and keys", 2));
    let indexer = match attention {
        Attention::MultiHead(_) => None,
        Attention::Latent(mla) => match &mla.sparsity {
            Sparsity::Indexed(indexer) => Some((indexer.top_k, 1)),
            Sparsity::Dense | Sparsity::Shared => None,
        },
        Attention::Compressed(v4) => {
            // Where blocks overlap, half of the projections serve the next entry.
            let blocks = v4.compressor(1).map_or(0, |compressor| compressor.projected_width());
            gaps.extend(needing(driver, "the compressor", blocks * v4.ratio));
            v4.indexer.as_ref().map(|indexer| (indexer.top_k, v4.ratio.max(1)))
        }
    };
    let shows_scores =
        has("indexer.scores") || ["indexer.q", "indexer.k", "indexer.gamma"].into_iter().all(&has);
    if let Some((top_k, ratio)) = indexer.filter(|_| !shows_scores) {
        let selecting = Selecting { top_k, ratio, heads: attention.heads(), has_ids: has("indexer.ids") };
        let lengths = driver.tokens().sequences.iter().flat_map(|sequence| 1..=sequence.len());
        if lengths.map(|length| selecting.surprise(length)).sum::<f64>() < SURPRISE {
            let tokens = Selecting { has_ids: true, ..selecting }.least_length();
            let remedy = format!(
                "`indexer.ids` and a sequence of {tokens} tokens, so that keys are dropped; \
                 `dsconform-capture --long` records such a trace"
            );
            gaps.push(("the indexer", remedy));
        }
    }
    gaps
}

fn idle_setting(driver: &Driver, attention: &Attention) -> Option<Gap> {
    match attention {
        Attention::MultiHead(_) | Attention::Compressed(_) => None,
        Attention::Latent(mla) => {
            let first = mla.query_growth.as_ref().filter(|growth| growth.beta != 0.0)?.length;
            let is_reached = driver.tokens().positions.iter().any(|&position| position >= first);
            (!is_reached).then(|| ("the Llama 4 scaling", format!("a token at position {first} or later")))
        }
    }
}

/// An indexer, and what a trace shows of it.
struct Selecting {
    top_k: usize,
    /// The tokens in one key.
    ratio: usize,
    heads: usize,
    has_ids: bool,
}

impl Selecting {
    /// Minus the logarithm of the chance that a random selection goes unnoticed at the last of `length` tokens.
    ///
    /// Recorded ids must be the right ones among all `C(keys, dropped)`. Without them, a selection shows for certain
    /// only if it drops the key that some head attends to most.
    fn surprise(&self, length: usize) -> f64 {
        let keys = length / self.ratio;
        let dropped = keys.saturating_sub(self.top_k);
        match dropped {
            0 => 0.0,
            // C(n, k) is at least (n / k)^k.
            _ if self.has_ids => {
                let fewer = dropped.min(self.top_k.max(1)) as f64;
                fewer * (keys as f64 / fewer).ln()
            }
            _ => self.heads as f64 * dropped as f64 / keys as f64,
        }
    }

    /// The shortest sequence that is enough.
    fn least_length(&self) -> usize {
        let mut length = self.top_k.saturating_mul(self.ratio);
        let mut total = 0.0;
        while total < SURPRISE && length < usize::MAX {
            length += 1;
            total += self.surprise(length);
        }
        length
    }
}
