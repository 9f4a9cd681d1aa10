//! The names by which a candidate knows the parts of an operation's calls.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_tensor::{Call, DType, Tensor};
use itertools::Itertools;
use serde::Serialize;

/// What a kernel does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The kernel only reads it.
    Input,
    /// The kernel writes it.
    Output,
    /// The kernel may use it as scratch memory.
    Workspace,
}

/// One tensor of an operation.
#[derive(Clone, Debug)]
pub struct TensorSignature {
    /// Its name in a call.
    pub name: &'static str,
    /// The name of each axis, which is empty in a user's own operation. A tensor that comes in two ranks has a
    /// signature for each.
    pub axes: Vec<&'static str>,
}

/// Every name that some call of an operation has.
#[derive(Clone, Debug)]
pub struct Signature {
    /// `AREA/NAME`.
    pub op: &'static str,
    /// Inputs and outputs.
    pub tensors: Vec<TensorSignature>,
    /// The tensor that has the activation type.
    pub activation: &'static str,
    /// The scalars.
    pub settings: Vec<String>,
    /// The values of each name that is a string in a formula, such as `scoring`, `dtype` and `cache.dtype`.
    pub choices: BTreeMap<String, BTreeSet<String>>,
}

impl TensorSignature {
    /// This tensor in `call`, if it is there with this rank.
    pub fn find<'c>(&self, call: &'c Call) -> Option<(Role, &'c Tensor)> {
        let input = call.inputs.get(self.name).map(|tensor| (Role::Input, tensor));
        let found = input.or_else(|| Some((Role::Output, call.outputs.get(self.name)?)));
        found.filter(|(_, tensor)| tensor.shape().len() == self.axes.len())
    }
}

impl Signature {
    /// The extent of each named axis of `call`.
    pub fn dimensions(&self, call: &Call) -> BTreeMap<&'static str, usize> {
        let extents = self.tensors.iter().filter_map(|own| {
            let (_, tensor) = own.find(call)?;
            Some(own.axes.iter().copied().zip(tensor.shape().iter().copied()))
        });
        extents.flatten().filter(|(axis, _)| !axis.is_empty()).collect()
    }

    /// The activation type of `call`.
    pub fn dtype(&self, call: &Call) -> DType {
        let tensor = call.inputs.get(self.activation).or(call.outputs.get(self.activation));
        tensor.map_or(DType::F32, Tensor::dtype)
    }

    /// Adds the strings that formulas see in `call` to [`Self::choices`].
    pub fn add_choices(&mut self, call: &Call) {
        let dtype = self.dtype(call);
        let tensors = call.inputs.iter().chain(call.outputs.iter());
        let types = tensors.map(|(name, tensor)| (format!("{name}.dtype"), tensor.dtype().short_name()));
        let settings = &call.settings;
        let texts =
            settings.iter().filter_map(|(name, _)| Some((name.to_owned(), settings.text(name).ok()?)));
        let own = [("dtype".to_owned(), dtype.short_name()), ("T".to_owned(), cuda_type(dtype))];
        for (name, value) in types.chain(texts).chain(own) {
            self.choices.entry(name).or_default().insert(value.to_owned());
        }
    }

    /// Tensors, then dimensions, then settings.
    pub fn names(&self) -> Vec<&str> {
        let tensors = self.tensors.iter().map(|tensor| tensor.name);
        let axes = self.tensors.iter().flat_map(|tensor| tensor.axes.iter().copied());
        let axes = axes.filter(|axis| !axis.is_empty());
        tensors.chain(axes).chain(self.settings.iter().map(String::as_str)).unique().collect()
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.name == name)
    }
}

/// The index, in the whole KV cache, of the first page that the tensor `name` of `call` holds.
pub(crate) fn first_page(call: &Call, name: &str) -> usize {
    if name.ends_with("cache") { call.settings.count("first_page").unwrap_or(0) } else { 0 }
}

/// Whether the output `name` of `call` starts with values that the kernel reads.
pub fn is_in_place(call: &Call, name: &str) -> bool {
    call.settings.contains(&format!("in_place.{name}"))
}

pub(crate) fn cuda_type(dtype: DType) -> &'static str {
    match dtype {
        DType::BF16 => "__nv_bfloat16",
        DType::F16 => "__half",
        DType::F8E4M3 => "__nv_fp8_e4m3",
        _ => "float",
    }
}
