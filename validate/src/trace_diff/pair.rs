//! Two traces of the same tokens: their precisions, and which of their rows belong together.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use dsconform_golden::TraceFile;
use dsconform_reference::NumberFormat;
use dsconform_reference::profile::{GENERIC, Profile};
use dsconform_reference::stage::{Kind, Owner, Stage};
use dsconform_reports::Phase;
use dsconform_tensor::{DType, FloatFormat};

use crate::engine::inferred_dtype;
use crate::tokens::{LOGIT_ROWS, TOP_TOKENS, Tokens};

pub(super) struct Side {
    pub file: TraceFile,
    pub tokens: Tokens,
    dtype: DType,
}

/// The largest relative error of one rounding to `dtype`. Float64 counts as float32, in which engines accumulate.
pub(super) fn unit_roundoff(dtype: DType) -> f64 {
    dtype.float_format().unwrap_or(FloatFormat::F32).epsilon() / 2.0
}

impl Side {
    fn new(file: TraceFile) -> Result<Self> {
        let is_stated = file.trace.metadata.contains_key("dtype");
        let dtype = if is_stated { file.trace.dtype()? } else { inferred_dtype(&file)? };
        Ok(Self { tokens: Tokens::of(&file.trace), file, dtype })
    }

    fn stated(&self, key: &str) -> &str {
        self.file.trace.metadata.get(key).map_or("", String::as_str)
    }

    /// For each token, its row of the tensor `name` if it has one. `None` if the rows are not tokens.
    fn rows_by_token(&self, name: &str) -> Result<Option<Vec<Option<usize>>>> {
        let shape = &self.file.stages[name].shape;
        let stage = Stage::parse(name).filter(|stage| !matches!(stage.owner, Owner::Prediction(_)));
        let is_of_head = name == TOP_TOKENS
            || stage.is_some_and(|stage| matches!(stage.kind, Kind::Logits | Kind::TopLogits));
        let rows = self.tokens.trace_rows.iter();
        if is_of_head && self.file.stages.contains_key(LOGIT_ROWS) {
            let listed = self.file.read(LOGIT_ROWS, None)?.to_i64();
            let count = listed.len();
            let index = HashMap::<_, _>::from_iter(listed.into_iter().zip(0..));
            let rows = Vec::from_iter(rows.map(|&row| index.get(&(row as i64)).copied()));
            ensure!(
                shape.first() == Some(&count) && rows.iter().flatten().count() == count,
                "`{name}` has the shape {shape:?}, but `{LOGIT_ROWS}` does not name one token for each row"
            );
            return Ok(Some(rows));
        }
        let is_of_tokens = stage.is_some() && shape.len() > 1 && shape[0] == self.tokens.len();
        Ok(is_of_tokens.then(|| rows.map(|&row| Some(row)).collect()))
    }
}

/// A row of one tensor in both traces.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub token: Option<usize>,
    pub indices: [usize; 2],
}

pub(super) struct Pair {
    pub sides: [Side; 2],
    /// Whether both hold the ids of some top-k selection.
    pub records_selections: bool,
}

impl Pair {
    pub fn new(first: TraceFile, second: TraceFile) -> Result<Self> {
        let records_selections =
            first.stages.keys().any(|name| Kind::of(name) == Kind::Ids && second.stages.contains_key(name));
        let pair = Self { sides: [Side::new(first)?, Side::new(second)?], records_selections };
        let [a, b] = pair.sides.each_ref().map(|side| &side.tokens);
        let has_ids = a.has_ids && b.has_ids;
        ensure!(
            a.positions == b.positions && a.sequences == b.sequences && (!has_ids || a.ids == b.ids),
            "{} are traces of different tokens or positions",
            pair.names()
        );
        Ok(pair)
    }

    pub fn names(&self) -> String {
        self.sides.each_ref().map(|side| side.file.trace.name.as_str()).join(" and ")
    }

    /// The tokens, with their ids if either trace has them.
    pub fn tokens(&self) -> &Tokens {
        &self.sides[usize::from(!self.sides[0].tokens.has_ids)].tokens
    }

    pub fn both_have(&self, name: &str) -> bool {
        self.sides.iter().all(|side| side.file.stages.contains_key(name))
    }

    /// The rows of `name` that both traces have. There are none if the shapes disagree.
    pub fn rows(&self, name: &str) -> Result<Vec<Row>> {
        let [a, b] = self.sides.each_ref().map(|side| &side.file.stages[name].shape);
        let [first, second] = self
            .sides
            .each_ref()
            .map(|side| side.rows_by_token(name).with_context(|| side.file.trace.name.clone()));
        let by_token = (first?, second?);
        // A selection is padded with -1 to any width.
        let is_padded = Kind::of(name) == Kind::Ids && matches!(by_token, (Some(_), Some(_)));
        Ok(match by_token {
            _ if (a.get(1..) != b.get(1..) && !is_padded) || a.contains(&0) || b.contains(&0) => Vec::new(),
            (Some(first), Some(second)) => (0..first.len())
                .filter_map(|token| {
                    Some(Row { token: Some(token), indices: [first[token]?, second[token]?] })
                })
                .collect(),
            _ if a.first() != b.first() => Vec::new(),
            _ => (0..if a.len() > 1 { a[0] } else { 1 })
                .map(|row| Row { token: None, indices: [row; 2] })
                .collect(),
        })
    }

    /// Applies `each` to the values of every one of `rows` in both traces. Logits can be larger than memory.
    pub fn map_rows<T>(
        &self,
        name: &str,
        rows: &[Row],
        mut each: impl FnMut([&mut [f64]; 2]) -> T,
    ) -> Result<Vec<T>> {
        const ELEMENTS_AT_ONCE: usize = 1 << 22;
        let shape = &self.sides[0].file.stages[name].shape;
        let width: usize = shape.iter().skip(1).product();
        let mut results = Vec::new();
        for rows in rows.chunks(ELEMENTS_AT_ONCE.div_ceil(width)) {
            let [first, second] = [0, 1].map(|side| {
                let indices = Vec::from_iter(rows.iter().map(|row| row.indices[side]));
                let indices = (shape.len() > 1).then_some(&indices[..]);
                self.sides[side].file.read(name, indices).map(|tensor| tensor.to_f64())
            });
            let mut values = [first?, second?];
            let [first, second] = values.each_mut().map(|own| {
                let width = own.len() / rows.len();
                own.chunks_mut(width)
            });
            results.extend(first.zip(second).map(|(first, second)| each([first, second])));
        }
        Ok(results)
    }

    /// The most by which one rounding in each engine can make a value differ, added in quadrature.
    pub fn rounding(&self) -> f64 {
        let [a, b] = self.sides.each_ref().map(|side| unit_roundoff(side.dtype));
        a.hypot(b)
    }

    /// The most by which one engine's rounding of a constant to 16 bits changes it, if either computes in 16 bits.
    pub fn rounding_of_constants(&self) -> Option<f64> {
        let [a, b] = self.sides.each_ref().map(|side| unit_roundoff(side.dtype));
        Some(a.max(b)).filter(|&coarser| coarser > unit_roundoff(DType::F32))
    }

    /// Whether either engine computed `token` in a decode step.
    pub fn decodes(&self, token: usize) -> bool {
        self.sides.iter().any(|side| side.tokens.phases[token] == Phase::Decode)
    }

    /// [`Self::rounding`] for storing `name`, which may have a coarser type than its engine's.
    pub fn storing(&self, name: &str) -> f64 {
        let [a, b] = self.sides.each_ref().map(|side| unit_roundoff(side.file.stages[name].dtype));
        a.hypot(b)
    }

    /// The unit roundoff of the coarsest format that either engine says it quantised activations or its KV cache to.
    pub fn quantizing(&self) -> f64 {
        let stated = self
            .sides
            .iter()
            .flat_map(|side| ["activation_dtype", "cache_dtype"].map(|key| side.stated(key)));
        let roundoff = |name: &str| match NumberFormat::named(name) {
            Some(NumberFormat::E4m3) => unit_roundoff(DType::F8E4M3),
            Some(NumberFormat::E5m2) => unit_roundoff(DType::F8E5M2),
            // FP4 has one mantissa bit.
            Some(NumberFormat::Mxfp4 | NumberFormat::Nvfp4) => 0.25,
            _ => name.parse().map_or(0.0, unit_roundoff),
        };
        stated.map(roundoff).fold(0.0, f64::max)
    }

    /// Whether the engines' profiles give attention another epsilon, or quantise other parts of it.
    pub fn attends_differently(&self) -> bool {
        let [a, b] = self.sides.each_ref().map(|side| {
            let profile =
                Profile::of(side.stated("engine"), side.stated("engine_version")).unwrap_or(&GENERIC);
            (profile.latent_epsilon, profile.latents, profile.entries)
        });
        a != b
    }
}
