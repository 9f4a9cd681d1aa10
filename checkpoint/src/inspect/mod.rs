//! Checks that a checkpoint is complete: its files, then its tensors, and on request their values.

mod description;
mod files;
mod scan;
mod summary;
mod tensors;

pub use files::Inventory;

use dsconform_reference::ModelSettings;

use crate::declared::Declared;
use crate::error::Result;
use crate::findings::{Collector, Findings};
use crate::layout::Layout;
use crate::{Checkpoint, Progress};
pub(crate) use description::element_count;
pub use description::{LayerKind, Parameters};
pub(crate) use files::reconcile as reconcile_files;
pub(crate) use summary::Summary;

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
        for problem in self.config().problems() {
            found.problem("faults in the config", format_args!("{config_file}: {problem}"));
        }
        let layout = match depth {
            Depth::Config => None,
            _ => found.check("damaged files", self.layout(&settings))?,
        };
        if let Some(refusal) = declared.refusal(config_file) {
            found.warn("refusals", refusal);
        }
        let inventory =
            layout.map(|layout| examine(&layout, depth, config_file, &mut found, progress)).transpose()?;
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

fn examine(
    layout: &Layout,
    depth: Depth,
    config_file: &str,
    found: &mut Collector,
    progress: Progress,
) -> Result<Inventory> {
    let mut inventory = files::reconcile(layout, found, progress)?;
    let weights = tensors::reconcile(layout, config_file, found)?;
    for weight in &weights {
        *inventory.formats.entry(weight.format).or_default() += element_count(weight.spec);
    }
    if depth == Depth::Values {
        scan::scan(layout, &weights, found, progress)?;
    }
    Ok(inventory)
}
