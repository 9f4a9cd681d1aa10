//! Embeds the CUDA sources and the PTX. It judges nothing: `ptx build` has to compile while the PTX is stale or gone.

use std::path::PathBuf;
use std::{env, fs};

use miniz_oxide::deflate::compress_to_vec;

fn main() {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo names the package's folder"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo names an output folder"));
    let mut rows = Vec::new();
    for folder in ["cuda", "ptx"] {
        println!("cargo::rerun-if-changed={folder}");
        for entry in fs::read_dir(root.join(folder)).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.starts_with('.') && [".cu", ".cuh", ".ptx"].iter().any(|ending| name.ends_with(ending)) {
                // The PTX is 12 MB of text, which deflates to a small fraction of that.
                let deflated =
                    compress_to_vec(&fs::read(entry.path()).expect("a listed file is readable"), 1);
                fs::write(out.join(&name), deflated).expect("the output folder is writable");
                rows.push(format!("({name:?}, include_bytes!(concat!(env!(\"OUT_DIR\"), \"/\", {name:?})))"));
            }
        }
    }
    rows.sort();
    fs::write(out.join("embedded.rs"), format!("&[{}]", rows.join(",\n")))
        .expect("the output folder is writable");
}
