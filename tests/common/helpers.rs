//! `add_norm.ptx` with more kernels, as a user's candidate.

use std::path::Path;

pub const ADD_NORM: &str = include_str!("../candidates/add_norm_launch.toml");

/// Writes `own.toml`, which ends in `tables`, and its PTX.
pub fn write_candidate(folder: &Path, tables: &str) {
    let ptx = include_str!("../../kernels/ptx/add_norm.ptx").replace("sm_80", "sm_90a");
    std::fs::write(folder.join("own.ptx"), ptx + include_str!("../candidates/helpers.ptx")).unwrap();
    std::fs::write(folder.join("own.toml"), format!("op = 'fp16/add_norm'\ncuda = 'own.ptx'\n{tables}"))
        .unwrap();
}

/// Launches that pass `x` through two tensor maps and a workspace.
pub fn through_tensor_maps() -> String {
    let staged = ADD_NORM.replace("'x'", "{ u64 = 'staged' }").replace("'x.strides[0]'", "'hidden'");
    format!("{}{staged}", include_str!("../candidates/copy_box.toml"))
}
