//! A unit that serves one request at a time.

use std::collections::VecDeque;

/// The spans of time in which a unit is busy. Requests need not come in the order of their times: each fills the first
/// gaps from its own time on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pipe {
    /// In order, with gaps between them.
    busy: VecDeque<[f64; 2]>,
}

impl Pipe {
    /// Takes `cycles` from `start` on, and returns when they are over. No later request starts before `horizon`.
    pub fn reserve(&mut self, start: f64, mut cycles: f64, horizon: f64) -> f64 {
        while self.busy.front().is_some_and(|&[_, end]| end < horizon) {
            self.busy.pop_front();
        }
        let first = self.busy.partition_point(|&[_, end]| end < start);
        let mut span = [start; 2];
        let mut next = first;
        while let Some(&[from, to]) = self.busy.get(next)
            && from < span[1] + cycles
        {
            cycles -= (from - span[1]).max(0.0);
            span = [span[0].min(from), span[1].max(to)];
            next += 1;
        }
        span[1] += cycles;
        if next == first {
            self.busy.insert(first, span);
        } else {
            self.busy[first] = span;
            self.busy.drain(first + 1..next);
        }
        span[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_fills_the_gaps_after_its_time() {
        let mut pipe = Pipe::default();
        let ends = [(10.0, 5.0), (20.0, 5.0), (0.0, 2.0), (8.0, 9.0), (0.0, 7.0), (40.0, 1.0)]
            .map(|(start, cycles)| pipe.reserve(start, cycles, 0.0));
        assert_eq!(ends, [15.0, 25.0, 2.0, 27.0, 28.0, 41.0]);
        assert_eq!(pipe.busy, [[0.0, 28.0], [40.0, 41.0]]);
    }
}
