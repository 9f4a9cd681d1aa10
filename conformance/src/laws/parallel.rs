//! Laws of a model that is sharded over ranks: the shards' results combine to the whole model's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::swiglu::swiglu;
use dsconform_reference::stage::{Owner, has_ending};
use dsconform_reference::{Attention, Chunk, FeedForward, Model, Probe, Scope, State, Tensor, weight_specs};
use dsconform_tensor::Generator;

use super::subject::Recorder;
use super::{Subject, agree};
use crate::Outcome;

/// Tensor parallelism: each rank has an equal share of the heads and of every FFN's width, and the ranks' outputs
/// add up to the sublayer's. Latent projections, routers, compressors and indexers are on every rank.
pub fn tensor_shards_recombine(subject: &Subject, ranks: usize) -> Result<Outcome> {
    let ending_in = |recorder: &Recorder, endings: [&str; 2]| {
        let values = recorder.values.take().into_iter();
        BTreeMap::from_iter(values.filter(|(name, _)| endings.iter().any(|ending| has_ending(name, ending))))
    };
    let run = |subject: &Subject, inputs: &BTreeMap<String, Tensor>, endings| {
        let mut recorder = subject.recorder();
        recorder.imposed.extend(inputs.clone());
        subject.prefill_through(&recorder)?;
        anyhow::Ok(ending_in(&recorder, endings))
    };
    let inputs = run(subject, &BTreeMap::new(), ["attn_in", "ffn_in"])?;
    let outputs = |subject: &Subject| {
        let outputs = run(subject, &inputs, ["attn_out", "ffn_out"])?;
        anyhow::Ok(Tensor::stack(&Vec::from_iter(outputs.into_values()), 0)?)
    };
    let shards =
        (0..ranks).map(|rank| outputs(&tensor_shard(subject, rank, ranks)?)).collect::<Result<Vec<_>>>()?;
    agree("sublayer_outputs", &outputs(subject)?, &Tensor::stack(&shards, 0)?.sum(0)?)
}

/// One rank's model, whose weights are sliced along whichever axis became shorter.
fn tensor_shard<'a>(subject: &Subject<'a>, rank: usize, ranks: usize) -> Result<Subject<'a>> {
    let mut shard = subject.clone();
    for layer in shard.settings.all_layers_mut() {
        let mut counts = match &mut layer.attention {
            Attention::MultiHead(attention) => vec![&mut attention.heads, &mut attention.key_heads],
            Attention::Latent(attention) => vec![&mut attention.heads],
            Attention::Compressed(attention) => vec![&mut attention.heads, &mut attention.output_groups],
        };
        let (FeedForward::Dense { width } | FeedForward::Experts(Experts { width, .. })) =
            &mut layer.feed_forward;
        counts.push(width);
        for count in counts {
            ensure!(
                count.is_multiple_of(ranks),
                "{ranks} ranks cannot share {count} heads, groups or channels"
            );
            *count /= ranks;
        }
    }
    for spec in weight_specs(&shard.settings) {
        let weight = shard.weights.0.get_mut(&spec.name).context("a shard has the whole model's weights")?;
        if let Some(axis) = (0..spec.shape.len()).find(|&axis| spec.shape[axis] != weight.dims()[axis]) {
            *weight = weight.narrow(axis, rank * spec.shape[axis], spec.shape[axis])?;
        } else if rank > 0 && has_ending(&spec.name, "attn.wo.bias") {
            *weight = weight.zeros_like()?;
        }
    }
    Ok(shard)
}

/// Expert parallelism: the experts and `replicas` redundant copies are shuffled over the ranks. Each token goes to any
/// one copy of each of its experts, and the ranks' results add up to the layer's output.
pub fn expert_shards_recombine(subject: &Subject, ranks: usize, replicas: usize) -> Result<Outcome> {
    let recorder = subject.recorder();
    let mut random = Generator::new(subject.seed, "placement");
    subject.prefill_through(&recorder)?;
    let values = recorder.values.take();
    let choices = recorder.choices.take();
    let mut whole = Vec::new();
    let mut combined = Vec::new();
    for (index, layer) in subject.settings.layers.iter().enumerate() {
        let FeedForward::Experts(moe) = &layer.feed_forward else { continue };
        let name = |leaf: &str| format!("layers.{index}.{leaf}");
        let shuffled = random.permutation(moe.routed + replicas).into_iter();
        let placed =
            Vec::from_iter(shuffled.map(|id| if id < moe.routed { id } else { random.below(moe.routed) }));
        // Slot `s` is local expert `s / ranks` of rank `s % ranks`, which holds no other weights.
        let mut held = vec![BTreeMap::new(); ranks];
        for (slot, expert) in placed.iter().enumerate() {
            for matrix in ["w1", "w2", "w3"] {
                let weight = &subject.weights.0[&name(&format!("ffn.experts.{expert}.{matrix}"))];
                held[slot % ranks].insert(format!("{}.{matrix}", slot / ranks), weight.clone());
            }
        }
        let x = &values[&name("ffn_in")];
        let weights = values[&name("router.weights")].to_vec2::<f64>()?;
        for (token, chosen) in choices[&name("router.ids")].iter().enumerate() {
            let x = x.narrow(0, token, 1)?;
            let mut sum = values
                .get(&name("ffn.shared"))
                .map_or(x.zeros_like(), |shared| shared.narrow(0, token, 1))?;
            for (&expert, &weight) in chosen.iter().zip(&weights[token]) {
                let copies = Vec::from_iter((0..placed.len()).filter(|&slot| placed[slot] == expert));
                let slot = copies[random.below(copies.len())];
                let at = Scope::new(&held[slot % ranks], &Probe::new(&recorder)).enter(slot / ranks);
                sum = (sum + swiglu(&at, &x, moe.limit)? * weight)?;
            }
            combined.push(sum);
        }
        whole.push(&values[&name("ffn_out")]);
    }
    ensure!(!whole.is_empty(), "the model has no experts");
    agree("ffn_out", &Tensor::cat(&whole, 0)?, &Tensor::cat(&combined, 0)?)
}

/// Pipeline parallelism: each stage has the weights and KV caches of `layers_per_stage` layers, and receives only the
/// residual stream, the tokens and the last top-k selection. It finishes all micro-batches before the next starts.
///
/// In V4.1 a stage also gets the weights and the inputs of the earlier layers whose KV entries it shares.
pub fn pipeline_stages_recombine(
    subject: &Subject,
    layers_per_stage: usize,
    lengths: &[usize],
) -> Result<Outcome> {
    let settings = &subject.settings;
    let recorder = subject.recorder();
    let whole = subject.prefill()?.narrow(1, 0, settings.vocabulary)?;
    let probe = Probe::new(&recorder);
    let embedded = |(start, length): (usize, usize)| {
        let chunk = Chunk::at(start, &subject.tokens[start..start + length]);
        anyhow::Ok((subject.model().embed(&chunk.tokens, &probe)?, chunk))
    };
    let mut batches = subject.chunks(lengths).into_iter().map(embedded).collect::<Result<Vec<_>>>()?;
    for stage in Vec::from_iter(0..settings.layers.len()).chunks(layers_per_stage) {
        let mut weights = subject.weights.0.clone();
        let sources =
            Vec::from_iter(stage.iter().flat_map(|&layer| settings.layers[layer].attention.sources()));
        let is_held = |layer| stage.contains(&layer) || sources.contains(&layer);
        weights.retain(|name, _| Owner::layer_of(name).is_some_and(is_held));
        let model = Model { settings, weights: &weights };
        let mut state = State::default();
        for (stream, chunk) in &mut batches {
            for (local, &index) in stage.iter().enumerate() {
                *stream = model.layer(index, stream, chunk, state.layer(local), &probe)?;
            }
        }
    }
    let logits = batches.into_iter().map(|(stream, _)| Ok(subject.model().head(stream, &probe)?.logits));
    agree("logits", &whole, &Tensor::cat(&logits.collect::<Result<Vec<_>>>()?, 0)?)
}
