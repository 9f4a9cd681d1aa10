//! Slow but correct edits of a real kernel, against the counter gate.

use std::fs;
use std::path::Path;

use crate::{Run, regressed};

/// As `dsconform_in`, but with the user's cache, where the compilers are.
pub fn run(folder: &Path, arguments: &[&str]) -> Run {
    let output = assert_cmd::cargo::cargo_bin_cmd!()
        .current_dir(folder)
        .args(arguments)
        .arg("--json")
        .output()
        .unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    Run { code: output.status.code().unwrap(), json, stderr: stderr.into_owned() }
}

/// Counts `add_norm.cu` into `out`, in a checkout that holds nothing else, after replacing these texts.
fn count(folder: &Path, out: &str, edits: &[(&str, &str)]) {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
    let kernels = folder.join("kernels");
    fs::create_dir_all(kernels.join("cuda")).unwrap();
    for name in ["Cargo.toml", "cuda/add_norm.cu", "cuda/common.cuh"] {
        let text = fs::read_to_string(own.join(name)).unwrap();
        fs::write(kernels.join(name), edits.iter().fold(text, |text, (old, new)| text.replace(old, new)))
            .unwrap();
    }
    for arguments in [
        &["ptx", "build"][..],
        &["check", "fp16/add_norm", "--backend", "emulator"],
        &["bench", "add_norm", "--backend", "emulator", "-o", out],
    ] {
        let run = run(folder, arguments);
        assert_eq!(run.code, 0, "{arguments:?}: {}", run.stderr);
    }
}

#[test]
#[ignore = "installs NVRTC and ptxas with pip"]
fn an_uncoalesced_load_a_bank_conflict_and_a_spill_each_fail() {
    let folder = tempfile::tempdir().unwrap();
    count(folder.path(), "old", &[]);
    let against_old = |edits: &[(&str, &str)]| {
        count(folder.path(), "new", edits);
        run(folder.path(), &["bench", "compare", "old/report.json", "new/report.json"])
    };
    assert_eq!(against_old(&[("// All loads", "// Only a comment. All loads")]).code, 0);

    let strided = [("(pass * blockDim.x + threadIdx.x) * N", "(threadIdx.x * PASSES + pass) * N")];
    let one_bank = [
        ("s_warp_sums[WARP]", "s_warp_sums[WARP * WARP]"),
        ("s_warp_sums[threadIdx.x / WARP]", "s_warp_sums[threadIdx.x / WARP * WARP]"),
        ("s_warp_sums[lane]", "s_warp_sums[lane * WARP]"),
    ];
    let rolled = [("#pragma unroll\n    for (int pass", "#pragma unroll 1\n    for (int pass")];
    for (edits, figure) in
        [(&strided[..], "sectors_read"), (&one_bank, "bank_conflicts"), (&rolled, "local_bytes")]
    {
        let run = against_old(edits);
        assert!(run.code == 1 && regressed(&run).contains(&figure), "{figure}: {}", run.json);
    }
}
