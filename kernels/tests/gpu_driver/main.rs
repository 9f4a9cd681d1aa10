//! The GPU's host code against a mock driver, in a program that has no worker processes. `tests/gpu/` has the command.
#![cfg(target_os = "linux")]

mod layouts;

use std::process::Command;
use std::{env, thread};

use dsconform_kernels::KernelError;
use dsconform_kernels::cuda::KERNELS;
use dsconform_kernels::device::{Clock, Device, EmulatedDevice, GpuDevice, Reading};
use dsconform_mock_driver as mock;
use dsconform_tensor::{Call, DType, Generator, Tensor};

const GUARD: usize = 8;

/// An `hc/head` call, which is two launches.
fn head_call(dtype: DType) -> Call {
    let hidden = 8192;
    let mut call = Call::default();
    let streams = Generator::new(0, "streams").tensor(dtype, &[1, 4, hidden], 0.0, 1.0);
    call.inputs.set("streams", streams.padded(0, GUARD));
    call.inputs.set("projection", Tensor::zeros(DType::F32, &[4, 4 * hidden]));
    call.inputs.set("base", Tensor::zeros(DType::F32, &[4]));
    call.inputs.set("alpha", Tensor::zeros(DType::F32, &[1]));
    call.outputs.set("out", Tensor::poisoned(dtype, &[1, hidden]).padded(0, GUARD));
    call.settings.set("norm_epsilon", 1e-6);
    call.settings.set("hc_epsilon", 1e-6);
    call
}

fn copies_larger_than_a_chunk_arrive_whole(device: &mut GpuDevice) {
    let sent = Vec::from_iter((0..(17 << 20) + 5).map(|index| (index % 251) as u8));
    let buffer = device.allocate("long", sent.len() + 1).unwrap();
    let mut back = vec![0; sent.len() + 1];
    device.upload(buffer, &sent).unwrap();
    device.download(buffer, &mut back).unwrap();
    device.free(buffer).unwrap();
    assert!(back.split_last() == Some((&Tensor::POISON, &sent)));
}

fn drive(mut device: GpuDevice) {
    let head = KERNELS.iter().find(|kernel| kernel.op == "hc/head").unwrap();
    assert_eq!((device.name().as_str(), device.compute_capability()), ("Mock", 90));
    assert!(!GpuDevice::is_isolated());
    let empty = device.allocate("empty", 0).unwrap();
    device.free(empty).unwrap();
    copies_larger_than_a_chunk_arrive_whole(&mut device);
    let too_much = mock::MAX_BUFFER_BYTES + 1;
    assert!(matches!(device.allocate_zeroed("hollow", too_much), Err(KernelError::Unsupported(_))));
    assert!(matches!(device.allocate("solid", too_much), Err(KernelError::Unavailable(_))));

    // A kernel takes 3 µs, and an event 2. Neither clock counts the flush, and a graph cancels the event.
    let mut prepared = head.prepare(&mut device, &head_call(DType::BF16)).unwrap();
    let mut microseconds = |clock, calls| (prepared.time(clock, calls).unwrap().as_secs_f64() * 1e6).round();
    assert_eq!([microseconds(Clock::Events, 10), microseconds(Clock::Graph, 100)], [80.0, 600.0]);
    drop(prepared);
    let monitor = device.monitor().unwrap();
    assert_eq!((device.cuda_version(), monitor.driver_release().as_deref()), ("CUDA 12.4", Some("550.54")));
    assert_eq!(monitor.read(), Some(Reading { megahertz: 1200, is_throttled: true }));

    let [mut through_driver, mut direct] = [DType::BF16; 2].map(head_call);
    head.run(&mut device, &mut through_driver).unwrap();
    head.run(&mut EmulatedDevice::new(None, 0), &mut direct).unwrap();
    let mut pairs = through_driver.outputs["out"].to_f64().into_iter().zip(direct.outputs["out"].to_f64());
    assert!(pairs.all(|(a, b)| (a - b).abs() <= b.abs() / 128.0 + 1e-5));

    let fault = head.run(&mut device, &mut head_call(DType::F16));
    assert!(matches!(&fault, Err(KernelError::Fault(text)) if text.contains("ILLEGAL_ADDRESS")), "{fault:?}");
    let next = head.run(&mut device, &mut head_call(DType::BF16));
    assert!(matches!(next, Err(KernelError::Unavailable(_))), "the next case is not blamed: {next:?}");
}

#[test]
fn a_call_makes_the_round_trip_through_the_driver() {
    // The test starts itself again, to find the mock ahead of any real driver.
    if env::var_os(mock::MISBEHAVE).is_some() {
        let device = GpuDevice::open().unwrap();
        return thread::spawn(move || drive(device)).join().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    mock::install(folder.path()).unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.arg("round_trip").env(mock::MISBEHAVE, "fault:hc_head_fp16").env("LD_LIBRARY_PATH", folder.path());
    let output = again.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
