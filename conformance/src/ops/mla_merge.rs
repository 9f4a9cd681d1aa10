//! `mla/merge`: merges attention outputs over parts of the keys, as split-KV decode and chunked prefill do.

use std::borrow::Cow;

use dsconform_reference::Origin;
use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::math::{map, tensor};

use super::attention::attention_evidence;
use super::prelude::*;

pub(super) struct Merge;

#[derive(Clone, Debug)]
struct Parts {
    tokens: usize,
    heads: usize,
    width: usize,
    /// How many keys each part covers. Unequal counts give unequal log-sum-exps.
    keys: Cow<'static, [usize]>,
    /// Whether every other token has one part with no keys. That part changes from token to token.
    empty: bool,
    /// The padding after each row, as when values that were padded to the keys' width are sliced back to a view.
    row_gap: usize,
    /// Added to every log-sum-exp.
    offset: f64,
}

const EVEN: Parts = Parts {
    tokens: 7,
    heads: 16,
    width: 128,
    keys: Cow::Borrowed(&[512, 512]),
    empty: false,
    row_gap: 0,
    offset: 0.0,
};

impl Shape for Parts {
    fn build(&self, call: &mut CallBuilder) {
        let shape = [self.keys.len(), self.tokens, self.heads];
        let dtype = call.dtype;
        let is_empty = |row: usize| {
            let part = row / self.heads / self.tokens;
            let token = row / self.heads % self.tokens;
            self.empty && token % 2 == 1 && token / 2 % self.keys.len() == part
        };
        call.draw("parts", dtype, &[&shape[..], &[self.width]].concat(), self.row_gap, |index, z| {
            if is_empty(index / self.width) { f64::NAN } else { z }
        });
        call.draw("part_lse", DType::F32, &shape, 0, |row, z| {
            if is_empty(row) {
                f64::NEG_INFINITY
            } else {
                (self.keys[row / (self.tokens * self.heads)] as f64).ln() + z + self.offset
            }
        });
        call.output("out", dtype, &[self.tokens, self.heads, self.width], self.row_gap / 2);
        call.output("lse", DType::F32, &[self.tokens, self.heads], 0);
    }
}

impl Op for Merge {
    fn name(&self) -> &'static str {
        "mla/merge"
    }

    fn domain(&self) -> Domain {
        let tensors = vec![
            strided("parts", "part_count tokens heads width"),
            dense("part_lse", "part_count tokens heads"),
            strided("out", "tokens heads width"),
            dense("lse", "tokens heads"),
        ];
        let axes = vec![
            TOKENS,
            Axis::width("part_count", 1, [&[2, 1, 5], &[8, 16, 32, 64]], 256),
            Axis::width("heads", 1, [&[1, 3, 16], &HEAD_COUNTS], 128),
            Axis::width("width", 8, [&[8, 128, 136], &[128, 512]], 512),
        ];
        let features = vec![
            Feature::flag("empty_parts"),
            Feature::of_values("lse_offset", &["0", "-200", "200", "-8000"]),
        ];
        Domain {
            far: vec![Far::TOKENS],
            independent: &["tokens", "heads"],
            published_cases: &["even"],
            ..Domain::new(tensors, axes, features)
        }
    }

    fn case_at(&self, at: &Point) -> Option<Case> {
        let shape = Parts {
            tokens: at.size("tokens"),
            heads: at.size("heads"),
            width: at.size("width"),
            keys: [512, 300, 900, 64, 700].into_iter().cycle().take(at.size("part_count")).collect(),
            empty: at.has("empty_parts"),
            row_gap: 0,
            offset: at.number("lse_offset"),
        };
        Case::at(at, shape).filter(|_| at.size("tokens") > 1 || !at.has("empty_parts"))
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("long-prefix", Parts { keys: Cow::Borrowed(&[4032, 64]), ..EVEN }),
            ("uneven-and-empty", Parts { keys: Cow::Borrowed(&[256, 256, 3]), empty: true, ..EVEN }),
            ("padded-values", Parts { row_gap: 64, ..EVEN }),
            ("no-keys-at-all", Parts { keys: Cow::Borrowed(&[40]), empty: true, tokens: 3, ..EVEN }),
            ("far-below-zero", Parts { keys: Cow::Borrowed(&[3, 900, 20, 500, 7]), offset: -200.0, ..EVEN }),
            ("one-vector", Parts { width: 8, ..EVEN }),
            ("even", EVEN),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let own = Parts { width: attention.v_head_dim, ..EVEN };
            [("even", own.clone()), ("empty-parts", Parts { empty: true, ..own })]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn workloads(&self) -> Workloads {
        Workloads::new(self.name(), DType::BF16)
            .gpu_benchmark("8192-tokens", Parts { tokens: 8192, ..EVEN })
            .memory_bound("two-parts", EVEN)
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let parts = call.inputs.require("parts")?;
        Ok(streaming_work(call, &[], 0, 2 * parts.element_count(), parts.shape()[1]))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let lse = exact_input(call, "part_lse")?;
        let stored = call.inputs.require("parts")?;
        // A kernel must ignore the output of an empty part.
        let mut parts = stored.to_f64();
        let logs = call.inputs.require("part_lse")?.to_f64();
        let rows = parts.chunks_mut(stored.row_len()).zip(logs);
        rows.filter(|&(_, log)| log == f64::NEG_INFINITY).for_each(|(row, _)| row.fill(0.0));
        let parts = tensor(parts, stored.shape())?.permute((1, 2, 0, 3))?.contiguous()?; // [T, H, parts, width]
        Ok(Box::new(move |probe| {
            let lse = probe.given("part_lse", lse.permute((1, 2, 0))?.contiguous()?)?;
            let merge = probe.enter("merge");
            let wide = probe.wide();
            let whole = softmax(&merge, &lse, None)?;
            // Parts may be merged two at a time, in any order, each weighed against a rounded log-sum-exp.
            let running = merge.wide().visit("running_lse", Origin::LogTotal(&lse), whole.lse.clone())?;
            let rescaling = map(&(&whole.lse - &running)?, |gap| if gap.is_nan() { 1.0 } else { gap.exp() })?;
            let weights = whole.probabilities.broadcast_mul(&rescaling)?;
            probe.product("out", &weights.unsqueeze(2)?, &probe.given("parts", parts.clone())?)?;
            // A kernel that works in base 2 multiplies by rounded constants.
            wide.value("lse", running).map(drop)
        }))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }
}
