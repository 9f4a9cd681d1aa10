//! The tensors that store one weight, and the slice of them that is its own.

use std::ops::Range;

use dsconform_reference::WeightSpec;
use dsconform_reference::stage::has_ending;

use crate::declared::{Declared, refusal};
use crate::error::{CheckpointError, Result};
use crate::layout::{Layout, Placement, rows_and_columns};
use crate::names::Part;
use crate::store::Located;

#[derive(Clone)]
pub(crate) struct Parts<'a> {
    pub spec: &'a WeightSpec,
    pub placement: Placement<'a>,
    pub declared: &'a Declared,
    pub values: Located<'a>,
    pub scales: Option<Located<'a>>,
    /// A scale of the whole matrix, and whether it is stored as a divisor.
    pub global: Option<(Located<'a>, bool)>,
    pub input_scale: Option<Located<'a>>,
    pub zero_points: Option<Located<'a>>,
    pub offsets: Option<Located<'a>>,
    pub group_index: Option<Located<'a>>,
}

impl<'a> Parts<'a> {
    /// `None` if the checkpoint has its scales but not its values.
    pub fn find(layout: &'a Layout, spec: &'a WeightSpec, placement: Placement<'a>) -> Result<Option<Self>> {
        let group = placement.group;
        let part = |part| layout.part(group, part);
        for &(kind, id) in &layout.groups[group] {
            if let Part::Foreign(name) = kind {
                return Err(refuse(layout.store.locate(id)?, name));
            }
        }
        let Some(values) = part(Part::Values)? else { return Ok(None) };
        let global = match (part(Part::GlobalFactor)?, part(Part::GlobalDivisor)?) {
            (Some(factor), Some(divisor)) => {
                return Err(divisor.defect(format_args!("contradicts `{}`", factor.name)));
            }
            (factor, divisor) => factor.or(divisor).map(|global| (global, divisor.is_some())),
        };
        Ok(Some(Self {
            spec,
            placement,
            declared: &layout.declared,
            values,
            scales: part(Part::Scales)?,
            global,
            input_scale: part(Part::InputScale)?,
            zero_points: part(Part::ZeroPoints)?,
            offsets: part(Part::Offsets)?,
            group_index: part(Part::GroupIndex)?,
        }))
    }

    pub fn columns(&self) -> usize {
        rows_and_columns(&self.spec.shape).1
    }

    /// The rows of one stored matrix, of which a fused weight is only some.
    pub fn stored_rows(&self) -> usize {
        self.placement.first_row.count
    }

    /// The number of the weight's matrix in a stack of experts.
    pub fn slice(&self) -> usize {
        self.placement.expert.map_or(0, |expert| expert.index)
    }

    /// The bytes of some of the weight's own `rows`, in a `tensor` that has a row for each row of the matrix.
    pub fn bytes_of(&self, tensor: Located, rows: Range<usize>) -> Range<usize> {
        let first = self.slice() * self.stored_rows() + self.placement.first_row.index;
        (first + rows.start) * tensor.entry.row_bytes()..(first + rows.end) * tensor.entry.row_bytes()
    }

    /// The shape of a tensor that holds something of `shape` for each expert.
    pub fn stacked(&self, shape: &[usize]) -> Vec<usize> {
        self.placement.expert.iter().map(|expert| expert.count).chain(shape.iter().copied()).collect()
    }

    /// The shape of a tensor that has `width` elements for each row of the matrix.
    pub fn with_width(&self, width: usize) -> Vec<usize> {
        match &self.spec.shape[..] {
            [] => Vec::new(),
            [_, _] => self.stacked(&[self.stored_rows(), width]),
            [outer @ .., _] => [outer, &[width]].concat(),
        }
    }

    pub fn has_shape(&self, tensor: Located, expected: &[usize]) -> bool {
        match tensor.entry.shape[..] {
            // This matrix is block-diagonal, and some engines keep its blocks apart.
            [groups, rows, width] if has_ending(&self.spec.name, "wo_a") => {
                [groups * rows, width] == expected
            }
            _ => tensor.has_shape(expected),
        }
    }

    /// `source` says where the `expected` shape comes from, and ends in a verb.
    pub fn require_shape(&self, tensor: Located, expected: &[usize], source: &str) -> Result<()> {
        if self.has_shape(tensor, expected) {
            return Ok(());
        }
        let shape = &tensor.entry.shape;
        let is_transposed = match (&shape[..], expected) {
            ([outer @ .., a, b], [expected @ .., c, d]) => outer == expected && (a, b) == (d, c),
            _ => false,
        };
        let hint = if is_transposed { ": it is transposed wrongly" } else { "" };
        Err(tensor.defect(format_args!("has shape {shape:?}, but {source} {expected:?}{hint}")))
    }

    /// The error for a matrix whose `scales` have a type that no format gives them.
    pub fn require_float(&self, scales: Located) -> Result<()> {
        match scales.entry.dtype {
            dtype if dtype.is_float() => Ok(()),
            dtype => {
                Err(scales.defect(format_args!("has the type {dtype}, but a scale must be floating-point")))
            }
        }
    }

    pub fn check_global(&self) -> Result<()> {
        let Placement { expert, member, .. } = self.placement;
        let experts = expert.map_or(1, |expert| expert.count);
        self.global.map_or(Ok(()), |(global, _)| require_count(global, &[experts, experts * member.count]))
    }

    pub fn global_factor(&self) -> Result<f64> {
        let Some((tensor, divides)) = self.global else { return Ok(1.0) };
        let value = self.own_element(tensor)?;
        Ok(if divides { value.recip() } else { value })
    }

    /// This weight's element of a `tensor` that has one for each matrix, one for each expert, or one for all.
    pub fn own_element(&self, tensor: Located) -> Result<f64> {
        let Placement { expert, member, .. } = self.placement;
        let count = tensor.entry.element_count();
        let experts = expert.map_or(1, |expert| expert.count);
        require_count(tensor, &[1, experts, experts * member.count])?;
        let each = (count / experts).max(1);
        let index = (self.slice() * each + member.index % each) % count;
        let dtype = tensor.entry.dtype;
        Ok(dtype.decode(&tensor.map(index * dtype.size()..(index + 1) * dtype.size())?))
    }

    /// The error for a weight in the format `name`, which is not supported.
    pub fn refuse(&self, name: &str) -> CheckpointError {
        refuse(self.values, name)
    }
}

fn require_count(tensor: Located, counts: &[usize]) -> Result<()> {
    if tensor.entry.blocks.is_none() && counts.contains(&tensor.entry.element_count()) {
        return Ok(());
    }
    let shape = &tensor.entry.shape;
    Err(tensor.defect(format_args!("has shape {shape:?}, but should hold one scale per matrix")))
}

fn refuse(tensor: Located, name: &str) -> CheckpointError {
    let cause = format!("tensor `{}`: {}", tensor.name, refusal(name));
    CheckpointError::unusable(tensor.shard.describe(), cause)
}
