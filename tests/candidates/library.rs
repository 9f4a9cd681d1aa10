//! A Rust type as a candidate, and the conventions that it may declare.

use dsconform::{Candidate, CheckOptions, CheckReport, Error, Inputs, Kernel, Outputs, Verdict};

/// `mla/merge`, with its log-sum-exps in `base`.
#[derive(Clone, Copy)]
pub struct Merge {
    base: f64,
    empty: f64,
    /// `lse` is `[heads, tokens]`.
    is_transposed: bool,
    /// To 8 bits, as bf16 would.
    rounds_weights: bool,
    gain: f64,
}

pub const PLAIN: Merge = Merge {
    base: std::f64::consts::E,
    empty: f64::NEG_INFINITY,
    is_transposed: false,
    rounds_weights: false,
    gain: 1.0,
};

impl Kernel for Merge {
    fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
        let parts = inputs.tensor("parts")?;
        let part_lse = inputs.tensor("part_lse")?.values();
        let (&[count, tokens, heads, width], values) = (parts.shape(), parts.values()) else {
            panic!("four axes")
        };
        let rows = tokens * heads;
        let mut out = vec![0.0; rows * width];
        let mut lse = vec![0.0; rows];
        for row in 0..rows {
            let own = Vec::from_iter(
                (0..count).map(|part| part * rows + row).filter(|&at| part_lse[at] != self.empty),
            );
            let top = own.iter().map(|&at| part_lse[at]).fold(f64::MIN, f64::max);
            let total =
                top + own.iter().map(|&at| self.base.powf(part_lse[at] - top)).sum::<f64>().log(self.base);
            for &at in &own {
                let exact = self.base.powf(part_lse[at] - total);
                let rounded = f32::from_bits(((exact as f32).to_bits() + 0x8000) & !0xffff);
                let weight = self.gain * if self.rounds_weights { rounded.into() } else { exact };
                (0..width)
                    .for_each(|channel| out[row * width + channel] += weight * values[at * width + channel]);
            }
            let place = if self.is_transposed { row % heads * tokens + row / heads } else { row };
            lse[place] = if own.is_empty() { self.empty } else { total };
        }
        let [mut out_tensor, mut lse_tensor] = outputs.tensors(["out", "lse"])?;
        out_tensor.fill(&out)?;
        lse_tensor.fill(&lse)
    }
}

fn try_check(kernel: impl Kernel + 'static, conventions: &str) -> Result<CheckReport, Error> {
    let mut options = CheckOptions::default();
    let declarations = format!("supports = 'dtype == \"bf16\"'\n[conventions]\n{conventions}");
    options.candidates.push(Candidate::of("mla/merge", kernel).declaring(&declarations)?);
    // Sizes have no bearing on a convention, and the large ones take most of the time.
    options.filters = ["/even", "/features", "/after-other-values."].map(String::from).into();
    options.skips_diagnosis = true;
    dsconform::check(&options)
}

fn check(kernel: impl Kernel + 'static, conventions: &str) -> CheckReport {
    try_check(kernel, conventions).unwrap()
}

#[test]
fn a_difference_passes_only_if_it_is_declared_and_hides_no_fault() {
    let table = [
        (Merge { base: 2.0, ..PLAIN }, "lse_base = 2"),
        (Merge { empty: f64::INFINITY, ..PLAIN }, "empty_lse = inf"),
        (Merge { is_transposed: true, ..PLAIN }, "axes.lse = ['heads', 'tokens']"),
        (Merge { is_transposed: true, ..PLAIN }, "omits = 'lse'"),
        (Merge { rounds_weights: true, ..PLAIN }, "rounds = 'probabilities'"),
    ];
    assert_eq!(check(PLAIN, "").verdict, Verdict::Pass);
    for (kernel, convention) in table {
        let declared = check(kernel, convention);
        assert_eq!(declared.verdict, Verdict::Pass, "{convention}: {declared}");
        assert_eq!(check(kernel, "").verdict, Verdict::Fail, "{convention}");
        let faulty = check(Merge { gain: 1.02, ..kernel }, convention);
        assert!(faulty.cases.iter().all(|case| case.verdict == Verdict::Fail), "{convention}: {faulty}");
    }
    assert_eq!(check(PLAIN, "lse_base = 2").verdict, Verdict::Fail);
}

#[test]
fn the_report_says_what_was_not_judged_and_omitting_everything_is_no_pass() {
    assert!(check(PLAIN, "omits = 'lse'").notes[0].contains("omits `lse`, which is not judged"));
    let refusal = try_check(PLAIN, "omits = ['lse', 'out']").unwrap_err();
    assert!(format!("{refusal:#}").contains("a pass would say nothing"));
}

#[test]
fn a_write_past_the_end_shows_through_a_convention() {
    struct Overrunning(Merge);
    impl Kernel for Overrunning {
        fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
            self.0.run(inputs, outputs)?;
            let [mut lse] = outputs.tensors(["lse"])?;
            let end = 4 * lse.view().values().len();
            lse.bytes_mut()[end] = 0;
            Ok(())
        }
    }
    let transposed = (Merge { is_transposed: true, ..PLAIN }, "axes.lse = ['heads', 'tokens']");
    for (kernel, convention) in [(PLAIN, ""), transposed] {
        let report = check(Overrunning(kernel), convention);
        assert!(
            report.cases.iter().all(|case| case
                .message
                .as_ref()
                .unwrap()
                .contains("output `lse` was written"))
        );
    }
}
