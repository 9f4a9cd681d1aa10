//! Measures the judge of users' own operations, on five built-in ones that `examples/own` restates in PyTorch.
//!
//! `cargo test --test own_faults -- --ignored --nocapture` prints the figures of `docs/own-operation.md`.

use dsconform_candidates::{Conditions, Manifest};
use dsconform_conformance::{
    Candidate, CpuKernels, CudaKernels, Op, Outcome, SimulatedKernel, UserKernel, op_named, try_call,
};
use dsconform_faults::Fault;
use dsconform_tensor::Call;

/// Each example, and the operation that it restates.
const EXAMPLES: [(&str, &str); 5] = [
    ("add_norm", "fp16/add_norm"),
    ("routing", "routing/topk"),
    ("quantize", "fp8/quantize"),
    ("hyper_connections", "hc/pre"),
    ("decode", "mla/decode"),
];
/// The faults that no case of the examples shows. They need a scaled residual, a `norm_factor`, and 2^32 elements.
const MISSED: [&str; 3] = ["residual-scaled-in-place", "handed-norm-factor-ignored", "page-offset-wraps"];

fn start(example: &str, seed: u64) -> UserKernel {
    let path = format!("{}/../examples/own/{example}.toml", env!("CARGO_MANIFEST_DIR"));
    let manifests = [Manifest::read(path).unwrap()];
    UserKernel::start_all(&manifests, Conditions { seed, ..Conditions::default() }).unwrap().remove(0)
}

/// Judges a `kernel` of the built-in operation `op` by the PyTorch reference of `own`.
fn judged(own: &dyn Op, op: &str, kernel: &mut dyn Candidate, call: &Call, seed: u64) -> Outcome {
    let mut run = |_: &str, call: &mut Call| {
        // The built-in decode kernels choose their own split-KV count if this is 0.
        if op == "mla/decode" && !call.settings.contains("splits") {
            call.settings.set("splits", 0);
        }
        kernel.run(op, call)
    };
    try_call(own, call, &mut run, seed)
}

#[test]
#[ignore = "needs a Python with the package, torch and Triton, and takes minutes"]
fn the_catalogued_faults_are_still_caught() {
    let mut missed = Vec::new();
    for (example, op) in EXAMPLES {
        let own = start(example, 0);
        let cases = own.op.cases();
        for fault in Fault::all().filter(|fault| fault.op == op) {
            let fails =
                |fault, call: &Call| judged(own.op, op, &mut SimulatedKernel(fault), call, 0).is_failure();
            let mut cases = cases.iter().filter(|case| case.dtype == fault.required_dtype());
            let catch = cases.find(|case| fails(fault, &case.call(0)) && !fails(&Fault::NONE, &case.call(0)));
            println!("{op} {}: {}", fault.id, catch.map_or("missed", |case| &case.name));
            missed.extend(catch.is_none().then_some(fault.id));
        }
    }
    assert_eq!(missed, MISSED);
}

/// The judged calls of sound kernels.
#[derive(Debug, Default)]
struct Tally {
    calls: usize,
    alarms: usize,
    most_budget_used: f64,
}

impl Tally {
    fn add(&mut self, what: &str, outcome: Outcome) {
        match outcome {
            Outcome::Unsupported(_) => return,
            Outcome::WithinBudget(measure) => {
                self.most_budget_used = self.most_budget_used.max(measure.budget_used)
            }
            Outcome::OverBudget(_, breach) => self.alarm(what, &breach.to_string()),
            other => self.alarm(what, &format!("{other:?}")),
        }
        self.calls += 1;
    }

    fn alarm(&mut self, what: &str, cause: &str) {
        println!("{what}: {cause}");
        self.alarms += 1;
    }
}

#[test]
#[ignore = "needs a Python with the package, torch and Triton, and takes minutes"]
fn sound_kernels_pass_the_examples() {
    let mut alarms = 0;
    for (example, op) in EXAMPLES {
        let mut tally = Tally::default();
        for seed in 4..=6 {
            let own = start(example, seed);
            let mut emulated = CudaKernels::emulated(None, seed);
            let mut starter = |_: &str, call: &mut Call| own.kernel.run(call).map(drop);
            let kernels: [(&str, &mut dyn Candidate); 3] =
                [("cpu", &mut CpuKernels), ("emulator", &mut emulated), ("starter", &mut starter)];
            for (name, kernel) in kernels {
                for case in own.op.cases() {
                    let what = format!("{} on {name}, seed {seed}", case.name);
                    tally.add(&what, judged(own.op, op, kernel, &case.call(seed), seed));
                }
            }
        }
        println!("{op}: {tally:?}");
        assert!(tally.calls > 0);
        alarms += tally.alarms;
    }
    assert_eq!(alarms, 0);
}

/// A built-in `call` with the sizes that the examples take as settings, unless it has a feature that they lack.
fn restated(op: &str, mut call: Call) -> Option<Call> {
    for (setting, output) in [("top_k", "ids"), ("latent", "out")] {
        call.outputs.get(output).into_iter().for_each(|output| call.settings.set(setting, output.row_len()));
    }
    let is_far = call.settings.count("first_page").is_ok_and(|page| page > 0);
    let has_other_input = ["table", "norm_factor"].iter().any(|&name| call.inputs.contains_key(name));
    let lacks_output = op == "fp8/quantize" && !call.outputs.contains_key("rounded");
    (!(is_far || has_other_input || lacks_output)).then_some(call)
}

/// The built-in cases were made to expose bugs, and not for this judge.
#[test]
#[ignore = "needs a Python with the package, torch and Triton, and takes minutes"]
fn sound_kernels_pass_the_built_in_cases() {
    let mut alarms = 0;
    for (example, op) in EXAMPLES {
        let own = start(example, 0);
        let mut tally = Tally::default();
        for case in op_named(op).unwrap().cases() {
            let Some(call) = restated(op, case.call(0)) else { continue };
            let outcome = match judged(own.op, op, &mut CpuKernels, &call, 0) {
                Outcome::Unsupported(_) => judged(own.op, op, &mut CudaKernels::emulated(None, 0), &call, 0),
                outcome => outcome,
            };
            tally.add(&case.name, outcome);
        }
        println!("{op}: {tally:?}");
        assert!(tally.calls > 0);
        alarms += tally.alarms;
    }
    assert_eq!(alarms, 0);
}
