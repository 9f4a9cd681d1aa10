//! `rope/append`: RoPE, the latent's RMSNorm and the KV cache write, fused.

use std::ops::Range;

use anyhow::Context;
use dsconform_reference::blocks::norm::rms_norm;
use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};
use dsconform_reference::math::split;

use super::attention::LATENT;
use super::prelude::*;
use super::rope::{self, ROPE_HEAD_DIM, V3_YARN, last_position, rotary, set_rotary};
use super::store::write_rows;

pub(super) struct RopeAppend;

#[derive(Clone, Debug)]
struct Append {
    tokens: usize,
    heads: usize,
    /// `kv_lora_rank` and `qk_rope_head_dim`.
    widths: (usize, usize),
    epsilon: f64,
    layout: Layout,
    theta: f64,
    yarn: Yarn,
    /// Positions are spread logarithmically up to this, since the budget for an angle grows with the position.
    last_position: usize,
    /// The magnitude of the latent. At 1e-3, epsilon matters.
    magnitude: f64,
    page_size: usize,
    /// The tokens whose slot is -1.
    padding: Padding,
    /// The third token's latent is all zeros, and the fourth's has channels 300 times the size of the others.
    extreme_rows: bool,
    /// The slots lie beyond 2^32 elements.
    far: bool,
    /// The padding after each query head; `kv` has twice as much, and `q_out` three times.
    row_gap: usize,
}

const V3: Append = Append {
    tokens: 12,
    heads: 16,
    widths: (LATENT, ROPE_HEAD_DIM),
    epsilon: 1e-6,
    layout: Layout::Interleaved,
    theta: 10_000.0,
    yarn: V3_YARN,
    last_position: 163_839,
    magnitude: 1.0,
    page_size: 16,
    padding: Padding::None,
    extreme_rows: false,
    far: false,
    row_gap: 0,
};

/// V3's shape with another `mscale` and `mscale_all_dim`. Published configs set the two equal, which hides a mix-up.
fn with_mscales(mscale: f64, mscale_all_dim: f64) -> Append {
    Append { yarn: Yarn { mscale, mscale_all_dim, ..V3_YARN }, ..V3 }
}

impl Shape for Append {
    fn build(&self, call: &mut CallBuilder) {
        let tokens = self.tokens;
        let dtype = call.dtype;
        let (latent, rotary) = self.widths;
        let pages = tokens.div_ceil(self.page_size) + 2;
        let first_page = if self.far { far_page(self.page_size * (latent + rotary)) } else { 0 };
        call.slots(tokens, first_page * self.page_size, pages * self.page_size, self.padding);
        let position = |token: usize| match token {
            0 => self.last_position as i64,
            1 => 0,
            _ => (self.last_position as f64)
                .powf((token - 2) as f64 / (tokens - 2) as f64 + call.random.uniform() / tokens as f64)
                as i64,
        };
        let positions = Vec::from_iter((0..tokens).map(position));
        call.integers("positions", DType::I64, &[tokens], &positions);
        call.draw("q", dtype, &[tokens, self.heads, rotary], self.row_gap, |_, z| z);
        // The RoPE key is far larger than the latent, so a norm that wrongly includes it fails.
        call.draw("kv", dtype, &[tokens, latent + rotary], 2 * self.row_gap, |index, z| {
            z * match (index / (latent + rotary), index % (latent + rotary)) {
                (_, channel) if channel >= latent => 3.0,
                (2, _) if self.extreme_rows => 0.0,
                (3, channel) if self.extreme_rows && channel % 61 == 7 => 300.0 * self.magnitude,
                _ => self.magnitude,
            }
        });
        call.draw("norm_weight", dtype, &[latent], 0, |_, z| 1.0 + 0.3 * z);
        call.set("epsilon", self.epsilon);
        let yarn = Some(self.yarn);
        set_rotary(&mut call.call, &Rotary { width: rotary, theta: self.theta, layout: self.layout, yarn });
        call.set("first_page", first_page);
        call.output("q_out", dtype, &[tokens, self.heads, rotary], 3 * self.row_gap);
        call.output("cache", dtype, &[pages, self.page_size, latent + rotary], 0);
    }
}

/// The tokens that write a KV entry, and their rows of the cache tensor.
fn writes(call: &Call) -> Result<Vec<(usize, usize)>> {
    held_slots(call, call.outputs.dims::<3>("cache")?[1])
}

impl Op for RopeAppend {
    fn name(&self) -> &'static str {
        "rope/append"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("q", "tokens heads rotary"),
            strided("kv", "tokens entry"),
            dense("norm_weight", "latent"),
            dense("positions", "tokens"),
            dense("slots", "tokens").holding(Indices::Slots),
            strided("q_out", "tokens heads rotary"),
            dense("cache", "pages page_size entry"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("heads", 1, [&[1, 5, 16], &HEAD_COUNTS], 128),
            Axis::width("page_size", 1, [&[16, 1, 64], &[32, 128]], 256).needing("tokens=37"),
            rope::CONTEXT,
        ];
        let own = [
            EPSILON,
            Padding::FEATURE,
            Feature::flag("far_pages"),
            Feature::of_values("values", &["usual", "small"]),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens", "heads"],
            main_outputs: &["q_out", "cache"],
            rounded: &["q_out", "cache.latent", "cache.rotated"],
            published_cases: &["v3"],
            resident: &["norm_weight", "turns"],
            ..Domain::new(tensors, axes, [&rope::FEATURES[..], &own].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Append {
            tokens: at.size("tokens"),
            heads: at.size("heads"),
            page_size: Some(at.size("page_size")).filter(|size| size.is_power_of_two())?,
            last_position: rope::last_position_at(at)?,
            magnitude: at.pick("values", &[1.0, 1e-3]),
            padding: Padding::at(at),
            far: at.has("far_pages"),
            ..V3
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let kimi_k2 = Yarn { factor: 32.0, beta_fast: 1.0, ..V3_YARN };
        let no_yarn = Yarn { factor: 1.0, mscale: 1.3, mscale_all_dim: 0.6, ..V3_YARN };
        let million = Yarn { factor: 16.0, original_length: 65_536, ..V3_YARN };
        let padded = Append { padding: Padding::EveryThird, ..V3 };
        let shapes = [
            ("v3", Append { heads: 128, tokens: 7, ..V3 }),
            ("v2-lite", Append { tokens: 33, ..with_mscales(0.707, 0.707) }),
            ("unequal-mscales", Append { last_position: 300, ..with_mscales(1.3, 0.6) }),
            ("half-split", Append { layout: Layout::HalfSplit, ..with_mscales(1.0, 0.0) }),
            ("kimi-k2", Append { heads: 64, theta: 50_000.0, yarn: kimi_k2, last_position: 131_071, ..V3 }),
            ("no-yarn", Append { theta: 1e6, yarn: no_yarn, last_position: 202_751, ..V3 }),
            ("million", Append { theta: 160_000.0, yarn: million, last_position: 1_048_575, ..V3 }),
            ("small-latent", Append { magnitude: 1e-3, ..V3 }),
            ("padded-strided", Append { heads: 5, row_gap: 128, layout: Layout::HalfSplit, ..padded }),
            ("zero-and-outlier-rows", Append { heads: 1, extreme_rows: true, ..V3 }),
            ("far-slots", Append { heads: 3, far: true, ..padded }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let rotary = &attention.rotary;
            let yarn = rotary.yarn.unwrap_or(Yarn { factor: 1.0, ..V3_YARN });
            let reach = (yarn.factor > 1.0).then(|| last_position(yarn.factor, yarn.original_length));
            let own = Append {
                heads: attention.heads,
                widths: (attention.kv_lora_rank, rotary.width),
                epsilon: attention.epsilon,
                layout: rotary.layout,
                theta: rotary.theta,
                yarn,
                last_position: reach.unwrap_or(V3.last_position),
                ..V3
            };
            let heads = model_parts::rank_heads(own.heads);
            [
                ("all-heads", own.clone()),
                ("small-latent", Append { heads, magnitude: 1e-3, last_position: 300, ..own }),
                ("far-slots", Append { heads, far: true, padding: Padding::EveryThird, ..own }),
            ]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .benchmark("v3-decode-32-tokens", Append { heads: 128, tokens: 32, ..V3 })
            .benchmark("v3-prefill-2048-tokens", Append { heads: 128, tokens: 2048, ..V3 })
            .benchmark("v2-lite-prefill-2048-tokens", Append { tokens: 2048, ..with_mscales(0.707, 0.707) })
            .memory_bound("v3", Append { heads: 128, ..V3 })
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let q = exact_input(call, "q")?;
        let kv = exact_input(call, "kv")?;
        let weight = exact_input(call, "norm_weight")?;
        let positions = counts(call, "positions")?;
        let mut rotary = rotary(call)?;
        let epsilon = call.settings.number("epsilon")?;
        let writes = writes(call)?;
        fault.edit_rotary(&mut rotary);
        Ok(Box::new(move |probe| {
            let rotation = rotary.at(probe, &positions)?;
            rotation.apply(probe, "q_out", &q)?;
            let (latent, key) = split(&kv, weight.dim(0)?)?;
            let latent = rms_norm(probe, &latent, Some(&weight), epsilon)?;
            let key = rotation.apply(probe, "key", &key.unsqueeze(1)?)?;
            for &(token, _) in &writes {
                probe.given("cache.latent", latent.get(token)?)?;
                probe.given("cache.rotated", key.get(token)?)?;
            }
            Ok(())
        }))
    }

    /// The latent and the RoPE key have very different budgets, so each is a stage of shape `[writes, channels]`.
    fn evidence(&self, call: &Call) -> Result<Evidence> {
        let cache = call.outputs.require("cache")?;
        let writes = writes(call)?;
        let part = |name: &str, channels: Range<usize>| {
            let entries = writes
                .iter()
                .flat_map(|&(_, slot)| row_values(cache, slot).skip(channels.start).take(channels.len()));
            Observation::gathered(name, entries.collect(), &[writes.len(), channels.len()], cache.dtype())
        };
        let latent = call.inputs.require("norm_weight")?.row_len();
        let q = observed(call, "q_out")?;
        Ok([q, part("cache.latent", 0..latent), part("cache.rotated", latent..cache.row_len())].into())
    }

    fn store(&self, call: &mut Call, stages: &Evidence) -> Result<()> {
        let stage = |name| stages.value(name).with_context(|| format!("there is no stage `{name}`"));
        let [latents, keys] =
            [stage("cache.latent")?, stage("cache.rotated")?].map(|part| part.values.chunks(part.row_len));
        let entries = Vec::from_iter(latents.zip(keys).flat_map(|(latent, key)| [latent, key].concat()));
        let slots = writes(call)?.into_iter().map(|(_, slot)| slot);
        let [q_out, cache] = call.outputs.require_mut(["q_out", "cache"])?;
        write_rows(q_out, 0.., &stage("q_out")?.values);
        write_rows(cache, slots, &entries);
        Ok(())
    }

    fn written(&self, call: &Call, output: &str) -> Result<Vec<Range<usize>>> {
        match output {
            "cache" => whole_rows(call, output, writes(call)?.into_iter().map(|(_, slot)| slot)),
            _ => all_rows(call, output),
        }
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let [tokens, heads, _] = call.inputs.dims("q")?;
        let written =
            writes(call)?.len() * (LATENT + ROPE_HEAD_DIM) * call.inputs.require("kv")?.dtype().size();
        let flops = tokens * (3 * ROPE_HEAD_DIM * (heads + 1) + 4 * LATENT);
        Ok(streaming_work(call, &["cache"], written, flops, tokens))
    }
}
