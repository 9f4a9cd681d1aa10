//! Describes an operation to a candidate's author, by looking at its cases.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Context, Result};
use dsconform_candidates::{Role, Signature, TensorSignature};
use dsconform_faults::Fault;
use dsconform_reference::{Hook, Origin, Point, Probe, Tensor};
use dsconform_reports::{
    AxisDescription, FeatureDescription, OpDescription, SettingDescription, TensorDescription,
};
use dsconform_tensor::Call;

use crate::domain::{Domain, TensorSpec};
use crate::generate::one_for_each_feature;
use crate::laws::KERNEL_LAWS;
use crate::ops::LAYER;
use crate::{Case, OPS, Op};

/// The operations that a candidate may compute. Whole layers are assembled from them.
pub fn candidate_ops() -> impl Iterator<Item = &'static dyn Op> {
    OPS.iter().copied().filter(|op| op.name() != LAYER)
}

/// Finds the one called `name`.
pub fn candidate_op(name: &str) -> Result<&'static dyn Op> {
    candidate_ops().find(|op| op.name() == name.trim_end_matches('/')).with_context(|| {
        let names = Vec::from_iter(candidate_ops().map(Op::name));
        format!("there is no operation `{}`; they are {}", name.escape_debug(), names.join(", "))
    })
}

/// An operation's fixed cases and one case for each feature value, each with its shape-only call.
pub(crate) struct Survey {
    op: &'static dyn Op,
    domain: Domain,
    calls: Vec<(Case, Call)>,
}

impl Survey {
    pub fn of(op: &'static dyn Op) -> Self {
        let cases = op.cases().into_iter().chain(one_for_each_feature(op));
        Self { op, domain: op.domain(), calls: cases.map(|case| (case.clone(), case.shape_only())).collect() }
    }

    pub fn signature(&self) -> Signature {
        let tensor =
            |own: &TensorSpec| TensorSignature { name: own.name, axes: own.dimensions.split(' ').collect() };
        let tensors = Vec::from_iter(self.domain.tensors.iter().map(tensor));
        let agreement = |own: &&TensorSignature| {
            let agrees =
                |(case, call): &&(Case, Call)| own.find(call).is_some_and(|(_, it)| it.dtype() == case.dtype);
            self.calls.iter().filter(agrees).count()
        };
        let activation = tensors.iter().rev().max_by_key(agreement).map_or("", |tensor| tensor.name);
        let settings =
            self.calls.iter().flat_map(|(_, call)| call.settings.iter().map(|(name, _)| name.to_owned()));
        let mut signature = Signature {
            op: self.op.name(),
            tensors,
            activation,
            settings: BTreeSet::from_iter(settings).into_iter().collect(),
            choices: Default::default(),
        };
        self.calls.iter().for_each(|(_, call)| signature.add_choices(call));
        signature
    }

    /// One call for each code path of the reference.
    fn kinds(&self) -> Vec<Call> {
        let mut seen = BTreeSet::new();
        let kind = |call: &Call| {
            let choices = call.settings.iter().filter(|&(name, _)| call.settings.number(name).is_err());
            let tensors = call.inputs.iter().chain(call.outputs.iter());
            let is_8_bit = tensors.map(|(name, own)| (name, own.dtype().size() == 1));
            format!("{:?}", (Vec::from_iter(choices), Vec::from_iter(is_8_bit)))
        };
        let chosen = self.calls.iter().take(self.op.cases().len());
        chosen.filter(|(_, call)| seen.insert(kind(call))).map(|(case, _)| case.call(0)).collect()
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
            self.op.reference(&call, &Fault::NONE)?(&Probe::new(&names))?;
        }
        Ok(names.0.into_inner())
    }

    /// The names of the real-valued stages that are judged.
    pub fn stages(&self) -> Result<BTreeSet<String>> {
        let evidence =
            self.kinds().into_iter().map(|call| self.op.evidence(&call)).collect::<Result<Vec<_>>>()?;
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
        let mut values = Vec::new();
        let mut is_optional = false;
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
        axes: Vec::from_iter(survey.domain.axes.iter().map(|axis| AxisDescription {
            name: axis.name.to_owned(),
            step: axis.step,
            published: BTreeSet::from_iter(axis.published).into_iter().copied().collect(),
            most: axis.most,
        })),
        features: Vec::from_iter(survey.domain.features.iter().map(|feature| FeatureDescription {
            name: feature.name.to_owned(),
            values: feature.values.iter().map(|&value| value.to_owned()).collect(),
        })),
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
