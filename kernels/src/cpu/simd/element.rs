//! The activation types, and their conversion a vector at a time.

use bytemuck::{Pod, bytes_of, cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16};
use pulp::Simd;

use super::intrinsics::{Floats, Intrinsics};

/// A stored activation. Slices are one vector long.
pub(in crate::cpu) trait Element: Pod + Send + Sync {
    fn widen<S: Intrinsics>(isa: S, source: &[Self]) -> Floats<S>;

    /// Rounds to nearest even. Overflow gives infinity, and NaN stays NaN.
    fn narrow<S: Intrinsics>(isa: S, lanes: Floats<S>, target: &mut [Self]);
}

impl Element for f32 {
    #[inline(always)]
    fn widen<S: Intrinsics>(_: S, source: &[Self]) -> Floats<S> {
        pod_read_unaligned(cast_slice(source))
    }

    #[inline(always)]
    fn narrow<S: Intrinsics>(_: S, lanes: Floats<S>, target: &mut [Self]) {
        cast_slice_mut(target).copy_from_slice(bytes_of(&lanes));
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<S: Intrinsics>(isa: S, source: &[Self]) -> Floats<S> {
        isa.widen_f16(source)
    }

    #[inline(always)]
    fn narrow<S: Intrinsics>(isa: S, lanes: Floats<S>, target: &mut [Self]) {
        isa.narrow_f16(lanes, target);
    }
}

/// The upper half of a float32.
impl Element for bf16 {
    #[inline(always)]
    fn widen<S: Intrinsics>(isa: S, source: &[Self]) -> Floats<S> {
        let simd = isa.simd();
        cast(simd.wrapping_dyn_shl_u32s(isa.extend_halves(cast_slice(source)), simd.splat_u32s(16)))
    }

    #[inline(always)]
    fn narrow<S: Intrinsics>(isa: S, lanes: Floats<S>, target: &mut [Self]) {
        let simd = isa.simd();
        let bits = cast(lanes);
        let half = simd.splat_u32s(16);
        // Adding just under half a step, and one more to an odd result, carries exactly when rounding goes up.
        let odd = simd.and_u32s(simd.wrapping_dyn_shr_u32s(bits, half), simd.splat_u32s(1));
        let rounded = simd.add_u32s(simd.add_u32s(bits, simd.splat_u32s(0x7fff)), odd);
        // That carry could turn a NaN into infinity or zero.
        let kept =
            simd.select_u32s(simd.equal_f32s(lanes, lanes), rounded, simd.splat_u32s(f32::NAN.to_bits()));
        isa.truncate_words(simd.wrapping_dyn_shr_u32s(kept, half), cast_slice_mut(target));
    }
}
