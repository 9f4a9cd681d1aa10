//! The GEMMs: `moe/matmul`, `fp8/matmul`, `v41/matmul` and `layer/linear`.

use super::*;

/// The format of a GEMM's activations or weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Plain(DType),
    E4m3,
    /// e4m3, with a ue8m0 scale for each 32 channels of a row, or of a weight's 32 rows.
    Mx,
    /// Two codes to a byte.
    E2m1,
}

impl Operand {
    /// The bytes of `channels` channels.
    pub fn bytes(self, channels: usize) -> usize {
        match self {
            Self::Plain(dtype) => channels * dtype.size(),
            Self::E4m3 | Self::Mx => channels,
            Self::E2m1 => channels / 2,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(dtype) => dtype.short_name(),
            Self::E4m3 => "e4m3",
            Self::Mx => "mx",
            Self::E2m1 => "e2m1",
        }
    }
}

/// A valid call of any of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    pub x: Operand,
    pub w: Operand,
    /// The names of the weight and of its scales.
    pub w_names: [&'static str; 2],
    pub out_type: DType,
    pub rows: usize,
    pub groups: usize,
    /// Whether `offsets` gives each group its own rows. Otherwise every group has all rows.
    pub is_ragged: bool,
    /// N of the output. The weight has twice as many rows if there is a [`Self::swiglu_limit`].
    pub columns: usize,
    pub k: usize,
    pub x_stride: usize,
    pub out_stride: usize,
    /// Infinite for a SwiGLU without clamps.
    pub swiglu_limit: Option<f32>,
}

impl Gemm {
    pub fn weight_rows(&self) -> usize {
        if self.swiglu_limit.is_some() { 2 * self.columns } else { self.columns }
    }

    pub fn k_blocks(&self) -> usize {
        self.k.div_ceil(GROUP)
    }

    pub fn check_grouped(call: &Call) -> Result<Self, CallError> {
        let [rows, k] = call.inputs.dims("x")?;
        let [groups, _, _] = call.inputs.dims("w")?;
        starts(call, "offsets", groups, rows)?;
        let op = Self::check_with(call, &[rows], &[groups], ["w", "w_scales"], Operand::E4m3)?;
        if op.x == Operand::E4m3 {
            contiguous(&call.inputs, "x_scales", DType::F32, &[rows, k.div_ceil(GROUP)])?;
        }
        Ok(Self { is_ragged: true, ..op })
    }

    pub fn check_fp8(call: &Call) -> Result<Self, CallError> {
        let [rows, _] = call.inputs.dims("x")?;
        activation(call, "x")?;
        for side in ["block_rows", "block_columns"] {
            ensure!(call.settings.count(side)? == GROUP, "`{side}` must be {GROUP}");
        }
        ensure!(call.inputs.require("codes")?.dtype() == DType::F8E4M3, "`codes` must be F8_E4M3");
        Self::check_with(call, &[rows], &[], ["codes", "scales"], Operand::E4m3)
    }

    pub fn check_v41(call: &Call) -> Result<Self, CallError> {
        let [rows, k] = call.inputs.dims("x")?;
        let op = Self::check_with(call, &[rows], &[], ["codes", "scales"], Operand::Mx)?;
        ensure!([op.x, op.w] == [Operand::Mx; 2], "`x` and `codes` must be F8_E4M3");
        ensure!(op.swiglu_limit.is_none(), "there is no SwiGLU in this GEMM");
        contiguous(&call.inputs, "x_scales", DType::F8E8M0, &[rows, k / MX_GROUP])?;
        Ok(op)
    }

    pub fn check_linear(call: &Call) -> Result<Self, CallError> {
        let [rows, groups, _] = call.inputs.dims("x")?;
        ensure!(activation(call, "x")? == activation(call, "w")?, "`x` and `w` must have one type");
        Self::check_with(call, &[rows, groups], &[groups], ["w", "w_scales"], Operand::E4m3)
    }

    /// `rows` are the leading axes of `x` and `out`, and `groups` those of the weight and its scales. `fp8` is
    /// what an e4m3 tensor stands for.
    fn check_with(
        call: &Call,
        rows: &[usize],
        groups: &[usize],
        w_names @ [w, w_scales]: [&'static str; 2],
        fp8: Operand,
    ) -> Result<Self, CallError> {
        let inputs = &call.inputs;
        let out_type = activation_among(&call.outputs, "out")?;
        let x_type = inputs.require("x")?.dtype();
        let w_type = inputs.require(w)?.dtype();
        let k = inputs.require("x")?.row_len();
        let columns = call.outputs.require("out")?.row_len();
        let is_gated = call.settings.flag("swiglu").unwrap_or(false);
        let op = Self {
            x: if x_type == DType::F8E4M3 { fp8 } else { Operand::Plain(activation(call, "x")?) },
            w: match w_type {
                DType::F8E4M3 => fp8,
                DType::U8 => Operand::E2m1,
                _ => Operand::Plain(activation(call, w)?),
            },
            w_names,
            out_type,
            rows: rows[0],
            groups: groups.iter().product(),
            is_ragged: false,
            columns,
            k,
            x_stride: strided(inputs, "x", x_type, &[rows, &[k]].concat())?,
            out_stride: strided(&call.outputs, "out", out_type, &[rows, &[columns]].concat())?,
            swiglu_limit: is_gated.then(|| finite_or(call, "limit", f32::INFINITY)).transpose()?,
        };
        op.check_sizes()?;
        let weight =
            |name, dtype, shape: [usize; 2]| contiguous(inputs, name, dtype, &[groups, &shape].concat());
        weight(w, w_type, [op.weight_rows(), op.w.bytes(k) / w_type.size()])?;
        match op.w {
            Operand::Plain(_) => {}
            Operand::E4m3 => {
                _ = weight(w_scales, DType::F32, [op.weight_rows().div_ceil(GROUP), op.k_blocks()])?
            }
            Operand::E2m1 => _ = weight(w_scales, DType::F8E8M0, [op.weight_rows(), k / MX_GROUP])?,
            Operand::Mx => {
                _ = weight(w_scales, DType::F8E8M0, [op.weight_rows().div_ceil(MX_GROUP), k / MX_GROUP])?
            }
        }
        Ok(op)
    }

    fn check_sizes(&self) -> Result<(), CallError> {
        let Self { x, w, columns, k, .. } = *self;
        let is_pair = match (x, w) {
            (Operand::Plain(_), Operand::Plain(_)) => x == w,
            (Operand::Plain(_), _) => w == Operand::E4m3,
            (_, w) => !matches!(w, Operand::Plain(_)),
        };
        ensure!(is_pair, "{} activations cannot be multiplied by {} weights", x.name(), w.name());
        let unit = match w {
            Operand::E2m1 => GROUP,
            Operand::Mx => MX_GROUP,
            _ => 16,
        };
        ensure!(k > 0 && k.is_multiple_of(unit), "`x` has {k} channels, not a multiple of {unit}");
        // Under SwiGLU the up rows follow the gate rows, and must start at a multiple of half a scale block.
        let unit = if self.swiglu_limit.is_some() && w == Operand::E4m3 { GROUP / 2 } else { 8 };
        ensure!(
            columns > 0 && columns.is_multiple_of(unit),
            "`out` has {columns} columns, not a multiple of {unit}"
        );
        ensure!(self.groups > 0, "the weight has no groups");
        ensure!(self.swiglu_limit.is_none_or(|limit| limit > 0.0), "`limit` must be positive");
        Ok(())
    }
}
