//! AMX, whose `tdpbf16ps` multiplies two tiles of 16 × 16 pairs.

#![allow(unsafe_code, reason = "Rust has no stable intrinsics for AMX")]

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::avx512::{LINE_BYTES, has_byte_permutes, prefetch, widen_e4m3};
use super::{Bf16Unit, Matrix, Pair, Product, TILE, Upcoming};

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// All eight tiles at their largest. Tiles 0 to 3 hold 2 × 2 tiles of C, 4 and 5 hold A's, and 6 and 7 B's.
static WHOLE_TILES: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

pub(in crate::cpu) struct Amx(());

impl Amx {
    pub fn detect() -> Option<&'static Self> {
        /// AMX-BF16 and AMX-TILE, in EDX of leaf 7.
        const FEATURES: u32 = 1 << 22 | 1 << 24;
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
            has_byte_permutes() && __cpuid_count(7, 0).edx & FEATURES == FEATURES && request_tiles()
        });
        IS_USABLE.then_some(&Self(()))
    }
}

/// Linux gives a process the tiles only if it asks, since they enlarge every signal frame.
fn request_tiles() -> bool {
    const ARCH_PRCTL: i64 = 158;
    const ARCH_REQ_XCOMP_PERM: i64 = 0x1023;
    const XFEATURE_XTILEDATA: i64 = 18;
    let status: i64;
    // SAFETY: the call touches no memory, and `syscall` overwrites only these registers.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => status,
            in("rdi") ARCH_REQ_XCOMP_PERM,
            in("rsi") XFEATURE_XTILEDATA,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    status == 0
}

impl Bf16Unit for Amx {
    fn name(&self) -> &'static str {
        "AMX"
    }

    fn multiply(&self, mut product: Product, upcoming: &mut Upcoming) {
        product.assert_in_bounds();
        // SAFETY: `detect` found AMX, and each block lies within a product that is in bounds. The tiles are configured
        // and released here, so other users of them on this thread cannot interfere. The compiler never uses them.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &WHOLE_TILES, options(nostack, readonly));
            for column in (0..product.columns).step_by(2 * TILE) {
                for row in (0..product.rows).step_by(2 * TILE) {
                    block(&mut product, row, column, upcoming);
                }
            }
            asm!("tilerelease", options(nostack, nomem));
        }
    }

    fn widen_e4m3(&self, shape: [usize; 2], codes: Matrix<&[u8]>, target: Matrix<&mut [Pair]>) {
        // SAFETY: `detect` found the features.
        unsafe { widen_e4m3(shape, codes, target) }
    }
}

/// Computes 2 × 2 tiles of C, or as many as are left.
///
/// # Safety
///
/// The tiles are configured. The product is in bounds, and has that row and column.
unsafe fn block(product: &mut Product, row: usize, column: usize, upcoming: &mut Upcoming) {
    let (is_tall, is_wide) = (product.rows - row > TILE, product.columns - column > TILE);
    let Product { a, b, ref mut c, pairs, adds, .. } = *product;
    let c = Matrix { values: c.values.as_mut_ptr(), stride: c.stride };
    let [a, b] = [a, b].map(|matrix| Matrix { values: matrix.values.as_ptr(), stride: matrix.stride });
    // SAFETY: every address is that of a whole tile of the product. Pairs and sums both take 4 bytes.
    unsafe {
        let c_tile = |down: usize, across: usize| {
            c.values.add((row + down * TILE) * c.stride + column + across * TILE)
        };
        macro_rules! for_sums {
            ($action:ident) => {
                $action!(0, 0, 0);
                if is_wide {
                    $action!(1, 0, 1);
                }
                if is_tall {
                    $action!(2, 1, 0);
                }
                if is_tall && is_wide {
                    $action!(3, 1, 1);
                }
            };
        }
        macro_rules! start {
            ($tile:literal, $down:literal, $across:literal) => {
                if adds { load::<$tile, _>(c_tile($down, $across), c.stride) } else { zero::<$tile>() }
            };
        }
        macro_rules! add {
            ($tile:literal, $down:literal, $across:literal) => {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const $tile, const 4 + $down, const 6 + $across, options(nostack, nomem))
            };
        }
        macro_rules! finish {
            ($tile:literal, $down:literal, $across:literal) => {
                store::<$tile>(c_tile($down, $across), c.stride)
            };
        }
        for_sums!(start);
        for pair in (0..pairs).step_by(TILE) {
            prefetch(upcoming.take(8 * LINE_BYTES));
            load::<4, _>(a.values.add(row * a.stride + pair), a.stride);
            load::<6, _>(b.values.add(pair * b.stride + column), b.stride);
            if is_wide {
                load::<7, _>(b.values.add(pair * b.stride + column + TILE), b.stride);
            }
            if is_tall {
                load::<5, _>(a.values.add((row + TILE) * a.stride + pair), a.stride);
            }
            for_sums!(add);
        }
        for_sums!(finish);
    }
}

#[inline(always)]
unsafe fn zero<const TILE: u8>() {
    // SAFETY: the caller has configured the tiles.
    unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem)) }
}

#[inline(always)]
unsafe fn load<const TILE: u8, T>(first: *const T, stride: usize) {
    let bytes = stride * size_of::<T>();
    // SAFETY: the caller has configured the tiles, and gives 16 rows of 64 bytes.
    unsafe {
        asm!("tileloadd tmm{}, [{} + {}*1]", const TILE, in(reg) first, in(reg) bytes, options(nostack, readonly))
    }
}

#[inline(always)]
unsafe fn store<const TILE: u8>(first: *mut f32, stride: usize) {
    let bytes = stride * size_of::<f32>();
    // SAFETY: as for `load`.
    unsafe {
        asm!("tilestored [{} + {}*1], tmm{}", in(reg) first, in(reg) bytes, const TILE, options(nostack))
    }
}
