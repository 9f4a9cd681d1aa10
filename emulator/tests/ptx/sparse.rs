//! `tcgen05.mma.sp`. The metadata is laid out by the shapes and strides of CUTLASS's `tmem_e_frg` and `tmem_e_frg_ws`.

use dsconform_emulator::FaultKind::{Misaligned, Race, Trap, Uninitialized};
use dsconform_tensor::{FloatFormat, Generator};

use crate::Program;
use crate::faults::{assert_fault, assert_twins_of};

const PAIRS: [u32; 7] = [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110, 0b0110];
const SPARSE: u32 = 1 << 2;
const TRANSPOSED_B: u32 = 1 << 16;
/// The words of the input: 128 rows of A, 128 columns of B, and four columns of each lane of tensor memory.
const B_START: usize = 128 * 8;
const LANES_START: usize = B_START + 128 * 16;

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    bits: usize,
    /// Its part of the instruction descriptor.
    types: u32,
    /// The code of a number from 0 to 4.
    encode: fn(u32) -> u32,
    /// How many scales a row has.
    scales: usize,
}

const I8: Kind = Kind { name: "i8", bits: 8, types: 2 << 4, encode: |value| value, scales: 0 };
const F16: Kind = Kind {
    name: "f16",
    bits: 16,
    types: 1 << 4,
    encode: |value| FloatFormat::F16.encode(value.into()),
    scales: 0,
};
const TF32: Kind = Kind {
    name: "tf32",
    bits: 32,
    types: 1 << 4 | 2 << 7 | 2 << 10,
    encode: |value| (value as f32).to_bits(),
    scales: 0,
};
const FP8: Kind = Kind {
    name: "f8f6f4",
    bits: 8,
    types: 1 << 4,
    encode: |value| [0, 0x38, 0x40, 0x44, 0x48][value as usize],
    scales: 0,
};
const MXFP8: Kind = Kind { name: "mxf8f6f4.block_scale", types: 1 << 23, scales: 1, ..FP8 };
const MXFP4: Kind = Kind {
    name: "mxf4.block_scale",
    bits: 4,
    types: 1 << 7 | 1 << 10 | 1 << 23,
    encode: |value| [0, 2, 4, 5, 6][value as usize],
    scales: 2,
};
const NVFP4: Kind = Kind { name: "mxf4nvf4.block_scale.scale_vec::4X", scales: 4, ..MXFP4 };

#[derive(Clone, Copy)]
struct Case {
    kind: Kind,
    /// In each block.
    rows: usize,
    columns: usize,
    blocks: usize,
    is_weight_stationary: bool,
    /// More of the instruction descriptor.
    flags: u32,
}

const PLAIN: Case =
    Case { kind: F16, rows: 128, columns: 16, blocks: 1, is_weight_stationary: false, flags: 0 };

/// Numbers below `bound`, for 128 lines of 128.
fn random_table(name: &str, bound: usize) -> impl Fn(usize, usize) -> u32 + use<> {
    let mut random = Generator::new(0, name);
    let table = Vec::from_iter((0..128 * 128).map(|_| random.below(bound) as u32));
    move |line, k| table[line * 128 + k]
}

fn put(words: &mut [u32], bit: usize, code: u32) {
    words[bit / 32] |= code << (bit % 32);
}

impl Case {
    fn depth(self) -> usize {
        512 / self.kind.bits
    }

    /// The row of A and the first column of B that a lane of tensor memory has, if any.
    fn lane(self, lane: usize) -> Option<(usize, usize)> {
        match (self.rows, self.is_weight_stationary) {
            (64, false) => (lane % 32 < 16).then_some((lane / 32 * 16 + lane % 16, 0)),
            _ => Some((lane % self.rows, lane / self.rows * (self.columns * self.rows / 128))),
        }
    }

    /// The lane and the bit of the metadata of the elements from `k` on, for the row that lies in `lane`.
    fn metadata_place(self, lane: usize, k: usize) -> (usize, usize) {
        let (within, half, group) = (lane % 8, lane / 8 % 2, lane / 16);
        let (index, bits_per_unit) = match self.kind.bits {
            32 => (within + 1024 * half + 16 * group + 128 * (k % 8) + 8 * (k / 8), 2),
            16 => (within + 2048 * half + 16 * group + 128 * (k % 16) + 8 * (k / 16), 1),
            bits => (lane + 128 * (k * bits / 8), 1),
        };
        (index % 128, index / 128 * bits_per_unit + 32 * (self.flags as usize & 1))
    }

    /// The input, and the first 8 columns of each lane's D.
    fn data(self) -> (Vec<u32>, Vec<Option<u32>>) {
        let Kind { bits, encode, scales, .. } = self.kind;
        let [a, b, choice, exponent] = [("a", 5), ("b", 5), ("choice", 7), ("exponent", 3)]
            .map(|(name, bound)| random_table(name, bound));
        let mut input = vec![0; LANES_START + 128 * 4];
        // Core matrices of 8 lines of 16 bytes, of which the next along K is 2,048 bytes further on.
        let k_major = |line: usize, k: usize| k * bits / 128 * 8 * 2048 + line * 128 + k * bits % 128;
        for (line, k) in (0..128).flat_map(|line| (0..self.depth()).map(move |k| (line, k))) {
            if k < self.depth() / 2 {
                put(&mut input, k_major(line, k), encode(a(line, k)));
            }
            let transposed = k / 8 * 8 * 2048 + line * bits / 128 * 8 * 128 + k % 8 * 128 + line * bits % 128;
            let place = if self.flags & TRANSPOSED_B == 0 { k_major(line, k) } else { transposed };
            put(&mut input[B_START..], place, encode(b(line, k)));
        }
        // A chunk has four units, of which it keeps two. Two units make a tf32, and a unit has two FP4.
        let chunk_size = [(32, 2), (4, 8)].into_iter().find(|own| own.0 == bits).map_or(4, |own| own.1);
        let code = |row, chunk| {
            if bits == 32 {
                [0b0100, 0b1110][choice(row, chunk) as usize % 2]
            } else {
                PAIRS[choice(row, chunk) as usize]
            }
        };
        let mut expected = Vec::new();
        for lane in 0..128 {
            // Only 32 rows have their own scales, so that one column holds them all.
            let words = [0, 32].map(|side| {
                (0..4).map(|byte| (127 + exponent(side + lane % 32, byte)) << (8 * byte)).sum::<u32>()
            });
            input[LANES_START + 4 * lane + 2..][..2].copy_from_slice(&words);
            let Some((row, first)) = self.lane(lane) else {
                expected.extend([None; 8]);
                continue;
            };
            for chunk in 0..self.depth() / chunk_size {
                let (holder, bit) = self.metadata_place(lane, chunk * chunk_size);
                put(&mut input[LANES_START + 4 * holder..], bit, code(row, chunk));
            }
            let product = |column: usize, kept: usize| {
                let (chunk, quarter) = (kept / (chunk_size / 2), 4 * (kept % (chunk_size / 2)));
                let unit = (code(row, chunk) >> (2 * (quarter / chunk_size)) & 3) as usize;
                let k = chunk * chunk_size + (unit * chunk_size + quarter % chunk_size) / 4;
                let block = k * scales / self.depth();
                let shift =
                    if scales == 0 { 0 } else { exponent(row % 32, block) + exponent(32 + column, block) };
                // Both blocks of a pair have the same half of B.
                (a(row, kept) * b(column % (self.columns / self.blocks), k)) << shift
            };
            let sum = |column| (0..self.depth() / 2).map(|kept| product(column, kept)).sum::<u32>();
            expected.extend(
                (first..first + 8)
                    .map(sum)
                    .map(|sum| Some(if self.kind.name == "i8" { sum } else { (sum as f32).to_bits() })),
            );
        }
        (input, expected)
    }

    /// D is at `%r20`, the metadata 128 columns further on, and the scales of A and B 132 and 136 columns further on.
    fn program(self) -> Program {
        let Self { kind, rows, columns, blocks, flags, .. } = self;
        let group = format!("cta_group::{blocks}");
        let descriptor =
            SPARSE | kind.types | flags | (columns as u32 / 8) << 17 | ((rows * blocks) as u32 / 16) << 24;
        let form = if self.is_weight_stationary { "ws.sp" } else { "sp" };
        let scales = if kind.scales > 0 { "[%r20+132], [%r20+136]," } else { "" };
        let sync = "barrier.cluster.arrive; barrier.cluster.wait;";
        let store = "tcgen05.st.sync.aligned.32x32b";
        let results = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}";
        let copies = String::from_iter((0..LANES_START / 512).map(|index| {
            let (words, offset) = ("{%r0, %r1, %r2, %r3}", 2048 * index);
            format!("ld.global.v4.u32 {words}, [%d2+{offset}]; st.shared.v4.u32 [%r21+{offset}], {words};")
        }));
        let body = format!(
            ".shared .align 1024 .b8 operands[{size}]; .shared .b64 done; .shared .b32 start;
            setp.lt.u32 %p2, %t, 32; setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [done], 1; {sync}
            @%p2 tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [start], 256; {sync} ld.shared.u32 %r20, [start];
            mad.wide.u32 %d2, %t, 16, %in; mad.lo.u32 %r21, %t, 16, operands; {copies}
            ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d2+{size}]; {store}.x2.b32 [%r20+128], {{%r0, %r1}};
            {store}.x8.b32 [%r20+132], {{%r2, %r2, %r2, %r2, %r3, %r3, %r3, %r3}};
            {store}.x8.b32 [%r20], {{0, 0, 0, 0, 0, 0, 0, 0}}; tcgen05.wait::st.sync.aligned; fence.proxy.async; {sync}
            mov.u64 %d0, operands; shr.u64 %d0, %d0, 4; and.b64 %d0, %d0, 0x3fff; or.b64 %d0, %d0, 0x400800800000;
            add.u64 %d1, %d0, {b_offset}; setp.eq.and.u32 %p0, %cluster_ctarank, 0, %p0;
            @%p0 tcgen05.mma.{form}.{group}.kind::{name} [%r20], %d0, %d1, [%r20+128], {descriptor}, {scales} 0;
            @%p0 tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [done], {ranks};
            again: mbarrier.try_wait.parity.shared.b64 %p1, [done], 0; @!%p1 bra again;
            tcgen05.ld.sync.aligned.32x32b.x8.b32 {results}, [%r20]; tcgen05.wait::ld.sync.aligned;
            mad.wide.u32 %d2, %t, 32, %out; setp.eq.u32 %p3, %cluster_ctarank, {last}; @%p3 st.global.v8.b32 [%d2], {results};
            {sync} @%p2 tcgen05.dealloc.{group}.sync.aligned.b32 %r20, 256;",
            size = 4 * LANES_START,
            b_offset = B_START / 4,
            name = kind.name,
            ranks = (1 << blocks) - 1,
            last = blocks - 1,
        );
        let blocks = blocks as u32;
        Program {
            blocks,
            cluster: Some([blocks, 1, 1]),
            input: self.data().0,
            ..Program::on("sm_100a", 128, &body)
        }
    }

    #[track_caller]
    fn assert_product(self, program: &Program) {
        let expected = Vec::from_iter(self.data().1.into_iter().map(Option::unwrap_or_default));
        assert!(program.run().unwrap().0 == expected, "{} with {} rows", self.kind.name, self.rows);
    }
}

#[test]
fn every_kind_follows_its_metadata() {
    for kind in [I8, F16, TF32, FP8, MXFP8, MXFP4, NVFP4] {
        let case = Case { kind, ..PLAIN };
        case.assert_product(&case.program());
    }
}

#[test]
fn every_layout_has_the_metadata_in_the_lanes_of_its_rows() {
    for kind in [I8, F16] {
        let stationary = Case { kind, columns: 64, is_weight_stationary: true, ..PLAIN };
        let pair = Case { kind, columns: 32, blocks: 2, ..PLAIN };
        for case in [
            Case { kind, rows: 64, ..PLAIN },
            Case { rows: 64, ..stationary },
            Case { rows: 32, ..stationary },
            Case { rows: 64, ..pair },
            pair,
        ] {
            case.assert_product(&case.program());
        }
    }
}

#[test]
fn the_selector_picks_a_column_and_b_may_be_transposed() {
    for case in [
        Case { flags: 1, ..PLAIN },
        Case { kind: TF32, flags: 1, ..PLAIN },
        Case { flags: TRANSPOSED_B, ..PLAIN },
    ] {
        case.assert_product(&case.program());
    }
}

#[test]
fn a_may_be_in_tensor_memory() {
    let copy = "@%p0 tcgen05.cp.cta_group::1.128x256b [%r20+144], %d0; @%p0 tcgen05.mma.sp.cta_group::1.kind::f16 [%r20], [%r20+144],";
    PLAIN.assert_product(
        &PLAIN.program().replacing("@%p0 tcgen05.mma.sp.cta_group::1.kind::f16 [%r20], %d0,", copy),
    );
}

#[test]
fn a_nan_in_b_reaches_only_the_rows_that_select_it() {
    let mut program = PLAIN.program();
    program.input[B_START] |= 0x7fff;
    let (d, _) = program.run().unwrap();
    let choice = random_table("choice", 7);
    for (row, expected) in PLAIN.data().1.into_iter().step_by(8).enumerate() {
        let selects_it = PAIRS[choice(row, 0) as usize] & 3 == 0;
        assert_eq!(Some(d[8 * row]), if selects_it { Some(0x7fff_ffff) } else { expected }, "{row}");
    }
}

#[test]
fn the_sanitizers_watch_the_metadata_and_all_of_b() {
    let metadata = PLAIN.program().replacing("%d1, [%r20+128]", "%d1, [%r20+#]");
    assert_twins_of(&metadata, ["130", "128"], Uninitialized, "column 130");
    assert_fault(&metadata.with("0x100080"), Misaligned, "the metadata cannot start at lane 16");
    let early = |work: &str| PLAIN.program().replacing("again:", &format!("{work} again:"));
    assert_fault(
        &early("tcgen05.st.sync.aligned.32x32b.x1.b32 [%r20+128], {0x44444444};"),
        Race,
        "column 128",
    );
    let last_chunk = 4 * B_START + 3 * 2048;
    assert_fault(&early(&format!("@%p0 st.shared.u32 [operands+{last_chunk}], 0;")), Race, "`operands`");
    let mut invalid = PLAIN.program();
    invalid.input[LANES_START] |= 15;
    assert_fault(&invalid, Trap, "invalid metadata 0b1111");
}

#[test]
fn the_descriptor_must_suit_a_sparse_mma() {
    assert_fault(
        &PLAIN.program().replacing("mma.sp", "mma").replacing("%d1, [%r20+128]", "%d1"),
        Trap,
        "to be sparse exactly",
    );
    assert_fault(&Case { kind: I8, flags: 2, ..PLAIN }.program(), Trap, "selector 0");
    assert_fault(&Case { columns: 256, is_weight_stationary: true, ..PLAIN }.program(), Trap, "an N");
    assert_fault(&Case { kind: MXFP8, rows: 64, blocks: 2, ..PLAIN }.program(), Trap, "an M");
}

#[test]
fn forms_that_no_source_describes_are_refused() {
    for (program, words) in [
        (Case { flags: 2, ..PLAIN }.program(), "selectors 2 and 3"),
        (PLAIN.program().replacing("%d1, [%r20+128]", "%d1, [%r20+129]"), "an odd column"),
        (PLAIN.program().replacing("0x400800800000", "0xc000400800800000"), "the swizzle of 32 bytes"),
    ] {
        let error = program.run().unwrap_err().to_string();
        assert!(error.contains("the emulator lacks") && error.contains(words), "{error}");
    }
}
