//! `mla/merge`: joins attention over parts of the keys, as a split decode or a chunked prefill does.

use anyhow::Result;
use dsconform_reference::blocks::softmax::softmax;
use dsconform_reference::math::{map, tensor};
use dsconform_reference::{ModelSettings, Origin};
use dsconform_tensor::{Call, DType};

use super::attention::attention_evidence;
use super::builder::CallBuilder;
use super::case::{DTYPES, Shape};
use super::reading::exact_input;
use super::{Axis, Case, Op, Profile, Work, model_parts, streaming_work};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

const HEADS: usize = 16;

pub(super) struct Merge;

#[derive(Clone, Debug)]
struct Parts {
    tokens: usize,
    width: usize,
    /// The keys behind each part. Unequal counts give unequal log-sum-exps.
    keys: &'static [usize],
    /// Every other token has no key in one part, each in the next.
    empty: bool,
    /// Values that were padded to the width of the keys are sliced back to a view.
    row_gap: usize,
    /// Added to every log-sum-exp.
    offset: f64,
}

const EVEN: Parts = Parts { tokens: 7, width: 128, keys: &[512, 512], empty: false, row_gap: 0, offset: 0.0 };

impl Shape for Parts {
    fn build(&self, call: &mut CallBuilder) {
        let (shape, dtype) = ([self.keys.len(), self.tokens, HEADS], call.dtype);
        let is_empty = |row: usize| {
            let (part, token) = (row / HEADS / self.tokens, row / HEADS % self.tokens);
            self.empty && token % 2 == 1 && token / 2 % self.keys.len() == part
        };
        call.draw("parts", dtype, &[&shape[..], &[self.width]].concat(), self.row_gap, |index, z| {
            if is_empty(index / self.width) { f64::NAN } else { z }
        });
        call.draw("part_lse", DType::F32, &shape, 0, |row, z| {
            if is_empty(row) {
                f64::NEG_INFINITY
            } else {
                (self.keys[row / (self.tokens * HEADS)] as f64).ln() + z + self.offset
            }
        });
        call.output("out", dtype, &[self.tokens, HEADS, self.width], self.row_gap / 2);
        call.output("lse", DType::F32, &[self.tokens, HEADS], 0);
    }
}

impl Op for Merge {
    fn name(&self) -> &'static str {
        "mla/merge"
    }

    fn cases(&self) -> Vec<Case> {
        let shapes = [
            ("long-prefix", Parts { keys: &[4032, 64], ..EVEN }),
            ("uneven-and-empty", Parts { keys: &[256, 256, 3], empty: true, ..EVEN }),
            ("padded-values", Parts { row_gap: 64, ..EVEN }),
            ("no-keys-at-all", Parts { keys: &[40], empty: true, tokens: 3, ..EVEN }),
            ("far-below-zero", Parts { keys: &[3, 900, 20, 500, 7], offset: -200.0, ..EVEN }),
            ("one-vector", Parts { width: 8, ..EVEN }),
            ("even", EVEN),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn tensors(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("parts", "part_count tokens heads width"),
            ("part_lse", "part_count tokens heads"),
            ("out", "tokens heads width"),
            ("lse", "tokens heads"),
        ]
    }

    fn model_cases(&self, model: &ModelSettings) -> Vec<Case> {
        let shapes = model_parts::latent_attention(model).flat_map(|attention| {
            let own = Parts { width: attention.value_width, ..EVEN };
            [("even", own.clone()), ("empty-parts", Parts { empty: true, ..own })]
        });
        Case::of_model(self.name(), &DTYPES, shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["even"]
    }

    fn axes(&self) -> &'static [Axis] {
        &[
            &[("parts", 1), ("part_lse", 1), ("out", 0), ("lse", 0)],
            &[("parts", 2), ("part_lse", 2), ("out", 1), ("lse", 1)],
        ]
    }

    fn card_benchmarks(&self) -> Vec<Case> {
        vec![Case::new(self.name(), "8192-tokens", DType::BF16, Parts { tokens: 8192, ..EVEN })]
    }

    fn profiles(&self) -> Vec<Profile> {
        vec![Profile::memory_bound(Case::new(self.name(), "two-parts", DType::BF16, EVEN))]
    }

    fn work(&self, call: &Call) -> Result<Work> {
        let parts = call.inputs.require("parts")?;
        Ok(streaming_work(call, &[], 0, 2 * parts.element_count(), parts.shape()[1]))
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (lse, stored) = (exact_input(call, "part_lse")?, call.inputs.require("parts")?);
        // What an empty part holds is never read.
        let (mut parts, logs) = (stored.to_f64(), call.inputs.require("part_lse")?.to_f64());
        let rows = parts.chunks_mut(stored.row_len()).zip(logs);
        rows.filter(|&(_, log)| log == f64::NEG_INFINITY).for_each(|(row, _)| row.fill(0.0));
        let parts = tensor(parts, stored.shape())?.permute((1, 2, 0, 3))?.contiguous()?; // [T, H, parts, width]
        Ok(Box::new(move |probe| {
            let lse = probe.given("part_lse", lse.permute((1, 2, 0))?.contiguous()?)?;
            let (merge, wide) = (probe.enter("merge"), probe.wide());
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

    fn precision(&self, call: &Call) -> Result<Precision> {
        Ok(Precision::fused(call.inputs.require("parts")?.dtype(), &["out"]))
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }
}
