//! Builds one trace from a dump: the tensors that an engine left in many files, for each step and rank.

mod layout;
mod name_map;
mod options;
mod ranks;
mod scan;
mod sequences;
mod stage;
mod tensors;

use std::collections::BTreeMap;
use std::path::Path;

use dsconform_tensor::{DType, FileError, Tensor, TensorFile};
use serde_json::json;

use crate::cause::{Cause, bail};
use crate::{TRACE_FORMAT, merge_parts};
use name_map::{COLUMNS, NameMap};
pub use options::ImportOptions;
pub use ranks::{Dissent, RankFacts, Split, ranks_in_words};
use scan::Dump;
use sequences::StepTokens;

/// Writes the trace of the dump at `source` to `trace`. `scratch` is an empty folder.
pub(crate) fn import(
    source: &Path,
    options: &ImportOptions,
    trace: &Path,
    scratch: &Path,
) -> Result<(), FileError> {
    let write = || -> Result<_, Cause> {
        let files = scan::files(source)?;
        let map = NameMap::choose(source, &files, options.map.as_deref())?;
        let dump = Dump::scan(source, &files, &map, options)?;
        let steps = sequences::tokens(&dump)?;
        let mut facts = RankFacts::default();
        let mut parts = Vec::new();
        let mut logit_rows = None;
        let mut keep = |tensors: BTreeMap<String, Tensor>| {
            parts.push(scratch.join(parts.len().to_string()));
            TensorFile { tensors, ..TensorFile::default() }.write(&parts[parts.len() - 1])
        };
        for name in dump.stages.keys().filter(|name| !COLUMNS.contains(&name.as_str())) {
            let (tensor, rows) = stage::assemble(&dump, name, &steps, &mut facts)
                .map_err(|cause| format!("`{name}`: {cause}"))?;
            if stage::is_logits(name) && *logit_rows.get_or_insert_with(|| rows.clone()) != rows {
                bail!("`logits` and `log_probabilities` cover different tokens");
            }
            keep([(name.clone(), tensor)].into())?;
        }
        keep(columns(&steps, logit_rows))?;
        facts.judged = dump.judged_rank;
        let mut metadata = dump.metadata;
        metadata.insert("format".to_owned(), TRACE_FORMAT.to_owned());
        metadata.insert("notes".to_owned(), json!(dump.notes).to_string());
        metadata.extend((dump.ranks > 1).then(|| (RankFacts::KEY.to_owned(), json!(facts).to_string())));
        Ok(merge_parts(&parts, &metadata, trace)?)
    };
    // A file's own error names it already.
    write().map_err(|cause| {
        cause.downcast().map_or_else(|cause| FileError::new(source.display(), cause), |error| *error)
    })
}

fn columns(steps: &[StepTokens], logit_rows: Option<Vec<usize>>) -> BTreeMap<String, Tensor> {
    let tokens =
        Vec::from_iter(steps.iter().flat_map(|step| step.tokens.iter().map(|token| (step.step, token))));
    let column =
        |values: Vec<usize>| Tensor::from_fn(DType::I64, &[values.len()], |index| values[index] as f64);
    let mut columns = BTreeMap::from([
        ("input_ids", Vec::from_iter(tokens.iter().map(|(_, token)| token.id))),
        ("positions", Vec::from_iter(tokens.iter().map(|(_, token)| token.position))),
        ("sequence_ids", Vec::from_iter(tokens.iter().map(|(_, token)| token.sequence))),
        ("step", Vec::from_iter(tokens.iter().map(|&(step, _)| step))),
    ]);
    columns.extend(logit_rows.filter(|rows| rows.len() < tokens.len()).map(|rows| ("logit_rows", rows)));
    columns.into_iter().map(|(name, values)| (name.to_owned(), column(values))).collect()
}
