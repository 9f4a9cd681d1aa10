//! The record of one `faults`: which planted faults the gate caught, beside what the usual tolerances would have.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::{Diagnosis, Verdict, distinct};

/// Everything that one `faults` found.
#[derive(Clone, Debug, Serialize)]
pub struct FaultsReport {
    /// `dsconform-faults-1`.
    pub format: String,
    /// It fails if a fault survived.
    pub verdict: Verdict,
    /// The seed of the inputs.
    pub seed: u64,
    /// The faults that were planted.
    pub faults: Vec<FaultResult>,
}

impl FaultsReport {
    /// A report of these faults.
    pub fn new(seed: u64, faults: Vec<FaultResult>) -> Self {
        let verdict = if faults.iter().all(|fault| fault.caught) { Verdict::Pass } else { Verdict::Fail };
        Self { format: "dsconform-faults-1".to_owned(), verdict, seed, faults }
    }
}

/// One fault.
#[derive(Clone, Debug, Serialize)]
pub struct FaultResult {
    /// Its id.
    pub id: String,
    /// Whether it was caught in `dtype`.
    pub caught: bool,
    /// One sentence.
    pub summary: String,
    /// What to change.
    pub fix: String,
    /// Where it was reported or seen. A synthetic fault has no source.
    pub sources: Vec<String>,
    /// The operation that it was planted in.
    pub op: String,
    /// The type in which it must be caught.
    pub dtype: String,
    /// Why that is not bfloat16.
    pub reason: Option<String>,
    /// What the diagnosis of that catch named, best first.
    pub diagnosed_as: Vec<String>,
    /// One for each type.
    pub trials: Vec<FaultTrial>,
}

impl FaultResult {
    /// A fault that has not been tried yet.
    pub fn new(fault: Diagnosis, op: &str, dtype: &str) -> Self {
        let Diagnosis { fault: id, summary, fix, sources } = fault;
        let (op, dtype) = (op.to_owned(), dtype.to_owned());
        Self {
            id,
            caught: false,
            summary,
            fix,
            sources,
            op,
            dtype,
            reason: None,
            diagnosed_as: Vec::new(),
            trials: Vec::new(),
        }
    }

    fn is_named_first(&self) -> bool {
        self.diagnosed_as.first() == Some(&self.id)
    }
}

/// One fault in one type.
#[derive(Clone, Debug, Serialize)]
pub struct FaultTrial {
    /// The activation type.
    pub dtype: String,
    /// A case that caught it.
    pub catch: Option<Catch>,
    /// What plain inputs and fixed tolerances made of it.
    pub usual_rules: UsualRules,
}

/// A case that a fault fails.
#[derive(Clone, Debug, Serialize)]
pub struct Catch {
    /// The case.
    pub case: String,
    /// The error as a multiple of its budget. A NaN, a malformed choice and a stray write have none.
    pub margin: Option<f64>,
    /// The rule that it broke.
    pub test: String,
}

/// What one of the usual rules does, from worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleOutcome {
    /// It fails sound code on every output, so it could not be used.
    #[default]
    Unusable,
    /// The fault passes.
    Missed,
    /// The fault fails on an output where sound code passes.
    Caught,
}

impl RuleOutcome {
    /// The outcome on one output.
    pub fn of(passes_sound: bool, passes_faulty: bool) -> Self {
        match (passes_sound, passes_faulty) {
            (false, _) => Self::Unusable,
            (true, true) => Self::Missed,
            (true, false) => Self::Caught,
        }
    }
}

/// The three usual rules.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct UsualRules {
    /// The defaults of `torch.testing.assert_close`.
    pub assert_close: RuleOutcome,
    /// `atol = rtol = 1e-2`.
    pub one_percent: RuleOutcome,
    /// Cosine similarity.
    pub cosine: RuleOutcome,
}

impl UsualRules {
    /// The better of two, rule by rule.
    pub fn best(self, other: Self) -> Self {
        Self {
            assert_close: self.assert_close.max(other.assert_close),
            one_percent: self.one_percent.max(other.one_percent),
            cosine: self.cosine.max(other.cosine),
        }
    }

    fn all(self) -> [RuleOutcome; 3] {
        [self.assert_close, self.one_percent, self.cosine]
    }
}

fn margin(catch: Option<&Catch>) -> String {
    match catch.map(|catch| catch.margin) {
        None => "-".to_owned(),
        Some(None) => "yes".to_owned(),
        Some(Some(margin @ ..10.0)) => format!("{margin:.1}x"),
        Some(Some(margin @ ..1e4)) => format!("{margin:.0}x"),
        Some(Some(margin)) => format!("{margin:.0e}x"),
    }
}

impl Display for FaultResult {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  {:38}", self.id)?;
        self.trials.iter().try_for_each(|trial| write!(f, "{:>7}", margin(trial.catch.as_ref())))?;
        let Some(required) = self.trials.iter().find(|trial| trial.dtype == self.dtype) else {
            return Ok(());
        };
        let marks = required.usual_rules.all().map(|outcome| ["!", "-", "+"][outcome as usize]).join(" ");
        let named = if self.is_named_first() { "+" } else { "-" };
        let case = required.catch.as_ref().and_then(|catch| catch.case.rsplit('/').next());
        write!(
            f,
            "   {marks}  {named:7}{}",
            case.map_or(format!("SURVIVED in {}", self.dtype), str::to_owned)
        )
    }
}

impl Display for FaultsReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let trials = || self.faults.iter().flat_map(|fault| &fault.trials);
        let dtypes = distinct(trials().map(|trial| trial.dtype.as_str()));
        let header: String = dtypes.iter().map(|dtype| format!("{dtype:>7}")).collect();
        for op in distinct(self.faults.iter().map(|fault| &fault.op)) {
            writeln!(f, "{op:40}{header}   usual  named  case")?;
            self.faults
                .iter()
                .filter(|fault| fault.op == *op)
                .try_for_each(|fault| writeln!(f, "{fault}"))?;
        }
        writeln!(
            f,
            "\nA margin is the error over its budget in a case that fails; `yes` is a NaN or a stray write."
        )?;
        writeln!(
            f,
            "usual: the last three rules below, on plain inputs: + caught, - missed, ! fails sound code too.\n"
        )?;
        writeln!(f, "{:40}{header}", format!("Caught, of {}", self.faults.len()))?;
        let mut row = |label: &str, is_caught: &dyn Fn(&FaultTrial) -> bool| {
            let count =
                |dtype: &&str| trials().filter(|trial| trial.dtype == *dtype && is_caught(trial)).count();
            writeln!(
                f,
                "  {label:38}{}",
                String::from_iter(dtypes.iter().map(|dtype| format!("{:7}", count(dtype))))
            )
        };
        row("dsconform", &|trial| trial.catch.is_some())?;
        for (rule, label) in ["assert_close", "atol = rtol = 1e-2", "cosine similarity"].iter().enumerate() {
            row(label, &|trial| trial.usual_rules.all()[rule] == RuleOutcome::Caught)?;
        }
        for fault in &self.faults {
            fault
                .reason
                .iter()
                .try_for_each(|reason| writeln!(f, "{} needs {}: {reason}.", fault.id, fault.dtype))?;
        }
        let count = |test: fn(&FaultResult) -> bool| self.faults.iter().filter(|fault| test(fault)).count();
        let (caught, named) = (count(|fault| fault.caught), count(FaultResult::is_named_first));
        write!(
            f,
            "{}: {caught} of {} faults caught, {named} named first (seed {})",
            self.verdict,
            self.faults.len(),
            self.seed
        )
    }
}
