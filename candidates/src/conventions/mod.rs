//! The legitimate ways in which a kernel may differ from its operation's contract. The harness converts each call to
//! the kernel's conventions before it runs, and converts the outputs back before it judges them.

mod pages;
mod placement;
mod rearrangement;
mod roundings;

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::Waiver;
use dsconform_tensor::{Call, Tensor};
use itertools::Itertools;
use serde::Deserialize;

use crate::formula::Scope;
use crate::shape_only::rewrite_held;
use crate::signature::first_page;
use crate::syntax::{one_or_many, unknown};
use crate::{Allowances, Operands, Role, Signature, Sums};
pub(crate) use placement::Placement;
use rearrangement::{Pairing, Rearrangement};
use roundings::Roundings;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Conventions {
    lse_base: Option<Base>,
    empty_lse: Option<f64>,
    rotation: Option<Rotation>,
    /// The tensors in which the RoPE channels come before the latent.
    #[serde(deserialize_with = "one_or_many")]
    key_first: Vec<String>,
    /// For some tensors, the names of their axes in the kernel's order.
    axes: BTreeMap<String, Vec<String>>,
    page_size: Option<usize>,
    finite_padding: bool,
    /// The kernel's outputs are undefined for a query that sees no key.
    pub ignores_empty: bool,
    /// For some outputs, the input that they overwrite.
    in_place: BTreeMap<String, String>,
    /// In bytes.
    alignment: Option<usize>,
    rounds: Roundings,
    operands: Option<Operands>,
    sums: Option<Sums>,
    #[serde(deserialize_with = "one_or_many")]
    omits: Vec<String>,
    pub waivers: Vec<Waiver>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
enum Base {
    E,
    Two,
}

impl TryFrom<toml::Value> for Base {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            _ if value.as_str() == Some("e") => Ok(Self::E),
            toml::Value::Integer(2) | toml::Value::Float(2.0) => Ok(Self::Two),
            _ => Err("the base of a log-sum-exp is 2 or \"e\""),
        }
    }
}

/// The RoPE layout of a kernel that supports only one.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rotation {
    #[serde(alias = "gptj")]
    Interleaved,
    #[serde(alias = "neox")]
    HalfSplit,
    /// As in DeepSeek's models for transformers.
    InterleavedToHalfSplit,
}

impl Rotation {
    fn pairing(self, role: Role) -> Pairing {
        match (self, role) {
            (Self::Interleaved, _) | (Self::InterleavedToHalfSplit, Role::Input) => Pairing::Interleaved,
            _ => Pairing::HalfSplit,
        }
    }
}

impl Conventions {
    pub fn allowances(&self) -> Allowances {
        let mut allowances = Allowances::new(&self.rounds.plain, self.sums, &self.omits);
        allowances.formats.clone_from(&self.rounds.formats);
        allowances.operands = self.operands;
        allowances.in_place.clone_from(&self.in_place);
        allowances.rescaled.extend((self.lse_base == Some(Base::Two)).then(|| "part_lse".to_owned()));
        allowances
    }

    pub fn placement(&self) -> Placement {
        Placement { in_place: self.in_place.clone(), alignment: self.alignment }
    }

    /// Rejects a convention that does not apply to the operation, since its author expects it to have an effect.
    pub fn verify(&self, signature: &Signature) -> Result<()> {
        let op = signature.op;
        let has_lse = signature.has_tensor("lse");
        let is_paged = signature.has_tensor("page_table");
        let is_padded = pages::PADDED.iter().any(|name| signature.has_tensor(name));
        let has_axis = |name| signature.tensors.iter().any(|tensor| tensor.axes.contains(&name));
        let keys = [
            ("ignores_empty", self.ignores_empty, is_paged && has_lse),
            ("lse_base", self.lse_base.is_some(), has_lse),
            ("empty_lse", self.empty_lse.is_some(), has_lse),
            ("rotation", self.rotation.is_some(), signature.settings.iter().any(|name| name == "theta")),
            ("page_size", self.page_size.is_some(), is_paged && has_axis("page_size")),
            ("finite_padding", self.finite_padding, is_padded),
        ];
        if let Some((key, ..)) = keys.iter().find(|&&(_, is_set, applies)| is_set && !applies) {
            bail!("`{key}` does not apply to {op}");
        }
        if let Some(size) = self.page_size {
            ensure!((1..=4096).contains(&size), "`page_size` is from 1 to 4096");
        }
        for name in &self.key_first {
            let has_entries =
                signature.tensors.iter().any(|own| own.name == name && own.axes.ends_with(&["entry"]));
            ensure!(has_entries, "`key_first`: {op} has no tensor `{name}` whose last axis is `entry`");
        }
        for (name, order) in &self.axes {
            let own = Vec::from_iter(signature.tensors.iter().filter(|own| own.name == name));
            let names = signature.tensors.iter().map(|own| own.name).unique().collect_vec();
            ensure!(!own.is_empty(), "`axes`: {}", unknown("tensor", name, &names));
            let is_permutation = own.iter().any(|own| permutation(&own.axes, order).is_some());
            ensure!(
                is_permutation,
                "`axes`: `{name}` has the axes {}; list each once",
                own[0].axes.join(", ")
            );
        }
        self.rounds.verify(signature)?;
        self.placement().verify(signature)
    }

    /// `signature` with the axes in the kernel's order.
    pub fn as_seen(&self, signature: &Signature) -> Signature {
        let mut seen = signature.clone();
        for tensor in &mut seen.tensors {
            if let Some(order) = self.axes.get(tensor.name).and_then(|order| permutation(&tensor.axes, order))
            {
                tensor.axes = order.into_iter().map(|axis| tensor.axes[axis]).collect();
            }
        }
        seen
    }

    /// Gives the names in `scope` the values that [`Self::adapt`] would, without touching a tensor.
    pub fn rename(&self, scope: &mut Scope) {
        self.page_size.into_iter().for_each(|size| scope.set("page_size", size));
        if let Some(rotation) = self.rotation {
            scope.set("layout", rotation.pairing(Role::Input).name());
        }
    }

    /// Converts `call` to the kernel's conventions.
    pub fn adapt(&self, signature: &Signature, call: &Call) -> Result<Call, KernelError> {
        let mut given = call.clone();
        self.page_size.into_iter().try_for_each(|size| pages::repage(&mut given, size))?;
        if self.finite_padding {
            pages::make_padding_finite(&mut given);
        }
        if let Some(lse) = given.inputs.get_mut("part_lse").filter(|_| self.has_own_lse()) {
            let theirs =
                |lse| self.empty_lse.filter(|_| lse == f64::NEG_INFINITY).unwrap_or(lse / self.unit());
            rewrite_held(lse, theirs);
        }
        for (role, tensors) in [(Role::Input, &mut given.inputs), (Role::Output, &mut given.outputs)] {
            for (name, tensor) in tensors.iter_mut() {
                let Some(change) = self.rearrangement(signature, call, (role, name, tensor)) else {
                    continue;
                };
                if first_page(call, name) > 0 && change.moves_first_axis() {
                    let reason = "far pages need the pages as the first axis";
                    return Err(KernelError::Unsupported(reason.into()));
                }
                *tensor = change.apply(tensor)?;
            }
        }
        if let Some(rotation) = self.rotation {
            given.settings.set("layout", rotation.pairing(Role::Input).name());
        }
        self.placement().apply(&mut given)?;
        Ok(given)
    }

    /// Converts the `finished` call back into `call`, stray writes included. `given` is what the kernel started from.
    /// It also leaves the allowances in `call` for the judge.
    pub fn restore(
        &self,
        signature: &Signature,
        [given, finished]: [&Call; 2],
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let original = call.clone();
        let placement = self.placement();
        for (name, input) in call.inputs.iter_mut() {
            let before = given.inputs.require(name)?;
            let after = finished.inputs.require(name)?;
            let is_intact = |range: Range<usize>| before.storage()[range.clone()] == after.storage()[range];
            if placement.overwrites(given, name) || before.held().into_iter().all(is_intact) {
                continue;
            }
            if before.is_hollow() || before.shape() != input.shape() || before.storage() != input.storage() {
                return Err(KernelError::Fault(format!("input `{name}` was changed")));
            }
            input.clone_from(after);
        }
        for (name, output) in call.outputs.iter_mut() {
            let before = given.outputs.require(name)?;
            let after = finished.outputs.require(name)?;
            let is_moved = (before.strides(), before.byte_offset())
                != (output.strides(), output.byte_offset())
                || placement.input_under(given, name).is_some();
            let change = self.rearrangement(signature, &original, (Role::Output, name, output));
            let Some(change) = change.or_else(|| is_moved.then(|| Rearrangement::none(output.shape())))
            else {
                output.clone_from(after);
                continue;
            };
            let keeps_its_padding = || {
                let mut expected = before.clone();
                expected.set_bytes(&after.to_bytes());
                expected.storage() == after.storage()
            };
            if !after.is_hollow() && !keeps_its_padding() {
                return Err(KernelError::Fault(format!("output `{name}` was written outside its rows")));
            }
            change.undo(after, output)?;
        }
        if let Some(lse) = call.outputs.get_mut("lse").filter(|_| self.has_own_lse()) {
            let empty = self.empty_lse.map(|empty| f64::from(empty as f32));
            rewrite_held(lse, |lse| if Some(lse) == empty { f64::NEG_INFINITY } else { lse * self.unit() });
        }
        if self.ignores_empty {
            pages::define_empty_queries(call)?;
        }
        self.allowances().declare(signature, call);
        Ok(())
    }

    fn has_own_lse(&self) -> bool {
        self.lse_base == Some(Base::Two) || self.empty_lse.is_some()
    }

    /// The natural logarithm of the kernel's base.
    fn unit(&self) -> f64 {
        if self.lse_base == Some(Base::Two) { LN_2 } else { 1.0 }
    }

    /// How the kernel holds a tensor of `call`, if not as the contract does.
    fn rearrangement(
        &self,
        signature: &Signature,
        call: &Call,
        (role, name, tensor): (Role, &str, &Tensor),
    ) -> Option<Rearrangement> {
        let rank = tensor.shape().len();
        let own = signature.tensors.iter().find(|own| own.name == name && own.axes.len() == rank)?;
        let mut change = Rearrangement::none(tensor.shape());
        let dimensions = signature.dimensions(call);
        let has_rope = own.axes.last().is_some_and(|axis| ROPE_AXES.contains(axis));
        if let Some(rotation) = self.rotation.filter(|_| has_rope) {
            let ours = call.settings.text("layout").map_or(Pairing::Interleaved, Pairing::named);
            let run = dimensions.get("width").copied().unwrap_or(tensor.row_len());
            let is_first = call.settings.text("rotated").is_ok_and(|end| end == "first");
            let width = dimensions.get("rotary").copied().unwrap_or(QK_ROPE_HEAD_DIM);
            // The compressor's state is stored before RoPE.
            let theirs = rotation.pairing(if name == "state_out" { Role::Input } else { role });
            (0..tensor.row_len()).step_by(run).for_each(|start| {
                let start = if is_first { start } else { start + run - width };
                change.re_pair(start..start + width, [ours, theirs]);
            });
        }
        if self.key_first.iter().any(|listed| listed == name) {
            let rope_dim = dimensions.get("latent").map_or(QK_ROPE_HEAD_DIM, |rank| tensor.row_len() - rank);
            change.move_to_front(rope_dim);
        }
        if let Some(order) = self.axes.get(name).and_then(|order| permutation(&own.axes, order)) {
            change.permute_axes(order);
        }
        Some(change).filter(|change| !change.is_none())
    }
}

/// The same in every published model.
const QK_ROPE_HEAD_DIM: usize = 64;

/// In an operation that applies RoPE, the last axes that hold its channels.
const ROPE_AXES: [&str; 4] = ["rotary", "entry", "width", "overlapped"];

/// For each axis in `order`, its index in `axes`.
fn permutation(axes: &[&str], order: &[String]) -> Option<Vec<usize>> {
    let indices =
        order.iter().map(|name| axes.iter().position(|axis| axis == name)).collect::<Option<Vec<_>>>()?;
    (indices.len() == axes.len() && (0..axes.len()).all(|axis| indices.contains(&axis))).then_some(indices)
}
