//! The configurations of a candidate's autotuners. A GPU may pick any, so each must be right. The settings of a
//! finished call say how many to try, and the harness then repeats the call for each.

use dsconform_tensor::Settings;

const TURN: &str = "tunings.turn";
const COUNT: &str = "tunings.count";
const WORDS: &str = "tunings.words";

/// What a candidate says of its autotuners after a call.
#[derive(Clone, Debug, Default)]
pub struct Tunings {
    /// How many configurations this call should try.
    pub count: usize,
    /// A description of the configurations that have just run.
    pub ran: Option<String>,
}

impl Tunings {
    /// What a candidate left in `settings`.
    pub fn of(settings: &Settings) -> Self {
        Self { count: settings.count(COUNT).unwrap_or(0), ran: settings.text(WORDS).ok().map(str::to_owned) }
    }

    /// Makes the call with these `settings` run the configuration number `turn`, which is below [`Self::count`].
    pub fn ask(turn: usize, settings: &mut Settings) {
        settings.set(TURN, turn);
    }

    /// The sentence with which a failure names the configuration.
    pub fn blame(&self) -> Option<String> {
        self.ran.as_ref().map(|ran| format!("The autotuner ran {ran}."))
    }

    pub(crate) fn asked(settings: &Settings) -> usize {
        settings.count(TURN).unwrap_or(0)
    }

    pub(crate) fn declare(&self, settings: &mut Settings) {
        if let Some(ran) = &self.ran {
            settings.set(COUNT, self.count);
            settings.set(WORDS, ran.as_str());
        }
    }
}
