//! `diff` of two traces. With no weights nothing can be recomputed, so errors pile up from stage to stage, and a
//! stage diverges where the difference jumps far beyond what its input had.

use anyhow::{Result, ensure};
use dsconform_golden::TraceFile;
use dsconform_reference::stage::{Kind, LOG_PROBABILITIES, Owner, Part, Stage};
use dsconform_reports::{Breach, Measure, SkippedStage, StageResult, TraceDiffReport, Verdict};
use dsconform_tensor::{DType, FloatFormat};

use crate::engine::inferred_dtype;
use crate::ranks::{fail_disagreeing_ranks, rank_facts};
use crate::tokens::{LOGIT_ROWS, Tokens};

/// Across a sublayer the median token's difference may grow by the first factor, and any one token's by the second.
/// Correct sublayers reach about half of each.
const SUBLAYER_GROWTH: (f64, f64) = (6.0, 24.0);
/// The same across a norm, a residual sum or the head, which amplify less.
const LINEAR_GROWTH: (f64, f64) = (3.0, 8.0);
/// The depth that is assumed where the traces show no layer.
const DEEPEST_MODEL: usize = 128;
/// The share of tokens that near-ties may plausibly send to other experts or keys in one sublayer.
const FLIPPED_SHARE: f64 = 0.4;

/// How many sublayers come before a stage's values, and its rank among the stages at that depth.
fn depth_and_rank(name: &str, layers: usize) -> Option<(usize, usize)> {
    let Stage { owner, part, kind, .. } = Stage::parse(name)?;
    let before = match owner {
        Owner::Layer(layer) => layer.checked_mul(2)? + usize::from(part == Part::FeedForward),
        Owner::Model => 2 * layers,
        Owner::Prediction(_) => return None,
    };
    Some(match kind {
        Kind::Embedding => (0, 0),
        Kind::SublayerInput => (before, 3),
        Kind::SublayerOutput => (before.checked_add(1)?, 1),
        Kind::Stream => (before.checked_add(1)?, 2),
        Kind::FinalNorm => (before, 4),
        Kind::Logits => (before, 5 + usize::from(name == LOG_PROBABILITIES)),
        _ => return None,
    })
}

struct Side {
    file: TraceFile,
    tokens: Tokens,
    dtype: DType,
}

impl Side {
    fn new(file: TraceFile) -> Result<Self> {
        let dtype = if file.trace.metadata.contains_key("dtype") {
            file.trace.dtype()?
        } else {
            inferred_dtype(&file)?
        };
        Ok(Self { tokens: Tokens::of(&file.trace), file, dtype })
    }

    /// One row for each token.
    fn rows(&self, name: &str) -> Result<Vec<Vec<f64>>> {
        let values = self.file.read(name, Some(&self.tokens.trace_rows))?.to_f64();
        Ok(values.chunks((values.len() / self.tokens.len()).max(1)).map(<[f64]>::to_vec).collect())
    }

    /// Half an ulp of the coarser of the engine's type and the stage's.
    fn rounding(&self, name: &str) -> f64 {
        let epsilon = |dtype: DType| dtype.float_format().unwrap_or(FloatFormat::F32).epsilon();
        epsilon(self.dtype).max(epsilon(self.file.stages[name].dtype)) / 2.0
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

struct Comparison {
    sides: [Side; 2],
    /// Each token's relative difference in the input of the next stage.
    carried: Vec<f64>,
    /// The depth of the last compared stage.
    depth: usize,
}

/// Compares the stages that both traces hold.
pub fn diff_traces(first: TraceFile, second: TraceFile) -> Result<TraceDiffReport> {
    let sides = [Side::new(first)?, Side::new(second)?];
    let [a, b] = &sides;
    let both = format!("{} and {}", a.file.trace.name, b.file.trace.name);
    let has_ids = a.tokens.has_ids && b.tokens.has_ids;
    ensure!(
        a.tokens.positions == b.tokens.positions
            && a.tokens.sequences == b.tokens.sequences
            && (!has_ids || a.tokens.ids == b.tokens.ids),
        "{both} are traces of different tokens or positions"
    );
    let names =
        std::collections::BTreeSet::from_iter(a.file.stages.keys().chain(b.file.stages.keys()).cloned());
    let layers = names
        .iter()
        .filter_map(|name| Some(Owner::layer_of(name)?.min(1 << 20) + 1))
        .max()
        .unwrap_or(DEEPEST_MODEL);

    let mut compared = Vec::new();
    let mut skipped = Vec::new();
    for name in names.into_iter().filter(|name| Kind::of(name) != Kind::Ids) {
        let shapes = sides.each_ref().map(|side| side.file.stages.get(&name).map(|stored| &stored.shape));
        let reason = match (
            shapes,
            depth_and_rank(&name, layers)
                .filter(|_| Owner::layer_of(&name).is_none_or(|layer| layer < layers)),
        ) {
            ([Some(own), Some(other)], Some(place)) => {
                // Each engine keeps the logits of the tokens that end its own steps.
                let has_some_rows = Kind::of(&name) == Kind::Logits
                    && sides.iter().any(|side| side.file.stages.contains_key(LOGIT_ROWS));
                ensure!(
                    has_some_rows || own == other,
                    "{both}: `{name}` has the shapes {own:?} and {other:?}"
                );
                if !has_some_rows && own.len() > 1 && own[0] == a.tokens.len() && !own.contains(&0) {
                    compared.push((place, name));
                    continue;
                }
                "it does not have one row for each token"
            }
            ([Some(_), Some(_)], None) => "finer stages need `validate`",
            _ => "only one trace has it",
        };
        skipped.push(SkippedStage { name, reason: reason.to_owned() });
    }
    ensure!(!compared.is_empty(), "{both} have no stage in common");
    compared.sort();

    let mut comparison = Comparison { carried: vec![0.0; a.tokens.len()], depth: 0, sides };
    let mut stages =
        compared.iter().map(|((depth, _), name)| comparison.stage(name, *depth)).collect::<Result<_>>()?;
    for Side { file, tokens, .. } in &comparison.sides {
        fail_disagreeing_ranks(&rank_facts(&file.trace)?, tokens, &mut stages, |_| true);
    }
    Ok(TraceDiffReport::new(stages, skipped))
}

impl Comparison {
    fn stage(&mut self, name: &str, depth: usize) -> Result<StageResult> {
        let [a, b] = &self.sides;
        let expected = a.rows(name)?;
        let got = b.rows(name)?;
        let errors = Vec::from_iter(
            expected.iter().zip(&got).map(|(a, b)| Vec::from_iter(b.iter().zip(a).map(|(b, a)| b - a))),
        );
        let relative = |(error, row): (&Vec<f64>, &Vec<f64>)| {
            (dot(error, error) / dot(row, row).max(f64::MIN_POSITIVE)).sqrt()
        };
        let relative = Vec::from_iter(errors.iter().zip(&expected).map(relative));
        let sublayers = depth - std::mem::replace(&mut self.depth, depth);
        let (bulk_limit, token_limit) = if sublayers > 0 { SUBLAYER_GROWTH } else { LINEAR_GROWTH };
        let bases = self.bases(name, expected[0].len(), depth, sublayers);
        let growth = Vec::from_iter(relative.iter().zip(&bases).map(|(relative, base)| relative / base));

        // Tokens that the two engines sent to other experts or keys differ for that reason.
        let (flipped, choices_are_known) = self.flipped(depth - sublayers..depth)?;
        let is_plausible = |count: usize| count as f64 <= (FLIPPED_SHARE * growth.len() as f64).max(1.0);
        let excused = if is_plausible(flipped.len()) { flipped } else { Vec::new() };
        let judged = Vec::from_iter(
            (0..growth.len()).filter(|token| !excused.contains(token) || !growth[*token].is_finite()),
        );
        let worst =
            judged.iter().copied().max_by(|&a, &b| growth[a].abs().total_cmp(&growth[b].abs())).unwrap_or(0);
        let bulk =
            if judged.is_empty() { 0.0 } else { median(judged.iter().map(|&token| growth[token]).collect()) };
        let outliers = judged.iter().filter(|&&token| growth[token] > token_limit).count();

        let breach = |test: &str, error: f64, budget: f64| {
            let offset = (0..errors[worst].len())
                .max_by(|&i, &j| errors[worst][i].abs().total_cmp(&errors[worst][j].abs()))
                .unwrap_or(0);
            let width = a.file.stages[name].shape.last().copied().unwrap_or(1);
            let stream = (a.file.stages[name].shape.len() > 2).then_some(offset / width);
            let element =
                [a.tokens.trace_rows[worst]].into_iter().chain(stream).chain([offset % width]).collect();
            Breach {
                stage: name.to_owned(),
                element,
                expected: expected[worst][offset],
                got: got[worst][offset],
                test: test.to_owned(),
                error,
                budget,
                heat_map: None,
                tuning: None,
            }
        };
        let typical = median(bases.clone());
        let slope = median(
            errors
                .iter()
                .zip(&expected)
                .map(|(error, row)| dot(error, row) / dot(row, row).max(f64::MIN_POSITIVE))
                .collect(),
        );
        let bias_budget = 2.0 * typical + 2.0 * median(relative.clone()) / (expected[0].len() as f64).sqrt();
        let broken = match () {
            () if !growth[worst].is_finite() => {
                Some(breach("a value is NaN or infinite", f64::INFINITY, 0.0))
            }
            () if bulk > bulk_limit => {
                Some(breach("the median token's relative difference", bulk * typical, bulk_limit * typical))
            }
            () if slope.abs() > bias_budget => {
                Some(breach("the median token's systematic relative error", slope.abs(), bias_budget))
            }
            () if outliers > 0 => {
                Some(breach("its token's relative difference", relative[worst], token_limit * bases[worst]))
            }
            () => None,
        };
        let budget_used =
            (bulk / bulk_limit).max(growth[worst] / token_limit).max(slope.abs() / bias_budget).min(f64::MAX);
        let relative_error =
            relative.iter().copied().filter(|relative| relative.is_finite()).fold(0.0, f64::max);
        let mut result =
            StageResult::new(name, Measure { budget_used, relative_error, ..Measure::default() }, broken);
        result.near_ties = excused.len();

        // In float32 a near-tie is rare. In 16 bits a few tokens flip in every sublayer, and all of them over many.
        let is_coarse = self.sides.iter().any(|side| side.dtype.size() == 2);
        let is_outliers_only = bulk <= bulk_limit && slope.abs() <= bias_budget;
        let may_be_flips = if is_coarse {
            (is_outliers_only && is_plausible(outliers)) || sublayers > 2
        } else {
            is_outliers_only && outliers == 1
        };
        if result.verdict == Verdict::Fail
            && growth[worst].is_finite()
            && sublayers > 0
            && !choices_are_known
            && may_be_flips
        {
            let message = "near-tied top-k choices could explain this as well as a fault; `validate` can tell them apart";
            (result.verdict, result.message) = (Verdict::Inconclusive, Some(message.to_owned()));
        }
        // A sublayer's output only adds to the stream, which keeps what it had.
        for (carried, &own) in self.carried.iter_mut().zip(&relative).filter(|(_, own)| own.is_finite()) {
            *carried = if Kind::of(name) == Kind::SublayerOutput { carried.max(own) } else { own };
        }
        Ok(result)
    }

    /// The relative difference of each token that rounding and its input account for.
    fn bases(&self, name: &str, width: usize, depth: usize, sublayers: usize) -> Vec<f64> {
        let unit = FloatFormat::F32.epsilon() / 2.0;
        let tokens = &self.sides[0].tokens;
        let rounding = self.sides[0].rounding(name).max(self.sides[1].rounding(name));
        let attends = sublayers > 1 || (sublayers == 1 && depth % 2 == 1);
        let mut earlier = 0.0f64;
        let base = |token: usize| {
            // Attention brings in a share of the earlier tokens' differences, and float32 angles.
            earlier = if tokens.sequence_start(token) == token {
                0.0
            } else {
                earlier.max(self.carried[token - 1])
            };
            let attended =
                if attends { (earlier / 4.0).max(0.1 * unit * tokens.positions[token] as f64) } else { 0.0 };
            let accumulation = if name == "embed" { 0.0 } else { unit * (width as f64).sqrt() };
            rounding.max(accumulation).max(attended).max(self.carried[token])
                * (sublayers.max(1) as f64).sqrt()
        };
        (0..tokens.len()).map(base).collect()
    }

    /// The tokens whose recorded choices differ in these sublayers, and whether both traces record them all.
    fn flipped(&self, sublayers: std::ops::Range<usize>) -> Result<(Vec<usize>, bool)> {
        let mut flipped = std::collections::BTreeSet::new();
        let mut known = true;
        for sublayer in sublayers {
            let name = format!("layers.{}.{}.ids", sublayer / 2, ["indexer", "router"][sublayer % 2]);
            let has = |side: &Side, name: &str| {
                side.file
                    .stages
                    .get(name)
                    .is_some_and(|stored| stored.shape.first() == Some(&side.tokens.len()))
            };
            if !self.sides.iter().all(|side| has(side, &name)) {
                // Traces that record choices, but none here, are of a sublayer that makes none.
                known &= self.sides.iter().all(|side| {
                    !has(side, &name) && side.file.stages.keys().any(|key| Kind::of(key) == Kind::Ids)
                });
                continue;
            }
            let set = |row: &Vec<f64>| {
                std::collections::BTreeSet::from_iter(row.iter().map(|&id| id as i64).filter(|&id| id >= 0))
            };
            let rows = self.sides[0].rows(&name)?.into_iter().zip(self.sides[1].rows(&name)?).enumerate();
            flipped.extend(rows.filter(|(_, (a, b))| set(a) != set(b)).map(|(token, _)| token));
        }
        Ok((flipped.into_iter().collect(), known))
    }
}
