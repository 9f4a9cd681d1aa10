//! The CUDA sources and their PTX, from a checkout or from the binary.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use dsconform_tensor::decode_text;
use miniz_oxide::inflate::decompress_to_vec;

use super::nvrtc::File;
use super::stamp;

/// Names and deflated texts, listed by the build script.
const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// The `.cu`, `.cuh` and `.ptx` files of one `kernels` folder.
pub(super) struct Files {
    /// Where they came from, for messages.
    origin: String,
    texts: BTreeMap<String, String>,
}

/// The `kernels` folder of the checkout that holds `path`.
pub(super) fn kernels_folder(path: &Path) -> Option<PathBuf> {
    let ours = concat!("name = \"", env!("CARGO_PKG_NAME"), "\"");
    let is_ours = |folder: &PathBuf| {
        fs::read_to_string(folder.join("Cargo.toml")).is_ok_and(|manifest| manifest.contains(ours))
    };
    path.ancestors().map(|ancestor| ancestor.join("kernels")).find(is_ours)
}

/// The `kernels` folders of the checkouts that hold the working directory and the running binary.
pub(super) fn checkouts() -> Vec<PathBuf> {
    let places = [env::current_dir(), env::current_exe()];
    let mut folders: Vec<_> = places.iter().flatten().filter_map(|place| kernels_folder(place)).collect();
    folders.dedup();
    folders
}

impl Files {
    pub fn embedded() -> Self {
        let inflated = |bytes| decompress_to_vec(bytes).expect("the build script deflated it");
        let texts = EMBEDDED
            .iter()
            .map(|&(name, bytes)| (name.to_owned(), decode_text(&inflated(bytes)).0))
            .collect();
        Self { origin: "this binary".to_owned(), texts }
    }

    pub fn read(kernels: &Path) -> Result<Self, String> {
        let mut texts = BTreeMap::new();
        for (folder, endings) in [("cuda", &[".cu", ".cuh"][..]), ("ptx", &[".ptx"])] {
            let folder = kernels.join(folder);
            let unreadable = |path: &Path, error| format!("cannot read {}: {error}", path.display());
            let entries = match fs::read_dir(&folder) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries.map_err(|error| unreadable(&folder, error))?,
            };
            for entry in entries {
                let entry = entry.map_err(|error| unreadable(&folder, error))?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if !name.starts_with('.') && endings.iter().any(|ending| name.ends_with(ending)) {
                    let bytes = fs::read(entry.path()).map_err(|error| unreadable(&entry.path(), error))?;
                    texts.insert(name, decode_text(&bytes).0);
                }
            }
        }
        let files = Self { origin: kernels.display().to_string(), texts };
        if files.sources().next().is_none() {
            return Err(format!("{} has no .cu files", kernels.join("cuda").display()));
        }
        Ok(files)
    }

    fn ending_in(&self, ending: &'static str) -> impl Iterator<Item = File<'_>> {
        let files = self.texts.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        files.filter(move |(name, _)| name.ends_with(ending))
    }

    /// Each module's name, and its `.cu` file.
    pub fn sources(&self) -> impl Iterator<Item = (&str, File<'_>)> {
        self.ending_in(".cu").map(|file| (&file.0[..file.0.len() - ".cu".len()], file))
    }

    /// Every source is compiled, and hashed, with all of them.
    pub fn headers(&self) -> Vec<File<'_>> {
        self.ending_in(".cuh").collect()
    }

    pub fn ptx(&self, module: &str) -> Option<&str> {
        self.texts.get(&format!("{module}.ptx")).map(String::as_str)
    }

    /// These files, if every source's PTX is fresh.
    pub fn verified(self) -> Result<Self, String> {
        let headers = self.headers();
        let problems: Vec<_> = self
            .sources()
            .filter_map(|(module, source)| {
                let problem =
                    self.ptx(module).map_or(Err("is missing"), |ptx| stamp::check(ptx, source, &headers));
                problem.err().map(|problem| format!("{module}.ptx {problem}"))
            })
            .collect();
        if problems.is_empty() {
            return Ok(self);
        }
        Err(format!("stale PTX in {}: {}. Run `dsconform ptx build`", self.origin, problems.join("; ")))
    }
}
