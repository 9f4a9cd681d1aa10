//! The conversions and the packed arithmetic of newer targets, and the rarer forms of `mma`.

use dsconform_tensor::{FloatFormat, Generator};

use crate::Program;

#[track_caller]
pub fn assert_results(target: &str, cases: &[(&str, u32)]) {
    for &(code, expected) in cases {
        let body = format!(".reg .b8 %b<4>; .reg .b128 %q; {code}; st.global.u32 [%mine], %r0;");
        let result = Program::on(target, 32, &body).run().unwrap().0[0];
        assert_eq!(result, expected, "{code} gives {result:#x}");
    }
}

#[test]
fn fp4_fp6_and_scales_convert_as_the_manual_says() {
    let fp4 = |operands: &str| format!("cvt.rn.satfinite.e2m1x2.f32 %b0, {operands}; cvt.u32.u8 %r0, %b0");
    let half = |code: &str| format!("{code}; cvt.u32.u16 %r0, %h0");
    assert_results(
        "sm_100a",
        &[
            (&fp4("2.5, -0.75"), 0x4a),
            (&fp4("-100.0, 0f7fc00000"), 0xf7),
            ("mov.b32 {%b0, %b1, %b2, %b3}, 0xf1; cvt.rn.f16x2.e2m1x2 %r0, %b0", 0xc600_3800),
            (&half("cvt.rn.satfinite.e2m3x2.f32 %h0, -8.0, 0.125"), 0x3f01),
            (&half("cvt.rn.satfinite.relu.e3m2x2.f32 %h0, -1.0, 0f7fc00000"), 0x001f),
            ("cvt.rn.f16x2.e3m2x2 %r0, 0x1f21", 0x4f00_ac00),
            (&half("cvt.rp.satfinite.ue8m0x2.f32 %h0, 1.0, 1.5"), 0x7f80),
            (&half("cvt.rz.ue8m0x2.f32 %h0, 0.0, 1.5"), 0x007f),
            (&half("cvt.rp.satfinite.ue8m0x2.bf16x2 %h0, 0x7f807fc0"), 0xfeff),
            ("cvt.rn.bf16x2.ue8m0x2 %r0, 0x0080", 0x0040_4000),
            ("cvt.rs.bf16x2.f32 %r0, 0f3f804000, 0fbf804000, 0xbfffc000", 0x3f80_bf81),
            ("cvt.rs.f16x2.f32 %r0, 0f3f801000, 0f3f801000, 0x10000fff", 0x3c01_3c00),
            ("cvt.rs.satfinite.e4m3x4.f32 %r0, {1.0625, 1.0625, 1000.0, 1.0625}, 0x00018000", 0x3938_7e39),
        ],
    );
}

#[test]
fn s2f6_counts_64ths_and_saturates() {
    let narrow =
        |form: &str, operands: &str| format!("cvt.rn.satfinite.{form} %h0, {operands}; cvt.u32.u16 %r0, %h0");
    assert_results(
        "sm_100a",
        &[
            (&narrow("s2f6x2.f32", "1.0, -0.5"), 0x40e0),
            (&narrow("s2f6x2.f32", "0.0234375, 0.0390625"), 0x0202),
            (&narrow("s2f6x2.f32", "2.0, -3.0"), 0x7f80),
            (&narrow("relu.s2f6x2.f32", "-1.0, 0fffc00000"), 0x007f),
            (&narrow("scaled::n2::ue8m0.s2f6x2.f32", "6.0, 0.25, 0x817e"), 0x6020),
            (&narrow("scaled::n2::ue8m0.s2f6x2.bf16x2", "0xbf803f80, 0x80ff"), 0xe07f),
            ("cvt.rn.bf16x2.s2f6x2 %r0, 0x807f", 0xc000_3ffe),
            ("cvt.rn.relu.scaled::n2::ue8m0.bf16x2.s2f6x2 %r0, 0xff01, 0x7f85", 0x0000_3f80),
            ("cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 %r0, 0x8040, 0xfeff", 0xff80_7fff),
            ("cvt.rn.satfinite.scaled::n2::ue8m0.bf16x2.s2f6x2 %r0, 0x8040, 0xfe00", 0xff7f_0040),
        ],
    );
    for (target, form, words) in [("sm_100f", "satfinite.", "sm_100a"), ("sm_120a", "", "`.satfinite`")] {
        let error =
            Program::on(target, 1, &format!("cvt.rn.{form}s2f6x2.f32 %h0, 0.0, 0.0;")).run().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn blackwell_has_more_arithmetic_and_wider_accesses() {
    let pair = |code: &str| {
        format!(
            "mov.b64 %d0, {{1.5, -3.0}}; mov.b64 %d1, {{0.5, 2.0}}; {code}; mov.b64 {{%r1, %r2}}, %d2; fma.rn.f32 %r0, %r1, 100.0, %r2"
        )
    };
    assert_results(
        "sm_100a",
        &[
            (&pair("add.f32x2 %d2, %d0, %d1"), 199f32.to_bits()),
            (&pair("sub.rz.f32x2 %d2, %d0, %d1"), 95f32.to_bits()),
            (&pair("sub.f32x2 %d2, %d0, %d1"), 95f32.to_bits()),
            (&pair("mul.ftz.f32x2 %d2, %d0, %d1"), 69f32.to_bits()),
            (&pair("fma.rn.f32x2 %d2, %d0, %d1, %d0"), 216f32.to_bits()),
            ("max.abs.f32 %r0, 1.0, -3.0, 2.0", 3f32.to_bits()),
            ("fma.rn.f32.bf16 %r0, 0x4000, 0x4040, 1.0", 7f32.to_bits()),
            ("sub.f32.f16 %r0, 0x4000, 0.5", 1.5f32.to_bits()),
            (
                "cvt.rn.f32.u32 %r1, %t; neg.f32 %r1, %r1; redux.sync.max.abs.f32 %r0, %r1, -1",
                31f32.to_bits(),
            ),
            ("ld.global.v8.b32 {%r1, %r2, %r3, %r4, %r5, %r6, %r7, %r0}, [%in+32]", 115),
            ("st.global.v8.b32 [%out+256], {0, 1, 2, 3, 4, 5, 6, 7}; ld.global.u32 %r0, [%out+280]", 6),
            ("ld.global.b128 %q, [%in]; mov.b128 {%d0, %d1}, %q; cvt.u32.u64 %r0, %d1", 102),
            ("st.bulk.weak.shared::cta [tile], 64, 0; ld.shared.u32 %r0, [tile+60]", 0),
        ],
    );
}

#[test]
fn the_rarer_instructions_of_older_cards() {
    let swap = |expected: &str| {
        format!(
            ".reg .b128 %new; st.shared.v2.u64 [tile], {{1, 2}}; bar.sync 0; mov.b128 %q, {expected}; mov.b128 %new, {{3, 4}};
            atom.shared.cas.b128 %q, [tile], %q, %new; bar.sync 0; ld.shared.v4.u32 {{%r1, %r2, %r0, %r3}}, [tile];
            sub.u32 %r1, %r0, %r1; mul.lo.u32 %r0, %r0, %r1"
        )
    };
    let with = |code: &str| {
        format!("mov.b32 %r1, 0x807f0510; mov.b32 %r2, 0x01ff0520; mov.b32 %r3, 0x11223344; {code}")
    };
    assert_results(
        "sm_90",
        &[
            (&with("vsub4.s32.s32.s32.sat %r0, %r1, %r2, %r3"), 0x807f_00f0),
            (&with("vadd4.u32.u32.u32 %r0.b20, %r1, %r2, %r3"), 0x117e_3330),
            (&with("vabsdiff4.u32.u32.u32.add %r0, %r1, %r2, 1"), 1 + 0x7f + 0x80 + 0x10),
            (&with("vset4.u32.u32.eq %r0, %r1, %r2, 0"), 0x0000_0100),
            (&with("vavrg2.u32.u32.u32 %r0, %r1.h01, %r2, 0"), 0x0388_42d0),
            (&with("vmin.s32.s32.s32.add %r0, %r1.b3, %r2.h0, 1000"), 872),
            (&with("vshl.u32.u32.u32.sat.clamp %r0.b1, %r1.b0, %r2.b1, %r3"), 0x1122_ff44),
            ("cvt.pack.sat.s4.s32.b32 %r0, -9, 3, 0xabc", 0xa_bc83),
            ("lop3.or.b32 %r1|%p0, 1, 2, 0, 0xc0, 0; selp.u32 %r0, 5, 6, %p0", 6),
            (&swap("{1, 9}"), 2),
            (&swap("{1, 2}"), 4),
            ("min.relu.s32 %r0, -4, 3", 0),
            ("fma.rn.oob.f16x2 %r0, 0x7ff74000, 0x40004000, 0x3c003c00", 0x0000_4500),
        ],
    );
}

/// Runs `instruction`, which leaves a 16 by 8 result in `%r0` to `%r3`. Each lane has nine words from `%r4` on.
pub fn multiply<W: Fn(usize, usize) -> u32>(
    target: &str,
    threads: usize,
    instruction: &str,
    word: W,
) -> impl Fn(usize, usize) -> u32 + use<W> {
    let loads =
        String::from_iter((0..9).map(|index| format!("ld.global.u32 %r{}, [%d0+{}];", 4 + index, 4 * index)));
    let body = format!(
        "mad.wide.u32 %d0, %t, 36, %in; {loads} {instruction}; mad.wide.u32 %d0, %t, 16, %out;
        st.global.v4.b32 [%d0], {{%r0, %r1, %r2, %r3}};"
    );
    let input = Vec::from_iter((0..threads * 9).map(|index| word(index / 9, index % 9)));
    let (words, _) = Program { input, ..Program::on(target, threads as u32, &body) }.run().unwrap();
    move |row, column| words[4 * (row % 8 * 4 + column / 2) + row / 8 * 2 + column % 2]
}

/// The register `index` of a lane's fragment, as the manual lays out a matrix of `height` lines with such `bits`.
pub fn fragment(
    lane: usize,
    index: usize,
    height: usize,
    bits: usize,
    code: impl Fn(usize, usize) -> u32,
) -> u32 {
    let run = 32 / bits;
    let line = lane / 4 + 8 * (index % (height / 8));
    let first = (index / (height / 8) * 4 + lane % 4) * run;
    (0..run).map(|part| (code(line, first + part) & u32::MAX >> (32 - bits)) << (bits * part)).sum()
}

pub fn random_codes(name: &str, bound: usize) -> impl Fn(usize, usize) -> u32 + Copy {
    let mut random = Generator::new(0, name);
    let codes: [u8; 16 * 256] = std::array::from_fn(|_| random.below(bound) as u8);
    move |line, k| codes[line * 256 + k].into()
}

#[test]
fn mma_multiplies_nibbles_bits_and_padded_floats() {
    type Product = fn(u32, u32) -> f64;
    let cases: [(&str, &str, usize, Product); 3] = [
        ("sm_80", "m16n8k64.row.col.s32.s4.u4.s32", 4, |a, b| f64::from((a as i8) << 4 >> 4) * f64::from(b)),
        ("sm_80", "m16n8k256.row.col.s32.b1.b1.s32.xor.popc", 1, |a, b| (a ^ b).into()),
        ("sm_120a", "m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32", 8, |a, b| {
            FloatFormat::E2M1.decode(a >> 2) * FloatFormat::E3M2.decode(b)
        }),
    ];
    for (target, form, bits, product) in cases {
        let [a, b] = ["a", "b"].map(|name| random_codes(name, 1 << bits.min(6)));
        let code = format!(
            "mma.sync.aligned.{form} {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}}, {{0, 0, 0, 0}}"
        );
        let d = multiply(target, 32, &code, |lane, index| match index {
            ..4 => fragment(lane, index, 16, bits, a),
            _ => fragment(lane, index % 2, 8, bits, b),
        });
        for (row, column) in (0..128).map(|index| (index / 8, index % 8)) {
            let exact: f64 = (0..256 / bits).map(|k| product(a(row, k), b(column, k))).sum();
            let expected = if bits == 8 { (exact as f32).to_bits() } else { exact as i32 as u32 };
            assert_eq!(d(row, column), expected, "{form} at {row}, {column}");
        }
    }
}

#[test]
fn a_sparse_mma_follows_its_metadata() {
    const PATTERNS: [u32; 6] = [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110];
    let [a, b, choice] = [("a", 9), ("b", 9), ("choice", 6)].map(|(name, bound)| random_codes(name, bound));
    let pattern = |row: usize, chunk: usize| PATTERNS[choice(row, chunk) as usize];
    let half = |value: u32| FloatFormat::F16.encode(value.into());
    let code = "mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32
        {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9, %r10, %r11}, {0, 0, 0, 0}, %r12, 1";
    let d = multiply("sm_80", 32, code, |lane, index| match index {
        ..4 => fragment(lane, index, 16, 16, |row, k| half(a(row, k))),
        4..8 => fragment(lane, index - 4, 8, 16, |column, k| half(b(column, k))),
        _ if lane % 4 < 2 => 0,
        _ => (0..8)
            .map(|nibble| pattern(lane / 4 + 8 * (nibble / 4), 4 * (lane % 2) + nibble % 4) << (4 * nibble))
            .sum(),
    });
    for (row, column) in (0..128).map(|index| (index / 8, index % 8)) {
        let place = |kept: usize| 4 * (kept / 2) + (pattern(row, kept / 2) >> (2 * (kept % 2)) & 3) as usize;
        let exact: u32 = (0..16).map(|kept| a(row, kept) * b(column, place(kept))).sum();
        assert_eq!(d(row, column), (exact as f32).to_bits(), "{row}, {column}");
    }
}

#[test]
fn byte_matrices_transpose_and_unpack() {
    // The byte at each offset of `tile` is that offset.
    let fill = "mad.lo.u32 %r1, %t, 0x04040404, 0x03020100; st.shared.u32 [%slot], %r1; add.u32 %r1, %r1, 0x80808080;
        st.shared.u32 [%slot+128], %r1; bar.sync 0; mad.lo.u32 %r9, %t, 16, tile;";
    let run = |code: &str| {
        let body = format!("{fill} {code}; st.global.u32 [%mine], %r0;");
        Program::on("sm_100a", 32, &body).run().unwrap().0[5]
    };
    assert_eq!(run("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r2, %r0}, [%r9]"), 0x7969_5949);
    assert_eq!(run("ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.b4x16_p64 {%r0}, [%r9]"), 0x0103_0102);
    let store =
        "stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r9], {%r1}; bar.sync 0; ld.shared.u32 %r0, [%slot]";
    assert_eq!(run(store), 0xf1e1_d1c1);
}
