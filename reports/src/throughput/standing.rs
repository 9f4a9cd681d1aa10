//! How the CPU kernels stand against the roofline and against their peers.

use std::fmt::Write;

use super::{ThroughputReport, Timing, significant};

const OWN: &str = "cpu";
const PEERS: [&str; 2] = ["torch", "candle"];

/// What a processor can do at best.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Roofs {
    /// The bandwidth of its memory.
    pub bytes_per_second: f64,
    /// Its rate of float32 multiply-adds, each counted as two operations.
    pub flops_per_second: f64,
}

impl ThroughputReport {
    /// The least time that the roofs allow, over the time taken.
    pub(super) fn roofline_share(&self, timing: &Timing) -> Option<f64> {
        let roofs = self.cpu_roofs.filter(|_| timing.platform.backend == OWN)?;
        let least = (timing.bytes / roofs.bytes_per_second).max(timing.flops / roofs.flops_per_second);
        Some(least / timing.seconds())
    }

    /// The time of the fastest peer, over the time taken.
    pub(super) fn speedup(&self, timing: &Timing) -> Option<f64> {
        let peers = PEERS.iter().filter_map(|peer| self.on(peer, timing));
        let fastest = peers.map(Timing::seconds).min_by(f64::total_cmp)?;
        (timing.platform.backend == OWN).then(|| fastest / timing.seconds())
    }

    fn on(&self, backend: &str, timing: &Timing) -> Option<&Timing> {
        self.timings.iter().find(|other| other.case == timing.case && other.platform.backend == backend)
    }

    /// A Markdown table of the CPU kernels beside their peers, if any was timed.
    pub fn cpu_summary(&self) -> Option<String> {
        let (roofs, milliseconds) =
            (self.cpu_roofs?, |timing: &Timing| significant(timing.seconds() * 1e3, 3));
        let mut text = "| Case | ms | Roofline | libtorch, ms | candle, ms | Speed-up |\n".to_owned();
        text += "| --- | --- | --- | --- | --- | --- |\n";
        for timing in self.timings.iter().filter(|timing| timing.platform.backend == OWN) {
            let [torch, candle] =
                PEERS.map(|peer| self.on(peer, timing).map(milliseconds).unwrap_or_default());
            let speedup = self.speedup(timing).map(|speedup| significant(speedup, 2)).unwrap_or_default();
            let (case, share) = (&timing.case, 100.0 * self.roofline_share(timing)?);
            _ = writeln!(
                text,
                "| `{case}` | {} | {share:.0}% | {torch} | {candle} | {speedup} |",
                milliseconds(timing)
            );
        }
        let [bandwidth, peak] =
            [roofs.bytes_per_second, roofs.flops_per_second].map(|rate| significant(rate / 1e9, 3));
        _ = write!(text, "\nThe roofs are {bandwidth} GB/s and {peak} GFLOP/s.");
        let logarithms =
            Vec::from_iter(self.timings.iter().filter_map(|timing| self.speedup(timing)).map(f64::ln));
        if !logarithms.is_empty() {
            let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
            _ = write!(text, " The geometric mean of the speed-ups is {}.", significant(mean, 2));
        }
        Some(text)
    }
}
