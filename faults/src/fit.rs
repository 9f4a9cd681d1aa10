//! Finds the value of one setting that explains a failure, by least squares on the failed stage.

use anyhow::Result;
use dsconform_reports::{Explanation, FittedSetting};

use crate::MODEL;
use crate::failure::{Cause, Failure};
use crate::nudge::{Nudge, Reach, Setting};

/// Each setting and reach, with the sizes to start from. RoPE is periodic, so its settings need several.
const SEARCHES: &[(Setting, Reach, &[f64])] = &[
    (Setting::SoftmaxScale, Reach::Everywhere, &[0.01]),
    (Setting::RoutedScale, Reach::Everywhere, &[0.01]),
    (Setting::Epsilon, Reach::OutsideAttention, &[9.0]),
    (Setting::Epsilon, Reach::InsideAttention, &[9.0]),
    (Setting::Epsilon, Reach::Everywhere, &[9.0]),
    (Setting::RotaryAmplitude, Reach::Everywhere, &[0.01]),
    (Setting::RotaryDirection, Reach::Everywhere, &[BACKWARDS]),
    (Setting::RotaryDirection, Reach::Heads { first: 0, step: 1 }, &[BACKWARDS]),
    (Setting::RotaryBase, Reach::Everywhere, &[1e-3, -0.99, -0.9, -0.8, -0.5, 1.0, 4.0, 9.0, 49.0, 99.0]),
    (Setting::RotaryFrequencies, Reach::Everywhere, &[1e-5, -0.975, -0.75, -0.5, 1.0]),
    (Setting::Position, Reach::Everywhere, &[1.0, -1.0]),
    (Setting::Position, Reach::Decode, &[1.0, -1.0, 2.0, -2.0]),
    (Setting::SoftmaxScale, Reach::Decode, &[0.01]),
];
/// What is tried on single heads, if no setting of them all fits.
const HEAD_SEARCHES: [(Setting, f64); 2] =
    [(Setting::RotaryDirection, BACKWARDS), (Setting::SoftmaxScale, 0.01)];
const BACKWARDS: f64 = -2.0;
/// Heads are first tried in this many groups, so that 128 of them take 24 passes.
const HEAD_GROUPS: usize = 16;
/// Secant steps. They reach float32's precision in about five.
const MOST_STEPS: usize = 8;
/// A step must promise to remove this fraction of the squared error that is left.
const LEAST_GAIN: f64 = 1e-3;
/// A setting must explain this fraction of the squared error. An unrelated direction explains one over the error's
/// degrees of freedom, and a bias that only just fails explains some 25 times that.
const LEAST_EXPLAINED: f64 = 0.02;
/// Testing a fit takes replicas, so only the best few are.
const MOST_TESTED: usize = 3;

/// The stage under one nudge.
struct Trial {
    nudge: Nudge,
    /// `observed − exact`, relative to each row's size. What is not finite is 0.
    errors: Vec<f64>,
    /// Their sum of squares.
    left: f64,
}

struct Fitter<'a> {
    failure: &'a dyn Failure,
    /// Is called before each pass, and its error ends the search.
    tick: &'a dyn Fn() -> Result<()>,
    observed: &'a [f64],
    /// One over the norm of each element's row.
    weights: Vec<f64>,
    /// The errors without a nudge.
    errors: Vec<f64>,
}

/// The setting, if any, with whose fitted value the failure is within budget, and the explanation that says so.
pub(crate) fn fit_setting(
    failure: &dyn Failure,
    tick: &dyn Fn() -> Result<()>,
) -> Result<Option<(Nudge, Explanation)>> {
    let failed = failure.stage();
    let Some(observation) = failed.evidence.value(failed.stage) else { return Ok(None) };
    let correct = &failed.exact.values[failed.stage];
    let weights = correct.chunks(observation.row_len).flat_map(|row| {
        let norm =
            row.iter().filter(|value| value.is_finite()).map(|value| value * value).sum::<f64>().sqrt();
        std::iter::repeat_n(norm.recip(), row.len())
    });
    let mut fitter = Fitter {
        failure,
        tick,
        observed: &observation.values,
        weights: weights.collect(),
        errors: Vec::new(),
    };
    fitter.errors = fitter.errors_against(correct);

    let broad = SEARCHES.iter().map(|&(setting, reach, starts)| fitter.search(setting, reach, starts));
    let mut found = fitter.first_that_passes(broad)?;
    if found.is_none() {
        found =
            fitter.first_that_passes(HEAD_SEARCHES.into_iter().map(|search| fitter.search_heads(search)))?;
    }
    let source = if failure.op() == MODEL { "the config's" } else { "the call's" };
    Ok(found.map(|nudge| {
        let (fitted, sentence) = in_words(nudge, source);
        (nudge, Explanation::of_setting(fitted, sentence))
    }))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Fitter<'_> {
    fn errors_against(&self, exact: &[f64]) -> Vec<f64> {
        let errors = self
            .observed
            .iter()
            .zip(exact)
            .zip(&self.weights)
            .map(|((got, exact), weight)| (got - exact) * weight);
        errors.map(|error| if error.is_finite() { error } else { 0.0 }).collect()
    }

    /// `None` if the nudge changes nothing, or makes values that are not finite.
    fn trial(&self, nudge: Nudge) -> Result<Option<Trial>> {
        (self.tick)()?;
        let Ok(Some(exact)) = self.failure.exact_with(Cause::Setting(nudge)) else { return Ok(None) };
        let values = exact.values.get(self.failure.stage().stage);
        let errors = values
            .filter(|values| values.iter().all(|value| !value.is_nan()))
            .map(|values| self.errors_against(values));
        Ok(errors.filter(|errors| *errors != self.errors).map(|errors| Trial {
            nudge,
            left: dot(&errors, &errors),
            errors,
        }))
    }

    /// The best size for one setting, if it explains enough of the error.
    fn search(&self, setting: Setting, reach: Reach, starts: &[f64]) -> Result<Option<Trial>> {
        let mut best = None::<Trial>;
        for &size in starts {
            let Some(trial) = self.trial(Nudge { setting, reach, size })? else { return Ok(None) };
            best = Some(best.filter(|best| best.left <= trial.left).unwrap_or(trial));
        }
        let Some(mut best) = best else { return Ok(None) };
        if setting != Setting::RotaryDirection {
            best = self.refine(best)?;
        }
        Ok(Some(best).filter(|best| best.left < (1.0 - LEAST_EXPLAINED) * dot(&self.errors, &self.errors)))
    }

    /// Gauss-Newton steps, with a secant for the derivative.
    fn refine(&self, mut best: Trial) -> Result<Trial> {
        let mut size = 1.001 * best.nudge.size;
        for _ in 0..MOST_STEPS {
            let Some(mut other) = self.trial(Nudge { size, ..best.nudge })? else { break };
            if other.left < best.left {
                std::mem::swap(&mut best, &mut other);
            }
            let change =
                Vec::from_iter(best.errors.iter().zip(&other.errors).map(|(own, other)| own - other));
            let share = dot(&best.errors, &change) / dot(&change, &change);
            if !share.is_finite() || share * dot(&best.errors, &change) < LEAST_GAIN * best.left {
                break;
            }
            size = best.nudge.size + share * (other.nudge.size - best.nudge.size);
            // A factor cannot be negative.
            if best.nudge.setting != Setting::Position {
                size = size.max(-1.0);
            }
        }
        Ok(best)
    }

    /// The same for the one head whose change is most like the error.
    fn search_heads(&self, (setting, size): (Setting, f64)) -> Result<Option<Trial>> {
        // Heads past the last change nothing, which ends each list.
        let likeliest = |firsts: &mut dyn Iterator<Item = usize>, step: usize| -> Result<Option<usize>> {
            let mut best = (0.0, None);
            for first in firsts {
                let Some(trial) = self.trial(Nudge { setting, reach: Reach::Heads { first, step }, size })?
                else {
                    break;
                };
                let change =
                    Vec::from_iter(self.errors.iter().zip(&trial.errors).map(|(own, other)| own - other));
                let explained = dot(&self.errors, &change).powi(2) / dot(&change, &change);
                if explained > best.0 {
                    best = (explained, Some(first));
                }
            }
            Ok(best.1)
        };
        let Some(group) = likeliest(&mut (0..HEAD_GROUPS), HEAD_GROUPS)? else { return Ok(None) };
        let Some(first) = likeliest(&mut (group..).step_by(HEAD_GROUPS), usize::MAX)? else {
            return Ok(None);
        };
        self.search(setting, Reach::Heads { first, step: usize::MAX }, &[size])
    }

    fn first_that_passes(
        &self,
        searches: impl Iterator<Item = Result<Option<Trial>>>,
    ) -> Result<Option<Nudge>> {
        let without_errors = |trial: Trial| (trial.nudge, trial.left);
        let fits = searches.filter_map(|found| found.map(|trial| trial.map(without_errors)).transpose());
        let mut fits = fits.collect::<Result<Vec<_>>>()?;
        fits.sort_by(|a, b| a.1.total_cmp(&b.1));
        for &(nudge, left) in fits.iter().take(MOST_TESTED) {
            let nudge = self.simplest(nudge, left)?;
            if self.failure.passes_with(Cause::Setting(nudge)).unwrap_or(false) {
                return Ok(Some(nudge));
            }
        }
        Ok(None)
    }

    /// `nudge` with the fewest digits that leave about as little of the error as its own `left`.
    fn simplest(&self, nudge: Nudge, left: f64) -> Result<Nudge> {
        let explained = dot(&self.errors, &self.errors) - left;
        for digits in 0..6 {
            let rounded = Nudge { size: format!("{:.digits$e}", nudge.size).parse()?, ..nudge };
            // The implementation rounded its own setting to float32.
            let is_same =
                (rounded.size - nudge.size).abs() < f64::from(f32::EPSILON) * (1.0 + nudge.size).abs();
            if is_same
                || self.trial(rounded)?.is_some_and(|trial| trial.left <= left + 0.01 * left.min(explained))
            {
                return Ok(rounded);
            }
        }
        Ok(nudge)
    }
}

fn in_words(Nudge { setting, reach, size }: Nudge, source: &str) -> (FittedSetting, String) {
    // Float32 has the digits that a fit can tell, and hides float64's in `1 + size`.
    let factor = (1.0 + size) as f32;
    let place = match reach {
        Reach::Everywhere => None,
        Reach::Decode => Some("in decode".to_owned()),
        Reach::Heads { step: 1, .. } => Some("in the queries".to_owned()),
        Reach::Heads { first, .. } => Some(format!("in head {first}")),
        Reach::InsideAttention => Some("inside attention".to_owned()),
        Reach::OutsideAttention => Some("outside attention".to_owned()),
    };
    let suffix = place.as_ref().map_or(String::new(), |place| format!(" {place}"));
    let subject = setting.label().replacen("the", "The", 1);
    let sentence = match (setting, reach) {
        (Setting::RotaryDirection, Reach::Heads { first, step: usize::MAX }) => {
            format!("Head {first} rotates backwards.")
        }
        (Setting::RotaryDirection, _) => format!("RoPE rotates backwards{suffix}."),
        (Setting::Position, _) => {
            format!(
                "{subject} are {} too {}{suffix}.",
                size.abs() as f32,
                if size > 0.0 { "large" } else { "small" }
            )
        }
        (Setting::RotaryFrequencies, _) => format!("{subject} are {factor} times {source}."),
        _ => format!("{subject} is {factor} times {source}{suffix}."),
    };
    let value = if setting == Setting::Position { size } else { 1.0 + size };
    let key = match setting {
        Setting::SoftmaxScale => "softmax_scale",
        Setting::Epsilon => "epsilon",
        Setting::RotaryBase => "rope_theta",
        Setting::Position => "position",
        Setting::RotaryFrequencies => "rope_frequencies",
        Setting::RotaryAmplitude => "rope_amplitude",
        Setting::RotaryDirection => "rope_direction",
        Setting::RoutedScale => "routed_scaling_factor",
    };
    (FittedSetting { setting: key.to_owned(), place, value }, sentence)
}
