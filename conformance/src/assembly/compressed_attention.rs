//! V4's attention over a sliding window and compressed KV entries, both cached in FP8.

use anyhow::Result;
use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_tensor::{Fp8Cache, Tensor};

use super::batch::{Batch, Paging};
use super::engine::Engine;
use super::views::{lists, reshaped};

const WINDOW_PAGING: Paging = Paging(8);
const ENTRY_PAGING: Paging = Paging(2);

impl Engine<'_> {
    pub(super) fn compressed_attention(
        &mut self,
        attention: &CompressedAttention,
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let CompressedAttention { heads, head_width: width, ref rotary, epsilon, .. } = *attention;
        let tokens = batch.ids.len();
        let compressed = self.linear("attn.wq_a", x)?;
        let q_latent = self.norm("attn.q_norm", &compressed, epsilon)?;
        let q = reshaped(&self.linear("attn.wq_b", &q_latent)?, &[tokens, heads, width]);
        let q =
            self.rope_heads(&q, rotary, batch).set("norm", "rms").set("epsilon", epsilon).run_for("out")?;
        let v = reshaped(&self.linear("attn.wkv", x)?, &[tokens, 1, width]);
        let weight = self.weight("attn.kv_norm")?;
        let v = self
            .rope_heads(&v, rotary, batch)
            .set("norm", "rms")
            .set("epsilon", epsilon)
            .input("weight", &weight)
            .run_for("out")?;

        let v = reshaped(&v, &[tokens, width]);
        let slots = WINDOW_PAGING.own_slots(batch);
        let window = self.write_packed("attn.cached_window", Fp8Cache::V4, WINDOW_PAGING, &v, &slots)?;
        let in_window = |at: usize| (at + 1).saturating_sub(attention.window) as i64..=at as i64;
        let recent = lists(batch.tokens().map(|(_, at)| in_window(at).collect()));
        let entries = (attention.ratio > 0)
            .then(|| self.compressed_entries(attention, [x, &q_latent], batch))
            .transpose()?;
        let (cache, indices) = entries.unzip();
        let sinks = self.weight("attn.attn_sink")?;

        let attend = self
            .step("v4/attention")
            .input("q", &q)
            .input("sinks", &sinks)
            .set("softmax_scale", (width as f64).sqrt().recip());
        let attend = attend
            .input("window_cache", &window)
            .input("window_indices", &WINDOW_PAGING.listed_slots(&recent, batch));
        let attend = attend
            .optional("compressed_cache", cache.as_ref())
            .optional("compressed_indices", indices.as_ref());
        let attend =
            attend.set("window_page_size", WINDOW_PAGING.0).set("compressed_page_size", ENTRY_PAGING.0);
        let out = attend.output("out", q.shape()).fp32_output("lse", &[tokens, heads]).run_for("out")?;
        let out = self.rope_heads(&out, rotary, batch).set("inverse", true).run_for("out")?;

        let groups = attention.output_groups;
        let run = heads * width / attention.output_groups;
        let down = reshaped(&self.weight("attn.wo_a")?, &[groups, attention.output_rank, run]);
        let low_rank = self.batched_gemm(&down, &reshaped(&out, &[tokens, groups, run]), self.dtype)?;
        self.linear("attn.wo_b", &low_rank)
    }

    /// Returns the cache of compressed KV entries, and the slots in it that each token attends to.
    fn compressed_entries(
        &mut self,
        attention: &CompressedAttention,
        inputs: [&Tensor; 2],
        batch: &Batch,
    ) -> Result<(Tensor, Tensor)> {
        let ratio = attention.ratio;
        let entries = self.compress("attn.compressor", &attention.rotary, inputs[0], batch)?;
        let slot = |(sequence, at): (usize, usize)| {
            if (at + 1).is_multiple_of(ratio) { ENTRY_PAGING.slot(sequence, at / ratio) } else { -1 }
        };
        let slots = Vec::from_iter(batch.tokens().map(slot));
        let cache =
            self.write_packed("attn.compressor.cached", Fp8Cache::V4, ENTRY_PAGING, &entries, &slots)?;
        let ids = match &attention.indexer {
            Some(indexer) => self.select_entries(indexer, &attention.rotary, ratio, inputs, batch)?,
            None => {
                lists(batch.tokens().map(|(_, position)| Vec::from_iter(0..((position + 1) / ratio) as i64)))
            }
        };
        Ok((cache, ENTRY_PAGING.listed_slots(&ids, batch)))
    }
}
