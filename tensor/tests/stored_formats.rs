//! Quantised weights and cache pages, against bytes worked out by hand.

use dsconform_tensor::{Fp8Cache, QuantizedMatrix, Quantizer, ScaleRule};

#[test]
fn an_edge_block_has_a_scale_of_its_own() {
    let values = [448.0, 1.0, 896.0, 2.0, -4.0, 3.5, 56.0, 0.0, -1792.0];
    let matrix = QuantizedMatrix::new(&values, 3, Quantizer::fp8(2, ScaleRule::Quotient), 2);
    assert_eq!((matrix.scales.shape(), matrix.scales.to_f64()), (&[2, 2][..], vec![1.0, 2.0, 0.125, 4.0]));
    assert_eq!(matrix.bytes, [0x7e, 0x38, 0x7e, 0x40, 0xc8, 0x3e, 0x7e, 0x00, 0xfe]);
    assert_eq!(matrix.values(), values);
}

#[test]
fn fp4_puts_the_even_element_in_the_low_nibble() {
    let matrix = QuantizedMatrix::new(&[1.0, -12.0, 5.0, 7.0, 3.0], 5, Quantizer::fp4(), 1);
    assert_eq!((&matrix.bytes, matrix.scales.to_bytes()), (&vec![0xf1, 0x64, 0x03], vec![128]));
    assert_eq!(matrix.values(), [1.0, -12.0, 4.0, 8.0, 3.0]);
}

#[test]
fn scales_have_a_floor_and_round_up() {
    let scale = |rule, amplitude| Quantizer::fp8(128, rule).scale([amplitude]);
    assert_eq!(scale(ScaleRule::Quotient, 0.0), 1e-4 / 448.0);
    assert_eq!([447.0, 449.0].map(|amplitude| scale(ScaleRule::PowerOfTwo, amplitude)), [1.0, 2.0]);
    let differs =
        |amplitude| scale(ScaleRule::Quotient, amplitude) != scale(ScaleRule::Reciprocal, amplitude);
    assert!((1..100).map(f64::from).any(differs));
}

/// Two pages of four tokens. Token 1 of page 1 has `256 · 2^g` in group `g`, and 1 in the rotated channels.
fn pages(layout: Fp8Cache) -> Vec<u8> {
    let mut cache = vec![0; 2 * layout.page_bytes(4)];
    let (plain, rotated) = layout.widths();
    let group = |channel: usize| f64::from(256 << (channel / layout.quantizer().group));
    layout.write(&mut cache, 4, 5, &Vec::from_iter((0..plain).map(group).chain(vec![1.0; rotated])));
    cache
}

#[test]
fn a_v32_entry_takes_656_bytes() {
    let scales = [1f32, 2.0, 4.0, 8.0].map(f32::to_le_bytes).concat();
    let expected = [vec![0; 5 * 656], vec![0x78; 512], scales, [0x80, 0x3f].repeat(64), vec![0; 2 * 656]];
    assert_eq!(pages(Fp8Cache::V32(ScaleRule::PowerOfTwo)), expected.concat());
}

#[test]
fn a_v4_page_keeps_its_scales_at_the_end() {
    let page = 5 * 576; // 4 · 584, padded
    let data = [vec![0; page + 576], vec![0x78; 448], [0x80, 0x3f].repeat(64), vec![0; 2 * 576]];
    let scales = [vec![0; 8], Vec::from_iter(127..134), vec![0; 576 - 15]];
    assert_eq!(pages(Fp8Cache::V4), [data.concat(), scales.concat()].concat());
}
