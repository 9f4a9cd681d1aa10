//! Times launches on a GPU, each call from a cold L2 cache.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, DriverError, result};

use super::driver::{Driver, ReadyLaunch, cannot, enqueue, fault};
use super::protocol::{Cause, Failure, KernelLaunch};
use crate::device::{Address, Clock};

/// The calls in one graph.
const GRAPH_CALLS: u64 = 32;

/// All that a timing needs, made before it starts.
struct Stopwatch<'a> {
    stream: Arc<CudaStream>,
    events: [CudaEvent; 2],
    flush: (Address, usize),
    launches: &'a [ReadyLaunch<'a>],
}

impl Driver {
    pub(super) fn time(
        &mut self,
        launches: &[KernelLaunch],
        clock: Clock,
        calls: u64,
    ) -> Result<Duration, Failure> {
        let launches = &self.make_ready(launches)?;
        let flush_buffer = match self.flush_buffer {
            Some(buffer) => buffer,
            None => self.allocate(self.flush_bytes, 0)?,
        };
        self.flush_buffer = Some(flush_buffer);
        // The legacy default stream cannot be captured. Ours does not wait for it, so all is finished first.
        result::ctx::synchronize().map_err(cannot("finish its copies"))?;
        let stream = self.context.new_stream().map_err(cannot("make a stream"))?;
        let event = || {
            self.context
                .new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
                .map_err(cannot("make an event"))
        };
        let events = [event()?, event()?];
        let flush = (flush_buffer, self.flush_bytes);
        let stopwatch = Stopwatch { stream, events, flush, launches };
        let seconds = match clock {
            Clock::Events => (0..calls)
                .map(|_| stopwatch.one_call())
                .sum::<Result<f64, _>>()
                .map_err(|error| fault(launches, error))?,
            Clock::Graph => calls as f64 * stopwatch.mean_in_graphs(calls.div_ceil(GRAPH_CALLS))?,
        };
        Ok(Duration::from_secs_f64(seconds.max(0.0)))
    }
}

impl Stopwatch<'_> {
    fn flush(&self) -> Result<(), DriverError> {
        // SAFETY: the range is the flush buffer, which lives as long as the context.
        unsafe { result::memset_d8_async(self.flush.0, 0, self.flush.1, self.stream.cu_stream()) }
    }

    fn launch(&self) -> Result<(), DriverError> {
        enqueue(self.launches, self.stream.cu_stream())
    }

    /// The seconds between two events around `work`. The GPU is still busy with the flush while the host enqueues
    /// the rest, so host time is not counted.
    fn seconds(&self, work: impl FnOnce() -> Result<(), DriverError>) -> Result<f64, DriverError> {
        let [start, end] = &self.events;
        self.flush()?;
        start.record(&self.stream)?;
        work()?;
        end.record(&self.stream)?;
        Ok(f64::from(start.elapsed_ms(end)?) / 1e3)
    }

    fn one_call(&self) -> Result<f64, DriverError> {
        self.seconds(|| self.launch())
    }

    /// [`GRAPH_CALLS`] times `step`.
    fn graph(&self, step: impl Fn() -> Result<(), DriverError>) -> Result<CudaGraph, Failure> {
        let failed = cannot("capture a graph");
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(&failed)?;
        let captured = (0..GRAPH_CALLS).try_for_each(|_| step());
        // The capture must end even after an error.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        let graph = captured.and(graph).map_err(&failed)?;
        let graph = graph.ok_or_else(|| Failure::new(Cause::Other, "CUDA captured no graph"))?;
        graph.upload().map_err(&failed)?;
        Ok(graph)
    }

    /// Two events cost as much as a tiny kernel. So this takes what many calls add to a graph of as many flushes.
    fn mean_in_graphs(&self, replays: u64) -> Result<f64, Failure> {
        let whole = self.graph(|| self.flush().and_then(|()| self.launch()))?;
        let flushes = self.graph(|| self.flush())?;
        let added = |_| Ok(self.seconds(|| whole.launch())? - self.seconds(|| flushes.launch())?);
        let total =
            (0..replays).map(added).sum::<Result<f64, _>>().map_err(|error| fault(self.launches, error))?;
        if total <= 0.0 {
            return Err(Failure::new(Cause::Other, "its time is lost in the noise of the GPU"));
        }
        Ok(total / (replays * GRAPH_CALLS) as f64)
    }
}
