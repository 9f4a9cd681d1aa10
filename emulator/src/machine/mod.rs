//! Executes a decoded kernel: a grid of clusters, whose warps run in seeded time slices.
//!
//! A launch without clusters has one block in each.

mod access;
mod barrier;
mod bulk;
mod byte_matrices;
mod calls;
mod cluster;
mod coalescing;
mod collective;
mod copies;
mod descriptor;
mod dispatch;
mod fill;
mod flags;
mod flow;
mod grid;
mod in_flight;
mod launch_control;
mod matrix;
mod mbarrier;
mod mbarrier_state;
mod mma;
mod mma_variants;
mod peers;
mod racy_loads;
mod recorder;
mod reductions;
mod runtime;
mod schedule;
mod targets;
mod tensor_access;
mod tensor_allocation;
mod tensor_core;
mod tensor_mma;
mod tensor_operands;
mod tensor_shape;
mod tensor_sparsity;
mod tensor_state;
mod tensor_transfer;
mod transfers;
mod turn;
mod undefined;
mod warp;
mod wgmma;

use std::collections::HashMap;
use std::sync::Arc;

use crate::memory::{GlobalMemory, Usage};
use crate::printing::Printed;
use crate::tracing::Recordings;
use crate::{Counters, Hazards, LaunchError, Touched};
use dispatch::{Dispatch, Effects};
pub(crate) use grid::Grid;
pub(crate) use recorder::Recorder;

impl Grid<'_> {
    /// Runs the `chosen` clusters, or all. The result is that of the first block to fault, however the host schedules them.
    /// What the blocks up to that one printed and risked is added to `printed` and `hazards`.
    ///
    /// A kernel that can take over work is first rehearsed without any on offer.
    pub fn run(
        &mut self,
        chosen: Option<&[u64]>,
        memory: &mut GlobalMemory,
        printed: &mut Printed,
        hazards: &mut Hazards,
        touched: Option<&mut Touched>,
        recordings: &mut Recordings,
    ) -> Result<Counters, LaunchError> {
        let mut usage = Usage::new(memory.buffer_count(), touched.is_some());
        let mut effects = self.attempt(chosen, memory, &mut usage);
        if self.kernel.takes_over_work
            && self.clusters() > 1
            && effects.stop.is_none()
            && effects.suspect.is_none()
        {
            effects.hazards.into_values().for_each(|hazard| hazards.add(hazard, self.waivers));
            self.offers_work = true;
            usage.restart();
            effects = self.attempt(chosen, memory, &mut usage);
        }
        let Effects {
            lines,
            mut counters,
            issued,
            suspect,
            stop,
            hazards: found,
            printed: text,
            recorded,
            ..
        } = effects;
        recordings.ran.extend(recorded.ran);
        recordings.recorders.extend(recorded.recorders);
        let lines = Arc::into_inner(lines).expect("no cluster is running");
        let read = usage.read_footprint();
        let written = lines.written_footprint();
        (counters.distinct_bytes_read, counters.distinct_sectors_read) = (read.bytes, read.sectors);
        (counters.distinct_bytes_written, counters.distinct_sectors_written) =
            (written.bytes, written.sectors);
        for ((name, is_float), count) in self.kernel.kinds.iter().zip(issued).filter(|own| own.1 > 0) {
            *counters.instructions.entry(name.clone()).or_default() += count;
            counters.float_instructions += if *is_float { count } else { 0 };
        }
        counters.bytes_written_by_buffer = lines.written_by_buffer(memory);
        counters.label_buffers(memory);
        if let Some(touched) = touched {
            *touched = Touched { read: usage.read_ranges(memory), ..lines.written_ranges() };
        }
        lines.commit(memory);
        printed.append(&text);
        found.into_values().for_each(|hazard| hazards.add(hazard, self.waivers));
        stop.or(suspect.map(|suspect| suspect.fault.into())).map_or(Ok(counters), Err)
    }

    /// Runs again for as long as a run finds more to watch. It leaves `memory` as it is.
    fn attempt(&self, chosen: Option<&[u64]>, memory: &GlobalMemory, usage: &mut Usage) -> Effects {
        let mut racy_loads = HashMap::new();
        loop {
            let effects = Dispatch::new(self, memory, usage, &racy_loads).run(chosen);
            if !usage.must_restart() {
                if effects.stop.is_some() || effects.racy_loads.is_empty() {
                    return effects;
                }
                racy_loads = effects.racy_loads;
            }
            usage.restart();
        }
    }
}
