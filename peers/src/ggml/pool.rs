//! The one pool of threads that every graph runs on.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::owned::Owned;

/// An idle thread spins for this many times 2¹⁷ pauses, a few milliseconds, and then sleeps. That bridges the gap between
/// two timed calls. With ggml's default of 50, it would still be spinning while the next backend is timed.
const POLL: u32 = 1;

/// ggml's barriers spin, so graphs that ran at once would only slow each other.
static POOL: Mutex<Option<Pool>> = Mutex::new(None);

struct Pool {
    threads: i32,
    workers: Owned<sys::ggml_threadpool>,
}

// SAFETY: a pool is not bound to the thread that made it. Whichever thread computes a graph acts as its first worker.
unsafe impl Send for Pool {}

impl Pool {
    fn new(threads: i32) -> Result<Self> {
        // SAFETY: the parameters are only read during the call, and the pool is new.
        let workers = unsafe {
            let mut params = sys::ggml_threadpool_params_default(threads);
            params.poll = POLL;
            Owned::new(sys::ggml_threadpool_new(&mut params), sys::ggml_threadpool_free)?
        };
        Ok(Self { threads, workers })
    }
}

/// Gives `work` the sole use of a pool of `threads` threads, of which the caller is one.
pub(super) fn with_pool<T>(threads: i32, work: impl FnOnce(*mut sys::ggml_threadpool) -> T) -> Result<T> {
    let mut slot = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    let pool = slot.take().filter(|pool| pool.threads == threads).map_or_else(|| Pool::new(threads), Ok)?;
    Ok(work(slot.insert(pool).workers.raw()))
}
