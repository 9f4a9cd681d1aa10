//! The emulator's speed on one core, with its sanitizers, on compiled kernels of the test corpus.
//!
//! An element is a warp instruction, or a tensor-core multiply-add. The time is the core's, for whole launches.

#![allow(missing_docs, reason = "criterion's macros define undocumented functions")]

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpu_time::ThreadTime;
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use dsconform_emulator::{Counters, LaunchFile, Options};
use dsconform_tensor::{DType, Generator, TensorFile};
use serde_json::{Value, json};

/// M, N and K of the GEMMs. The corpus's own are too small to reach a steady state.
const PRODUCT: [usize; 3] = [128, 128, 1024];

struct Work {
    name: &'static str,
    launch: LaunchFile,
    inputs: TensorFile,
}

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/corpus").join(name)
}

fn as_it_stands(name: &'static str) -> Work {
    let launch = LaunchFile::read(&folder(name).join("launch.json")).unwrap();
    Work { name, launch, inputs: TensorFile::read(&folder(name).join("inputs.safetensors")).unwrap() }
}

/// A `matmul`, whose blocks each compute `tile`, at the size `PRODUCT`.
fn enlarged(name: &'static str, dtype: DType, tile: [usize; 2]) -> Work {
    let [m, n, k] = PRODUCT;
    let mut json: Value =
        serde_json::from_slice(&fs::read(folder(name).join("launch.json")).unwrap()).unwrap();
    json["ptx"] = json!(folder(name).join("kernel.ptx"));
    json["grid"] = json!([m / tile[0], n / tile[1]]);
    json["args"][2]["shape"] = json!([m, n]);
    for (index, size) in PRODUCT.into_iter().enumerate() {
        json["args"][3 + index] = json!({"i32": size});
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json.to_string()).unwrap();
    let mut inputs = TensorFile::default();
    let mut random = Generator::new(0, name);
    for (factor, side) in [("a", m), ("b", n)] {
        inputs.tensors.insert(factor.into(), random.tensor(dtype, &[side * k], 0.0, 1.0));
    }
    Work { name, launch: LaunchFile::read(file.path()).unwrap(), inputs }
}

fn measure(criterion: &mut Criterion, unit: &str, works: &[Work], count: fn(&Counters) -> u64) {
    let core = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let mut group = criterion.benchmark_group(unit);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    for Work { name, launch, inputs } in works {
        let run = || {
            let start = ThreadTime::now();
            let outcome = launch.run(inputs, Options::default()).unwrap();
            assert_eq!((outcome.fault, outcome.hazards.failure()), (None, None));
            (start.elapsed(), outcome.counters)
        };
        group.throughput(Throughput::Elements(count(&core.install(run).1)));
        group.bench_function(*name, |bencher| {
            bencher.iter_custom(|launches| core.install(|| (0..launches).map(|_| run().0).sum()));
        });
    }
    group.finish();
}

fn speed(criterion: &mut Criterion) {
    let ordinary =
        ["t80_softmax", "t80_layer_norm", "t80_top_k", "t80_sort", "cu80_collatz"].map(as_it_stands);
    let ordinary =
        Vec::from_iter(ordinary.into_iter().chain([enlarged("t80_fma_f32", DType::F32, [16, 16])]));
    measure(criterion, "warp_instructions", &ordinary, |counters| counters.warp_instructions);
    let products = [
        enlarged("t80_mma_bf16_transposed", DType::BF16, [64, 32]),
        enlarged("t90_wgmma_bf16_transposed128", DType::BF16, [64, 128]),
    ];
    measure(criterion, "multiply_adds", &products, |counters| counters.tensor_core_flops / 2);
}

criterion_group!(benches, speed);
criterion_main!(benches);
