//! The entry points, with the signatures of NVIDIA's headers. Trailing arguments that are not needed are left out, and
//! the driver's and the runtime's forms of a call share one body where they agree.
#![allow(unsafe_code, unused_unsafe, clippy::too_many_arguments)]

mod calls;
mod control;
mod launches;
mod memory;
mod modules;
mod nvml;
mod queries;
mod streams;
mod tensor_maps;

use std::ffi::{c_char, c_int};

use crate::error::{Code, Error, NOT_SUPPORTED};
use calls::{EntryPoint, finish, text};

/// The function for one of NVIDIA's names, or null.
#[unsafe(no_mangle)]
unsafe extern "C" fn dsconform_entry_point(name: *const c_char, release: c_int) -> EntryPoint {
    // SAFETY: a stand-in passes its own name.
    let name = unsafe { text(name) };
    // A default stream for each thread counts as the legacy one, and later versions of a call only add arguments at the end.
    let name = name.trim_end_matches("_ptsz").trim_end_matches("_ptds");
    let plain =
        name.rsplit_once("_v").filter(|(_, version)| version.parse::<u8>().is_ok()).map(|(plain, _)| plain);
    let tables = [
        launches::find,
        memory::find,
        modules::find,
        nvml::find,
        queries::find,
        streams::find,
        tensor_maps::find,
    ];
    let find = |name| {
        queries::find_special(name, release)
            .or_else(|| modules::find_special(name))
            .or_else(|| tables.iter().find_map(|find| find(name)))
    };
    find(name).or_else(|| find(plain?)).unwrap_or(std::ptr::null())
}

/// Answers a call that has no entry point.
#[unsafe(no_mangle)]
unsafe extern "C" fn dsconform_lacks(name: *const c_char) -> Code {
    // SAFETY: a stand-in passes its own name.
    let name = unsafe { text(name) };
    let caller = calls::caller();
    let message = match name.as_str() {
        // The compilers look for a driver's cache, and do without one.
        "cuGetExportTable" if ["libnvrtc", "libnvJitLink"].iter().any(|own| caller.starts_with(own)) => {
            return NOT_SUPPORTED;
        }
        "cuGetExportTable" => format!(
            "{caller} has NVIDIA's runtime linked in statically, so it cannot use the emulated GPU. If it is yours, link it with \
             `-cudart shared`, as nvcc does under `dsconform emulate`"
        ),
        _ => format!("the emulated GPU lacks `{name}`, which {caller} called"),
    };
    finish(name.starts_with("cuda"), || Err(Error::Gap(message)))
}
