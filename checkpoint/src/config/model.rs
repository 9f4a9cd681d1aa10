//! The settings of a whole model.

use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::{AttentionKind, FeedForward, LayerSettings, ModelSettings, Residual};

use super::attention::{attention, epsilon};
use super::engram::engram;
use super::experts::feed_forward;
use super::keys::{EPSILON, Keys, LAYERS, Layer, VOCABULARY, WIDTH};
use super::values::{Flag, OneOf};
use super::{Result, require};

/// Over all layers. V4-Pro has 23,808.
const MOST_EXPERTS: usize = 1 << 18;

pub(super) fn settings(keys: Keys) -> Result<ModelSettings> {
    keys.get("hidden_act", OneOf(&[("silu", ()), ("swish", ())]))?;
    let is_biased = keys.or("mlp_bias", Flag, false)?;
    require!(!is_biased, "`mlp_bias` is set, but no DeepSeek-family model has that bias");

    let main = keys.need("num_hidden_layers", 1..=LAYERS)?;
    let has_engram = keys.family().attention == AttentionKind::SharedCompressed;
    let layer = |index| {
        let layer = Layer { index, main };
        Ok(LayerSettings {
            engram: if has_engram { engram(keys, layer)? } else { None },
            attention: attention(keys, layer)?,
            feed_forward: feed_forward(keys, layer)?,
        })
    };
    let mut layers: Vec<_> = (0..main + prediction_modules(keys)?).map(layer).collect::<Result<_>>()?;
    let experts = layers.iter().map(|layer| match &layer.feed_forward {
        FeedForward::Dense { .. } => 0,
        FeedForward::Experts(experts) => experts.routed,
    });
    let total: usize = experts.sum();
    require!(total <= MOST_EXPERTS, "the layers have more than {MOST_EXPERTS} experts in all");

    let family = keys.family();
    Ok(ModelSettings {
        family,
        vocabulary: keys.need("vocab_size", VOCABULARY)?,
        hidden: keys.need("hidden_size", WIDTH)?,
        epsilon: epsilon(keys)?,
        tied_embeddings: keys.or("tie_word_embeddings", Flag, false)?,
        prediction_layers: layers.split_off(main),
        layers,
        // Before V4, DeepSeek publishes no code for the modules, and the reference follows vLLM's.
        blanks_first_embedding: family.blanks_first_embedding,
        image_token: keys.image_token()?,
        hyper_connections: (family.residual != Residual::Sum).then(|| hyper_connections(keys)).transpose()?,
        overflow_scaling: OverflowScaling::NONE,
    })
}

fn prediction_modules(keys: Keys) -> Result<usize> {
    if keys.or("dspark_block_size", 0..=LAYERS, 0)? > 0 {
        keys.remarks.note("the DSpark drafter under `mtp.` is left out; the main model does not use it");
        return Ok(0);
    }
    // V4.1 has no other kind of drafter.
    let declared = keys.or("num_nextn_predict_layers", 0..=64usize, 0)?;
    Ok(if keys.family().residual == Residual::LateStreams { 0 } else { declared })
}

fn hyper_connections(keys: Keys) -> Result<HyperConnections> {
    Ok(HyperConnections {
        streams: keys.need("hc_mult", 1..=64usize)?,
        norm_epsilon: epsilon(keys)?,
        epsilon: keys.assume("hc_eps", EPSILON, 1e-6)?,
        iterations: keys.need("hc_sinkhorn_iters", 1..=1000usize)?,
        is_late: keys.family().residual == Residual::LateStreams,
    })
}
