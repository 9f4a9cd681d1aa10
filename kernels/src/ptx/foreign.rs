//! Compiles CUDA C++ that is not this project's.

use std::path::{Path, PathBuf};

use super::nvcc::Nvcc;
use super::nvrtc::{self, File, Nvrtc};
use super::wheel::Wheel;
use crate::KernelError;
use crate::device::ForeignPtx;

/// For `cuda_bf16.h` and its like.
const HEADERS: Wheel =
    Wheel { tool: "cuda-headers", package: "nvidia-cuda-runtime-cu12", version: nvrtc::VERSION, beside: &[] };
const ADVICE: &str = "set CUDA_HOME to a CUDA 12 or 13 toolkit";

const INTEGERS: &str = "#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t; typedef unsigned long long uintptr_t;
namespace std { using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::uint8_t;
using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t; using ::size_t; }
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295u";
const FLOATS: &str = "#pragma once
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f";
const MATH: &str = "#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define M_PI 3.141592653589793
#define M_LN2 0.6931471805599453
#define M_LOG2E 1.4426950408889634";
const DRIVER: &str = "#pragma once
#include <stdint.h>
typedef struct CUtensorMap_st { alignas(64) uint64_t opaque[16]; } CUtensorMap;";

/// NVRTC has no standard library, and the runtime's types are built into it. These stubs have what kernels usually need
/// of those headers.
const STUB_HEADERS: [File; 8] = [
    ("stdint.h", INTEGERS),
    ("cstdint", "#include <stdint.h>"),
    ("float.h", FLOATS),
    ("cfloat", "#include <float.h>"),
    ("math.h", MATH),
    ("cmath", "#include <math.h>"),
    ("cuda.h", DRIVER),
    ("cuda_runtime.h", "#include <stdint.h>\n#include <math.h>"),
];

/// NVRTC with CUDA's headers, and nvcc for the sources that need more.
pub struct ForeignCompiler {
    nvrtc: Nvrtc,
    /// The toolkit's. Without one, the pinned nvcc is installed when a source first needs it.
    nvcc: Option<Nvcc>,
    headers: PathBuf,
    /// Such as `90a`.
    architecture: String,
}

/// The GPU's own architecture, from Hopper on with the instructions that only it has. A compiler that is older than the
/// GPU returns its newest portable one.
pub(super) fn architecture(supported: &[u32], compute_capability: u32) -> Option<String> {
    let newest = supported.iter().copied().filter(|&own| own <= compute_capability).max()?;
    Some(format!("{newest}{}", if newest == compute_capability && newest >= 90 { "a" } else { "" }))
}

impl ForeignCompiler {
    /// Loads the NVRTC of the toolkit in `CUDA_HOME`, or without that variable the pinned one, which pip installs into
    /// the user's cache. It compiles for a GPU of `compute_capability`, such as 90.
    pub fn load(compute_capability: u32) -> Result<Self, KernelError> {
        let loaded = match std::env::var_os("CUDA_HOME").filter(|folder| !folder.is_empty()) {
            Some(toolkit) => Self::of_toolkit(toolkit.as_ref(), compute_capability).map_err(|cause| {
                format!("CUDA_HOME is unusable: {cause}. Set it to a CUDA 12 or 13 toolkit, or unset it")
            }),
            None => HEADERS.installed(ADVICE).and_then(|wheel| {
                let headers = wheel.join("nvidia/cuda_runtime/include");
                Self::new(Nvrtc::load_any(None, ADVICE)?, headers, compute_capability)
            }),
        };
        loaded.map_err(KernelError::Unavailable)
    }

    fn of_toolkit(toolkit: &Path, compute_capability: u32) -> Result<Self, String> {
        let nvrtc = Nvrtc::load_any(Some(toolkit), ADVICE)?;
        // conda keeps the headers under `targets` alone.
        let targets =
            toolkit.join("targets").read_dir().into_iter().flatten().flatten().map(|target| target.path());
        let mut folders =
            [toolkit.to_owned()].into_iter().chain(targets).map(|folder| folder.join("include"));
        let headers = folders.find(|folder| folder.join("cuda_bf16.h").is_file());
        let headers = headers.ok_or_else(|| format!("{} holds no include/cuda_bf16.h", toolkit.display()))?;
        Ok(Self { nvcc: Nvcc::of_toolkit(toolkit), ..Self::new(nvrtc, headers, compute_capability)? })
    }

    fn new(nvrtc: Nvrtc, headers: PathBuf, compute_capability: u32) -> Result<Self, String> {
        let architecture = architecture(&nvrtc.compute_capabilities()?, compute_capability)
            .ok_or_else(|| format!("NVRTC cannot compile for sm_{compute_capability}"))?;
        Ok(Self { nvrtc, nvcc: None, headers, architecture })
    }

    /// Compiles for `compute_capability` even if NVRTC is too old for it, and then with nvcc. An emulated GPU needs no
    /// driver that could read the result, and code for an older one may take other branches on `__CUDA_ARCH__`.
    pub fn for_exactly(self, compute_capability: u32) -> Self {
        let architecture =
            architecture(&[compute_capability], compute_capability).unwrap_or(self.architecture);
        Self { architecture, ..self }
    }

    /// What it compiles for, such as `sm_90a`.
    pub fn target(&self) -> String {
        format!("sm_{}", self.architecture)
    }

    /// The PTX of `source`, which is the text of the file `path`, and the name in it of each of `kernels`.
    pub fn compile(
        &self,
        (path, source): (&Path, &str),
        options: &[String],
        kernels: &[String],
    ) -> Result<(ForeignPtx, Vec<String>), KernelError> {
        let name = path.display().to_string();
        let failed = |log| KernelError::Unavailable(format!("{name} does not compile:\n{log}"));
        let folder = std::path::absolute(path.with_file_name("").join("."))
            .map_err(|error| failed(error.to_string()))?;
        let common =
            [format!("--gpu-architecture=compute_{}", self.architecture), format!("-I{}", folder.display())];
        let options = [options, &common].concat();
        let for_nvrtc = [
            "--generate-line-info".to_owned(),
            "--no-source-include".to_owned(),
            format!("-I{}", self.headers.display()),
            // CUDA 13 moved `cuda/std` and CUB here.
            format!("-I{}", self.headers.join("cccl").display()),
        ];
        let all = Vec::from_iter(options.iter().chain(&for_nvrtc).map(String::as_str));
        let names = Vec::from_iter(kernels.iter().map(String::as_str));
        let compiled = self.nvrtc.compile_with((&name, source), &STUB_HEADERS, &all, &names);
        let compiled = compiled.or_else(|log| {
            let compiled = match &self.nvcc {
                Some(nvcc) => nvcc.compile(path, &options, kernels),
                None if needs_nvcc(&log) => {
                    Nvcc::pinned(ADVICE).and_then(|nvcc| nvcc.compile(path, &options, kernels))
                }
                None => return Err(log),
            };
            compiled.map_err(|own| format!("{own}\nThat is from nvcc. NVRTC gave: {}", first_error(&log)))
        });
        let (ptx, entries) = compiled.map_err(failed)?;
        Ok((ForeignPtx::parse(&name, ptx)?, entries))
    }
}

/// Whether NVRTC lacked a header, a part of one or the architecture, or met host code. Any other mistake is not worth a download.
fn needs_nvcc(log: &str) -> bool {
    ["open source file", "JIT mode", "namespace \"std\" has no member", "--gpu-architecture"]
        .iter()
        .any(|words| log.contains(words))
}

fn first_error(log: &str) -> &str {
    log.lines().find(|line| line.contains("error")).unwrap_or(log)
}
