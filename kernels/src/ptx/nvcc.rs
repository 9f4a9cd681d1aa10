//! Compiles with nvcc what NVRTC cannot: sources that use the C++ standard library, CUTLASS or host code.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsconform_tensor::Scratch;

use super::stamp::digest;
use super::wheel::{Wheel, cache_folder};

/// The oldest nvcc on PyPI, since a driver loads only PTX that is no newer than itself.
const TOOLKIT: Wheel = Wheel {
    tool: "nvcc",
    package: "nvidia-cuda-nvcc",
    version: "13.0.88",
    beside: &[
        "nvidia-nvvm==13.0.88",
        "nvidia-cuda-crt==13.0.88",
        "nvidia-cuda-runtime==13.0.96",
        "nvidia-cuda-cccl==13.0.85",
    ],
};

/// Headers that are installed only for a source that includes one, and that finds no copy of its own.
struct Library {
    /// What the headers' names start with.
    prefixes: &'static [&'static str],
    wheel: Wheel,
    folders: &'static [&'static str],
}

const LIBRARIES: [Library; 3] = [
    Library {
        prefixes: &["cutlass/", "cute/"],
        wheel: Wheel { tool: "cutlass", package: "nvidia-cutlass", version: "4.2.0.0", beside: &[] },
        folders: &["cutlass_library/source/include", "cutlass_library/source/tools/util/include"],
    },
    Library {
        prefixes: &["cublas"],
        wheel: Wheel { tool: "cublas", package: "nvidia-cublas", version: "13.1.1.3", beside: &[] },
        folders: &["nvidia/cu13/include"],
    },
    Library {
        prefixes: &["curand"],
        wheel: Wheel { tool: "curand", package: "nvidia-curand", version: "10.4.0.35", beside: &[] },
        folders: &["nvidia/cu13/include"],
    },
];
const DEFAULTS: [&str; 3] = ["-std=c++17", "--expt-relaxed-constexpr", "--generate-line-info"];
/// The file that includes the user's, and the start of the names of its variables.
const WRAPPER: &str = "dsconform_kernels.cu";
const POINTER: &str = "dsconform_kernel_";

/// The program of a CUDA toolkit.
pub(super) struct Nvcc(PathBuf);

impl Nvcc {
    pub fn of_toolkit(toolkit: &Path) -> Option<Self> {
        let program = toolkit.join("bin/nvcc").with_extension(std::env::consts::EXE_EXTENSION);
        std::path::absolute(program).ok().filter(|program| program.is_file()).map(Self)
    }

    /// The pinned one, which pip installs into the user's cache.
    pub fn pinned(advice: &str) -> Result<Self, String> {
        let toolkit = TOOLKIT.installed(advice)?.join("nvidia/cu13");
        Self::of_toolkit(&toolkit).ok_or_else(|| format!("{} holds no bin/nvcc", toolkit.display()))
    }

    /// The PTX of the file `path`, and the name in it of each of `kernels`, which are C++ expressions such as
    /// `add<float>`. It runs in another folder, so paths in `options` must be absolute.
    pub fn compile(
        &self,
        path: &Path,
        options: &[String],
        kernels: &[String],
    ) -> Result<(String, Vec<String>), String> {
        let failed = |error: std::io::Error| format!("cannot prepare a folder for nvcc: {error}");
        let cache = cache_folder("compiled kernels", "run `nvcc --ptx` yourself")?.join("ptx");
        let folder = fs::create_dir_all(&cache).and_then(|()| Scratch::within(&cache)).map_err(failed)?;
        let folder = folder.path();
        let source = std::path::absolute(path).map_err(failed)?;
        fs::write(folder.join(WRAPPER), wrapper(&source, kernels)).map_err(failed)?;

        let mut options =
            Vec::from_iter(DEFAULTS.map(str::to_owned).into_iter().chain(options.iter().cloned()));
        let expanded = self.preprocess(folder, &mut options)?;
        // The preprocessed text has every header, with its path and its lines, so no edit finds a stale entry.
        let version = self.run(folder, &[], &["--version"])?;
        let key = digest([&version, &expanded].into_iter().chain(&options).map(String::as_str));
        let cached = cache.join(key).with_extension("ptx");
        if !cached.is_file() {
            self.run(folder, &options, &["-ptx", WRAPPER, "-o", "new.ptx"])?;
            // A file that is saved during a long compilation must not be kept under its old content's name.
            if self.run(folder, &options, &["-E", WRAPPER])? != expanded {
                return Err("it was changed while nvcc compiled it".to_owned());
            }
            fs::rename(folder.join("new.ptx"), &cached).map_err(failed)?;
        }
        let ptx = fs::read(&cached).map_err(|error| format!("{}: {error}", cached.display()))?;
        without_pointers(&String::from_utf8_lossy(&ptx), kernels)
    }

    /// The wrapper with all that it includes. The folders of any [`LIBRARIES`] that it needs are added to `options`.
    fn preprocess(&self, folder: &Path, options: &mut Vec<String>) -> Result<String, String> {
        let mut untried = Vec::from_iter(&LIBRARIES);
        loop {
            let log = match self.run(folder, options, &["-E", WRAPPER]) {
                Ok(expanded) => return Ok(expanded),
                Err(log) => log,
            };
            let Some(index) = untried.iter().position(|library| library.is_missing_in(&log)) else {
                return Err(log);
            };
            let library = untried.swap_remove(index);
            let root = library.wheel.installed("name its `include` folder with -I in `options`")?;
            options.extend(library.folders.iter().map(|own| format!("-I{}", root.join(own).display())));
        }
    }

    /// Its output, or its messages.
    fn run(&self, folder: &Path, options: &[String], job: &[&str]) -> Result<String, String> {
        let output =
            Command::new(&self.0).current_dir(folder).env("LC_ALL", "C").args(options).args(job).output();
        let output = output.map_err(|error| format!("cannot start {}: {error}", self.0.display()))?;
        let [text, log] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        match output.status.success() {
            true => Ok(text),
            false if log.contains("host compiler") => {
                Err(format!("{}\nnvcc needs g++ on the path", log.trim_end()))
            }
            false => Err(log.trim_end().to_owned()),
        }
    }
}

/// A variable that points to a kernel instantiates it, and its initialiser in the PTX is the kernel's mangled name.
fn wrapper(source: &Path, kernels: &[String]) -> String {
    let pointer = |(index, kernel)| {
        format!("extern \"C\" {{ __device__ void* {POINTER}{index} = (void*)&{kernel}; }}\n")
    };
    format!("#include \"{}\"\n", source.display())
        + &String::from_iter(kernels.iter().enumerate().map(pointer))
}

/// `ptx` without the variables of the [`wrapper`], and the names that they held.
fn without_pointers(ptx: &str, kernels: &[String]) -> Result<(String, Vec<String>), String> {
    let (pointers, rest): (Vec<_>, Vec<_>) = ptx.lines().partition(|line| line.contains(POINTER));
    let mangled = |(index, kernel): (usize, &String)| {
        let name = pointers.iter().find_map(|line| line.split_once(&format!("{POINTER}{index} = ")));
        let (_, name) = name.ok_or_else(|| format!("there is no kernel `{kernel}`"))?;
        Ok(name.trim_end_matches(';').to_owned())
    };
    Ok((rest.join("\n"), kernels.iter().enumerate().map(mangled).collect::<Result<_, String>>()?))
}

impl Library {
    /// Whether the preprocessor stopped at one of its headers. GCC and Clang differ only in the quotes.
    fn is_missing_in(&self, log: &str) -> bool {
        let header = log.split_once("fatal error: ").map_or("", |(_, rest)| rest.trim_start_matches('\''));
        self.prefixes.iter().any(|prefix| header.starts_with(prefix))
    }
}
