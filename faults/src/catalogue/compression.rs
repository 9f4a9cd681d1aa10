//! Faults in V4's attention: each layer's RoPE settings, the sliding window and the compressor.

use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_reference::math::split;
use dsconform_reference::{Attention, ModelSettings};

use super::edits::*;
use super::rope::yarn;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "v4-rotation-amplified",
        MODEL,
        "V4's compressed layers inherit V3's YaRN amplitude, and multiply cosine and sine by it.",
        "Do not scale cos and sin in V4: its RoPE amplitude is 1.",
    )
    .from(&["Avarok-Cybersecurity/atlas/pull/342", "Cambricon/vllm-mlu (read in deepseek_v4.py)"])
    .by(&[Edit::Model(|model| each_layer(model, |v4| yarn(&mut v4.rotary, |yarn| yarn.amplitude = Some(yarn.gain(1.0)))))]),
    fault(
        "v4-softmax-scale-with-mscale",
        MODEL,
        "V4's softmax scale inherits V3's YaRN factor.",
        "V4's softmax scale is plain `head_dim^-0.5`.",
    )
    .from(&["AMD-AGI/Primus/pull/930"])
    .by(&[Edit::Model(|model| {
        each_layer(model, |v4| yarn(&mut v4.rotary, |yarn| (yarn.scales_softmax, yarn.mscale_all_dim) = (true, 1.0)))
    })]),
    fault(
        "v4-window-layers-with-yarn",
        MODEL,
        "V4's layers without a compressor keep YaRN's frequencies.",
        "Use the unscaled RoPE frequencies in layers whose compression ratio is 0.",
    )
    .from(&["vllm-project/vllm/pull/54815", "sgl-project/sglang/pull/34788"])
    .by(&[Edit::Model(|model| borrow_rotation(model, Layers::Window, |own, other| own.yarn.clone_from(&other.yarn)))]),
    fault(
        "v4-compressed-theta-everywhere",
        MODEL,
        "V4's layers without a compressor use `compress_rope_theta`.",
        "Use `rope_theta` in layers whose compression ratio is 0.",
    )
    .from(&["Avarok-Cybersecurity/atlas/pull/276"])
    .by(&[Edit::Model(|model| borrow_rotation(model, Layers::Window, |own, other| own.theta = other.theta))]),
    fault(
        "v4-window-theta-everywhere",
        MODEL,
        "V4's compressed layers use `rope_theta`.",
        "Use `compress_rope_theta` for everything in a layer with a compressor.",
    )
    .from(&["ml-explore/mlx-lm/pull/1189"])
    .by(&[Edit::Model(|model| borrow_rotation(model, Layers::Compressed, |own, other| own.theta = other.theta))]),
    fault(
        "v4-two-thetas-in-a-layer",
        MODEL,
        "In V4's compressed layers, queries and window keys use `rope_theta`, while compressed KV entries use `compress_rope_theta`.",
        "Use `compress_rope_theta` and YaRN for all RoPE in such a layer.",
    )
    .from(&["huggingface/transformers/issues/45910"])
    .by(&[Edit::Value("layers.rope.frequencies", |site, frequencies| {
        let plain = here(rotation_of(site.model()?, Layers::Window))?;
        each_row(&frequencies, |_, row| row.iter_mut().enumerate().for_each(|(pair, own)| *own = plain.frequency(pair)))
    })]),
    fault(
        "v4-compressed-layers-without-yarn",
        MODEL,
        "V4's compressed layers lack YaRN's frequencies.",
        "Apply `rope_scaling` in layers whose compression ratio is not 0.",
    )
    .from(&["NVIDIA-NeMo/Automodel/pull/2103"])
    .by(&[Edit::Model(|model| each_layer(model, |v4| v4.rotary.yarn = None))]),
    fault(
        "v4-yarn-length-lost",
        MODEL,
        "One layer overwrites the YaRN settings that all layers share, so the others use a sixteenth of the original context length.",
        "Copy `rope_scaling` before changing it.",
    )
    .from(&["Cambricon/vllm-mlu (read in deepseek_v4.py)"])
    .by(&[Edit::Model(|model| {
        each_layer(model, |v4| yarn(&mut v4.rotary, |yarn| yarn.original_length = yarn.original_length.div_ceil(16)))
    })]),
    fault(
        "v4-output-not-unrotated",
        MODEL,
        "The inverse RoPE is not applied to the attention output, whose values carry RoPE because V4's keys are also its values.",
        "Apply the inverse RoPE at the query's position to each output head's RoPE channels.",
    )
    .from(&["AMD-AGI/Primus/pull/930"])
    .by(&[Edit::Value("attn.unrotated", |site, unrotated| {
        let heads = site.latest("attn.rotated_heads")?;
        Ok(split(heads, heads.dim(2)? - unrotated.dim(2)?)?.1)
    })]),
    fault(
        "v4-output-rotated-forwards",
        MODEL,
        "The attention output gets RoPE again, rather than the inverse RoPE.",
        "Negate the sine for the output.",
    )
    .from(&["Cambricon/vllm-mlu (read in deepseek_scaling_rope.py)"])
    .by(&[Edit::Value("attn.unrotated.across", |_, across| Ok(across.neg()?))]),
    fault(
        "window-too-long",
        MODEL,
        "The sliding window holds one token too many.",
        "A token sees itself and the `sliding_window - 1` before it.",
    )
    .by(&[Edit::Model(|model| each_layer(model, |v4| v4.window += 1))]),
    fault(
        "window-too-short",
        MODEL,
        "The sliding window holds one token too few.",
        "A token sees itself and the `sliding_window - 1` before it.",
    )
    .by(&[Edit::Model(|model| each_layer(model, |v4| v4.window = (v4.window - 1).max(1)))]),
    fault(
        "future-entries-visible",
        MODEL,
        "Every query attends to every compressed KV entry, even to those of later tokens.",
        "Query `t` sees the entries below `floor((t + 1) / ratio)`.",
    )
    .from(&["huggingface/transformers/pull/45892", "huggingface/transformers/issues/45758"])
    .in_each_call()
    .by(&[Edit::Value("compressor.visible", zeros)]),
    fault(
        "entries-rotated-by-index",
        MODEL,
        "Compressed KV entry `j` gets RoPE at position `j`.",
        "Use position `j * ratio`, which is that of its block's first token.",
    )
    .from(&["AMD-AGI/Primus/pull/930"])
    .by(&[Edit::Value("compressor.rope.positions", |site, positions| match &site.layer()?.attention {
        Attention::Compressed(v4) => Ok((positions / v4.ratio as f64)?),
        _ => Ok(positions),
    })]),
    fault(
        "compressor-position-bias-dropped",
        MODEL,
        "The compressor pools without `ape`, its bias for each position within a block.",
        "Add `ape[t mod ratio]` to the gate's logits.",
    )
    .by(&[Edit::Value("compressor.logits", |site, _| Ok(site.terms()?.0.clone()))]),
    fault(
        "overlap-lost-between-calls",
        MODEL,
        "Decode loses the previous block, so a compressed KV entry at ratio 4 pools 4 tokens rather than 8.",
        "Keep the first halves of the last complete block in the compressor's state.",
    )
    .from(&["jundot/omlx/pull/2271"])
    .in_each_call()
    .by(&[Edit::State(|start, _| {
        (start.compressor.overlap, start.index_compressor.overlap) = (None, None);
        Ok(())
    })]),
    fault(
        "overlap-inherited",
        MODEL,
        "A new sequence's first compressed KV entry at ratio 4 mixes in the last block of the previous sequence.",
        "Clear the compressor's state at each prefill.",
    )
    .from(&["deepseek-ai (run: V4's inference/model.py)"])
    .in_each_call()
    .by(&[Edit::State(|start, previous| {
        start.compressor.overlap.clone_from(&previous.left.compressor.overlap);
        start.index_compressor.overlap.clone_from(&previous.left.index_compressor.overlap);
        Ok(())
    })]),
    fault(
        "entries-inherited",
        MODEL,
        "A prompt shorter than the compression ratio inherits the previous request's compressed KV entries.",
        "Reset the number of compressed KV entries at each prefill, even if it completes no block.",
    )
    .from(&["Avarok-Cybersecurity/atlas/pull/279"])
    .in_each_call()
    .by(&[Edit::State(|start, previous| {
        start.compressor.entries = previous.left.compressor.entries.clone();
        start.index_compressor.entries = previous.left.index_compressor.entries.clone();
        Ok(())
    })]),
    fault(
        "padding-pooled",
        MODEL,
        "The left padding of a short prompt is pooled into its first block.",
        "Leave padding out of the compressor's blocks.",
    )
    .from(&["huggingface/transformers/issues/45938", "huggingface/transformers/pull/48721"])
    .in_each_call()
    .by(&[Edit::State(|start, previous| {
        let left = [&previous.left.compressor, &previous.left.index_compressor];
        for (own, left) in [&mut start.compressor, &mut start.index_compressor].into_iter().zip(left) {
            if let Some(open) = left.open.all().filter(|_| previous.is_new_sequence) {
                own.open.append(&open.zeros_like()?)?;
                own.open_positions = vec![0; left.open_positions.len()];
            }
        }
        Ok(())
    })]),
];

#[derive(Clone, Copy, PartialEq)]
enum Layers {
    Window,
    Compressed,
}

fn kind(v4: &CompressedAttention) -> Layers {
    if v4.ratio == 0 { Layers::Window } else { Layers::Compressed }
}

pub(super) fn each_layer(model: &mut ModelSettings, edit: impl Fn(&mut CompressedAttention)) {
    for layer in model.all_layers_mut() {
        if let Attention::Compressed(v4) = &mut layer.attention {
            edit(v4);
        }
    }
}

fn rotation_of(model: &ModelSettings, wanted: Layers) -> Option<&Rotary> {
    model.layers.iter().chain(&model.prediction_layers).find_map(|layer| match &layer.attention {
        Attention::Compressed(v4) if kind(v4) == wanted => Some(&v4.rotary),
        _ => None,
    })
}

/// Copies some RoPE settings from the other kind of layer into the `borrowers`.
fn borrow_rotation(model: &mut ModelSettings, borrowers: Layers, take: fn(&mut Rotary, &Rotary)) {
    let lenders = if borrowers == Layers::Window { Layers::Compressed } else { Layers::Window };
    let Some(other) = rotation_of(model, lenders).cloned() else { return };
    each_layer(model, |v4| {
        if kind(v4) == borrowers {
            take(&mut v4.rotary, &other);
        }
    });
}
