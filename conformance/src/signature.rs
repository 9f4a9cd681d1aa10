//! An operation as a candidate's author sees it, gathered from its cases.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Context, Result};
use dsconform_candidates::{Role, Signature, TensorSignature};
use dsconform_reference::{Hook, Origin, Point, Probe, Tensor};
use dsconform_reports::{OpDescription, SettingDescription, TensorDescription};
use dsconform_tensor::Call;

use crate::laws::KERNEL_LAWS;
use crate::ops::LAYER;
use crate::{Case, Fault, OPS, Op};

/// The operations that a candidate may compute. Whole layers are assembled from them.
pub fn candidate_ops() -> impl Iterator<Item = &'static dyn Op> {
    OPS.iter().copied().filter(|op| op.name() != LAYER)
}

/// The one of those that is called `name`.
pub fn candidate_op(name: &str) -> Result<&'static dyn Op> {
    candidate_ops().find(|op| op.name() == name.trim_end_matches('/')).with_context(|| {
        let names = Vec::from_iter(candidate_ops().map(Op::name));
        format!("there is no operation `{}`; they are {}", name.escape_debug(), names.join(", "))
    })
}

/// The cases of an operation, with their calls.
pub(crate) struct Survey {
    op: &'static dyn Op,
    calls: Vec<(Case, Call)>,
}

impl Survey {
    pub fn of(op: &'static dyn Op) -> Self {
        Self { op, calls: op.cases().into_iter().map(|case| (case.clone(), case.call(0))).collect() }
    }

    pub fn signature(&self) -> Signature {
        let tensor =
            |&(name, axes): &(_, &'static str)| TensorSignature { name, axes: axes.split(' ').collect() };
        let tensors = Vec::from_iter(self.op.tensors().iter().map(tensor));
        let agreement = |own: &&TensorSignature| {
            let agrees =
                |(case, call): &&(Case, Call)| own.find(call).is_some_and(|(_, it)| it.dtype() == case.dtype);
            self.calls.iter().filter(agrees).count()
        };
        let activation = tensors.iter().rev().max_by_key(agreement).map_or("", |tensor| tensor.name);
        let settings =
            self.calls.iter().flat_map(|(_, call)| call.settings.iter().map(|(name, _)| name.to_owned()));
        Signature {
            op: self.op.name(),
            tensors,
            activation,
            settings: BTreeSet::from_iter(settings).into_iter().collect(),
        }
    }

    /// One call for each way through the reference.
    fn kinds(&self) -> Vec<&Call> {
        let mut seen = BTreeSet::new();
        let kind = |call: &Call| {
            let choices = call.settings.iter().filter(|&(name, _)| call.settings.number(name).is_err());
            let tensors = call.inputs.iter().chain(call.outputs.iter());
            format!(
                "{:?}",
                (
                    Vec::from_iter(choices),
                    Vec::from_iter(tensors.map(|(name, own)| (name, own.dtype().size() == 1)))
                )
            )
        };
        self.calls.iter().map(|(_, call)| call).filter(|call| seen.insert(kind(call))).collect()
    }

    /// The names of the values that the reference computes, in order.
    pub fn intermediates(&self) -> Result<Vec<String>> {
        struct Names(RefCell<Vec<String>>);
        impl Hook for Names {
            fn value(&self, point: Point<'_>, value: Tensor) -> dsconform_reference::Result<Tensor> {
                let mut names = self.0.borrow_mut();
                let is_operand = point.name.ends_with(".input") || point.name == "expanded";
                let is_rounded = is_operand || !matches!(point.origin, Origin::Given);
                if is_rounded && !names.iter().any(|name| name == point.name) {
                    names.push(point.name.to_owned());
                }
                Ok(value)
            }
        }
        let names = Names(RefCell::default());
        for call in self.kinds() {
            self.op.reference(call, &Fault::NONE)?(&Probe::new(&names))?;
        }
        Ok(names.0.into_inner())
    }

    /// The names of the real-valued stages that are judged.
    pub fn stages(&self) -> Result<BTreeSet<String>> {
        let evidence =
            self.kinds().into_iter().map(|call| self.op.evidence(call)).collect::<Result<Vec<_>>>()?;
        Ok(evidence.into_iter().flat_map(|own| own.values).map(|stage| stage.name).collect())
    }

    fn tensor(&self, own: &TensorSignature, activation: &str) -> TensorDescription {
        let found =
            Vec::from_iter(self.calls.iter().filter_map(|(case, call)| Some((case.dtype, own.find(call)?))));
        let varies = own.name == activation
            || found.iter().any(|(dtype, (_, it))| it.dtype() == *dtype && dtype.size() == 2);
        let dtypes =
            found.iter().map(
                |(dtype, (_, it))| if varies && it.dtype() == *dtype { "T" } else { it.dtype().short_name() },
            );
        let is_present = |(_, call): &(Case, Call)| {
            call.inputs.contains_key(own.name) || call.outputs.contains_key(own.name)
        };
        TensorDescription {
            name: own.name.to_owned(),
            is_output: found.iter().any(|(_, (role, _))| *role == Role::Output),
            dtypes: BTreeSet::from_iter(dtypes).into_iter().map(str::to_owned).collect(),
            axes: own.axes.iter().map(|&axis| axis.to_owned()).collect(),
            is_optional: !self.calls.iter().all(is_present),
            is_strided: found.iter().any(|(_, (_, it))| !it.is_contiguous()),
        }
    }

    fn setting(&self, name: &str) -> SettingDescription {
        let (mut values, mut is_optional) = (Vec::new(), false);
        for (_, call) in &self.calls {
            let value =
                call.settings.iter().find(|&(own, _)| own == name).map(|(_, value)| serde_json::json!(value));
            is_optional |= value.is_none();
            values.extend(value.filter(|value| !values.contains(value)));
        }
        SettingDescription { name: name.to_owned(), values, is_optional }
    }
}

/// The tensors, settings and cases of `op`.
pub fn describe(op: &'static dyn Op) -> Result<OpDescription> {
    let survey = Survey::of(op);
    let signature = survey.signature();
    let laws = KERNEL_LAWS.iter().filter(|law| law.op().name() == op.name()).map(|law| law.name.to_owned());
    Ok(OpDescription {
        name: op.name().to_owned(),
        tensors: signature.tensors.iter().map(|own| survey.tensor(own, signature.activation)).collect(),
        settings: signature.settings.iter().map(|name| survey.setting(name)).collect(),
        intermediates: survey.intermediates()?,
        cases: op.cases().into_iter().map(|case| case.name).chain(laws).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tensor_has_named_axes_and_no_name_has_two_meanings() {
        for op in candidate_ops() {
            let survey = Survey::of(op);
            let signature = survey.signature();
            for axis in signature.tensors.iter().flat_map(|tensor| &tensor.axes) {
                let is_taken = signature.tensors.iter().any(|own| own.name == *axis);
                assert!(
                    !is_taken && !signature.settings.iter().any(|own| own == axis),
                    "{}: {axis}",
                    op.name()
                );
            }
            for own in &signature.tensors {
                assert!(
                    survey.calls.iter().any(|(_, call)| own.find(call).is_some()),
                    "{}: {own:?}",
                    op.name()
                );
            }
            for (case, call) in &survey.calls {
                let dimensions = signature.dimensions(call);
                for (name, tensor) in call.inputs.iter().chain(call.outputs.iter()) {
                    let own =
                        signature.tensors.iter().find(|own| own.name == name && own.find(call).is_some());
                    let shape = own.map(|own| Vec::from_iter(own.axes.iter().map(|axis| dimensions[axis])));
                    assert_eq!(shape.as_deref(), Some(tensor.shape()), "{}: {name}", case.name);
                }
            }
        }
    }
}
