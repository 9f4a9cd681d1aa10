//! Pinned and managed memory, as the host may see it before it has waited for the GPU.
//!
//! The host's own accesses are not seen. So what pending work has written is replaced by NaN until the host waits for
//! it, and what pending work uses is compared afterwards with what it was.

use std::ops::Range;
use std::sync::Arc;

use dsconform_emulator::Emulator;
use dsconform_tensor::Tensor;

use crate::stream_order::{StreamOrder, Use};

/// Each operation copies what is watched, so no more than this is.
const MAX_WATCHED_BYTES: u64 = 64 << 20;

struct Watched {
    address: u64,
    operation: Arc<str>,
    /// What the GPU has written, if that is hidden.
    hidden: Option<Vec<u8>>,
    shown: Vec<u8>,
}

#[derive(Default)]
pub struct HostView {
    watched: Vec<Watched>,
    /// How many operations are running, and need the true values.
    running: usize,
}

/// The host changed these bytes while that operation may have been using them.
pub type Overwrite = (Range<u64>, Arc<str>);

/// Every watched range lies within a live allocation.
fn read(emulator: &Emulator, address: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    _ = emulator.read(address, &mut bytes);
    bytes
}

impl HostView {
    /// Shows the true values until the matching [`Self::conceal`].
    pub fn reveal(&mut self, emulator: &mut Emulator) -> Option<Overwrite> {
        self.running += 1;
        let changed = |own: &Watched| {
            let now = read(emulator, own.address, own.shown.len());
            let differs = |index: &usize| now[*index] != own.shown[*index];
            let first = (now != own.shown).then(|| (0..now.len()).find(differs))??;
            let last = (0..now.len()).rfind(differs)?;
            Some((own.address + first as u64..own.address + last as u64 + 1, own.operation.clone()))
        };
        let overwrite = self.watched.iter().find_map(changed);
        for Watched { address, hidden, .. } in self.watched.drain(..) {
            _ = hidden.map(|bytes| emulator.write(address, &bytes));
        }
        overwrite
    }

    /// `memory` has the allocations that the host can reach. Says whether any has pending work.
    pub fn conceal(
        &mut self,
        emulator: &mut Emulator,
        order: &StreamOrder,
        memory: impl Iterator<Item = Range<u64>>,
    ) -> bool {
        self.running -= 1;
        let pending = Vec::from_iter(memory.flat_map(|allocation| order.pending(allocation)));
        let mut room = if self.running == 0 { MAX_WATCHED_BYTES } else { 0 };
        for (bytes, kind, operation) in &pending {
            let size = bytes.end - bytes.start;
            if operation.is_exact && !operation.signals_host && size <= room {
                room -= size;
                let shown = read(emulator, bytes.start, size as usize);
                let hidden = (*kind == Use::Write).then(|| shown.clone());
                self.watched.push(Watched {
                    address: bytes.start,
                    operation: operation.name.clone(),
                    hidden,
                    shown,
                });
            }
        }
        // The ranges can overlap, so each step is taken for all of them before the next.
        for own in self.watched.iter().filter(|own| own.hidden.is_some()) {
            _ = emulator.write(own.address, &vec![Tensor::POISON; own.shown.len()]);
        }
        self.watched.iter_mut().for_each(|own| own.shown = read(emulator, own.address, own.shown.len()));
        !pending.is_empty()
    }
}
