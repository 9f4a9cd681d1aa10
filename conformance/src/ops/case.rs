//! A case: a name, and a way to build its call from a seed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use dsconform_reference::math::widen;
use dsconform_tensor::{Call, DType, Generator, Tensor};

use crate::judge::Observation;

/// Poisoned elements before and after every tensor. A multiple of 64 keeps the tensor aligned.
pub(crate) const GUARD: usize = 64;

/// The activation types.
pub(super) const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// Those that tensor cores take.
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

    /// The same case under another name, and so with other values.
    pub(crate) fn relabelled(self, label: &str) -> Self {
        let (op, _) = self.name.rsplit_once('/').unwrap_or_default();
        Self { name: format!("{op}/{label}.{}", self.dtype.short_name()), ..self }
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

    /// The same for the shapes of a user's model, whose layers may repeat a shape, or a label with another shape.
    pub(super) fn of_model<S: Shape + Clone>(
        op: &str,
        dtypes: &[DType],
        shapes: impl IntoIterator<Item = (&'static str, S)>,
    ) -> Vec<Self> {
        let (mut seen, mut uses) = (HashSet::new(), HashMap::new());
        let labelled = shapes.into_iter().filter(|(_, shape)| seen.insert(format!("{shape:?}"))).map(
            |(label, shape)| {
                let count = uses.entry(label).and_modify(|count| *count += 1).or_insert(1);
                (
                    if *count == 1 { format!("config-{label}") } else { format!("config-{label}-{count}") },
                    shape,
                )
            },
        );
        Self::table(op, dtypes, &Vec::from_iter(labelled))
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
    pub(super) call: Call,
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

    /// Adds an I32 input of counts.
    pub(super) fn counts(&mut self, name: &str, shape: &[usize], counts: &[usize]) {
        self.input(name, &Tensor::from_fn(DType::I32, shape, |index| counts[index] as f64), 0);
    }

    /// Adds an I32 input that says where each run of these `sizes` starts, and where the last one ends.
    pub(super) fn starts(&mut self, name: &str, sizes: &[usize]) {
        let starts = Vec::from_iter((0..=sizes.len()).map(|run| sizes[..run].iter().sum()));
        self.counts(name, &[starts.len()], &starts);
    }

    /// Adds a `page_table` for sequences of these `lengths`, with a column to spare. Pages are scattered, and two
    /// belong to nobody. Gives the keys that each page holds.
    pub(super) fn page_table(
        &mut self,
        lengths: &[usize],
        page_size: usize,
        first_page: usize,
    ) -> Vec<Range<usize>> {
        let counts = Vec::from_iter(lengths.iter().map(|length| length.div_ceil(page_size)));
        let (width, pages) = (counts.iter().max().unwrap_or(&0) + 1, counts.iter().sum::<usize>() + 2);
        let mut free_pages = self.random.permutation(pages).into_iter();
        let (mut table, mut keys_of) = (vec![-1; lengths.len() * width], vec![0..0; pages]);
        for (sequence, &length) in lengths.iter().enumerate() {
            for (index, page) in free_pages.by_ref().take(counts[sequence]).enumerate() {
                table[sequence * width + index] = (first_page + page) as i64;
                keys_of[page] = index * page_size..length.min((index + 1) * page_size);
            }
        }
        self.integers("page_table", DType::I32, &[lengths.len(), width], &table);
        self.set("first_page", first_page);
        keys_of
    }

    /// Adds `slots`: distinct ones among `count` from `first` on, or with `padding` -1 for every third token.
    pub(super) fn slots(&mut self, tokens: usize, first: usize, count: usize, padding: bool) {
        let slots = self.random.permutation(count).into_iter().take(tokens).enumerate();
        let slots =
            slots.map(|(token, slot)| if padding && token % 3 == 1 { -1 } else { (first + slot) as i64 });
        self.integers("slots", DType::I64, &[tokens], &Vec::from_iter(slots));
    }

    /// Lets a kernel plan for only `count` multiprocessors, unless that is 0. Its blocks then take several tiles each.
    pub(super) fn limit_multiprocessors(&mut self, count: usize) {
        if count > 0 {
            self.set("multiprocessors", count);
        }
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

/// The input `name` of `call` in float64, if there is one.
pub(super) fn optional_input(call: &Call, name: &str) -> anyhow::Result<Option<dsconform_reference::Tensor>> {
    call.inputs.contains_key(name).then(|| exact_input(call, name)).transpose()
}

/// The input `name` of `call`, whose integers are not negative.
pub(super) fn counts(call: &Call, name: &str) -> anyhow::Result<Vec<usize>> {
    Ok(call.inputs.require(name)?.to_i64().into_iter().map(|count| count as usize).collect())
}

/// The runs of rows whose starts the input `name` of `call` holds.
pub(super) fn runs(call: &Call, name: &str) -> anyhow::Result<Vec<Range<usize>>> {
    Ok(counts(call, name)?.windows(2).map(|ends| ends[0]..ends[1]).collect())
}

/// The tokens of `call` that have a slot, each with its place among the slots that the cache tensor holds.
pub(super) fn held_slots(call: &Call, page_size: usize) -> anyhow::Result<Vec<(usize, usize)>> {
    let slots = call.inputs.require("slots")?.to_i64().into_iter().enumerate();
    let place = |slot| usize::try_from(slot).ok()?.checked_sub(first_page(call) * page_size);
    Ok(slots.filter_map(|(token, slot)| Some((token, place(slot)?))).collect())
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
