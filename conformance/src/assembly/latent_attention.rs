//! MLA: expanded in prefill, absorbed in decode, and sparse over the indexer's top-k selection in V3.2.

use anyhow::Result;
use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_tensor::{DType, Fp8Cache, ScaleRule, Tensor};

use super::batch::{Batch, Paging, SEQUENCES};
use super::engine::Engine;
use super::views::{channels, integers, joined, reshaped, stacked, starts, transposed};
use crate::ops::slices::take;

const PAGING: Paging = Paging(4);

/// Derives the scale independently of the reference, as an engine does.
fn softmax_scale(mla: &LatentAttention) -> f64 {
    let yarn = mla.rotary.yarn.as_ref().filter(|yarn| yarn.scales_softmax && yarn.factor > 1.0);
    let gain = yarn.map_or(1.0, |yarn| 1.0 + 0.1 * yarn.mscale_all_dim * yarn.factor.ln());
    gain * gain / ((mla.qk_nope_head_dim + mla.rotary.width) as f64).sqrt()
}

impl Engine<'_> {
    pub(super) fn latent_attention(
        &mut self,
        mla: &LatentAttention,
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let tokens = batch.ids.len();
        let qk_nope_head_dim = mla.qk_nope_head_dim;
        let entry = mla.kv_lora_rank + mla.rotary.width;
        let compressed = self.linear("attn.wq_a", x)?;
        let q_latent = self.norm("attn.q_norm", &compressed, mla.epsilon)?;
        let q = reshaped(
            &self.linear("attn.wq_b", &q_latent)?,
            &[tokens, mla.heads, qk_nope_head_dim + mla.rotary.width],
        );
        let kv = self.linear("attn.wkv_a", x)?;
        let norm_weight = self.weight("attn.kv_norm")?;

        let slots = PAGING.own_slots(batch);
        let cache = self.cache("latents", self.dtype, &[PAGING.pages(), PAGING.0, entry]);
        let append = self
            .step("rope/append")
            .input("q", &channels(&q, qk_nope_head_dim..q.row_len()))
            .input("kv", &kv)
            .rotary(&mla.rotary);
        let append = append
            .input("norm_weight", &norm_weight)
            .set("epsilon", mla.epsilon)
            .input("positions", &batch.positions());
        let append = append.input("slots", &integers(DType::I64, slots.clone())).updating("cache", &cache);
        let [q_rope, cache] =
            append.output("q_out", &[tokens, mla.heads, mla.rotary.width]).run(["q_out", "cache"])?;
        self.keep("latents", &cache);

        let q = [channels(&q, 0..qk_nope_head_dim), q_rope];
        let entries = reshaped(&cache, &[PAGING.pages() * PAGING.0, entry]);
        let heads = if let Sparsity::Indexed(indexer) = &mla.sparsity {
            let new = take(&entries, 0, &Vec::from_iter(slots.iter().map(|&slot| slot as usize)));
            let layout = Fp8Cache::V32(ScaleRule::PowerOfTwo);
            let packed = self.write_packed("attn.cached_latent", layout, PAGING, &new, &slots)?;
            let ids = self.select_tokens(indexer, &mla.rotary, [x, &q_latent], batch)?;
            let slots = entries.shape()[0];
            self.absorbed(mla, &q, |engine, q| {
                let sparse = engine
                    .step("mla/sparse")
                    .input("q", q)
                    .input("cache", &reshaped(&packed, &[slots, layout.page_bytes(1)]));
                let sparse = sparse
                    .input("indices", &PAGING.listed_slots(&ids, batch))
                    .set("softmax_scale", softmax_scale(mla));
                sparse
                    .output("out", &[tokens, mla.heads, mla.kv_lora_rank])
                    .fp32_output("lse", &[tokens, mla.heads])
                    .run_for("out")
            })?
        } else if tokens == SEQUENCES {
            self.absorbed(mla, &q, |engine, q| engine.decode(mla, q, &cache, batch))?
        } else {
            self.expanded(mla, &joined(&q[0], &q[1]), &entries, batch)?
        };
        self.linear("attn.wo", &heads)
    }

    /// Absorbs `W_kvb` into the queries, given as their NoPE and RoPE parts, and into the output of `attend`.
    fn absorbed(
        &mut self,
        mla: &LatentAttention,
        [q_nope, q_rope]: &[Tensor; 2],
        attend: impl FnOnce(&mut Self, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let rows = mla.qk_nope_head_dim + mla.v_head_dim;
        let expansion = reshaped(&self.weight("attn.wkv_b")?, &[mla.heads, rows, mla.kv_lora_rank]);
        let [keys, values] = [0..mla.qk_nope_head_dim, mla.qk_nope_head_dim..rows]
            .map(|rows| take(&expansion, 1, &Vec::from_iter(rows)));
        let q = joined(&self.batched_gemm(&transposed(&keys), q_nope, self.dtype)?, q_rope);
        let latents = attend(self, &q)?;
        self.batched_gemm(&values, &latents, self.dtype)
    }

    fn decode(&mut self, mla: &LatentAttention, q: &Tensor, cache: &Tensor, batch: &Batch) -> Result<Tensor> {
        let shape = |width| [SEQUENCES, 1, mla.heads, width];
        let decode =
            self.step("mla/decode").input("q", &reshaped(q, &shape(q.row_len()))).input("cache", cache);
        let decode = decode
            .input("page_table", &PAGING.table(0..SEQUENCES))
            .set("softmax_scale", softmax_scale(mla))
            .set("splits", 0);
        let decode =
            decode.input("lengths", &integers(DType::I32, batch.runs.iter().map(|run| run.end as i64)));
        let out = decode
            .output("out", &shape(mla.kv_lora_rank))
            .fp32_output("lse", &shape(0)[..3])
            .run_for("out")?;
        Ok(reshaped(&out, &[SEQUENCES, mla.heads, mla.kv_lora_rank]))
    }

    /// Causal attention within the new tokens, merged with attention over the cached ones if there are any.
    fn expanded(
        &mut self,
        mla: &LatentAttention,
        q: &Tensor,
        entries: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let [out, lse] = self.prefill(mla, q, entries, batch, true)?;
        if batch.runs.iter().all(|run| run.start == 0) {
            return Ok(out);
        }
        let [prefix_out, prefix_lse] = self.prefill(mla, q, entries, batch, false)?;
        let merge = self
            .step("mla/merge")
            .input("parts", &stacked(&prefix_out, &out))
            .input("part_lse", &stacked(&prefix_lse, &lse));
        merge.output("out", out.shape()).fp32_output("lse", lse.shape()).run_for("out")
    }

    fn prefill(
        &mut self,
        mla: &LatentAttention,
        q: &Tensor,
        entries: &Tensor,
        batch: &Batch,
        is_new: bool,
    ) -> Result<[Tensor; 2]> {
        let keys = batch.runs.clone().map(|run| if is_new { run } else { 0..run.start });
        let slots = keys
            .iter()
            .enumerate()
            .flat_map(|(sequence, keys)| keys.clone().map(move |key| PAGING.slot(sequence, key) as usize));
        let entries = take(entries, 0, &Vec::from_iter(slots));
        let count = entries.shape()[0];
        let width = mla.qk_nope_head_dim + mla.v_head_dim;
        let expansion = reshaped(
            &self.linear("attn.wkv_b", &channels(&entries, 0..mla.kv_lora_rank))?,
            &[count, mla.heads, width],
        );
        let for_each_head = Vec::from_iter((0..count * mla.heads).map(|row| row / mla.heads));
        let rotated = take(&channels(&entries, mla.kv_lora_rank..entries.row_len()), 0, &for_each_head);

        let prefill = self
            .step("mla/prefill")
            .input("q", q)
            .input("k", &joined(&channels(&expansion, 0..mla.qk_nope_head_dim), &rotated));
        let prefill = prefill
            .input("v", &channels(&expansion, mla.qk_nope_head_dim..width))
            .set("softmax_scale", softmax_scale(mla));
        let prefill =
            prefill.input("q_starts", &starts(batch.runs.iter().map(|run| run.len()))).set("causal", is_new);
        let prefill = prefill.input("k_starts", &starts(keys.map(|run| run.len())));
        let tokens = batch.ids.len();
        prefill
            .output("out", &[tokens, mla.heads, mla.v_head_dim])
            .fp32_output("lse", &[tokens, mla.heads])
            .run(["out", "lse"])
    }
}
