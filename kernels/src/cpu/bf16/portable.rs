//! A unit in plain Rust. It is never the fastest, but lets any machine test the kernels that the others run.

use std::sync::LazyLock;

use dsconform_tensor::DType;
use half::bf16;

use super::{Bf16Unit, Matrix, Pair, Product, Upcoming, WIDENED_RUN};

/// The value of each e4m3 code.
pub(super) static E4M3: LazyLock<[bf16; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| bf16::from_f64(DType::F8E4M3.decode(&[code as u8]))));

pub(in crate::cpu) struct Portable;

impl Bf16Unit for Portable {
    fn name(&self) -> &'static str {
        "portable BF16"
    }

    fn multiply(&self, product: Product, _: &mut Upcoming) {
        product.assert_in_bounds();
        let Product { rows, columns, pairs, a, b, c, adds } = product;
        let widen = |pair: Pair| pair.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16));
        for (a_row, sums) in a.values.chunks(a.stride).zip(c.values.chunks_mut(c.stride)).take(rows) {
            let sums = &mut sums[..columns];
            if !adds {
                sums.fill(0.0);
            }
            for (&left, b_row) in a_row[..pairs].iter().zip(b.values.chunks(b.stride)) {
                let left = widen(left);
                for (sum, right) in sums.iter_mut().zip(b_row.iter().map(|&pair| widen(pair))) {
                    // The order of `vdpbf16ps`.
                    *sum = *sum + left[1] * right[1] + left[0] * right[0];
                }
            }
        }
    }

    fn widen_e4m3(&self, [rows, width]: [usize; 2], codes: Matrix<&[u8]>, target: Matrix<&mut [Pair]>) {
        let table = &*E4M3;
        for row in 0..rows {
            let target = target.values[row * target.stride..].as_flattened_mut();
            for (value, &code) in target.iter_mut().zip(&codes.values[row * codes.stride..][..width]) {
                *value = table[usize::from(code)];
            }
            target[width..width.next_multiple_of(WIDENED_RUN)].fill(bf16::ZERO);
        }
    }
}
