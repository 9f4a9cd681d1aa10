//! The rotation of a layer, from any of its spellings.

use std::ops::RangeInclusive;

use dsconform_reference::Family;
use dsconform_reference::blocks::mla::QueryGrowth;
use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};

use super::dialect::{Dialect, same};
use super::keys::{Keys, LENGTH, WIDTH};
use super::values::{Flag, OneOf, excerpt};
use super::{Result, require};

const THETA: RangeInclusive<f64> = 2.0..=1e15;
const FACTOR: RangeInclusive<f64> = 1e-3..=1e9;
const BETA: RangeInclusive<f64> = 0.0..=1e9;
const MSCALE: RangeInclusive<f64> = 0.0..=100.0;
const SHARE: RangeInclusive<f64> = 0.0..=1.0;

/// Whether each type of scaling is YaRN. transformers 5 always writes the section, with `default` for none.
const IS_YARN: OneOf<bool> = OneOf(&[("default", false), ("yarn", true), ("deepseek_yarn", true)]);

/// The rotation of V1 to V3.2.
pub(super) fn rotary(keys: Keys, width: usize, layout: Layout) -> Result<Rotary> {
    let section = section(keys)?;
    paired(Rotary { width, theta: theta(keys, section, "rope_theta")?, layout, yarn: yarn(keys, section)? })
}

/// The rotation of a V4 layer. Compressed layers take YaRN's frequencies alone, and the others no YaRN.
pub(super) fn compressed_rotary(keys: Keys, width: usize, compresses: bool) -> Result<Rotary> {
    let (part, key) = if compresses { ("compress", "compress_rope_theta") } else { ("main", "rope_theta") };
    let shared = section(keys)?;
    let own = shared.map(|shared| shared.section(part, "rope.")).transpose()?.flatten();
    let repeated = keys.section("compress_rope_parameters", "rope.")?.filter(|_| compresses);
    let repeated = repeated.map(|section| Ok((theta(keys, Some(section), key)?, yarn(keys, Some(section))?)));
    let (theta, yarn) = match own {
        Some(_) => (theta(keys, own, key)?, yarn(keys, own)?),
        None if compresses => (keys.need(key, THETA)?, yarn(keys, shared)?),
        None => (theta(keys, shared, key)?, None),
    };
    if repeated.transpose()?.is_some_and(|repeated| repeated != (theta, yarn)) {
        keys.remarks
            .problem("`compress_rope_parameters` disagrees with the other rotary settings, which are used");
    }
    let unscaled =
        |yarn| Yarn { mscale: 1.0, mscale_all_dim: 0.0, amplitude: Some(1.0), scales_softmax: false, ..yarn };
    if let Some(scaling) = own.or(shared)
        && scaling.or("attention_factor", MSCALE, 1.0)? != 1.0
    {
        keys.remarks.problem("`attention_factor` is not 1, but V4 has no amplitude; it is ignored");
    }
    paired(Rotary { width, theta, layout: Layout::Interleaved, yarn: yarn.map(unscaled) })
}

/// V4's `partial_rotary_factor`.
pub(super) fn rotated_share(keys: Keys) -> Result<Option<f64>> {
    let main = section(keys)?.map(|section| section.section("main", "rope.")).transpose()?.flatten();
    let nested = main.map(|main| main.get("partial_rotary_factor", SHARE)).transpose()?.flatten();
    Ok(nested.or(keys.get("partial_rotary_factor", SHARE)?))
}

/// Llama-4 scaling, in Mistral's and vLLM's spelling or in that of transformers.
pub(super) fn query_growth(keys: Keys) -> Result<Option<QueryGrowth>> {
    let (section, key) = match keys.section("llama_4_scaling", "llama_4_scaling.")? {
        Some(own) => (Some(own), "beta"),
        None => {
            let key = "llama_4_scaling_beta";
            (section(keys)?.filter(|rope| rope.object.get(key).is_some_and(|beta| !beta.is_null())), key)
        }
    };
    let Some(section) = section else { return Ok(None) };
    let beta = section.need(key, MSCALE)?;
    Ok(Some(QueryGrowth { beta, length: section.need("original_max_position_embeddings", LENGTH)? }))
}

fn paired(rotary: Rotary) -> Result<Rotary> {
    let width = rotary.width;
    let is_paired = width > 0 && width.is_multiple_of(2);
    require!(is_paired, "{width} channels of a head are rotated, which are not whole pairs");
    Ok(rotary)
}

/// `rope_parameters` or the older `rope_scaling`. A config with both must say the same in each.
fn section(keys: Keys<'_>) -> Result<Option<Keys<'_>>> {
    let new = keys.section("rope_parameters", "rope.")?;
    let old = keys.section("rope_scaling", "rope.")?;
    let Some((new, old)) = new.zip(old) else { return Ok(new.or(old)) };
    let agrees =
        |(key, value): (&String, _)| key == "type" || new.object.get(key).is_some_and(|new| same(new, value));
    require!(
        new.object.contains_key("compress")
            || (is_yarn(new)? == is_yarn(old)? && old.object.iter().all(agrees)),
        "`rope_parameters` and `rope_scaling` disagree, and engines differ in which they read; remove one"
    );
    Ok(Some(new))
}

fn theta(keys: Keys, section: Option<Keys>, key: &str) -> Result<f64> {
    let Some(nested) = section.map(|section| section.get("rope_theta", THETA)).transpose()?.flatten() else {
        return if key == "rope_theta" { keys.assume(key, THETA, 10_000.0) } else { keys.need(key, THETA) };
    };
    if let Some(outer) = keys.object.get(key).filter(|outer| !outer.is_null()) {
        let agrees = same(outer, &nested.into());
        require!(agrees, "`{key}` is {}, but {nested} in the rotary section", excerpt(outer));
    }
    Ok(nested)
}

fn is_yarn(section: Keys) -> Result<bool> {
    let new = section.get("rope_type", IS_YARN)?;
    let old = section.get("type", IS_YARN)?;
    require!(new.zip(old).is_none_or(|(new, old)| new == old), "the rotary `rope_type` and `type` disagree");
    let has_factor = section.object.contains_key("factor");
    require!(new.or(old).is_some() || !has_factor, "the rotary section has a `factor` but no `type`");
    Ok(new.or(old).unwrap_or(false))
}

fn yarn(keys: Keys, section: Option<Keys>) -> Result<Option<Yarn>> {
    match (section, keys.dialect()) {
        (Some(section), _) => is_yarn(section)?.then(|| hub_yarn(section)).transpose(),
        (None, Dialect::Hub) => Ok(None),
        (None, Dialect::Native) => native_yarn(keys),
        (None, Dialect::Mistral) => keys.section("yarn", "yarn.")?.map(mistral_yarn).transpose(),
    }
}

fn hub_yarn(section: Keys) -> Result<Yarn> {
    require!(section.or("truncate", Flag, true)?, "YaRN with `truncate` false is not supported");
    let mscale = section.get("mscale", MSCALE)?;
    let all_dim = section.get("mscale_all_dim", MSCALE)?;
    let mut yarn = Yarn {
        factor: section.need("factor", FACTOR)?,
        original_length: section.need("original_max_position_embeddings", LENGTH)?,
        beta_fast: section.or("beta_fast", BETA, 32.0)?,
        beta_slow: section.or("beta_slow", BETA, 1.0)?,
        mscale: mscale.unwrap_or(1.0),
        mscale_all_dim: all_dim.unwrap_or(0.0),
        amplitude: section.get("attention_factor", MSCALE)?,
        scales_softmax: section.or("apply_yarn_scaling", Flag, true)?,
    };
    require!(
        yarn.beta_fast > 0.0 && yarn.beta_slow > 0.0,
        "YaRN's `beta_fast` and `beta_slow` must be above 0, and xLLM takes a missing one for 0"
    );
    if section.profile.is_some_and(|profile| profile.unit_factor_unscales) && yarn.amplitude == Some(1.0) {
        yarn.scales_softmax = false;
    }
    let has_both = mscale.is_some() && yarn.mscale != 0.0 && yarn.mscale_all_dim != 0.0;
    if !has_both && yarn.amplitude.is_none() && (yarn.mscale, yarn.mscale_all_dim) != (1.0, 0.0) {
        section.remarks.note("YaRN has only one of its two mscales; transformers takes another amplitude");
        yarn.amplitude = section.profile.filter(|profile| profile.needs_both_mscales).map(|_| yarn.gain(1.0));
    }
    Ok(yarn)
}

/// DeepSeek's code has YaRN on by default, with one `mscale` for both of the hub's.
fn native_yarn(keys: Keys) -> Result<Option<Yarn>> {
    let is_v4 = matches!(keys.family(), Family::V4 | Family::V41);
    let lengths = 0..=*LENGTH.end();
    let original_length = if is_v4 {
        keys.need("original_seq_len", lengths)?
    } else {
        keys.assume("original_seq_len", lengths, 4096)?
    };
    if original_length == 0 {
        return Ok(None);
    }
    if !is_v4 && keys.get("max_seq_len", LENGTH)?.is_some_and(|longest| longest <= original_length) {
        keys.remarks.problem(
            "`max_seq_len` is within `original_seq_len`, which turns YaRN off in DeepSeek's code and here, \
             although the published weights were trained with it",
        );
        return Ok(None);
    }
    let mscale = match (keys.get("mscale", MSCALE)?, keys.family()) {
        (Some(mscale), _) => mscale,
        // The config that DeepSeek publishes for V2 leaves it out by mistake.
        (None, Family::V2) if keys.get("hidden_size", WIDTH)? == Some(5120) => {
            keys.remarks.problem(
                "`mscale` is missing: V2 was trained with 0.707, which is used here, but DeepSeek's code takes 1 \
                 and so a softmax scale 18% larger",
            );
            0.707
        }
        (None, Family::V4 | Family::V41) => 1.0,
        (None, _) => keys.assume("mscale", MSCALE, 1.0)?,
    };
    Ok(Some(Yarn {
        factor: keys.assume("rope_factor", FACTOR, 40.0)?,
        original_length,
        beta_fast: keys.or("beta_fast", FACTOR, 32.0)?,
        beta_slow: keys.or("beta_slow", FACTOR, 1.0)?,
        mscale,
        mscale_all_dim: mscale,
        amplitude: None,
        scales_softmax: true,
    }))
}

fn mistral_yarn(section: Keys) -> Result<Yarn> {
    Ok(Yarn {
        factor: section.need("factor", FACTOR)?,
        original_length: section.need("original_max_position_embeddings", LENGTH)?,
        beta_fast: section.or("beta", FACTOR, 32.0)?,
        beta_slow: section.or("alpha", FACTOR, 1.0)?,
        mscale: 1.0,
        mscale_all_dim: 1.0,
        amplitude: None,
        scales_softmax: section.or("apply_scale", Flag, true)?,
    })
}
