//! Instructions that work on one thread's registers.

use dsconform_emulator::Options;
use proptest::prelude::*;

use crate::Program;

/// The value that `code` leaves in the first of `%d0`, `%r0`, `%h0` and `%p0` that it names.
fn evaluate(code: &str) -> u64 {
    let stores = [
        ("%d0", ""),
        ("%r0", "cvt.u64.u32 %d0, %r0;"),
        ("%h0", "cvt.u64.u16 %d0, %h0;"),
        ("%p0", "selp.u64 %d0, 1, 0, %p0;"),
    ];
    let (_, widen) = stores.iter().find(|(register, _)| code.contains(register)).unwrap();
    let (words, _) =
        Program::hopper(1, &format!("{code}; {widen} st.global.u64 [%out], %d0;")).run().unwrap();
    u64::from(words[1]) << 32 | u64::from(words[0])
}

#[track_caller]
fn assert_all(cases: &[(&str, u64)]) {
    let wrong = cases.iter().filter(|(code, expected)| evaluate(code) != *expected);
    let wrong: Vec<_> =
        wrong.map(|(code, expected)| format!("{code}: {:#x}, not {expected:#x}", evaluate(code))).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn integers() {
    assert_all(&[
        ("add.s32 %r0, -1, 3", 2),
        ("add.sat.s32 %r0, 0x7fffffff, 3", 0x7fff_ffff),
        ("sub.s64 %d0, 0x100000000, 1", 0xffff_ffff),
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0", 6),
        ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 1", 3),
        ("mad.lo.cc.u32 %r1, -1, 1, 1; madc.hi.u32 %r0, -1, 4, 10", 14),
        ("mul.hi.s32 %r0, -2, 0x40000000", 0xffff_ffff),
        ("mul.hi.u64 %d0, -1, -1", u64::MAX - 1),
        ("mul.wide.s16 %r0, -2, 3", 0xffff_fffa),
        ("mad.wide.s32 %d0, -2, 3, 7", 1),
        ("mul24.lo.u32 %r0, 0x1000002, 3", 6),
        ("div.s32 %r0, -7, 2", 0xffff_fffd),
        ("rem.s16 %h0, -7, 2", 0xffff),
        ("div.u32 %r0, 7, 0", 0xffff_ffff),
        ("min.s32 %r0, -1, 1", 0xffff_ffff),
        ("max.u32 %r0, -1, 1", 0xffff_ffff),
        ("abs.s16 %h0, -5", 5),
        ("sad.u32 %r0, 3, 10, 1", 8),
        ("dp4a.s32.u32 %r0, 0x01ff0203, 0x01ff0101, 300", 51),
        ("dp2a.hi.u32.u32 %r0, 0x00020003, 0x05040000, 1", 23),
    ]);
}

#[test]
fn bits() {
    assert_all(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 40", 0xffff_ffff),
        ("shr.u16 %h0, -1, 4", 0x0fff),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 5, 9, 40", 9),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8471", 0xff44_7711),
        ("prmt.b32.f4e %r0, 0x33221100, 0x77665544, 1", 0x4433_2211),
        ("popc.b64 %r0, -1", 64),
        ("clz.b32 %r0, 0x100", 23),
        ("brev.b32 %r0, 3", 0xc000_0000),
        ("bfind.s32 %r0, -9", 3),
        ("bfind.shiftamt.u32 %r0, 0", 0xffff_ffff),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, -1", 1),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfi.b32 %r0, 0x12, 0xffff, 4, 4", 0xff2f),
        ("bmsk.wrap.b32 %r0, 1, 2", 6),
        ("szext.clamp.s32 %r0, 0x18, 4", 0xffff_fff8),
        ("mov.b64 {%r1, %r2}, 0x100000002; mov.b64 %d0, {%r2, %r1}", 0x2_0000_0001),
        ("mov.b32 {_, %h1}, 0x12345678; mov.b32 %r0, {0, %h1}", 0x1234_0000),
        ("mov.pred %p1, -1; not.pred %p2, %p1; xor.pred %p0, %p1, %p2", 1),
    ]);
}

#[test]
fn comparisons() {
    assert_all(&[
        ("setp.lt.s32 %p0, -1, 0", 1),
        ("setp.lo.u32 %p0, -1, 0", 0),
        ("setp.ne.f32 %p0, 0f7FC00000, 1.0", 0),
        ("setp.neu.f64 %p0, 0d7FF8000000000000, 1.0", 1),
        ("setp.eq.ftz.f32 %p0, 0f00000001, 0.0", 1),
        ("mov.pred %p2, 0; setp.gt.and.s32 %p1|%p0, 1, 2, !%p2", 1),
        ("setp.gt.f16x2 %p1|%p0, 0x40003c00, 0x3c003c00", 1),
        ("set.lt.f32.s32 %r0, 1, 2", 0x3f80_0000),
        ("set.gt.f16x2.f16x2 %r0, 0x40003c00, 0x3c003c00", 0x3c00_0000),
        ("slct.u32.f32 %r0, 1, 2, -0.5", 2),
        ("testp.subnormal.f32 %p0, 0f00000001", 1),
    ]);
}

#[test]
fn floats() {
    assert_all(&[
        ("add.f32 %r0, 1.0, 0f33800000", 0x3f80_0000),
        ("add.rp.f32 %r0, 1.0, 0f00000001", 0x3f80_0001),
        ("sub.rz.f32 %r0, 1.0, 0f00000001", 0x3f7f_ffff),
        ("sub.rm.f32 %r0, 1.0, 1.0", 0x8000_0000),
        ("mul.rz.f32 %r0, 0f7F000000, 4.0", 0x7f7f_ffff),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", 0x8000_0000),
        ("mul.sat.f32 %r0, 0f7F800000, 0.0", 0),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000", 0x7fff_ffff),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("add.rp.f64 %d0, 1.0, 1e-300", 0x3ff0_0000_0000_0001),
        ("div.rp.f64 %d0, 1.0, 3.0", 0x3fd5_5555_5555_5556),
        ("div.rz.f32 %r0, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("sqrt.rp.f32 %r0, 2.0", 0x3fb5_04f4),
        ("rsqrt.approx.ftz.f32 %r0, 4.0", 0x3f00_0000),
        ("ex2.approx.ftz.f32 %r0, -130.0", 0),
        ("ex2.approx.f32 %r0, -130.0", 0x0008_0000),
        ("lg2.approx.f32 %r0, 8.0", 0x4040_0000),
        ("max.f32 %r0, 0f7FC00000, -1.0", 0xbf80_0000),
        ("max.NaN.f32 %r0, -1.0, 0f7FC00000", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, -0.0", 0x8000_0000),
        ("copysign.f32 %r0, -1.0, 2.0", 0xc000_0000),
        ("add.f16x2 %r0, 0x7bff3c00, 0x7bff3c00", 0x7c00_4000),
        ("fma.rn.relu.f16 %h0, 0xbc00, 0x4000, 0x3c00", 0),
        // The product is a tie, which the tiny addend breaks.
        ("fma.rn.bf16 %h0, 0x3f88, 0x3f88, 0x0001", 0x3f91),
        ("neg.bf16x2 %r0, 0x3f80bf80", 0xbf80_3f80),
    ]);
}

#[test]
fn conversions() {
    assert_all(&[
        ("cvt.s64.s32 %d0, -2", u64::MAX - 1),
        ("cvt.s8.s32 %r0, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, -4", 0),
        ("cvt.pack.sat.s16.s32 %r0, 70000, -2", 0x7fff_fffe),
        ("cvt.rz.f32.u64 %r0, -1", 0x5f7f_ffff),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rzi.u32.f32 %r0, 1e20", 0xffff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rmi.f32.f32 %r0, -0.5", 0xbf80_0000),
        ("cvt.sat.f32.f32 %r0, 7.0", 0x3f80_0000),
        ("cvt.rn.f16.f32 %h0, 65520.0", 0x7c00),
        ("cvt.rz.f16.f32 %h0, 1e9", 0x7bff),
        ("cvt.rn.bf16x2.f32 %r0, 1.0, -2.0", 0x3f80_c000),
        ("cvt.f32.f16 %r0, 0x0001", 0x3380_0000),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3f80_2000),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -1.0", 0x7eb8),
        ("cvt.rn.satfinite.e5m2x2.f16x2 %h0, 0x7c003c00", 0x7b3c),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0x7f38", 0x7fff_3c00),
    ]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// With integer operands, the exact result is an integer too.
    #[test]
    fn directed_rounding_brackets_the_exact_result(a in -1i64 << 50..1 << 50, b in 0i64..1 << 50, c: i32) {
        let exact = i128::from(a) * i128::from(b) + i128::from(c);
        let [down, up] = ["rm", "rp"].map(|mode| f64::from_bits(evaluate(&format!("fma.{mode}.f64 %d0, {a}, {b}, {c}"))));
        prop_assert!((down as i128..=up as i128).contains(&exact));
        prop_assert_eq!(up, if down as i128 == exact { down } else { down.next_up() });
    }
}

#[test]
fn perturbed_approximations_stay_within_their_bounds() {
    type Exact = fn(f64) -> f64;
    let cases: [(&str, Exact, f64); 5] = [
        ("ex2.approx.ftz.f32 %r0, %r1", f64::exp2, -22.0),
        ("rcp.approx.f32 %r0, %r1", f64::recip, -23.0),
        ("rsqrt.approx.f32 %r0, %r1", |x| x.sqrt().recip(), -22.9),
        ("tanh.approx.f32 %r0, %r1", f64::tanh, -11.0),
        ("div.full.f32 %r0, %r1, 3.0", |x| x / 3.0, -22.0),
    ];
    for (code, exact, exponent) in cases {
        // The threads `t` and `t + 512` have the same input.
        let body = format!(
            "and.b32 %r1, %t, 511; cvt.rn.f32.u32 %r1, %r1; fma.rn.f32 %r1, %r1, 0.015625, 0.25; {code};
            st.global.u32 [%mine], %r0;"
        );
        let run = |perturb_approximations, seed| {
            let options = Options { perturb_approximations, seed, ..Options::default() };
            Program { options, ..Program::new(1024, &body) }.run().unwrap().0
        };
        let quiet = run(false, 0);
        let noisy = run(true, 0);
        assert!(noisy != quiet && noisy != run(true, 1) && noisy[..512] == noisy[512..], "{code}");
        for thread in 0..512 {
            let exact = exact(thread as f64 / 64.0 + 0.25);
            assert_eq!(f32::from_bits(quiet[thread]), exact as f32, "{code}");
            let error = f64::from(f32::from_bits(noisy[thread])) / exact - 1.0;
            assert!(error.abs() <= f64::exp2(exponent), "{code} errs by {error}");
        }
    }
}

#[test]
fn approximations_are_exact_where_only_the_exponent_takes_part() {
    // `%r1` is an integer k, `%r2` is 2^k, and `%r3` is 2^k times 448.
    let inputs = "sub.s32 %r1, %t, 32; mad.lo.s32 %r2, %r1, 0x800000, 0x3f800000; cvt.rn.f32.s32 %r1, %r1;
        mul.f32 %r3, %r2, 448.0;";
    type Exact = fn(f32, f32) -> f32;
    let cases: [(&str, Exact); 8] = [
        ("ex2.approx.f32 %r0, %r1", |_, power| power),
        ("lg2.approx.ftz.f32 %r0, %r2", |k, _| k),
        ("rcp.approx.f32 %r0, %r2", |_, power| 1.0 / power),
        ("mul.f32 %r4, %r2, %r2; sqrt.approx.f32 %r0, %r4", |_, power| power),
        ("mul.f32 %r4, %r2, %r2; rsqrt.approx.f32 %r0, %r4", |_, power| 1.0 / power),
        ("div.full.f32 %r0, 0.3, %r2", |_, power| 0.3 / power),
        ("div.approx.f32 %r0, %r1, %r2", |k, power| k / power),
        ("div.full.f32 %r0, %r3, 448.0", |_, power| power),
    ];
    for (code, exact) in cases {
        let options = Options { perturb_approximations: true, ..Options::default() };
        let body = format!("{inputs} {code}; st.global.u32 [%mine], %r0;");
        let results = Program { options, ..Program::new(64, &body) }.run().unwrap().0;
        for (k, &bits) in (-32..32).zip(&results) {
            assert_eq!(f32::from_bits(bits), exact(k as f32, 2f32.powi(k)), "{code} at {k}");
        }
    }
}
