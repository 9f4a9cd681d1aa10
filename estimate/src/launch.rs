//! From the replay of some blocks on one SM to the time of a whole launch.

use std::collections::BTreeMap;

use dsconform_emulator::Location;
use dsconform_emulator::trace::{Effect, Trace};

use crate::cost::Cost;
use crate::replay::{Replayed, replay};
use crate::result::HOT_LINES;
use crate::schedule::Schedule;
use crate::speeds::{LAUNCH_SECONDS, SCHEDULERS, SECTOR_BYTES, Speeds, hertz, peak_bytes_per_second};
use crate::{Estimate, HotLine, Resource};

/// An SM's blocks are replayed for this many waves, or for this many warp instructions. The rest is extrapolated.
const WAVES: usize = 8;
const WORK: f64 = 2e6;
/// A unit is the limit if it is busy for this share of the time.
const BUSY_ENOUGH: f64 = 0.6;

/// What the traced clusters' effects add up to, scaled to the grid.
struct Totals {
    /// The bytes that each cluster touches for the first time, read and written.
    new_bytes: [f64; 2],
    /// In FLOPs on 16-bit operands.
    tensor_work: f64,
}

impl Totals {
    fn of(trace: &Trace, costs: &[Cost]) -> Self {
        let scale = trace.scale();
        let mut totals = Self { new_bytes: [0.0; 2], tensor_work: 0.0 };
        for warp in trace.traced.iter().flat_map(|cluster| &cluster.warps) {
            for &(position, effect) in &warp.effects {
                let product = costs[warp.steps[position as usize].instruction()].product;
                match effect {
                    Effect::Read(own) => {
                        totals.new_bytes[0] += scale * SECTOR_BYTES * f64::from(own.new_sectors)
                    }
                    Effect::Write(own) => {
                        totals.new_bytes[1] += scale * SECTOR_BYTES * f64::from(own.new_sectors)
                    }
                    Effect::Flops(flops) => totals.tensor_work += scale * product.slowness * flops as f64,
                    _ => {}
                }
            }
        }
        totals
    }
}

/// The cycles of the busiest SM, and the longest replay that was made for them.
fn cycles(schedule: &Schedule, replay: impl Fn(&[usize]) -> Replayed) -> (f64, Replayed) {
    let Schedule { sequence, resident, own_work, .. } = schedule;
    let first = |waves: usize| sequence.len().min(waves * resident);
    let waves = (2..=WAVES).rev().find(|&waves| schedule.work_of_first(first(waves)) <= WORK).unwrap_or(2);
    let [short, long] = [first(waves / 2), first(waves)];
    let replayed = replay(&sequence[..long]);
    let replayed_work = schedule.work_of_first(long);
    if long == sequence.len() {
        return (replayed.cycles * own_work / replayed_work, replayed);
    }
    // The difference of two replays has neither the first wave's start nor the last one's end.
    let added = (replayed.cycles - replay(&sequence[..short]).cycles).max(0.0);
    let rate = added / (replayed_work - schedule.work_of_first(short));
    (replayed.cycles + rate * (own_work - replayed_work), replayed)
}

/// The unit that is busy enough to be the limit, or else latency, and each instruction's part in that.
fn limit(replayed: &Replayed, multiprocessors: usize) -> (Resource, &[f64]) {
    let busy = |unit: Resource| {
        let copies = multiprocessors * if unit.is_per_scheduler() { SCHEDULERS } else { 1 };
        replayed.loads[unit as usize].iter().sum::<f64>() / (copies as f64 * replayed.cycles)
    };
    let busiest = Resource::UNITS.into_iter().max_by(|&a, &b| busy(a).total_cmp(&busy(b)));
    match busiest.filter(|&unit| busy(unit) >= BUSY_ENOUGH) {
        Some(unit) => (unit, &replayed.loads[unit as usize]),
        None => (Resource::Latency, &replayed.stalls),
    }
}

/// A helper's line says little without the one that calls it.
fn line_of(location: &Location) -> String {
    match &location.source[..] {
        [own, caller, ..] => format!("{own}, called at {caller}"),
        _ => location.to_string(),
    }
}

fn hot_lines(trace: &Trace, parts: &[f64]) -> Vec<HotLine> {
    let total = parts.iter().sum::<f64>();
    let mut by_line = BTreeMap::<String, f64>::new();
    for (instruction, part) in trace.instructions.iter().zip(parts).filter(|own| *own.1 > 0.0) {
        *by_line.entry(line_of(&instruction.location)).or_default() += part / total;
    }
    let mut lines = Vec::from_iter(by_line.into_iter().map(|(line, share)| HotLine { line, share }));
    lines.sort_by(|a, b| b.share.total_cmp(&a.share));
    lines.truncate(HOT_LINES);
    lines
}

/// Estimates the launch that `trace` stands for.
pub fn estimate(trace: &Trace) -> Estimate {
    let card = trace.card;
    let rates = &card.datasheet().rates;
    let costs =
        Vec::from_iter(trace.instructions.iter().enumerate().map(|(index, own)| Cost::of(index, own, rates)));
    let schedule = Schedule::of(trace);
    let totals = Totals::of(trace, &costs);
    let unshared =
        [0, 1].map(|direction| (trace.footprint[direction] / totals.new_bytes[direction]).min(1.0));
    let share = schedule.own_work / schedule.all_work / trace.blocks_per_cluster as f64;
    let speeds = Speeds::new(card, share, unshared, schedule.waves);
    let (cycles, replayed) =
        cycles(&schedule, |sequence| replay(trace, &costs, speeds, sequence, schedule.resident));
    let running = cycles / hertz(card);

    let (limit, parts) = limit(&replayed, trace.blocks_per_cluster);
    // A kernel may end while its last results are still in L2.
    let written = (trace.footprint[1] - f64::from(card.datasheet().l2_bytes)).max(0.0);
    let memory_bound = (trace.footprint[0] + written) / peak_bytes_per_second(card);
    let tensor_bound =
        totals.tensor_work / (f64::from(rates.tensor_flops * card.multiprocessors()) * hertz(card));
    let lower_bound_seconds = memory_bound.max(tensor_bound);
    Estimate {
        seconds: LAUNCH_SECONDS + running.max(lower_bound_seconds),
        lower_bound_seconds,
        limit: if running < LAUNCH_SECONDS { Resource::Launch } else { limit },
        lines: hot_lines(trace, parts),
        resident_blocks: schedule.resident as u32,
        waves: schedule.waves,
        registers: trace.registers,
    }
}
