use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::build::portable;
use super::files::{Files, kernels_folder};
use super::{BuildOptions, build, stamp};

const SOURCE: (&str, &str) = ("scale.cu", "#include \"common.cuh\"\nfloat two = 2;\n");
const HEADER: (&str, &str) = ("common.cuh", "#pragma once\n");

/// A checkout with one kernel, freshly built, and its `kernels` folder.
fn checkout() -> (TempDir, PathBuf) {
    let root = tempfile::tempdir().unwrap();
    let kernels = root.path().join("kernels");
    fs::create_dir_all(kernels.join("cuda")).unwrap();
    fs::create_dir_all(kernels.join("ptx")).unwrap();
    fs::write(kernels.join("Cargo.toml"), "[package]\nname = \"dsconform-kernels\"\n").unwrap();
    for (name, text) in [SOURCE, HEADER] {
        fs::write(kernels.join("cuda").join(name), text).unwrap();
    }
    fs::write(kernels.join("ptx/scale.ptx"), stamp::apply("mul.f32\nret;\n", SOURCE, &[HEADER])).unwrap();
    (root, kernels)
}

fn problem(kernels: &Path) -> Option<String> {
    Files::read(kernels).and_then(Files::verified).err()
}

fn edit(path: PathBuf, from: &str, to: &str) {
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
}

#[test]
fn the_committed_ptx_is_fresh() {
    assert_eq!(Files::embedded().verified().err(), None);
    super::verify().unwrap();
}

#[test]
fn any_edit_makes_the_ptx_stale() {
    for (file, from, to, cause) in [
        ("cuda/scale.cu", "2", "3", "was built from other sources"),
        ("cuda/common.cuh", "once", "twice", "was built from other sources"),
        ("ptx/scale.ptx", "mul", "add", "was changed after it was built"),
        ("ptx/scale.ptx", "ret;\n", "", "was changed after it was built"),
    ] {
        let (_root, kernels) = checkout();
        assert_eq!(problem(&kernels), None);
        edit(kernels.join(file), from, to);
        let message = problem(&kernels).unwrap();
        assert!(message.contains(&format!("scale.ptx {cause}")), "{message}");
        assert!(message.contains("`dsconform ptx build`"), "{message}");
    }
}

#[test]
fn missing_files_are_never_fresh() {
    let (_root, kernels) = checkout();
    fs::write(kernels.join("cuda/new.cu"), "").unwrap();
    assert!(problem(&kernels).unwrap().contains("new.ptx is missing"));
    fs::remove_dir_all(kernels.join("ptx")).unwrap();
    assert!(problem(&kernels).unwrap().contains("scale.ptx is missing"));
    fs::remove_dir_all(kernels.join("cuda")).unwrap();
    assert!(problem(&kernels).unwrap().contains("has no .cu files"));
}

#[test]
fn line_endings_and_editor_files_change_nothing() {
    let (_root, kernels) = checkout();
    edit(kernels.join("cuda/scale.cu"), "\n", "\r\n");
    edit(kernels.join("cuda/common.cuh"), "#", "\u{feff}#");
    edit(kernels.join("ptx/scale.ptx"), "\n", "\r\n");
    fs::write(kernels.join("cuda/.#scale.cu"), "lock").unwrap();
    assert_eq!(problem(&kernels), None);
}

#[test]
fn a_checkout_is_found_from_any_depth_and_only_by_its_manifest() {
    let (root, kernels) = checkout();
    assert_eq!(kernels_folder(root.path()), Some(kernels.clone()));
    assert_eq!(kernels_folder(&kernels.join("cuda")), Some(kernels.clone()));
    edit(kernels.join("Cargo.toml"), "dsconform", "other");
    assert_ne!(kernels_folder(root.path()), Some(kernels));
}

#[test]
fn output_names_no_folder_of_the_machine() {
    let ptx = "\t// begin inline asm\n\tret;\n\n\t.file\t1 \"/home/a b/x.cu\"\n\t.file\t2 \"C:\\\\src\\\\y.cuh\", 7, 8\n";
    assert_eq!(
        portable(ptx),
        "\tret;\n\t.file\t1 \"kernels/cuda/x.cu\"\n\t.file\t2 \"kernels/cuda/y.cuh\"\n"
    );
}

#[test]
fn a_folder_without_nvrtc_is_named() {
    let (root, kernels) = checkout();
    let nvrtc = Some(root.path().to_owned());
    let error = build(&BuildOptions { nvrtc, kernels_dir: Some(kernels), check_only: false }).unwrap_err();
    assert!(error.to_string().starts_with(&format!("{} holds no ", root.path().display())), "{error}");
}

#[test]
fn the_assemblers_report_is_read_entry_by_entry() {
    let log = "ptxas info : (C7514) wgmma.mma_async instructions are serialized in the function 'slow'
ptxas info : Compiling entry function 'slow' for 'sm_90a'
    16 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads
ptxas info : Used 168 registers
ptxas info : Compiling entry function 'slow_not' for 'sm_90a'
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info : Used 40 registers, 128 bytes smem";
    let sass = "\n.text.slow_not:\n FFMA R0;\n.text.slow:\n HGMMA.64x64x16 R24;";
    let codes = super::assembler::parse("sm_90a", log, sass).unwrap();
    let figures = codes.iter().map(|code| (code.registers, code.local_bytes, code.is_serialized));
    assert_eq!(Vec::from_iter(figures), [(168, 16, true), (40, 0, false)]);
    assert_eq!(
        (codes[0].tensor_instructions.first(), codes[1].tensor_instructions.len()),
        (Some(&"HGMMA"), 0)
    );
    assert!(super::assembler::parse("sm_80", "nothing", "").is_err());
}

#[test]
fn a_users_source_is_compiled_for_its_gpu_or_else_the_nearest_before_it() {
    let chosen = [75, 80, 89, 90, 100].map(|gpu| super::foreign::architecture(&[80, 86, 89, 90], gpu));
    assert_eq!(
        chosen.each_ref().map(Option::as_deref),
        [None, Some("80"), Some("89"), Some("90a"), Some("90")]
    );
}
