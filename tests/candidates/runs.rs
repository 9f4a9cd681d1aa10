//! Runs of calls, shape-only tensors and thread counts, on calls of `layer/linear` whose results are whole numbers.

use std::path::Path;

use dsconform_candidates::{Conditions, Inputs, Kernel, Manifest, Outputs};
use dsconform_conformance::UserKernel;
use dsconform_emulator::{ChosenBlocks, Ends};
use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, DType, Tensor};
use tempfile::TempDir;

const OP: &str = "layer/linear";
const WIDTH: usize = 16;

/// Two rows of `x` times a matrix of ones, so that every output is `WIDTH * x`.
fn call(x: f64) -> Call {
    let mut call = Call::default();
    call.inputs.set("x", Tensor::from_fn(DType::F32, &[2, 1, WIDTH], |_| x));
    call.inputs.set("w", Tensor::from_fn(DType::F32, &[1, WIDTH, WIDTH], |_| 1.0));
    call.outputs.set("out", Tensor::poisoned(DType::F32, &[2, 1, WIDTH]));
    call
}

/// The same with its rows past 2^31 elements.
fn shape_only_call(x: f64) -> Call {
    let mut call = call(x);
    let rows = 1 << 27;
    for tensor in [call.inputs.get_mut("x").unwrap(), call.outputs.get_mut("out").unwrap()] {
        *tensor = tensor.behind_hollow(0, rows).unwrap();
    }
    ChosenBlocks::Ends(Ends { rows: rows as u64 + 2, tail: 2, step_limit: 100_000 }).ask(&mut call.settings);
    call
}

fn start(manifest: Manifest) -> UserKernel {
    UserKernel::start_all(&[manifest], Conditions::default()).unwrap().remove(0)
}

/// The candidate that `keys` name, beside the file `runs.py`.
fn written(keys: &str) -> (UserKernel, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("own.toml");
    std::fs::copy(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/candidates/runs.py"),
        path.with_file_name("runs.py"),
    )
    .unwrap();
    std::fs::write(&path, format!("op = '{OP}'\n{keys}")).unwrap();
    (start(Manifest::read(path).unwrap()), folder)
}

/// The last element of the output of `call`, divided by `WIDTH`, after the calls with the `earlier` values of `x`.
fn result(
    user_kernel: &UserKernel,
    earlier: &[f64],
    is_graph: bool,
    mut last: Call,
) -> Result<f64, KernelError> {
    user_kernel.kernel.follow(&Vec::from_iter(earlier.iter().map(|&x| call(x))), is_graph, &mut last)?;
    Ok(f64::from(*last.outputs["out"].elements::<f32>().last().unwrap()) / WIDTH as f64)
}

fn on_threads(threads: usize) -> Call {
    let mut call = call(1.0);
    call.settings.set("threads", threads);
    call
}

#[track_caller]
fn assert_unsupported(result: Result<f64, KernelError>, words: &str) {
    assert!(matches!(&result, Err(KernelError::Unsupported(why)) if why.contains(words)), "{result:?}");
}

#[test]
fn a_rust_kernel_runs_in_a_pool_of_the_threads_of_its_call() {
    struct CountsThreads;
    impl Kernel for CountsThreads {
        fn run(&mut self, _: &Inputs<'_>, outputs: &mut Outputs<'_>) -> anyhow::Result<()> {
            let [mut out] = outputs.tensors(["out"])?;
            out.fill(&[(WIDTH * rayon::current_num_threads()) as f64; 2 * WIDTH])
        }
    }
    assert_eq!(result(&start(Manifest::of(OP, CountsThreads)), &[], false, on_threads(37)).unwrap(), 37.0);
}

#[cfg(unix)]
#[test]
fn a_program_without_abilities_gets_a_new_process_or_no_case() {
    let program = |device: &str| {
        let ready =
            format!(r#"{{"type": "ready", "protocol": "dsconform-protocol-1", "device": "{device}"}}"#);
        let declines = r#"{\"type\": \"unsupported\", \"message\": \"threads: $OMP_NUM_THREADS.\"}"#;
        let script = format!(
            r#"read _; echo '@dsconform {ready}'; while read _; do echo "@dsconform {declines}"; done"#
        );
        written(&format!("command = ['sh', '-c', '''{script}''']"))
    };
    let (on_cpu, _folder) = program("cpu");
    assert_unsupported(result(&on_cpu, &[], false, on_threads(37)), "threads: 37.");
    assert_unsupported(result(&on_cpu, &[1.0], true, on_threads(3)), "threads: 3.");
    assert_unsupported(result(&on_cpu, &[], false, shape_only_call(1.0)), "`hollow`");
    let (on_gpu, _folder) = program("gpu");
    assert_unsupported(result(&on_gpu, &[1.0], true, call(1.0)), "`graphs`");
}

#[test]
#[ignore = "needs torch in DSCONFORM_PYTHON"]
fn python_keeps_its_tensors_and_its_plans_through_a_run() {
    let (cached, _folder) = written("python = 'runs.py:cached_by_object'");
    assert_eq!(result(&cached, &[], false, call(1.0)).unwrap(), 1.0);
    assert_eq!(result(&cached, &[], false, call(2.0)).unwrap(), 2.0);
    assert_eq!(result(&cached, &[3.0], false, call(4.0)).unwrap(), 3.0);

    // It gives 10 times the number that `prepare` read on the host, plus the tensor that it made.
    let (planned, _folder) = written("python = 'runs.py:planned'\nprepare = 'runs.py:plan'");
    assert_eq!(result(&planned, &[1.0, 2.0], false, call(3.0)).unwrap(), 33.0);
    assert_eq!(result(&planned, &[1.0, 2.0], true, call(3.0)).unwrap(), 13.0);
}

#[test]
#[ignore = "needs torch in DSCONFORM_PYTHON"]
fn python_takes_threads_and_shape_only_tensors() {
    let (counts, _folder) = written("python = 'runs.py:count_threads'");
    let own = result(&counts, &[], false, call(1.0)).unwrap();
    assert_eq!(result(&counts, &[], false, on_threads(37)).unwrap(), 37.0);
    assert_eq!(result(&counts, &[], false, call(1.0)).unwrap(), own);

    let (by_index, _folder) = written("python = 'runs.py:last_rows'");
    assert_eq!(result(&by_index, &[], false, shape_only_call(5.0)).unwrap(), 5.0);
    let (sweeps, _folder) = written("python = 'runs.py:cached_by_object'");
    assert_unsupported(result(&sweeps, &[], false, shape_only_call(5.0)), "whole tensor");
}

#[test]
#[ignore = "needs torch and Triton in DSCONFORM_PYTHON"]
fn triton_launches_are_replayed_and_reach_past_32_bits() {
    let (honest, _folder) = written("triton = 'runs.py:launched'");
    assert_eq!(result(&honest, &[1.0, 2.0], true, call(3.0)).unwrap(), 3.0);
    assert_eq!(result(&honest, &[], false, shape_only_call(5.0)).unwrap(), 5.0);

    let (reads, _folder) = written("triton = 'runs.py:scaled_by_a_host_read'");
    assert_eq!(result(&reads, &[2.0], false, call(3.0)).unwrap(), 9.0);
    assert_eq!(result(&reads, &[2.0], true, call(3.0)).unwrap(), 6.0);

    let (uploads, _folder) = written("triton = 'runs.py:scaled_by_an_upload'");
    assert_eq!(result(&uploads, &[1.0, 2.0], true, call(3.0)).unwrap(), 6.0);

    let (unjoined, _folder) = written("triton = 'runs.py:left_on_a_side_stream'");
    let raced = result(&unjoined, &[], false, call(3.0));
    assert!(matches!(&raced, Err(KernelError::Fault(fault)) if fault.contains("in no order")), "{raced:?}");

    let (narrow, _folder) = written("triton = 'runs.py:launched_with_32_bits'");
    assert_eq!(result(&narrow, &[], false, call(3.0)).unwrap(), 3.0);
    let wrapped = result(&narrow, &[], false, shape_only_call(5.0));
    assert!(
        matches!(&wrapped, Err(KernelError::Fault(fault)) if fault.contains("out-of-bounds")),
        "{wrapped:?}"
    );
}
