//! The process's one GPU.

use std::ffi::{CString, c_char};
use std::ops::Range;
use std::sync::LazyLock;

use dsconform_emulator::{Argument, Emulator, Hazards, Launch, LaunchError, Options, Touched};
use parking_lot::{Mutex, MutexGuard};

use crate::allocations::{Allocations, Kind};
use crate::error::{CAPTURE_INVALIDATED, INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, Result, require};
use crate::hardware::DEFAULT_SHARED_BYTES;
use crate::host_view::HostView;
use crate::kernels::{Kernels, new_handle};
use crate::stream_order::{Operation, Queue, Race, StreamOrder};
use crate::streams::{Graph, Streams};
use crate::work::{Geometry, KernelCall, Rows};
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
    pub order: StreamOrder,
    host_view: HostView,
    /// The queue whose host function is running.
    pub host_function_of: Option<Queue>,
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

impl Device {
    pub fn allocate(&mut self, size: usize, kind: Kind) -> Result<u64> {
        let address = self.allocations.allocate(&mut self.emulator, size, kind)?;
        if let Some(capture) = self.streams.capture.as_mut().filter(|_| address != 0) {
            capture.graph.allocations.push(address);
            self.allocations.hold(address);
        }
        Ok(address)
    }

    /// The bytes of its memory, and how many of them are free.
    pub fn memory(&self) -> (usize, usize) {
        let total = self.settings.card.datasheet().memory_bytes as usize;
        (total, total.saturating_sub(self.allocations.used_bytes()))
    }

    pub fn free(&mut self, address: u64) -> Result {
        if address != 0
            && let Some(freed) = self.allocations.release(&mut self.emulator, address)?
        {
            self.order.forget(freed);
        }
        Ok(())
    }

    /// Adds an operation to the order of `queue`, and gives its race.
    pub fn add_operation(
        &mut self,
        queue: Queue,
        name: &str,
        is_exact: bool,
        mut touched: Touched,
    ) -> Option<Event> {
        let kind = |range: &Range<u64>| self.allocations.find(range.start).map(|(_, own)| own.kind);
        // Pageable memory is used before the call returns.
        for ranges in [&mut touched.read, &mut touched.written] {
            ranges.retain(|range| kind(range).is_some() || !Emulator::is_hosts(range.start));
        }
        let signals_host =
            touched.strong.iter().any(|range| kind(range).is_some_and(|kind| kind != Kind::Device));
        let Race { bytes, is_certain, later, earlier } =
            self.order.add(queue, Operation::new(name, is_exact, signals_host), touched)?;
        let message = format!("{later} {}, in no order with {earlier}", self.allocations.describe(bytes));
        Some(match is_certain {
            true => Event::Race { message },
            false => Event::Gap {
                message: format!(
                    "streams may race, if an operator's indices or strides reach these bytes: {message}"
                ),
            },
        })
    }

    /// See [`HostView::reveal`]. Gives the race of a write by the host.
    pub fn reveal(&mut self) -> Option<Event> {
        let (bytes, operation) = self.host_view.reveal(&mut self.emulator)?;
        let place = self.allocations.describe(bytes);
        Some(Event::Race {
            message: format!("the host writes {place}, before it has waited for `{operation}`"),
        })
    }

    pub fn conceal(&mut self) -> bool {
        self.host_view.conceal(&mut self.emulator, &self.order, self.allocations.within_hosts_reach())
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

    pub fn copy(&mut self, to: Rows, from: Rows, width: usize, height: usize) -> Result {
        for (to, from) in to.ranges(width, height).zip(from.ranges(width, height)) {
            self.allocations.copy(&mut self.emulator, to.start, from.start, width)?;
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, element: &[u8], count: usize) -> Result {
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

    pub fn emulate(
        &mut self,
        KernelCall { kernel, geometry, args }: &KernelCall,
    ) -> Result<(Event, Touched)> {
        let Geometry { grid, block, cluster, shared_bytes, is_cooperative } = *geometry;
        let Settings {
            card,
            seed,
            perturb_approximations,
            step_limit,
            chosen_blocks,
            estimates,
            ref waivers,
        } = self.settings;
        self.emulator.waive(waivers.clone());
        let code = kernel.code()?;
        *self.emulator.options_mut() = Options {
            card: Some(card),
            seed,
            perturb_approximations,
            step_limit,
            replicates_values: code.is_triton,
            is_cooperative,
            keeps_trace: estimates,
            ..Options::default()
        };
        self.emulator.choose_blocks(chosen_blocks);
        let launch =
            Launch { entry: &kernel.name, grid, block, cluster, shared_bytes: shared_bytes as u32, args };
        let name = kernel.shown_name();
        let mut hazards = Hazards::default();
        self.emulator.take_touched();
        let event = match self.emulator.launch_noting(&code.module, &launch, &mut hazards) {
            Ok(counters) => {
                let blocks = grid.iter().map(|&side| side as usize).product();
                let estimate =
                    self.emulator.take_trace().map(|trace| dsconform_estimate::estimate(&trace).into());
                Event::Launch { kernel: name, blocks, counters: Box::new(counters), estimate, hazards }
            }
            Err(LaunchError::Fault(mut fault)) => {
                fault.message = self.name_arguments(fault.message, args);
                Event::Fault { kernel: name, fault }
            }
            Err(LaunchError::Refused(message)) => Event::Refused { message },
            Err(LaunchError::OutOfReach(message)) => Event::OutOfReach { message },
            Err(error) => return Err(kernel.gap(error)),
        };
        Ok((event, self.emulator.take_touched()))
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
