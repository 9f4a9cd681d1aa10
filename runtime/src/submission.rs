//! Runs what a program submits, and keeps it in order with the other streams and the host.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::sync::Arc;

use dsconform_emulator::Touched;

use crate::Event;
use crate::device::{device, report};
use crate::error::{INVALID_HANDLE, INVALID_VALUE, LAUNCH_FAILED, NOT_SUPPORTED, Result};
use crate::stream_order::{Clock, Queue};
use crate::streams::Node;
use crate::work::{KernelCall, Work};

/// Gives pinned and managed memory its true values, until [`leave`].
pub fn enter() {
    let overwrite = device().reveal();
    overwrite.iter().for_each(report);
}

/// Says whether the GPU may still be using any such memory.
pub fn leave() -> bool {
    device().conceal()
}

pub fn with_true_values<T>(act: impl FnOnce() -> T) -> T {
    enter();
    let result = act();
    leave();
    result
}

/// Adds an operation that has run to the order of `queue`.
pub fn note(queue: Queue, name: &str, is_exact: bool, touched: Touched) {
    let race = device().add_operation(queue, name, is_exact, touched);
    race.iter().for_each(report);
}

pub fn wait_for(clock: &Clock) {
    with_true_values(|| device().order.host_waits(clock));
}

/// Waits for a stream, or for the device.
pub fn synchronize(stream: Option<usize>) -> Result {
    device().streams.forbid_capture(stream)?;
    let clock = stream.map_or_else(|| device().order.everything(), |own| device().order.now(Queue::of(own)));
    wait_for(&clock);
    Ok(())
}

/// Runs `work` now, unless `stream` is being captured.
pub fn submit(stream: usize, work: impl Into<Arc<Work>>) -> Result {
    let work = work.into();
    if let Some(capture) = device().streams.capture_of(stream) {
        capture.add(stream, Node::Work(work));
        return Ok(());
    }
    run(Queue::of(stream), &work)
}

fn run(queue: Queue, work: &Work) -> Result {
    with_true_values(|| {
        match work {
            Work::Kernel(call) => return run_kernel(queue, call),
            &Work::Copy { to, from, width, height } => {
                device().copy(to, from, width, height)?;
                let [written, read] = [to, from].map(|rows| rows.ranges(width, height).collect());
                note(queue, "memcpy", true, Touched { read, written, ..Touched::default() });
            }
            Work::Fill { address, element, count } => {
                device().fill(*address, element, *count)?;
                let written = Vec::from([*address..address + (element.len() * count) as u64; 1]);
                note(queue, "memset", true, Touched { written, ..Touched::default() });
            }
            &Work::Host { function, data } => {
                let outer = device().host_function_of.replace(queue);
                function(data as _);
                device().host_function_of = outer;
            }
        }
        Ok(())
    })
}

pub fn launch_graph(handle: usize, stream: usize) -> Result {
    let graph = device().streams.graphs.get(&handle).ok_or(INVALID_HANDLE)?.clone();
    if device().streams.capture_of(stream).is_some() {
        return graph.work().try_for_each(|work| submit(stream, work.clone()));
    }
    let trunk = Queue::of(stream);
    let mut records = HashMap::new();
    let result = graph.nodes.iter().enumerate().try_for_each(|(index, (branch, node))| {
        let queue = trunk.branch(*branch);
        match node {
            Node::Work(work) => return run(queue, work),
            Node::Record => drop(records.insert(index, device().order.now(queue))),
            Node::Wait(record) => device().order.follow(queue, &records[record]),
        }
        Ok(())
    });
    let order = &mut device().order;
    for (branch, _) in &graph.nodes {
        order.follow(trunk, &order.now(trunk.branch(*branch)));
    }
    result
}

/// Unlike a GPU's, the error of a kernel that faults comes from its launch, and does not last.
fn run_kernel(queue: Queue, call: &KernelCall) -> Result {
    let watcher = device().watcher;
    if watcher.is_some_and(|watcher| !watcher(std::ptr::null())) {
        return Ok(());
    }
    let (event, touched) = device().emulate(call)?;
    let printed = device().emulator.take_printed();
    // As on a GPU, it goes to the program's standard output, which may be closed.
    _ = stdout().write_all(printed.as_bytes()).and_then(|()| stdout().flush());
    report(&event);
    match event {
        Event::Launch { kernel, .. } => note(queue, &kernel, true, touched),
        Event::Fault { .. } | Event::Race { .. } => return Err(LAUNCH_FAILED.into()),
        Event::Refused { .. } => return Err(INVALID_VALUE.into()),
        Event::OutOfReach { .. } | Event::Gap { .. } => return Err(NOT_SUPPORTED.into()),
    }
    Ok(())
}
