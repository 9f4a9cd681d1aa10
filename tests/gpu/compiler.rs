//! Users' CUDA kernels on a GPU.

use super::helpers::{through_tensor_maps, write_candidate};
use super::{Machine, assert_says, mock};

/// Writes the starter of `hc/post` in CUDA.
fn with_starter(machine: Machine) -> Machine {
    assert_eq!(machine.run(&["new", "hc/post", "--language", "cuda"]).code, 0);
    machine
}

const CHECK: [&str; 4] = ["check", "hc/post/narrow.bf16", "--candidate", "hc_post_cuda.toml"];

#[test]
fn a_users_ptx_runs_on_the_gpu() {
    let machine = Machine::new();
    let launch = include_str!("../candidates/add_norm_launch.toml");
    let ptx = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/add_norm.ptx");
    std::fs::write(machine.path("own.toml"), format!("op = 'fp16/add_norm'\ncuda = '{ptx}'\n{launch}"))
        .unwrap();
    let run = machine.run(&["check", "v2-lite.bf16", "--candidate", "own.toml"]);
    assert_eq!(run.code, 0, "{}", run.json);
    assert_says(&run.json["notes"], "Mock");
}

#[test]
fn the_driver_encodes_a_users_tensor_maps() {
    let machine = Machine::new();
    for (swizzle, code) in [("swizzle = 64, ", 0), ("swizzle = 0, ", 1)] {
        write_candidate(machine.folder.path(), &through_tensor_maps().replace("swizzle = 64, ", swizzle));
        let run =
            machine.run(&["check", "strided-odd-width.bf16", "--candidate", "own.toml", "--no-diagnosis"]);
        assert_eq!(run.code, code, "{}", run.json);
        assert_says(&run.json["notes"], "Mock");
    }
}

#[test]
fn a_toolkit_that_is_unusable_is_an_error() {
    for device in ["gpu", "emulator"] {
        let machine = with_starter(Machine::new().with("CUDA_HOME", "no-toolkit"));
        let run = machine.run(&[&CHECK[..], &["--device", device]].concat());
        assert_eq!(run.code, 2);
        assert_says(
            &run.json["error"],
            "CUDA_HOME is unusable: no-toolkit holds no libnvrtc.so.12 or libnvrtc.so.13",
        );
    }
}

#[test]
#[ignore = "needs NVRTC, which pip installs"]
fn a_source_is_compiled_for_the_gpu_that_runs_it() {
    for (card, target) in [("h100", "module sm_90a"), ("a100", "module sm_80")] {
        let machine = with_starter(Machine::new().with(mock::CARD, card));
        let run = machine.run(&CHECK);
        assert_eq!((run.code, machine.logged(target)), (0, 1), "{}", run.json);
    }
}
