//! The process's one GPU, and the running of work on it.

use std::ffi::{CString, c_char};
use std::io::{Write, stdout};
use std::sync::{Arc, LazyLock};

use dsconform_emulator::{Argument, Emulator, FaultKind, Hazards, Launch, LaunchError, Options};
use parking_lot::{Mutex, MutexGuard};

use crate::allocations::{Allocations, Kind};
use crate::error::{
    CAPTURE_INVALIDATED, INVALID_HANDLE, INVALID_VALUE, LAUNCH_FAILED, NOT_FOUND, NOT_SUPPORTED, Result,
    require,
};
use crate::hardware::DEFAULT_SHARED_BYTES;
use crate::kernels::{Kernels, new_handle};
use crate::streams::{Graph, Streams};
use crate::work::{Geometry, KernelCall, Rows, Work};
use crate::{Event, Settings};

/// Gets null before each launch, and answers whether to run it. Gets each event as JSON.
pub type Watcher = extern "C" fn(event: *const c_char) -> bool;

#[derive(Default)]
pub struct Device {
    pub settings: Settings,
    pub emulator: Emulator,
    pub allocations: Allocations,
    pub kernels: Kernels,
    pub streams: Streams,
    pub watcher: Option<Watcher>,
}

/// The program's own code must never be called while this is held: it may call back, or wait for Python's lock.
pub fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> =
        LazyLock::new(|| Mutex::new(Device { settings: Settings::of_process(), ..Device::default() }));
    DEVICE.lock()
}

pub fn report(event: &Event) {
    event.record();
    let watcher = device().watcher;
    if let Some(watcher) = watcher {
        let json = serde_json::to_string(event).expect("an event is plain data");
        watcher(CString::new(json).expect("JSON has no NUL").as_ptr());
    }
}

/// Runs `work` now, unless `stream` is being captured.
pub fn submit(stream: usize, work: impl Into<Arc<Work>>) -> Result {
    let work = work.into();
    if let Some(capture) = device().streams.capture_of(stream) {
        capture.graph.nodes.push(work);
        return Ok(());
    }
    match &*work {
        Work::Kernel(call) => return run_kernel(call),
        &Work::Copy { to, from, width, height } => device().copy(to, from, width, height)?,
        Work::Fill { address, element, count } => device().fill(*address, element, *count)?,
        &Work::Host { function, data } => function(data as _),
    }
    Ok(())
}

pub fn launch_graph(handle: usize, stream: usize) -> Result {
    let nodes = device().streams.graphs.get(&handle).ok_or(INVALID_HANDLE)?.nodes.clone();
    nodes.into_iter().try_for_each(|node| submit(stream, node))
}

/// Unlike a GPU's, the error of a kernel that faults comes from its launch, and does not last.
fn run_kernel(call: &KernelCall) -> Result {
    let watcher = device().watcher;
    if watcher.is_some_and(|watcher| !watcher(std::ptr::null())) {
        return Ok(());
    }
    let event = device().emulate(call)?;
    let printed = device().emulator.take_printed();
    // As on a GPU, it goes to the program's standard output, which may be closed.
    _ = stdout().write_all(printed.as_bytes()).and_then(|()| stdout().flush());
    report(&event);
    match event {
        Event::Fault { .. } => Err(LAUNCH_FAILED.into()),
        Event::Refused { .. } => Err(INVALID_VALUE.into()),
        Event::OutOfReach { .. } | Event::Gap { .. } => Err(NOT_SUPPORTED.into()),
        Event::Launch { .. } => Ok(()),
    }
}

impl Device {
    pub fn allocate(&mut self, size: usize, kind: Kind) -> Result<u64> {
        let address = self.allocations.allocate(&mut self.emulator, size, kind)?;
        if let Some(capture) = self.streams.capture.as_mut().filter(|_| address != 0) {
            capture.graph.allocations.push(address);
            self.allocations.hold(address);
        }
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result {
        if address == 0 { Ok(()) } else { self.allocations.release(&mut self.emulator, address) }
    }

    pub fn end_capture(&mut self, stream: usize) -> Result<usize> {
        let capture = self.streams.end_capture(stream)?;
        self.streams.graphs.insert(capture.handle, capture.graph);
        if capture.is_invalid {
            self.destroy_graph(capture.handle)?;
            return Err(CAPTURE_INVALIDATED.into());
        }
        Ok(capture.handle)
    }

    pub fn clone_graph(&mut self, handle: usize) -> Result<usize> {
        let graph = self.streams.graphs.get(&handle).ok_or(INVALID_HANDLE)?.clone();
        graph.allocations.iter().for_each(|&address| self.allocations.hold(address));
        let clone = new_handle();
        self.streams.graphs.insert(clone, graph);
        Ok(clone)
    }

    pub fn destroy_graph(&mut self, handle: usize) -> Result {
        let Graph { allocations, .. } = self.streams.graphs.remove(&handle).ok_or(INVALID_HANDLE)?;
        allocations.into_iter().try_for_each(|address| self.free(address))
    }

    /// The address and the size of the variable that `handle` stands for.
    pub fn variable(&mut self, handle: usize) -> Result<(u64, usize)> {
        let item = self.kernels.get(handle)?;
        let found =
            self.emulator.variable(&item.code()?.module, &item.name).map_err(|error| item.gap(error))?;
        Ok(found.ok_or(NOT_FOUND)?)
    }

    fn copy(&mut self, to: Rows, from: Rows, width: usize, height: usize) -> Result {
        for row in 0..height {
            let [to, from] = [to, from].map(|rows| rows.address + (row * rows.pitch) as u64);
            self.allocations.copy(&mut self.emulator, to, from, width)?;
        }
        Ok(())
    }

    fn fill(&mut self, address: u64, element: &[u8], count: usize) -> Result {
        let size = count.checked_mul(element.len()).ok_or(INVALID_VALUE)?;
        self.allocations.check(address, size)?;
        require(
            size == 0 || self.allocations.find(address).is_some() || !Emulator::is_hosts(address),
            INVALID_VALUE,
        )?;
        let bytes = element.repeat(count);
        self.allocations.copy(&mut self.emulator, address, bytes.as_ptr() as u64, size)
    }

    /// The dynamic shared memory that a launch of `handle` may have.
    pub fn shared_limit(&mut self, handle: usize) -> Result<u32> {
        let kernel = self.kernels.get(handle)?;
        let by_default = DEFAULT_SHARED_BYTES.saturating_sub(kernel.resources()?.static_shared_bytes);
        Ok(kernel.shared_limit.unwrap_or(by_default))
    }

    fn emulate(&mut self, KernelCall { kernel, geometry, args }: &KernelCall) -> Result<Event> {
        let Geometry { grid, block, cluster, shared_bytes, is_cooperative } = *geometry;
        let Settings { card, seed, perturb_approximations, step_limit, chosen_blocks, ref waivers } =
            self.settings;
        self.emulator.waive(waivers.clone());
        let code = kernel.code()?;
        *self.emulator.options_mut() = Options {
            card: Some(card),
            seed,
            perturb_approximations,
            step_limit,
            replicates_values: code.is_triton,
            ..Options::default()
        };
        self.emulator.choose_blocks(chosen_blocks);
        let launch =
            Launch { entry: &kernel.name, grid, block, cluster, shared_bytes: shared_bytes as u32, args };
        let name = kernel.shown_name();
        let mut hazards = Hazards::default();
        Ok(match self.emulator.launch_noting(&code.module, &launch, &mut hazards) {
            Ok(counters) => {
                let blocks = grid.iter().map(|&side| side as usize).product();
                Event::Launch { kernel: name, blocks, counters: Box::new(counters), hazards }
            }
            Err(LaunchError::Fault(fault))
                if is_cooperative && matches!(fault.kind, FaultKind::StepLimit | FaultKind::Trap) =>
            {
                return Err(kernel.gap("the emulator lacks barriers across a cooperative grid"));
            }
            Err(LaunchError::Fault(mut fault)) => {
                fault.message = self.name_arguments(fault.message, args);
                Event::Fault { kernel: name, fault }
            }
            Err(LaunchError::Refused(message)) => Event::Refused { message },
            Err(LaunchError::OutOfReach(message)) => Event::OutOfReach { message },
            Err(error) => return Err(kernel.gap(error)),
        })
    }

    /// Calls each allocation in `message` by the argument that points into it.
    fn name_arguments(&self, mut message: String, args: &[Argument]) -> String {
        for (index, argument) in args.iter().enumerate() {
            let Argument::Bytes(bytes) = argument else { continue };
            let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            for (_, allocation) in words.filter_map(|word| self.allocations.find(word)) {
                if allocation.label.starts_with("allocation ") {
                    message =
                        message.replace(&format!("`{}`", allocation.label), &format!("`args[{index}]`"));
                }
            }
        }
        message
    }
}
