//! Streams, events and graphs. Work runs as soon as it is submitted, so streams matter only to a capture.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use crate::error::{CAPTURE_UNSUPPORTED, Error, ILLEGAL_STATE, INVALID_HANDLE, Result, require};
use crate::kernels::new_handle;
use crate::work::Work;

#[derive(Clone, Default)]
pub struct Graph {
    /// In the order of their capture, which their dependencies allow.
    pub nodes: Vec<Arc<Work>>,
    /// What was allocated during the capture. It lasts as long as the graph, as it would in torch's private pool.
    pub allocations: Vec<u64>,
}

pub struct Capture {
    /// The handle that the graph will have.
    pub handle: usize,
    pub graph: Graph,
    pub is_invalid: bool,
    /// The first one began it, and the others have waited for one of its events.
    streams: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Mark {
    time: Instant,
    capture: Option<usize>,
}

#[derive(Default)]
pub struct Streams {
    pub capture: Option<Capture>,
    pub graphs: HashMap<usize, Graph>,
    /// The latest record of each event.
    pub events: HashMap<usize, Option<Mark>>,
}

impl Streams {
    pub fn capture_of(&mut self, stream: usize) -> Option<&mut Capture> {
        self.capture.as_mut().filter(|capture| capture.streams.contains(&stream))
    }

    pub fn begin_capture(&mut self, stream: usize) -> Result {
        require(stream != 0, CAPTURE_UNSUPPORTED)?;
        require(self.capture_of(stream).is_none(), ILLEGAL_STATE)?;
        if self.capture.is_some() {
            return Err(Error::Gap("the emulated GPU cannot capture two graphs at once".into()));
        }
        let graph = Graph::default();
        self.capture =
            Some(Capture { handle: new_handle(), graph, is_invalid: false, streams: vec![stream] });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: usize) -> Result<Capture> {
        Ok(self.capture.take_if(|capture| capture.streams[0] == stream).ok_or(ILLEGAL_STATE)?)
    }

    /// Waits for a stream, or for the device. Nothing is pending, but a capture forbids it.
    pub fn synchronize(&mut self, stream: Option<usize>) -> Result {
        let capture = match stream {
            Some(stream) => self.capture_of(stream),
            None => self.capture.as_mut(),
        };
        capture.map_or(Ok(()), |capture| {
            capture.is_invalid = true;
            Err(CAPTURE_UNSUPPORTED.into())
        })
    }

    pub fn new_event(&mut self) -> usize {
        let handle = new_handle();
        self.events.insert(handle, None);
        handle
    }

    pub fn record(&mut self, event: usize, stream: usize) -> Result {
        let capture = self.capture_of(stream).map(|capture| capture.handle);
        *self.events.get_mut(&event).ok_or(INVALID_HANDLE)? = Some(Mark { time: Instant::now(), capture });
        Ok(())
    }

    pub fn wait(&mut self, stream: usize, event: usize) -> Result {
        let recorded_in = self.events.get(&event).ok_or(INVALID_HANDLE)?.and_then(|mark| mark.capture);
        if let Some(capture) = self.capture.as_mut().filter(|capture| Some(capture.handle) == recorded_in) {
            capture.streams.push(stream);
        }
        Ok(())
    }

    /// The milliseconds that the emulation took between two events. It says nothing of a GPU.
    pub fn elapsed(&self, start: usize, end: usize) -> Result<f32> {
        let time =
            |event| self.events.get(&event).copied().flatten().map(|mark| mark.time).ok_or(INVALID_HANDLE);
        Ok(time(end)?.saturating_duration_since(time(start)?).as_secs_f32() * 1e3)
    }
}
