//! Streams, events and graphs.

use std::ffi::c_void;

use super::calls::{entry_points, put};
use crate::device::{Device, device};
use crate::error::{Code, Error, INVALID_HANDLE};
use crate::kernels::new_handle;
use crate::submission::{launch_graph, submit, synchronize, wait_for, with_true_values};
use crate::work::Work;

/// A `cudaStreamCaptureStatus`, and the graph's handle.
fn capture_status(stream: usize) -> (i32, usize) {
    device()
        .streams
        .capture_of(stream)
        .map_or((0, 0), |capture| (1 + i32::from(capture.is_invalid), capture.handle))
}

const NON_BLOCKING: u32 = 1;

fn new_stream(flags: u32) -> usize {
    let handle = new_handle();
    device().order.blocking.extend((flags & NON_BLOCKING == 0).then_some(handle));
    handle
}

entry_points! {
    cudaStreamCreate (out: *mut usize) { put(out, new_stream(0)) }
    cudaStreamCreateWithFlags | cudaStreamCreateWithPriority | cuStreamCreate | cuStreamCreateWithPriority
        (out: *mut usize, flags: u32) { put(out, new_stream(flags)) }
    cudaStreamGetFlags | cuStreamGetFlags (stream: usize, flags: *mut u32) {
        put(flags, if stream == 0 || device().order.blocking.contains(&stream) { 0 } else { NON_BLOCKING })
    }
    cudaUserObjectCreate (out: *mut usize) { put(out, new_handle()) }
    // A user object is never destroyed.
    cudaStreamDestroy | cuStreamDestroy | cudaStreamSetAttribute | cuStreamSetAttribute | cudaThreadExchangeStreamCaptureMode
        | cuThreadExchangeStreamCaptureMode | cudaGraphUpload | cuGraphUpload | cudaUserObjectRelease
        | cudaGraphRetainUserObject () {}
    cudaStreamGetPriority | cuStreamGetPriority | cudaStreamGetDevice
        | cuStreamGetDevice (_stream: usize, zero: *mut i32) { put(zero, 0) }
    cudaStreamGetId | cuStreamGetId (stream: usize, id: *mut usize) { put(id, stream) }
    cudaDeviceGetStreamPriorityRange | cuCtxGetStreamPriorityRange (least: *mut i32, greatest: *mut i32) {
        put(least, 0);
        put(greatest, -5)
    }
    cudaDeviceSynchronize | cuCtxSynchronize () { synchronize(None)? }
    // A query finds the work done, so the host may rely on that.
    cudaStreamSynchronize | cuStreamSynchronize | cudaStreamQuery | cuStreamQuery (stream: usize) {
        synchronize(Some(stream))?
    }
    cudaEventSynchronize | cuEventSynchronize | cudaEventQuery | cuEventQuery (event: usize) {
        let clock = device().streams.clock_of(event)?;
        wait_for(&clock)
    }
    cudaLaunchHostFunc | cuLaunchHostFunc (stream: usize, function: extern "C" fn(*mut c_void), data: usize) {
        submit(stream, Work::Host { function, data })?;
        // The function may have told the host that the stream's earlier work is done.
        if device().streams.capture_of(stream).is_none() {
            synchronize(Some(stream))?
        }
    }
    cudaStreamAddCallback | cuStreamAddCallback (stream: usize, function: extern "C" fn(usize, Code, usize), data: usize) {
        synchronize(Some(stream))?;
        function(stream, 0, data)
    }

    cudaEventCreate | cudaEventCreateWithFlags | cuEventCreate (out: *mut usize) { put(out, device().streams.new_event()) }
    cudaEventDestroy | cuEventDestroy (event: usize) { device().streams.events.remove(&event).ok_or(INVALID_HANDLE)?; }
    cudaEventRecord | cudaEventRecordWithFlags | cuEventRecord | cuEventRecordWithFlags (event: usize, stream: usize) {
        let Device { streams, order, .. } = &mut *device();
        streams.record(event, stream, order)?
    }
    cudaStreamWaitEvent | cuStreamWaitEvent (stream: usize, event: usize) {
        let Device { streams, order, .. } = &mut *device();
        streams.wait(stream, event, order)?
    }
    cudaEventElapsedTime | cuEventElapsedTime (out: *mut f32, start: usize, end: usize) {
        put(out, device().streams.elapsed(start, end)?)
    }

    cudaStreamBeginCapture | cuStreamBeginCapture (stream: usize) { device().streams.begin_capture(stream)? }
    cudaStreamEndCapture | cuStreamEndCapture (stream: usize, graph: *mut usize) {
        put(graph, 0);
        put(graph, device().end_capture(stream)?)
    }
    cudaStreamIsCapturing | cuStreamIsCapturing (stream: usize, status: *mut i32) { put(status, capture_status(stream).0) }
    cudaStreamGetCaptureInfo | cuStreamGetCaptureInfo
        (stream: usize, status: *mut i32, id: *mut usize, graph: *mut usize, dependencies: usize) {
        let (found, handle) = capture_status(stream);
        if found != 0 && dependencies != 0 {
            Err(Error::Gap("the emulated GPU does not show the nodes of a graph".into()))?
        }
        put(status, found);
        put(id, handle);
        put(graph, handle)
    }
    cudaGraphGetNodes | cuGraphGetNodes (graph: usize, nodes: usize, count: *mut usize) {
        if nodes != 0 {
            Err(Error::Gap("the emulated GPU does not show the nodes of a graph".into()))?
        }
        put(count, device().streams.graphs.get(&graph).ok_or(INVALID_HANDLE)?.work().count())
    }
    cudaGraphInstantiate | cudaGraphInstantiateWithFlags | cudaGraphClone | cuGraphInstantiate
        | cuGraphInstantiateWithFlags | cuGraphClone (out: *mut usize, graph: usize) { put(out, device().clone_graph(graph)?) }
    cudaGraphDestroy | cudaGraphExecDestroy | cuGraphDestroy | cuGraphExecDestroy (graph: usize) {
        with_true_values(|| device().destroy_graph(graph))?
    }
    cudaGraphLaunch | cuGraphLaunch (graph: usize, stream: usize) { launch_graph(graph, stream)? }
}
