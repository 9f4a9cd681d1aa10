//! `indexer/topk` in a prefill batch, where the rows of all sequences share one axis of keys.

use dsconform::{Candidate, CheckOptions, CheckReport, Error, Inputs, Kernel, Outputs, Verdict};

struct TopK {
    reads_starts: bool,
}

impl Kernel for TopK {
    fn run(&mut self, inputs: &Inputs, outputs: &mut Outputs) -> Result<(), Error> {
        let scores = inputs.tensor("scores")?;
        let lengths = inputs.tensor("lengths")?.values();
        let starts = inputs.tensor("row_starts").ok().filter(|_| self.reads_starts).map(|own| own.values());
        let [mut ids] = outputs.tensors(["ids"])?;
        let top_k = ids.view().shape()[1];
        let mut chosen = Vec::new();
        for (row, scores) in scores.values().chunks(scores.shape()[1]).enumerate() {
            let scores = &scores[starts.as_ref().map_or(0, |starts| starts[row] as usize)..];
            let mut keys = Vec::from_iter((0..lengths[row] as usize).filter(|&key| scores[key] > f64::MIN));
            keys.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            chosen.extend(keys.into_iter().map(|key| key as f64).chain(std::iter::repeat(-1.0)).take(top_k));
        }
        ids.fill(&chosen)
    }
}

fn check(reads_starts: bool, declarations: &str) -> CheckReport {
    let mut options = CheckOptions::default();
    options.filters = ["prefill.fp32", "ragged-strided.fp32", "/features-"].map(str::to_owned).into();
    options
        .candidates
        .push(Candidate::of("indexer/topk", TopK { reads_starts }).declaring(declarations).unwrap());
    dsconform::check(&options).unwrap()
}

#[test]
fn a_kernel_that_reads_from_column_0_fails_and_is_named() {
    let sound = check(true, "row_starts = true");
    assert!(sound.verdict == Verdict::Pass && sound.skipped.is_empty(), "{sound}");
    let report = check(false, "row_starts = true");
    let failed = Vec::from_iter(report.cases.iter().filter(|case| case.verdict == Verdict::Fail));
    assert!(failed.iter().any(|case| case.name.contains("/features-")), "{report}");
    assert_eq!(failed[0].name, "indexer/topk/prefill.fp32");
    assert_eq!(failed[0].explanation.diagnosis[0].fault, "topk-ignores-row-start");
}

#[test]
fn a_decode_kernel_gets_no_row_starts_and_the_report_says_so() {
    let report = check(false, "");
    assert_eq!(report.verdict, Verdict::Pass, "{report}");
    assert!(report.to_string().contains("need `row_starts = true`"), "{report}");
}
