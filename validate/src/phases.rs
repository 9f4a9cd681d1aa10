//! Prefill and decode, judged apart.

use dsconform_reports::{Phase, PhaseResult, Phases, Verdict};

use crate::tokens::Tokens;
use dsconform_judge::Finding;

/// One stage's finding for the tokens of each phase.
pub(crate) struct PhaseFindings<'a> {
    tokens: &'a Tokens,
    /// The token of each of the stage's rows.
    rows: &'a [usize],
    /// Each with the rows that it is of.
    parts: Vec<(Phase, Vec<usize>, Finding)>,
}

impl<'a> PhaseFindings<'a> {
    /// `judge` gives the finding for some rows. A stage without a row for each token has no phases.
    pub fn new(
        tokens: &'a Tokens,
        rows: &'a [usize],
        whole: Option<&Finding>,
        judge: impl Fn(&[usize]) -> Option<Finding>,
    ) -> Self {
        let part = |phase| {
            let own = Vec::from_iter((0..rows.len()).filter(|&row| tokens.phases[rows[row]] == phase));
            if own.len() == rows.len() {
                return Some((phase, own, whole?.clone()));
            }
            let mut finding = whole.and_then(|_| judge(&own)).filter(|_| !own.is_empty())?;
            if let Some(breach) = &mut finding.breach {
                breach.test =
                    breach.test.replace("the whole stage", &format!("its {phase} tokens").to_lowercase());
            }
            Some((phase, own, finding))
        };
        Self { tokens, rows, parts: [Phase::Prefill, Phase::Decode].into_iter().filter_map(part).collect() }
    }

    /// The finding `whole`, made to fail if either phase fails by itself.
    pub fn sharpen(&self, whole: &Finding) -> Finding {
        let mut finding = whole.clone();
        let parts = self.parts.iter().map(|(.., part)| part);
        finding.measure.budget_used =
            parts.clone().fold(whole.measure.budget_used, |used, part| used.max(part.measure.budget_used));
        finding.breach = finding.breach.or_else(|| parts.clone().find_map(|part| part.breach.clone()));
        finding
    }

    /// Attributes the stage's `verdict`, which came of `whole`, to the phases.
    pub fn results(&self, whole: &Finding, verdict: Verdict) -> Phases {
        let has_culprit = self.parts.iter().any(|(.., part)| part.breach.is_some());
        let result = |(phase, own, part): &(Phase, Vec<usize>, Finding)| {
            // Some tests need the whole stage. They count against the phase of the element that they name.
            let breach = part
                .breach
                .as_ref()
                .or(whole.breach.as_ref().filter(|breach| !has_culprit && own.contains(&breach.element[0])));
            let over = own
                .iter()
                .zip(&part.tokens)
                .filter(|(_, token)| token.budget_used > 1.0)
                .map(|(&row, _)| row);
            let place = |row: usize| self.tokens.places[self.rows[row]];
            let first = breach.and_then(|breach| over.chain([breach.element[0]]).map(place).min());
            (
                *phase,
                PhaseResult::new(
                    if breach.is_some() || whole.breach.is_none() { verdict } else { Verdict::Pass },
                    first,
                ),
            )
        };
        self.parts.iter().map(result).collect()
    }
}
