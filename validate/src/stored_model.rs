//! A checkpoint's weights in their stored formats, and the driver that allows for what those formats cost.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use dsconform_checkpoint::{CheckpointWeights, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_reference::stage::Owner;
use dsconform_reference::{ModelSettings, Role, WeightSpec, weight_specs};

use crate::column_errors::ColumnErrors;
use crate::input_scales::WatchedWeights;
use crate::noisy_weights::FormatError;
use crate::steps::Step;
use crate::{Driver, Engine, LayerRange};

pub(crate) struct StoredModel<'a> {
    settings: &'a ModelSettings,
    weights: &'a CheckpointWeights,
    /// The name of each weight, in the model's order.
    names: Vec<String>,
    specs: HashMap<String, WeightSpec>,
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
            specs: specs.into_iter().map(|spec| (spec.name.clone(), spec)).collect(),
            column_errors: ColumnErrors::new(settings, weights),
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
        let format_error = move |name: &str| match (self.weights.format_of(name), self.specs.get(name)) {
            (Ok(format), Some(&WeightSpec { role, .. })) => match engine.format_error(format, role) {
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
            bands: self
                .specs
                .get(name)
                .filter(|_| engine.quantized_copy)
                .and_then(|spec| self.column_errors.of(spec)),
            ..format_error(name)
        });
        Ok(driver)
    }

    /// The format of every weight of the layers in `steps`. This finds a missing shard or tensor before any work.
    pub(crate) fn formats(&self, steps: &[Step]) -> Result<Vec<(&str, WeightFormat)>> {
        let layers = BTreeSet::from_iter(steps.iter().filter_map(Step::layer));
        let is_needed = |name: &&str| Owner::layer_of(name).is_some_and(|layer| layers.contains(&layer));
        let names = self.names.iter().map(String::as_str).filter(is_needed);
        names.map(|name| Ok((name, self.weights.format_of(name)?))).collect()
    }
}
