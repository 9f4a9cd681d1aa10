//! The upstream bugs that goldens are kept for, each as an edit of the model's settings or of a probed value.

use anyhow::{Context, Result};
use dsconform_reference::{Attention, GroupChoice, Hook, Point, Probe, Tensor};

use super::GoldenModel;
use super::coverage::{ATTENTION_OVER_LATENTS, FLOAT16, GROUP_LIMITED, ROTATION};
use crate::judge::Computation;

pub(super) struct Bug {
    /// The `fault` of a golden's `known_divergence`.
    name: &'static str,
    /// The row of the engine table that it belongs to.
    pub(super) block: &'static str,
    /// Makes the reference compute what the engine does.
    pub(super) plant: fn(&mut GoldenModel),
}

const BUGS: &[Bug] = &[
    Bug {
        name: "routed-weights-zero",
        block: GROUP_LIMITED,
        plant: |model| model.settings.experts_mut().for_each(|experts| experts.router.scale = 0.0),
    },
    Bug {
        name: "softmax-scale-without-mscale",
        block: ATTENTION_OVER_LATENTS,
        plant: |model| {
            let yarns = model.settings.latent_attention_mut().filter_map(|mla| mla.rotary.yarn.as_mut());
            yarns.for_each(|yarn| yarn.scales_softmax = false);
        },
    },
    Bug {
        name: "float16-routed-scale-kept",
        block: FLOAT16,
        plant: |model| model.edit = Some(routed_scale_kept),
    },
    Bug {
        name: "query-rotated-by-row",
        block: ROTATION,
        plant: |model| model.edit = Some(rows_taken_for_tokens),
    },
];

pub(super) fn named(fault: &str) -> Result<&'static Bug> {
    BUGS.iter().find(|bug| bug.name == fault).with_context(|| format!("there is no known bug `{fault}`"))
}

/// What a bug makes of the value with this name.
pub(super) type Edit = fn(&GoldenModel, &str, Tensor) -> dsconform_reference::Result<Tensor>;

fn routed_scale_kept(model: &GoldenModel, name: &str, value: Tensor) -> dsconform_reference::Result<Tensor> {
    if name.ends_with("ffn.routed") { model.settings.overflow_scaling.true_scale(&value) } else { Ok(value) }
}

/// The kernel takes the stride between heads for that between tokens. So in one prefill of `T` tokens it turns
/// the first `T` rows of that stride by their row's position, and leaves the rest as they are.
fn rows_taken_for_tokens(
    model: &GoldenModel,
    name: &str,
    value: Tensor,
) -> dsconform_reference::Result<Tensor> {
    let Attention::Latent(mla) = &model.settings.layers[0].attention else { return Ok(value) };
    let rows_per_token = match name.rsplit_once("attn.") {
        Some((_, "q_rope")) => mla.heads,
        Some((_, "k_rope")) => 1 + mla.latent_width / mla.rotary.width,
        _ => return Ok(value),
    };
    let (probe, (tokens, heads, _)) = (Probe::default(), value.dims3()?);
    let positions = &model.golden.trace.positions[..tokens];
    let unturned = mla.rotary.at(&probe, positions)?.inverse()?.apply(&probe, name, &value)?;
    let rows = (0..tokens).flat_map(|token| (0..heads).map(move |head| token * rows_per_token + head));
    let taken = Vec::from_iter(rows.map(|row| positions.get(row).copied().unwrap_or(0)));
    let turned =
        mla.rotary.at(&probe, &taken)?.apply(&probe, name, &unturned.reshape((tokens * heads, 1, ()))?)?;
    turned.reshape(value.shape())
}

/// `computation` with `edit` applied to each of its values.
pub(super) fn edited<'a>(
    computation: Computation<'a>,
    model: &'a GoldenModel,
    edit: Edit,
) -> Computation<'a> {
    Box::new(move |probe| computation(&Probe::new(&Planted { model, edit, probe })))
}

/// Applies an edit, and passes everything on to the judge's probe.
struct Planted<'a> {
    model: &'a GoldenModel<'a>,
    edit: Edit,
    probe: &'a Probe<'a>,
}

impl Hook for Planted<'_> {
    fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
        let (probe, value) = (self.probe, (self.edit)(self.model, point.name, value)?);
        if point.wide { probe.wide() } else { probe.clone() }.visit(point.name, point.origin, value)
    }

    fn choice(
        &self,
        name: &str,
        ranking: &Tensor,
        groups: Option<GroupChoice<'_>>,
        chosen: Vec<Vec<usize>>,
    ) -> dsconform_reference::Result<Vec<Vec<usize>>> {
        self.probe.choose(name, ranking, groups, chosen)
    }
}
