//! Compiles CUDA C++ that is not this project's.

use std::path::{Path, PathBuf};

use super::files::File;
use super::nvrtc::{self, Nvrtc};
use super::wheel::Wheel;
use crate::KernelError;
use crate::device::{Card, ForeignPtx};

/// For `cuda_bf16.h` and its like.
const HEADERS: Wheel =
    Wheel { tool: "cuda-headers", package: "nvidia-cuda-runtime-cu12", version: nvrtc::VERSION };
const ADVICE: &str = "set CUDA_HOME to a CUDA 12 toolkit";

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

/// NVRTC has no standard library, and the runtime's types are built into it. This is what kernels usually want of them.
const STAND_INS: [File; 8] = [
    ("stdint.h", INTEGERS),
    ("cstdint", "#include <stdint.h>"),
    ("float.h", FLOATS),
    ("cfloat", "#include <float.h>"),
    ("math.h", MATH),
    ("cmath", "#include <math.h>"),
    ("cuda.h", "#include <stdint.h>"),
    ("cuda_runtime.h", "#include <stdint.h>\n#include <math.h>"),
];

/// NVRTC with CUDA's headers.
pub struct ForeignCompiler {
    nvrtc: Nvrtc,
    headers: PathBuf,
}

impl ForeignCompiler {
    /// That of the CUDA 12 toolkit in `CUDA_HOME`, or else the pinned one, which pip installs into the user's cache.
    pub fn load() -> Result<Self, KernelError> {
        let toolkit = std::env::var_os("CUDA_HOME").map(PathBuf::from);
        let toolkit = toolkit.filter(|folder| nvrtc::find_library(folder).is_some());
        let load = || {
            let headers = match &toolkit {
                Some(folder) => folder.join("include"),
                None => HEADERS.installed(ADVICE)?.join("nvidia/cuda_runtime/include"),
            };
            Ok(Self { nvrtc: Nvrtc::load_any(toolkit.as_deref(), ADVICE)?, headers })
        };
        load().map_err(KernelError::Unavailable)
    }

    /// The PTX for `card` of `source`, which is the text of the file `path`, and the name in it of each of `kernels`.
    pub fn compile(
        &self,
        (path, source): (&Path, &str),
        card: Card,
        options: &[String],
        kernels: &[String],
    ) -> Result<(ForeignPtx, Vec<String>), KernelError> {
        let name = path.display().to_string();
        let defaults = [
            format!("--gpu-architecture=compute_{}", if card == Card::H100 { "90a" } else { "80" }),
            "--generate-line-info".to_owned(),
            "--no-source-include".to_owned(),
            format!("-I{}", path.with_file_name("").join(".").display()),
            format!("-I{}", self.headers.display()),
        ];
        let options = Vec::from_iter(options.iter().chain(&defaults).map(String::as_str));
        let kernels = Vec::from_iter(kernels.iter().map(String::as_str));
        let compiled = self.nvrtc.compile_with((&name, source), &STAND_INS, &options, &kernels);
        let (ptx, entries) =
            compiled.map_err(|log| KernelError::Unavailable(format!("{name} does not compile:\n{log}")))?;
        Ok((ForeignPtx::parse(&name, ptx)?, entries))
    }
}
