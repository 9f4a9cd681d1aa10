//! Full-size checkpoints of random weights, written as fast as the disk takes them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::Path;

use dsconform_reference::{PublishedWeights, Role, WeightSpec, weight_specs};
use dsconform_tensor::{DType, FloatFormat, Generator};

use super::common::{UNCALIBRATED_INPUT_SCALE, unwritable, write_config};
use super::encoding::{block, encode, is_fp4, is_ue8m0_fp8};
use super::options::Naming;
use super::plan::{Planned, Unit, plan};
use super::shards::write_shards;
use crate::error::Result;
use crate::names::Part;
use crate::{WeightFormat, parse_config};

/// Gives V3 in FP8 its published 163 shards.
const SHARD_BYTES: usize = 4_250_000_000;
/// The elements drawn for each distribution. Tensors are pieced together from runs of these.
const POOL: usize = 1 << 20;
/// An Engram table's codes are written in one run of so many.
const TABLE_SPARSITY: usize = 256;
/// NVFP4's block scales lie around this.
const TYPICAL_BLOCK_SCALE: f64 = 256.0;

/// Writes a checkpoint with every tensor of the config, and random values in those of `layers`. The embedding goes
/// with the first layer and the head with the last. All else is a hole in a sparse file: it reads as zeros and takes
/// no disk. So is most of an Engram table. With ue8m0 scales, the families that publish FP4 experts get those.
pub fn write_synthetic(
    folder: &Path,
    config_text: &str,
    layers: Range<usize>,
    format: WeightFormat,
) -> Result<()> {
    let family = parse_config(config_text).map_err(|error| unwritable(folder, error))?.family;
    let has_fp4_experts = family.weights == PublishedWeights::Fp4Experts && is_ue8m0_fp8(format);
    let formats = [format, if has_fp4_experts { WeightFormat::Mxfp4 } else { format }];
    let settings = write_config(folder, config_text, formats)?;
    let specs = weight_specs(&settings);
    let units = plan(&settings, &specs, Naming::Published, formats);
    let layer_of = |name: &str| match name.split('.').collect::<Vec<_>>()[..] {
        ["layers", index, ..] => index.parse().ok(),
        ["mtp", depth, ..] => depth.parse::<usize>().ok().map(|depth| settings.layers.len() + depth),
        ["embed"] => Some(0),
        _ => settings.layers.len().checked_sub(1),
    };
    let (owners, tensors): (Vec<&Unit>, Vec<&Planned>) =
        units.iter().flat_map(|unit| unit.tensors.iter().map(move |tensor| (unit, tensor))).unzip();
    let mut pools = Pools { random: Generator::new(0, "synthetic"), drawn: HashMap::new() };
    let fill = |number: usize, file: &mut File| {
        let spec = owners[number].slices[0][0];
        let tensor = tensors[number];
        if layer_of(&spec.name).is_some_and(|layer| layers.contains(&layer)) {
            pools.write(spec, owners[number].format, tensor, file)
        } else {
            file.seek_relative(tensor.byte_size() as i64)
        }
    };
    write_shards(folder, &tensors, SHARD_BYTES, fill).map_err(|error| unwritable(folder, error))
}

struct Pools {
    random: Generator,
    /// Keyed by dtype and by the bits of the mean and the deviation.
    drawn: HashMap<(DType, u64, u64), Vec<u8>>,
}

impl Pools {
    fn write(
        &mut self,
        spec: &WeightSpec,
        format: WeightFormat,
        tensor: &Planned,
        file: &mut File,
    ) -> io::Result<()> {
        let Self { random, drawn } = self;
        let dtype = tensor.dtype;
        let width = spec.shape[spec.shape.len() - 1];
        if let Role::ExpertIds(experts) = spec.role {
            let ids = (0..spec.shape[0]).flat_map(|_| random.permutation(experts).into_iter().take(width));
            return file.write_all(&encode(dtype, &ids.map(|id| id as f64).collect::<Vec<_>>()));
        }
        let (mean, deviation) = distribution(spec, format, tensor.part);
        let pool = drawn.entry((dtype, mean.to_bits(), deviation.to_bits())).or_insert_with(|| {
            let mut draw = || mean + deviation * random.bell();
            if is_fp4(format) && tensor.part == Part::Values {
                let mut code = || FloatFormat::E2M1.encode(draw()) as u8;
                (0..POOL).map(|_| code() | code() << 4).collect()
            } else {
                let is_ue8m0 = is_ue8m0_fp8(format);
                let is_exponent = is_ue8m0 && tensor.part == Part::Scales;
                let value = |_| if is_exponent { draw().log2().round().exp2() } else { draw() };
                encode(dtype, &(0..POOL).map(value).collect::<Vec<_>>())
            }
        });
        let mut left = tensor.byte_size() / dtype.size();
        let is_sparse = spec.role == Role::Table && tensor.part == Part::Values;
        while left > 0 {
            let run = left.min(POOL / 2);
            file.write_all(&pool[random.below(POOL - run) * dtype.size()..][..run * dtype.size()])?;
            let hole = if is_sparse { (left - run).min((TABLE_SPARSITY - 1) * run) } else { 0 };
            file.seek_relative((hole * dtype.size()) as i64)?;
            left -= run + hole;
        }
        Ok(())
    }
}

/// The mean and deviation of one part, such that a matrix preserves the RMS of its input.
fn distribution(spec: &WeightSpec, format: WeightFormat, part: Part) -> (f64, f64) {
    let (mean, deviation) = match (spec.role, spec.shape.as_slice()) {
        (Role::Norm, _) => (1.0, 0.1),
        _ if spec.name.ends_with(".alpha") => (1.0, 0.1),
        _ if spec.name == "embed" => (0.0, 1.0),
        (_, [_, inputs]) => (0.0, (*inputs as f64).sqrt().recip()),
        _ => (0.0, 0.01),
    };
    let Some(codes) = block(format).and(format.kind().codes()) else { return (mean, deviation) };
    // The generator stays within 3.47 deviations, so no code overflows.
    let code_deviation = codes.largest() / 3.5;
    let scale = deviation / code_deviation;
    match (part, format) {
        (Part::Values, _) => (0.0, code_deviation),
        (Part::Scales, WeightFormat::Nvfp4(_)) => (TYPICAL_BLOCK_SCALE, 0.1 * TYPICAL_BLOCK_SCALE),
        (Part::Scales, _) => (scale, 0.1 * scale),
        (Part::GlobalFactor, _) => (scale / TYPICAL_BLOCK_SCALE, 0.0),
        _ => (UNCALIBRATED_INPUT_SCALE, 0.0),
    }
}
