//! Which tensors a checkpoint in a given layout and format has.

use std::collections::{HashMap, HashSet};

use dsconform_reference::{ModelSettings, Role, WeightSpec};
use dsconform_tensor::DType;

use super::encoding::{block, is_fp4};
use super::options::Naming;
use crate::formats::{Fp8, Nvfp4};
use crate::layout::rows_and_columns;
use crate::names::{FUSIONS, Part, native_name, split_expert};
use crate::{WeightFormat, published_name};

/// Matrices that published checkpoints leave unquantised.
const UNQUANTIZED: &[&str] =
    &["embed", "head", "router.gate", "weights_proj", "eh_proj", "compressor.wkv", "compressor.wgate"];

/// One tensor to write.
pub(super) struct Planned {
    pub name: String,
    pub part: Part,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Planned {
    pub fn byte_size(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// One stored weight.
pub(super) struct Unit<'a> {
    /// For each stacked expert, or just once, the weights whose rows are joined.
    pub slices: Vec<Vec<&'a WeightSpec>>,
    pub format: WeightFormat,
    pub tensors: Vec<Planned>,
}

/// `experts` is the format of the routed experts.
pub(super) fn plan<'a>(
    settings: &ModelSettings,
    specs: &'a [WeightSpec],
    naming: Naming,
    [format, experts]: [WeightFormat; 2],
) -> Vec<Unit<'a>> {
    let by_name: HashMap<&str, &WeightSpec> = specs.iter().map(|spec| (spec.name.as_str(), spec)).collect();
    let mut units = Vec::new();
    let mut taken = HashSet::new();
    for spec in specs {
        if taken.contains(&spec.name) {
            continue;
        }
        let stack = split_expert(&spec.name).filter(|_| matches!(naming, Naming::Stacked | Naming::Fused));
        let (parent, leaf) = spec.name.rsplit_once('.').unwrap_or(("", &spec.name));
        let siblings = |parent: &str, leaves: &[&str]| -> Option<Vec<&WeightSpec>> {
            let named = |leaf| by_name.get(format!("{parent}.{leaf}").trim_start_matches('.')).copied();
            leaves.iter().map(named).collect()
        };
        let fusion = (FUSIONS.iter().filter(|_| naming == Naming::Fused || stack.is_some()))
            .find(|(_, members)| members[0] == leaf && siblings(parent, members).is_some());
        let alone = [leaf];
        let leaves = fusion.map_or(&alone[..], |(_, members)| members);
        let slices: Vec<_> = match stack {
            Some((experts, ..)) => {
                (0..).map_while(|expert| siblings(&format!("{experts}.{expert}"), leaves)).collect()
            }
            None => siblings(parent, leaves).into_iter().collect(),
        };
        taken.extend(slices.iter().flatten().map(|spec| &spec.name));

        let is_native = naming == Naming::Native || settings.family.has_native_names;
        let own = if is_native { native_name(&spec.name) } else { published_name(settings, &spec.name) };
        let above = |levels: usize| own.rsplitn(levels + 1, '.').last().unwrap_or_default();
        let name = match (fusion, stack, naming) {
            (Some(_), Some(_), Naming::Stacked) => format!("{}.gate_up_proj", above(3)),
            (None, Some(_), Naming::Stacked) => format!("{}.down_proj", above(3)),
            (_, Some(_), _) => format!("{}.{}_weight", above(3), fusion.map_or(leaf, |(whole, _)| whole)),
            (Some(("w13", _)), None, _) => format!("{}.gate_up_proj.weight", above(2)),
            (Some((whole, _)), None, _) => format!("{}.{whole}.weight", above(2)),
            (None, None, _) => own.clone(),
        };
        let format = if split_expert(&spec.name).is_some() { experts } else { format };
        let format = slices[0].iter().map(|member| format_for(member, format)).min().unwrap_or(format);
        let tensors = tensors(name, &slices, stack.is_some(), format, is_native);
        units.push(Unit { slices, format, tensors });
    }
    units
}

/// The format that a checkpoint in `format` gives to one weight.
fn format_for(spec: &WeightSpec, format: WeightFormat) -> WeightFormat {
    let is_unquantized = UNQUANTIZED.iter().any(|ending| spec.name.ends_with(ending));
    match (spec.role, format) {
        (Role::ExpertIds(_), _) => WeightFormat::Plain(DType::I64),
        (Role::Wide, _) => WeightFormat::Plain(DType::F32),
        (_, WeightFormat::Plain(_)) => format,
        (Role::Table, WeightFormat::Fp8(_)) => WeightFormat::MXFP8,
        (Role::Matrix, _) if is_unquantized => WeightFormat::BF16,
        (Role::Matrix, _) if !is_fp4(format) || spec.name.contains(".ffn.") => format,
        _ => WeightFormat::BF16,
    }
}

fn tensors(
    name: String,
    slices: &[Vec<&WeightSpec>],
    is_stacked: bool,
    format: WeightFormat,
    is_native: bool,
) -> Vec<Planned> {
    let members = &slices[0];
    let rows: usize = members.iter().map(|member| rows_and_columns(&member.shape).0).sum();
    let columns = rows_and_columns(&members[0].shape).1;
    let tensor = |name: String, part, dtype, shape: &[usize]| {
        let shape = is_stacked.then_some(slices.len()).into_iter().chain(shape.iter().copied()).collect();
        Planned { name, part, dtype, shape }
    };
    let prefix = name.strip_suffix("weight").map_or(format!("{name}_"), str::to_owned);
    let scale_name =
        if is_native && !is_stacked { format!("{prefix}scale") } else { format!("{name}_scale_inv") };
    let grid =
        block(format).map_or([0, 0], |[height, width]| [rows.div_ceil(height), columns.div_ceil(width)]);
    let codes = |dtype| {
        tensor(
            name.clone(),
            Part::Values,
            dtype,
            &[rows, if is_fp4(format) { columns.div_ceil(2) } else { columns }],
        )
    };
    match format {
        WeightFormat::Plain(dtype) if members[0].shape.len() == 1 => {
            vec![tensor(name, Part::Values, dtype, &[columns])]
        }
        WeightFormat::Plain(dtype) => vec![tensor(name, Part::Values, dtype, &[rows, columns])],
        WeightFormat::Integer(_) | WeightFormat::Blocks(_) => Vec::new(),
        WeightFormat::Fp8(Fp8 { power_of_two, .. }) => {
            let dtype = if power_of_two && is_native { DType::F8E8M0 } else { DType::F32 };
            vec![codes(DType::F8E4M3), tensor(scale_name, Part::Scales, dtype, &grid)]
        }
        WeightFormat::Mxfp4 => vec![codes(DType::I8), tensor(scale_name, Part::Scales, DType::F8E8M0, &grid)],
        WeightFormat::Nvfp4(Nvfp4 { activations, .. }) => {
            let mut tensors = vec![
                codes(DType::U8),
                tensor(format!("{prefix}weight_scale"), Part::Scales, DType::F8E4M3, &grid),
                tensor(format!("{prefix}weight_scale_2"), Part::GlobalFactor, DType::F32, &[]),
            ];
            if activations {
                tensors.push(tensor(format!("{prefix}input_scale"), Part::InputScale, DType::F32, &[]));
            }
            tensors
        }
    }
}
