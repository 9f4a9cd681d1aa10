//! What a manifest can declare of its launches: memory in place, alignment, tensor maps and waivers.

use super::common::{Run, dsconform_in};
use super::helpers::{ADD_NORM, through_tensor_maps, write_candidate};
use super::{assert_says, cases};

const STRIDED: &str = "strided-odd-width.bf16";

fn check(tables: &str, filter: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    write_candidate(folder.path(), tables);
    let arguments = ["check", filter, "--candidate", "own.toml", "--device", "emulator", "--no-diagnosis"];
    dsconform_in(folder.path(), &arguments)
}

#[track_caller]
fn assert_ends(run: &Run, code: i32, words: &str) {
    assert_eq!(run.code, code, "{}", run.json);
    assert_says(&run.json, words);
}

/// `launches` with a scale of `x` that is 3% off.
fn faulty(launches: &str) -> String {
    launches.replace("'x_scale'", "'1.03 * x_scale'")
}

#[test]
fn an_output_in_place_shares_the_memory_of_its_input() {
    let declared = |launches: &str| {
        format!("conventions.in_place = {{ out = 'x', residual_out = 'residual' }}\n{launches}")
    };
    let in_place = ADD_NORM.replace("'out", "'x").replace("'residual_out", "'residual");
    for filter in [STRIDED, "add_norm/after-other-values.bf16"] {
        assert_ends(&check(&declared(&in_place), filter), 0, "writes `out` over `x` and");
    }
    assert_ends(&check(&in_place, STRIDED), 1, "input `residual` was changed");
    assert_ends(&check(&declared(&faulty(&in_place)), STRIDED), 1, "expected");
    // A second launch reads what the first has overwritten.
    assert_eq!(check(&ADD_NORM.repeat(2), STRIDED).code, 0);
    assert_ends(&check(&declared(&ADD_NORM.repeat(2)), STRIDED), 1, "expected");
    let too_wide = in_place.replace("'hidden' }", "'hidden + 8' }").replace("'weight'", "'x'");
    assert_ends(&check(&declared(&too_wide.replace("'tokens'", "1")), STRIDED), 1, "outside its rows");
    let reversed = format!("conventions.in_place.x = 'out'\n{ADD_NORM}");
    assert_ends(&check(&reversed, STRIDED), 2, "OUTPUT");
}

#[test]
fn tensors_and_their_strided_rows_get_the_alignment_that_is_declared() {
    let needs = |name| {
        format!(
            "[[launch]]\nentry = 'needs_256'\ngrid = 1\nblock = 1\nargs = ['{name}', '2 * {name}.strides[0]']\n"
        )
    };
    let launches = needs("x") + &needs("out") + ADD_NORM;
    let declared =
        |bytes: u32, launches: &str| check(&format!("conventions.alignment = {bytes}\n{launches}"), STRIDED);
    assert_ends(&check(&launches, STRIDED), 1, "trap");
    assert_ends(&declared(256, &launches), 0, "aligned to 256 bytes");
    assert_ends(&declared(256, &faulty(&launches)), 1, "expected");
    assert_ends(&declared(100, &launches), 2, "`alignment` is 16, 32");
}

#[test]
fn tensor_maps_are_passed_as_parameters_and_in_structures() {
    let launches = through_tensor_maps();
    assert_eq!(cases(&check(&launches, STRIDED))[0]["verdict"], "pass");
    assert_ends(&check(&launches.replace("swizzle = 64, ", "swizzle = 0, "), STRIDED), 1, "expected");
    for (correct, broken, words) in [
        ("swizzle = 64, ", "swizzle = 48, ", "swizzle must be one of"),
        ("swizzle = 64, ", "swizle = 64, ", "the nearest is `swizzle`"),
        ("swizzle = 64, ", "strides = [1, 'tokens'], ", "the last is 1"),
        ("'staged', dtype = 'T',", "'staged',", "needs a `dtype`"),
        ("tensor = 'x'", "tensor = 'y'", "there is no name `y`"),
    ] {
        assert_ends(&check(&launches.replace(correct, broken), STRIDED), 2, words);
    }
}

#[test]
fn a_hazard_fails_beside_the_verdict_on_the_values_unless_it_is_waived() {
    let unfenced = "[workspaces]\nspare = { dtype = 'u8', shape = 16 }\n[[launch]]\nentry = 'unfenced'\ngrid = 1\nblock = 1\nargs = ['spare']\n";
    let launches = format!("{unfenced}{ADD_NORM}");
    let waived = |line: u32, launches: &str| {
        let waiver = format!(
            "{{ hazard = 'missing-proxy-fence', at = 'helpers.cu:{line}', reason = 'Nothing reads it.' }}"
        );
        check(&format!("conventions.waivers = [{waiver}]\n{launches}"), STRIDED)
    };
    assert_ends(&check(&launches, STRIDED), 1, "`missing-proxy-fence`)\\nIts values are right");
    assert_ends(&check(&faulty(&launches), STRIDED), 1, "`missing-proxy-fence`)\\nIts values are wrong too");
    let run = waived(7, &launches);
    assert_ends(&run, 0, "at helpers.cu:7 occurred, and is waived: Nothing reads it.");
    assert_says(&run.json["notes"], "`exit-during-store`");
    assert_ends(&waived(8, &launches), 1, "helpers.cu:8 matched nothing");
    assert_ends(&waived(7, &faulty(&launches)), 1, "expected");
}

#[test]
#[ignore = "needs g++, and nvcc and CUTLASS, which pip installs"]
fn a_source_may_use_the_standard_library_and_cutlass() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| dsconform_in(folder.path(), arguments);
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    assert_eq!(run(&["new", "hc/post", "--language", "cuda"]).code, 0);
    let source = std::fs::read_to_string(folder.path().join("hc_post_cuda.cu")).unwrap();
    write("hc_post_cuda.cu", &format!("#include <own.h>\n{}", source.replace("= threadIdx.x", "= first()")));
    let manifest = std::fs::read_to_string(folder.path().join("hc_post_cuda.toml")).unwrap();
    write("hc_post_cuda.toml", &format!("options = '-Iinclude'\n{manifest}"));
    std::fs::create_dir(folder.path().join("include")).unwrap();
    // Only a header changes, so a cache that looked at the source alone would pass both.
    for (least, code) in [(0, 0), (1, 1)] {
        let first = format!(
            "__device__ unsigned first() {{ return std::max(threadIdx.x, {least}u * cutlass::NumThreadsPerQuad); }}"
        );
        write("include/own.h", &format!("#include <algorithm>\n#include <cutlass/cutlass.h>\n{first}\n"));
        let run = run(&[
            "check",
            "hc/post/narrow.bf16",
            "--candidate",
            "hc_post_cuda.toml",
            "--device",
            "emulator",
        ]);
        assert_eq!(run.code, code, "{}", run.json);
    }
}
