//! Runs a generated case on a kernel, in the way that its kind specifies.

use dsconform_kernels::cuda::LAUNCHED_BLOCKS;
use dsconform_tensor::{Call, Tensor};

use super::{Judged, assess_excerpt, attempt};
use crate::generate::{Generated, Kind};
use crate::ops::INDEXER_PAGE_SIZE;
use crate::tunings::in_every_tuning;
use crate::zero_prefix::ZeroPrefix;
use crate::{Candidate, Op, Outcome};

/// The rows of the control call, which shows whether the first and last blocks of a grid compute the last rows.
const CONTROL_ROWS: usize = 8192;
/// Two grids have the same launch plan if their rows per block differ by less than this factor.
const SAME_PLAN: f64 = 1.1;

/// The same call at an earlier step, when its sequences were shorter.
pub(crate) fn with_shorter_lengths(call: &Call) -> Call {
    let mut shorter = call.clone();
    for (_, lengths) in shorter.inputs.iter_mut().filter(|(name, _)| name.ends_with("lengths")) {
        lengths.rewrite(|index, length| (length / if index % 2 == 0 { 3.0 } else { 20.0 }).ceil());
    }
    clear_unused_pages(&mut shorter);
    shorter
}

/// Sets the page table's entries past each sequence's end to -1, since an engine has not allocated those pages yet.
pub(crate) fn clear_unused_pages(call: &mut Call) {
    let page_size = |pool: &Tensor| if let &[_, size, _] = pool.shape() { size } else { INDEXER_PAGE_SIZE };
    let page_size = call.inputs.get("cache").map(page_size);
    let lengths = call.inputs.get("lengths").map(Tensor::to_f64);
    if let (Some(table), Some(lengths), Some(page_size)) =
        (call.inputs.get_mut("page_table"), lengths, page_size)
    {
        let width = table.row_len();
        let each = lengths.len() / table.shape()[0];
        let longest =
            |sequence: usize| lengths[sequence * each..][..each].iter().copied().fold(0.0, f64::max);
        table.rewrite(
            |at, page| if ((at % width * page_size) as f64) < longest(at / width) { page } else { -1.0 },
        );
    }
}

impl Generated {
    /// Returns the outcome, and the call that was judged if the kernel finished.
    pub(crate) fn run(
        &self,
        op: &dyn Op,
        candidate: &mut dyn Candidate,
        seed: u64,
    ) -> (Outcome, Option<Judged>) {
        let mut call = self.case.call(seed);
        let other_seed = |turn: usize| seed.wrapping_add(1 + turn as u64);
        let (earlier, is_graph) = match &self.kind {
            Kind::Single => (Vec::new(), false),
            Kind::After(cases) => {
                (cases.iter().enumerate().map(|(turn, own)| own.call(other_seed(turn))).collect(), false)
            }
            Kind::Replayed { grows: true } => {
                (vec![with_shorter_lengths(&self.case.call(other_seed(0)))], true)
            }
            Kind::Replayed { grows: false } => {
                call = with_shorter_lengths(&call);
                (vec![self.case.call(other_seed(0))], true)
            }
            &Kind::OnThreads(threads) => {
                call.settings.set("threads", threads);
                (Vec::new(), false)
            }
            Kind::Far(prefix, _) => {
                return (self.run_far(op, prefix, &call, candidate, seed), None);
            }
        };
        let mut serve = |finished: &mut Call| match earlier.is_empty() {
            true => candidate.run(op.name(), finished),
            false => candidate.follow(op.name(), &earlier, is_graph, finished),
        };
        let assess =
            |finished: &Call| assess_excerpt(op, &call, finished, self.effort.judged_elements(), seed);
        in_every_tuning(&call, |call| attempt(call, &mut serve), assess)
    }

    /// The first and last blocks of a grid need not be those that compute the last rows, and a later launch may need
    /// what the skipped blocks write. So a failure counts only if those blocks pass a control call with small offsets.
    fn run_far(
        &self,
        op: &dyn Op,
        far: &ZeroPrefix,
        small: &Call,
        candidate: &mut dyn Candidate,
        seed: u64,
    ) -> Outcome {
        // Returns the outcome and, if the kernel finished, the rows per block of its grids.
        let mut run = |prefix: ZeroPrefix| {
            let domain = &self.point.domain;
            let long = match prefix.apply(domain, small) {
                Ok(long) => long,
                Err(error) => return (Outcome::Unsupported(format!("{error:#}")), None),
            };
            let judge =
                |finished| assess_excerpt(op, small, &finished, self.effort.judged_elements(), seed).0;
            let assess = |long: &Call| {
                let blocks = long.settings.count(LAUNCHED_BLOCKS).unwrap_or(1);
                (prefix.undo(domain, small, long).map(judge).into(), Some(prefix.rows as f64 / blocks as f64))
            };
            let run = |long: &Call| attempt(long, |finished| candidate.run(op.name(), finished));
            in_every_tuning(&long, run, assess)
        };
        let (outcome, rows_per_block) = run(*far);
        if !outcome.is_failure() || far.step_limit.is_none() {
            return outcome;
        }
        let (control, in_control) = run(ZeroPrefix { rows: CONTROL_ROWS, ..*far });
        let is_proven = match (rows_per_block, in_control) {
            (None, Some(_)) => true,
            (Some(own), Some(other)) => {
                matches!(control, Outcome::WithinBudget(_)) && (own / other).max(other / own) < SAME_PLAN
            }
            (_, None) => false,
        };
        if is_proven {
            return outcome;
        }
        let reason = "the first and last blocks of its grid do not compute the last rows alone, so this case needs a GPU";
        Outcome::Unsupported(reason.to_owned())
    }
}
