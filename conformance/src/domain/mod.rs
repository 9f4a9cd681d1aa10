//! An operation's domain: the tensors, sizes and features that it is called with in serving.
//!
//! Each operation declares its domain once. `list`, case generation, shrinking, excerpts and coverage all read it.

mod point;

use dsconform_kernels::cuda::RooflinePeak;

pub use point::{Coordinate, Point};

/// The longest context of a published model. An engine that does not chunk its prefill has this many tokens in a call.
pub(crate) const LONGEST_CONTEXT: usize = 1 << 20;
/// Each is just past a size at which kernels change their launch or exceed a limit: a GPU's SM count, a block's
/// threads, a typical workspace, and `gridDim.y`.
const THRESHOLDS: [usize; 4] = [257, 1025, 4097, 65_537];

/// The declaration of one operation.
#[derive(Clone, Debug)]
pub struct Domain {
    /// Inputs and outputs. A tensor that may have two ranks is listed twice.
    pub tensors: Vec<TensorSpec>,
    /// The sizes that vary.
    pub axes: Vec<Axis>,
    /// The other things that vary, independently of each other. The first is the activation type.
    pub features: Vec<Feature>,
    /// The dimensions along which tensors grow past 32-bit offsets.
    pub far: Vec<Far>,
    /// The dimensions whose indices are computed independently, so that any subset of them is a valid call.
    pub independent: &'static [&'static str],
    /// More dimensions along which a failing call can be shrunk, each listed with those that are multiples of it.
    pub reducible: &'static [&'static [&'static str]],
    /// A kernel that omits all of these outputs does not compute the operation.
    pub main_outputs: &'static [&'static str],
    /// Whether its launches must stay correct when a CUDA graph replays them with other sequence lengths.
    pub is_graphed: bool,
    /// The values that a kernel may round to the activation type, under the names that the reference probes.
    pub(crate) rounded: &'static [&'static str],
    /// The labels of the fixed cases that have a published model's shape and settings.
    pub published_cases: &'static [&'static str],
    /// The small inputs that every token reads. They stay in L2, so their traffic counts once.
    pub resident: &'static [&'static str],
    /// The roofline peak that applies: that of the fastest arithmetic a GPU could use for it.
    pub arithmetic: RooflinePeak,
}

impl Default for Domain {
    fn default() -> Self {
        Self {
            tensors: Vec::new(),
            axes: Vec::new(),
            features: Vec::new(),
            far: Vec::new(),
            independent: &[],
            reducible: &[],
            main_outputs: &["out"],
            rounded: &["out"],
            is_graphed: false,
            published_cases: &[],
            resident: &[],
            arithmetic: RooflinePeak::Float32,
        }
    }
}

impl Domain {
    /// Adds the features that every operation has.
    pub(crate) fn new(tensors: Vec<TensorSpec>, axes: Vec<Axis>, features: Vec<Feature>) -> Self {
        let has_strides = tensors.iter().any(|tensor| tensor.is_strided);
        let features = [Feature::one_of("dtype", &["bf16", "fp16", "fp32"])]
            .into_iter()
            .chain(has_strides.then(|| Feature::one_of("strided", &["no", "all", "inputs", "outputs"])))
            .chain(features)
            .chain([
                Feature::setting("dirty_workspace", &[ABSENT, "true"]),
                Feature::setting("multiprocessors", &[ABSENT, "2"]),
            ]);
        Self { tensors, axes, features: features.collect(), ..Self::default() }
    }

    /// Lists each tensor that has `dimension`, with the index of that axis.
    pub(crate) fn along(&self, dimension: &str) -> Vec<(&'static str, usize)> {
        let mut found =
            Vec::from_iter(self.tensors.iter().filter_map(|own| Some((own.name, own.axis_of(dimension)?))));
        found.dedup();
        found
    }
}

/// One tensor.
#[derive(Clone, Copy, Debug)]
pub struct TensorSpec {
    /// Its name in a call.
    pub name: &'static str,
    /// The names of its dimensions, separated by spaces.
    pub dimensions: &'static str,
    /// Whether its rows may have gaps between them.
    pub is_strided: bool,
    /// How its values change when rows are prepended to the call.
    pub(crate) indices: Indices,
}

/// How a tensor changes when rows are prepended to a call, to take it past 32-bit offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Indices {
    /// The new rows hold zeros.
    None,
    /// It is a slot mapping, so the new rows hold -1.
    Slots,
    /// It holds row indices of this dimension, or -1, so the indices shift.
    Into(&'static str),
    /// It holds prefix sums over this dimension. The first segment gets the new rows.
    Starts(&'static str),
}

/// A contiguous tensor.
pub(crate) const fn dense(name: &'static str, dimensions: &'static str) -> TensorSpec {
    TensorSpec { name, dimensions, is_strided: false, indices: Indices::None }
}

/// A tensor whose rows may have gaps between them.
pub(crate) const fn strided(name: &'static str, dimensions: &'static str) -> TensorSpec {
    TensorSpec { is_strided: true, ..dense(name, dimensions) }
}

impl TensorSpec {
    pub(crate) const fn holding(self, indices: Indices) -> Self {
        Self { indices, ..self }
    }

    pub(crate) fn axis_of(&self, dimension: &str) -> Option<usize> {
        self.dimensions.split(' ').position(|own| own == dimension)
    }
}

/// A size that varies.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// Its name in `--shape`.
    pub name: &'static str,
    /// Every value is a multiple of this.
    pub step: usize,
    /// Small values, which are combined with every feature. The first is the cheapest.
    pub small: &'static [usize],
    /// The values in published models. A count, such as the number of tokens, has none.
    pub published: &'static [usize],
    /// The largest value in serving.
    pub most: usize,
    /// The other values that a call needs for this axis's large values to matter, in the syntax of `--shape`.
    pub(crate) needs: &'static str,
}

impl Axis {
    /// A size that changes from call to call.
    pub(crate) const fn count(name: &'static str, small: &'static [usize], most: usize) -> Self {
        Self { name, step: 1, small, published: &[], most, needs: "" }
    }

    /// A size that a model or a deployment fixes.
    pub(crate) const fn width(
        name: &'static str,
        step: usize,
        [small, published]: [&'static [usize]; 2],
        most: usize,
    ) -> Self {
        Self { name, step, small, published, most, needs: "" }
    }

    pub(crate) const fn needing(self, needs: &'static str) -> Self {
        Self { needs, ..self }
    }

    pub(crate) fn is_count(&self) -> bool {
        self.published.is_empty()
    }

    /// Its values at serving sizes, in order.
    pub(crate) fn serving_values(&self) -> Vec<usize> {
        let below = if self.is_count() { &THRESHOLDS[..] } else { self.published };
        below.iter().copied().filter(|&value| value < self.most).chain([self.most]).collect()
    }
}

/// The token count of an operation that computes each token independently.
pub(crate) const TOKENS: Axis = Axis::count("tokens", &[1, 3, 37], LONGEST_CONTEXT);

/// The hidden sizes of V2-Lite, V4-Flash, V2 and V3.
pub(crate) const HIDDEN_SIZES: [usize; 4] = [2048, 4096, 5120, 7168];

/// The head counts of a model, and of one rank at each usual tensor-parallel size.
pub(crate) const HEAD_COUNTS: [usize; 5] = [8, 16, 32, 64, 128];

/// The published epsilon, and one large enough to affect inputs of any magnitude.
pub(crate) const EPSILON: Feature = Feature::setting("epsilon", &["1e-6", "1e-2"]);

/// The value of a setting that a call lacks.
pub(crate) const ABSENT: &str = "absent";

/// Something that varies and is not a size.
#[derive(Clone, Copy, Debug)]
pub struct Feature {
    /// Its name in `--shape`.
    pub name: &'static str,
    /// The first is the default.
    pub values: &'static [&'static str],
    /// Whether it is copied into the call's setting of the same name, so that the operation need not set it.
    pub(crate) is_setting: bool,
    /// Whether it only changes the magnitudes of the inputs, so that a JIT kernel is not compiled again for it.
    pub(crate) is_of_values: bool,
}

impl Feature {
    pub(crate) const fn one_of(name: &'static str, values: &'static [&'static str]) -> Self {
        Self { name, values, is_setting: false, is_of_values: false }
    }

    pub(crate) const fn of_values(name: &'static str, values: &'static [&'static str]) -> Self {
        Self { is_of_values: true, ..Self::one_of(name, values) }
    }

    pub(crate) const fn flag(name: &'static str) -> Self {
        Self::one_of(name, &["no", "yes"])
    }

    pub(crate) const fn setting(name: &'static str, values: &'static [&'static str]) -> Self {
        Self { is_setting: true, ..Self::one_of(name, values) }
    }
}

/// A dimension along which rows of zeros are prepended to a small call, until its offsets pass 2^32.
#[derive(Clone, Copy, Debug)]
pub struct Far {
    /// That dimension, and then those that grow with it.
    pub dimensions: &'static [&'static str],
    /// The largest size in serving.
    pub most: usize,
    /// The most elements that a row has at that size, if such long calls have narrower rows than short ones.
    pub(crate) widest: usize,
    /// Whether the prepended rows need no work, so that any device can run the whole call.
    pub(crate) is_idle: bool,
    /// The values that the small call must have, in the syntax of `--shape`.
    pub(crate) needs: &'static str,
}

impl Far {
    pub(crate) const TOKENS: Self = Self::rows(&["tokens"], "tokens=3");

    pub(crate) const fn rows(dimensions: &'static [&'static str], needs: &'static str) -> Self {
        Self { dimensions, most: LONGEST_CONTEXT, widest: usize::MAX, is_idle: false, needs }
    }
}
