//! Matrices that are made of others.

use std::sync::OnceLock;

use super::Matrix;
use super::decoder::{Decoder, Plane};

impl Matrix {
    /// `rows` rows, each of which `place` finds as the number of a source and a row of it.
    pub fn gathered(
        sources: Vec<Matrix>,
        rows: usize,
        place: impl Fn(usize) -> (usize, usize) + Send + Sync + 'static,
    ) -> Self {
        Self {
            rows,
            columns: sources[0].columns,
            nearest: sources[0]
                .nearest
                .filter(|_| sources.iter().all(|own| own.nearest == sources[0].nearest)),
            underflow: sources.iter().map(|source| source.underflow).fold(0.0, f64::max),
            decoder: Box::new(Gathered { sources, place }),
        }
    }

    /// Transposes each of the `count` matrices that lie above each other in this one.
    pub fn transposed(self, count: usize) -> Self {
        Self {
            rows: count * self.columns,
            columns: self.rows / count,
            // Its groups would run down the columns.
            nearest: self.nearest.filter(|nearest| nearest.group.is_none()),
            underflow: self.underflow,
            decoder: Box::new(Transposed {
                height: self.rows / count,
                source: self,
                planes: Default::default(),
            }),
        }
    }

    /// Multiplies each row, and each column, by its factor.
    pub fn rescaled(self, of_rows: Option<Vec<f64>>, of_columns: Option<Vec<f64>>) -> Self {
        if of_rows.is_none() && of_columns.is_none() {
            return self;
        }
        let of_rows = of_rows.unwrap_or_else(|| vec![1.0; self.rows]);
        let of_columns = of_columns.unwrap_or_else(|| vec![1.0; self.columns]);
        let (rows, columns) = (self.rows, self.columns);
        Self {
            rows,
            columns,
            nearest: None,
            underflow: 0.0,
            decoder: Box::new(Rescaled { source: self, of_rows, of_columns }),
        }
    }

    /// Multiplies each element by that of `other`, in float32.
    pub fn times(self, other: Self) -> Self {
        let (rows, columns) = (self.rows, self.columns);
        Self { rows, columns, nearest: None, underflow: 0.0, decoder: Box::new(Product([self, other])) }
    }

    pub fn ones(rows: usize, columns: usize) -> Self {
        Self { rows, columns, nearest: None, underflow: 0.0, decoder: Box::new(Ones) }
    }
}

struct Gathered<Place> {
    sources: Vec<Matrix>,
    place: Place,
}

impl<Place: Fn(usize) -> (usize, usize) + Send + Sync> Decoder for Gathered<Place> {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        let (source, row) = (self.place)(row);
        self.sources[source].decoder.decode(row, first_column, out);
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        let (source, row) = (self.place)(row);
        self.sources[source].decoder.read(plane, row, out);
    }
}

/// A row has an element of many stored blocks, so each plane is expanded whole. That is 64 MiB for V3's keys.
struct Transposed {
    source: Matrix,
    /// The rows of each stored matrix.
    height: usize,
    planes: [OnceLock<Vec<f64>>; 4],
}

impl Transposed {
    fn row(&self, plane: Plane, row: usize) -> &[f64] {
        let Self { source, height, planes } = self;
        let expand = || {
            let mut all = vec![0.0; source.rows * source.columns];
            let mut stored = vec![0.0; source.columns];
            for index in 0..source.rows {
                source.decoder.read(plane, index, &mut stored);
                let column = &mut all[index / height * height * source.columns + index % height..];
                column.iter_mut().step_by(*height).zip(&stored).for_each(|(out, value)| *out = *value);
            }
            all
        };
        &planes[plane as usize].get_or_init(expand)[row * height..][..*height]
    }
}

impl Decoder for Transposed {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        out.copy_from_slice(&self.row(Plane::Values, row)[first_column..][..out.len()]);
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        out.copy_from_slice(self.row(plane, row));
    }
}

struct Rescaled {
    source: Matrix,
    of_rows: Vec<f64>,
    of_columns: Vec<f64>,
}

impl Decoder for Rescaled {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        self.source.decoder.decode(row, first_column, out);
        for (value, factor) in out.iter_mut().zip(&self.of_columns[first_column..]) {
            *value *= factor * self.of_rows[row];
        }
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        if plane != Plane::Errors {
            return self.decode(row, 0, out);
        }
        self.source.decoder.read(plane, row, out);
        for (error, factor) in out.iter_mut().zip(&self.of_columns) {
            *error = (*error + self.source.underflow) * (factor * self.of_rows[row]).abs();
        }
    }
}

struct Product([Matrix; 2]);

impl Decoder for Product {
    fn decode(&self, row: usize, first_column: usize, out: &mut [f64]) {
        self.0[0].decoder.decode(row, first_column, out);
        out.iter_mut()
            .zip(&self.0[1].row(row)[first_column..])
            .for_each(|(value, factor)| *value = f64::from((*value * factor) as f32));
    }

    fn read(&self, plane: Plane, row: usize, out: &mut [f64]) {
        if plane != Plane::Errors {
            return self.decode(row, 0, out);
        }
        out.fill(0.0);
        let mut errors = out.to_vec();
        for (own, other) in self.0.iter().zip(self.0.iter().rev()) {
            own.decoder.read(plane, row, &mut errors);
            let terms = errors.iter().zip(other.row(row)).map(|(error, factor)| error * factor.abs());
            out.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
}

struct Ones;

impl Decoder for Ones {
    fn decode(&self, _: usize, _: usize, out: &mut [f64]) {
        out.fill(1.0);
    }

    fn read(&self, plane: Plane, _: usize, out: &mut [f64]) {
        out.fill(f64::from(plane != Plane::Errors));
    }
}
