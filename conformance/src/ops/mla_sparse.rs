//! `mla/sparse`: attention over listed cache slots, with optional sinks and an optional FP8 cache.

use anyhow::Result;
use dsconform_reference::blocks::attention::{Context, attend, mask};
use dsconform_reference::math::{matrix, split};
use dsconform_tensor::{Call, DType};

use super::case::{CallBuilder, DTYPES, Shape, exact_input};
use super::mla_decode::{ENTRY, LATENT, SOFTMAX_SCALE, attention_evidence, attention_precision};
use super::{Case, Op};
use crate::Fault;
use crate::judge::{Computation, Evidence, Precision};

const HEADS: usize = 16;
const SLOTS: usize = 96;
/// The width of the index lists.
const LISTED: usize = 40;

pub(super) struct Sparse;

#[derive(Clone, Debug)]
struct Lists {
    /// How many of each token's indices count.
    lengths: &'static [usize],
    fp8: bool,
    /// `k_scale` and `v_scale`. Checkpoints leave both at 1, or carry them for a cache that is not quantised.
    scales: (f64, f64),
    sinks: bool,
}

impl Shape for Lists {
    fn build(&self, call: &mut CallBuilder) {
        let (tokens, dtype) = (self.lengths.len(), call.dtype);
        let mut indices = Vec::new();
        for &length in self.lengths {
            // Slot 0 is never written, and fills the rest of a list.
            let listed =
                call.random.permutation(SLOTS - 1).into_iter().take(length).map(|slot| slot as i64 + 1);
            indices.extend(listed.chain(std::iter::repeat(0)).take(LISTED));
        }
        let (stored, scale) = if self.fp8 { (DType::F8E4M3, self.scales.0) } else { (dtype, 1.0) };
        call.draw(
            "cache",
            stored,
            &[SLOTS, ENTRY],
            0,
            |index, z| if index < ENTRY { f64::NAN } else { z / scale },
        );
        call.draw("q", dtype, &[tokens, HEADS, ENTRY], 0, |_, z| {
            1.5 * z / (SOFTMAX_SCALE * (ENTRY as f64).sqrt())
        });
        call.integers("indices", DType::I32, &[tokens, LISTED], &indices);
        call.integers(
            "lengths",
            DType::I32,
            &[tokens],
            &Vec::from_iter(self.lengths.iter().map(|&n| n as i64)),
        );
        if self.sinks {
            call.draw("sinks", DType::F32, &[HEADS], 0, |_, z| 3.0 + z);
        }
        call.set("softmax_scale", SOFTMAX_SCALE);
        call.set("k_scale", self.scales.0);
        call.set("v_scale", self.scales.1);
        call.output("out", dtype, &[tokens, HEADS, LATENT], 0);
        call.output("lse", DType::F32, &[tokens, HEADS], 0);
    }
}

impl Op for Sparse {
    fn name(&self) -> &'static str {
        "mla/sparse"
    }

    fn cases(&self) -> Vec<Case> {
        let full = Lists { lengths: &[LISTED; 2], fp8: false, scales: (1.0, 1.0), sinks: false };
        let shapes = [
            ("sinks", Lists { sinks: true, ..full }),
            ("fp8", Lists { fp8: true, ..full }),
            ("short-lists", Lists { lengths: &[3, 33], ..full }),
            ("fp8-unequal-scales", Lists { fp8: true, scales: (0.031_25, 0.05), ..full }),
            ("unused-scales", Lists { scales: (0.75, 0.5), ..full }),
        ];
        Case::table(self.name(), &DTYPES, &shapes)
    }

    fn published(&self) -> &'static [&'static str] {
        &["sinks", "fp8"]
    }

    fn reference(&self, call: &Call, _: &'static Fault) -> Result<Computation<'static>> {
        let (cache, indices) = (call.inputs.require("cache")?, call.inputs.require("indices")?);
        let scale = if cache.dtype() == DType::F8E4M3 { call.settings.number("k_scale")? } else { 1.0 };
        let (entries, listed, lists) = (cache.to_f64(), indices.row_len(), indices.to_i64());
        let gather = |(slots, length): (&[i64], i64)| {
            let entry = |key: usize, channel| {
                if key < length as usize {
                    scale * entries[slots[key] as usize * ENTRY + channel]
                } else {
                    0.0
                }
            };
            anyhow::Ok((
                matrix(listed, ENTRY, entry)?.unsqueeze(1)?,
                mask(1, listed, |_, key| key < length as usize)?,
            ))
        };
        let lengths = call.inputs.require("lengths")?.to_i64();
        let tokens = lists.chunks(listed).zip(lengths).map(gather).collect::<Result<Vec<_>>>()?;
        let sinks = call.inputs.contains_key("sinks").then(|| exact_input(call, "sinks")).transpose()?;
        let (q, softmax_scale) = (exact_input(call, "q")?, call.settings.number("softmax_scale")?);
        Ok(Box::new(move |probe| {
            for (token, (keys, mask)) in tokens.iter().enumerate() {
                let context = Context { keys, values: &split(keys, LATENT)?.0, mask, sinks: sinks.as_ref() };
                let (out, lse) = attend(probe, &q.narrow(0, token, 1)?, &context, softmax_scale)?;
                probe.value("out", out)?;
                probe.value("lse", lse)?;
            }
            Ok(())
        }))
    }

    fn precision(&self, call: &Call) -> Result<Precision> {
        attention_precision(call)
    }

    fn evidence(&self, call: &Call) -> Result<Evidence> {
        attention_evidence(call)
    }
}
