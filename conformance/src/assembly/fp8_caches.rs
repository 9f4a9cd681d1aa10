//! Writes to the FP8 KV caches.

use anyhow::Result;
use dsconform_tensor::{DType, Fp8Cache, Tensor};

use super::batch::Paging;
use super::engine::Engine;
use super::views::integers;

impl Engine<'_> {
    /// Writes `entries` into the FP8 KV cache called `stage`, and records their dequantised values.
    pub(super) fn write_packed(
        &mut self,
        stage: &str,
        layout: Fp8Cache,
        paging: Paging,
        entries: &Tensor,
        slots: &[i64],
    ) -> Result<Tensor> {
        let name = if layout == Fp8Cache::V4 { "v4" } else { "v3.2" };
        let cache = self.write_fp8(stage, name, paging, layout.page_bytes(paging.0), entries, slots)?;
        for slot in slots.iter().filter_map(|&slot| usize::try_from(slot).ok()) {
            let entry = layout.read(&cache.to_bytes(), paging.0, slot);
            self.record(stage, entry.into_iter().take(layout.widths().0));
        }
        Ok(cache)
    }

    pub(super) fn write_fp8(
        &mut self,
        leaf: &str,
        layout: &str,
        paging: Paging,
        page_bytes: usize,
        entries: &Tensor,
        slots: &[i64],
    ) -> Result<Tensor> {
        let cache = self.cache(leaf, DType::U8, &[paging.pages(), page_bytes]);
        let write = self
            .step("fp8/cache")
            .input("entries", entries)
            .input("slots", &integers(DType::I64, slots.to_vec()));
        let write = write.set("layout", layout).set("page_size", paging.0).set("power_of_two", true);
        let cache = write.updating("cache", &cache).run_for("cache")?;
        self.keep(leaf, &cache);
        Ok(cache)
    }
}
