//! How two matrices differ.

/// The side of the blocks that are counted.
pub(super) const BLOCK: usize = 128;

#[derive(Clone, Debug, Default)]
pub(super) struct Difference {
    pub squares: SumsOfSquares,
    /// The first thing that the formats do not explain. It completes "... differs from the other file".
    pub violation: Option<String>,
}

/// The sums of squares of the error, and of each side's values.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SumsOfSquares {
    pub error: f64,
    pub values: [f64; 2],
}

impl SumsOfSquares {
    #[inline(always)]
    pub fn of(x: f64, y: f64) -> Self {
        Self { error: (x - y) * (x - y), values: [x * x, y * y] }
    }

    #[inline(always)]
    pub fn add(&mut self, other: Self) {
        self.error += other.error;
        self.values = [0, 1].map(|side| self.values[side] + other.values[side]);
    }

    pub fn size(self) -> f64 {
        self.values[0].max(self.values[1])
    }

    pub fn relative_error(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.size()).sqrt() }
    }
}
