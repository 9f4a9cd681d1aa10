//! A nudge changes one scalar setting by a given amount, through the values that the reference probes.
//!
//! A small one gives the derivative of every stage with respect to the setting. A fitted one explains a failure.

use std::cell::Cell;

use dsconform_reference::math::{map, matrix, tensor};
use dsconform_reference::stage::{has_ending, has_part};
use dsconform_reference::{Chosen, Hook, Point, Probe, Result, Tensor, TopK};

use crate::site::Seen;

/// What a nudge of size `s` changes. Each is multiplied by `1 + s`, but for the position, to which `s` is added.
#[allow(missing_docs, reason = "`Setting::label` names each")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    SoftmaxScale,
    Epsilon,
    RotaryBase,
    Position,
    RotaryFrequencies,
    RotaryAmplitude,
    /// RoPE's sine. At `s = −2` the rotation goes backwards.
    RotaryDirection,
    RoutedScale,
}

impl Setting {
    /// Its name in messages.
    pub fn label(self) -> &'static str {
        match self {
            Self::SoftmaxScale => "the softmax scale",
            Self::Epsilon => "the norms' epsilon",
            Self::RotaryBase => "the rotary base",
            Self::Position => "the positions",
            Self::RotaryFrequencies => "the rotary frequencies",
            Self::RotaryAmplitude => "the amplitude of RoPE's sine and cosine",
            Self::RotaryDirection => "the rotary direction",
            Self::RoutedScale => "the routed scaling factor",
        }
    }
}

/// Where a nudge applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Wherever the setting is used.
    Everywhere,
    /// To the tokens of decode steps.
    Decode,
    /// To the query heads `first`, `first + step` and so on.
    Heads {
        /// The lowest.
        first: usize,
        /// The distance to the next.
        step: usize,
    },
    /// To the norms inside attention.
    InsideAttention,
    /// To the other norms.
    OutsideAttention,
}

/// A change of one setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nudge {
    /// Which.
    pub setting: Setting,
    /// Where.
    pub reach: Reach,
    /// How much.
    pub size: f64,
}

impl Nudge {
    /// The name endings of the values that it edits.
    fn endings(&self) -> &'static [&'static str] {
        match (self.setting, self.reach) {
            (Setting::SoftmaxScale, Reach::Everywhere) => &["softmax_scale"],
            (Setting::SoftmaxScale, _) => &["attn.logits"],
            (Setting::Epsilon, _) => &["epsilon"],
            (Setting::Position, _) => &["rope.positions"],
            (Setting::RotaryBase | Setting::RotaryFrequencies, _) => &["rope.frequencies"],
            (Setting::RotaryAmplitude, _) => &["rope.cos", "rope.sin"],
            (Setting::RotaryDirection, _) => &["across"],
            (Setting::RoutedScale, _) => &["router.weights"],
        }
    }

    /// Whether it edits a value that a computation has probed.
    pub fn edits_any_of(&self, seen: &Seen) -> bool {
        self.endings().iter().any(|ending| seen.has(ending))
    }

    /// Runs `compute` with `nudges`, whose edits `probe` then sees.
    ///
    /// `scope` is as in [`crate::Scene::scope`], and `decodes` says which of the computed tokens are of decode steps.
    pub fn applied<T>(
        nudges: &[Self],
        scope: &str,
        decodes: &[bool],
        probe: &Probe,
        compute: impl FnOnce(&Probe) -> Result<T>,
    ) -> Result<T> {
        if nudges.is_empty() {
            return compute(probe);
        }
        let nudges = nudges.iter().map(|&nudge| (nudge, Cell::new(0))).collect();
        compute(&Probe::new(&Nudged { nudges, scope, decodes, probe }))
    }

    /// The size of the nudge at the value `name`, in a shape that broadcasts to it. `decodes` starts at its first row.
    fn sizes(&self, name: &str, value: &Tensor, decodes: &[bool]) -> Result<Option<Tensor>> {
        let is_inside_attention = has_part(name, "attn") || has_part(name, "indexer");
        let along = |axis: usize, applies: &dyn Fn(usize) -> bool| {
            let mut shape = vec![1; value.rank()];
            shape[axis] = value.dim(axis)?;
            matrix(1, shape[axis], |_, index| self.size * f64::from(applies(index)))?.reshape(shape).map(Some)
        };
        let has_query_heads = value.rank() == 3
            && value.dim(1)? > 1
            && !["indexer", "k_rope", "unrotated"].iter().any(|part| has_part(name, part));
        match self.reach {
            // A compressor's rows are blocks of tokens.
            Reach::Decode if !has_part(name, "compressor") => {
                along(0, &|row| decodes.get(row) == Some(&true))
            }
            Reach::Heads { first, step } if has_query_heads => along(1, &|head| head % step == first),
            Reach::Everywhere => along(0, &|_| true),
            Reach::InsideAttention if is_inside_attention => along(0, &|_| true),
            Reach::OutsideAttention if !is_inside_attention => along(0, &|_| true),
            _ => Ok(None),
        }
    }

    fn edit(&self, value: &Tensor, sizes: &Tensor) -> Result<Tensor> {
        match self.setting {
            Setting::Position => value.broadcast_add(sizes),
            // ω_i = θ^(−i / pairs). YaRN's ramp stays where it is.
            Setting::RotaryBase => {
                let pairs = value.elem_count();
                let factor = |pair| (1.0 + self.size).powf(-(pair as f64) / pairs as f64);
                value * tensor((0..pairs).map(factor).collect(), pairs)?
            }
            _ => value.broadcast_mul(&map(sizes, |size| 1.0 + size)?),
        }
    }
}

struct Nudged<'a> {
    /// Each with the number of rows that it has edited.
    nudges: Vec<(Nudge, Cell<usize>)>,
    scope: &'a str,
    decodes: &'a [bool],
    probe: &'a Probe<'a>,
}

impl Hook for Nudged<'_> {
    fn value(&self, point: Point<'_>, mut value: Tensor) -> Result<Tensor> {
        let name = format!("{}{}", self.scope, point.name);
        for (nudge, rows) in &self.nudges {
            if nudge.endings().iter().any(|ending| has_ending(&name, ending))
                && let Some(sizes) =
                    nudge.sizes(&name, &value, self.decodes.get(rows.get()..).unwrap_or_default())?
            {
                rows.set(rows.get() + value.dim(0)?);
                value = nudge.edit(&value, &sizes)?;
            }
        }
        let probe = if point.wide { &self.probe.wide() } else { self.probe };
        probe.visit(point.name, point.origin, value)
    }

    fn choice(&self, top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        self.probe.choose(top_k.name, top_k.ranking, top_k.groups, chosen)
    }
}
