//! Edits of a user's kernel that move no more bytes, held to the gate on estimates.

use std::path::Path;

use crate::slow_edits::run;
use crate::{Run, regressed};

const FILES: [(&str, &str); 2] = [
    ("pipelined_post.cu", include_str!("fixtures/pipelined_post.cu")),
    ("pipelined_post.toml", include_str!("fixtures/pipelined_post.toml")),
];
/// The profiled case, and one benchmark.
const CASES: &str = r"v4-pro\.|v4-flash-prefill";

/// A name, and the texts that it replaces in either file.
type Edit = (&'static str, &'static [(&'static str, &'static str)]);

const SHARE: &str = "const int first = blockIdx.x * share, end = min(tokens, first + share);";
const SUM: &str = "norm_factor[token] = 1.0f / sqrtf(sum / (STREAMS * hidden) + epsilon);";

const SLOW: [Edit; 10] = [
    ("one stage", &[("STAGES = 4", "STAGES = 1")]),
    ("a wait for every copy", &[(r#""n"(STAGES - 1)"#, r#""n"(0)"#)]),
    ("shared memory for one block an SM", &[("4 * 5 * 16 * 32", "200 * 1024")]),
    ("a quarter of the SMs", &[("min(tokens, 256)", "min(tokens, 32)")]),
    ("one warp on each SM", &[("min(tokens, 256)", "min(tokens, 128)")]),
    ("sums in float64", &[("float even = 0", "double even = 0"), ("low(inputs[input].pairs[i])", "double(low(inputs[input].pairs[i]))")]),
    (
        "a first block with a tenth of the tokens",
        &[(
            SHARE,
            "const int own = tokens / 10;
             const int first = blockIdx.x ? own + blockIdx.x * share : 0, end = min(tokens, own + (int(blockIdx.x) + 1) * share);",
        )],
    ),
    (
        "a share that is rounded up to sixteen tokens",
        &[("(tokens + gridDim.x - 1) / gridDim.x", "((tokens + gridDim.x - 1) / gridDim.x + 15) / 16 * 16")],
    ),
    (
        "a serial tail: a root by 400 steps of Newton's method",
        &[(
            SUM,
            "const float mean = sum / (STREAMS * hidden) + epsilon;
             float root = mean + 1;
             for (int step = 0; step < 400; ++step) root = 0.5f * (root + mean / root);
             norm_factor[token] = 1.0f / root;",
        )],
    ),
    ("a fence after each store", &[("vector] = mixed;", "vector] = mixed; __threadfence();")]),
];

const HARMLESS: [Edit; 10] = [
    ("a comment", &[("struct alignas", "// Eight channels.\n\nstruct alignas")]),
    ("another name", &[("void post(", "void mix("), (r#"entry = "post""#, r#"entry = "mix""#)]),
    ("restricted pointers", &[("const float* comb", "const float* __restrict__ comb")]),
    ("launch bounds", &[("void post(", "void __launch_bounds__(32) post(")]),
    ("tokens from the last", &[("token = turn;", "token = tokens - 1 - turn;")]),
    (
        "interleaved tokens",
        &[(
            "int turn = first; turn < end; ++turn",
            "int turn = blockIdx.x; turn < tokens; turn += gridDim.x",
        )],
    ),
    (
        "the inputs in reverse order",
        &[("int input = 0; input < INPUTS; ++input) {", "int input = INPUTS - 1; input >= 0; --input) {")],
    ),
    (
        "a butterfly in the other direction",
        &[("int mask = 16; mask > 0; mask /= 2", "int mask = 1; mask < 32; mask *= 2")],
    ),
    ("a fast root", &[("1.0f / sqrtf(", "rsqrtf(")]),
    ("spare shared memory", &[("4 * 5 * 16 * 32", "24 * 1024")]),
];

fn bench(folder: &Path, edits: &[(&str, &str)], arguments: &[&str]) -> Run {
    let mut texts = FILES.map(|(_, text)| text.to_owned());
    for (old, new) in edits {
        let text = texts.iter_mut().find(|text| text.contains(old)).expect(old);
        *text = text.replace(old, new);
    }
    for ((name, _), text) in FILES.iter().zip(texts) {
        std::fs::write(folder.join(name), text).unwrap();
    }
    run(
        folder,
        &[&["bench", "--candidate", FILES[1].0, "--no-history", "-o", "out", CASES], arguments].concat(),
    )
}

fn against_the_original(edits: [Edit; 10], expect: fn(&Run) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    let old = bench(folder.path(), &[], &[]);
    assert!(old.json["estimates"][0]["registers"].is_u64(), "{}", old.json);
    std::fs::write(folder.path().join("old.json"), old.json.to_string()).unwrap();
    let runs = edits.map(|(name, edits)| (name, bench(folder.path(), edits, &["--against", "old.json"])));
    let unexpected = runs.iter().filter(|(_, run)| !expect(run));
    assert_eq!(
        Vec::from_iter(
            unexpected.map(|(name, run)| format!("{name}: {}", run.json["comparison"]["verdict"]))
        ),
        [""; 0]
    );
}

#[test]
#[ignore = "installs NVRTC and ptxas with pip"]
fn ten_slow_edits_fail_by_their_estimates() {
    against_the_original(SLOW, |run| {
        let figures = regressed(run);
        run.code == 1
            && figures.contains(&"estimated_seconds")
            && !figures.iter().any(|own| own.starts_with("sectors"))
    });
}

#[test]
#[ignore = "installs NVRTC and ptxas with pip"]
fn ten_harmless_edits_pass() {
    against_the_original(HARMLESS, |run| run.code == 0);
}
