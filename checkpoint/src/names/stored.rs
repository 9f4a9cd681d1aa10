//! From the name of a stored tensor to the reference's. Each rule stands alone, because real checkpoints mix layouts.

use super::rename;

/// What a stored tensor contributes to its weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    /// The values, or their codes.
    Values,
    /// One factor for each block of codes.
    Scales,
    /// ModelOpt's factor of all the block scales.
    GlobalFactor,
    /// compressed-tensors' divisor of all the block scales.
    GlobalDivisor,
    /// The integer code that stands for zero in each group.
    ZeroPoints,
    /// What MLX adds to each group's values.
    Offsets,
    /// The group of each input, which GPTQ may have reordered.
    GroupIndex,
    /// The shape before packing.
    Shape,
    /// The calibrated scale of the matrix's input.
    InputScale,
    /// The calibrated scale of a quantised attention cache.
    CacheScale,
    /// A piece of the named quantisation, which is not supported.
    Foreign(&'static str),
}

impl Part {
    /// Whether it is a factor of some kind.
    pub fn is_scale(self) -> bool {
        matches!(
            self,
            Self::Scales | Self::GlobalFactor | Self::GlobalDivisor | Self::InputScale | Self::CacheScale
        )
    }
}

/// The first that ends a name applies. Stacked experts join these with `_` in place of the dot.
const SUFFIXES: &[(&str, Part)] = &[
    ("qscale_weight", Part::Scales),
    ("weight", Part::Values),
    ("weight_packed", Part::Values),
    ("weight_scale_inv", Part::Scales),
    ("scale_inv", Part::Scales),
    ("weight_scale", Part::Scales),
    ("weight_scale_2", Part::GlobalFactor),
    ("weight_global_scale", Part::GlobalDivisor),
    ("input_scale", Part::InputScale),
    ("input_global_scale", Part::InputScale),
    ("activation_scale", Part::InputScale),
    ("fake_quantizer.qscale_act", Part::CacheScale),
    ("qscale_act", Part::InputScale),
    ("q_scale", Part::CacheScale),
    ("k_scale", Part::CacheScale),
    ("v_scale", Part::CacheScale),
    ("kv_scale", Part::CacheScale),
    ("qweight", Part::Values),
    ("scales", Part::Scales),
    ("qzeros", Part::ZeroPoints),
    ("weight_zero_point", Part::ZeroPoints),
    ("biases", Part::Offsets),
    ("weight_g_idx", Part::GroupIndex),
    ("g_idx", Part::GroupIndex),
    ("weight_shape", Part::Shape),
    ("global_scale", Part::Foreign("MLX's NVFP4 with a global scale")),
    ("input_zero_point", Part::Foreign("asymmetric activation")),
    ("pre_quant_scale", Part::Foreign("ModelOpt's AWQ or SmoothQuant")),
    ("weight.absmax", Part::Foreign("bitsandbytes")),
    ("SCB", Part::Foreign("bitsandbytes")),
    ("trellis", Part::Foreign("EXL3")),
];

/// Wrappers around the model, or around a prediction module's parts, that mean nothing.
const WRAPPERS: &[&str] = &["model", "language_model", "shared_head", "scorer", "mtp_block"];

/// The reference's word for one segment of a name.
fn translate(segment: &str) -> &str {
    match segment {
        "embed_tokens" | "tok_embeddings" => "embed",
        "lm_head" | "output" => "head",
        "self_attn" | "attention" => "attn",
        "mlp" | "feed_forward" => "ffn",
        "input_layernorm" | "attention_norm" => "attn_norm",
        "post_attention_layernorm" => "ffn_norm",
        "q_proj" => "wq",
        "k_proj" => "wk",
        "v_proj" => "wv",
        "o_proj" => "wo",
        "q_a_proj" => "wq_a",
        "q_b_proj" => "wq_b",
        "o_a_proj" => "wo_a",
        "o_b_proj" => "wo_b",
        "kv_proj" => "wkv",
        "kv_a_proj_with_mqa" | "wkv_a_with_mqa" => "wkv_a",
        "kv_b_proj" => "wkv_b",
        "embed_q" => "wk_b",
        "unembed_out" => "wv_b",
        "q_a_layernorm" | "q_a_norm" => "q_norm",
        "kv_a_layernorm" | "kv_a_norm" => "kv_norm",
        "gate_proj" => "w1",
        "down_proj" => "w2",
        "up_proj" => "w3",
        "gate_up_proj" => "w13",
        "e_score_correction_bias" => "bias",
        "sinks" => "attn_sink",
        "position_bias" => "ape",
        other => other,
    }
}

/// Parts of a layer that sit elsewhere in the reference. Patterns see translated segments and a final dot.
const MOVES: &[(&str, &str)] = &[
    ("attn.compressor.indexer.wq_b.", "indexer.wq_b."),
    ("attn.compressor.indexer.weights_proj.", "indexer.weights_proj."),
    ("attn.compressor.indexer.", "indexer.compressor."),
    ("attn.indexer.", "indexer."),
    ("attn.norm.", "attn.kv_norm."),
    ("ffn.switch_mlp.", "ffn.experts."),
    ("ffn.experts.switch_mlp.", "ffn.experts."),
    ("ffn.gate.", "router."),
    ("gate.", "router."),
    ("experts.", "ffn.experts."),
    ("shared_experts.", "ffn.shared_experts."),
    ("hc_attn_", "attn_hc."),
    ("hc_ffn_", "ffn_hc."),
    ("hc_head_", "head_hc."),
    ("hc_head.hc_", "head_hc."),
];

const ENDINGS: &[(&str, &str)] = &[
    ("router.", "router.gate."),
    ("compressor.w1.", "compressor.wgate."),
    ("compressor.kv_norm.", "compressor.norm."),
    ("_hc.fn.", "_hc.projection."),
    ("_hc.scale.", "_hc.alpha."),
];

/// The weight that a stored tensor belongs to, and which part of it the tensor is. Layers from `main_layers` on are
/// prediction modules. A fused matrix has its name from [`super::FUSIONS`], and stacked experts lack their number.
pub(crate) fn parse_stored_name(stored: &str, main_layers: usize) -> (String, Part) {
    let (stem, part) = split_suffix(stored);
    let segments: Vec<&str> = stem.split('.').filter(|segment| !WRAPPERS.contains(segment)).collect();
    let number = segments.get(1).and_then(|index| index.parse::<usize>().ok());
    let (mut name, rest) = match (segments.first().copied(), number) {
        (Some("layers"), Some(index)) if index >= main_layers => {
            (format!("mtp.{}.", index - main_layers), &segments[2..])
        }
        (Some(block @ ("layers" | "mtp")), Some(index)) => (format!("{block}.{index}."), &segments[2..]),
        _ => (String::new(), &segments[..]),
    };
    let translated: String = rest.iter().flat_map(|segment| [translate(segment), "."]).collect();
    name.push_str(&rename(&translated, MOVES, ENDINGS));
    name.pop();
    (name, part)
}

fn split_suffix(stored: &str) -> (&str, Part) {
    // The `scale` of a hyper-connection is a weight in its own right.
    if let Some(stem) = stored.strip_suffix(".scale").filter(|stem| !stem.ends_with("_hc")) {
        return (stem, Part::Scales);
    }
    let split = |&(suffix, part)| Some((stored.strip_suffix(suffix)?.strip_suffix(['.', '_'])?, part));
    match SUFFIXES.iter().find_map(split) {
        // These belong to no matrix, and one block can have several.
        Some((_, Part::CacheScale)) => (stored, Part::CacheScale),
        found => found.unwrap_or((stored, Part::Values)),
    }
}
