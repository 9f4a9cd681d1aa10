//! The folder of stand-ins, and the environment that makes a program use them.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::Settings;
use crate::journal::JOURNAL_VARIABLE;

const LIBRARY: &str = "libdsconform_runtime.so";
/// Names the runtime's library.
pub const LIBRARY_VARIABLE: &str = "DSCONFORM_RUNTIME";

macro_rules! built {
    ($name:literal) => {
        ($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

/// In the order of their loading, so a lookup without a version finds CUDA 13's runtime.
const STAND_INS: [(&str, &[u8]); 5] = [
    built!("libcuda.so.1"),
    built!("libcudart.so.13"),
    built!("libcudart.so.12"),
    built!("libnvidia-ml.so.1"),
    built!("libdsconform_cublas.so"),
];
/// The names that linkers, and some programs, look for.
const LINKS: [(&str, &str); 3] = [
    ("libcuda.so", "libcuda.so.1"),
    ("libcudart.so", "libcudart.so.13"),
    ("libnvidia-ml.so", "libnvidia-ml.so.1"),
];

/// The runtime's library: the one that the environment names, or else where Cargo or pip puts it for this program.
pub fn find_library() -> Option<PathBuf> {
    let program = env::current_exe().ok();
    let beside = program
        .iter()
        .flat_map(|own| ["deps", ".", "../lib"].map(|folder| own.with_file_name(folder).join(LIBRARY)));
    env::var_os(LIBRARY_VARIABLE)
        .map(PathBuf::from)
        .into_iter()
        .chain(beside)
        .find_map(|path| path.canonicalize().ok())
}

/// Fills the empty `folder` with the stand-ins for `library`, and with an empty `journal`. Returns the variables that a
/// process needs in order to use them.
pub fn install(
    folder: &Path,
    library: &Path,
    settings: &Settings,
) -> io::Result<BTreeMap<&'static str, String>> {
    let text = |path: &Path| {
        let plain = path.to_str().filter(|text| !text.contains([':', ' ']));
        let refusal =
            || format!("the loader cannot take the path {}; set TMPDIR to a plainer one", path.display());
        plain.map(str::to_owned).ok_or_else(|| io::Error::other(refusal()))
    };
    symlink(library, folder.join(LIBRARY))?;
    STAND_INS.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))?;
    LINKS.iter().try_for_each(|(name, target)| symlink(target, folder.join(name)))?;
    fs::write(folder.join("sitecustomize.py"), include_str!("../stand_ins/sitecustomize.py"))?;
    fs::write(folder.join("journal"), "")?;

    let folder = text(folder)?;
    let lists = [
        ("LD_PRELOAD", STAND_INS.map(|(name, _)| format!("{folder}/{name}")).join(":"), ":"),
        ("LD_LIBRARY_PATH", folder.clone(), ":"),
        ("LIBRARY_PATH", folder.clone(), ":"),
        ("PYTHONPATH", folder.clone(), ":"),
        (JOURNAL_VARIABLE, format!("{folder}/journal"), ":"),
        // A cubin with line information keeps its PTX. A runtime that is linked statically cannot be replaced.
        ("NVCC_APPEND_FLAGS", "-lineinfo -cudart shared".into(), " "),
    ];
    let mut variables = BTreeMap::from(lists.map(|(name, first, separator)| {
        let rest = env::var(name).ok().filter(|rest| !rest.is_empty());
        (name, rest.map_or_else(|| first.clone(), |rest| format!("{first}{separator}{rest}")))
    }));
    variables.extend([
        (Settings::VARIABLE, serde_json::to_string(settings)?),
        (LIBRARY_VARIABLE, format!("{folder}/{LIBRARY}")),
        ("DSCONFORM_STAND_INS", folder.clone()),
        ("TRITON_LIBCUDA_PATH", folder),
        ("TRITON_DISABLE_LINE_INFO", "0".into()),
        ("CUTE_DSL_LINEINFO", "1".into()),
        // Each tensor then has an allocation of its own, whose bounds the emulator checks.
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1".into()),
    ]);
    Ok(variables)
}
