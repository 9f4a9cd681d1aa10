//! Launch files, host memory, and input that cannot be used.

use dsconform_emulator::{
    Argument, Emulator, FaultKind, Launch, LaunchError, LaunchFile, Module, Options, Outcome,
};
use dsconform_tensor::{DType, FileError, Generator, Tensor, TensorFile};

use crate::{Program, source};

const COPY: &str = "mad.wide.u32 %d0, %t, 4, %in; ld.global.f32 %r0, [%d0]; st.global.f32 [%mine], %r0;";
const LAUNCH: &str = r#"{"format": "dsconform-launch-1", "ptx": "copy.ptx", "entry": "test", "grid": [1], "block": [2, 1, 1],
    "args": [{"tensor": "x"}, {"output": "y", "dtype": "F32", "shape": [3]}]}"#;

fn run_file(json: &str) -> Result<Outcome, FileError> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("copy.ptx"), source("", COPY).replace('\n', "\r\n")).unwrap();
    std::fs::write(folder.path().join("launch.json"), json).unwrap();
    let mut inputs = TensorFile::default();
    inputs.tensors.insert("x".into(), Tensor::from_fn(DType::F32, &[3], |index| index as f64 + 1.0));
    LaunchFile::read(&folder.path().join("launch.json"))?.run(&inputs, Options::default())
}

#[test]
fn a_launch_file_runs_and_leaves_unwritten_output_poisoned() {
    let outcome = run_file(&format!("\u{feff}{LAUNCH}")).unwrap();
    assert_eq!((outcome.fault, outcome.outputs.tensors.len()), (None, 1));
    assert_eq!(format!("{:?}", outcome.outputs.tensors["y"].to_f64()), "[1.0, 2.0, NaN]");
    assert_eq!(run_file(&LAUNCH.replace("[2,", "[4,")).unwrap().fault.unwrap().kind, FaultKind::OutOfBounds);
}

#[test]
fn a_launch_file_passes_multimem_addresses() {
    let launch = LAUNCH.replace(r#"{"tensor": "x"}"#, r#"{"multimem": {"tensor": "x"}}"#);
    let fault = run_file(&launch).unwrap().fault.unwrap();
    assert!(fault.message.contains("the multimem address of offset 0 of buffer `x`"), "{fault}");
    let error = run_file(&launch.replace(r#""tensor": "x""#, r#""i32": 1"#)).unwrap_err().to_string();
    assert!(error.contains("`multimem` needs `tensor` or `output`"), "{error}");
}

#[test]
fn an_unusable_launch_file_is_refused_with_its_cause() {
    for (from, to, words) in [
        ("launch-1", "launch-2", "dsconform-launch-2"),
        ("\"grid\"", "\"grids\"", "unknown field"),
        ("[1]", "[0]", "the grid"),
        ("[2, 1, 1]", "[64, 32]", "more than 1024 threads"),
        ("\"args\"", "\"shared_bytes\": 166912, \"args\"", "shared memory"),
        ("\"test\"", "\"other\"", "no entry `other`"),
        ("\"x\"", "\"z\"", "no tensor `z`"),
        ("\"y\"", "\"x\"", "shares its name"),
        ("[3]", "[4294967296, 4294967296]", "limit"),
        ("{\"tensor\": \"x\"},", "", "takes 2 arguments"),
        ("\"tensor\": \"x\"", "\"i32\": 1", "an integer of 8 bytes"),
        ("\"tensor\": \"x\"", "\"f64\": 1", "an integer of 8 bytes"),
    ] {
        let error = run_file(&LAUNCH.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains("launch.json") && error.contains(words), "{error}");
    }
}

#[test]
fn marked_and_freed_memory_faults() {
    let module = Module::parse(&source("", COPY)).unwrap();
    let mut emulator = Emulator::default();
    let buffer = emulator.allocate("x", 4);
    assert!(buffer > 1 << 32 && buffer % 256 == 0 && emulator.write(buffer, &[0; 5]).is_err());
    let args = &[Argument::U64(buffer), Argument::U64(buffer)];
    let launch = Launch { entry: "test", grid: [1; 3], block: [1; 3], cluster: None, shared_bytes: 0, args };
    emulator.write(buffer, &[0; 4]).unwrap();
    emulator.launch(&module, &launch).unwrap();
    emulator.mark_uninitialized(buffer + 3, 1).unwrap();
    assert!(emulator.launch(&module, &launch).unwrap_err().to_string().starts_with("uninitialized"));
    emulator.free(buffer).unwrap();
    assert!(emulator.launch(&module, &launch).unwrap_err().to_string().contains("freed"));
}

#[test]
fn what_the_emulator_lacks_is_named() {
    for code in
        ["wgmma.fence.sync.aligned", "add.sideways.s32 %r0, 1, 2", "add.s32 %r0, 1", "mov.u32 %r99, 0"]
    {
        let error = Program::new(1, &format!("ret; {code};")).run().unwrap_err();
        assert!(
            matches!(&error, LaunchError::Instruction { line: 10, instruction, .. } if instruction == code),
            "{error}"
        );
    }
    let check = |text: String| Module::parse(&text).unwrap().check().unwrap_err().to_string();
    assert!(check(source("", "").replace("sm_80", "sm_103a")).contains("sm_103a"));
}

#[test]
fn malformed_ptx_is_refused_with_its_line() {
    assert_eq!(Module::parse(&source("", "\n\nadd.s32 %r0 %r1;")).unwrap_err().line, 12);
    assert!(Module::parse(&source("", &"{".repeat(100_000))).unwrap_err().message.contains("nested"));
}

#[test]
fn damaged_ptx_never_panics() {
    let body = "top: shfl.sync.up.b32 %r1|%p0, %t, 1, 0, -1; mov.b64 %d1, {%r1, 0f3F800000}; st.shared.v2.b16 [%slot], {1, 2};
        cvt.rn.f16x2.f32 %r2, 1.5e-3, %r1; atom.shared.add.u32 %r3, [%slot], 8; bar.sync 1, 64; @!%p0 bra top;";
    let original = Program::new(64, body);
    let pieces: Vec<&str> = original.source.split_inclusive(|sign: char| !sign.is_alphanumeric()).collect();
    let mut random = Generator::new(0, "damage");
    let mut runs = 0;
    for _ in 0..3000 {
        let mut damaged = pieces.clone();
        damaged[random.below(pieces.len())] = pieces[random.below(pieces.len())];
        let options = Options { step_limit: 100, ..Options::default() };
        let program = Program { source: damaged.concat(), options, ..original.clone() };
        if Module::parse(&program.source).is_ok() {
            runs += usize::from(matches!(program.run(), Ok(_) | Err(LaunchError::Fault(_))));
        }
    }
    assert!(runs > 100, "only {runs} damaged programs reached execution");
}

#[test]
fn a_launch_file_makes_maps_for_im2col() {
    let folder = tempfile::tempdir().unwrap();
    let ptx = ".version 8.0 .target sm_90 .address_size 64 .entry k(.param .align 64 .b8 map[128], .param .u64 out) {
        .reg .pred %p; .reg .b64 %d; .shared .align 128 .b8 tile[64]; .shared .b64 full;
        mbarrier.init.shared.b64 [full], 1; mbarrier.arrive.expect_tx.shared.b64 _, [full], 64;
        cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [tile], [map, {0, -1, 0, 0}], [full], {0, 1};
        again: mbarrier.try_wait.parity.shared.b64 %p, [full], 0; @!%p bra again; ld.param.u64 %d, [out];
        cp.async.bulk.global.shared::cta.bulk_group [%d], [tile], 64; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; }";
    let launch = r#"{"ptx": "k.ptx", "entry": "k", "grid": [1], "block": [1], "args": [
        {"tensor_map": {"tensor": "x", "box": [4, 4], "im2col": {"lower": [0, -1], "upper": [-1, 0], "steps": [1, 2]}}},
        {"output": "y", "dtype": "F32", "shape": [4, 4]}]}"#;
    std::fs::write(folder.path().join("k.ptx"), ptx).unwrap();
    let mut inputs = TensorFile::default();
    inputs.tensors.insert("x".into(), Tensor::from_fn(DType::F32, &[1, 3, 3, 4], |index| (index / 4) as f64));
    let run = |launch: &str| {
        std::fs::write(folder.path().join("launch.json"), launch).unwrap();
        LaunchFile::read(&folder.path().join("launch.json"))?.run(&inputs, Options::default())
    };
    let pixels = Vec::from_iter(run(launch).unwrap().outputs.tensors["y"].to_f64().into_iter().step_by(4));
    assert_eq!(pixels, [0.0, 4.0, 0.0, 7.0]);
    assert!(
        run(&launch.replace("[0, -1]", "[0]").replace("[1, 2]", "[]"))
            .unwrap_err()
            .to_string()
            .contains("corners")
    );
}
