//! How the GPU is emulated.

use std::path::Path;

use dsconform_emulator::{Card, ChosenBlocks, Options, Waiver};
use dsconform_tensor::read_text;
use serde::{Deserialize, Serialize};

/// The settings of the emulated GPU. A process finds them as JSON in [`Settings::VARIABLE`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The model.
    pub card: Card,
    /// As [`Options::seed`].
    pub seed: u64,
    /// As [`Options::perturb_approximations`].
    pub perturb_approximations: bool,
    /// As [`Options::step_limit`].
    pub step_limit: u64,
    /// The blocks that run, if not all do.
    pub chosen_blocks: Option<ChosenBlocks>,
    /// Whether each launch gets an estimate of its time. A sample of blocks always does.
    pub estimates: bool,
    /// The hazards that fail no kernel.
    pub waivers: Vec<Waiver>,
}

impl Settings {
    /// The environment variable. A process that has it sees no real GPU.
    pub const VARIABLE: &str = "DSCONFORM_EMULATION";

    pub(crate) fn of_process() -> Self {
        let text = std::env::var(Self::VARIABLE).unwrap_or_default();
        serde_json::from_str(&text).unwrap_or_default()
    }
}

impl Default for Settings {
    fn default() -> Self {
        let Options { seed, perturb_approximations, step_limit, .. } = Options::default();
        Self {
            card: Card::H100,
            seed,
            perturb_approximations,
            step_limit,
            chosen_blocks: None,
            estimates: false,
            waivers: Vec::new(),
        }
    }
}

/// Reads a TOML file of `[[waivers]]` tables.
pub fn read_waivers(path: &Path) -> Result<Vec<Waiver>, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(default)]
        waivers: Vec<Waiver>,
    }
    const MAX_BYTES: u64 = 1 << 20;
    let text = read_text(path, MAX_BYTES).map_err(|error| error.to_string())?;
    let file = toml::from_str::<File>(&text).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(file.waivers)
}
