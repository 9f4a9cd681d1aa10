//! The settings of a layer's attention.

use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::mha::MultiHeadAttention;
use dsconform_reference::blocks::mla::{Form, LatentAttention, Sparsity};
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::{Attention, AttentionKind};

use super::keys::{EPSILON, HEADS, Keys, LAYERS, LENGTH, Layer, WIDTH};
use super::rotary::{compressed_rotary, query_growth, rotary, rotated_share};
use super::sharing::sharing;
use super::values::{Flag, OneOf};
use super::{ConfigError, Result, require, require_divisor};

const RATIO: std::ops::RangeInclusive<usize> = 0..=1 << 16;
/// The ratio of the V4 layers that have an indexer.
const INDEXED_RATIO: usize = 4;

/// transformers' names for V4's layers, each with its usual ratio.
const COMPRESSIONS: &[(&str, usize)] =
    &[("sliding_attention", 0), ("compressed_sparse_attention", 4), ("heavily_compressed_attention", 128)];

pub(super) fn attention(keys: Keys, layer: Layer) -> Result<Attention> {
    Ok(match keys.family().attention {
        AttentionKind::MultiHead => Attention::MultiHead(multi_head(keys)?),
        AttentionKind::Compressed | AttentionKind::SharedCompressed => {
            Attention::Compressed(compressed(keys, layer)?)
        }
        AttentionKind::Latent | AttentionKind::SparseLatent => Attention::Latent(latent(keys, layer)?),
    })
}

fn multi_head(keys: Keys) -> Result<MultiHeadAttention> {
    let hidden = keys.need("hidden_size", WIDTH)?;
    let heads = keys.need("num_attention_heads", HEADS)?;
    let key_heads = keys.or("num_key_value_heads", HEADS, heads)?;
    require_divisor("`num_attention_heads`", heads, hidden, "channels")?;
    require_divisor("`num_key_value_heads`", key_heads, heads, "heads")?;
    Ok(MultiHeadAttention {
        heads,
        key_heads,
        head_width: hidden / heads,
        rotary: rotary(keys, hidden / heads, Layout::HalfSplit)?,
        biased: keys.or("attention_bias", Flag, false)?,
    })
}

fn latent(keys: Keys, layer: Layer) -> Result<LatentAttention> {
    let heads = keys.need("num_attention_heads", HEADS)?;
    let rotated = keys.need("qk_rope_head_dim", WIDTH)?;
    let attention = LatentAttention {
        heads,
        query_rank: Some(keys.assume("q_lora_rank", 0..=*WIDTH.end(), 0)?).filter(|&rank| rank > 0),
        kv_lora_rank: keys.need("kv_lora_rank", WIDTH)?,
        qk_nope_head_dim: keys.need("qk_nope_head_dim", WIDTH)?,
        v_head_dim: keys.need("v_head_dim", WIDTH)?,
        rotary: rotary(keys, rotated, layout(keys, "rope_interleave", true)?)?,
        epsilon: epsilon(keys)?,
        biased: keys.or("attention_bias", Flag, false)?,
        query_growth: query_growth(keys)?,
        sparsity: sparsity(keys, layer, rotated)?,
        cache_quantizer: None,
        form: Form::Expanded,
    };
    if keys.get("qk_head_dim", WIDTH)?.is_some_and(|width| width != attention.query_width()) {
        keys.remarks.problem("`qk_head_dim` is not `qk_nope_head_dim` + `qk_rope_head_dim`, which is used");
    }
    if keys.get("num_key_value_heads", HEADS)?.is_some_and(|key_heads| key_heads != heads) {
        keys.remarks.note("`num_key_value_heads` is ignored: latent attention has a key for every head");
    }
    if attention.epsilon != 1e-6 {
        keys.remarks.note("the norms inside MLA take `rms_norm_eps`; transformers keeps them at 1e-6");
    }
    Ok(attention)
}

/// Only sparse MLA has an indexer.
/// GLM-5.2 lets a layer reuse an earlier selection, and has three ways to say which layers do.
fn sparsity(keys: Keys, layer: Layer, rotated: usize) -> Result<Sparsity> {
    if keys.family().attention != AttentionKind::SparseLatent {
        return Ok(Sparsity::Dense);
    }
    let kinds = || OneOf(&[("full", false), ("shared", true)]);
    let by_pattern = || match keys.object.get("index_topk_pattern").and_then(|pattern| pattern.as_str()) {
        Some(letters) => Ok(Some(letters.as_bytes().get(layer.index) == Some(&b'S'))),
        None => keys.of_layer("index_topk_pattern", layer, kinds()),
    };
    let by_period = (layer.index + 1).saturating_sub(keys.or("index_skip_topk_offset", 0..=LAYERS, 2)?)
        % keys.or("index_topk_freq", 0..=LAYERS, 1)?.max(1)
        != 0;
    let is_shared = keys.of_layer("indexer_types", layer, kinds())?.or(by_pattern()?).unwrap_or(by_period);
    if is_shared && layer.is_main() {
        require!(layer.index > 0, "layer 0 shares an earlier layer's indexer, but there is none");
        return Ok(Sparsity::Shared);
    }
    Ok(Sparsity::Indexed(indexer(keys, rotated, layout(keys, "indexer_rope_interleave", false)?)?))
}

fn compressed(keys: Keys, layer: Layer) -> Result<CompressedAttention> {
    let heads = keys.need("num_attention_heads", HEADS)?;
    let head_width = keys.need("head_dim", WIDTH)?;
    let ratio_of = |index| ratio(keys, Layer { index, ..layer });
    let ratio = ratio_of(layer.index)?;
    let is_shared = keys.family().attention == AttentionKind::SharedCompressed;
    let (sharing, has_indexer) =
        if is_shared { sharing(keys, layer, ratio_of)? } else { (None, ratio == INDEXED_RATIO) };
    let rotated = rotated_width(keys, head_width)?;
    let output_groups = keys.need("o_groups", HEADS)?;
    require!(
        (heads * head_width).is_multiple_of(output_groups),
        "`o_groups` is {output_groups}, which does not divide {heads} heads of {head_width}"
    );
    let is_biased = keys.or("attention_bias", Flag, false)?;
    require!(!is_biased, "`attention_bias` is set, but V4's attention has no bias");
    keys.get("num_key_value_heads", 1..=1usize)?;
    // Some published copies repeat what V4 implies anyway.
    if keys.get("qk_nope_head_dim", WIDTH)?.is_some_and(|width| width + rotated != head_width) {
        keys.remarks.problem("`qk_nope_head_dim` is not `head_dim` - `qk_rope_head_dim`, which is used");
    }
    if !keys.or("rope_interleave", Flag, true)? {
        keys.remarks.problem("`rope_interleave` is false, but V4 always rotates interleaved pairs");
    }
    Ok(CompressedAttention {
        heads,
        head_width,
        query_rank: keys.need("q_lora_rank", WIDTH)?,
        window: keys.need("sliding_window", LENGTH)?,
        ratio,
        rotary: compressed_rotary(keys, rotated, ratio > 0)?,
        output_groups,
        output_rank: keys.need("o_lora_rank", WIDTH)?,
        epsilon: epsilon(keys)?,
        normalizes_heads: !is_shared,
        indexer: has_indexer.then(|| indexer(keys, rotated, Layout::Interleaved)).transpose()?,
        sharing,
        cache_quantizer: None,
        quantizes_rotated: is_shared,
    })
}

fn rotated_width(keys: Keys, head_width: usize) -> Result<usize> {
    let from_share = rotated_share(keys)?.map(|share| (share * head_width as f64).round() as usize);
    let stated = keys.get("qk_rope_head_dim", 1..=head_width)?;
    require!(
        stated.zip(from_share).is_none_or(|(stated, from_share)| stated == from_share),
        "`qk_rope_head_dim` is not the share of `head_dim` that `partial_rotary_factor` gives"
    );
    from_share.map_or_else(|| keys.need("qk_rope_head_dim", 1..=head_width), Ok)
}

fn ratio(keys: Keys, layer: Layer) -> Result<usize> {
    let rate = |usual: usize| {
        let name = COMPRESSIONS.iter().find(|(_, ratio)| *ratio == usual).map_or("", |(name, _)| name);
        keys.section("compress_rates", "compress_rates.")?
            .map_or(Ok(usual), |rates| rates.or(name, RATIO, usual))
    };
    let usual = keys.of_layer("layer_types", layer, OneOf(COMPRESSIONS))?;
    let by_type = usual.map(rate).transpose()?;
    require!(
        (usual == Some(INDEXED_RATIO)) == (by_type == Some(INDEXED_RATIO)),
        "`compress_rates` must give the sparse layers, and no others, the ratio {INDEXED_RATIO}"
    );
    let listed = keys.of_layer("compress_ratios", layer, RATIO)?;
    if by_type.zip(listed).is_some_and(|(by_type, listed)| by_type != listed) {
        keys.remarks.problem("`compress_ratios` disagrees with `layer_types`, which is used");
    }
    // Published prediction modules have the window alone.
    let ratio = by_type.or(listed).or((!layer.is_main()).then_some(0));
    ratio.ok_or_else(|| ConfigError("`compress_ratios` is missing".to_owned()))
}

fn indexer(keys: Keys, rotated: usize, layout: Layout) -> Result<Indexer> {
    Ok(Indexer {
        heads: keys.need("index_n_heads", HEADS)?,
        width: keys.need("index_head_dim", rotated..=*WIDTH.end())?,
        top_k: keys.need("index_topk", LENGTH)?,
        layout,
        hadamard: false,
        quantizer: None,
    })
}

fn layout(keys: Keys, key: &str, interleaved: bool) -> Result<Layout> {
    Ok(if keys.or(key, Flag, interleaved)? { Layout::Interleaved } else { Layout::HalfSplit })
}

pub(super) fn epsilon(keys: Keys) -> Result<f64> {
    keys.assume("rms_norm_eps", EPSILON, 1e-6)
}
