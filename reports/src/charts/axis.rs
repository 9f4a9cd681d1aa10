//! The scales of a chart. Values come from files, so each copes with any number.

use std::ops::Range;

/// More labels than this would run into each other.
const MAX_TICKS: usize = 7;

pub(super) struct Axis {
    pub title: String,
    /// Of the values, or of their logarithms.
    span: Range<f64>,
    is_logarithmic: bool,
    /// Values, with their labels.
    pub ticks: Vec<(f64, String)>,
}

/// The least and the greatest of the values that an axis can show.
fn ends(values: impl IntoIterator<Item = f64>) -> Option<[f64; 2]> {
    let usable = values.into_iter().filter(|value| value.abs() < 1e30).map(|value| [value; 2]);
    usable.reduce(|[low, high], [value, _]| [low.min(value), high.max(value)])
}

impl Axis {
    /// Wide enough for the positive `values`.
    pub fn logarithmic(
        title: &str,
        values: impl IntoIterator<Item = f64>,
        label: fn(f64) -> String,
    ) -> Option<Self> {
        let [low, high] = ends(values.into_iter().filter(|&value| value > 1e-30))?.map(f64::log10);
        let margin = 0.05 * (high - low) + 0.2 * (1.0 - (high - low)).max(0.0);
        let span = low - margin..high + margin;
        let decades = span.start.floor() as i32..=span.end.ceil() as i32;
        let ticks = |mantissas: &[f64]| {
            let all =
                decades.clone().flat_map(|decade| mantissas.iter().map(move |own| own * 10f64.powi(decade)));
            Vec::from_iter(all.filter(|value| span.contains(&value.log10())))
        };
        let fine =
            [ticks(&[1.0, 2.0, 5.0]), ticks(&[1.0, 3.0])].into_iter().find(|own| own.len() <= MAX_TICKS);
        let ticks = fine.unwrap_or_else(|| ticks(&[1.0]));
        let step = ticks.len().div_ceil(MAX_TICKS).max(1);
        let ticks = ticks.into_iter().step_by(step).map(|value| (value, label(value))).collect();
        Some(Self { title: title.to_owned(), span, is_logarithmic: true, ticks })
    }

    pub fn linear(
        title: &str,
        values: impl IntoIterator<Item = f64>,
        label: fn(f64) -> String,
    ) -> Option<Self> {
        let [low, high] = ends(values)?;
        let width = (high - low).max(1e-6 * high.abs()).max(1e-6);
        let decade = 10f64.powf((width / MAX_TICKS as f64).log10().floor());
        let steps = [1.0, 2.0, 5.0, 10.0].map(|mantissa| mantissa * decade);
        let step = steps.into_iter().find(|step| width / step < MAX_TICKS as f64)?;
        let span = low - if low == 0.0 { 0.0 } else { 0.04 * width }..low + 1.04 * width;
        let ticks = ((span.start / step).ceil() as i64..=(span.end / step).floor() as i64)
            .map(|own| own as f64 * step);
        let ticks = ticks.map(|value| (value, label(value))).collect();
        Some(Self { title: title.to_owned(), span, is_logarithmic: false, ticks })
    }

    /// A band for each label, with its index in the middle. Only every `step`-th is named.
    pub fn bands<S: ToString>(title: &str, labels: &[S], step: usize) -> Self {
        let ticks =
            labels.iter().zip(0..).step_by(step.max(1)).map(|(label, at)| (f64::from(at), label.to_string()));
        let span = -0.5..labels.len().max(1) as f64 - 0.5;
        Self { title: title.to_owned(), span, is_logarithmic: false, ticks: ticks.collect() }
    }

    /// Bands from the top down.
    pub fn rows<S: ToString>(labels: &[S]) -> Self {
        Self::bands("", labels, 1).reversed()
    }

    pub fn reversed(self) -> Self {
        Self { span: self.span.end..self.span.start, ..self }
    }

    /// How far along `value` lies, from 0 to 1. What is beyond an end is at that end.
    pub fn place(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.max(0.0).log10() } else { value };
        let share = (value - self.span.start) / (self.span.end - self.span.start);
        if share.is_nan() { 1.0 } else { share.clamp(0.0, 1.0) }
    }

    /// The values at its two ends.
    pub fn limits(&self) -> [f64; 2] {
        [self.span.start, self.span.end].map(|end| if self.is_logarithmic { 10f64.powf(end) } else { end })
    }
}
