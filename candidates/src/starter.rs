//! Working candidates to start from.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};
use include_dir::{Dir, include_dir};
use itertools::Itertools;

use crate::manifest::FORMAT;

/// A source is named after its operation, with `_` for `/`. A `.toml` beside it has the rest of its manifest.
static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates");

/// What a candidate is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    /// Plain PyTorch.
    Python,
    /// A Triton kernel and its wrapper.
    Triton,
    /// CUDA C++.
    Cuda,
}

impl Language {
    /// Its key in a manifest.
    fn name(self) -> &'static str {
        ["python", "triton", "cuda"][self as usize]
    }

    /// How the names of its sources end.
    fn ending(self) -> &'static str {
        [".py", "_triton.py", "_cuda.cu"][self as usize]
    }
}

impl FromStr for Language {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = [Self::Python, Self::Triton, Self::Cuda].into_iter();
        all.find(|own| own.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| format!("there is no `{text}`; the languages are python, triton and cuda"))
    }
}

/// The name and the text of a manifest for `op`, and then of its source.
pub fn starter_files(op: &str, language: Language) -> Result<[(String, String); 2]> {
    let file = op.replace('/', "_") + language.ending();
    let key = language.name();
    let text = |file: &str| TEMPLATES.get_file(file)?.contents_utf8();
    let Some(source) = text(&file) else {
        let stems =
            TEMPLATES.files().filter_map(|file| file.path().to_str()?.strip_suffix(language.ending()));
        let ops = stems.map(|stem| stem.replacen('_', "/", 1)).join(", ");
        bail!("there is no {key} starter for {op}, only for {ops}; every operation has python");
    };
    let name = Path::new(&file).with_extension("toml").display().to_string();
    let function = if language == Language::Cuda { "" } else { ":run" };
    let rest = text(&name).unwrap_or(HINTS);
    let manifest = format!("format = \"{FORMAT}\"\nop = \"{op}\"\n{key} = \"{file}{function}\"\n{rest}");
    Ok([(name, manifest), (file, source.to_owned())])
}

const HINTS: &str = "
# The calls that your kernel takes. Others are skipped, and never count as a pass.
# supports = [\"dtype == 'bf16'\", \"not strided\"]

# The values of your function's parameters, where it has other names than `dsconform list` shows.
# [kwargs]
# my_parameter = \"name_in_the_list\"

# How it legitimately differs from the contract that `dsconform list` shows.
# [conventions]
# rounds = \"all\"
";
