//! The weights that llama.cpp and MLX store in another shape than the reference has.

use std::collections::HashMap;

use dsconform_reference::{Attention, ModelSettings, Role, WeightSpec};

/// How one of the reference's weights is made of stored ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrangement {
    AsStored,
    /// Within each head of so many rows, row `i` of the first half and row `i` of the second are stored side by side.
    PairedRows(usize),
    /// MLA's `W_kvb` as `U_hᵀ` and `V_h`, each stacked by heads, which is how absorbed attention applies them.
    SplitHeads(Heads),
    /// One of Engram's two gate weights, of which only the product is stored. `q` takes the product, and `k` is 1.
    GateProduct {
        is_one: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heads {
    pub count: usize,
    pub key_rows: usize,
    pub value_rows: usize,
}

/// By the reference's name, each weight that is not stored as it is, with the weights that are stored in its place.
pub(crate) type Rearranged = HashMap<String, (Arrangement, Vec<WeightSpec>)>;

/// `has` says whether a weight is stored.
pub(crate) fn rearranged(
    settings: &ModelSettings,
    pairs_rotary_rows: bool,
    has: impl Fn(&str) -> bool,
) -> Rearranged {
    let main = settings.layers.iter().enumerate().map(|(index, layer)| (format!("layers.{index}"), layer));
    let drafts =
        settings.prediction_layers.iter().enumerate().map(|(depth, layer)| (format!("mtp.{depth}"), layer));
    let mut all = Rearranged::new();
    for (at, layer) in main.chain(drafts) {
        let spec = |leaf: &str, shape: &[usize], role| WeightSpec {
            name: format!("{at}.{leaf}"),
            shape: shape.to_vec(),
            role,
        };
        let mut add =
            |leaf: &str, arrangement, pieces| all.insert(format!("{at}.{leaf}"), (arrangement, pieces));
        match &layer.attention {
            Attention::MultiHead(mha) if pairs_rotary_rows => {
                for (leaf, heads) in [("attn.wq", mha.heads), ("attn.wk", mha.key_heads)] {
                    let own = spec(leaf, &[heads * mha.head_width, settings.hidden], Role::Matrix);
                    add(leaf, Arrangement::PairedRows(mha.head_width), vec![own]);
                }
            }
            Attention::Latent(mla)
                if ["wk_b", "wv_b"].iter().any(|leaf| has(&format!("{at}.attn.{leaf}"))) =>
            {
                let heads =
                    Heads { count: mla.heads, key_rows: mla.qk_nope_head_dim, value_rows: mla.v_head_dim };
                let keys = spec("attn.wk_b", &[heads.count, mla.kv_lora_rank, heads.key_rows], Role::Matrix);
                let values =
                    spec("attn.wv_b", &[heads.count, heads.value_rows, mla.kv_lora_rank], Role::Matrix);
                add("attn.wkv_b", Arrangement::SplitHeads(heads), vec![keys, values]);
            }
            _ => {}
        }
        if layer.engram.is_some() && has(&format!("{at}.engram.qk")) {
            let streams = settings.hyper_connections.as_ref().map_or(1, |hyper| hyper.streams);
            for (leaf, is_one) in [("engram.q", false), ("engram.k", true)] {
                add(
                    leaf,
                    Arrangement::GateProduct { is_one },
                    vec![spec("engram.qk", &[streams, settings.hidden], Role::Norm)],
                );
            }
        }
    }
    all
}
