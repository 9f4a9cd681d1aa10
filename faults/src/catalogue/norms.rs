//! Faults in RMSNorm, and in the final rounding of any kernel.

use super::edits::*;

const ADD_NORM: &str = "fp16/add_norm";
/// The number of channels in a kernel's tile.
const TILE: usize = 256;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "norm-epsilon-dropped",
        ADD_NORM,
        "RMSNorm has no epsilon.",
        "Add `rms_norm_eps` to the mean of the squares.",
    )
    .by(&[Edit::Inputs(|call| set(call, "epsilon", 0.0)), Edit::Model(|model| model.epsilon = 0.0)]),
    fault(
        "norm-weight-plus-one",
        ADD_NORM,
        "RMSNorm multiplies by `1 + weight`, as Gemma's does.",
        "Multiply by the weight itself.",
    )
    .by(&[Edit::Value("norm.weighted", |site, weighted| Ok((weighted + site.latest("unit")?)?))]),
    fault(
        "norm-summed-in-bf16",
        ADD_NORM,
        "RMSNorm accumulates its squares in bfloat16.",
        "Accumulate in float32.",
    )
    .by(&[Edit::Value("squares", summed_in_bf16)]),
    fault(
        "norm-skips-tail-tile",
        ADD_NORM,
        "RMSNorm leaves the channels after the last whole tile of 256 out of its sum.",
        "Round the number of tiles up, and mask the last tile.",
    )
    .by(&[Edit::Value("squares", |site, _| {
        let squares = site.summands()?;
        let axis = squares.rank() - 1;
        let width = squares.dim(squares.rank() - 1)?;
        only_if(width > TILE)?;
        Ok(squares.narrow(axis, 0, width / TILE * TILE)?.sum_keepdim(axis)?)
    })]),
    fault(
        "update-scale-ignored",
        ADD_NORM,
        "The fused add ignores the scale of the sublayer's output.",
        "Multiply `x` by `x_scale` before adding it.",
    )
    .by(&[Edit::Inputs(|call| set(call, "x_scale", 1.0))]),
    fault(
        "output-truncated",
        ADD_NORM,
        "The output is truncated to its type rather than rounded.",
        "Round to nearest even; do not just shift out the low bits.",
    )
    .by(&[Edit::Value("out", |site, out| {
        let format = here(site.scene.dtype.float_format())?;
        each(&out, |x| if x.is_finite() { (x / format.ulp(x)).trunc() * format.ulp(x) } else { x })
    })]),
];
