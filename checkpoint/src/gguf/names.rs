//! Between llama.cpp's tensor names and the reference's.

use crate::names::{JOINED_TABLES, Part, split_expert};

const OUTSIDE_LAYERS: &[(&str, &str)] = &[
    ("token_embd", "embed"),
    ("output_norm", "norm"),
    ("output", "head"),
    ("output_hc_fn", "head_hc.projection"),
    ("output_hc_base", "head_hc.base"),
    ("output_hc_scale", "head_hc.alpha"),
    ("per_layer_token_embd", JOINED_TABLES),
];

/// What follows `blk.N.`. Stacked experts lack their number.
const IN_A_LAYER: &[(&str, &str)] = &[
    ("attn_norm", "attn_norm"),
    ("attn_q", "attn.wq"),
    ("attn_k", "attn.wk"),
    ("attn_v", "attn.wv"),
    ("attn_qkv", "attn.qkv_proj"),
    ("attn_q_a", "attn.wq_a"),
    ("attn_q_a_norm", "attn.q_norm"),
    ("attn_q_b", "attn.wq_b"),
    ("attn_kv", "attn.wkv"),
    ("attn_kv_a_mqa", "attn.wkv_a"),
    ("attn_kv_a_norm", "attn.kv_norm"),
    ("attn_kv_b", "attn.wkv_b"),
    ("attn_k_b", "attn.wk_b"),
    ("attn_v_b", "attn.wv_b"),
    ("attn_sinks", "attn.attn_sink"),
    ("attn_output", "attn.wo"),
    ("attn_output_a", "attn.wo_a"),
    ("attn_output_b", "attn.wo_b"),
    ("attn_compressor_kv", "attn.compressor.wkv"),
    ("attn_compressor_gate", "attn.compressor.wgate"),
    ("attn_compressor_ape", "attn.compressor.ape"),
    ("attn_compressor_norm", "attn.compressor.norm"),
    ("indexer.attn_q_b", "indexer.wq_b"),
    ("indexer.attn_k", "indexer.wk"),
    ("indexer.k_norm", "indexer.k_norm"),
    ("indexer.proj", "indexer.weights_proj"),
    ("indexer_compressor_kv", "indexer.compressor.wkv"),
    ("indexer_compressor_gate", "indexer.compressor.wgate"),
    ("indexer_compressor_ape", "indexer.compressor.ape"),
    ("indexer_compressor_norm", "indexer.compressor.norm"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "ffn.w1"),
    ("ffn_down", "ffn.w2"),
    ("ffn_up", "ffn.w3"),
    ("ffn_gate_inp", "router.gate"),
    ("ffn_gate_tid2eid", "router.tid2eid"),
    ("exp_probs_b.bias", "router.bias"),
    ("exp_probs_b_vl.bias", "router.bias_vl"),
    ("ffn_gate_exps", "ffn.experts.w1"),
    ("ffn_down_exps", "ffn.experts.w2"),
    ("ffn_up_exps", "ffn.experts.w3"),
    ("ffn_gate_up_exps", "ffn.experts.w13"),
    ("ffn_gate_shexp", "ffn.shared_experts.w1"),
    ("ffn_down_shexp", "ffn.shared_experts.w2"),
    ("ffn_up_shexp", "ffn.shared_experts.w3"),
    ("indexer.k_norm.bias", "indexer.k_norm.bias"),
    ("hc_attn_fn", "attn_hc.projection"),
    ("hc_attn_base", "attn_hc.base"),
    ("hc_attn_scale", "attn_hc.alpha"),
    ("hc_ffn_fn", "ffn_hc.projection"),
    ("hc_ffn_base", "ffn_hc.base"),
    ("hc_ffn_scale", "ffn_hc.alpha"),
    ("engram_kv", "engram.wkv"),
    ("engram_gate", "engram.qk"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.embed_tokens", "embed"),
    ("nextn.shared_head_head", "head"),
    ("nextn.shared_head_norm", "norm"),
];

const SUFFIXES: [(&str, Part); 3] =
    [(".weight", Part::Values), (".scale", Part::GlobalFactor), (".input_scale", Part::InputScale)];

/// A tensor that llama.cpp does not know gets a name that no weight has.
pub(super) fn parse(stored: &str, main_layers: usize) -> (String, Part) {
    let split = SUFFIXES.iter().find_map(|&(suffix, part)| Some((stored.strip_suffix(suffix)?, part)));
    let (stem, part) = split.unwrap_or((stored, Part::Values));
    let find = |table: &[(&str, &'static str)], stem: &str| {
        let is_whole = split.is_some() != stem.ends_with(".bias");
        table.iter().find(|(own, _)| *own == stem && is_whole).map(|&(_, name)| name)
    };
    let in_layer = || {
        let (index, rest) = stem.strip_prefix("blk.")?.split_once('.')?;
        let (index, name) = (index.parse::<usize>().ok()?, find(IN_A_LAYER, rest)?);
        Some(
            index
                .checked_sub(main_layers)
                .map_or(format!("layers.{index}.{name}"), |depth| format!("mtp.{depth}.{name}")),
        )
    };
    let known = find(OUTSIDE_LAYERS, stem).map(str::to_owned).or_else(in_layer);
    (known.unwrap_or_else(|| format!("`{stem}`")), part)
}

/// The tensor that holds the stored weight `name`.
pub(super) fn tensor_name(name: &str, main_layers: usize) -> String {
    let stacked =
        split_expert(name).map_or(name.to_owned(), |(experts, _, leaf)| format!("{experts}.{leaf}"));
    let find = |table: &[(&str, &str)], name: &str| {
        table.iter().find(|(_, own)| *own == name).map_or(name, |(stem, _)| stem).to_owned()
    };
    let stem = match stacked.splitn(3, '.').collect::<Vec<_>>()[..] {
        [_, _, "engram.embed"] => find(OUTSIDE_LAYERS, JOINED_TABLES),
        [block @ ("layers" | "mtp"), index, rest] => {
            let first = if block == "mtp" { main_layers } else { 0 };
            format!("blk.{}.{}", first + index.parse().unwrap_or(0), find(IN_A_LAYER, rest))
        }
        _ => find(OUTSIDE_LAYERS, name),
    };
    if stem.ends_with(".bias") { stem } else { stem + ".weight" }
}
