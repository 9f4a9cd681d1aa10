//! Streams every value once, and looks again only at the tensors whose summary is suspect.

use std::collections::{BTreeMap, HashMap, HashSet};

use dsconform_reference::stage::Owner;
use dsconform_reference::{Role, WeightSpec};
use dsconform_tensor::{DType, FloatFormat};
use rayon::prelude::*;

use super::summary::{Summary, granule};
use super::zeros;
use crate::error::{CheckpointError, Result};
use crate::findings::Collector;
use crate::layout::Layout;
use crate::module::Extent;
use crate::names::Part;
use crate::progress::{MEGA, Meter, Progress};
use crate::store::Located;
use crate::stored::StoredWeight;

/// The most that one thread reads of a tensor before it takes new work.
const PIECE_BYTES: u64 = 64 << 20;

/// A tensor, its part, and the type of its elements or of its blocks' scales.
type Scanned<'a> = (Located<'a>, Part, DType);

pub(super) fn scan(
    layout: &Layout,
    extent: Extent,
    weights: &[StoredWeight],
    found: &mut Collector,
    progress: Progress,
) -> Result<()> {
    let to_scan = |&(part, id): &(Part, usize)| {
        let tensor = layout.store.locate(id).ok()?;
        let dtype = if part == Part::Scales { tensor.scale_type() } else { tensor.entry.dtype };
        Some((tensor, part, tensor.entry.blocks.map_or(dtype, |blocks| blocks.scale_type())))
    };
    let mut scanned: Vec<Scanned> =
        layout.groups_in(extent).flat_map(|(_, parts)| parts).filter_map(to_scan).collect();
    scanned.sort_by_key(|(tensor, ..)| (&tensor.shard.file, tensor.entry.bytes.start));
    scanned.dedup_by_key(|(tensor, ..)| (&tensor.shard.file, tensor.name));
    let summaries = summarize(&scanned, progress)?;
    let summaries: HashMap<&str, Summary> =
        scanned.iter().map(|(tensor, ..)| tensor.name).zip(summaries).collect();
    let damaged = zeros::check(layout, weights, &summaries, found)?;
    let is_intact = |tensor: Located| !damaged.contains(tensor.shard.file.as_str());
    // Quantisers may give a matrix of zeros the scale 0.
    let empty = weights.iter().filter(|weight| summaries[weight.values.name].is_all_zero());
    let idle_scales =
        empty.flat_map(|weight| [weight.scales, weight.global.filter(|own| !own.1).map(|own| own.0)]);
    // Quantisers of integers may negate a group's scale, so that its largest value gets the outermost code.
    let is_integer = |parts: &&Vec<(Part, usize)>| {
        let has_words = |&(part, id): &(Part, usize)| {
            part == Part::Values
                && layout.store.locate(id).is_ok_and(|own| matches!(own.entry.dtype, DType::I32 | DType::U32))
        };
        parts.iter().any(has_words)
    };
    let signed_scales = layout.groups_in(extent).map(|(_, parts)| parts).filter(is_integer).flatten();
    let signed_scales: HashSet<&str> =
        signed_scales.map(|&(_, id)| layout.store.tensors[id].0.as_str()).collect();
    let idle_scales: HashSet<&str> = idle_scales.flatten().map(|tensor| tensor.name).collect();
    for &subject @ (tensor, part, dtype) in scanned.iter().filter(|(tensor, ..)| is_intact(*tensor)) {
        let summary = &summaries[tensor.name];
        if dtype.is_float() && !summary.largest().is_finite() {
            report(subject, "tensors with NaN or infinity", "NaN", &f64::is_nan, found)?;
            report(subject, "tensors with NaN or infinity", "infinity", &f64::is_infinite, found)?;
        }
        if part.is_scale() && !signed_scales.contains(tensor.name) {
            check_scales(subject, summary, idle_scales.contains(tensor.name), found)?;
        }
    }
    for weight in weights.iter().filter(|weight| is_intact(weight.values)) {
        check_weight(weight, &summaries, found)?;
    }
    check_cache_scales(layout, extent, found)?;
    if extent.has_remainder() && layout.settings.tied_embeddings {
        check_tied_head(layout, found)?;
    }
    Ok(())
}

/// An engine with an FP8 KV cache divides the latent by `k_scale`. A norm comes right before, so its weight says how
/// large the latent is.
fn check_cache_scales(layout: &Layout, extent: Extent, found: &mut Collector) -> Result<()> {
    let groups =
        layout.groups_in(extent).filter(|(name, _)| name.ends_with("k_scale") || name.ends_with("kv_scale"));
    for (name, _) in BTreeMap::from_iter(groups) {
        let layer = Owner::layer_of(name);
        let norm = layer.map(|layer| layout.named(&format!("layers.{layer}.attn.kv_norm")));
        let (Some(Ok(norm)), Ok(Some(tensor))) = (norm, layout.part(name, Part::CacheScale)) else {
            continue;
        };
        let gains = norm.matrix()?.values();
        let typical = (gains.iter().map(|gain| gain * gain).sum::<f64>() / gains.len() as f64).sqrt();
        // 1 is what an engine takes if there is no scale.
        let is_misfit = |scale: f64| {
            scale > 0.0
                && scale != 1.0
                && !(FloatFormat::E4M3.ulp(0.0)..=FloatFormat::E4M3.largest()).contains(&(typical / scale))
        };
        let what = format!("a scale that takes a typical KV value, {typical:.2e}, out of FP8's range");
        if let Some(error) = find((tensor, Part::CacheScale, tensor.entry.dtype), &what, &is_misfit)? {
            found.problem("bad scales", error);
        }
    }
    Ok(())
}

/// With tied embeddings, some engines load a stored head and others ignore it, so it must equal the embedding.
fn check_tied_head(layout: &Layout, found: &mut Collector) -> Result<()> {
    let Ok(embedding) = layout.named("embed") else { return Ok(()) };
    let spec = WeightSpec { name: "head".to_owned(), ..embedding.spec.clone() };
    let stored =
        layout.place(&spec).map(|_| found.check("missing or malformed tensors", layout.stored(&spec)));
    let Some(head) = stored.transpose()?.flatten().filter(|head| head.format == embedding.format()) else {
        return Ok(());
    };
    if !head.matrix()?.has_bytes_of(&embedding.matrix()?) {
        let cause = "differs from the embedding, though `tie_word_embeddings` is set";
        found.problem("contradictions", head.values.defect(cause));
    }
    Ok(())
}

fn summarize(scanned: &[Scanned], progress: Progress) -> Result<Vec<Summary>> {
    let meter =
        Meter::new(progress, scanned.iter().map(|(tensor, ..)| tensor.entry.byte_count()).sum(), MEGA);
    let summarize = |&(tensor, _, dtype): &Scanned| {
        let size = tensor.entry.byte_count();
        let piece_bytes = PIECE_BYTES - PIECE_BYTES % granule(tensor) as u64;
        let piece = |number: u64| {
            let bytes = number * piece_bytes..size.min((number + 1) * piece_bytes);
            meter.count(bytes.end - bytes.start, Summary::read(tensor, dtype, bytes))
        };
        let pieces = (0..size.div_ceil(piece_bytes)).into_par_iter().map(piece);
        pieces.try_reduce(|| Summary::empty(dtype), |a, b| Ok(a.merge(b)))
    };
    scanned.par_iter().map(summarize).collect()
}

fn report(
    subject: Scanned,
    kind: &'static str,
    what: &str,
    is_bad: &dyn Fn(f64) -> bool,
    found: &mut Collector,
) -> Result<()> {
    find(subject, what, is_bad).map(|error| error.into_iter().for_each(|error| found.problem(kind, error)))
}

/// The checks that apply to any tensor of scales, whether the model uses it or not.
fn check_scales(
    subject @ (tensor, part, dtype): Scanned,
    summary: &Summary,
    may_be_zero: bool,
    found: &mut Collector,
) -> Result<()> {
    if summary.has_negative() {
        report(subject, "bad scales", "a negative scale", &|scale| scale < 0.0, found)?;
    }
    // A zero among other block scales can be correct; `check_weight` tells.
    let is_one_of_many = part == Part::Scales && (!summary.is_all_zero() || dtype == DType::F8E8M0);
    if summary.has_zero() && !is_one_of_many && !may_be_zero && tensor.entry.element_count() > 0 {
        report(subject, "bad scales", "a zero scale", &|scale| scale == 0.0, found)?;
    }
    Ok(())
}

fn check_weight(
    weight: &StoredWeight,
    summaries: &HashMap<&str, Summary>,
    found: &mut Collector,
) -> Result<()> {
    let values = weight.values;
    let summary = summaries[weight.values.name];
    let width = weight.spec.shape[weight.spec.shape.len() - 1];
    match weight.spec.role {
        Role::ExpertIds(experts) => return check_ids(weight, experts, summary, found),
        // Constants such as an initial 0 or 1 fit any format.
        Role::Wide if summary.fits_bfloat16() && !summary.is_constant() => {
            let cause = "is float32, but all its values went through bfloat16";
            found.warn("rounded tensors", values.defect(cause));
        }
        _ => {}
    }

    let reach = weight.format.kind().reach();
    // The summary of a tensor in blocks is that of their scales.
    let of_blocks = if values.entry.blocks.is_some() { summary.largest() } else { 1.0 };
    let mut peak = reach.map_or(summary.largest(), |reach| reach * of_blocks) * weight.global_factor()?.abs();
    if let Some(scales) = weight.scales {
        peak *= summaries[scales.name].largest();
        if summaries[scales.name].has_zero() {
            check_zero_scales(weight, scales, summaries[scales.name], found)?;
        }
    }
    // A normalised row can put all of its norm, √width, into one channel.
    let is_norm = weight.spec.role == Role::Norm;
    let (bound, what) = if is_norm { (peak * (width as f64).sqrt(), "outputs") } else { (peak, "values") };
    if let Some(scales) = weight.scales.filter(|_| peak.is_finite() && peak > FloatFormat::F32.largest()) {
        let cause = format!("gives weights of up to {peak:.3e}, which overflow float32");
        found.problem("bad scales", scales.defect(cause));
    } else if bound.is_finite() && bound > FloatFormat::F16.largest() && weight.spec.role != Role::Wide {
        let cause = format!("risks overflow in fp16: its {what} reach up to {bound:.3e}");
        found.warn("fp16 risks", values.defect(cause));
    }
    Ok(())
}

/// Quantisers give a scale of zero to a block of zeros. Any other block has been erased by it.
fn check_zero_scales(
    weight: &StoredWeight,
    tensor: Located,
    summary: Summary,
    found: &mut Collector,
) -> Result<()> {
    let Some(matrix) = found.check("missing or malformed tensors", weight.matrix())? else { return Ok(()) };
    let dtype = tensor.scale_type();
    // The scale of a nearly dead row underflows in float16.
    let may_have_underflowed = dtype == DType::F16 && !summary.has_zero_run && !summary.is_all_zero();
    match matrix.decoder.erased().filter(|_| !may_have_underflowed) {
        Some(place) => {
            let cause =
                format!("has a zero scale, which erases the block of `{}` at {place:?}", weight.spec.name);
            found.problem("bad scales", tensor.defect(cause));
        }
        None if dtype == DType::F8E8M0 => {}
        None => found.warn(
            "tensors with zero scales",
            tensor.defect("has zero scales, over blocks that hold nothing"),
        ),
    }
    Ok(())
}

fn check_ids(weight: &StoredWeight, experts: usize, summary: Summary, found: &mut Collector) -> Result<()> {
    let tensor = weight.values;
    let matrix = weight.matrix()?;
    let is_bad = |id: f64| !(0.0..experts as f64).contains(&id) || id.fract() != 0.0;
    let what = format!("an expert id out of the range 0..{experts}");
    if let Some(error) = find((tensor, Part::Values, tensor.entry.dtype), &what, &is_bad)? {
        found.problem("bad expert ids", error);
    }
    let mut ids = vec![0.0; matrix.columns];
    let repeats = |&token: &usize| {
        matrix.decode_rows(token, &mut ids);
        (1..ids.len()).any(|slot| ids[..slot].contains(&ids[slot]))
    };
    if let Some(token) = (0..matrix.rows).find(repeats) {
        let cause = format!("sends token {token} to one expert twice");
        if summary.has_zero_run || summary.is_constant() {
            let cause =
                format!("{cause}, and has a long run of equal ids; it may never have been written in full");
            found.problem("bad expert ids", tensor.defect(cause));
        } else {
            found.warn("tables with repeats", tensor.defect(cause));
        }
    }
    Ok(())
}

/// An error that counts the elements that are `what` and locates the first, if there are any.
fn find(
    (tensor, _, dtype): Scanned,
    what: &str,
    is_bad: &dyn Fn(f64) -> bool,
) -> Result<Option<CheckpointError>> {
    let stored = tensor.map_all()?;
    let scales = tensor.entry.blocks.map(|blocks| blocks.scales_of(&stored));
    let bytes = scales.as_deref().unwrap_or(&stored);
    let all = bytes.len() / dtype.size();
    let values = bytes.chunks(dtype.size()).map(|element| dtype.decode(element));
    let mut bad = values.enumerate().filter(|&(_, value)| is_bad(value));
    let Some((mut flat, value)) = bad.next() else { return Ok(None) };
    let mut index = tensor.entry.shape.clone();
    // A scale is placed at an element of its block.
    flat *= index.iter().product::<usize>() / all;
    for extent in index.iter_mut().rev() {
        (*extent, flat) = (flat % *extent, flat / *extent);
    }
    let count = 1 + bad.count();
    let things = if scales.is_some() { "block scales" } else { "elements" };
    let cause = format!("has {what} in {count} of {all} {things}: the first is {value} at {index:?}");
    Ok(Some(tensor.defect(cause)))
}
