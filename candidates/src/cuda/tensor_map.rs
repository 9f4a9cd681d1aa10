//! A TMA tensor map among the `args` of a launch.

use anyhow::{Context, Result, ensure};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::TensorMap;
use dsconform_tensor::DType;
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

use crate::formula::{Formula, Scope};

/// The size of a `CUtensorMap`.
pub(super) const BYTES: usize = 128;

/// Encodes a map as the device needs it.
pub(super) type Encoder<'e> = dyn FnMut(&TensorMap) -> Result<[u8; BYTES], KernelError> + 'e;

/// All sizes count elements, and go outermost first.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TensorMapRule {
    /// The name of a tensor or of a workspace.
    tensor: String,
    #[serde(rename = "box")]
    box_shape: Vec<Formula>,
    /// In bytes.
    swizzle: Option<Formula>,
    /// These replace the tensor's own, as for a view of it.
    dtype: Option<String>,
    shape: Option<Vec<Formula>>,
    strides: Option<Vec<Formula>>,
}

impl TensorMapRule {
    pub fn verify(&self, names: &[&str]) -> Result<()> {
        Formula::Text(self.tensor.clone()).verify(names)?;
        self.dtype.iter().filter(|&name| name != "T").try_for_each(|name| name.parse::<DType>().map(drop))?;
        let view = self.shape.iter().chain(&self.strides).flatten();
        self.box_shape.iter().chain(&self.swizzle).chain(view).try_for_each(|formula| formula.verify(names))
    }

    /// The map of a tensor that the call lacks is zeros.
    pub fn encode(&self, scope: &Scope, encoder: &mut Encoder) -> Result<[u8; BYTES]> {
        let named = |name: &str| scope.value(&Formula::Text(name.to_owned()));
        let counts =
            |formulas: &[Formula]| formulas.iter().map(|own| scope.count(own)).collect::<Result<Vec<_>>>();
        let tensor = named(&self.tensor)?;
        if tensor.is_none() {
            return Ok([0; BYTES]);
        }
        // A workspace is only an address.
        let is_tensor = tensor.kind() == ValueKind::Map;
        let own = |field: &str| {
            ensure!(is_tensor, "it needs a `{field}`, since `{}` is not a tensor of the call", self.tensor);
            Ok(tensor.get_attr(field)?)
        };
        let address = u64::try_from(if is_tensor { own("address")? } else { tensor.clone() })?;
        let dtype: DType = match self.dtype.as_deref() {
            Some("T") => named("dtype")?.to_string().parse()?,
            Some(name) => name.parse()?,
            None => own("dtype")?.to_string().parse()?,
        };
        let mut shape = self.shape.as_deref().map_or_else(|| sizes(&own("shape")?), counts)?;
        // The address of a KV cache is that of its page 0, and its shape counts only the pages that are held.
        if let (None, true, Some(pages)) = (&self.shape, self.tensor.ends_with("cache"), shape.first_mut()) {
            *pages += named("first_page").ok().and_then(|first| first.as_usize()).unwrap_or(0);
        }
        let strides = match (&self.strides, &self.shape) {
            (Some(strides), _) => counts(strides)?,
            (None, None) => sizes(&own("strides")?)?,
            (None, Some(_)) => {
                let inner = |axis: usize| shape[axis..].iter().copied().fold(1, usize::saturating_mul);
                (1..=shape.len()).map(inner).collect()
            }
        };
        let outer = strides.strip_suffix(&[1]).filter(|_| strides.len() == shape.len());
        let outer = outer.context("`strides` has a stride for each axis of `shape`, and the last is 1")?;
        let swizzle = self.swizzle.as_ref().map_or(Ok(0), |swizzle| scope.count(swizzle))?;
        let map = TensorMap {
            address,
            dtype,
            // The driver refuses an empty tensor, from which no kernel loads a box.
            shape: &Vec::from_iter(shape.iter().map(|&extent| extent.max(1))),
            strides: &Vec::from_iter(outer.iter().map(|stride| stride.saturating_mul(dtype.size()))),
            box_shape: &counts(&self.box_shape)?,
            swizzle: swizzle.try_into().unwrap_or(u32::MAX),
        };
        encoder(&map).map_err(|error| match error {
            KernelError::Unsupported(flaw) => anyhow::Error::msg(flaw),
            other => other.into(),
        })
    }

    pub fn tensor(&self) -> &str {
        &self.tensor
    }
}

fn sizes(list: &Value) -> Result<Vec<usize>> {
    Ok(list.try_iter()?.filter_map(|size| size.as_usize()).collect())
}
