//! Describes an error in words: where in its stage it lies, and whether it is a scale or a permutation.

use dsconform_judge::{Contribution, Evidence, Exact, Observation};
use dsconform_reference::stage::{Block, Kind, Stage, has_ending};

/// An index stands out if its mean squared error is within this factor of the largest.
const STANDS_OUT: f64 = 25.0;
/// A scale, a permutation or one expert explains an error if it leaves less than this fraction of the squared error.
const LEFT_OVER: f64 = 0.15;
/// If a head's or expert's output was replaced, regressing on it explains about half of the error.
const LEAST_SHARE_OF_A_PART: f64 = 0.25;
/// An expert is blamed if its tokens and the wrong tokens have at least this intersection over union.
const LEAST_OVERLAP: f64 = 0.7;
/// Shorter slices match by chance.
const LEAST_SLICE: usize = 8;
const MOST_LISTED: usize = 8;

/// What one index of each axis of the stage `name` is called.
fn axis_names(name: &str, rank: usize) -> &'static [&'static str] {
    let is = |endings: &[&str]| endings.iter().any(|ending| has_ending(name, ending));
    let in_hyper_connections = Stage::parse(name)
        .map_or(name.split('.').next() == Some("hc"), |stage| stage.block == Block::HyperConnections);
    let has_streams = in_hyper_connections || Kind::of(name) == Kind::Stream;
    match rank {
        1 if in_hyper_connections => &["token"],
        1 => &["element"],
        2 if is(&["weights"]) => &["token", "slot"],
        2 if is(&["lse"]) => &["token", "head"],
        2 if is(&["post", "pre"]) => &["token", "stream"],
        2 if is(&["router.logits", "router.scores"]) => &["token", "expert"],
        2 => &["token", "channel"],
        3 if is(&["lse"]) => &["sequence", "query", "head"],
        3 if is(&["comb"]) => &["token", "row", "column"],
        3 if has_streams => &["token", "stream", "channel"],
        3 => &["token", "head", "channel"],
        4 => &["sequence", "query", "head", "channel"],
        _ => &[],
    }
}

/// A stage that is over budget.
pub struct FailedStage<'a> {
    /// Its name.
    pub stage: &'a str,
    /// The block that a kernel computes, as in [`crate::Scene::scope`].
    pub scope: &'a str,
    /// The observed values.
    pub evidence: &'a Evidence,
    /// The exact pass without a fault.
    pub exact: &'a Exact,
    /// What each head or expert adds to some of its rows.
    pub parts: &'a [Contribution],
    /// The number that the user knows each index of the first axis by.
    pub rows: Option<&'a [usize]>,
}

impl FailedStage<'_> {
    fn axes(&self) -> &'static [&'static str] {
        let rank = self.evidence.value(self.stage).map_or(0, |observed| observed.shape.len());
        axis_names(&format!("{}{}", self.scope, self.stage), rank)
    }

    /// Says where the error lies, and what kind it is.
    pub fn describe(&self) -> String {
        let Some(observed) = self.evidence.value(self.stage) else { return self.describe_choice() };
        let error = ErrorField::new(observed, &self.exact.values[self.stage]);
        let places = Vec::from_iter((0..self.axes().len()).map(|axis| error.standing_out(axis)));
        let named =
            places.iter().enumerate().filter_map(|(axis, indices)| Some(self.list(axis, indices.as_ref()?)));
        let place =
            named.reduce(|text, more| format!("{text}, {more}")).unwrap_or("the whole stage".to_owned());
        if error.is_not_finite {
            return format!("The values that are wrongly NaN or infinite lie in {place}.");
        }
        if let Some(text) = error.blame(self.parts).or_else(|| error.blame_by_rows(self.parts)) {
            return text;
        }
        let is_inside = |offset| {
            let holds = |(axis, indices): (usize, &Option<Vec<usize>>)| {
                indices.as_ref().is_none_or(|indices| indices.contains(&error.index(offset, axis)))
            };
            places.iter().enumerate().all(holds)
        };
        let inside = (0..error.errors.len()).filter(|&offset| is_inside(offset));
        let fit =
            Fit::of(inside.map(|offset| (error.errors[offset], error.exact[offset] / error.size(offset))));
        let permuted = (0..self.axes().len()).find_map(|axis| Some((axis, error.permutation(axis)?)));
        let kind = match permuted {
            Some((axis, (own, other))) => {
                let [own, other] = [own, other].map(|index| self.list(axis, &[index]));
                format!("It is a permutation: {own} holds the values of {other}.")
            }
            None if fit.explained > 1.0 - LEFT_OVER => format!("It is a scale of {:.4}.", 1.0 + fit.slope),
            None => "It is neither a scale nor a permutation.".to_owned(),
        };
        format!("The error lies in {place}. {kind}")
    }

    fn describe_choice(&self) -> String {
        let observed = self.evidence.choice(self.stage);
        let exact = &self.exact.choices[self.stage];
        let differs = |&row: &usize| {
            let got = observed.map_or(&[][..], |choice| &choice.rows[row]);
            exact[row].exact.iter().any(|&option| !got.contains(&(option as i64)))
        };
        let rows = Vec::from_iter(
            (0..exact.len()).filter(differs).map(|row| self.rows.map_or(row, |rows| rows[row])),
        );
        format!(
            "The top-k selection differs for {} of {} tokens: {}.",
            rows.len(),
            exact.len(),
            numbers(&rows)
        )
    }

    fn list(&self, axis: usize, indices: &[usize]) -> String {
        let known = |&index: &usize| self.rows.filter(|_| axis == 0).map_or(index, |rows| rows[index]);
        let name = match (self.axes()[axis], indices.len()) {
            (name, 1) => name.to_owned(),
            ("query", _) => "queries".to_owned(),
            (name, _) => format!("{name}s"),
        };
        format!("{name} {}", numbers(&Vec::from_iter(indices.iter().map(known))))
    }
}

/// Runs of numbers, as in `0, 4 to 7 and 12 more`.
fn numbers(indices: &[usize]) -> String {
    let runs = Vec::from_iter(indices.chunk_by(|a, b| a + 1 == *b));
    let text = |run: &&[usize]| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        run => Vec::from_iter(run.iter().map(usize::to_string)).join(", "),
    };
    let (listed, rest) = runs.split_at(runs.len().min(MOST_LISTED));
    let listed = Vec::from_iter(listed.iter().map(text)).join(", ");
    if rest.is_empty() { listed } else { format!("{listed} and {} more", rest.concat().len()) }
}

/// The regression of errors on a direction.
struct Fit {
    slope: f64,
    /// The fraction of the squared error that it explains.
    explained: f64,
    energy: f64,
}

impl Fit {
    fn of(pairs: impl Iterator<Item = (f64, f64)>) -> Self {
        let mut energy = 0.0;
        let mut product = 0.0;
        let mut length = 0.0;
        for (error, direction) in pairs.filter(|(_, direction)| direction.is_finite()) {
            energy += error * error;
            product += error * direction;
            length += direction * direction;
        }
        let explained = Some(product * product / (length * energy)).filter(|share| share.is_finite());
        Self { slope: product / length, explained: explained.unwrap_or(0.0), energy }
    }
}

/// A stage's errors, each relative to its row. If any value is wrongly not finite, those are 1 and the rest 0.
struct ErrorField<'a> {
    observed: &'a Observation,
    exact: &'a [f64],
    /// The root mean square of each row.
    sizes: Vec<f64>,
    errors: Vec<f64>,
    is_not_finite: bool,
}

impl<'a> ErrorField<'a> {
    fn new(observed: &'a Observation, exact: &'a [f64]) -> Self {
        let got = &observed.values;
        let width = observed.row_len;
        let rms = |row: &[f64]| {
            (row.iter().filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>() / width as f64).sqrt()
        };
        let size =
            |(got, exact)| [rms(exact), rms(got), 1.0].into_iter().find(|&size| size > 0.0).unwrap_or(1.0);
        let sizes = Vec::from_iter(got.chunks(width).zip(exact.chunks(width)).map(size));
        let error =
            |at: usize| if got[at] == exact[at] { 0.0 } else { (got[at] - exact[at]) / sizes[at / width] };
        let mut errors = Vec::from_iter((0..got.len()).map(error));
        let is_not_finite = errors.iter().any(|error| !error.is_finite());
        errors.iter_mut().filter(|_| is_not_finite).for_each(|error| *error = f64::from(!error.is_finite()));
        Self { observed, exact, sizes, errors, is_not_finite }
    }

    fn size(&self, offset: usize) -> f64 {
        self.sizes[offset / self.observed.row_len]
    }

    fn stride(&self, axis: usize) -> usize {
        self.observed.shape[axis + 1..].iter().product()
    }

    fn index(&self, offset: usize, axis: usize) -> usize {
        offset / self.stride(axis) % self.observed.shape[axis]
    }

    /// The squared error at each index of `axis`.
    fn energies(&self, axis: usize) -> Vec<f64> {
        let mut energies = vec![0.0; self.observed.shape[axis]];
        let stride = self.stride(axis);
        for (run, index) in self.errors.chunks(stride).zip((0..energies.len()).cycle()) {
            energies[index] += run.iter().map(|error| error * error).sum::<f64>();
        }
        energies
    }

    /// The indices that hold the error, if they are at most half of all indices and the rest hold almost none.
    fn standing_out(&self, axis: usize) -> Option<Vec<usize>> {
        let energies = self.energies(axis);
        let bar = energies.iter().copied().fold(0.0, f64::max) / STANDS_OUT;
        let (wrong, others): (Vec<_>, Vec<_>) = (0..energies.len()).partition(|&index| energies[index] > bar);
        let mean = |indices: &[usize]| {
            indices.iter().map(|&index| energies[index]).sum::<f64>() / indices.len() as f64
        };
        (wrong.len() <= others.len() && mean(&wrong) > STANDS_OUT * mean(&others)).then_some(wrong)
    }

    /// If each of the worst indices of `axis` holds another index's values, returns the lowest of them and its source.
    fn permutation(&self, axis: usize) -> Option<(usize, usize)> {
        let energies = self.energies(axis);
        let stride = self.stride(axis);
        let extent = energies.len();
        // The offsets of a few hundred elements at index 0, which are enough to tell slices apart.
        let base = (0..self.errors.len() / extent).map(|at| at / stride * stride * extent + at % stride);
        let base = Vec::from_iter(base.step_by((self.errors.len() / extent / 256) | 1));
        let distance = |own: usize, other: usize| {
            let gap = |at: &usize| self.observed.values[at + own * stride] - self.exact[at + other * stride];
            base.iter().map(gap).filter(|gap| gap.is_finite()).map(|gap| gap * gap).sum::<f64>()
        };
        let source = |&own: &usize| {
            let bar = LEFT_OVER * LEFT_OVER * distance(own, own);
            // A slice with no finite value is at no distance from any other.
            let has_values = |other: usize| base.iter().any(|at| self.exact[at + other * stride].is_finite());
            Some((own, (0..extent).find(|&other| distance(own, other) < bar && has_values(other))?))
        };
        let mut worst = Vec::from_iter(0..extent);
        worst.sort_by(|&a, &b| energies[b].total_cmp(&energies[a]));
        let bar = energies[*worst.first()?] / STANDS_OUT;
        let wrong = worst.iter().filter(|&&index| energies[index] > bar && base.len() >= LEAST_SLICE);
        wrong.take(MOST_LISTED).map(source).collect::<Option<Vec<_>>>()?.into_iter().min()
    }

    /// Names the one head or expert that the error comes from, if there is one.
    fn blame(&self, parts: &[Contribution]) -> Option<String> {
        let width = self.observed.row_len;
        let fit = |part: &Contribution| {
            Fit::of(part.rows.iter().flat_map(|(row, values)| {
                let direction = values.iter().map(move |&value| f64::from(value) / self.sizes[*row]);
                self.errors[row * width..][..width].iter().copied().zip(direction)
            }))
        };
        let mut is_covered = vec![false; self.sizes.len()];
        parts.iter().flat_map(|part| &part.rows).for_each(|(row, _)| is_covered[*row] = true);
        let covered = self.errors.chunks(width).zip(&is_covered).filter(|(_, is_covered)| **is_covered);
        let total: f64 = covered.flat_map(|(row, _)| row).map(|error| error * error).sum();

        // A head or expert can be the cause only if its rows hold nearly all of the error.
        let fits = parts
            .iter()
            .map(|part| (part, fit(part)))
            .filter(|(_, fit)| fit.energy > (1.0 - LEFT_OVER) * total);
        let mut fits = Vec::from_iter(fits);
        fits.sort_by(|a, b| b.1.explained.total_cmp(&a.1.explained));
        let (best, fit) = fits.first()?;
        if fit.explained > 1.0 - LEFT_OVER {
            return Some(format!(
                "The error comes from {}. It is a scale of {:.4}.",
                best.label,
                1.0 + fit.slope
            ));
        }
        let runner_up = fits.get(1).map_or(0.0, |(_, fit)| fit.explained);
        let stands_out = fit.explained > LEAST_SHARE_OF_A_PART.max(3.0 * runner_up);
        stands_out.then(|| format!("The error comes from {}. It is not a scale.", best.label))
    }

    /// Names the expert whose tokens are the wrong ones. A few may differ, through near-ties or a small weight.
    fn blame_by_rows(&self, parts: &[Contribution]) -> Option<String> {
        parts.first()?;
        let energies = self.energies(0);
        let mut sorted = energies.clone();
        sorted.sort_by(f64::total_cmp);
        let is_wrong = |row: usize| energies[row] > STANDS_OUT * sorted[sorted.len() / 4];
        let wrong = (0..energies.len()).filter(|&row| is_wrong(row)).count();
        let overlap = |part: &Contribution| {
            let both = part.rows.iter().filter(|(row, _)| is_wrong(*row)).count();
            both as f64 / (wrong + part.rows.len() - both) as f64
        };
        let experts = || parts.iter().filter(|part| part.label.starts_with("expert") && part.rows.len() > 1);
        let best = experts().map(overlap).fold(LEAST_OVERLAP, f64::max);
        let labels = experts().filter(|part| overlap(part) == best).map(|part| part.label.clone());
        let labels = labels.reduce(|text, more| format!("{text} and to {more}"))?;
        Some(format!("The error lies in the tokens that go to {labels}."))
    }
}
