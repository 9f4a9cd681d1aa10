//! Generates the cases of `--shape`.

use anyhow::{Context, Result, bail, ensure};
use dsconform_tensor::Tensor;

use super::search::Search;
use super::{Effort, Generated, Kind, Plan, Support};
use crate::Op;
use crate::domain::Coordinate;

/// The limit on all tensors of the call together, since they are drawn in host memory.
const MAX_BYTES: usize = 8 << 30;

/// Returns one case for each activation type that the kernel supports at `shape`. A width that `shape` leaves out gets
/// its first published value; everything else is as close to its default as the kernel allows.
pub(crate) fn cases_of_shape(
    op: &dyn Op,
    support: &dyn Support,
    effort: Effort,
    shape: &str,
) -> Result<Plan> {
    let search = Search::new(op, support);
    let domain = search.origin.domain.clone();
    let mut plan = Plan::default();
    let named = domain.parse(shape).with_context(|| op.name())?;
    ensure!(!named.is_empty(), "the shape names no size; write it as `length=32768,queries=4`");
    let sizes = named.iter().filter(|(own, _)| matches!(own, Coordinate::Axis(_)));
    let product = sizes.fold(1usize, |product, &(_, size)| product.saturating_mul(size.max(1)));
    ensure!(product < 1 << 40, "{}: the shape is larger than the limit of 8 GiB", op.name());

    let widths = domain
        .axes
        .iter()
        .enumerate()
        .filter_map(|(index, axis)| Some((Coordinate::Axis(index), *axis.published.first()?)));
    let start = widths.fold(search.origin.clone(), |point, step| {
        Some(point.with(&[step])).filter(|next| op.case_at(&next.with(&named)).is_some()).unwrap_or(point)
    });
    let dtype = Coordinate::Feature(0);
    for choice in 0..domain.features[0].values.len() {
        let fixed = [&[(dtype, choice)], &named[..]].concat();
        let Some(point) = search.near(&start, &fixed).filter(|point| point.get(dtype) == choice) else {
            continue;
        };
        let case = op.case_at(&point).context("an admitted point has a case")?.named(op.name(), "shape");
        let shape_only = case.shape_only();
        let tensors = shape_only.inputs.values().chain(shape_only.outputs.values());
        let bytes: usize = tensors.map(|own: &Tensor| own.storage().len()).sum();
        ensure!(bytes <= MAX_BYTES, "{}: {point} takes {} GiB, and the limit is 8", op.name(), bytes >> 30);
        plan.cases.push(Generated { case, point, kind: Kind::Single, effort });
    }
    if plan.cases.is_empty() {
        let Some(shape_only) = search.shape_only(&start.with(&named)) else {
            bail!("{} has no call with `{shape}`; `dsconform list {0}` has its contract", op.name())
        };
        plan.refused.push((shape.to_owned(), search.support.objections(&shape_only).join("; ")));
    }
    Ok(plan)
}
