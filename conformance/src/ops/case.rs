//! A case: a name, and a way to build its call from a seed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dsconform_tensor::{Call, DType, Generator};

use super::builder::CallBuilder;
use crate::domain::Point;

/// The activation types.
pub(super) const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// The activation types that tensor cores take.
pub(super) const HALF_DTYPES: [DType; 2] = [DType::BF16, DType::F16];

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

/// A saved call builds itself.
impl Shape for Call {
    fn build(&self, builder: &mut CallBuilder) {
        builder.call = self.clone();
    }
}

/// A shape at a point of a domain. It adds the settings and strides that all operations handle alike.
#[derive(Debug)]
struct Located<S>(Point, S);

impl<S: Shape> Shape for Located<S> {
    fn build(&self, builder: &mut CallBuilder) {
        let Self(point, shape) = self;
        let strided = point.domain.tensors.iter().filter(|own| own.is_strided).map(|own| own.name);
        builder.strided = (point.feature("strided").unwrap_or("no"), strided.collect());
        shape.build(builder);
        point.settings().for_each(|(name, setting)| builder.call.settings.set(name, setting));
    }
}

impl Case {
    /// The case of `shape` at `point`, which has yet to be [named](Self::named).
    pub(super) fn at(point: &Point, shape: impl Shape) -> Option<Self> {
        Some(Self {
            name: String::new(),
            dtype: point.dtype(),
            shape: Arc::new(Located(point.clone(), shape)),
        })
    }

    /// A case that builds `call` whatever the seed.
    pub(crate) fn fixed(name: &str, dtype: DType, call: Call) -> Self {
        Self { name: name.to_owned(), shape: Arc::new(call), dtype }
    }

    /// Renames the case. Its name seeds its inputs, so their values change too.
    pub(crate) fn named(self, op: &str, label: &str) -> Self {
        Self { name: format!("{op}/{label}.{}", self.dtype.short_name()), ..self }
    }

    /// The part of its name between the operation and the type.
    pub(crate) fn label(&self) -> &str {
        let last = self.name.rsplit('/').next().unwrap_or_default();
        last.rsplit_once('.').map_or(last, |(label, _)| label)
    }

    pub(super) fn new(op: &str, label: &str, dtype: DType, shape: impl Shape) -> Self {
        Self { name: format!("{op}/{label}.{}", dtype.short_name()), shape: Arc::new(shape), dtype }
    }

    /// Makes a case of each shape in each type.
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

    /// Like [`Self::table`], for a user's model. It drops shapes that layers repeat, and numbers repeated labels.
    pub(super) fn of_model<S: Shape + Clone>(
        op: &str,
        dtypes: &[DType],
        shapes: impl IntoIterator<Item = (&'static str, S)>,
    ) -> Vec<Self> {
        let mut seen = HashSet::new();
        let mut uses = HashMap::new();
        let distinct = shapes.into_iter().filter(|(_, shape)| seen.insert(format!("{shape:?}")));
        let labelled =
            distinct.map(|(label, shape)| match *uses.entry(label).and_modify(|n| *n += 1).or_insert(1) {
                1 => (format!("config-{label}"), shape),
                count => (format!("config-{label}-{count}"), shape),
            });
        Self::table(op, dtypes, &Vec::from_iter(labelled))
    }

    /// The call, with poisoned outputs and guard bands. It depends only on the case's name and `seed`.
    pub fn call(&self, seed: u64) -> Call {
        self.build(seed, false)
    }

    /// The call with its layouts, settings and indices, but no other values. It is cheap to build at any size.
    pub fn shape_only(&self) -> Call {
        self.build(0, true)
    }

    fn build(&self, seed: u64, is_shape_only: bool) -> Call {
        let random = Generator::new(seed, &self.name);
        let strided = ("no", Vec::new());
        let mut builder =
            CallBuilder { call: Call::default(), random, dtype: self.dtype, is_shape_only, strided };
        self.shape.build(&mut builder);
        builder.call
    }
}

impl std::fmt::Debug for Case {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}: {:?}", self.name, self.shape)
    }
}
