//! How far apart one row is in two traces.

pub(super) struct Distance {
    /// The L2 norm of the difference. It is not finite if either row is not.
    pub absolute: f64,
    norms: [f64; 2],
    /// The offset of the element that differs most, and its two values.
    pub worst: (usize, [f64; 2]),
}

impl Distance {
    /// With `may_be_masked`, elements that are `-∞` in both rows are equal.
    pub fn between([a, b]: [&[f64]; 2], may_be_masked: bool) -> Self {
        let is_masked = |&at: &usize| may_be_masked && a[at] == f64::NEG_INFINITY && a[at] == b[at];
        let offsets = || (0..a.len()).filter(|at| !is_masked(at));
        let norm = |value: &dyn Fn(usize) -> f64| offsets().map(|at| value(at).powi(2)).sum::<f64>().sqrt();
        let gap = |at: usize| (a[at] - b[at]).abs();
        let worst = offsets().max_by(|&i, &j| gap(i).total_cmp(&gap(j))).unwrap_or(0);
        Self {
            absolute: norm(&gap),
            norms: [norm(&|at| a[at]), norm(&|at| b[at])],
            worst: (worst, [a[worst], b[worst]]),
        }
    }

    /// The larger norm, so that the order of the traces does not matter.
    pub fn norm(&self) -> f64 {
        self.norms[0].max(self.norms[1]).max(f64::MIN_POSITIVE)
    }

    pub fn relative(&self) -> f64 {
        self.absolute / self.norm()
    }

    /// The logarithm of the ratio of the norms. Rounding and flipped near-ties make it as often positive as negative.
    pub fn log_gain(&self) -> f64 {
        let [a, b] = self.norms.map(|norm| norm.max(f64::MIN_POSITIVE).ln());
        b - a
    }
}

/// The lower median, or 0 of no values.
pub(super) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}
