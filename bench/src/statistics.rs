//! Summaries of noisy times, and bounds on the ratio of two.
//!
//! A shared machine now and then stalls a measurement by any amount. So the bounds are Yuen's: Student's `t` about a
//! trimmed mean of logarithms.

use dsconform_judge::student;
use itertools::Itertools;

/// Leaves 0.5% of a normal distribution on each side.
const SIGMAS: f64 = 2.576;
/// With fewer values there are no bounds.
pub(crate) const LEAST_VALUES: usize = 6;

/// The value that `share` of the others lie below. There must be one.
pub(crate) fn quantile(values: &[f64], share: f64) -> f64 {
    let sorted = values.iter().copied().sorted_by(f64::total_cmp).collect_vec();
    let rank = share * (values.len() - 1) as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    below + (above - below) * rank.fract()
}

pub(crate) fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// The logarithm of a typical value, and how well it is known.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    logarithm: f64,
    variance: f64,
    freedom: f64,
}

impl Estimate {
    /// Without the lowest and the highest fifth. `None` if the values are too few, or are not all positive numbers.
    pub fn of(values: &[f64]) -> Option<Self> {
        let logarithms = values.iter().map(|value| value.ln()).sorted_by(f64::total_cmp).collect_vec();
        if logarithms.len() < LEAST_VALUES || !logarithms.iter().all(|logarithm| logarithm.is_finite()) {
            return None;
        }
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let kept = &logarithms[values.len() / 5..values.len() - values.len() / 5];
        let winsorized =
            Vec::from_iter(logarithms.iter().map(|own| own.clamp(kept[0], kept[kept.len() - 1])));
        let centre = mean(&winsorized);
        let freedom = kept.len() as f64 - 1.0;
        let squares: f64 = winsorized.iter().map(|own| (own - centre).powi(2)).sum();
        Some(Self { logarithm: mean(kept), variance: squares / (freedom * (freedom + 1.0)), freedom })
    }

    /// The ratio to an independent one. The degrees of freedom are Welch's.
    pub fn over(self, other: Self) -> Self {
        let variance = self.variance + other.variance;
        let freedom = variance.powi(2)
            / (self.variance.powi(2) / self.freedom + other.variance.powi(2) / other.freedom);
        Self {
            logarithm: self.logarithm - other.logarithm,
            variance,
            freedom: freedom.max(self.freedom.min(other.freedom)),
        }
    }

    pub fn value(self) -> f64 {
        self.logarithm.exp()
    }

    /// With 99% confidence.
    pub fn bounds(self) -> [f64; 2] {
        let margin = student(SIGMAS, self.freedom) * self.variance.sqrt();
        [self.logarithm - margin, self.logarithm + margin].map(f64::exp)
    }
}

#[cfg(test)]
mod tests {
    use dsconform_tensor::Generator;

    use super::*;

    #[test]
    fn the_bounds_hold_the_truth_99_times_in_100_despite_stalls() {
        let mut random = Generator::new(0, "bounds");
        let mut times = |typical: f64, count| {
            let time =
                |_| typical * (0.05 * random.bell()).exp() * if random.below(30) == 0 { 3.0 } else { 1.0 };
            Estimate::of(&Vec::from_iter((0..count).map(time))).unwrap()
        };
        let bounds = Vec::from_iter((0..3000).map(|_| times(1.1, 12).over(times(1.0, 16)).bounds()));
        let misses = bounds.iter().filter(|[low, high]| !(*low..*high).contains(&1.1)).count();
        assert!((10..=50).contains(&misses), "{misses}");
    }

    #[test]
    fn too_few_or_impossible_times_have_no_bounds() {
        assert_eq!(
            Estimate::of(&[2.0; 6]).unwrap().over(Estimate::of(&[1.0; 6]).unwrap()).bounds(),
            [2.0; 2]
        );
        for values in [&[1.0; 5][..], &[1.0, 1.0, 1.0, 1.0, 1.0, 0.0], &[-1.0; 9]] {
            assert!(Estimate::of(values).is_none());
        }
    }
}
