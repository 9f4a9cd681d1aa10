//! Whether a copy's sums are further from its original's than rounding can take them.

use super::sums::{BAND, PROJECTIONS, Patch, Rounding, Sums};
use crate::formats::QUANTIZER_ARITHMETIC;
use crate::search::{error_margin, gain_slack};

/// V3 has three million bands, and each exceeds 6σ with a chance of 2e-9.
const SIGMAS: f64 = 6.0;
/// A sketch is stored in float32.
const STORAGE: f64 = f32::EPSILON as f64;

/// The parts of a sketch, for a copy of the same shape.
pub(super) struct Original<'a> {
    pub epsilon: f64,
    pub projections: &'a [f32],
    pub bands: &'a [f32],
}

/// How the magnitude of some elements compares with the original's.
struct Magnitude {
    own: f64,
    original: f64,
    allowed: f64,
}

impl Magnitude {
    /// NaN counts as infinite.
    fn budget_used(&self) -> f64 {
        let error = (self.own - self.original).abs();
        if error == 0.0 { 0.0 } else { (error / self.allowed).min(f64::INFINITY) }
    }

    fn change(&self) -> f64 {
        (self.own / self.original - 1.0).abs()
    }

    fn describe(&self, subject: &str) -> String {
        if self.original == 0.0 {
            return format!("{subject} should be zero");
        }
        let ratio = self.own / self.original;
        let allowed = 100.0 * self.allowed / self.original;
        format!("{subject} are {ratio:.4} times as large, and rounding explains {allowed:.2}%")
    }
}

impl Original<'_> {
    /// What departs, in words.
    pub fn departure(&self, copy: &Sums) -> Option<String> {
        if !copy.bands().all(|band| band.magnitude.is_finite()) {
            return Some("it is not finite".to_owned());
        }
        self.wrong_magnitude(copy).or_else(|| self.wrong_projections(copy))
    }

    fn magnitude(&self, patch: Patch, original: f64, rounding: Rounding) -> Magnitude {
        // The elements of a block share their scale and the original's grid, and so a small error that does not
        // average out within it. A grid of `1 / ε` values in a binade leaves about its own rounding error, `ε / √12`.
        let shared = QUANTIZER_ARITHMETIC + self.epsilon / 12f64.sqrt();
        let noise = match rounding {
            Rounding::None => 0.0,
            // A value may have been rounded twice.
            Rounding::Coherent => patch.bias.min(QUANTIZER_ARITHMETIC * patch.magnitude),
            Rounding::Scattered => {
                // Each element's error is uniform within its step, and each tile's is the sum of two uniform terms.
                let of_elements = SIGMAS * (patch.step_squares / 12.0).sqrt();
                let of_tiles = shared * patch.magnitude.min(SIGMAS * (patch.tile_squares / 6.0).sqrt());
                of_elements.hypot(of_tiles)
            }
            Rounding::Searched => {
                let typical = patch.typical_error();
                SIGMAS * error_margin(typical) * (patch.step_squares / 4.0).sqrt()
                    + gain_slack(typical) * original
            }
        };
        Magnitude { own: patch.magnitude, original, allowed: patch.bias + noise + STORAGE * original }
    }

    fn wrong_magnitude(&self, copy: &Sums) -> Option<String> {
        let pairs = copy.bands().zip(self.bands);
        let bands =
            Vec::from_iter(pairs.map(|(own, &original)| self.magnitude(own, original.into(), copy.rounding)));
        let (rows, columns) = bands.split_at(copy.tiles.len());
        let original = rows.iter().map(|band| band.original).sum();
        let whole = self.magnitude(copy.tiles.iter().flatten().copied().sum(), original, copy.rounding);
        let worst = |axis: &str, bands: &[Magnitude]| {
            let failed = bands.iter().enumerate().filter(|(_, band)| band.budget_used() > 1.0);
            let (index, band) = failed.max_by(|a, b| a.1.budget_used().total_cmp(&b.1.budget_used()))?;
            // A band that is no further off than the whole matrix locates nothing.
            let stands_out = whole.budget_used() <= 1.0 || band.change() > 1.5 * whole.change();
            stands_out.then(|| band.describe(&format!("the {BAND} {axis} from {}", index * BAND)))
        };
        let located = [worst("rows", rows), worst("columns", columns)].into_iter().flatten();
        let located = located.reduce(|rows, columns| format!("{rows}; {columns}"));
        located.or_else(|| (whole.budget_used() > 1.0).then(|| whole.describe("its values")))
    }

    fn wrong_projections(&self, copy: &Sums) -> Option<String> {
        // Laurent and Massart's bound on χ², for the chance exp(−SIGMAS² / 2).
        let count = PROJECTIONS as f64;
        let limit = count + SIGMAS * (2.0 * count).sqrt() + SIGMAS * SIGMAS;
        let whole: Patch = copy.tiles.iter().flatten().copied().sum();
        let margin =
            if copy.rounding == Rounding::Searched { error_margin(whole.typical_error()) } else { 1.0 };
        let mut chi_square = 0.0;
        let mut error = 0.0;
        let mut size = 0.0;
        for (own, original) in copy.projections.iter().zip(self.projections.iter().map(|&sum| f64::from(sum)))
        {
            let square = (own.value - original).powi(2);
            if square > 0.0 {
                chi_square += square / (margin * margin * own.variance + (STORAGE * original).powi(2));
            }
            error += square;
            size += original * original;
        }
        let relative = (error / size).sqrt();
        let allowed = relative * (limit / chi_square).sqrt();
        (chi_square > limit).then(|| {
            format!(
                "its projections have a relative error of {relative:.1e}, and rounding explains {allowed:.1e}"
            )
        })
    }
}
