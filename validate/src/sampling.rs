//! Judges a long trace without replicas of every token, and without holding any stage whole.
//!
//! Every token gets the exact pass, a chunk at a time. Then a sample of the tokens is judged in full, and so is each
//! token that screening cannot show to be within its budget.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use dsconform_judge::Screening;
use dsconform_reference::stage::{Kind, has_part};
use dsconform_reports::{Phase, Verdict};
use dsconform_tensor::Generator;

use crate::context::KeptCaches;
use crate::driver::{Driver, Replicas};
use crate::plan::missing_input;
use crate::replicas::Deviations;
use crate::steps::{MAX_CHUNK, Step};
use crate::walk::{Progress, Walk};

/// Sampling saves little on a trace that is not this many times as long as a sample.
const LEAST_SAMPLES: usize = 4;
/// Once a stage has failed, only this many of its earliest suspects in each phase are judged, to find where it starts.
const SUSPECTS_AFTER_FAILURE: usize = 4;

/// By stage, the tokens whose errors are not typical, worst first.
type Suspects = BTreeMap<String, Vec<usize>>;

impl Driver<'_> {
    /// Whether the trace is long, and holds the input of each layer. A free-running stream needs every token.
    pub(crate) fn is_sampled(&self, runs_free: bool) -> bool {
        let has_input = |step: &Step| {
            let layer = match *step {
                Step::Attention(layer) => layer,
                Step::Head(_) | Step::Predict(_) => self.layers.end,
                Step::Embed | Step::FeedForward(_) => return true,
            };
            missing_input(&self.settings, &self.stages, layer).is_none()
        };
        // These are computed for the whole cache, and not for the queries.
        let is_of_cache = |name: &String| Kind::of(name) == Kind::ExpandedKv || has_part(name, "compressor");
        !runs_free
            && self.context.is_none()
            && self.tokens().len() > LEAST_SAMPLES * self.sample
            && self.steps.iter().all(has_input)
            && !self.stages.names().any(is_of_cache)
    }

    /// The steps from number `first` on, up to the next that needs nothing but the trace's own stream.
    pub(crate) fn segment(&self, first: usize) -> &[Step] {
        let continues = |pair: &[Step]| match (&pair[0], &pair[1]) {
            (Step::Embed, _) | (_, Step::FeedForward(_)) | (Step::Head(_), Step::Head(_)) => true,
            (_, &Step::Attention(layer)) => self.settings.independent_layer(layer) != layer,
            _ => false,
        };
        let steps = &self.steps[first..];
        &steps[..=steps.windows(2).take_while(|pair| continues(pair)).count()]
    }
}

/// Judges one segment, which is all that `driver` has steps for. `tick` is called between batches.
pub(crate) fn judge_in_batches(driver: &Driver, tick: &mut dyn FnMut() -> Result<()>) -> Result<Progress> {
    let tokens = match driver.steps[0] {
        // A draft step's inputs are not recorded, so it needs all tokens at once.
        Step::Predict(_) => return walk_through(driver),
        Step::Head(_) => driver.stages.tokens_with_logits(),
        _ => Vec::from_iter(0..driver.tokens().len()),
    };
    let mut judged = sample(driver, &tokens);
    let mut progress = Progress::default();
    let suspects = if judged.len() < tokens.len() {
        screen(driver, &tokens, &mut progress, tick)?
    } else {
        Suspects::new()
    };

    // A few suspects leave the sample typical, and save a batch of their own.
    let joining = open_suspects(driver, &suspects, &progress, &judged);
    judged.extend(joining.into_iter().take(driver.sample / 4 - 1));
    let mut batch = driver.of_tokens(&Vec::from_iter(judged.iter().copied()), None);
    loop {
        tick()?;
        let found = walk_through(&batch)?;
        found.stages.into_iter().for_each(|stage| progress.record(stage));
        found
            .reached_experts
            .into_iter()
            .for_each(|(layer, own)| progress.reached_experts.entry(layer).or_default().extend(own));
        let mut open = open_suspects(driver, &suspects, &progress, &judged);
        open.truncate(driver.sample);
        open.sort_unstable();
        if open.is_empty() {
            return Ok(progress);
        }
        batch = Driver { is_picked: true, ..driver.of_tokens(&open, None) };
        judged.extend(open);
    }
}

fn walk_through(driver: &Driver) -> Result<Progress> {
    let mut walk = Walk::new(driver.start()?, false);
    driver.steps.iter().try_for_each(|step| walk.take(driver, step))?;
    Ok(walk.progress)
}

/// An even spread of `tokens`, and another in each layer. Decode has kernels of its own, so it gets up to half.
fn sample(driver: &Driver, tokens: &[usize]) -> BTreeSet<usize> {
    let mut generator = Generator::new(driver.seed, &format!("sample of layer {}", driver.layers.start));
    let (decode, prefill): (Vec<_>, Vec<_>) =
        tokens.iter().partition(|&&token| driver.tokens().phases[token] == Phase::Decode);
    let of_decode = decode.len().min((driver.sample / 2).max(driver.sample.saturating_sub(prefill.len())));
    let of_prefill = prefill.len().min(driver.sample - of_decode);
    let mut spread = |tokens: Vec<usize>, count: usize| {
        let strata =
            (0..count).map(|index| &tokens[index * tokens.len() / count..(index + 1) * tokens.len() / count]);
        Vec::from_iter(strata.map(|stratum| stratum[generator.word() as usize % stratum.len()]))
    };
    [spread(decode, of_decode), spread(prefill, of_prefill)].into_iter().flatten().collect()
}

/// Finds the suspects among `tokens`, and counts the experts that they reach in `progress`.
fn screen(
    driver: &Driver,
    tokens: &[usize],
    progress: &mut Progress,
    tick: &mut dyn FnMut() -> Result<()>,
) -> Result<Suspects> {
    let mut screenings = BTreeMap::<String, Screening>::new();
    let caches = Arc::<KeptCaches>::default();
    for chunk in tokens.chunks(MAX_CHUNK) {
        tick()?;
        let part = driver.of_tokens(chunk, Some(caches.clone()));
        let mut flow = part.start()?;
        for step in &part.steps {
            let rows = step.rows(part.tokens());
            let evidence = part.stages.evidence(step, &rows)?;
            let (exact, out) = part.exact(step, &rows, &flow.gather(&rows)?, &evidence, &|_, _, _| None)?;
            let own = Vec::from_iter(rows.iter().map(|&row| chunk[row]));
            for name in exact.order.iter().filter(|name| step.owns(name)) {
                screenings.entry(name.clone()).or_default().add(part.judge(&evidence), name, &exact, &own);
            }
            progress.count_experts(step, &exact);
            if step.advances() {
                flow = out;
            }
        }
    }
    let mut suspects = Suspects::new();
    let mut doubtful = BTreeMap::new();
    for (name, screening) in screenings {
        let own = screening.suspects();
        // The first token of a sequence attends to itself alone.
        let mut others = screening.doubtful(|token| token == driver.tokens().sequence_start(token));
        own.iter().for_each(|token| _ = others.remove(token));
        doubtful.insert(name.clone(), others);
        suspects.insert(name, own);
    }
    for (name, tokens) in clear_doubts(driver, doubtful, tick)? {
        suspects.entry(name).or_default().extend(tokens);
    }
    Ok(suspects)
}

/// Gives each stage's `doubtful` tokens one replica, and keeps those that are near their budgets.
fn clear_doubts(
    driver: &Driver,
    doubtful: BTreeMap<String, BTreeSet<usize>>,
    tick: &mut dyn FnMut() -> Result<()>,
) -> Result<Suspects> {
    let tokens = Vec::from_iter(BTreeSet::from_iter(doubtful.values().flatten().copied()));
    // So few can join the sample, which costs less than filling the KV cache twice more.
    if tokens.len() <= driver.sample / 8 {
        return Ok(doubtful.into_iter().map(|(name, own)| (name, Vec::from_iter(own))).collect());
    }
    let mut near = BTreeMap::<String, Vec<(usize, f64)>>::new();
    let caches = [(); 2].map(|()| Arc::<KeptCaches>::default());
    for chunk in tokens.chunks(MAX_CHUNK) {
        tick()?;
        let [part, noisy] = caches.clone().map(|caches| driver.of_tokens(chunk, Some(caches)));
        let noisy = Driver { replicas: Replicas::Single, is_picked: true, ..noisy };
        let mut flow = part.start()?;
        let mut deviations = Deviations::new();
        for step in &part.steps {
            let rows = step.rows(part.tokens());
            let evidence = part.stages.evidence(step, &rows)?;
            let mut judged = part.exact(step, &rows, &flow.gather(&rows)?, &evidence, &|_, _, _| None)?;
            let (replicas, after) = noisy.run_replicas(step, (&flow, &deviations), &evidence, &mut judged)?;
            let (exact, out) = judged;
            for name in exact.order.iter().filter(|name| step.owns(name)) {
                let found = part.judge(&evidence).near_budget(name, &exact, &replicas[0]);
                let found = found.into_iter().map(|(row, used)| (chunk[rows[row]], used));
                let is_doubtful = |(token, _): &(usize, f64)| doubtful[name].contains(token);
                near.entry(name.clone()).or_default().extend(found.filter(is_doubtful));
            }
            if step.advances() {
                flow = out;
                deviations = after;
            }
        }
    }
    let worst_first = |(name, mut own): (String, Vec<(usize, f64)>)| {
        own.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut seen = BTreeSet::new();
        (name, own.into_iter().map(|(token, _)| token).filter(|&token| seen.insert(token)).collect())
    };
    Ok(near.into_iter().map(worst_first).collect())
}

/// The suspects that are not `judged` yet, and can still change a stage's verdict or the token at which it first fails.
/// The worst of each stage come first.
fn open_suspects(
    driver: &Driver,
    suspects: &Suspects,
    progress: &Progress,
    judged: &BTreeSet<usize>,
) -> Vec<usize> {
    let tokens = driver.tokens();
    let mut open = Vec::new();
    for (name, own) in suspects {
        let result = progress.stages.iter().find(|stage| stage.name == *name);
        for phase in [Phase::Prefill, Phase::Decode] {
            let mut own = Vec::from_iter(own.iter().copied().filter(|&token| tokens.phases[token] == phase));
            if result
                .and_then(|stage| stage.phases.get(&phase))
                .is_some_and(|phase| phase.verdict == Verdict::Fail)
            {
                own.sort_by_key(|&token| tokens.places[token]);
                own.truncate(SUSPECTS_AFTER_FAILURE);
            }
            open.extend(own.into_iter().enumerate());
        }
    }
    open.sort_unstable();
    let mut taken = judged.clone();
    open.into_iter().map(|(_, token)| token).filter(|&token| taken.insert(token)).collect()
}
