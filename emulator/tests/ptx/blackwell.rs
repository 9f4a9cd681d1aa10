//! Tensor memory and launch control, where the corpus of compiled kernels does not reach.

use dsconform_emulator::FaultKind::{Deadlock, Misaligned, OutOfBounds, Race, Trap, Uninitialized};

use crate::Program;
use crate::faults::{assert_fault, assert_twins_of};

const ALLOCATE: &str = "@%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [start],";
const FREE: &str = "@%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32";
const STORE: &str = "tcgen05.st.sync.aligned.32x32b.x1.b32";
const LOAD: &str = "tcgen05.ld.sync.aligned.32x32b.x1.b32";
const STORED: &str = "tcgen05.wait::st.sync.aligned; bar.sync 0;";
const WAIT: &str = "{ again: mbarrier.try_wait.parity.shared.b64 %p1, [done], 0; @!%p1 bra again; }";
const COMMIT: &str = "@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [done];";
const OUTPUT: &str = "st.global.u32 [%mine], %r0;";

/// `body` has 128 columns from `%r20` on, and the mbarrier `done`. `%p0` holds in thread 0, and `%p2` in its warp.
fn block(body: &str) -> Program {
    Program::on(
        "sm_100a",
        128,
        &format!(
            ".shared .b64 done; .shared .b32 start; setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p2, %t, 32;
            @%p0 mbarrier.init.shared.b64 [done], 1; {ALLOCATE} 128; bar.sync 0; ld.shared.u32 %r20, [start];
            {body} bar.sync 0; {FREE} %r20, 128;"
        ),
    )
}

fn instruction(rows: u32, columns: u32) -> u32 {
    2 << 4 | (columns / 8) << 17 | (rows / 16) << 24
}

/// Makes `%d0` describe `tile` as lines of bytes, in which both chunks of line `i` are `16 i` bytes from its start. Each
/// of the first `count` lines holds its own index.
fn numbered_lines(count: u32) -> String {
    format!(
        "mul.lo.u32 %r1, %t, 0x01010101; mad.lo.u32 %r2, %t, 16, tile; setp.lt.u32 %p3, %t, {count};
        @%p3 st.shared.v4.u32 [%r2], {{%r1, %r1, %r1, %r1}}; fence.proxy.async; bar.sync 0;
        mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; or.b64 %d0, %d0, 0x400800000000;"
    )
}

/// What each thread finds in `column` after an `mma` of the form and the last operands given.
fn product(form: &str, operands: &str, column: u32) -> Vec<u32> {
    let body = format!(
        "{} {STORE} [%r20+{column}], {{7}}; {STORED}
        @%p0 tcgen05.mma{form}.cta_group::1.kind::i8 [%r20], %d0, %d0, {operands}; {COMMIT} {WAIT}
        {LOAD} {{%r0}}, [%r20+{column}]; {OUTPUT}",
        numbered_lines(64)
    );
    block(&body).run().unwrap().0[..128].to_vec()
}

fn threads(expected: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..128).map(expected).collect()
}

#[test]
fn each_form_of_mma_has_its_own_layout() {
    let with = |rows, columns| format!("{}, 0", instruction(rows, columns));
    let half = threads(|lane| if lane % 32 < 16 { 32 * (lane / 32 * 16 + lane % 16) * 3 } else { 7 });
    assert_eq!(product("", &with(64, 8), 3), half);
    assert_eq!(product(".ws", &with(64, 64), 3), threads(|lane| 32 * (lane % 64) * (3 + lane / 64 * 32)));
    assert_eq!(product(".ws", &with(32, 64), 3), threads(|lane| 32 * (lane % 32) * (3 + lane / 32 * 16)));
    let masked = product("", &format!("{}, {{2, 0, 0, 0}}, 0", instruction(64, 8)), 3);
    assert_eq!(masked[..3], [0, 7, 192]);
}

/// Triton 3.6 writes the first form.
#[test]
fn a_commit_without_a_space_takes_a_widened_shared_address_or_a_generic_one() {
    for address in
        ["mov.u32 %r1, done; cvt.u64.u32 %d0, %r1;", "mov.u64 %d0, done; cvta.shared.u64 %d0, %d0;"]
    {
        let commit = "@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%d0];";
        let body = format!("{address} {commit} {WAIT} mov.u32 %r0, 5; {OUTPUT}");
        assert_eq!(block(&body).run().unwrap().0[..128], [5; 128]);
    }
}

/// The manual's third example: the halves of N start with 3 masked columns, and with 4 that are used.
#[test]
fn the_zero_column_mask_follows_the_manuals_example() {
    let operands = format!("{}, 0, {}", instruction(64, 64), 1u64 << 32 | 1 << 39 | 2 << 40 | 3 << 48);
    let in_row_one = |column| [1, 65].map(|lane| product(".ws", &operands, column)[lane] / 32);
    assert_eq!([2, 3, 4, 7].map(in_row_one), [[0, 34], [3, 35], [4, 0], [0, 39]]);
}

#[test]
fn an_mma_may_run_past_its_tile_if_those_rows_are_dropped() {
    let program = block(&format!(
        "{} @%p0 tcgen05.mma.cta_group::1.kind::i8 [%r20], %d0, %d0, {}, 0; {COMMIT} {WAIT}
        {LOAD} {{%r0}}, [%r20]; tcgen05.wait::ld.sync.aligned; setp.lt.u32 %p3, %t, #; @%p3 {OUTPUT}",
        numbered_lines(11),
        instruction(64, 8)
    ));
    assert_twins_of(&program, ["12", "11"], Uninitialized, "offset 176 of shared `tile`");
}

#[test]
fn copies_multicast_and_shifts_move_rows_within_a_quarter() {
    let copied = |work: &str| {
        let body = format!(
            "{} {work} {COMMIT} {WAIT} {LOAD} {{%r0}}, [%r20+1]; and.b32 %r0, %r0, 255; {OUTPUT}",
            numbered_lines(64)
        );
        block(&body).run().unwrap().0[..128].to_vec()
    };
    let copy = |shape: &str, column| format!("@%p0 tcgen05.cp.cta_group::1.{shape} [%r20+{column}], %d0;");
    assert_eq!(copied(&copy("64x128b.warpx2::02_13", 0)), threads(|lane| lane % 64));
    assert_eq!(copied(&copy("64x128b.warpx2::01_23", 0)), threads(|lane| lane / 64 * 32 + lane % 32));
    assert_eq!(copied(&copy("32x128b.warpx4.b8x16.b4x16_p64", 0)), threads(|lane| lane % 16 * 4));
    let shifted = copy("32x128b.warpx4", 0) + "@%p0 tcgen05.shift.cta_group::1.down [%r20];";
    assert_eq!(copied(&shifted), threads(|lane| (lane % 32 + 1).min(31)));
}

#[test]
fn a_load_is_over_after_its_wait_or_once_its_value_is_used() {
    let program = block(&format!(
        "{} {STORE} [%r20], {{0}}; {STORED} {LOAD} {{%r0}}, [%r20]; # bar.sync 0;
        @%p0 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r20], %d0; {COMMIT} {WAIT}",
        numbered_lines(32)
    ));
    for repair in ["tcgen05.wait::ld.sync.aligned;", "mov.b32 %r1, %r0; add.u32 %r1, %r1, 1;"] {
        assert_twins_of(&program, ["mov.b32 %r1, %r0;", repair], Race, "no `tcgen05.wait::ld`");
    }
}

#[test]
fn a_relaxed_arrival_orders_tensor_memory_and_nothing_else() {
    let program = block(&format!(
        "{} {STORE} [%r20], {{0}}; tcgen05.wait::st.sync.aligned; st.shared.u32 [%slot+512], 0;
        barrier.cluster.arrive.relaxed; barrier.cluster.wait; #",
        numbered_lines(32)
    ));
    let copy = format!("@%p0 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r20], %d0; {COMMIT} {WAIT}");
    assert_twins_of(&program, ["ld.shared.u32 %r0, [tile+512];", &copy], Race, "no barrier");
}

#[test]
fn unwritten_tensor_memory_is_a_fault_once_it_is_used() {
    let program = block(&format!("{STORE} [%r20], {{0}}; {STORED} {LOAD} {{%r0}}, [%r20+#]; {OUTPUT}"));
    assert_twins_of(&program, ["1", "0"], Uninitialized, "nothing has written lane");
}

#[test]
fn allocations_keep_the_manuals_rules() {
    let second =
        block(&format!("bar.sync 0; {ALLOCATE} #; bar.sync 0; ld.shared.u32 %r1, [start]; {FREE} %r1, #;"));
    assert_twins_of(&second, ["256", "64"], Trap, "more than the 128 before");
    assert_twins_of(&second, ["48", "32"], Trap, "no power of two");
    assert_fault(
        &block(&format!("bar.sync 0; {}", format!("{ALLOCATE} 128;").repeat(4))),
        Deadlock,
        "tcgen05.alloc",
    );
    assert_fault(&block(&format!("{FREE} 128, 32;")), OutOfBounds, "not allocated");
    assert_fault(&block(&format!("add.u32 %r1, %r20, %t; {STORE} [%r1], {{0}};")), Trap, "another address");
    assert_fault(&block(&format!("{STORE} [%r20+0x100000], {{0}};")), Misaligned, "lane 16");
    let mixed = block("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;").run().unwrap_err();
    assert!(mixed.to_string().contains("must keep to one"), "{mixed}");
}

#[test]
fn an_instruction_descriptor_must_suit_its_kind() {
    for (bits, words) in [
        (instruction(32, 8), "an M"),
        (instruction(64, 40), "an N"),
        (instruction(64, 8) | 1 << 13, "negated"),
    ] {
        let body = format!(
            "{} @%p0 tcgen05.mma.cta_group::1.kind::i8 [%r20], %d0, %d0, {bits}, 0;",
            numbered_lines(64)
        );
        assert_fault(&block(&body), Trap, words);
    }
}

/// CUTLASS reaches the first block of a pair by clearing a bit of its own address.
#[test]
fn a_shared_address_has_its_blocks_rank_from_bit_24_on() {
    let body = "st.shared.u32 [%slot], %ctaid.x; barrier.cluster.arrive; barrier.cluster.wait;
        and.b32 %r1, %slot, 0xfeffffff; ld.shared::cluster.u32 %r0, [%r1]; mad.wide.u32 %d0, %ctaid.x, 4, %out;
        st.global.u32 [%d0], %r0; barrier.cluster.arrive; barrier.cluster.wait;";
    let program = Program { blocks: 4, cluster: Some([4, 1, 1]), ..Program::on("sm_100a", 1, body) };
    assert_eq!(program.run().unwrap().0[..4], [0, 0, 2, 2]);
}

/// Each block writes its own index for the work that it does. It asks for more at most `#` times.
fn taking_over() -> Program {
    let body = ".shared .b64 answered; .reg .b128 %q; mbarrier.init.shared.b64 [answered], 1; mov.u32 %r1, %ctaid.x;
        mov.u32 %r2, 0;
        work: mad.wide.u32 %d0, %r1, 4, %out; st.global.u32 [%d0], %ctaid.x; setp.ge.u32 %p0, %r2, #; @%p0 ret;
        ask: mbarrier.arrive.expect_tx.shared.b64 _, [answered], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [tile], [answered];
        again: mbarrier.try_wait.parity.shared.b64 %p1, [answered], %r2; @!%p1 bra again;
        add.u32 %r2, %r2, 1; ld.shared.b128 %q, [tile]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, %q;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, %q; @%p2 bra work; ret;";
    Program { blocks: 7, ..Program::on("sm_100", 1, body) }
}

#[test]
fn tiles_race_even_if_one_cluster_could_take_them_all() {
    let program = taking_over().with("9");
    let sharing = Program {
        source: program.source.replace("%d0, %r1, 4, %out", "%d0, %r1, #, %out"),
        blocks: 2,
        ..program
    };
    assert_twins_of(&sharing, ["0", "4"], Race, "in no order with");
}

#[test]
fn a_cluster_takes_over_later_ones_and_the_rest_still_start() {
    assert_eq!(taking_over().with("9").run().unwrap().0[..7], [0, 0, 0, 3, 3, 3, 6]);
    assert_eq!(taking_over().with("1").run().unwrap().0[..7], [0, 0, 2, 3, 3, 5, 6]);
    let program = taking_over().with("9");
    let stubborn =
        Program { source: program.source.replace("bra work; ret;", "bra work; bra ask;"), ..program };
    assert_fault(&stubborn, Trap, "has failed");
}
