//! The tests of a real-valued stage: finiteness, each row, each element, and bias.

use dsconform_reports::{Breach, Measure};
use dsconform_tensor::FloatFormat;

use super::noise::rounding_variance;
use super::{Finding, Observation, Precision};

/// A row may lie this many times as far from exact as the replicas do.
const ROW_SIGMAS: f64 = 6.0;
/// One wrong element is diluted in a wide row, so each is also held to its own spread, or the row's mean if that is
/// larger. There are far more elements than rows, and their spreads are less well known.
const ELEMENT_SIGMAS: f64 = 12.0;
/// The slope of the error on the exact value may be this many times the replicas' own.
const BIAS_SIGMAS: f64 = 5.0;

/// The exact values of one stage and the replicas' errors.
pub(super) struct ValueTally<'a> {
    pub(super) observation: &'a Observation,
    exact: Vec<f64>,
    /// For each element, the sum over replicas of its squared error.
    squared_errors: Vec<f64>,
    /// For each replica and row, `error · exact`.
    alignments: Vec<Vec<f64>>,
}

/// Sums over the finite elements of one row.
#[derive(Clone, Copy, Default)]
struct RowSums {
    /// `‖got − exact‖²`.
    error: f64,
    /// `‖exact‖²`.
    energy: f64,
    /// `σ²`: the expected value of `error`.
    variance: f64,
    /// The sum of the squares of the elements' variances, which tells how many of them matter.
    variance_squares: f64,
    /// `(got − exact) · exact`.
    alignment: f64,
    /// The same for the correctly rounded exact value.
    rounded_alignment: f64,
    /// The variance of `alignment` if the elements' errors are independent.
    alignment_variance: f64,
    /// The offset of the element that is furthest off.
    worst: usize,
}

/// The outcome of one test.
struct Trial {
    test: String,
    offset: usize,
    error: f64,
    budget: f64,
}

impl Trial {
    fn budget_used(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.budget).min(f64::MAX) }
    }
}

/// The index, error and budget of the item that uses most of its budget.
fn worst(items: impl Iterator<Item = (usize, f64, f64)>) -> Option<(usize, f64, f64)> {
    items.filter(|item| item.1 != 0.0).max_by(|a, b| (a.1 / a.2).abs().total_cmp(&(b.1 / b.2).abs()))
}

impl<'a> ValueTally<'a> {
    pub(super) fn new(observation: &'a Observation) -> Self {
        let squared_errors = vec![0.0; observation.values.len()];
        Self { observation, exact: Vec::new(), squared_errors, alignments: Vec::new() }
    }

    pub(super) fn add_exact(&mut self, exact: &[f64]) {
        let (format, overflows) = (self.format(), self.observation.overflows);
        let stored = |&value: &f64| {
            if overflows && format.round(value).is_infinite() { format.round(value) } else { value }
        };
        self.exact.extend(exact.iter().map(stored));
    }

    pub(super) fn is_complete(&self) -> bool {
        self.exact.len() == self.observation.values.len()
    }

    pub(super) fn start_replica(&mut self) {
        self.alignments.push(vec![0.0; self.exact.len() / self.observation.row_len]);
    }

    pub(super) fn add_replica(&mut self, start: usize, noisy: &[f64]) {
        let Some(alignments) = self.alignments.last_mut() else { return };
        for (offset, noisy) in (start..).zip(noisy) {
            let error = noisy - self.exact[offset];
            if error.is_finite() {
                self.squared_errors[offset] += error * error;
                alignments[offset / self.observation.row_len] += error * self.exact[offset];
            }
        }
    }

    /// The verdict under the derived budgets.
    pub(super) fn finding(&self, precision: &Precision) -> Finding {
        self.conclude(|got, rows| {
            let mut trials = Vec::from_iter(self.row_trial(rows, |row| self.row_budget(row)));
            trials.extend(self.element_trial(got, rows));
            trials.extend(self.bias_trial(rows, None, precision));
            let heads = Some(self.observation.heads()).filter(|&heads| heads > 1).unwrap_or(0);
            trials.extend((0..heads).filter_map(|head| self.bias_trial(rows, Some(head), precision)));
            trials
        })
    }

    /// The verdict under a fixed relative error for each row.
    pub(super) fn finding_within(&self, limit: f64) -> Finding {
        self.conclude(|_, rows| Vec::from_iter(self.row_trial(rows, |row| limit * row.energy.sqrt())))
    }

    fn conclude(&self, tests: impl Fn(&[f64], &[RowSums]) -> Vec<Trial>) -> Finding {
        let got = &self.observation.values;
        let rows = self.row_sums(got);
        let worst = tests(got, &rows).into_iter().max_by(|a, b| a.budget_used().total_cmp(&b.budget_used()));
        let relative = rows.iter().filter(|row| row.energy > 0.0).map(|row| (row.error / row.energy).sqrt());
        let measure = Measure {
            budget_used: worst.as_ref().map_or(0.0, Trial::budget_used),
            relative_error: relative.fold(0.0, f64::max).min(f64::MAX),
        };
        let broken = self.finiteness_trial().or(worst.filter(|trial| trial.budget_used() > 1.0));
        let zeros = vec![0.0; got.len()];
        Finding {
            stage: self.observation.name.clone(),
            measure,
            breach: broken.map(|trial| self.breach(trial)),
            vacuous: tests(&zeros, &self.row_sums(&zeros)).iter().all(|trial| trial.budget_used() <= 1.0),
        }
    }

    fn breach(&self, Trial { test, offset, error, budget }: Trial) -> Breach {
        let Observation { name, values, .. } = self.observation;
        let element = self.observation.index(offset);
        Breach {
            stage: name.clone(),
            element,
            expected: self.exact[offset],
            got: values[offset],
            test,
            error,
            budget,
        }
    }

    fn format(&self) -> FloatFormat {
        self.observation.dtype.float_format().unwrap_or(FloatFormat::F32)
    }

    /// An element's variance. The rounding of the stage itself is known exactly, and sets a floor.
    fn variance(&self, offset: usize) -> f64 {
        let sampled = self.squared_errors[offset] / self.alignments.len().max(1) as f64;
        sampled.max(rounding_variance(self.format(), self.exact[offset]))
    }

    fn row_sums(&self, got: &[f64]) -> Vec<RowSums> {
        let (row_len, format) = (self.observation.row_len, self.format());
        let sum_row = |start: usize| {
            let (mut row, mut largest) = (RowSums { worst: start, ..RowSums::default() }, 0.0);
            for offset in
                (start..start + row_len).filter(|&offset| (got[offset] - self.exact[offset]).is_finite())
            {
                let (exact, variance) = (self.exact[offset], self.variance(offset));
                let error = got[offset] - exact;
                row.error += error * error;
                row.energy += exact * exact;
                row.variance += variance;
                row.variance_squares += variance * variance;
                row.alignment += error * exact;
                row.rounded_alignment +=
                    (format.round(exact).clamp(-format.largest(), format.largest()) - exact) * exact;
                row.alignment_variance += variance * exact * exact;
                if error.abs() > largest {
                    (row.worst, largest) = (offset, error.abs());
                }
            }
            row
        };
        (0..got.len()).step_by(row_len).map(sum_row).collect()
    }

    /// NaN always fails, and so does an infinity on one side only.
    fn finiteness_trial(&self) -> Option<Trial> {
        let mut pairs = self.observation.values.iter().zip(&self.exact);
        let offset =
            pairs.position(|(got, exact)| !(got == exact || (got.is_finite() && exact.is_finite())))?;
        let test = match self.observation.values[offset] {
            got if got.is_nan() => "the value is NaN, or was never written",
            got if got.is_infinite() => "the value is infinite",
            _ => "the reference's value is not finite",
        };
        Some(Trial { test: test.to_owned(), offset, error: f64::INFINITY, budget: 0.0 })
    }

    /// σ is only estimated, and poorly where one element carries a row. So the limit is Student's `t` with the
    /// tail of [`ROW_SIGMAS`]: 6.0 for a wide row, and 11.2 for a single element under 16 replicas.
    fn row_budget(&self, row: &RowSums) -> f64 {
        let elements = row.variance * row.variance / row.variance_squares;
        let (z, freedom) = (ROW_SIGMAS, self.alignments.len() as f64 * elements.max(1.0));
        let first_order = (z.powi(3) + z) / (4.0 * freedom);
        let second_order = (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / (96.0 * freedom * freedom);
        (z + first_order + second_order) * row.variance.sqrt()
    }

    fn row_trial(&self, rows: &[RowSums], budget: impl Fn(&RowSums) -> f64) -> Option<Trial> {
        let (offset, error, budget) =
            worst(rows.iter().map(|row| (row.worst, row.error.sqrt(), budget(row))))?;
        let test = if self.observation.row_len == 1 { "its error" } else { "the L2 error of its row" };
        Some(Trial { test: test.to_owned(), offset, error, budget })
    }

    fn element_trial(&self, got: &[f64], rows: &[RowSums]) -> Option<Trial> {
        let row_len = self.observation.row_len;
        let elements = (0..got.len()).map(|offset| {
            let variance = self.variance(offset).max(rows[offset / row_len].variance / row_len as f64);
            (offset, (got[offset] - self.exact[offset]).abs(), ELEMENT_SIGMAS * variance.sqrt())
        });
        let (offset, error, budget) = worst(elements.filter(|element| element.1.is_finite()))?;
        Some(Trial { test: "its error".to_owned(), offset, error, budget })
    }

    /// Regresses the error on the exact value over one head's rows, or all, weighting each row by `1 / σ²`.
    /// Rounding errors average out over many elements, so a small wrong factor stands out.
    fn bias_trial(&self, rows: &[RowSums], head: Option<usize>, precision: &Precision) -> Option<Trial> {
        let step = if head.is_some() { self.observation.heads() } else { 1 };
        let members = || (head.unwrap_or(0)..rows.len()).step_by(step).filter(|&row| rows[row].energy > 0.0);
        let weighted =
            |of: &dyn Fn(usize) -> f64| members().map(|row| of(row) / rows[row].variance).sum::<f64>();
        let energy = weighted(&|row| rows[row].energy);
        let slope = |alignment: &dyn Fn(usize) -> f64| weighted(alignment) / energy;

        let independent =
            weighted(&|row| rows[row].alignment_variance / rows[row].variance) / (energy * energy);
        let replicas = self.alignments.iter().map(|alignments| slope(&|row| alignments[row]).powi(2));
        let variance = independent.max(replicas.sum::<f64>() / self.alignments.len() as f64);
        let unavoidable = slope(&|row| rows[row].rounded_alignment).abs() + precision.coherent_error();

        let (offset, ..) =
            worst(members().map(|row| (rows[row].worst, rows[row].error, rows[row].variance)))?;
        let scope = head.map_or("the whole stage".to_owned(), |head| format!("head {head}"));
        Some(Trial {
            test: format!("the relative bias of {scope}"),
            offset,
            error: slope(&|row| rows[row].alignment).abs(),
            budget: unavoidable + BIAS_SIGMAS * variance.sqrt(),
        })
    }
}
