//! `engram/gate`: adds Engram's value to each residual stream, by a gate of how well the stream matches its key.

use std::collections::BTreeMap;

use dsconform_reference::Scope;
use dsconform_reference::blocks::engram::add_gated;
use dsconform_reference::math::matrix;

use super::prelude::*;

const STREAMS: usize = 4;

pub(super) struct Gate;

#[derive(Clone, Debug)]
struct Streams {
    tokens: usize,
    hidden: usize,
    /// The magnitude of the streams, the keys and the value. At 1e-3, V4's epsilon would matter.
    magnitude: f64,
    /// The magnitude of both weights. The dot products have its square.
    weights: f64,
    epsilon: f64,
    has_images: bool,
    row_gap: usize,
}

fn streams(tokens: usize, hidden: usize) -> Streams {
    Streams { tokens, hidden, magnitude: 1.0, weights: 1.0, epsilon: 1e-20, has_images: false, row_gap: 0 }
}

impl Shape for Streams {
    fn build(&self, call: &mut CallBuilder) {
        let Self { tokens, hidden, .. } = *self;
        let dtype = call.dtype;
        let shape = [tokens, STREAMS, hidden];
        // Neighbouring streams and keys differ in size, so that a norm over more than one of them shows.
        let sized =
            |sizes: [f64; 3]| move |index: usize, z: f64| self.magnitude * sizes[index / hidden % 3] * z;
        call.draw("streams", dtype, &shape, 0, sized([0.5, 0.2, 1.0]));
        call.draw("kv", dtype, &[tokens, (STREAMS + 1) * hidden], self.row_gap, sized([1.0, 2.5, 0.7]));
        for name in ["q_weight", "k_weight"] {
            call.draw(name, dtype, &shape[1..], 0, |_, z| self.weights * (1.0 + 0.3 * z));
        }
        if self.has_images {
            let is_text = Vec::from_iter((0..tokens).map(|token| i64::from(token % 3 != 1)));
            call.integers("is_text", DType::Bool, &[tokens], &is_text);
        }
        call.set("epsilon", self.epsilon);
        call.output("out", dtype, &shape, 0);
    }
}

impl Op for Gate {
    fn name(&self) -> &'static str {
        "engram/gate"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            dense("streams", "tokens stream_count hidden"),
            strided("kv", "tokens keys_and_value"),
            dense("q_weight", "stream_count hidden"),
            dense("k_weight", "stream_count hidden"),
            dense("is_text", "tokens"),
            dense("out", "tokens stream_count hidden"),
        ];
        let axes = vec![TOKENS, Axis::width("hidden", 8, [&[8, 264, 776], &[5120]], 8192)];
        let features = vec![
            Feature::flag("is_text"),
            Feature::setting("epsilon", &["1e-20", "1e-2"]),
            Feature::of_values("values", &["usual", "small", "large"]),
            Feature::of_values("dots", &["usual", "below-the-floor", "saturating"]),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens"],
            published_cases: &["v4.1"],
            resident: &["q_weight", "k_weight"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Streams {
            magnitude: at.pick("values", &[1.0, 1e-3, 300.0]),
            weights: at.pick("dots", &[1.0, 1e-4, 100.0]),
            has_images: at.has("is_text"),
            ..streams(at.size("tokens"), at.size("hidden"))
        };
        Case::at(at, shape)
    }

    fn cases(&self) -> Vec<Case> {
        let small = streams(9, 520);
        let shapes = [
            ("v4.1", streams(3, 5120)),
            ("widest", streams(2, 8192)),
            ("narrow", streams(35, 8)),
            ("images", Streams { has_images: true, row_gap: 24, ..small }),
            ("small-streams", Streams { magnitude: 1e-3, ..small }),
            ("large-epsilon", Streams { magnitude: 0.1, epsilon: 1e-2, ..small }),
            ("large-streams", Streams { magnitude: 300.0, ..small }),
            ("dots-below-the-floor", Streams { weights: 1e-4, ..small }),
            ("saturating-dots", Streams { weights: 100.0, ..small }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let fits = model.hyper_connections.as_ref().is_some_and(|hyper| hyper.streams == STREAMS);
        let shapes = model_parts::engrams(model).filter(|_| fits).flat_map(|engram| {
            let own = Streams { epsilon: engram.epsilon, has_images: true, ..streams(3, model.hidden) };
            [("small-streams", Streams { magnitude: 1e-3, ..own }), ("usual", own)]
        });
        Case::of_model(self.name(), &[DType::BF16], shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("decode-32-tokens", streams(32, 5120))
            .gpu_benchmark("prefill-8192-tokens", streams(8192, 5120))
            .memory_bound("v4.1", streams(4, 5120))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (streams, kv) = (exact_input(call, "streams")?, exact_input(call, "kv")?);
        let weights = BTreeMap::from([
            ("q".to_owned(), exact_input(call, "q_weight")?),
            ("k".to_owned(), exact_input(call, "k_weight")?),
        ]);
        let flags = call.inputs.get("is_text").map(|flags| flags.to_f64());
        let is_text =
            matrix(streams.dim(0)?, 1, |token, _| flags.as_ref().map_or(1.0, |flags| flags[token]))?;
        let epsilon = call.settings.number("epsilon")?;
        Ok(Box::new(move |probe| {
            let at = Scope::new(&weights, probe);
            probe.given("out", add_gated(&at, &streams, &kv, is_text.clone(), epsilon)?).map(drop)
        }))
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let streams = call.inputs.require("streams")?;
        Ok(streaming_work(call, &[], 0, 10 * streams.element_count(), streams.shape()[0]))
    }
}
