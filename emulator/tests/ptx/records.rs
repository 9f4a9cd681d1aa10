//! Dot products recorded on GPUs by Khattak and Mikaitis (arXiv 2512.07004), run through real instructions.

use dsconform_emulator::{Card, Options};
use dsconform_tensor::{FloatFormat, TensorFile};

use crate::Program;

const VARIABLE: &str = "DSCONFORM_DOT_PRODUCTS";

/// Gives every row the 32 bytes of `a`, every column those of `b`, and every sum the word after them.
const OPERANDS: &str = "and.b32 %r1, %t, 3; mad.wide.u32 %d0, %r1, 4, %in; ld.global.u32 %r0, [%in+64];
    ld.global.u32 %r4, [%d0]; ld.global.u32 %r5, [%d0+16]; ld.global.u32 %r6, [%d0+32]; ld.global.u32 %r7, [%d0+48];";

fn mma(name: &str) -> Program {
    let body = format!(
        "{OPERANDS} mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r4, %r5, %r5}}, {{%r6, %r7}}, {{%r0, %r0, %r0, %r0}};
        st.global.u32 [%mine], %r0;"
    );
    Program::new(32, &body)
}

fn wgmma(name: &str) -> Program {
    let (depth, transposed) = if name == "e4m3" { (32, "") } else { (16, ", 0") };
    let body = format!(
        "{OPERANDS} st.shared.u32 [%slot], %r6; st.shared.u32 [%slot+512], %r7; fence.proxy.async; bar.sync 0;
        mov.u64 %d1, tile; shr.u64 %d1, %d1, 4; or.b64 %d1, %d1, 0x200000; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k{depth}.f32.{name}.{name}
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r4, %r5, %r5}}, %d1, 1, 1, 1{transposed};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.u32 [%mine], %r0;"
    );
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
            &wgmma("e4m3"),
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
#[ignore = "needs the recorded dot products: set DSCONFORM_DOT_PRODUCTS to their safetensors file"]
fn recorded_dot_products_match_bit_for_bit() {
    let file = TensorFile::read(std::env::var(VARIABLE).expect(VARIABLE).as_ref()).unwrap();
    let f16 = (FloatFormat::F16, 2);
    let bf16 = (FloatFormat::BF16, 2);
    for (key, card, format, programs) in [
        ("a100.fp16", Card::A100, f16, vec![mma("f16")]),
        ("a100.bf16", Card::A100, bf16, vec![mma("bf16")]),
        ("h100.fp16", Card::H100, f16, vec![mma("f16"), wgmma("f16")]),
        ("h100.bf16", Card::H100, bf16, vec![mma("bf16"), wgmma("bf16")]),
        ("h100.e4m3", Card::H100, (FloatFormat::E4M3, 1), vec![wgmma("e4m3")]),
    ] {
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|part| file.tensors[&format!("{key}.{part}")].to_f64());
        assert_eq!(d.len(), 2000);
        let depth = a.len() / d.len();
        for program in &programs {
            for (index, factors) in a.chunks(depth).zip(b.chunks(depth)).enumerate() {
                let sum = dot(program, card, format, factors.into(), c[index]);
                assert_eq!(sum, (d[index] as f32).to_bits(), "{key}[{index}]");
            }
        }
    }
}
