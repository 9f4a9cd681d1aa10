//! Judges a kernel's outputs by the exact pass and the replicas that a PyTorch reference supplied.

mod file;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dsconform_faults::FailedStage;
use dsconform_judge::{
    Evidence, Exact, Finding, Observation, ObservedSelection, Precision, ROW_SIGMAS, Storage,
    SuppliedSelection, SuppliedValues,
};
use dsconform_reports::{Breach, HeatMap, Measure};
use dsconform_tensor::{DType, Tensor};

use crate::Outcome;
use file::{OutputRecord, PassesFile, Rule, SelectionRecord};

/// A float32 row of at most this many elements holds coefficients, such as routing weights or scales. Their small
/// values matter as much as their large ones.
const MOST_COEFFICIENTS: usize = 64;
/// Each rounded intermediate value allows half an ulp of bias. An eager engine gets one ulp for all of its own.
const ROUNDINGS: &[&str] = &["first", "second"];

/// An output is not judged if its typical row may be off by this share of its norm.
const WIDEST_BUDGET: f64 = 0.5;

/// The reference's passes over one call, with what the kernel computed.
pub struct Passes {
    selections: Vec<SuppliedSelection>,
    /// The findings on the elements that must be exact.
    equalities: Vec<Finding>,
    values: Vec<SuppliedValues>,
    /// The outputs whose exact elements are evidence enough.
    mostly_exact: Vec<String>,
    /// Why a pass would say nothing.
    refusal: Option<String>,
    /// Why a failure would not prove a bug.
    doubt: Option<String>,
}

impl Passes {
    /// Reads a file that the Python package wrote.
    pub fn read(path: &Path) -> Result<Self> {
        Self::of(&PassesFile::read(path)?).with_context(|| path.display().to_string())
    }

    fn of(file: &PassesFile) -> Result<Self> {
        let contents = file.contents()?;
        let selections =
            contents.selections.iter().map(|record| selection(file, record)).collect::<Result<_>>()?;
        let mut passes = Self {
            selections,
            equalities: Vec::new(),
            values: Vec::new(),
            mostly_exact: Vec::new(),
            refusal: contents.undetermined,
            doubt: contents.doubt,
        };
        if contents.outputs.is_empty() {
            passes.refusal = Some("it compares nothing".to_owned());
        }
        contents.outputs.iter().try_for_each(|record| passes.add_output(file, record))?;
        Ok(passes)
    }

    fn add_output(&mut self, file: &PassesFile, record: &OutputRecord) -> Result<()> {
        let name = &record.name;
        let got = file.part("got", name)?;
        let stored = file.part_like("stored", name, got.dtype(), got.shape())?;
        let rules = file.part_like("rule", name, DType::U8, got.shape())?.to_bytes();
        let has = |rule: Rule| Vec::from_iter(rules.iter().map(|&own| own == rule as u8));
        let [has_budget, is_exact] = [Rule::Budget, Rule::Equal].map(has);
        let is_number =
            |(offset, value): (usize, f64)| has_budget[offset] || (is_exact[offset] && !value.is_nan());
        if !rules.is_empty() && !stored.to_f64().into_iter().enumerate().any(is_number) {
            self.refusal
                .get_or_insert(format!("all of the reference's `{name}` is NaN, or was never written"));
        }
        self.equalities.push(equality(name, [got, stored], &is_exact));
        self.mostly_exact.extend(record.is_mostly_exact.then(|| name.clone()));
        if has_budget.contains(&true) {
            self.values.push(values(file, record, got, &has_budget)?);
        }
        Ok(())
    }

    /// Applies the judge's tests.
    pub fn outcome(&self) -> Outcome {
        let mut values = Vec::from_iter(self.values.iter().map(SuppliedValues::finding));
        let is_exact = |finding: &Finding| self.mostly_exact.contains(&finding.stage);
        let too_noisy = values.iter().filter(|own| !is_exact(own)).find_map(noise_beyond_signal);
        // Zeros are the right output of an idle rank.
        let is_zero = |finding: &Finding| finding.tokens.iter().all(|token| token.norm == 0.0);
        values
            .iter_mut()
            .filter(|own| is_zero(own) || is_exact(own))
            .for_each(|finding| finding.vacuous = false);
        let selections = self.selections.iter().map(SuppliedSelection::finding);
        let outcome =
            Outcome::of(&Vec::from_iter(selections.chain(values).chain(self.equalities.iter().cloned())));
        if let (Outcome::OverBudget(_, breach), Some(doubt)) = (&outcome, &self.doubt) {
            return Outcome::Undecided(format!("{breach}\nThat may be no bug, since {doubt}"));
        }
        match self.refusal.clone().or(too_noisy) {
            Some(reason) if !outcome.is_failure() => {
                Outcome::Undecided(format!("the case is refused: {reason}"))
            }
            _ => outcome,
        }
    }

    /// Where the error of the first output that is over budget lies, and what kind it is.
    pub fn description(&self) -> Option<String> {
        let are_selections_right = self.selections.iter().all(|own| own.finding().breach.is_none());
        let failed = self.values.iter().find(|own| are_selections_right && own.finding().breach.is_some())?;
        let stage = &failed.observation.name;
        let mut exact = Exact::default();
        exact.values.insert(stage.clone(), failed.exact.clone());
        let evidence = Evidence::from([failed.observation.clone()]);
        Some(
            FailedStage { stage, scope: "", evidence: &evidence, exact: &exact, parts: &[], rows: None }
                .describe(),
        )
    }
}

/// Refuses an output in most of whose rows the budget is comparable to the values.
fn noise_beyond_signal(finding: &Finding) -> Option<String> {
    let noises = finding.tokens.iter().filter(|token| token.norm > 0.0).map(|token| token.relative_noise);
    let mut noises = Vec::from_iter(noises);
    noises.sort_by(f64::total_cmp);
    let median = noises.get(noises.len() / 2).filter(|&noise| ROW_SIGMAS * noise >= WIDEST_BUDGET)?;
    Some(format!(
        "rounding alone moves the reference's `{}` by {median:.2} times its size, so almost any output would pass",
        finding.stage
    ))
}

fn selection(
    file: &PassesFile,
    SelectionRecord { name, is_ordered }: &SelectionRecord,
) -> Result<SuppliedSelection> {
    let ids = file.part("ids", name)?;
    let scores = file.part("scores", name)?;
    let fits = matches!((ids.shape(), scores.shape()), ([rows, _], [same, _]) if rows == same);
    let fits = fits && ids.element_count() > 0 && scores.element_count() > 0;
    ensure!(fits, "the ids and scores of `{name}` are not matrices with the same rows");
    let options = scores.row_len();
    let rows = |errors: &[f32]| errors.chunks(options).map(<[f32]>::to_vec).collect();
    Ok(SuppliedSelection {
        observed: ObservedSelection::new(name, ids),
        scores: scores.to_f64().chunks(options).map(<[f64]>::to_vec).collect(),
        errors: file.errors("score_errors", name, scores)?.map(rows).collect(),
        is_ordered: *is_ordered,
    })
}

/// The elements without a budget become zeros without error, which no test counts.
fn values(
    file: &PassesFile,
    record: &OutputRecord,
    got: &Tensor,
    has_budget: &[bool],
) -> Result<SuppliedValues> {
    fn kept<T: Copy + Default>(values: &[T], has_budget: &[bool]) -> Vec<T> {
        values
            .iter()
            .zip(has_budget)
            .map(|(&value, &is_kept)| if is_kept { value } else { T::default() })
            .collect()
    }
    let name = &record.name;
    let exact = file.part_like("exact", name, DType::F64, got.shape())?;
    let shape = if got.shape().is_empty() { &[1] } else { got.shape() };
    let mut observation = Observation::gathered(name, kept(&got.to_f64(), has_budget), shape, got.dtype());
    observation.overflows = got.dtype() != DType::F64;
    if shape.len() == 1 || (got.dtype().size() >= 4 && got.row_len() <= MOST_COEFFICIENTS) {
        observation = observation.elementwise();
    }
    let roundings = record.roundings.iter().map(|dtype| dtype.parse()).collect::<Result<Vec<DType>, _>>()?;
    let coarsest = if roundings.contains(&DType::BF16) { DType::BF16 } else { DType::F16 };
    let storage =
        Storage::Fused { outputs: &[], intermediates: &ROUNDINGS[..roundings.len().min(ROUNDINGS.len())] };
    Ok(SuppliedValues {
        observation,
        exact: kept(&exact.to_f64(), has_budget),
        errors: file.errors("errors", name, exact)?.map(|errors| kept(errors, has_budget)).collect(),
        precision: Precision { storage, ..Precision::fused(coarsest, &[]) },
    })
}

/// Tests the elements that must be exact. Integers are compared as bytes, since a float64 cannot hold them all.
fn equality(name: &str, tensors: [&Tensor; 2], is_exact: &[bool]) -> Finding {
    let [got, expected] = tensors.map(Tensor::to_f64);
    let [got_bytes, expected_bytes] = tensors.map(Tensor::to_bytes);
    let dtype = tensors[0].dtype();
    let is_wrong = |offset: usize| {
        let bytes = offset * dtype.size()..(offset + 1) * dtype.size();
        let is_equal = match dtype.is_float() {
            true => got[offset] == expected[offset] || (got[offset].is_nan() && expected[offset].is_nan()),
            false => got_bytes[bytes.clone()] == expected_bytes[bytes],
        };
        is_exact[offset] && !is_equal
    };
    let shape = if tensors[0].shape().is_empty() { &[1] } else { tensors[0].shape() };
    let breach = (0..got.len()).find(|&offset| is_wrong(offset)).map(|offset| {
        let others = (offset + 1..got.len()).filter(|&offset| is_wrong(offset)).count();
        let test = match (got[offset].is_nan(), expected[offset].is_nan()) {
            (true, _) => "the value is NaN, or was never written",
            (_, true) => "the reference's value is NaN",
            _ => "rounding error cannot change this value",
        };
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        Breach {
            stage: name.to_owned(),
            element: (0..shape.len()).map(|axis| offset / stride(axis) % shape[axis]).collect(),
            expected: expected[offset],
            got: got[offset],
            test: if others == 0 { test.to_owned() } else { format!("{test}, and {others} more are wrong") },
            error: f64::INFINITY,
            budget: 0.0,
            heat_map: Some(HeatMap::new(shape, |offset| if is_wrong(offset) { f64::NAN } else { 0.0 })),
            tuning: None,
        }
    });
    Finding {
        stage: name.to_owned(),
        measure: Measure::default(),
        breach,
        vacuous: false,
        tokens: Vec::new(),
    }
}
