//! What an operation is called with in service: its tensors, the range of each axis, and its features.
//!
//! Each operation declares its domain once. `list`, the generated cases, shrinking, excerpts and the report of what was
//! judged all read it.

mod point;

use dsconform_kernels::cuda::Roof;

pub use point::{Coordinate, Point};

/// The longest context of a published model. An engine that does not chunk its prefill has this many tokens in a call.
pub(crate) const LONGEST_CONTEXT: usize = 1 << 20;
/// Just past the sizes at which kernels change their plan or outgrow a limit: the SMs of a GPU, the threads of a
/// block, a usual workspace, and a grid's second axis.
const THRESHOLDS: [usize; 4] = [257, 1025, 4097, 65_537];

/// The declaration of one operation.
#[derive(Clone, Debug)]
pub struct Domain {
    /// Inputs and outputs. One that comes in two ranks is listed twice.
    pub tensors: Vec<TensorSpec>,
    /// The sizes that vary.
    pub axes: Vec<Axis>,
    /// Everything else that varies, each free of the others. The first is the activation type.
    pub features: Vec<Feature>,
    /// The dimensions along which tensors outgrow 32-bit offsets.
    pub far: Vec<Far>,
    /// The dimensions whose parts are computed independently, so that some of them make a call of their own.
    pub independent: &'static [&'static str],
    /// More dimensions that a failing call can be cut along, each with those that hold it several times over.
    pub reducible: &'static [&'static [&'static str]],
    /// A kernel that omits all of these outputs does not compute the operation.
    pub main_outputs: &'static [&'static str],
    /// Whether its launches must stay right when a CUDA graph replays them on other lengths.
    pub is_graphed: bool,
    /// The values that a kernel may round to the activation type, under the names that the reference probes.
    pub(crate) rounded: &'static [&'static str],
    /// The labels of the chosen cases that have a published model's shape and settings.
    pub published_cases: &'static [&'static str],
    /// The small inputs that every token reads. They stay in L2, so their traffic counts once.
    pub resident: &'static [&'static str],
    /// The arithmetic in which a GPU would compute it fastest.
    pub arithmetic: Roof,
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
            arithmetic: Roof::Float32,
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

    /// Each tensor that has `dimension`, with its place among that tensor's axes.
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
    /// The names of its dimensions, with spaces between.
    pub dimensions: &'static str,
    /// Whether its rows may have gaps between them.
    pub is_strided: bool,
    /// What its integers mean when rows are put ahead of the call's own.
    pub(crate) indices: Indices,
}

/// How a tensor takes part in a call that gets rows ahead of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Indices {
    /// Zeros will do for those rows.
    None,
    /// Those rows must hold -1.
    Slots,
    /// It names rows of this dimension, or -1.
    Into(&'static str),
    /// It says where runs of this dimension start. The first run takes those rows.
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

/// One size.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// As `--shape` names it.
    pub name: &'static str,
    /// Every value is a multiple of this.
    pub step: usize,
    /// Small values, which are combined with every feature. The first is the cheapest.
    pub small: &'static [usize],
    /// Those of published models. A count, such as that of tokens, has none.
    pub published: &'static [usize],
    /// The most that serving reaches.
    pub most: usize,
    /// What its larger values need in order to mean something, as `--shape` would say it.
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

    /// Its values of serving size, in order.
    pub(crate) fn serving_values(&self) -> Vec<usize> {
        let below = if self.is_count() { &THRESHOLDS[..] } else { self.published };
        below.iter().copied().filter(|&value| value < self.most).chain([self.most]).collect()
    }
}

/// The tokens of a call that takes each by itself.
pub(crate) const TOKENS: Axis = Axis::count("tokens", &[1, 3, 37], LONGEST_CONTEXT);

/// Those of V2-Lite, V4-Flash, V2 and V3.
pub(crate) const HIDDEN_SIZES: [usize; 4] = [2048, 4096, 5120, 7168];

/// The heads of a model, and of one rank under each usual split.
pub(crate) const HEAD_COUNTS: [usize; 5] = [8, 16, 32, 64, 128];

/// The published one, and one that shows at any size of the inputs.
pub(crate) const EPSILON: Feature = Feature::setting("epsilon", &["1e-6", "1e-2"]);

/// The value of a setting that a call lacks.
pub(crate) const ABSENT: &str = "absent";

/// A choice that is no size.
#[derive(Clone, Copy, Debug)]
pub struct Feature {
    /// As `--shape` names it.
    pub name: &'static str,
    /// The first is the plainest.
    pub values: &'static [&'static str],
    /// Whether it is the call's setting of that name, which is then set without the operation's help.
    pub(crate) is_setting: bool,
    /// Whether it only says how large the inputs' values are, so that a kernel is not compiled again for it.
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

/// A dimension that is lengthened, by rows of zeros ahead of a small call's own, until offsets pass 2^32.
#[derive(Clone, Copy, Debug)]
pub struct Far {
    /// That dimension, and then those that grow with it.
    pub dimensions: &'static [&'static str],
    /// The most that serving reaches.
    pub most: usize,
    /// The elements of a row when there are that many, if a call of more rows is narrower than the widest.
    pub(crate) widest: usize,
    /// Whether those rows ask for no work, so that any device can run the whole call.
    pub(crate) is_idle: bool,
    /// What the small call must be like, as `--shape` would say it.
    pub(crate) needs: &'static str,
}

impl Far {
    pub(crate) const TOKENS: Self = Self::rows(&["tokens"], "tokens=3");

    pub(crate) const fn rows(dimensions: &'static [&'static str], needs: &'static str) -> Self {
        Self { dimensions, most: LONGEST_CONTEXT, widest: usize::MAX, is_idle: false, needs }
    }
}
