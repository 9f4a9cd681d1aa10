//! Streams, events and graphs.

use std::ffi::c_void;

use super::calls::{entry_points, put};
use crate::device::{device, launch_graph, submit};
use crate::error::{Code, Error, INVALID_HANDLE};
use crate::kernels::new_handle;
use crate::work::Work;

/// A `cudaStreamCaptureStatus`, and the graph's handle.
fn capture_status(stream: usize) -> (i32, usize) {
    device()
        .streams
        .capture_of(stream)
        .map_or((0, 0), |capture| (1 + i32::from(capture.is_invalid), capture.handle))
}

entry_points! {
    cudaStreamCreate | cudaStreamCreateWithFlags | cudaStreamCreateWithPriority | cuStreamCreate
        | cuStreamCreateWithPriority | cudaUserObjectCreate (out: *mut usize) { put(out, new_handle()) }
    // Nothing is ever pending, and a user object is never destroyed.
    cudaStreamDestroy | cuStreamDestroy | cudaStreamSetAttribute | cuStreamSetAttribute | cudaEventSynchronize
        | cuEventSynchronize | cudaEventQuery | cuEventQuery | cudaThreadExchangeStreamCaptureMode
        | cuThreadExchangeStreamCaptureMode | cudaGraphUpload | cuGraphUpload | cudaUserObjectRelease
        | cudaGraphRetainUserObject () {}
    cudaStreamGetPriority | cuStreamGetPriority | cudaStreamGetFlags | cuStreamGetFlags | cudaStreamGetDevice
        | cuStreamGetDevice (_stream: usize, zero: *mut i32) { put(zero, 0) }
    cudaStreamGetId | cuStreamGetId (stream: usize, id: *mut usize) { put(id, stream) }
    cudaDeviceGetStreamPriorityRange | cuCtxGetStreamPriorityRange (least: *mut i32, greatest: *mut i32) {
        put(least, 0);
        put(greatest, -5)
    }
    cudaDeviceSynchronize | cuCtxSynchronize () { device().streams.synchronize(None)? }
    cudaStreamSynchronize | cuStreamSynchronize | cudaStreamQuery | cuStreamQuery (stream: usize) {
        device().streams.synchronize(Some(stream))?
    }
    cudaLaunchHostFunc | cuLaunchHostFunc (stream: usize, function: extern "C" fn(*mut c_void), data: usize) {
        submit(stream, Work::Host { function, data })?
    }
    cudaStreamAddCallback | cuStreamAddCallback (stream: usize, function: extern "C" fn(usize, Code, usize), data: usize) {
        device().streams.synchronize(Some(stream))?;
        function(stream, 0, data)
    }

    cudaEventCreate | cudaEventCreateWithFlags | cuEventCreate (out: *mut usize) { put(out, device().streams.new_event()) }
    cudaEventDestroy | cuEventDestroy (event: usize) { device().streams.events.remove(&event).ok_or(INVALID_HANDLE)?; }
    cudaEventRecord | cudaEventRecordWithFlags | cuEventRecord | cuEventRecordWithFlags (event: usize, stream: usize) {
        device().streams.record(event, stream)?
    }
    cudaStreamWaitEvent | cuStreamWaitEvent (stream: usize, event: usize) { device().streams.wait(stream, event)? }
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
        put(count, device().streams.graphs.get(&graph).ok_or(INVALID_HANDLE)?.nodes.len())
    }
    cudaGraphInstantiate | cudaGraphInstantiateWithFlags | cudaGraphClone | cuGraphInstantiate
        | cuGraphInstantiateWithFlags | cuGraphClone (out: *mut usize, graph: usize) { put(out, device().clone_graph(graph)?) }
    cudaGraphDestroy | cudaGraphExecDestroy | cuGraphDestroy | cuGraphExecDestroy (graph: usize) {
        device().destroy_graph(graph)?
    }
    cudaGraphLaunch | cuGraphLaunch (graph: usize, stream: usize) { launch_graph(graph, stream)? }
}
