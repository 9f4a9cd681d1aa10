//! One weight as two checkpoints store it.

use super::difference::Difference;
use super::{intervals, searched};
use crate::arrangement::{Arrangement, Heads};
use crate::error::Result;
use crate::formats::WeightFormat;
use crate::layout::Layout;
use crate::matrix::Matrix;
use crate::stored::{StoredWeight, Weight};

/// What is compared of a weight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Piece {
    Whole,
    /// The key or the value rows of MLA's `W_kvb`, which may be in different formats.
    Half(Heads, usize),
    /// Engram's `q` times its `k`.
    GateProduct,
}

pub(super) struct Pair<'a> {
    pub layouts: [&'a Layout; 2],
    pub weights: [Weight<'a>; 2],
    pub piece: Piece,
}

impl Piece {
    /// Those that both `weights` can give.
    pub fn all_of(weights: &[Weight; 2]) -> Vec<Self> {
        let own = weights.iter().find_map(|weight| match weight.arrangement {
            Arrangement::SplitHeads(heads) => Some(vec![Self::Half(heads, 0), Self::Half(heads, 1)]),
            Arrangement::GateProduct { is_one } => {
                Some(Vec::from_iter((!is_one).then_some(Self::GateProduct)))
            }
            Arrangement::AsStored | Arrangement::PairedRows(_) => None,
        });
        own.unwrap_or(vec![Self::Whole])
    }
}

impl<'a> Pair<'a> {
    pub fn name(&self) -> &'a str {
        &self.weights[0].spec.name
    }

    pub fn stored(&self, side: usize) -> &StoredWeight<'a> {
        let weight = &self.weights[side];
        if let Piece::Half(_, half) = self.piece {
            weight.pieces.get(half).unwrap_or(&weight.pieces[0])
        } else {
            weight.coarsest()
        }
    }

    pub fn formats(&self) -> [WeightFormat; 2] {
        [0, 1].map(|side| self.stored(side).format)
    }

    pub fn matrix(&self, side: usize) -> Result<Matrix> {
        let weight = &self.weights[side];
        match self.piece {
            Piece::Whole => weight.matrix(),
            Piece::Half(heads, half) => weight.half(heads, half),
            Piece::GateProduct => Ok(weight
                .matrix()?
                .times(self.layouts[side].named(&self.name().replace(".q", ".k"))?.matrix()?)),
        }
    }

    /// The difference once the first side's rows and columns have these factors.
    pub fn measure(&self, of_rows: Option<Vec<f64>>, of_columns: Option<Vec<f64>>) -> Result<Difference> {
        let is_as_stored = of_rows.is_none() && of_columns.is_none();
        let (a, b) = (self.matrix(0)?.rescaled(of_rows, of_columns), self.matrix(1)?);
        let formats = self.formats();
        let is_rounded =
            |side: usize, matrix: &Matrix| matrix.nearest.is_some() || !formats[side].is_quantized();
        Ok(if formats[0] == formats[1] && a.has_bytes_of(&b) {
            Difference::default()
        } else if is_as_stored && is_rounded(0, &a) && is_rounded(1, &b) {
            intervals::compare([&a, &b], formats)
        } else {
            let copy = usize::from(formats[1].relative_error() >= formats[0].relative_error());
            // A quantiser keeps the size of each row as it is stored. It may shrink a column that it deems unimportant.
            let matrices = [a, b].map(|matrix| match (self.piece, self.weights[copy].arrangement) {
                (Piece::Half(heads, 0), Arrangement::SplitHeads(_)) => matrix.transposed(heads.count),
                _ => matrix,
            });
            searched::compare(&matrices[1 - copy], &matrices[copy])
        })
    }

    /// The message for a `violation`.
    pub fn describe(&self, violation: &str) -> String {
        let [a, b] = [0, 1].map(|side| self.stored(side));
        let (name, other) = (self.name(), a.values.shard.describe());
        b.values
            .defect(format_args!(
                "(`{name}`, {} against {}) differs from {other} {violation}",
                b.format, a.format
            ))
            .to_string()
    }
}
