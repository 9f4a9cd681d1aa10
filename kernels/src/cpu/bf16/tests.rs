//! Every unit that this CPU has, against the definitions.

use dsconform_tensor::DType;
use half::bf16;

use super::{Bf16Unit, Matrix, Pair, Product, Upcoming};
use crate::cpu::InstructionSet;

fn units() -> impl Iterator<Item = &'static dyn Bf16Unit> {
    InstructionSet::available()
        .filter_map(InstructionSet::bf16_unit)
        .inspect(|unit| println!("testing {}", unit.name()))
}

/// Small integers, whose sums are exact in any order.
fn pairs(len: usize, seed: usize) -> Vec<Pair> {
    let value = |index: usize| bf16::from_f32(((index * index + seed * index) % 251) as f32 - 125.0);
    (0..len).map(|index| [value(2 * index), value(2 * index + 1)]).collect()
}

#[test]
fn a_product_of_any_tiles_is_exact_and_touches_nothing_else() {
    let shapes = [[16, 16, 16], [32, 32, 32], [48, 16, 64], [16, 48, 16], [48, 80, 48]];
    for unit in units() {
        for ([rows, columns, depth], adds) in
            shapes.into_iter().flat_map(|shape| [(shape, false), (shape, true)])
        {
            let (a_stride, b_stride, c_stride) = (depth + 3, columns + 5, columns + 1);
            let (a, b) = (pairs(rows * a_stride, 7), pairs(depth * b_stride, 11));
            let before: Vec<f32> = (0..(rows + 1) * c_stride).map(|index| index as f32).collect();
            let mut c = before.clone();
            let product = Product {
                rows,
                columns,
                pairs: depth,
                a: Matrix { values: &a, stride: a_stride },
                b: Matrix { values: &b, stride: b_stride },
                c: Matrix { values: &mut c, stride: c_stride },
                adds,
            };
            unit.multiply(product, &mut Upcoming::new(&[&[0; 300], &[], &[0; 5]]));
            for (index, (&got, &old)) in c.iter().zip(&before).enumerate() {
                let (row, column) = (index / c_stride, index % c_stride);
                let term = |k: usize| {
                    a[row * a_stride + k / 2][k % 2].to_f32() * b[k / 2 * b_stride + column][k % 2].to_f32()
                };
                let expected = match row < rows && column < columns {
                    true => (0..2 * depth).map(term).sum::<f32>() + if adds { old } else { 0.0 },
                    false => old,
                };
                assert_eq!(got, expected, "{} at [{row}, {column}] of {rows} × {columns}", unit.name());
            }
        }
    }
}

#[test]
fn every_e4m3_code_is_widened_exactly_and_rows_are_padded_with_zeros() {
    let codes: Vec<u8> = (0..=255).cycle().take(600).collect();
    for unit in units() {
        for width in [16, 64, 208, 256] {
            let mut target = vec![[bf16::ONE; 2]; 2 * 140];
            let source = Matrix { values: &codes[..], stride: 300 };
            unit.widen_e4m3([2, width], source, Matrix { values: &mut target, stride: 140 });
            for (index, got) in target.as_flattened().iter().map(|value| value.to_f64()).enumerate() {
                let expected = match index % 280 {
                    at if at < width => DType::F8E4M3.decode(&codes[index / 280 * 300 + at..][..1]),
                    at if at < width.next_multiple_of(64) => 0.0,
                    _ => 1.0,
                };
                let is_same = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
                assert!(is_same, "{}: {got} at {index} of width {width}", unit.name());
            }
        }
    }
}
