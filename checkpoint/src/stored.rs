//! A weight as the headers describe it: tensors of the right shapes, in a known format.

use std::ops::{Deref, Range};

use dsconform_reference::WeightSpec;

use crate::arrangement::{Arrangement, Heads};
use crate::error::Result;
use crate::formats::{Parts, WeightFormat};
use crate::layout::{Layout, rows_and_columns};
use crate::matrix::Matrix;

/// A weight in the shape that the checkpoint gives it.
#[derive(Clone)]
pub(crate) struct StoredWeight<'a> {
    pub format: WeightFormat,
    parts: Parts<'a>,
}

impl<'a> Deref for StoredWeight<'a> {
    type Target = Parts<'a>;

    fn deref(&self) -> &Parts<'a> {
        &self.parts
    }
}

impl StoredWeight<'_> {
    pub fn rows(&self) -> Range<usize> {
        0..rows_and_columns(&self.spec.shape).0
    }

    /// Maps the weight's own rows, and their scales.
    pub fn matrix(&self) -> Result<Matrix> {
        self.format.kind().open(self, self.rows())
    }
}

/// One of the reference's weights.
#[derive(Clone)]
pub(crate) struct Weight<'a> {
    pub spec: &'a WeightSpec,
    pub arrangement: Arrangement,
    /// There are two if its heads are split, and otherwise one.
    pub pieces: Vec<StoredWeight<'a>>,
}

impl Layout {
    /// The reference's weight `name`, with its shapes and format checked.
    pub fn named(&self, name: &str) -> Result<Weight<'_>> {
        let unknown = || self.store.folder.unusable("", format_args!("the model has no weight `{name}`"));
        self.weight(self.spec(name).ok_or_else(unknown)?)
    }

    pub fn weight<'a>(&'a self, spec: &'a WeightSpec) -> Result<Weight<'a>> {
        let (arrangement, pieces) = self.pieces(spec);
        Ok(Weight {
            spec,
            arrangement,
            pieces: pieces.iter().map(|piece| self.stored(piece)).collect::<Result<_>>()?,
        })
    }

    /// One of [`Self::pieces`].
    pub fn stored<'a>(&'a self, spec: &'a WeightSpec) -> Result<StoredWeight<'a>> {
        let missing = || match self.spec(&spec.name).is_some()
            || self.store.container.conventions().is_self_contained
        {
            true => self.store.missing(&self.store.container.usual_name(&self.settings, &spec.name)),
            false => self.store.missing(&spec.name),
        };
        let parts = Parts::find(self, spec, self.place(spec).ok_or_else(missing)?)?.ok_or_else(missing)?;
        Ok(StoredWeight { format: WeightFormat::of(&parts)?, parts })
    }
}

impl<'a> Weight<'a> {
    /// The piece that speaks for the whole weight.
    pub fn coarsest(&self) -> &StoredWeight<'a> {
        let error = |piece: &StoredWeight| piece.format.relative_error();
        self.pieces[1..].iter().fold(&self.pieces[0], |coarsest, piece| {
            if error(piece) > error(coarsest) { piece } else { coarsest }
        })
    }

    pub fn format(&self) -> WeightFormat {
        self.coarsest().format
    }

    pub fn matrix(&self) -> Result<Matrix> {
        let (rows, columns) = rows_and_columns(&self.spec.shape);
        Ok(match self.arrangement {
            Arrangement::AsStored | Arrangement::GateProduct { is_one: false } => self.pieces[0].matrix()?,
            Arrangement::GateProduct { is_one: true } => Matrix::ones(rows, columns),
            Arrangement::PairedRows(width) => {
                Matrix::gathered(vec![self.pieces[0].matrix()?], rows, move |row| {
                    (0, row / width * width + row % (width / 2) * 2 + row % width / (width / 2))
                })
            }
            Arrangement::SplitHeads(heads @ Heads { key_rows, value_rows, .. }) => {
                Matrix::gathered(vec![self.half(heads, 0)?, self.half(heads, 1)?], rows, move |row| {
                    match (row / (key_rows + value_rows), row % (key_rows + value_rows)) {
                        (head, row) if row < key_rows => (0, head * key_rows + row),
                        (head, row) => (1, head * value_rows + row - key_rows),
                    }
                })
            }
        })
    }

    /// Some of its rows. Only an Engram table is cut, and that is stored as it is.
    pub fn slab(&self, rows: Range<usize>) -> Result<Matrix> {
        match self.arrangement {
            Arrangement::AsStored => self.pieces[0].format.kind().open(&self.pieces[0], rows),
            _ => self.matrix(),
        }
    }

    /// Of MLA's `W_kvb`, every head's `U_h` (half 0) or `V_h` (half 1), however it is stored.
    pub fn half(&self, Heads { count, key_rows, value_rows }: Heads, half: usize) -> Result<Matrix> {
        let (first, height) = [(0, key_rows), (key_rows, value_rows)][half];
        Ok(match &self.pieces[..] {
            [keys, _] if half == 0 => keys.matrix()?.transposed(count),
            [_, values] => values.matrix()?,
            _ => Matrix::gathered(vec![self.matrix()?], count * height, move |row| {
                (0, row / height * (key_rows + value_rows) + first + row % height)
            }),
        })
    }
}
