//! A checkpoint's weights in their stored formats, and the driver that allows for what those formats cost.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use dsconform_checkpoint::{CheckpointWeights, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_reference::stage::{Owner, Part, Stage};
use dsconform_reference::{ModelSettings, Role, weight_specs};

use crate::column_errors::ColumnErrors;
use crate::input_scales::WatchedWeights;
use crate::noisy_weights::FormatError;
use crate::steps::Step;
use crate::{Driver, Engine, LayerRange};

/// As many matrices as MLA has.
const MOST_NAMED: usize = 5;

pub(crate) struct StoredModel<'a> {
    settings: &'a ModelSettings,
    weights: &'a CheckpointWeights,
    /// The name of each weight, in the model's order.
    names: Vec<String>,
    roles: HashMap<String, Role>,
    column_errors: ColumnErrors<'a>,
    pub(crate) watched: WatchedWeights<'a>,
}

impl<'a> StoredModel<'a> {
    pub(crate) fn new(settings: &'a ModelSettings, weights: &'a CheckpointWeights) -> Self {
        let specs = weight_specs(settings);
        Self {
            settings,
            weights,
            names: specs.iter().map(|spec| spec.name.clone()).collect(),
            roles: specs.into_iter().map(|spec| (spec.name, spec.role)).collect(),
            column_errors: ColumnErrors::new(weights),
            watched: WatchedWeights::new(weights),
        }
    }

    /// The driver for the `layers` of `file`, as `engine` computed them.
    pub(crate) fn driver<'d>(
        &'d self,
        file: &'d TraceFile,
        engine: &'d Engine,
        layers: LayerRange,
    ) -> Result<Driver<'d>> {
        let mut driver = Driver::new(file, engine, self.settings, &self.watched, layers)?;
        // A weight that cannot be read fails when it is used, with a better message.
        let format_error = move |name: &str| match (self.weights.format_of(name), self.roles.get(name)) {
            (Ok(format), Some(&role)) => match engine.format_error(format, role) {
                // These are only looked up.
                error if name == "embed" || role == Role::Table => FormatError { input: None, ..error },
                error => error,
            },
            _ => FormatError::default(),
        };
        let errors = self.formats(&driver.steps)?.into_iter().map(|(name, _)| format_error(name));
        let coarsest = errors.map(|error| error.of_terms()).fold(0.0, f64::max);
        driver.precision.quantization = engine.declares_quantization().then_some(coarsest);
        driver.format_error = Arc::new(move |name| FormatError {
            columns: engine.quantized_copy.then(|| self.column_errors.of(name)).flatten(),
            ..format_error(name)
        });
        Ok(driver)
    }

    /// Names the matrices of `stage`'s sublayer that have lost columns to rounding. The replicas have an error of the right
    /// size for those, but a trained model can miss the columns themselves far more.
    pub(crate) fn lost_columns(&self, stage: &str) -> Option<String> {
        let sublayer = if Stage::parse(stage)?.part == Part::Attention { "attn" } else { "ffn" };
        let prefix = format!("layers.{}.{sublayer}.", Owner::layer_of(stage)?);
        let lost = |name: &String| {
            let errors = self.column_errors.of(name)?;
            let count = errors.iter().enumerate().filter(|(column, error)| error.carrier != *column).count();
            (count > 0).then(|| format!("{count} columns of `{name}`"))
        };
        let names = self.names.iter().filter(|name| name.starts_with(&prefix));
        let listed =
            names.filter_map(lost).take(MOST_NAMED).reduce(|list, own| format!("{list} and {own}"))?;
        Some(format!(
            "Rounding has wiped out {listed}, which are far smaller than their neighbours. If `diff` passes, such \
             columns are the likely cause: give this sublayer a wider format, or use a quantiser that calibrates."
        ))
    }

    /// The format of every weight of the layers in `steps`. This finds a missing shard or tensor before any work.
    pub(crate) fn formats(&self, steps: &[Step]) -> Result<Vec<(&str, WeightFormat)>> {
        let layers = BTreeSet::from_iter(steps.iter().filter_map(Step::layer));
        let is_needed = |name: &&str| Owner::layer_of(name).is_some_and(|layer| layers.contains(&layer));
        let names = self.names.iter().map(String::as_str).filter(is_needed);
        names.map(|name| Ok((name, self.weights.format_of(name)?))).collect()
    }
}
