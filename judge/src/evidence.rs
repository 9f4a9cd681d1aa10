//! The values that a candidate or an engine produced, under the names that the reference probes.

use std::ops::Range;

use dsconform_reference::math::{values, with_values};
use dsconform_reference::stage::{Block, Kind, Stage};
use dsconform_reference::{Error, Origin, Result};
use dsconform_tensor::{DType, FloatFormat, Tensor};

/// The values and top-k selections to judge.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Real-valued stages.
    pub values: Vec<Observation>,
    /// Top-k selections. Later stages are judged given the observed selection.
    pub choices: Vec<ObservedSelection>,
}

impl Evidence {
    /// The real-valued stage called `name`.
    pub fn value(&self, name: &str) -> Option<&Observation> {
        self.values.iter().find(|observation| observation.name == name)
    }

    /// The top-k selection called `name`.
    pub fn choice(&self, name: &str) -> Option<&ObservedSelection> {
        self.choices.iter().find(|choice| choice.name == name)
    }

    /// Adds the stage `name` of a model. Later stages are judged from its values, and not from the exact ones.
    pub fn follow_stage(&mut self, name: &str, stage: &Tensor) {
        let observation = || Observation::new(name, stage).follow();
        match Kind::of(name) {
            Kind::Ids => self.choices.push(ObservedSelection {
                masks_afterwards: Stage::parse(name).is_some_and(|stage| stage.block == Block::Indexer),
                ..ObservedSelection::new(name, stage)
            }),
            // The small entries of a table matter as much as its large ones.
            Kind::Constant => self.values.push(observation().elementwise()),
            _ => self.values.push(observation()),
        }
    }

    /// The name of every stage.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let values = self.values.iter().map(|observation| observation.name.as_str());
        values.chain(self.choices.iter().map(|choice| choice.name.as_str()))
    }
}

impl<const N: usize> From<[Observation; N]> for Evidence {
    fn from(values: [Observation; N]) -> Self {
        Self { values: values.into(), choices: Vec::new() }
    }
}

impl FromIterator<Observation> for Evidence {
    fn from_iter<I: IntoIterator<Item = Observation>>(values: I) -> Self {
        Self { values: values.into_iter().collect(), choices: Vec::new() }
    }
}

/// One stage. If the reference reaches its name several times, each visit takes the next elements.
#[derive(Clone, Debug)]
pub struct Observation {
    /// The probe's name for it.
    pub name: String,
    /// Row-major.
    pub values: Vec<f64>,
    /// Its shape, used to report indices. With three axes or more, the second to last counts heads or streams.
    pub shape: Vec<usize>,
    /// The type that it was stored in.
    pub dtype: DType,
    /// The number of elements that share a budget.
    pub row_len: usize,
    /// Whether later stages are computed from these values rather than from the exact ones.
    pub followed: bool,
    /// Whether a value beyond the type's range must be infinite. Otherwise infinity fails.
    pub overflows: bool,
}

impl Observation {
    /// A stage whose rows are its last axis.
    pub fn new(name: &str, tensor: &Tensor) -> Self {
        Self::gathered(name, tensor.to_f64(), tensor.shape(), tensor.dtype())
    }

    /// A stage of these `values`, gathered from an output of type `dtype`.
    pub fn gathered(name: &str, values: Vec<f64>, shape: &[usize], dtype: DType) -> Self {
        let name = name.to_owned();
        let row_len = shape.last().map_or(1, |&width| width.max(1));
        Self { name, values, shape: shape.to_vec(), dtype, row_len, followed: false, overflows: false }
    }

    /// Keeps only these rows.
    pub fn of_rows(self, rows: impl IntoIterator<Item = usize>) -> Self {
        let values = Vec::from_iter(
            rows.into_iter().flat_map(|row| &self.values[row * self.row_len..][..self.row_len]).copied(),
        );
        Self { shape: vec![values.len() / self.row_len, self.row_len], values, ..self }
    }

    /// Allows no rounding to the output's type, for a stage whose reference values are already rounded.
    pub fn exact(self) -> Self {
        Self { dtype: DType::F32, ..self }
    }

    /// Gives each element its own budget, for coefficients whose small values matter as much as their large ones.
    pub fn elementwise(self) -> Self {
        Self { row_len: 1, ..self }
    }

    /// See [`Self::followed`].
    pub fn follow(self) -> Self {
        Self { followed: true, ..self }
    }

    /// The format that it was stored in, at best float32.
    pub fn format(&self) -> FloatFormat {
        self.dtype.float_format().unwrap_or(FloatFormat::F32)
    }

    /// The value that should be stored for `exact` before rounding: `exact` itself, or infinity if it must overflow.
    pub(crate) fn expected(&self, exact: f64) -> f64 {
        if self.overflows && self.format().round(exact).is_infinite() {
            self.format().round(exact)
        } else {
            exact
        }
    }

    /// The offsets that a visit of `count` elements covers after `seen` others, if the stage has that many.
    pub fn next_visit(&self, seen: usize, count: usize) -> Result<Range<usize>> {
        // A constant, such as a table of frequencies, comes whole at every visit.
        let start = if self.shape.len() == 1 && count == self.values.len() { 0 } else { seen };
        if start + count <= self.values.len() { Ok(start..start + count) } else { Err(self.misfit("more")) }
    }

    /// The error for a model that computes `more` or `fewer` values than this stage has.
    pub(crate) fn misfit(&self, comparison: &str) -> Error {
        Error::Msg(format!(
            "`{}` has shape {:?}, but the model computes {comparison} values",
            self.name, self.shape
        ))
    }

    /// Where `origin` allows several results, replaces `computed` with the one that is nearest to the observed one.
    pub(crate) fn break_ties(
        &self,
        origin: Origin<'_>,
        visit: Range<usize>,
        computed: &mut [f64],
    ) -> Result<()> {
        if let Origin::Rounded { input, reach } = origin {
            let bounds = values(input)?.into_iter().zip(values(reach)?);
            for ((own, got), (input, reach)) in computed.iter_mut().zip(&self.values[visit]).zip(bounds) {
                if got.is_finite() && input.is_finite() {
                    *own = got.max(input - reach).min(input + reach);
                }
            }
            return Ok(());
        }
        let Origin::Either(others) = origin else { return Ok(()) };
        with_values(others, |others| {
            let outcomes = computed.iter_mut().zip(others).zip(&self.values[visit]);
            outcomes.filter(|((_, other), got)| other == got).for_each(|((own, &other), _)| *own = other);
        })
    }

    /// Replaces `computed` with the observed values, so that later stages follow them.
    pub(crate) fn substitute(&self, visit: Range<usize>, computed: &mut [f64]) {
        // A NaN fails at its own stage. Following it would only hide the errors of later stages.
        let replaced = computed.iter_mut().zip(&self.values[visit]).filter(|(_, got)| got.is_finite());
        replaced.for_each(|(own, &got)| *own = got);
    }

    /// The number of heads that consecutive rows cycle through.
    pub(crate) fn heads(&self) -> usize {
        match self.shape[..] {
            [_, .., heads, width] if width == self.row_len => heads,
            _ => 1,
        }
    }

    /// The index of the element at row-major `offset`.
    pub(crate) fn index(&self, mut offset: usize) -> Vec<usize> {
        let mut index = vec![0; self.shape.len()];
        for (coordinate, extent) in index.iter_mut().zip(&self.shape).rev() {
            (*coordinate, offset) = (offset % extent, offset / extent);
        }
        index
    }
}

/// The indices that each row selected, in any order.
#[derive(Clone, Debug)]
pub struct ObservedSelection {
    /// The probe's name for it.
    pub name: String,
    /// One list for each row. -1 is padding.
    pub rows: Vec<Vec<i64>>,
    /// Whether ids that a row cannot see count as padding. Engines take the indexer's top-k at a fixed width, and
    /// mask those afterwards.
    pub masks_afterwards: bool,
}

impl ObservedSelection {
    /// Reads a selection that is stored as `[rows, k]`.
    pub fn new(name: &str, ids: &Tensor) -> Self {
        let rows = match ids.shape() {
            &[rows, 0] => vec![Vec::new(); rows],
            _ => ids.to_i64().chunks(ids.row_len().max(1)).map(<[i64]>::to_vec).collect(),
        };
        Self { name: name.to_owned(), rows, masks_afterwards: false }
    }

    /// The ids of `row`, whose options have these `scores`.
    pub fn ids(&self, row: usize, scores: &[f64]) -> Vec<i64> {
        let is_masked = |id: i64| {
            let is_hidden =
                |option: usize| scores.get(option).is_none_or(|&score| score == f64::NEG_INFINITY);
            self.masks_afterwards && usize::try_from(id).is_ok_and(is_hidden)
        };
        self.rows[row].iter().map(|&id| if is_masked(id) { -1 } else { id }).collect()
    }
}
