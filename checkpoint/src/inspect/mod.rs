//! Checks that a checkpoint is complete: its files, then its tensors, and on request their values.

mod description;
mod files;
mod quantization;
mod scan;
mod summary;
mod tensors;
mod zeros;

pub use files::Inventory;
pub(crate) use tensors::QUANTIZED_ROUTERS;

use dsconform_reference::ModelSettings;

use crate::declared::Declared;
use crate::error::Result;
use crate::findings::{Collector, Findings};
use crate::layout::Layout;
use crate::module::Extent;
use crate::{Checkpoint, CheckpointWeights, Module, Progress};
pub(crate) use description::element_count;
pub use description::{LayerKind, Parameters};

/// How much of a checkpoint to read. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The config.
    Config,
    /// The index and the shards' headers.
    Headers,
    /// Every value.
    Values,
}

/// What [`Checkpoint::inspect`] found.
#[derive(Clone, Debug)]
pub struct Inspection {
    /// What the config resolves to.
    pub settings: ModelSettings,
    /// The settings of the layers, in words.
    pub layer_kinds: Vec<LayerKind>,
    /// The size of the model.
    pub parameters: Parameters,
    /// The quantisation that the config declares, in words.
    pub quantization: Option<String>,
    /// What the files hold, if they were read.
    pub inventory: Option<Inventory>,
    /// What is wrong, and what else there is to know.
    pub findings: Findings,
}

impl Checkpoint {
    /// Looks for defects. `progress` counts shards, and then megabytes of values.
    ///
    /// # Errors
    /// If the config describes no model, or the weights cannot be reached or are in a form that is not supported.
    pub fn inspect(&self, depth: Depth, progress: Progress) -> Result<Inspection> {
        let settings = self.config().settings(None)?;
        let config_file = self.config_file();
        let declared = Declared::new(self.config().quantization());
        let mut found = Collector::default();
        found.findings.notes.extend_from_slice(self.config().notes());
        self.config_problems().for_each(|problem| found.problem("faults in the config", problem));
        let layout = match depth {
            Depth::Config => None,
            _ => found.check("damaged files", self.layout(&settings))?,
        };
        if let Some(refusal) = declared.refusal(config_file) {
            found.warn("refusals", refusal);
        }
        let inventory =
            layout.map(|layout| examine(&layout, depth, Extent::WHOLE, &mut found, progress)).transpose()?;
        let layer_kinds = description::layer_kinds(&settings);
        let parameters = Parameters::new(&settings);
        Ok(Inspection {
            settings,
            layer_kinds,
            parameters,
            quantization: declared.describe(),
            inventory,
            findings: found.finish(),
        })
    }
}

impl CheckpointWeights {
    /// The problems that `inspect --scan` finds in one module. It opens only that module's shards.
    pub fn defects(&self, module: Module) -> Result<Vec<String>> {
        let mut found = Collector::default();
        examine(self.layout()?, Depth::Values, Extent(Some(module)), &mut found, &|_, _| {})?;
        Ok(found.finish().problems)
    }
}

pub(crate) fn examine(
    layout: &Layout,
    depth: Depth,
    extent: Extent,
    found: &mut Collector,
    progress: Progress,
) -> Result<Inventory> {
    let mut inventory = files::reconcile(layout, extent, found, progress)?;
    let weights = tensors::reconcile(layout, extent, found)?;
    if !layout.store.container.conventions().is_self_contained {
        quantization::check(layout, &weights, extent, found);
    }
    if extent.has_remainder() {
        match layout.token_classes() {
            Err(error) if error.is_defect() => found.problem("damaged files", error),
            Err(error) => found.warn("absent tokenizers", error),
            Ok(_) => {}
        }
    }
    for weight in &weights {
        *inventory.formats.entry(weight.format).or_default() += element_count(weight.spec);
    }
    if depth == Depth::Values {
        scan::scan(layout, extent, &weights, found, progress)?;
    }
    Ok(inventory)
}
