//! The GPU's host code against a mock driver. It shows that the calls fit together, and nothing about a card.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::{env, thread};

use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::KERNELS;
use dsconform_kernels::device::{Clock, Device, GpuDevice, Reading};
use dsconform_tensor::{Call, DType, Tensor};

/// Set in the child process that finds the mock ahead of any real driver.
const INSIDE: &str = "DSCONFORM_MOCK_DRIVER";
const GUARD: usize = 8;

/// An `hc/head` call that needs more than the default 48 KiB of shared memory.
fn head_call() -> Call {
    let hidden = 8192;
    let mut call = Call::default();
    call.inputs.set("streams", Tensor::zeros(DType::BF16, &[1, 4, hidden]).padded(0, GUARD));
    call.inputs.set("projection", Tensor::zeros(DType::F32, &[4, 4 * hidden]));
    call.inputs.set("base", Tensor::zeros(DType::F32, &[4]));
    call.inputs.set("alpha", Tensor::zeros(DType::F32, &[1]));
    call.outputs.set("out", Tensor::poisoned(DType::BF16, &[1, hidden]));
    call.settings.set("norm_epsilon", 1e-6);
    call.settings.set("hc_epsilon", 1e-6);
    call
}

fn drive(mut device: GpuDevice) {
    let head = KERNELS.iter().find(|kernel| kernel.op == "hc/head").unwrap();
    assert_eq!(device.name(), "Mock");
    assert_eq!(device.properties().multiprocessors, 108);
    device.allocate("empty", 0).unwrap();
    // A kernel takes 3 µs, and an event 2. Neither clock counts the flush, and a graph cancels the event.
    let mut prepared = head.prepare(&mut device, &head_call()).unwrap();
    let mut microseconds = |clock, calls| (prepared.time(clock, calls).unwrap().as_secs_f64() * 1e6).round();
    assert_eq!([microseconds(Clock::Events, 10), microseconds(Clock::Graph, 100)], [50.0, 300.0]);
    drop(prepared);
    let monitor = device.monitor().unwrap();
    assert_eq!((device.cuda_version(), monitor.driver_release().as_deref()), ("CUDA 12.4", Some("550.54")));
    assert_eq!(monitor.read(), Some(Reading { megahertz: 1200, is_throttled: true }));

    let mut call = head_call();
    head.run(&mut device, &mut call).unwrap();
    let stray_write = &call.inputs["streams"].storage()[2 * GUARD - 2..2 * GUARD];
    assert_eq!(stray_write, [Tensor::POISON, 0], "an input's guard band comes back");

    let fault = head.run(&mut device, &mut call);
    assert!(matches!(&fault, Err(KernelError::Fault(text)) if text.contains("ILLEGAL_ADDRESS")), "{fault:?}");
    let next = head.run(&mut device, &mut head_call());
    assert!(matches!(next, Err(KernelError::Unavailable(_))), "the next case is not blamed: {next:?}");
}

#[test]
fn a_call_makes_the_round_trip_through_the_driver() {
    if env::var_os(INSIDE).is_some() {
        let device = GpuDevice::open().unwrap();
        return thread::spawn(move || drive(device)).join().unwrap();
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args([
        "--edition=2024",
        "--crate-type=cdylib",
        "--cap-lints=allow",
        "tests/gpu_driver/mock.rs",
        "-o",
    ]);
    assert!(rustc.arg(folder.path().join("libcuda.so")).status().unwrap().success());

    for name in ["libnvidia-ml.so", "libnvidia-ml.so.1"] {
        std::os::unix::fs::symlink("libcuda.so", folder.path().join(name)).unwrap();
    }

    let mut again = Command::new(env::current_exe().unwrap());
    let output = again.env(INSIDE, "1").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
