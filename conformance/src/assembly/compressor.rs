//! V4's compressor, which both its attention and its indexer use.

use anyhow::Result;
use dsconform_reference::blocks::rope::Rotary;
use dsconform_tensor::{DType, Tensor};

use super::batch::{Batch, SEQUENCES};
use super::engine::Engine;
use super::views::integers;

impl Engine<'_> {
    /// Runs the compressor `block`. A token that completes a block gets a KV entry; other rows stay poisoned.
    pub(super) fn compress(
        &mut self,
        block: &str,
        rotary: &Rotary,
        x: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let ape = self.weight(&format!("{block}.ape"))?;
        let norm = self.weight(&format!("{block}.norm"))?;
        let values = self.linear_as(&format!("{block}.wkv"), x, DType::F32)?;
        let gates = self.linear_as(&format!("{block}.wgate"), x, DType::F32)?;
        let slots = ape.element_count() / norm.row_len();
        let epsilon = self.settings.epsilon;
        let state = self.cache(block, DType::F32, &[SEQUENCES, slots, 2, ape.row_len()]);
        let step = self
            .step("v4/compress")
            .input("values", &values)
            .input("gates", &gates)
            .input("ape", &ape)
            .input("norm_weight", &norm);
        let step = step
            .input("sequences", &integers(DType::I32, batch.tokens().map(|(sequence, _)| sequence as i64)));
        let step = step
            .input("positions", &batch.positions())
            .rotary(rotary)
            .set("epsilon", epsilon)
            .input("state", &state);
        let [entries, state] = step
            .updating("state_out", &state)
            .output("entries", &[batch.ids.len(), norm.row_len()])
            .run(["entries", "state_out"])?;
        self.keep(block, &state);
        Ok(entries)
    }
}
