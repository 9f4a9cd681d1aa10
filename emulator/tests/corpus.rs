//! Runs the kernels of `tests/corpus`, which `oracle/` builds: each must give numpy's answer, or its fault.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dsconform_emulator::{FaultKind, LaunchFile, Options, Outcome};
use dsconform_tensor::TensorFile;
use serde::Deserialize;

const WARP_ORDERS: u64 = 6;
/// Far above what a correct kernel of the corpus needs, and soon reached by one that never ends.
const STEP_LIMIT: u64 = 1_000_000;

#[derive(Deserialize)]
struct Check {
    format: String,
    compiler: String,
    #[serde(default)]
    bounds: BTreeMap<String, Bound>,
    fault: Option<ExpectedFault>,
}

#[derive(Clone, Copy, Deserialize)]
struct Bound {
    absolute: f64,
    relative: f64,
}

impl Bound {
    fn admits(self, got: f64, answer: f64) -> bool {
        if answer.is_finite() {
            (got - answer).abs() <= self.absolute + self.relative * answer.abs()
        } else {
            got == answer || (got.is_nan() && answer.is_nan())
        }
    }
}

#[derive(Deserialize)]
struct ExpectedFault {
    kind: FaultKind,
    /// A part of the instruction that the report must blame.
    instruction: String,
    /// A file and a line that it must name.
    #[serde(default)]
    source: String,
}

/// The first hazard or notice, or else the fault.
fn first_report(outcome: &Outcome) -> Option<String> {
    let hazard = outcome.hazards.failing.iter().chain(&outcome.hazards.tolerated).next();
    hazard.map(ToString::to_string).or(outcome.fault.as_ref().map(ToString::to_string))
}

struct Case {
    folder: PathBuf,
    check: Check,
}

impl Case {
    fn read(folder: PathBuf) -> Self {
        let text = std::fs::read_to_string(folder.join("check.json")).unwrap();
        let check: Check = serde_json::from_str(&text).unwrap();
        assert_eq!(check.format, "dsconform-corpus-1");
        Self { folder, check }
    }

    fn name(&self) -> &str {
        self.folder.file_name().unwrap().to_str().unwrap()
    }

    fn tensors(&self, file: &str) -> TensorFile {
        TensorFile::read(&self.folder.join(file)).unwrap()
    }

    fn run(&self) -> Result<(), String> {
        let launch = LaunchFile::read(&self.folder.join("launch.json")).map_err(|error| error.to_string())?;
        let inputs = self.tensors("inputs.safetensors");
        (0..WARP_ORDERS).try_for_each(|seed| {
            let options = Options { seed, step_limit: STEP_LIMIT, ..Options::default() };
            let outcome = launch.run(&inputs, options).map_err(|error| error.to_string())?;
            self.judge(&outcome).map_err(|cause| format!("seed {seed}: {cause}"))
        })
    }

    /// Runs the kernel without the lines that hold `opcode`, if it has any.
    fn run_without(&self, opcode: &str) -> Option<Outcome> {
        let ptx = std::fs::read_to_string(self.folder.join("kernel.ptx")).unwrap();
        let (struck, kept): (Vec<_>, Vec<_>) = ptx.lines().partition(|line| line.contains(opcode));
        if struck.is_empty() {
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("kernel.ptx"), kept.join("\n")).unwrap();
        std::fs::copy(self.folder.join("launch.json"), folder.path().join("launch.json")).unwrap();
        let launch = LaunchFile::read(&folder.path().join("launch.json")).unwrap();
        Some(launch.run(&self.tensors("inputs.safetensors"), Options::default()).unwrap())
    }

    fn judge(&self, outcome: &Outcome) -> Result<(), String> {
        match (&self.check.fault, first_report(outcome)) {
            (None, None) => self.compare(&outcome.outputs),
            (None, Some(report)) => Err(format!("a false report: {report}")),
            (Some(expected), None) => Err(format!("the {} went unreported", expected.kind)),
            (Some(ExpectedFault { kind, instruction, source }), Some(report)) => {
                let is_right = report.starts_with(&format!("{kind}:"))
                    && report.contains(instruction)
                    && report.contains(source);
                is_right
                    .then_some(())
                    .ok_or_else(|| format!("expected {kind} at `{instruction}` {source}, not {report}"))
            }
        }
    }

    fn compare(&self, outputs: &TensorFile) -> Result<(), String> {
        if !outputs.tensors.keys().eq(self.check.bounds.keys()) {
            return Err(format!("the kernel wrote {:?}", outputs.tensors.keys()));
        }
        for (name, answer) in &self.tensors("expected.safetensors").tensors {
            let output = &outputs.tensors[name];
            let bound = self.check.bounds[name];
            assert_eq!(output.shape(), answer.shape());
            let got = output.to_f64();
            let expected = answer.to_f64();
            if let Some(at) = (0..got.len()).find(|&at| !bound.admits(got[at], expected[at])) {
                return Err(format!("{name}[{at}] is {}, but numpy has {}", got[at], expected[at]));
            }
            // float64 cannot tell all 64-bit integers apart.
            if !answer.dtype().is_float() && output.to_bytes() != answer.to_bytes() {
                return Err(format!("the low bits of {name} differ from numpy's"));
            }
        }
        Ok(())
    }
}

/// The correct kernels, and the faulty twins.
fn corpus() -> (Vec<Case>, Vec<Case>) {
    let folders = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/corpus")).unwrap();
    folders.map(|entry| Case::read(entry.unwrap().path())).partition(|case| case.check.fault.is_none())
}

fn run_all(cases: &[Case]) {
    let failure = |case: &Case| case.run().err().map(|cause| format!("{}: {cause}", case.name()));
    let mut failures: Vec<_> = cases.iter().filter_map(failure).collect();
    failures.sort();
    assert!(failures.is_empty(), "{} of {} failed:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

#[test]
fn correct_kernels_give_numpys_answer_and_no_report() {
    let (sound, _) = corpus();
    assert!(sound.len() >= 30, "only {} kernels", sound.len());
    run_all(&sound);
}

#[test]
fn every_sanitizer_catches_its_faulty_twins() {
    use FaultKind::{Deadlock, Misaligned, OutOfBounds, Race, StepLimit, Uninitialized};
    let (_, twins) = corpus();
    let kinds: Vec<_> = twins.iter().flat_map(|twin| &twin.check.fault).map(|fault| fault.kind).collect();
    for kind in [OutOfBounds, Misaligned, Uninitialized, Race, Deadlock, StepLimit] {
        assert!(kinds.contains(&kind), "no twin has the fault {kind}");
    }
    run_all(&twins);
}

/// Triton's own code, with one kind of synchronisation struck out, is a faulty twin that we did not write.
#[test]
fn triton_kernels_race_without_their_waits_and_fences() {
    let (sound, _) = corpus();
    let fences = ["fence.proxy.async", "fence.proxy.tensormap", "wgmma.fence"];
    for opcode in fences.into_iter().chain(["cp.async.wait_group", "wgmma.wait_group", "tcgen05.wait::st"]) {
        let triton = sound.iter().filter(|case| case.check.compiler.starts_with("triton"));
        // Its one fence keeps a response from overwriting the last while that is read, which a barrier does here.
        let triton = triton.filter(|case| case.name() != "t100_launch_control");
        let outcomes: Vec<_> = triton.filter_map(|case| Some((case, case.run_without(opcode)?))).collect();
        assert!(!outcomes.is_empty(), "no kernel has {opcode}");
        for (case, outcome) in outcomes {
            let report = first_report(&outcome).unwrap_or_default();
            assert!(report.starts_with("race:"), "{} without {opcode}: {report}", case.name());
            // A missing fence is only a hazard, so the launch goes on to the right answer.
            assert_eq!(outcome.fault.is_none(), fences.contains(&opcode), "{}: {report}", case.name());
            if outcome.fault.is_none() {
                assert!(outcome.hazards.failure().is_some());
                case.compare(&outcome.outputs).unwrap();
            }
        }
    }
}

/// A misread layout moves elements, so a bound proves something only if it tells them apart.
#[test]
fn bounds_refuse_a_neighbours_value() {
    for case in corpus().0 {
        for (name, answer) in &case.tensors("expected.safetensors").tensors {
            let values = answer.to_f64();
            let bound = case.check.bounds[name];
            let differing: Vec<_> = values.windows(2).filter(|pair| pair[0] != pair[1]).collect();
            let admitted = differing.iter().filter(|pair| bound.admits(pair[1], pair[0])).count();
            assert!(admitted * 10 <= differing.len(), "{}: {name} admits {admitted} neighbours", case.name());
        }
    }
}
