//! Draws the calls of `mla/sparse`, `v4/attention` and `v41/attention`: KV caches, and lists of their slots.

use dsconform_tensor::{DType, Fp8Cache, Tensor};

use super::attention::{CARRIER, ENTRY, LATENT, carried};
use super::builder::{CallBuilder, far_page};
use super::case::Shape;
use super::fp8_quantize::scale_rule;
use super::scaled_rows::ScaledRows;

/// The three operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SparseAttention {
    #[default]
    Sparse,
    V4,
    V41,
}

impl SparseAttention {
    fn width(self) -> usize {
        if self == Self::Sparse { ENTRY } else { LATENT }
    }

    pub(super) fn prefixes(self) -> &'static [&'static str] {
        if self == Self::Sparse { &[""] } else { &["window_", "compressed_"] }
    }

    pub(super) fn layout(self, power_of_two: bool) -> Fp8Cache {
        if self == Self::V4 { Fp8Cache::V4 } else { Fp8Cache::V32(scale_rule(power_of_two)) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Format {
    #[default]
    Plain,
    E4m3,
    /// The model's own FP8 layout, and whether its scales are powers of two.
    Packed(bool),
    /// V4.1's FP8 sliding window, with the compressed KV entries in this layout.
    Scaled(ScaledRows),
}

/// Where a list has -1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Holes {
    #[default]
    None,
    /// One index in five.
    Scattered,
    /// The first three quarters, as in a sliding window that is not yet full.
    Leading,
    /// All but the first and the last three.
    WholeTiles,
    /// The whole list of every other token.
    WholeRows,
}

impl Holes {
    /// Whether index `key` is -1, in the list of a token that `later_tokens` tokens follow.
    fn cover(self, key: usize, length: usize, later_tokens: usize) -> bool {
        match self {
            Self::None => false,
            Self::Scattered => key % 5 == 2,
            Self::Leading => key < 3 * length / 4,
            Self::WholeTiles => key >= 3 && key + 3 < length,
            Self::WholeRows => later_tokens % 2 == 1,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Lists {
    pub op: SparseAttention,
    pub heads: usize,
    /// For each KV cache, its page size and each token's number of valid indices.
    pub caches: Vec<(usize, Vec<usize>)>,
    pub format: Format,
    /// `k_scale` and `v_scale`. Checkpoints leave both at 1, or carry them for a cache that is not quantised.
    pub scales: (f64, f64),
    pub sinks: bool,
    pub holes: Holes,
    /// Whether the call has `lengths`. Without them, the lists are padded with -1.
    pub has_lengths: bool,
    /// The slots lie beyond 2^32 elements.
    pub far: bool,
    /// The padding after each query; each output has twice as much. With padding, the workspace is dirty too.
    pub row_gap: usize,
    /// The standard deviation of the scaled logits.
    pub spread: f64,
    /// The offset of a row's logits from 0.
    pub offset: f64,
    pub softmax_scale: f64,
    pub splits: usize,
    pub sms: usize,
}

impl Lists {
    fn carries_offset(&self, index: usize) -> bool {
        self.offset != 0.0 && (index + 1).is_multiple_of(self.op.width())
    }

    /// Element `index` of the entries, which is `drawn` unless it carries the offset.
    fn key(&self, index: usize, drawn: f64) -> f64 {
        if self.carries_offset(index) { CARRIER } else { drawn }
    }

    fn add_cache(
        &self,
        call: &mut CallBuilder,
        prefix: &str,
        page_size: usize,
        lengths: &[usize],
        first_page: usize,
    ) {
        let width = self.op.width();
        let listed = lengths.iter().copied().max().unwrap_or(0).max(1);
        let pages = (2 * listed).div_ceil(page_size) + 1;
        // With lengths, the first slot holds NaN and pads the lists. Without them, it is an ordinary key.
        let first = (first_page * page_size) as i64;
        let mut indices = Vec::new();
        let filler = if self.has_lengths { first } else { -1 };
        for (token, &length) in lengths.iter().enumerate() {
            let slots = call.distinct(length, pages * page_size - 1).into_iter().enumerate();
            let slots = slots.map(|(key, slot)| match key % 5 {
                _ if self.holes.cover(key, length, lengths.len() - 1 - token) => -1,
                4 if !self.has_lengths => first,
                _ => first + 1 + slot as i64,
            });
            indices.extend(slots.chain(std::iter::repeat(filler)).take(listed));
        }
        call.integers(&format!("{prefix}indices"), DType::I32, &[lengths.len(), listed], &indices);
        if self.has_lengths {
            call.counts(&format!("{prefix}lengths"), &[lengths.len()], lengths);
        }
        if self.op != SparseAttention::Sparse {
            call.set(&format!("{prefix}page_size"), page_size);
        }

        let name = format!("{prefix}cache");
        if let Format::Scaled(compressed) = self.format {
            let layout = if prefix == "compressed_" { compressed } else { ScaledRows::Fp8 };
            let shape = [pages, page_size, layout.row_bytes()];
            return call.filled((&name, DType::U8), &shape, 0, |random| {
                let mut cache = Tensor::poisoned(DType::U8, &shape);
                for slot in usize::from(self.has_lengths)..pages * page_size {
                    let mut entry = layout.draw(random, slot);
                    entry[width - 1] = self.key(width - 1, entry[width - 1]);
                    layout.write(cache.storage_mut(), page_size, slot, &entry);
                }
                cache
            });
        }
        let Format::Packed(power_of_two) = self.format else {
            let (stored, scale) =
                if self.format == Format::E4m3 { (DType::F8E4M3, self.scales.0) } else { (call.dtype, 1.0) };
            let shape = if self.op == SparseAttention::V4 {
                vec![pages, page_size, width]
            } else {
                vec![pages, width]
            };
            return call.draw(&name, stored, &shape, 0, |index, z| {
                if index < width && self.has_lengths { f64::NAN } else { self.key(index, z) / scale }
            });
        };
        let layout = self.op.layout(power_of_two);
        let shape = [pages, layout.page_bytes(page_size)];
        call.filled((&name, DType::U8), &shape, 0, |random| {
            let mut cache = Tensor::poisoned(DType::U8, &shape);
            for slot in usize::from(self.has_lengths)..pages * page_size {
                // Neighbouring groups, and neighbouring entries, get different scales.
                let size = |channel: usize| [1.3, 0.3, 0.6][(slot + channel / layout.quantizer().group) % 3];
                let entry = Vec::from_iter(
                    (0..width).map(|channel| self.key(channel, size(channel) * random.bell())),
                );
                layout.write(cache.storage_mut(), page_size, slot, &entry);
            }
            cache
        });
        call.set("power_of_two", power_of_two);
    }
}

impl Shape for Lists {
    fn build(&self, call: &mut CallBuilder) {
        let tokens = self.caches[0].1.len();
        let dtype = call.dtype;
        let width = self.op.width();
        let gap = self.row_gap;
        let entry = if let Format::Scaled(layout) = self.format { layout.row_bytes() } else { width };
        let least_page = self.caches.iter().map(|(page_size, _)| page_size * entry).min().unwrap_or(entry);
        let first_page = if self.far { far_page(least_page) } else { 0 };
        for (prefix, (page_size, lengths)) in self.op.prefixes().iter().zip(&self.caches) {
            self.add_cache(call, prefix, *page_size, lengths, first_page);
        }
        call.draw("q", dtype, &[tokens, self.heads, width], gap, |index, z| {
            match self.carries_offset(index) {
                true => carried(self.offset, index / width % self.heads) / self.softmax_scale,
                false => self.spread * z / (self.softmax_scale * (width as f64).sqrt()),
            }
        });
        if self.sinks {
            call.draw("sinks", DType::F32, &[self.heads], 0, |head, z| {
                3.0 + z + CARRIER * carried(self.offset, head)
            });
        }
        call.set("softmax_scale", self.softmax_scale);
        if self.op != SparseAttention::V41 {
            call.set("k_scale", self.scales.0);
            call.set("v_scale", self.scales.1);
        }
        call.set("first_page", first_page);
        call.set("splits", self.splits);
        call.set("dirty_workspace", self.row_gap > 0);
        call.limit_sms(self.sms);
        call.output("out", dtype, &[tokens, self.heads, LATENT], 2 * gap);
        call.output("lse", DType::F32, &[tokens, self.heads], 0);
    }
}
