//! Writes checkpoints for tests and benchmarks, in the layouts and formats that are read.

mod common;
mod encoding;
mod gguf;
mod options;
mod plan;
mod shards;
mod synthetic;
mod synthetic_gguf;

use std::io::Write;
use std::path::Path;

use dsconform_reference::math::values;
use dsconform_reference::{Weights, weight_specs};

use crate::error::Result;
use crate::layout::rows_and_columns;
use crate::names::Part;
use common::{UNCALIBRATED_INPUT_SCALE, unwritable, write_config};
use encoding::{encode, quantize};
pub use gguf::{GgufFile, GgufTensor};
pub use options::{Naming, WriteOptions};
use plan::{Unit, plan};
pub use synthetic::write_synthetic;
pub use synthetic_gguf::write_synthetic_gguf;

/// Writes a small model, which must fit in memory. The config gains the section that declares the format.
pub fn write(folder: &Path, config_text: &str, weights: &dyn Weights, options: &WriteOptions) -> Result<()> {
    let settings = write_config(folder, config_text, [options.format; 2])?;
    let mut specs = weight_specs(&settings);
    specs.retain(|spec| options.prediction_modules || !spec.name.starts_with("mtp."));
    let units = plan(&settings, &specs, options.naming, [options.format; 2]);
    let mut data = Vec::new();
    for unit in &units {
        data.extend(contents(unit, weights).map_err(|error| unwritable(folder, error))?);
    }
    let tensors: Vec<_> = units.iter().flat_map(|unit| &unit.tensors).collect();
    shards::write_shards(folder, &tensors, options.shard_bytes, |number, file| file.write_all(&data[number]))
        .map_err(|error| unwritable(folder, error))
}

/// The bytes of each of the unit's tensors.
fn contents(unit: &Unit, weights: &dyn Weights) -> dsconform_reference::Result<Vec<Vec<u8>>> {
    let mut contents = vec![Vec::new(); unit.tensors.len()];
    for members in &unit.slices {
        let mut exact = Vec::new();
        let columns = rows_and_columns(&members[0].shape).1;
        for member in members {
            exact.extend(values(&weights.tensor(&member.name)?.reshape(member.shape.as_slice())?)?);
        }
        let quantized = quantize(unit.format, &exact, columns);
        for (tensor, bytes) in unit.tensors.iter().zip(&mut contents) {
            bytes.extend(match (&quantized, tensor.part) {
                (None, _) => encode(tensor.dtype, &exact),
                (Some(quantized), Part::Values) => quantized.bytes.clone(),
                (Some(quantized), Part::Scales) => encode(tensor.dtype, &quantized.scales.to_f64()),
                (Some(quantized), Part::GlobalFactor) => encode(tensor.dtype, &[quantized.global_scale]),
                (Some(_), _) => encode(tensor.dtype, &[UNCALIBRATED_INPUT_SCALE]),
            });
        }
    }
    Ok(contents)
}
