//! The happens-before relation between streams and the host, as vector clocks, and the races that it leaves.
//!
//! Work runs when it is submitted. On a GPU it would run at any time that this relation allows.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use dsconform_emulator::Touched;
use rangemap::{RangeMap, RangeSet};

/// `cudaStreamLegacy`, which is another name for stream 0, and `cudaStreamPerThread`.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// Work that runs in order: a stream, or a branch of the graph that it is replaying.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    stream: usize,
    branch: usize,
}

impl Queue {
    const DEFAULT: Self = Self { stream: 0, branch: 0 };

    pub fn of(stream: usize) -> Self {
        Self { stream: if stream == LEGACY { 0 } else { stream }, branch: 0 }
    }

    pub fn branch(self, branch: usize) -> Self {
        Self { branch, ..self }
    }

    fn describe(self) -> String {
        match self {
            Self::DEFAULT => "the default stream".to_owned(),
            Self { stream, branch: 0 } => format!("stream {stream:#x}"),
            Self { branch, .. } => format!("branch {branch} of a graph"),
        }
    }
}

/// For each queue, the time of its latest work that is known to be over.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<Queue, u64>);

impl Clock {
    fn get(&self, queue: Queue) -> u64 {
        self.0.get(&queue).copied().unwrap_or(0)
    }

    fn join(&mut self, other: &Self) {
        for (&queue, &time) in &other.0 {
            self.0.insert(queue, time.max(self.get(queue)));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
    /// An atomic or volatile write, which does not race with another.
    Strong,
}

impl Use {
    const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Strong];

    fn verb(self) -> &'static str {
        if self == Self::Read { "reads" } else { "writes" }
    }
}

/// A launch, a copy or one of torch's operators.
#[derive(Clone, PartialEq, Eq)]
pub struct Operation {
    time: u64,
    pub name: Arc<str>,
    /// False if it may have touched only some of its ranges.
    pub is_exact: bool,
    /// Whether it wrote a flag that the host can poll, and so may have published its other writes.
    pub signals_host: bool,
}

impl Operation {
    pub fn new(name: &str, is_exact: bool, signals_host: bool) -> Self {
        Self { time: 0, name: name.into(), is_exact, signals_host }
    }
}

/// Two operations that touch `bytes` in no order.
pub struct Race {
    pub bytes: Range<u64>,
    pub is_certain: bool,
    /// Each completes a sentence about those bytes.
    pub later: String,
    pub earlier: String,
}

#[derive(Default)]
struct History {
    clock: Clock,
    /// By [`Use`], the latest operation on each byte.
    latest: [RangeMap<u64, Operation>; 3],
}

#[derive(Default)]
pub struct StreamOrder {
    queues: BTreeMap<Queue, History>,
    /// What the host has waited for. All its threads count as one.
    host: Clock,
    /// The streams that take turns with the default one, as all do without `cudaStreamNonBlocking`.
    pub blocking: HashSet<usize>,
    /// How often the host has waited.
    pub waits: u64,
}

impl StreamOrder {
    /// What precedes the next work of `queue`.
    pub fn now(&self, queue: Queue) -> Clock {
        let is_blocking =
            |own: Queue| own.branch == 0 && (own.stream == PER_THREAD || self.blocking.contains(&own.stream));
        let precedes = |other: Queue| match (queue, other) {
            _ if queue == other => true,
            (Queue::DEFAULT, own) | (own, Queue::DEFAULT) => is_blocking(own),
            _ => false,
        };
        let mut clock = self.host.clone();
        self.queues
            .iter()
            .filter(|(other, _)| precedes(**other))
            .for_each(|(_, other)| clock.join(&other.clock));
        clock
    }

    /// Makes the later work of `queue` wait for `clock`.
    pub fn follow(&mut self, queue: Queue, clock: &Clock) {
        self.queues.entry(queue).or_default().clock.join(clock);
    }

    /// All work so far.
    pub fn everything(&self) -> Clock {
        Clock(self.queues.iter().map(|(&queue, history)| (queue, history.clock.get(queue))).collect())
    }

    pub fn host_waits(&mut self, clock: &Clock) {
        self.waits += 1;
        self.host.join(clock);
        for (&queue, history) in &mut self.queues {
            if self.host.get(queue) >= history.clock.get(queue) {
                history.latest = Default::default();
            }
        }
    }

    /// Adds work to `queue`, and gives one of its races: a certain one, if there is any.
    pub fn add(&mut self, queue: Queue, mut operation: Operation, touched: Touched) -> Option<Race> {
        let mut clock = self.now(queue);
        operation.time = clock.get(queue) + 1;
        clock.0.insert(queue, operation.time);
        let set =
            |ranges: Vec<Range<u64>>| RangeSet::from_iter(ranges.into_iter().filter(|own| !own.is_empty()));
        let mut ranges = [touched.read, touched.written, touched.strong].map(set);
        // An atomic reads what it writes.
        for strong in ranges[Use::Strong as usize].clone() {
            ranges[Use::Read as usize].remove(strong);
        }
        let mut race = None::<Race>;
        for (&other, history) in self.queues.iter().filter(|(other, _)| **other != queue) {
            let pairs = Use::ALL.into_iter().flat_map(|own| Use::ALL.map(|earlier| (own, earlier)));
            for (own, earlier) in pairs.filter(|&(own, earlier)| own != earlier || own == Use::Write) {
                let overlaps = |range: &Range<u64>| {
                    let found = history.latest[earlier as usize].overlapping(range.clone());
                    let mut unordered = found.filter(|(_, found)| found.time > clock.get(other));
                    let (bytes, found) = unordered.next()?;
                    Some(Race {
                        bytes: bytes.start.max(range.start)..bytes.end.min(range.end),
                        is_certain: operation.is_exact && found.is_exact,
                        later: format!("`{}` on {} {}", operation.name, queue.describe(), own.verb()),
                        earlier: format!(
                            "`{}` on {}, which {} them",
                            found.name,
                            other.describe(),
                            earlier.verb()
                        ),
                    })
                };
                if !race.as_ref().is_some_and(|race| race.is_certain) {
                    race = ranges[own as usize].iter().find_map(overlaps).or(race);
                }
            }
        }
        let history = self.queues.entry(queue).or_default();
        history.clock = clock;
        for (latest, ranges) in history.latest.iter_mut().zip(ranges) {
            latest.extend(ranges.into_iter().map(|range| (range, operation.clone())));
        }
        race
    }

    /// The uses of `memory` that the host has not waited for.
    pub fn pending(&self, memory: Range<u64>) -> Vec<(Range<u64>, Use, &Operation)> {
        let mut pending = Vec::new();
        for (&queue, history) in &self.queues {
            for (kind, latest) in Use::ALL.into_iter().zip(&history.latest) {
                let found =
                    latest.overlapping(memory.clone()).filter(|(_, own)| own.time > self.host.get(queue));
                let within = |bytes: &Range<u64>| bytes.start.max(memory.start)..bytes.end.min(memory.end);
                pending.extend(found.map(|(bytes, operation)| (within(bytes), kind, operation)));
            }
        }
        pending
    }

    /// Its addresses may be given out again.
    pub fn forget(&mut self, memory: Range<u64>) {
        let maps = self.queues.values_mut().flat_map(|history| &mut history.latest);
        maps.for_each(|latest| latest.remove(memory.clone()));
    }
}
