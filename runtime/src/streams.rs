//! Streams, events and graphs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use crate::error::{CAPTURE_UNSUPPORTED, Error, ILLEGAL_STATE, INVALID_HANDLE, Result, require};
use crate::kernels::new_handle;
use crate::stream_order::{Clock, Queue, StreamOrder};
use crate::work::Work;

#[derive(Clone)]
pub enum Node {
    Work(Arc<Work>),
    /// Of an event.
    Record,
    /// For the record with this index.
    Wait(usize),
}

#[derive(Clone, Default)]
pub struct Graph {
    /// In the order of their capture, each with its branch. Branch 0 is the stream that began the capture.
    pub nodes: Vec<(usize, Node)>,
    /// What was allocated during the capture. It lasts as long as the graph, as it would in torch's private pool.
    pub allocations: Vec<u64>,
}

impl Graph {
    pub fn work(&self) -> impl Iterator<Item = &Arc<Work>> {
        self.nodes.iter().filter_map(|(_, node)| if let Node::Work(work) = node { Some(work) } else { None })
    }
}

pub struct Capture {
    /// The handle that the graph will have.
    pub handle: usize,
    pub graph: Graph,
    pub is_invalid: bool,
    /// The first one began it, and the others have waited for one of its events.
    streams: Vec<usize>,
}

impl Capture {
    /// Returns the node's index.
    pub fn add(&mut self, stream: usize, node: Node) -> usize {
        let branch = self.streams.iter().position(|&own| own == stream).unwrap_or(self.streams.len());
        if branch == self.streams.len() {
            self.streams.push(stream);
        }
        self.graph.nodes.push((branch, node));
        self.graph.nodes.len() - 1
    }
}

pub struct Mark {
    time: Instant,
    /// The work that it follows.
    clock: Clock,
    /// If it was captured, the capture's handle and its own node.
    capture: Option<(usize, usize)>,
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

    /// A wait for a stream, or for the device, ends a capture.
    pub fn forbid_capture(&mut self, stream: Option<usize>) -> Result {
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

    pub fn record(&mut self, event: usize, stream: usize, order: &StreamOrder) -> Result {
        let capture =
            self.capture_of(stream).map(|capture| (capture.handle, capture.add(stream, Node::Record)));
        let clock = if capture.is_some() { Clock::default() } else { order.now(Queue::of(stream)) };
        *self.events.get_mut(&event).ok_or(INVALID_HANDLE)? =
            Some(Mark { time: Instant::now(), clock, capture });
        Ok(())
    }

    /// The work that the latest record of `event` follows.
    pub fn clock_of(&self, event: usize) -> Result<Clock> {
        let mark = self.events.get(&event).ok_or(INVALID_HANDLE)?;
        Ok(mark.as_ref().map(|mark| mark.clock.clone()).unwrap_or_default())
    }

    pub fn wait(&mut self, stream: usize, event: usize, order: &mut StreamOrder) -> Result {
        let Some(mark) = self.events.get(&event).ok_or(INVALID_HANDLE)? else { return Ok(()) };
        match (self.capture.as_mut(), mark.capture) {
            (Some(capture), Some((handle, record))) if capture.handle == handle => {
                capture.add(stream, Node::Wait(record));
            }
            _ => order.follow(Queue::of(stream), &mark.clock),
        }
        Ok(())
    }

    /// The milliseconds that the emulation took between two events. It says nothing of a GPU.
    pub fn elapsed(&self, start: usize, end: usize) -> Result<f32> {
        let time = |event| {
            self.events.get(&event).and_then(Option::as_ref).map(|mark| mark.time).ok_or(INVALID_HANDLE)
        };
        Ok(time(end)?.saturating_duration_since(time(start)?).as_secs_f32() * 1e3)
    }
}
