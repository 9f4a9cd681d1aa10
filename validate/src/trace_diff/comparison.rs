//! Walks through two traces in the model's order, and gives each shared tensor its verdict.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use dsconform_reference::stage::{Kind, has_ending};
use dsconform_reports::{Breach, Measure, StageResult, Verdict};

use super::distance::{Distance, median};
use super::gain::Gain;
use super::limits::{
    LAYERS_OF_ALL_KINDS, LOGIT_GAIN, NORM_GAIN, RESOLUTION, SUBLAYER_GAIN, UNRELATED, arising,
    certain_offset, half_of_the_digits, is_attention, of_any_row,
};
use super::pair::{Pair, Row};
use super::plan::{Role, Shared};
use super::selections::{Selections, defies_near_ties, flip_chance, selection_name};

const MEDIAN_TEST: &str = "the median token's relative difference";
const TOKEN_TEST: &str = "its token's relative difference";
const SYSTEMATIC: &str = "the difference is systematic, as after a wrong scale, and rounding is not; `validate` can tell which run is wrong";

const DEPARTING: &str =
    "every earlier layer is equal in both runs, so they round alike; `validate` can tell which run is wrong";

const DRIFTED: &str =
    "the runs are so far apart that a fault would look like rounding; `validate` can tell, at any depth";

const DILUTED: &str = "the traces lack the outputs of the sublayers before it, and in 16 bits a fault in one of those can \
    look like rounding here; record `attn_out` and `ffn_out`, or use `validate`";

/// What the earlier stages showed of one token.
#[derive(Clone, Copy, Default)]
struct History {
    /// The relative difference in the input of the next stage.
    carried: f64,
    /// The largest so far. A few huge channels can hide a difference in the others until a norm's weight damps them.
    largest: f64,
    /// The largest absolute error that entered the residual stream. It remains when a sum cancels the huge channels.
    in_stream: f64,
    /// The first sublayer whose recorded selections differ for it.
    flipped_in: Option<usize>,
}

/// One row of a tensor, with two bounds on the relative difference that a typical such row has.
struct Judged {
    row: Row,
    distance: Distance,
    /// What rounding causes if the stage is well conditioned. A pass is held to this.
    explained: f64,
    /// What it causes if every doubt goes in the traces' favour. A failure is held to this.
    conceivable: f64,
}

fn furthest<'r>(rows: impl Iterator<Item = &'r Judged>) -> Option<&'r Judged> {
    rows.max_by(|a, b| a.distance.relative().total_cmp(&b.distance.relative()))
}

/// Turns a pass into no verdict.
fn withdraw(result: &mut StageResult, breach: Breach, reason: &str) {
    result.verdict = Verdict::Inconclusive;
    result.breach = Some(breach);
    result.message = Some(reason.to_owned());
}

pub(super) struct Comparison<'a> {
    pair: &'a Pair,
    histories: Vec<History>,
    /// The depth of the last boundary stage.
    depth: usize,
    /// The names of the selections that were compared.
    recorded: BTreeSet<String>,
    /// The last stage that held the residual stream.
    stream: Option<&'a Shared>,
}

impl<'a> Comparison<'a> {
    pub fn new(pair: &'a Pair) -> Self {
        Self {
            pair,
            histories: vec![History::default(); pair.tokens().len()],
            depth: 0,
            recorded: BTreeSet::new(),
            stream: None,
        }
    }

    pub fn judge(&mut self, tensor: &'a Shared) -> Result<StageResult> {
        if tensor.role == Role::Selection { self.selection(tensor) } else { self.values(tensor) }
    }

    fn selection(&mut self, tensor: &Shared) -> Result<StageResult> {
        let Shared { name, depth, rows, .. } = tensor;
        let tokens = self.pair.tokens();
        let sublayer = depth - 1;
        let selections = Selections::read(self.pair, name, rows)?;
        let unflipped = (0..tokens.len()).filter(|&token| self.histories[token].flipped_in.is_none());
        let unflipped = Vec::from_iter(unflipped);
        let flipped = Vec::from_iter(unflipped.iter().copied().filter(|&token| selections.differ(token)));
        let mut result = StageResult::new(name, Measure::default(), None);
        if let Some(&first) = flipped.first() {
            let conceivable = self.conceivable(tensor);
            let chance = |&token: &usize| (token, flip_chance(self.pair, sublayer, 0, conceivable[token]));
            // An indexer's scores tie exactly, so that any number of its selections may differ.
            let is_wrong = !is_attention(sublayer)
                && self.depth == sublayer
                && !selections.may_all_tie()
                && defies_near_ties(tokens, &Vec::from_iter(unflipped.iter().map(chance)), |own| {
                    selections.differ(own)
                });
            let found = format!(
                "the selections differ for {} of {} tokens, first for token {}",
                flipped.len(),
                unflipped.len(),
                tokens.trace_rows[first]
            );
            if selections.follow_logits(self.pair, name)? {
                result.near_ties = flipped.len();
            } else if is_wrong {
                result.verdict = Verdict::Fail;
                result.message =
                    Some(format!("{found}, which is more than near-ties cause in this precision"));
            } else {
                result.verdict = Verdict::Inconclusive;
                result.message =
                    Some(format!("{found}; only `validate` can tell whether these are near-ties"));
            }
        }
        flipped.iter().for_each(|&token| self.histories[token].flipped_in = Some(sublayer));
        self.recorded.insert(name.clone());
        Ok(result)
    }

    fn values(&mut self, tensor: &'a Shared) -> Result<StageResult> {
        let Shared { name, role, depth, rows } = tensor;
        let kind = Kind::of(name);
        let is_unordered = tensor.is_unordered();
        let distances = self.pair.map_rows(name, rows, |mut values| {
            if is_unordered {
                values.iter_mut().for_each(|row| row.sort_by(f64::total_cmp));
            }
            let is_activation = *role == Role::Boundary && kind != Kind::Logits;
            Distance::between(values.map(|row| &*row), !is_activation)
        })?;
        let mut all = self.bounded(tensor, distances);
        let histories = self.histories_after(tensor, &all);

        // A token whose selection differs is answered for by that selection's verdict. A router's logits come before it.
        let entered = depth - usize::from(has_ending(name, "router.logits"));
        let has_flipped = |token: usize| self.histories[token].flipped_in.is_some_and(|own| own < entered);
        all.retain(|own| !own.row.token.is_some_and(has_flipped) || !own.distance.absolute.is_finite());
        let mut result = match all.iter().find(|own| !own.distance.absolute.is_finite()) {
            Some(broken) => {
                let breach = self.breach(name, broken, "a value is NaN or infinite", [f64::INFINITY, 0.0]);
                StageResult::new(name, Measure { budget_used: f64::MAX, ..Measure::default() }, Some(breach))
            }
            None => self.against_rounding(name, &all),
        };
        if result.verdict == Verdict::Fail && *role == Role::Detail {
            result.verdict = Verdict::Inconclusive;
        }
        if let Some(breach) =
            self.proof_of_fault(tensor, &all).filter(|_| result.verdict == Verdict::Inconclusive)
        {
            result = StageResult::new(name, result.measure, Some(breach));
        }
        if *role == Role::Boundary {
            if result.verdict == Verdict::Pass {
                self.test_departure(tensor, &all, &mut result);
                let gain_limit = self.test_gain(tensor, &all, &mut result)?;
                self.test_resolution(tensor, &all, gain_limit, &mut result);
            }
            self.histories = histories;
            self.depth = *depth;
            if matches!(kind, Kind::Embedding | Kind::Stream) {
                self.stream = Some(tensor);
            }
        }
        Ok(result)
    }

    /// Withdraws the pass of a stage whose difference is systematic. In float32, the bound of each token is tighter.
    ///
    /// Returns the limit that the whole stage was held to, if its tokens are varied enough for the test.
    fn test_gain(&self, tensor: &Shared, rows: &[Judged], result: &mut StageResult) -> Result<Option<f64>> {
        let Some(rounding) = self.pair.rounding_of_constants() else { return Ok(None) };
        let name = &tensor.name;
        let kind = Kind::of(name);
        // If a sublayer's own output is not shown, an unknown factor dilutes it, so no gain is small enough to excuse.
        let is_diluted = self.is_diluted(tensor);
        let excused = match is_diluted {
            true => 0.0,
            false if self.span(tensor).any(is_attention) => rounding.max(self.shared_key_gain(rows)),
            false => rounding,
        };
        let shape = |name: &str| &self.pair.sides[0].file.stages[name].shape;
        let base = self.stream.map(|stream| stream.name.as_str());
        let base = base.filter(|&base| is_diluted && kind == Kind::Stream && shape(base) == shape(name));
        // Decode has kernels of its own.
        let decoded = rows.iter().filter(|own| own.row.token.is_some_and(|token| self.pair.decodes(token)));
        let groups = [("the stage", Vec::from_iter(rows)), ("the decode tokens", decoded.collect())];
        let mut first_limit = None;
        for (scope, group) in groups {
            let rows = Vec::from_iter(group.iter().map(|own| own.row));
            let Some(Gain { value, margin }) = Gain::of(self.pair, name, base, &rows)? else { continue };
            let limit = margin.max(excused);
            first_limit.get_or_insert(limit);
            result.measure.budget_used = result.measure.budget_used.max(value.abs() / limit).min(f64::MAX);
            if let Some(worst) = furthest(group.into_iter()).filter(|_| value.abs() > limit) {
                let test = format!("the systematic relative difference of {scope}");
                withdraw(result, self.breach(name, worst, &test, [value.abs(), limit]), SYSTEMATIC);
                break;
            }
        }
        Ok(first_limit)
    }

    /// Whether `tensor` is the first to show some sublayer, and shows it mixed with other values.
    fn is_diluted(&self, tensor: &Shared) -> bool {
        Kind::of(&tensor.name) != Kind::SublayerOutput && !self.span(tensor).is_empty()
    }

    /// Withdraws the pass of a stage in which a sublayer could be off by more than [`RESOLUTION`] and not show.
    fn test_resolution(
        &self,
        tensor: &Shared,
        rows: &[Judged],
        gain_limit: Option<f64>,
        result: &mut StageResult,
    ) {
        let typical = median(rows.iter().map(|own| own.distance.relative()));
        let Some(worst) = furthest(rows.iter()).filter(|_| result.verdict == Verdict::Pass) else { return };
        // The gain test looks at what one layer adds to the residual stream, and nothing dilutes that.
        let is_resolved = Kind::of(&tensor.name) == Kind::Stream
            && self.span(tensor).len() <= 2
            && gain_limit.is_some_and(|limit| limit <= RESOLUTION);
        let is_16_bit = self.pair.rounding_of_constants().is_some();
        if typical > RESOLUTION {
            result.measure.budget_used = typical / RESOLUTION;
            withdraw(result, self.breach(&tensor.name, worst, MEDIAN_TEST, [typical, RESOLUTION]), DRIFTED);
        } else if is_16_bit && typical > 0.0 && self.is_diluted(tensor) && !is_resolved {
            result.verdict = Verdict::Inconclusive;
            result.message = Some(DILUTED.to_owned());
        }
    }

    /// An error in the logit of a key that all tokens attend to scales what they take from the other keys. This is what
    /// the difference in attention's input can cause, beyond that input's own rounding.
    fn shared_key_gain(&self, rows: &[Judged]) -> f64 {
        let entering = median(rows.iter().filter_map(|own| Some(self.histories[own.row.token?].carried)));
        LOGIT_GAIN * (entering.powi(2) - self.pair.rounding().powi(2)).max(0.0).sqrt()
    }

    /// Runs that agreed in every bit of each kind of layer round alike, so rounding does not explain a later difference.
    fn test_departure(&self, tensor: &Shared, rows: &[Judged], result: &mut StageResult) {
        let rounds_alike =
            self.depth >= 2 * LAYERS_OF_ALL_KINDS && self.histories.iter().all(|own| own.largest == 0.0);
        // A rare flip of one rounding, as from another order of a sum, moves a token by much less than this.
        let Some(limit) = self.pair.rounding_of_constants().filter(|_| rounds_alike) else { return };
        let typical = median(rows.iter().map(|own| own.distance.relative()));
        if let Some(worst) = furthest(rows.iter()).filter(|_| typical > limit) {
            result.measure.budget_used = typical / limit;
            withdraw(result, self.breach(&tensor.name, worst, MEDIAN_TEST, [typical, limit]), DEPARTING);
        }
    }

    /// The sublayers between the last boundary stage and `tensor`.
    fn span(&self, tensor: &Shared) -> Range<usize> {
        self.depth..tensor.depth
    }

    /// Whether the engines' profiles differ in how they compute those sublayers.
    fn meets_profiles(&self, tensor: &Shared) -> bool {
        self.span(tensor).any(is_attention) && self.pair.attends_differently()
    }

    /// What arises in `sublayers` for a row of `tensor` at `position`.
    fn arising(&self, tensor: &Shared, sublayers: Range<usize>, rounding: f64, position: usize) -> f64 {
        let width = self.pair.sides[0].file.stages[&tensor.name].shape.last().copied().unwrap_or(1);
        let storing = if tensor.role == Role::Selection { 0.0 } else { self.pair.storing(&tensor.name) };
        arising(sublayers, rounding, width, position).hypot(storing)
    }

    /// For each token, the difference that enters `tensor`. Attention adds what `mix` makes of the sum of squares, the
    /// count and the largest of the differences in the sequence so far.
    fn entering(&self, tensor: &Shared, own: fn(&History) -> f64, mix: fn(f64, f64, f64) -> f64) -> Vec<f64> {
        let attends = self.span(tensor).any(is_attention);
        let mut entering = Vec::new();
        for sequence in &self.pair.tokens().sequences {
            let mut squares = 0.0;
            let mut largest = 0.0f64;
            for (count, own) in (1..).zip(self.histories[sequence.clone()].iter().map(own)) {
                squares += own * own;
                largest = largest.max(own);
                entering.push(if attends { own.max(mix(squares, f64::from(count), largest)) } else { own });
            }
        }
        entering
    }

    /// [`Judged::conceivable`] for each token.
    fn conceivable(&self, tensor: &Shared) -> Vec<f64> {
        let span = self.span(tensor);
        let gain = SUBLAYER_GAIN.powf(span.len() as f64).clamp(NORM_GAIN, f32::MAX.into());
        let rounding = self.pair.rounding().max(if span.is_empty() { 0.0 } else { self.pair.quantizing() });
        // A profile's effect depends on the weights, so it is ruled out only by vectors that are unrelated.
        let floor = if self.meets_profiles(tensor) { UNRELATED.powi(2) } else { 0.0 };
        let entering = self.entering(tensor, |own| own.largest, |_, _, largest| largest);
        let bound = |(entering, &position): (f64, &usize)| {
            (gain * entering).hypot(self.arising(tensor, span.clone(), rounding, position)).max(floor)
        };
        entering.into_iter().zip(&self.pair.tokens().positions).map(bound).collect()
    }

    fn bounded(&self, tensor: &Shared, distances: Vec<Distance>) -> Vec<Judged> {
        let kind = Kind::of(&tensor.name);
        let is_amplified = tensor.role == Role::Detail || kind == Kind::SublayerOutput;
        let is_float = self.pair.sides.iter().all(|side| side.file.stages[&tensor.name].dtype.is_float());
        let rounding = self.pair.rounding();
        let positions = &self.pair.tokens().positions;
        let last_position = positions.iter().copied().max().unwrap_or(0);
        let entering = self.entering(tensor, |own| own.carried, |squares, count, _| (squares / count).sqrt());
        let conceivable = self.conceivable(tensor);
        let judged = |(&row, distance): (&Row, Distance)| {
            let position = row.token.map_or(last_position, |token| positions[token]);
            // The difference may neither jump in one stage, nor creep beyond what all stages so far can cause.
            let in_all = self.arising(tensor, 0..tensor.depth, rounding, position);
            let in_all = in_all * if is_amplified { SUBLAYER_GAIN } else { 1.0 };
            let Some(token) = row.token.filter(|_| is_float) else {
                let explained = if is_float { in_all } else { f64::MIN_POSITIVE };
                return Judged { row, distance, explained, conceivable: f64::INFINITY };
            };
            let inherited = entering[token] * if is_amplified { SUBLAYER_GAIN } else { NORM_GAIN };
            let in_span = inherited.hypot(self.arising(tensor, self.span(tensor), rounding, position));
            let remaining =
                if kind == Kind::Stream { self.histories[token].in_stream / distance.norm() } else { 0.0 };
            Judged {
                row,
                distance,
                explained: in_span.min(in_all),
                conceivable: conceivable[token].max(remaining),
            }
        };
        tensor.rows.iter().zip(distances).map(judged).collect()
    }

    fn histories_after(&self, tensor: &Shared, all: &[Judged]) -> Vec<History> {
        let kind = Kind::of(&tensor.name);
        let mut histories = self.histories.clone();
        for Judged { row, distance, .. } in all.iter().filter(|own| own.distance.absolute.is_finite()) {
            let Some(history) = row.token.map(|token| &mut histories[token]) else { continue };
            // A sublayer's output only adds to the stream, which keeps what it had.
            let kept = if kind == Kind::SublayerOutput { history.carried } else { 0.0 };
            history.carried = distance.relative().max(kept);
            history.largest = history.largest.max(history.carried);
            if matches!(kind, Kind::Stream | Kind::SublayerOutput) {
                let error = distance.absolute + self.pair.rounding() * distance.norm();
                history.in_stream = history.in_stream.max(error);
            }
        }
        histories
    }

    /// A pass if rounding explains the difference, and otherwise no verdict.
    fn against_rounding(&self, name: &str, rows: &[Judged]) -> StageResult {
        let typical_use =
            median(rows.iter().map(|own| own.distance.relative() / own.explained.min(UNRELATED)));
        let limit = |own: &Judged| of_any_row(own.explained).min(UNRELATED);
        let used = |own: &Judged| own.distance.relative() / limit(own);
        let worst = rows.iter().max_by(|a, b| used(a).total_cmp(&used(b)));
        let measure = Measure {
            budget_used: worst.map_or(0.0, used).max(typical_use).min(f64::MAX),
            relative_error: rows.iter().map(|own| own.distance.relative()).fold(0.0, f64::max),
            ..Measure::default()
        };
        let mut result = StageResult::new(name, measure, None);
        let message = match worst {
            None => "every token's selections have differed before it, so nothing is left to compare",
            Some(_) if measure.budget_used <= 1.0 => return result,
            Some(worst) => {
                let typical = median(rows.iter().map(|own| own.distance.relative()));
                result.breach = Some(if typical_use > 1.0 {
                    self.breach(name, worst, MEDIAN_TEST, [typical, typical / typical_use])
                } else {
                    self.breach(name, worst, TOKEN_TEST, [worst.distance.relative(), limit(worst)])
                });
                "rounding alone does not explain this, but a near-tie or an ill-conditioned stage could; \
                 `validate` can tell those from a fault"
            }
        };
        StageResult { verdict: Verdict::Inconclusive, message: Some(message.to_owned()), ..result }
    }

    /// For each of `rows`, its token and the chance that a selection which the traces do not record has flipped for it.
    /// `None` if attention follows a selection that may differ, and so passes one flip on to many tokens.
    fn unseen_flips(&self, tensor: &Shared, rows: &[Judged]) -> Option<Vec<(usize, f64)>> {
        let mut chances = Vec::from_iter(rows.iter().filter_map(|own| Some((own.row.token?, 0.0f64))));
        let mut may_differ = false;
        for sublayer in self.span(tensor) {
            if may_differ && is_attention(sublayer) {
                return None;
            }
            if self.recorded.contains(&selection_name(sublayer)) {
                may_differ |= self.histories.iter().any(|own| own.flipped_in.is_some());
                continue;
            }
            may_differ = true;
            for ((token, chance), own) in chances.iter_mut().zip(rows) {
                let position = self.pair.tokens().positions[*token];
                *chance = (*chance + flip_chance(self.pair, sublayer, position, own.conceivable)).min(1.0);
            }
        }
        Some(chances)
    }

    /// A difference that neither an ill-conditioned stage nor a near-tie explains.
    fn proof_of_fault(&self, tensor: &Shared, rows: &[Judged]) -> Option<Breach> {
        let chances = self.unseen_flips(tensor, rows).filter(|_| tensor.role == Role::Boundary)?;
        let name = &tensor.name;
        // A row that nearly cancels has a large relative error, so it is measured against the usual row.
        let usual_norm = median(rows.iter().map(|own| own.distance.norm()));
        let error = |own: &Judged| own.distance.absolute / own.distance.norm().max(usual_norm);
        let outliers = |limit: &dyn Fn(&Judged) -> f64| {
            BTreeSet::from_iter(
                rows.iter().filter(|own| error(own) > limit(own)).filter_map(|own| own.row.token),
            )
        };
        let is_fault = |outliers: &BTreeSet<usize>| {
            defies_near_ties(self.pair.tokens(), &chances, |own| outliers.contains(&own))
        };
        let median_limit = |own: &Judged| half_of_the_digits(own.conceivable);
        let token_limit = |own: &Judged| half_of_the_digits(of_any_row(own.conceivable));
        let worst =
            rows.iter().max_by(|a, b| (error(a) / token_limit(a)).total_cmp(&(error(b) / token_limit(b))))?;

        let most_are_far = 2 * outliers(&median_limit).len() > rows.len();
        if most_are_far && is_fault(&outliers(&|own| of_any_row(own.conceivable))) {
            let figures = [median(rows.iter().map(error)), median(rows.iter().map(median_limit))];
            return Some(self.breach(name, worst, MEDIAN_TEST, figures));
        }
        // In bf16, a sound token of a trained model can be off by a fifth where a massive activation arises.
        let telling_limit =
            |own: &Judged| if token_limit(own) < UNRELATED { token_limit(own) } else { f64::INFINITY };
        if is_fault(&outliers(&telling_limit)) {
            return Some(self.breach(name, worst, TOKEN_TEST, [error(worst), token_limit(worst)]));
        }
        let gain = certain_offset(&Vec::from_iter(rows.iter().map(|own| own.distance.log_gain())));
        let floor =
            if self.meets_profiles(tensor) { UNRELATED } else { half_of_the_digits(self.pair.rounding()) };
        let gain_limit = median(rows.iter().map(|own| own.conceivable)).max(floor);
        (gain > gain_limit)
            .then(|| self.breach(name, worst, "the median token's systematic error", [gain, gain_limit]))
    }

    fn breach(&self, name: &str, at: &Judged, test: &str, [error, budget]: [f64; 2]) -> Breach {
        let shape = &self.pair.sides[0].file.stages[name].shape;
        let (offset, [expected, got]) = at.distance.worst;
        let mut rest = at.row.indices[0] * shape.iter().skip(1).product::<usize>() + offset;
        let mut element = vec![0; shape.len()];
        for (index, extent) in element.iter_mut().zip(shape).rev() {
            *index = rest % extent;
            rest /= extent;
        }
        let stage = name.to_owned();
        Breach {
            stage,
            element,
            expected,
            got,
            test: test.to_owned(),
            error,
            budget,
            heat_map: None,
            tuning: None,
        }
    }
}
