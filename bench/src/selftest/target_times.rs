//! The times to beat. `docs/kernels.md` has the same table, and says where each comes from.

/// A benchmark, and its microseconds on an H100 and on an H200.
const TARGETS: [(&str, f64, f64); 10] = [
    ("mla/decode/v3-decode-batch-128-context-8192.bf16", 515.0, 486.0),
    ("mla/decode/v2-lite-decode-batch-128-context-8192.bf16", 409.0, 286.0),
    ("mla/decode/v3-decode-batch-1-context-4096.bf16", 20.9, 20.8),
    ("hc/pre/v4-pro-prefill-8192-tokens.bf16", 250.0, 250.0),
    ("hc/pre/v4-pro-1-token.bf16", 8.4, 8.2),
    ("hc/post/v4-pro-prefill-8192-tokens.bf16", 362.0, 256.0),
    ("hc/post/v4-pro-1-token.bf16", 4.1, 3.9),
    ("routing/topk/v3-decode-32-tokens.fp32", 4.0, 4.0),
    ("indexer/topk/v3.2-32-rows-context-32768.fp32", 4.0, 4.0),
    ("moe/matmul/v3-8-experts-4096-rows.bf16", 1480.0, 1480.0),
];

pub(super) fn has_target(case: &str) -> bool {
    TARGETS.iter().any(|target| target.0 == case)
}

/// The target of `case` on the GPU called `gpu`. Other GPUs than these two have none.
pub(super) fn target_seconds(case: &str, gpu: &str) -> Option<f64> {
    let &(_, h100, h200) = TARGETS.iter().find(|target| target.0 == case)?;
    let on_this = [("H100", h100), ("H200", h200)].into_iter().find(|(name, _)| gpu.contains(name));
    on_this.map(|(_, microseconds)| microseconds * 1e-6)
}

#[cfg(test)]
mod tests {
    use dsconform_conformance::OPS;

    use super::*;

    #[test]
    fn each_target_is_a_benchmark_and_is_in_the_manual() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/kernels.md")).unwrap();
        let cases = Vec::from_iter(OPS.iter().flat_map(|op| [op.benchmarks(), op.gpu_benchmarks()].concat()));
        for (name, h100, h200) in TARGETS {
            assert!(cases.iter().any(|case| case.name == name), "there is no benchmark {name}");
            assert!(manual.contains(&format!("| `{name}` | {h100} | {h200} |")), "{name}");
        }
    }

    #[test]
    fn a_target_belongs_to_its_gpu() {
        let on = |gpu| target_seconds(TARGETS[1].0, gpu).map(|seconds| (seconds * 1e6).round());
        assert_eq!(
            ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA A100"].map(on),
            [Some(409.0), Some(286.0), None]
        );
    }
}
