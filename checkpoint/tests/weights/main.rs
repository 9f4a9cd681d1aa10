//! Checkpoints are written in each layout and format, and read back.

mod diff;
mod files;
mod formats;
mod quantizers;
mod sketches;

use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Checkpoint, CheckpointWeights, Recipe, SeededWeights, parse_config, presets};
use dsconform_reference::math::values;
use dsconform_reference::{Family, ModelSettings, Weights};
use serde_json::Value;
use tempfile::TempDir;

/// A small model on disk.
struct Written {
    folder: TempDir,
    settings: ModelSettings,
    exact: SeededWeights,
}

impl Written {
    fn new(family: Family, changes: Value, options: &WriteOptions) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = presets::small_keys(family, changes).to_string();
        let settings = parse_config(&config).unwrap();
        let exact = SeededWeights::new(&settings, &Recipe::exposing(1)).unwrap();
        write(folder.path(), &config, &exact, options).unwrap();
        Self { folder, settings, exact }
    }

    fn open(&self) -> Checkpoint {
        Checkpoint::open(self.folder.path().to_str().unwrap()).unwrap()
    }

    fn weights(&self) -> CheckpointWeights {
        self.open().weights(&self.settings)
    }
}

fn read(weights: &dyn Weights, name: &str) -> Vec<f64> {
    values(&weights.tensor(name).unwrap()).unwrap()
}

fn relative_error(got: &[f64], exact: &[f64]) -> f64 {
    assert_eq!(got.len(), exact.len());
    let error: f64 = got.iter().zip(exact).map(|(got, exact)| (got - exact).powi(2)).sum();
    (error / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
