//! The pinned compiler: finding it and calling it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::{Library, Symbol};

use super::wheel::Wheel;

/// A file's name and its text.
pub(super) type File<'a> = (&'a str, &'a str);

/// An old release on purpose: its PTX 8.4 loads on every driver from CUDA 12.4 on.
pub(super) const VERSION: &str = "12.4.127";

/// How the source file `name` is compiled. Its ending says whether it is for Hopper alone.
pub(super) fn options(name: &str) -> [&'static str; 5] {
    let target = match name.ends_with("_sm90a.cu") {
        true => "--gpu-architecture=compute_90a",
        false => "--gpu-architecture=compute_80",
    };
    [
        target,
        "--std=c++17",
        "--device-as-default-execution-space",
        "--generate-line-info",
        "--no-source-include",
    ]
}

const WHEEL: Wheel =
    Wheel { tool: "nvrtc", package: "nvidia-cuda-nvrtc-cu12", version: VERSION, beside: &[] };
/// Of CUDA 12 and of CUDA 13.
const LIBRARIES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"]
} else {
    ["libnvrtc.so.12", "libnvrtc.so.13"]
};

/// The library in a folder of its own, a CUDA toolkit, or a folder that the wheel was installed in.
fn find_library(folder: &Path) -> Result<PathBuf, String> {
    let places = ["", "lib", "lib64", "bin", "bin/x64", "nvidia/cuda_nvrtc/lib", "nvidia/cuda_nvrtc/bin"];
    let mut paths = places.iter().flat_map(|place| LIBRARIES.map(|name| folder.join(place).join(name)));
    paths
        .find(|path| path.is_file())
        .ok_or_else(|| format!("{} holds no {}", folder.display(), LIBRARIES.join(" or ")))
}

/// The libraries of built-in functions beside `library`. NVRTC opens its own by name, which the loader resolves only if
/// it is on the search path or loaded already.
fn builtins_beside(library: &Path) -> Vec<PathBuf> {
    let siblings = library.with_file_name("").read_dir().into_iter().flatten().flatten();
    let is_builtins =
        |name: &str| name.starts_with("libnvrtc-builtins.so.") || name.starts_with("nvrtc-builtins64");
    siblings.filter(|file| is_builtins(&file.file_name().to_string_lossy())).map(|file| file.path()).collect()
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<CString>, String> {
    let strings = texts.into_iter().map(CString::new).collect::<Result<_, _>>();
    strings.map_err(|_| "a source holds a NUL byte; save it as UTF-8".to_owned())
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type TextSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Text = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type AddName = unsafe extern "C" fn(Program, *const c_char) -> c_int;
type LoweredName = unsafe extern "C" fn(Program, *const c_char, *mut *const c_char) -> c_int;
type Integers = unsafe extern "C" fn(*mut c_int) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// NVRTC, loaded.
pub(super) struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    path: PathBuf,
}

#[allow(unsafe_code)]
impl Nvrtc {
    /// Loads any release of CUDA 12 or 13 from `folder`, or else the pinned one from the cache. `advice` says how a user
    /// names a folder.
    pub fn load_any(folder: Option<&Path>, advice: &str) -> Result<Self, String> {
        let folder = folder.map_or_else(|| WHEEL.installed(advice), |folder| Ok(folder.to_owned()))?;
        let path = find_library(&folder)?;
        let load = |path: &PathBuf| {
            // SAFETY: loading runs the library's initialisers, and NVRTC's have no preconditions.
            unsafe { Library::new(path) }
                .map_err(|error| format!("cannot load {}: {error:?}", path.display()))
        };
        let _builtins = builtins_beside(&path).iter().flat_map(load).collect();
        Ok(Self { library: load(&path)?, _builtins, path })
    }

    /// The compute capabilities that it compiles for, such as 90.
    pub fn compute_capabilities(&self) -> Result<Vec<u32>, String> {
        let mut count = 0;
        // SAFETY: the function types are those of nvrtc.h, and the second writes as many integers as the first says.
        let capabilities = unsafe {
            self.function::<Integers>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut capabilities = vec![0; count as usize];
            self.function::<Integers>("nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
            capabilities
        };
        Ok(capabilities.into_iter().map(|capability| capability as u32).collect())
    }

    /// As [`Self::load_any`], but refuses any version but the pinned one.
    pub fn load(folder: Option<&Path>) -> Result<Self, String> {
        let nvrtc = Self::load_any(folder, "pass --nvrtc DIR")?;
        // `nvrtcVersion` leaves out the patch number, which only the output's banner gives.
        let banner = nvrtc.compile(("version.cu", "__global__ void version() {}"), &[])?;
        let version =
            banner.lines().find_map(|line| Some(line.split_once(", V")?.1.trim())).unwrap_or("unknown");
        if version != VERSION {
            return Err(format!(
                "{} is NVRTC {version}, but the PTX is pinned to {VERSION}",
                nvrtc.path.display()
            ));
        }
        Ok(nvrtc)
    }

    /// The PTX of one of our sources, or the compiler's messages with their files and lines.
    pub fn compile(&self, file: File, headers: &[File]) -> Result<String, String> {
        let compiled = self.compile_with(file, headers, &options(file.0), &[]);
        compiled
            .map(|(ptx, _)| ptx)
            .map_err(|log| format!("kernels/cuda/{} does not compile:\n{log}", file.0))
    }

    /// The PTX, and the name in it of each of `kernels`, which are C++ expressions such as `add<float>`.
    pub fn compile_with(
        &self,
        (name, source): File,
        headers: &[File],
        options: &[&str],
        kernels: &[&str],
    ) -> Result<(String, Vec<String>), String> {
        let main = c_strings([source, name])?;
        let header_names = c_strings(headers.iter().map(|header| header.0))?;
        let header_texts = c_strings(headers.iter().map(|header| header.1))?;
        let options = c_strings(options.iter().copied())?;
        let kernels = c_strings(kernels.iter().copied())?;
        // SAFETY: the function types are those of nvrtc.h. Each array has the length passed with it, and its
        // strings outlive the program, which is used only between its creation and its destruction.
        unsafe {
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<Destroy>("nvrtcDestroyProgram")?;
            let add_name = self.function::<AddName>("nvrtcAddNameExpression")?;
            let lowered_name = self.function::<LoweredName>("nvrtcGetLoweredName")?;
            let mut program = ptr::null_mut();
            let status = create(
                &mut program,
                main[0].as_ptr(),
                main[1].as_ptr(),
                headers.len() as c_int,
                pointers(&header_texts).as_ptr(),
                pointers(&header_names).as_ptr(),
            );
            if status != 0 {
                return Err(format!("NVRTC cannot take {name}: error {status}"));
            }
            kernels.iter().for_each(|kernel| _ = add_name(program, kernel.as_ptr()));
            let lowered = |kernel: &CString| {
                let mut name = ptr::null();
                let is_found = lowered_name(program, kernel.as_ptr(), &mut name) == 0;
                is_found
                    .then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
                    .ok_or_else(|| format!("there is no kernel {kernel:?}"))
            };
            let result = match compile(program, options.len() as c_int, pointers(&options).as_ptr()) {
                0 => self
                    .text(program, "nvrtcGetPTX")
                    .and_then(|ptx| Ok((ptx, kernels.iter().map(lowered).collect::<Result<_, _>>()?))),
                _ => self.text(program, "nvrtcGetProgramLog").and_then(|log| Err(log.trim_end().to_owned())),
            };
            destroy(&mut program);
            result
        }
    }

    /// # Safety
    /// `F` must be the type of the function called `name`.
    unsafe fn function<F>(&self, name: &str) -> Result<Symbol<'_, F>, String> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.get(name) }.map_err(|_| format!("{} lacks {name}", self.path.display()))
    }

    /// # Safety
    /// `program` must be alive, and `getter` one of NVRTC's text getters, which each have a `Size` twin.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String, String> {
        let mut size = 0;
        // SAFETY: the getter writes as many bytes as its twin announced.
        let bytes = unsafe {
            let sized = self.function::<TextSize>(&format!("{getter}Size"))?(program, &mut size) == 0;
            let mut bytes = vec![0; size];
            (sized && self.function::<Text>(getter)?(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
        };
        let bytes = bytes.ok_or_else(|| format!("{getter} failed"))?;
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned())
    }
}
