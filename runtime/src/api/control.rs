//! What dsconform's Python package asks of the runtime. A request and its answer are JSON.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::path::PathBuf;

use dsconform_emulator::Touched;
use serde::Deserialize;
use serde_json::{Value, json};

use super::calls::text;
use crate::device::{Device, Watcher, device, report};
use crate::installation::install;
use crate::redirect::{alias_target, names, redirect};
use crate::stream_order::Queue;
use crate::strided::Strided;
use crate::submission::{enter, leave, note, wait_for};
use crate::{Event, Settings, Summary, read_waivers};

/// Some of the tensors that an operator has used.
#[derive(Deserialize)]
struct Part {
    read: Vec<Strided>,
    written: Vec<Strided>,
    /// False if indices chose among their elements.
    is_exact: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    /// Answers with the environment's variables.
    Install {
        folder: PathBuf,
        library: PathBuf,
        settings: Settings,
    },
    Configure {
        settings: Settings,
    },
    /// Answers with every name that the stand-ins have.
    Names,
    /// Answers with where a function jumps to at once, or null.
    AliasTarget {
        address: usize,
    },
    /// Answers whether it could.
    Redirect {
        from: usize,
        to: usize,
    },
    Confine {
        label: String,
        start: u64,
        size: usize,
    },
    /// Answers with the label of the allocation, or null.
    Label {
        address: u64,
    },
    /// Answers with the start and the size of what kernels may touch of an allocation, or null.
    Locate {
        label: String,
    },
    /// Answers with the waivers of a file.
    Waivers {
        path: PathBuf,
    },
    Gap {
        message: String,
    },
    /// Comes before one of torch's operators runs on the CPU.
    Enter,
    /// That operator has run. Without a stream, it did so in a host function.
    Operator {
        stream: Option<usize>,
        name: String,
        parts: Vec<Part>,
        /// Whether the host then waits for the stream.
        waits: bool,
    },
    /// Comes last. Answers whether the GPU may still be using pinned or managed memory.
    Leave,
    /// Answers with how often the host has waited for the GPU.
    Waits,
    /// Answers with the summary of a journal's lines, and its `text`.
    Summarize {
        lines: String,
    },
}

fn answer(request: &str) -> Result<Value, Box<dyn std::error::Error>> {
    match serde_json::from_str(request)? {
        Request::Install { folder, library, settings } => {
            return Ok(json!(install(&folder, &library, &settings)?));
        }
        Request::Configure { settings } => device().settings = settings,
        Request::Names => return Ok(json!(Vec::from_iter(names()))),
        // SAFETY: the package passes a function that it has looked up.
        Request::AliasTarget { address } => return Ok(json!(unsafe { alias_target(address) })),
        // SAFETY: it passes two of the same name, before it lets the program use either.
        Request::Redirect { from, to } => return Ok(json!(unsafe { redirect(from, to) })),
        Request::Confine { label, start, size } => {
            let Device { allocations, emulator, .. } = &mut *device();
            allocations
                .confine(emulator, &label, start, size)
                .or(Err(format!("`{label}` is not on the GPU")))?;
        }
        Request::Label { address } => {
            return Ok(json!(device().allocations.find(address).map(|(_, own)| &own.label)));
        }
        Request::Locate { label } => return Ok(json!(device().allocations.locate(&label))),
        Request::Waivers { path } => return Ok(json!(read_waivers(&path)?)),
        Request::Gap { message } => report(&Event::Gap { message }),
        Request::Enter => enter(),
        Request::Operator { stream, name, parts, waits } => {
            let queue = stream.map(Queue::of).or(device().host_function_of).ok_or("no stream is running")?;
            for Part { read, written, mut is_exact } in parts {
                let mut touched = Touched::default();
                read.iter().for_each(|tensor| is_exact &= tensor.add_to(&mut touched.read));
                written.iter().for_each(|tensor| is_exact &= tensor.add_to(&mut touched.written));
                note(queue, &name, is_exact, touched);
            }
            if waits {
                let clock = device().order.now(queue);
                wait_for(&clock);
            }
        }
        Request::Leave => return Ok(json!(leave())),
        Request::Waits => return Ok(json!(device().order.waits)),
        Request::Summarize { lines } => {
            let summary = Summary::read(lines.as_bytes(), &device().settings.waivers)?;
            let mut object = json!(summary);
            object["text"] = json!(summary.to_string());
            return Ok(object);
        }
    }
    Ok(Value::Null)
}

/// The answer, `{"value": …}` or `{"error": …}`, lasts until the thread's next request.
#[unsafe(no_mangle)]
unsafe extern "C" fn dsconform_ask(request: *const c_char) -> *const c_char {
    thread_local!(static ANSWER: RefCell<CString> = RefCell::default());
    // SAFETY: the package passes a C string.
    let answer = match answer(&unsafe { text(request) }) {
        Ok(value) => json!({"value": value}),
        Err(error) => json!({"error": error.to_string()}),
    };
    ANSWER.set(CString::new(answer.to_string()).expect("JSON has no NUL"));
    ANSWER.with_borrow(|answer| answer.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn dsconform_watch(watcher: Option<Watcher>) {
    device().watcher = watcher;
}
