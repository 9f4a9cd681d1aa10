//! A real GPU.
//!
//! [`GpuDevice`] turns each call into a request of `protocol`. A `session` holds the CUDA context that performs it: the
//! `driver` itself, or a `worker` that runs the driver in a child process.

mod driver;
mod monitor;
mod protocol;
mod session;
mod timing;
#[cfg(unix)]
mod worker;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dsconform_tensor::Tensor;

pub use monitor::{Monitor, Reading};
use protocol::{Cause, Description, Failure, KernelLaunch, Reply, Request, TiledMap};
pub use session::serve_gpu_if_asked;
use session::{HOST_TIMEOUT, Session, unexpected};

use super::{Address, Clock, Code, Device, Launch, Properties, TensorMap};
use crate::{KernelError, ptx};

/// The timeout for the kernels of one call.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The time that each timed call adds to the timeout. It is far more than a flush of the L2 cache takes.
const TIME_FOR_A_CALL: Duration = Duration::from_millis(1);
/// A module whose launches time out this often in a row is not launched again, or each of its cases would wait.
const MAX_TIMEOUTS_IN_A_ROW: u32 = 5;
/// Copies are chunked, so that a worker never holds a whole tensor.
const CHUNK_BYTES: usize = 8 << 20;

/// The first visible CUDA device. It is cheap to open, since contexts outlive it.
pub struct GpuDevice {
    description: Description,
    /// Held while there are buffers.
    session: Option<Session>,
    /// The live buffers. If there are some but no session, they were lost with their context, and can only be freed.
    buffers: usize,
}

impl From<Failure> for KernelError {
    fn from(Failure { cause, message, .. }: Failure) -> Self {
        if cause == Cause::Fault { Self::Fault(message) } else { Self::Unavailable(message) }
    }
}

fn timeout() -> Result<Duration, KernelError> {
    let name = GpuDevice::TIMEOUT_VARIABLE;
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
    seconds.map(|seconds| Duration::from_secs(seconds.into())).ok_or_else(|| {
        KernelError::Unavailable(format!("{name} is {text:?}, but must be a whole number of seconds above 0"))
    })
}

/// Each module's count of consecutive timeouts.
fn timeouts_in_a_row() -> MutexGuard<'static, BTreeMap<String, u32>> {
    static COUNTS: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());
    COUNTS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl GpuDevice {
    /// The environment variable that gives the kernels of a call another number of seconds.
    pub const TIMEOUT_VARIABLE: &str = "DSCONFORM_GPU_TIMEOUT";
    /// The text that every out-of-memory message contains.
    pub const NO_ROOM: &str = "the GPU has no room";

    /// Opens the GPU, or says why there is none that can run the kernels.
    pub fn open() -> Result<Self, KernelError> {
        let session = Session::borrow()?;
        let description = session.description.clone();
        session.release();
        Ok(Self { description, session: None, buffers: 0 })
    }

    /// Whether the work is done in a child process. See [`serve_gpu_if_asked`].
    pub fn is_isolated() -> bool {
        session::is_isolated()
    }

    /// Such as `CUDA 12.4`.
    pub fn cuda_version(&self) -> &str {
        &self.description.cuda_version
    }

    /// Such as 90 for 9.0.
    pub fn compute_capability(&self) -> u32 {
        self.description.compute_capability
    }

    /// Does `work` in this device's context, and drops the context after a fatal error.
    fn in_session<T>(&mut self, work: impl FnOnce(&mut Session) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None if self.buffers == 0 => Session::borrow()?,
            None => return Err(Failure::new(Cause::Other, "its buffers were lost in an earlier error")),
        };
        let result = work(&mut session);
        self.session = Some(session).filter(|_| !result.as_ref().is_err_and(|failure| failure.is_fatal));
        result
    }

    fn perform(&mut self, request: &Request, input: &[u8], output: &mut [u8]) -> Result<Reply, Failure> {
        self.in_session(|session| session.context.perform(request, input, output, HOST_TIMEOUT))
    }

    fn release_if_idle(&mut self) {
        self.session.take_if(|_| self.buffers == 0).into_iter().for_each(Session::release);
    }

    fn allocate_filled(&mut self, label: &str, bytes: usize, fill: u8) -> Result<Address, Failure> {
        let allocated = match self.perform(&Request::Allocate { bytes, fill }, &[], &mut []) {
            Ok(Reply::Allocated(buffer)) => Ok(buffer),
            Ok(other) => Err(unexpected(&other)),
            Err(failure) if failure.cause == Cause::OutOfMemory => {
                let message =
                    format!("{} for the {} MiB of `{label}`", Self::NO_ROOM, bytes.div_ceil(1 << 20));
                Err(Failure { message, ..failure })
            }
            Err(failure) => Err(failure),
        };
        self.buffers += usize::from(allocated.is_ok());
        self.release_if_idle();
        allocated
    }

    /// Loads the module of `launch`, unless the context has it.
    fn resolve(&mut self, launch: &Launch) -> Result<KernelLaunch, KernelError> {
        let Launch { code, entry, grid, block, cluster, shared_bytes, params } = launch.clone();
        let (text, parameters) = match &code {
            Code::Own(name) => (ptx::load(name)?, Vec::from_iter(Some(0..params.len()))),
            Code::Foreign(ptx) => {
                let parameters = ptx
                    .module
                    .parameters(&entry)
                    .map_err(|error| KernelError::Unavailable(error.to_string()))?;
                (ptx.text.as_str(), parameters.into_iter().map(|parameter| parameter.bytes).collect())
            }
        };
        let module = self.in_session(|session| session.module(&code, text))?;
        Ok(KernelLaunch { module, entry, grid, block, cluster, shared_bytes, arguments: params, parameters })
    }

    /// Performs the request that `wrap` makes of `launches`, which has `extra` time beyond the timeout.
    fn run(
        &mut self,
        launches: &[Launch],
        extra: Duration,
        wrap: impl FnOnce(Vec<KernelLaunch>) -> Request,
    ) -> Result<Reply, KernelError> {
        let module = launches.first().map(|launch| launch.code.to_string()).unwrap_or_default();
        if timeouts_in_a_row().get(&module).is_some_and(|&count| count >= MAX_TIMEOUTS_IN_A_ROW) {
            let reason =
                format!("{module} timed out {MAX_TIMEOUTS_IN_A_ROW} times in a row, and was not run again");
            return Err(KernelError::Unavailable(reason));
        }
        let timeout = timeout()?.saturating_add(extra);
        let request = wrap(launches.iter().map(|launch| self.resolve(launch)).collect::<Result<_, _>>()?);
        match self.in_session(|session| session.context.perform(&request, &[], &mut [], timeout)) {
            Err(failure) if failure.cause == Cause::Timeout => {
                *timeouts_in_a_row().entry(module).or_default() += 1;
                let entries =
                    Vec::from_iter(launches.iter().map(|launch| launch.entry.as_str())).join(" or ");
                Err(KernelError::Unavailable(format!(
                    "{}: {entries} hangs, or the GPU is busy. {} sets the limit",
                    failure.message,
                    Self::TIMEOUT_VARIABLE
                )))
            }
            ended => {
                timeouts_in_a_row().remove(&module);
                Ok(ended?)
            }
        }
    }
}

impl Device for GpuDevice {
    fn name(&self) -> String {
        self.description.name.clone()
    }

    fn properties(&self) -> Properties {
        self.description.properties
    }

    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        Ok(self.allocate_filled(label, bytes, Tensor::POISON)?)
    }

    fn allocate_zeroed(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        self.allocate_filled(label, bytes, 0).map_err(|failure| match failure.cause {
            Cause::OutOfMemory => KernelError::Unsupported(failure.message),
            _ => failure.into(),
        })
    }

    fn free(&mut self, buffer: Address) -> Result<(), KernelError> {
        let freed = self.session.is_some().then(|| self.perform(&Request::Free(buffer), &[], &mut []));
        self.buffers = self.buffers.saturating_sub(1);
        self.release_if_idle();
        Ok(freed.transpose().map(drop)?)
    }

    fn upload(&mut self, target: Address, bytes: &[u8]) -> Result<(), KernelError> {
        for (address, chunk) in (target..).step_by(CHUNK_BYTES).zip(bytes.chunks(CHUNK_BYTES)) {
            self.perform(&Request::Upload(address), chunk, &mut [])?;
        }
        Ok(())
    }

    fn download(&mut self, source: Address, bytes: &mut [u8]) -> Result<(), KernelError> {
        for (address, chunk) in (source..).step_by(CHUNK_BYTES).zip(bytes.chunks_mut(CHUNK_BYTES)) {
            self.perform(&Request::Download(address), &[], chunk)?;
        }
        Ok(())
    }

    fn tensor_map(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError> {
        // The emulator's encoder holds the map to the driver's rules, and says which one it breaks.
        map.encode().map_err(KernelError::Unsupported)?;
        let innermost_first = |sizes: &[usize]| Vec::from_iter(sizes.iter().rev().map(|&size| size as u64));
        let tiled = TiledMap {
            address: map.address,
            dtype: map.dtype.to_string(),
            shape: innermost_first(map.shape),
            strides: innermost_first(map.strides),
            box_shape: map.box_shape.iter().rev().map(|&size| size as u32).collect(),
            swizzle: map.swizzle,
        };
        let mut encoded = [0; 128];
        self.perform(&Request::EncodeMap(tiled), &[], &mut encoded)?;
        Ok(encoded)
    }

    fn launch(&mut self, launches: &[Launch]) -> Result<(), KernelError> {
        self.run(launches, Duration::ZERO, Request::Launch).map(drop)
    }

    fn time(&mut self, launches: &[Launch], clock: Clock, calls: u64) -> Result<Duration, KernelError> {
        let extra = TIME_FOR_A_CALL.saturating_mul(calls.try_into().unwrap_or(u32::MAX));
        match self.run(launches, extra, |launches| Request::Time { launches, clock, calls })? {
            Reply::Timed(elapsed) => Ok(elapsed),
            other => Err(unexpected(&other).into()),
        }
    }
}

/// A context that still holds buffers is closed, which frees them.
impl Drop for GpuDevice {
    fn drop(&mut self) {
        self.release_if_idle();
    }
}
