//! A pool of open CUDA contexts, each with the modules that it has loaded.
//!
//! A device borrows one while it has buffers, so a fault costs no other device anything. Cases that run one after
//! another all get the same context.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::driver::{self, Driver};
use super::protocol::{Cause, Context, Description, Failure, Reply, Request};
use crate::device::Code;

/// The timeout of every request but a launch. It is ample for a cold start of the driver, or for compiling the largest
/// module.
pub(super) const HOST_TIMEOUT: Duration = Duration::from_secs(600);

/// Whether this program's `main` serves as a worker when it is asked to.
static HAS_WORKERS: AtomicBool = AtomicBool::new(false);

/// Runs the GPU worker, if this process was started as one, and returns its result.
///
/// A `main` that calls this first has all its GPU work done in child processes, where a kernel that hangs or faults
/// costs one case. Otherwise the work is done in the program's own process, and such a kernel ends its use of the GPU.
pub fn serve_gpu_if_asked() -> Option<std::io::Result<()>> {
    HAS_WORKERS.store(true, Ordering::Relaxed);
    #[cfg(unix)]
    return super::worker::serve_if_asked();
    #[cfg(not(unix))]
    None
}

pub(super) fn is_isolated() -> bool {
    cfg!(unix) && HAS_WORKERS.load(Ordering::Relaxed)
}

fn idle() -> MutexGuard<'static, Vec<Session>> {
    static IDLE: Mutex<Vec<Session>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn new_context() -> Result<Box<dyn Context>, Failure> {
    driver::require_library()?;
    #[cfg(unix)]
    if is_isolated() {
        return Ok(Box::new(super::worker::Worker::start()?));
    }
    Ok(Box::new(Driver::open()?))
}

pub(super) fn unexpected(reply: &Reply) -> Failure {
    Failure::fatal(Cause::Other, format!("the GPU's process answered another request: {reply:?}"))
}

pub(super) struct Session {
    pub context: Box<dyn Context>,
    pub description: Description,
    /// Keyed by the address of their text, which stays unique because the `Code` is kept alive. PTX that does not
    /// compile is not tried twice.
    modules: BTreeMap<usize, (Code, Result<usize, Failure>)>,
}

impl Session {
    /// Takes the most recently used session from the pool, or opens one if all are in use.
    pub fn borrow() -> Result<Self, Failure> {
        if let Some(session) = idle().pop() {
            return Ok(session);
        }
        let mut context = new_context()?;
        match context.perform(&Request::Describe, &[], &mut [], HOST_TIMEOUT)? {
            Reply::Described(description) => Ok(Self { context, description, modules: BTreeMap::new() }),
            other => Err(unexpected(&other)),
        }
    }

    /// Returns the session to the pool. It must hold no buffers.
    pub fn release(self) {
        idle().push(self);
    }

    /// The index of `code`, whose PTX is `text`, among the context's modules. It is loaded on first use.
    pub fn module(&mut self, code: &Code, text: &str) -> Result<usize, Failure> {
        if let Some((_, known)) = self.modules.get(&text.as_ptr().addr()) {
            return known.clone();
        }
        let loaded = match self.context.perform(&Request::Load, text.as_bytes(), &mut [], HOST_TIMEOUT) {
            Ok(Reply::Loaded(module)) => Ok(module),
            Ok(other) => Err(unexpected(&other)),
            Err(failure) => Err(Failure { message: format!("{code}: {}", failure.message), ..failure }),
        };
        if !loaded.as_ref().is_err_and(|failure| failure.cause == Cause::OutOfMemory) {
            self.modules.insert(text.as_ptr().addr(), (code.clone(), loaded.clone()));
        }
        loaded
    }
}
