//! `fp8/quantize`, `fp8/cache` and `v41/cache`.

use dsconform_tensor::{Fp8Cache, ScaleRule};

use super::*;

/// The channels that share a scale, and the side of a block of weights.
pub(crate) const GROUP: usize = 128;
/// The same where the scales are ue8m0: in MXFP4, and in V4.1.
pub(crate) const MX_GROUP: usize = 32;

/// A valid `fp8/quantize` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantize {
    pub dtype: DType,
    /// The quantisation groups of all tokens together.
    pub groups: usize,
    pub floor: f32,
    pub is_power_of_two: bool,
}

impl Quantize {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let dtype = activation(call, "x")?;
        let [tokens, groups, _] = call.inputs.dims("x")?;
        let shape = [tokens, groups, GROUP];
        contiguous(&call.inputs, "x", dtype, &shape)?;
        contiguous(&call.outputs, "scales", DType::F32, &shape[..2])?;
        contiguous(&call.outputs, "codes", DType::F8E4M3, &shape)?;
        optional(&call.outputs, "rounded", dtype, &shape)?;
        let floor = epsilon(call, "floor")?;
        let is_power_of_two = call.settings.flag("power_of_two")?;
        Ok(Self { dtype, groups: tokens * groups, floor, is_power_of_two })
    }
}

/// The layouts of FP8 KV caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheLayout {
    /// 576 e4m3 values, with one given scale.
    E4m3,
    V32,
    V4,
    /// A page holds its keys of 128 e4m3 values, and then a float32 scale for each.
    Indexer,
}

impl CacheLayout {
    /// The channels of a KV entry.
    pub fn width(self) -> usize {
        match self {
            Self::E4m3 | Self::V32 => 576,
            Self::V4 => 512,
            Self::Indexer => GROUP,
        }
    }

    pub fn page_bytes(self, page_size: usize) -> usize {
        match self {
            Self::E4m3 => page_size * self.width(),
            Self::V32 => Fp8Cache::V32(ScaleRule::Quotient).page_bytes(page_size),
            Self::V4 => Fp8Cache::V4.page_bytes(page_size),
            Self::Indexer => page_size * (GROUP + size_of::<f32>()),
        }
    }
}

/// A valid `fp8/cache` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheWrite {
    pub dtype: DType,
    pub tokens: usize,
    pub layout: CacheLayout,
    pub entries_stride: usize,
    pub page_size: usize,
    pub first_page: usize,
    pub is_power_of_two: bool,
    /// The one scale of [`CacheLayout::E4m3`].
    pub scale: f32,
}

impl CacheWrite {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        use CacheLayout::{E4m3, Indexer, V4, V32};
        let layout =
            parse_option(call, "layout", &[("e4m3", E4m3), ("v3.2", V32), ("v4", V4), ("indexer", Indexer)])?;
        let dtype = activation(call, "entries")?;
        let [tokens, _] = call.inputs.dims("entries")?;
        let page_size = check_written_cache(call, tokens, |page_size| layout.page_bytes(page_size))?;
        let scale = finite_or(call, "k_scale", 1.0)?;
        ensure!(scale > 0.0, "`k_scale` is {scale}, but must be positive");
        Ok(Self {
            dtype,
            tokens,
            layout,
            entries_stride: strided(&call.inputs, "entries", dtype, &[tokens, layout.width()])?,
            page_size,
            first_page: first_page(call)?,
            is_power_of_two: layout == V4 || call.settings.flag("power_of_two")?,
            scale,
        })
    }
}

/// Checks the output `cache` and the `slots` that `tokens` tokens write, and returns the page size.
fn check_written_cache(
    call: &Call,
    tokens: usize,
    page_bytes: impl Fn(usize) -> usize,
) -> Result<usize, CallError> {
    let [pages, _] = call.outputs.dims("cache")?;
    let page_size = call.settings.count("page_size")?;
    check_page_size(page_size)?;
    let page_bytes = page_bytes(page_size);
    ensure!(
        page_bytes.is_multiple_of(ALIGNMENT),
        "a page has {page_bytes} bytes, not a multiple of {ALIGNMENT}"
    );
    contiguous(&call.outputs, "cache", DType::U8, &[pages, page_bytes])?;
    check_slots(call, tokens, held_slots(call, pages, page_size)?)?;
    Ok(page_size)
}

/// The layout of one of V4.1's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct V41Layout {
    pub name: &'static str,
    /// The channels of a row.
    pub width: usize,
    /// The bytes of its codes and scales.
    pub row_bytes: usize,
}

impl V41Layout {
    pub const FP8: Self = Self { name: "fp8", width: 512, row_bytes: 528 };
    pub const FP4: Self = Self { name: "fp4", width: 512, row_bytes: 288 };
    pub const INDEXER: Self = Self { name: "indexer", width: 128, row_bytes: 68 };
}

/// A valid `v41/cache` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct V41CacheWrite {
    pub dtype: DType,
    pub tokens: usize,
    pub layout: V41Layout,
    pub entries_stride: usize,
    pub page_size: usize,
    pub first_page: usize,
}

impl V41CacheWrite {
    pub fn check(call: &Call) -> Result<Self, CallError> {
        let layouts = [V41Layout::FP8, V41Layout::FP4, V41Layout::INDEXER].map(|own| (own.name, own));
        let layout = parse_option(call, "layout", &layouts)?;
        let dtype = activation(call, "entries")?;
        let [tokens, _] = call.inputs.dims("entries")?;
        Ok(Self {
            dtype,
            tokens,
            layout,
            entries_stride: strided(&call.inputs, "entries", dtype, &[tokens, layout.width])?,
            page_size: check_written_cache(call, tokens, |page_size| page_size * layout.row_bytes)?,
            first_page: first_page(call)?,
        })
    }
}
