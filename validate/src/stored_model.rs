//! A checkpoint's weights in their stored formats, and the driver that allows for what those formats cost.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use dsconform_checkpoint::{CheckpointWeights, WeightFormat};
use dsconform_golden::TraceFile;
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::stage::{Kind, Owner, has_ending};
use dsconform_reference::{ModelSettings, Role, WeightSpec, weight_specs};

use crate::column_errors::ColumnErrors;
use crate::input_scales::WatchedWeights;
use crate::lost_columns::latent_of;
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
        let errors =
            self.formats(&driver.steps)?.into_iter().map(|(name, _)| self.format_error(name, engine));
        let coarsest = errors.map(|error| error.of_terms()).fold(0.0, f64::max);
        driver.precision.quantization = engine.declares_quantization().then_some(coarsest);
        driver.precision.is_of_quantized_copy = engine.quantized_copy;
        // llama.cpp absorbs `W_kvb` in prefill too, and so rounds other values than the expanded form has.
        let absorbs = engine.profile.runs_on_ggml
            && !driver.stages.names().any(|name| Kind::of(name) == Kind::ExpandedKv);
        driver.settings.latent_attention_mut().filter(|_| absorbs).for_each(|mla| mla.form = Form::Absorbed);
        driver.format_error = Arc::new(move |name| {
            let of_copy = self.specs.get(name).filter(|_| engine.quantized_copy);
            FormatError {
                bands: of_copy.and_then(|spec| self.column_errors.of(spec)),
                is_normalised: of_copy
                    .and_then(|_| latent_of(name))
                    .is_some_and(|latent| file.stages.contains_key(&latent)),
                may_be_expanded: absorbs
                    && has_ending(name, "wkv_b")
                    && self.weights.formats_of(name).is_ok_and(|all| all.len() == 1),
                ..self.format_error(name, engine)
            }
        });
        Ok(driver)
    }

    /// The errors that the weight `name` has from its formats alone. One that cannot be read fails when it is used.
    fn format_error(&self, name: &str, engine: &Engine) -> FormatError {
        let (Ok(formats), Some(&WeightSpec { role, .. })) =
            (self.weights.formats_of(name), self.specs.get(name))
        else {
            return FormatError::default();
        };
        let is_looked_up = name == "embed" || role == Role::Table;
        let coarser = |a: FormatError, b: FormatError| FormatError {
            weight: a.weight.max(b.weight),
            input: if is_looked_up {
                None
            } else if a.input < b.input {
                b.input
            } else {
                a.input
            },
            ..a
        };
        formats
            .into_iter()
            .map(|format| engine.format_error(format, role))
            .fold(FormatError::default(), coarser)
    }

    /// The format of every weight of the layers in `steps`. This finds a missing shard or tensor before any work.
    pub(crate) fn formats(&self, steps: &[Step]) -> Result<Vec<(&str, WeightFormat)>> {
        let layers = BTreeSet::from_iter(steps.iter().filter_map(Step::layer));
        let is_needed = |name: &&str| Owner::layer_of(name).is_some_and(|layer| layers.contains(&layer));
        let names = self.names.iter().map(String::as_str).filter(is_needed);
        names.map(|name| Ok((name, self.weights.format_of(name)?))).collect()
    }
}
