//! One sequence of a decode call: its packed queries, and its entries in the paged KV cache.

use crate::contract::MlaDecode;
use crate::cpu::simd::{E4M3_FACTOR, Element, Isa, Scratch, for_vectors, vectorized};

/// The widest KV entry. As a constant stride, it lets the inner loops address a dozen keys from one register.
pub(super) const WIDTH: usize = 576;
/// A multiple of the height of every register tile.
pub(super) const KEY_GROUP: usize = 12;
/// The keys that are converted to float32 at a time.
pub(super) const TILE_KEYS: usize = 8 * KEY_GROUP;

/// One sequence of the batch.
pub(super) struct Sequence<'a> {
    pub op: &'a MlaDecode,
    /// See [`pack_queries`], or its counterpart for a bf16 unit.
    pub queries: Scratch,
    pub cache: &'a [u8],
    pub pages: &'a [i32],
    pub length: usize,
}

impl Sequence<'_> {
    /// The bytes of a key's KV entry, in a call whose activations are `T`.
    #[inline(always)]
    pub fn entry<T>(&self, key: usize) -> &[u8] {
        let MlaDecode { page_size, first_page, head_dim, cache_scale, .. } = *self.op;
        let bytes = if cache_scale.is_some() { head_dim } else { head_dim * size_of::<T>() };
        let page = self.pages[key >> page_size.trailing_zeros()] as usize - first_page;
        &self.cache[(page * page_size + (key & (page_size - 1))) * bytes..][..bytes]
    }

    #[inline(always)]
    pub fn widen_entry<S: Isa, T: Element>(&self, isa: S, key: usize, target: &mut [f32; WIDTH]) {
        let entry = self.entry::<T>(key);
        let Some(scale) = self.op.cache_scale else {
            return widen::<S, T>(isa, bytemuck::cast_slice(entry), target);
        };
        for (codes, target) in entry.chunks_exact(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
            (isa.load_e4m3(codes) * (scale * E4M3_FACTOR)).store(target);
        }
    }
}

/// Rows are taken a panel at a time: two vectors of them, or one if no more are left.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    pub first_row: usize,
    /// Padding included.
    pub rows: usize,
}

impl Panel {
    /// The panels of a call, for vectors of `lanes` rows.
    pub fn all(op: &MlaDecode, lanes: usize) -> impl Iterator<Item = Self> + use<> {
        let padded = (op.queries * op.heads).next_multiple_of(lanes);
        let panel = move |first_row| Self { first_row, rows: (padded - first_row).min(2 * lanes) };
        (0..padded).step_by(2 * lanes).map(panel)
    }
}

/// The queries in float32, transposed within each panel to `[pair of channels, row, 2]`.
pub(super) fn pack_queries<S: Isa, T: Element>(isa: S, op: &MlaDecode, q: &[T]) -> Scratch {
    let rows = op.queries * op.heads;
    let width = op.head_dim;
    let even_width = width.next_multiple_of(2);
    let mut packed = Scratch::new(rows.next_multiple_of(S::LANES) * even_width);
    let mut widened = [[0.0; WIDTH]; 4];
    for panel in Panel::all(op, S::LANES) {
        let target = &mut packed[panel.first_row * even_width..][..panel.rows * even_width];
        // Four rows at a time make each scattered store 16 bytes.
        for lane in (0..panel.rows).step_by(widened.len()) {
            for (row, widened) in (panel.first_row + lane..).zip(&mut widened) {
                if row < rows {
                    vectorized!(isa, widen(isa, &q[row * op.q_stride..][..width], widened));
                } else {
                    widened.fill(0.0);
                }
            }
            for (pair, lanes) in (0..WIDTH / 2).zip(target.chunks_exact_mut(2 * panel.rows)) {
                let pairs = widened.each_ref().map(|row| [row[2 * pair], row[2 * pair + 1]]);
                lanes[2 * lane..][..8].copy_from_slice(pairs.as_flattened());
            }
        }
    }
    packed
}

#[inline(always)]
fn widen<S: Isa, T: Element>(isa: S, source: &[T], target: &mut [f32; WIDTH]) {
    let target = &mut target[..source.len()];
    for_vectors!(lanes in source.len(), { isa.load(&source[lanes()]).store(&mut target[lanes()]) });
}
