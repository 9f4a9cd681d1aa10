//! A case: a name, and a way to build its call from a seed.

use std::sync::Arc;

use dsconform_reference::math::widen;
use dsconform_tensor::{Call, DType, Generator, Tensor};

use crate::judge::Observation;

/// Poisoned elements before and after every tensor. A multiple of 64 keeps the tensor aligned.
pub(crate) const GUARD: usize = 64;

/// The activation types.
pub(super) const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// One input to an operation.
#[derive(Clone)]
pub struct Case {
    /// `AREA/OP/LABEL.DTYPE`.
    pub name: String,
    shape: Arc<dyn Shape>,
    /// The activation type.
    pub dtype: DType,
}

/// The parameters from which an operation's calls are built.
pub(super) trait Shape: std::fmt::Debug + Send + Sync + 'static {
    /// Adds the tensors and settings.
    fn build(&self, call: &mut CallBuilder);
}

/// A saved call is its own shape.
impl Shape for Call {
    fn build(&self, builder: &mut CallBuilder) {
        builder.call = self.clone();
    }
}

impl Case {
    /// The case that is `call` under every seed.
    pub(crate) fn fixed(name: &str, dtype: DType, call: Call) -> Self {
        Self { name: name.to_owned(), shape: Arc::new(call), dtype }
    }

    /// What lies between the operation and the type in its name.
    pub(crate) fn label(&self) -> &str {
        let last = self.name.rsplit('/').next().unwrap_or_default();
        last.rsplit_once('.').map_or(last, |(label, _)| label)
    }

    pub(super) fn new(op: &str, label: &str, dtype: DType, shape: impl Shape) -> Self {
        Self { name: format!("{op}/{label}.{}", dtype.short_name()), shape: Arc::new(shape), dtype }
    }

    /// Each shape in each type.
    pub(super) fn table<L: AsRef<str>, S: Shape + Clone>(
        op: &str,
        dtypes: &[DType],
        shapes: &[(L, S)],
    ) -> Vec<Self> {
        let in_each_type = |(label, shape): &(L, S)| -> Vec<_> {
            dtypes.iter().map(|&dtype| Self::new(op, label.as_ref(), dtype, shape.clone())).collect()
        };
        shapes.iter().flat_map(in_each_type).collect()
    }

    /// The call, with poisoned outputs and guard bands. It depends only on the case's name and `seed`.
    pub fn call(&self, seed: u64) -> Call {
        let mut builder = CallBuilder {
            call: Call::default(),
            random: Generator::new(seed, &self.name),
            dtype: self.dtype,
        };
        self.shape.build(&mut builder);
        builder.call
    }
}

impl std::fmt::Debug for Case {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}: {:?}", self.name, self.shape)
    }
}

/// A call in the making.
pub(super) struct CallBuilder {
    call: Call,
    pub(super) random: Generator,
    /// The activation type.
    pub(super) dtype: DType,
}

impl CallBuilder {
    /// Adds an input, with `row_gap` poisoned elements after each row.
    pub(super) fn input(&mut self, name: &str, tensor: &Tensor, row_gap: usize) {
        self.call.inputs.set(name, tensor.padded(row_gap, GUARD));
    }

    /// Adds an input whose element `i` is `value(i, z)`, for a fresh bell-shaped `z`.
    pub(super) fn draw(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        row_gap: usize,
        value: impl Fn(usize, f64) -> f64,
    ) {
        let tensor = Tensor::from_fn(dtype, shape, |index| value(index, self.random.bell()));
        self.input(name, &tensor, row_gap);
    }

    /// Adds an input of integers.
    pub(super) fn integers(&mut self, name: &str, dtype: DType, shape: &[usize], values: &[i64]) {
        self.input(name, &Tensor::from_fn(dtype, shape, |index| values[index] as f64), 0);
    }

    /// Adds a poisoned output.
    pub(super) fn output(&mut self, name: &str, dtype: DType, shape: &[usize], row_gap: usize) {
        self.call.outputs.set(name, Tensor::poisoned(dtype, shape).padded(row_gap, GUARD));
    }

    /// Adds a setting.
    pub(super) fn set(&mut self, name: &str, value: impl Into<dsconform_tensor::Setting>) {
        self.call.settings.set(name, value);
    }
}

/// The page that the cache tensor of `call` starts with.
pub(crate) fn first_page(call: &Call) -> usize {
    call.settings.count("first_page").unwrap_or(0)
}

/// The last page that starts within 2^32 elements. Later ones overflow every 32-bit offset, of bytes or elements.
pub(super) fn far_page(page_elements: usize) -> usize {
    ((1u64 << 32) / page_elements as u64) as usize
}

/// The input `name` of `call`, in float64.
pub(super) fn exact_input(call: &Call, name: &str) -> anyhow::Result<dsconform_reference::Tensor> {
    Ok(widen(call.inputs.require(name)?)?)
}

/// The output `name` of `call`, as a stage.
pub(super) fn observed(call: &Call, name: &str) -> anyhow::Result<Observation> {
    Ok(Observation::new(name, call.outputs.require(name)?))
}

/// The text setting `name` of `call`, as one of the reference's enums.
pub(super) fn variant<T: serde::de::DeserializeOwned>(call: &Call, name: &str) -> anyhow::Result<T> {
    Ok(serde_json::from_value(call.settings.text(name)?.into())?)
}

/// A list of numbers that decides a sampled case. Smaller numbers give smaller cases, so shrinking the list
/// shrinks the case; past its end every choice is the first.
#[derive(Debug)]
pub struct Draw<'a>(pub &'a [u16]);

impl Draw<'_> {
    /// A number in `range`.
    pub fn within(&mut self, range: std::ops::RangeInclusive<usize>) -> usize {
        let next = self.0.split_off_first().map_or(0, |&number| usize::from(number));
        range.start() + ((next * (range.end() - range.start() + 1)) >> u16::BITS)
    }

    /// One of `options`.
    pub fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.within(0..=options.len() - 1)]
    }
}
