//! Dot products recorded on GPUs by Khattak and Mikaitis (arXiv 2512.07004), run through real instructions.

use std::path::{Path, PathBuf};

use dsconform_emulator::{Card, Options};
use dsconform_tensor::{FloatFormat, TensorFile};

use crate::Program;

const VARIABLE: &str = "DSCONFORM_DOT_PRODUCTS";

/// Gives every row the 32 bytes of `a`, every column those of `b`, and every sum the word after them.
const OPERANDS: &str = "and.b32 %r1, %t, 3; mad.wide.u32 %d0, %r1, 4, %in; ld.global.u32 %r0, [%in+64];
    ld.global.u32 %r4, [%d0]; ld.global.u32 %r5, [%d0+16]; ld.global.u32 %r6, [%d0+32]; ld.global.u32 %r7, [%d0+48];";

/// The K of 32 bytes.
fn depth(name: &str) -> usize {
    match name {
        "tf32" => 8,
        "f16" | "bf16" => 16,
        _ => 32,
    }
}

/// Runs `multiply` on accumulators of the type `sum`, which it is given, and stores the first as an `f32`.
fn accumulating(sum: &str, multiply: impl Fn(&str) -> String) -> String {
    let body = match sum {
        "f16" => format!(
            "cvt.rn.f16x2.f32 %r0, %r0, %r0; {} mov.b32 {{%h0, %h1}}, %r0; cvt.f32.f16 %r0, %h0;",
            multiply("{%r0, %r1}")
        ),
        _ => multiply("{%r0, %r1, %r2, %r3}"),
    };
    format!("{OPERANDS} mov.b32 %r2, 0; mov.b32 %r3, 0; {body} st.global.u32 [%mine], %r0;")
}

fn mma(name: &str, sum: &str) -> Program {
    let body = accumulating(sum, |sums| {
        format!(
            "mma.sync.aligned.m16n8k{}.row.col.{sum}.{name}.{name}.{sum}
                {sums}, {{%r4, %r4, %r5, %r5}}, {{%r6, %r7}}, {sums};",
            depth(name)
        )
    });
    Program::on(if depth(name) == 32 { "sm_89" } else { "sm_80" }, 32, &body)
}

fn wgmma(name: &str, sum: &str) -> Program {
    let transposed = if depth(name) == 16 { ", 0" } else { "" };
    let body = accumulating(sum, |sums| {
        format!(
            "st.shared.u32 [%slot], %r6; st.shared.u32 [%slot+512], %r7; fence.proxy.async; bar.sync 0;
            mov.u64 %d1, tile; shr.u64 %d1, %d1, 4; or.b64 %d1, %d1, 0x200000; wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n8k{}.{sum}.{name}.{name}
                {sums}, {{%r4, %r4, %r5, %r5}}, %d1, 1, 1, 1{transposed};
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
            depth(name)
        )
    });
    Program::hopper(128, &body)
}

/// The bits of `a · b + c`, for operands of `size` bytes.
fn dot(
    program: &Program,
    card: Card,
    (format, size): (FloatFormat, usize),
    [a, b]: [&[f64]; 2],
    c: f64,
) -> u32 {
    let mut input = vec![0; 17];
    for (words, factors) in input.chunks_mut(8).zip([a, b]) {
        for (index, &factor) in factors.iter().enumerate() {
            words[index * size / 4] |= format.encode(factor) << (8 * (index * size % 4));
        }
    }
    input[16] = (c as f32).to_bits();
    let options = Options { card: Some(card), ..Options::default() };
    Program { input, options, ..program.clone() }.run().unwrap().0[0]
}

#[test]
fn fp8_accumulators_keep_thirteen_bits() {
    let sum = |term: f64, addend| {
        f32::from_bits(dot(
            &wgmma("e4m3", "f32"),
            Card::H100,
            (FloatFormat::E4M3, 1),
            [&[term; 32], &[1.0; 32]],
            addend,
        ))
    };
    assert_eq!(sum(1.0, 8192.0), 8224.0);
    assert_eq!(sum(0.5, 8192.0), 8192.0);
    assert_eq!(sum(448.0, 0.0), 14336.0);
}

#[test]
fn fp8_mma_adds_c_last_where_ptxas_widens_it() {
    // 32 products of 2^-12 come to 2^-7. Beside 2^17, an adder of 25 bits would drop each of them.
    let sum = |card, addend: f64| {
        let terms = [2f64.powi(-6); 32];
        f64::from(f32::from_bits(dot(&mma("e4m3", "f32"), card, (FloatFormat::E4M3, 1), [&terms; 2], addend)))
            - addend
    };
    assert_eq!(
        [Card::H100, Card::B200, Card::Rtx5090].map(|card| sum(card, 65536.0)),
        [2f64.powi(-7), 2f64.powi(-7), 0.0]
    );
    assert_eq!([Card::Rtx5090, Card::Rtx4090].map(|card| sum(card, 4096.0)), [2f64.powi(-7), 0.0]);
}

/// The records of one GPU, format and accumulator: a, b, c and d.
type Records = (String, [Vec<f64>; 4]);

/// From a file with the tensors `CARD.FORMAT.{a,b,c,d}`.
fn stored_records(path: &Path) -> Vec<Records> {
    let file = TensorFile::read(path).unwrap();
    let keys = file.tensors.keys().filter_map(|name| name.strip_suffix(".d"));
    keys.map(|key| {
        (
            format!("{key}.f32"),
            ["a", "b", "c", "d"].map(|part| file.tensors[&format!("{key}.{part}")].to_f64()),
        )
    })
    .collect()
}

/// From the authors' folder `model_validation`. a and b are the bits of `f32` in hexadecimal, and c and d in binary.
fn published_records(folder: &Path) -> Vec<Records> {
    let mut records = Vec::new();
    for (gpu, card) in [("A100", "a100"), ("H100", "h100"), ("B200", "b200"), ("Ada", "rtx4090")] {
        for format in ["fp16", "bf16", "tf32", "E4M3", "E5M2"] {
            let read = |part: &str, suffix: &str, radix| {
                let text =
                    std::fs::read_to_string(folder.join(format!("{gpu}/{format}/{part}_{gpu}_{suffix}.txt")))
                        .ok()?;
                let numbers = text
                    .split_whitespace()
                    .map(|word| f32::from_bits(u32::from_str_radix(word, radix).unwrap()));
                Some(Vec::from_iter(numbers.map(f64::from)))
            };
            for (suffix, sum) in [("fp32", "f32"), ("fp16", "f16")] {
                if let [Some(a), Some(b), Some(c), Some(d)] =
                    [read("a", format, 16), read("b", format, 16), read("c", "fp32", 2), read("d", suffix, 2)]
                {
                    records.push((format!("{card}.{}.{sum}", format.to_lowercase()), [a, b, c, d]));
                }
            }
        }
    }
    records
}

#[test]
#[ignore = "needs the recorded dot products: set DSCONFORM_DOT_PRODUCTS to their file or folder"]
fn recorded_dot_products_match_bit_for_bit() {
    let path = PathBuf::from(std::env::var(VARIABLE).expect(VARIABLE));
    let records = if path.is_dir() { published_records(&path) } else { stored_records(&path) };
    assert!(!records.is_empty(), "{} holds no records", path.display());
    let mut failures = Vec::new();
    for (key, [a, b, c, d]) in records {
        let [card, format, sum] = Vec::from_iter(key.split('.'))[..] else {
            panic!("{key} is no CARD.FORMAT")
        };
        let card: Card = card.parse().unwrap();
        let (name, element) = match format {
            "fp16" => ("f16", (FloatFormat::F16, 2)),
            "bf16" => ("bf16", (FloatFormat::BF16, 2)),
            "tf32" => ("tf32", (FloatFormat::F32, 4)),
            "e4m3" => ("e4m3", (FloatFormat::E4M3, 1)),
            _ => ("e5m2", (FloatFormat::E5M2, 1)),
        };
        // The H100's FP8 records with f32 accumulators are of `wgmma` from zero, whatever the file of c holds.
        let is_from_zero = (card, element.1, sum) == (Card::H100, 1, "f32");
        let programs = match (card, element.1) {
            _ if is_from_zero => vec![wgmma(name, sum)],
            (Card::H100, 2 | 4) => vec![mma(name, sum), wgmma(name, sum)],
            _ => vec![mma(name, sum)],
        };
        let depth = a.len() / d.len();
        for program in &programs {
            let differs = |&index: &usize| {
                let factors = [&a, &b].map(|all| &all[index * depth..][..depth]);
                let bits = dot(program, card, element, factors, if is_from_zero { 0.0 } else { c[index] });
                bits != (d[index] as f32).to_bits()
            };
            let wrong = (0..d.len()).filter(differs).count();
            println!("{key}: {} of {} match", d.len() - wrong, d.len());
            failures.extend((wrong > 0).then(|| key.clone()));
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}
