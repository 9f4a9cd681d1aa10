//! `rope/heads`: normalises each head and applies RoPE to part of it, as V4's attention and the indexers need.

use std::collections::BTreeMap;

use dsconform_reference::blocks::norm::{layer_norm, rms_norm};
use dsconform_reference::blocks::rope::{Layout, Rotary};
use dsconform_reference::{Attention, Scope};

use super::prelude::*;
use super::rope::{self, ROPE_HEAD_DIM, last_position, rotary, set_rotary, v4_rotary};

pub(super) struct RopeHeads;

#[derive(Clone, Debug)]
struct Heads {
    shape: [usize; 3],
    norm: &'static str,
    weighted: bool,
    rotated: &'static str,
    layout: Layout,
    /// A model's RoPE settings and epsilon, in place of V4's.
    model: Option<(Rotary, f64)>,
    inverse: bool,
    /// The position of the first token. The other tokens' positions are spread below it.
    last_position: Option<usize>,
    /// The magnitude of the inputs. At 1e-3, epsilon matters.
    magnitude: f64,
    row_gap: usize,
}

const V4_QUERIES: Heads = Heads {
    shape: [3, 7, 512],
    norm: "rms",
    weighted: false,
    rotated: "last",
    layout: Layout::Interleaved,
    model: None,
    inverse: false,
    last_position: None,
    magnitude: 1.0,
    row_gap: 0,
};

impl Shape for Heads {
    fn build(&self, call: &mut CallBuilder) {
        let [tokens, _, width] = self.shape;
        let dtype = call.dtype;
        call.draw("x", dtype, &self.shape, self.row_gap, |_, z| self.magnitude * (z + 0.4));
        if self.weighted || self.norm == "layer" {
            call.draw("weight", dtype, &[width], 0, |_, z| 1.0 + 0.3 * z);
        }
        if self.norm == "layer" {
            call.draw("bias", dtype, &[width], 0, |_, z| 0.3 * z);
        }
        let (rotary, epsilon) = self.model.clone().unwrap_or((v4_rotary(self.layout), 1e-6));
        let last =
            rotary.yarn.as_ref().map_or(usize::MAX, |yarn| last_position(yarn.factor, yarn.original_length));
        let position = |token: usize| match self.last_position {
            Some(last) => (last - token * 7919 % (last + 1)) as i64,
            None => [3, 1_048_575, 70, 0, 900][token % 5].min(last) as i64,
        };
        let positions = Vec::from_iter((0..tokens).map(position));
        call.integers("positions", DType::I64, &[tokens], &positions);
        set_rotary(&mut call.call, &Rotary { layout: self.layout, ..rotary });
        call.set("norm", self.norm);
        call.set("epsilon", epsilon);
        call.set("rotated", self.rotated);
        call.set("inverse", self.inverse);
        call.output("out", dtype, &self.shape, 2 * self.row_gap);
    }
}

impl Op for RopeHeads {
    fn name(&self) -> &'static str {
        "rope/heads"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("x", "tokens heads width"),
            dense("positions", "tokens"),
            dense("weight", "width"),
            dense("bias", "width"),
            strided("out", "tokens heads width"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("heads", 1, [&[1, 3, 8], &[16, 64, 128]], 128),
            Axis::width("width", ROPE_HEAD_DIM, [&[128, 64, 512], &[128, 512]], 512),
            rope::CONTEXT,
        ];
        let own = [
            Feature::one_of("norm", &["none", "rms", "weighted-rms", "layer"]),
            Feature::setting("rotated", &["last", "first"]),
            Feature::setting("inverse", &["false", "true"]),
            EPSILON,
            Feature::of_values("values", &["usual", "small"]),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens", "heads"],
            published_cases: &["v4-queries"],
            resident: &["weight", "bias", "turns"],
            ..Domain::new(tensors, axes, [&rope::FEATURES[..], &own].concat())
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Heads {
            shape: ["tokens", "heads", "width"].map(|name| at.size(name)),
            norm: at.pick("norm", &["none", "rms", "rms", "layer"]),
            weighted: at.text("norm") == "weighted-rms",
            last_position: Some(rope::last_position_at(at)?),
            magnitude: at.pick("values", &[1.0, 1e-3]),
            ..V4_QUERIES
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let indexer = Heads { shape: [5, 1, 128], rotated: "first", layout: Layout::HalfSplit, ..V4_QUERIES };
        let shapes = [
            ("v4-queries", V4_QUERIES),
            (
                "v4-keys",
                Heads { shape: [5, 1, 512], weighted: true, magnitude: 1e-3, row_gap: 8, ..V4_QUERIES },
            ),
            ("v4-inverse", Heads { shape: [4, 4, 512], norm: "none", inverse: true, ..V4_QUERIES }),
            ("v3.2-indexer-queries", Heads { shape: [3, 11, 128], norm: "none", ..indexer.clone() }),
            ("v3.2-indexer-keys", Heads { norm: "layer", ..indexer.clone() }),
        ];
        // These heads end after each vector load in turn.
        let widths = [64, 192, 256, 320, 384, 448, 512].map(|width| {
            let norm = if width < 512 && width % 128 == 0 { "rms" } else { "layer" };
            (
                format!("{width}-wide"),
                Heads { shape: [3, 2, width], norm, rotated: "last", row_gap: 8, ..indexer.clone() },
            )
        });
        [Case::table(self.name(), &DTYPES, &shapes), Case::table(self.name(), &DTYPES, &widths)].concat()
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let compressed = model_parts::compressed_attention(model).flat_map(|own| {
            let queries = Heads {
                shape: [3, model_parts::rank_heads(own.heads), own.head_width],
                layout: own.rotary.layout,
                model: Some((own.rotary.clone(), own.epsilon)),
                ..V4_QUERIES
            };
            let keys =
                Heads { shape: [5, 1, own.head_width], weighted: true, magnitude: 1e-3, ..queries.clone() };
            [
                ("keys", keys),
                ("inverse", Heads { norm: "none", inverse: true, ..queries.clone() }),
                ("queries", queries),
            ]
        });
        let indexed = model_parts::indexers(model).map(|(indexer, attention)| {
            let shape = Heads {
                shape: [3, indexer.heads, indexer.width],
                norm: "none",
                rotated: if matches!(attention, Attention::Latent(_)) { "first" } else { "last" },
                layout: indexer.layout,
                model: Some((attention.rotary().clone(), 1e-6)),
                ..V4_QUERIES
            };
            ("indexer-queries", shape)
        });
        let has_64_rope_channels = |(_, shape): &(_, Heads)| {
            shape.model.as_ref().is_some_and(|(rotary, _)| rotary.width == ROPE_HEAD_DIM)
        };
        Case::of_model(self.name(), &DTYPES, compressed.chain(indexed).filter(has_64_rope_channels))
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("v4-pro-decode-32-tokens", Heads { shape: [32, 128, 512], ..V4_QUERIES })
            .gpu_benchmark("v4-pro-prefill-2048-tokens", Heads { shape: [2048, 128, 512], ..V4_QUERIES })
            .memory_bound("v4-queries", Heads { shape: [2, 64, 512], ..V4_QUERIES })
    }

    fn reference(&self, call: &Call, fault: &'static Fault) -> Result<Computation<'static>> {
        let x = exact_input(call, "x")?;
        let positions = counts(call, "positions")?;
        let mut rotary = rotary(call)?;
        fault.edit_rotary(&mut rotary);
        let named = [("norm", optional_input(call, "weight")?), ("norm.bias", optional_input(call, "bias")?)];
        let weights = BTreeMap::from_iter(
            named.into_iter().filter_map(|(name, weight)| Some((name.to_owned(), weight?))),
        );
        let norm = call.settings.text("norm")?.to_owned();
        let epsilon = call.settings.number("epsilon")?;
        let is_last = call.settings.text("rotated")? == "last";
        let is_inverse = call.settings.flag("inverse")?;
        Ok(Box::new(move |probe| {
            let x = match norm.as_str() {
                "rms" => rms_norm(&probe.enter("norm"), &x, weights.get("norm"), epsilon)?,
                "layer" => layer_norm(&Scope::new(&weights, probe), "norm", &x, epsilon)?,
                _ => x.clone(),
            };
            let rotation = rotary.at(probe, &positions)?;
            let rotation = if is_inverse { rotation.inverse()? } else { rotation };
            let out = if is_last {
                rotation.apply_to_last(probe, "rotated", &x)
            } else {
                rotation.apply_to_first(probe, "rotated", &x)
            };
            probe.given("out", out?).map(drop)
        }))
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let x = call.inputs.require("x")?;
        Ok(streaming_work(call, &[], 0, 4 * x.element_count(), x.shape()[0]))
    }
}
