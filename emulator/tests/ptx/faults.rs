//! Each sanitizer finds its fault under every order of the warps, and accepts the repaired twin.

use dsconform_emulator::FaultKind::{
    self, Deadlock, Misaligned, OutOfBounds, Race, StepLimit, Trap, Uninitialized,
};
use dsconform_emulator::LaunchError;

use crate::{Program, source};

#[track_caller]
pub fn assert_fault(program: &Program, kind: FaultKind, words: &str) {
    for program in program.seeds() {
        match program.run() {
            Err(LaunchError::Fault(fault)) if fault.kind == kind && fault.message.contains(words) => {}
            Err(error @ LaunchError::Hazards { .. }) if kind == Race && error.to_string().contains(words) => {
            }
            other => panic!("expected {kind} with `{words}`, got {:?} from\n{}", other.err(), program.source),
        }
    }
}

/// `program` faults with `broken` in place of its `#`, and runs clean with `repaired`.
#[track_caller]
pub fn assert_twins_of(program: &Program, [broken, repaired]: [&str; 2], kind: FaultKind, words: &str) {
    assert_fault(&program.with(broken), kind, words);
    for program in program.with(repaired).seeds() {
        program.run().unwrap();
    }
}

#[track_caller]
fn assert_twins(body: &str, twins: [&str; 2], kind: FaultKind, words: &str) {
    assert_twins_of(&Program::new(96, body), twins, kind, words);
}

const FILL: &str = "st.shared.u32 [%slot], -1; bar.sync 0;";

#[test]
fn out_of_bounds() {
    assert_twins("ld.global.u32 %r0, [%in+#];", ["1024", "1020"], OutOfBounds, "offset 1024 of buffer `in`");
    assert_twins("st.global.u8 [%out+#], 0;", ["-1", "0"], OutOfBounds, "offset -1 of buffer `out`");
    assert_twins("ld.u32 %r0, [#];", ["0", "%in"], OutOfBounds, "in no buffer");
    let two_arrays = ".shared .b32 next[4]; st.shared.u32 [tile+#], 0;";
    assert_twins(two_arrays, ["1024", "1020"], OutOfBounds, "offset 1024 of shared `tile`");
    assert_twins(".local .b32 frame[2]; st.local.u32 [frame+#], 0;", ["8", "4"], OutOfBounds, "local memory");
}

#[test]
fn misaligned() {
    assert_twins("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in+#];", ["8", "16"], Misaligned, "offset 8");
    assert_twins("st.shared.u32 [%slot+#], 0;", ["2", "0"], Misaligned, "shared `tile`");
}

#[test]
fn uninitialized() {
    assert_twins(
        "st.global.# [%mine], 0; ld.global.u32 %r0, [%mine];",
        ["u16", "u32"],
        Uninitialized,
        "`out`",
    );
    assert_twins(
        "st.shared.# [%slot], 0; ld.shared.u32 %r0, [%slot]; st.global.u32 [%mine], %r0;",
        ["u16", "u32"],
        Uninitialized,
        "`tile`",
    );
}

/// As nvcc compiles CUB's reductions: the first `#` threads take the sum, and 16 threads have written.
#[test]
fn a_read_of_unwritten_shared_memory_is_a_fault_only_if_its_value_is_used() {
    for using in ["st.global.u32 [%mine], %r2;", "setp.eq.u32 %p2, %r2, 0; @%p2 mov.u32 %r3, 1;"] {
        let body = format!(
            "setp.lt.u32 %p0, %t, 16; @%p0 st.shared.u32 [%slot], 5; ld.shared.u32 %r0, [%slot];
            max.s32 %r1, %r0, 1; setp.lt.u32 %p1, %t, #; selp.u32 %r2, %r1, 0, %p1; {using}"
        );
        assert_twins(&body, ["17", "16"], Uninitialized, "ld.shared");
    }
    let half_of_a_vector =
        "mad.lo.u32 %r4, %t, 8, tile; st.shared.u32 [%r4], 5; ld.shared.v2.u32 {%r0, %r1}, [%r4];
        setp.lt.u32 %p1, %t, #; selp.u32 %r2, %r1, %r0, %p1; st.global.u32 [%mine], %r2;";
    assert_twins(half_of_a_vector, ["1", "0"], Uninitialized, "ld.shared");
}

#[test]
fn a_missing_barrier() {
    let barrier = ["bar.warp.sync -1;", "bar.sync 0;"];
    let write = "st.shared.u32 [%slot], %t;";
    let read = "ld.shared.u32 %r0, [tile+4];";
    assert_twins(&format!("{FILL} {write} # {read}"), barrier, Race, "no barrier");
    assert_twins(&format!("{FILL} {read} # {write}"), barrier, Race, "no barrier");
    assert_twins("st.shared.u32 [tile], #;", ["%warpid", "1"], Race, "after the write");
    assert_twins(&format!("{FILL} red.shared.add.u32 [tile+4], 1; # {read}"), barrier, Race, "no barrier");
}

#[test]
fn a_missing_or_too_narrow_syncwarp() {
    let body = "st.shared.u32 [%slot], %t; and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; #
        xor.b32 %r2, %slot, 4; ld.shared.u32 %r0, [%r2];";
    assert_twins(
        body,
        ["shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "bar.warp.sync %r1;"],
        Race,
        "after the write",
    );
    let across_halves = body.replace("%slot, 4", "%slot, 64");
    assert_twins(&across_halves, ["bar.warp.sync %r1;", "bar.warp.sync -1;"], Race, "after the write");
}

#[test]
fn a_named_barrier_orders_only_its_own_warps() {
    let body = format!(
        "{FILL} setp.eq.u32 %p0, %warpid, 0; setp.eq.u32 %p1, %warpid, 1; setp.eq.u32 %p2, %warpid, #;
        @%p0 st.shared.u32 [%slot], %t; @%p0 bar.arrive 1, 64; @%p1 bar.sync 1, 64; @%p2 ld.shared.u32 %r0, [tile];"
    );
    assert_twins(&body, ["2", "1"], Race, "no barrier");
}

#[test]
fn copies_touched_before_their_wait() {
    let copies = "cp.async.ca.shared.global [%slot], [%in], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%slot+512], [%in], 4;";
    let early = "before the wait for the asynchronous copy";
    let first = format!(
        "{copies} cp.async.commit_group; cp.async.wait_group #; bar.sync 0; ld.shared.u32 %r0, [tile];"
    );
    assert_twins(&first, ["2", "1"], Race, early);
    let uncommitted = format!("{copies} # st.shared.u32 [%slot+512], 0;");
    assert_twins(&uncommitted, ["cp.async.wait_group 0;", "cp.async.wait_all;"], Race, early);
    // A wait makes the data visible only to the thread that copied it.
    let unshared = format!("{copies} # ld.shared.u32 %r0, [tile];");
    assert_twins(
        &unshared,
        ["bar.sync 0; cp.async.wait_all;", "cp.async.wait_all; bar.sync 0;"],
        Race,
        "`tile`",
    );
    let refill = format!("{FILL} ld.shared.u32 %r0, [tile]; # {copies}");
    assert_twins(&refill, ["", "bar.sync 0;"], Race, "`tile`");
}

#[test]
fn deadlocks_and_endless_loops() {
    assert_twins(
        "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync #; @!%p0 bar.sync 0;",
        ["1", "0"],
        Deadlock,
        "64 wait",
    );
    let halves = "setp.lt.u32 %p0, %laneid, 16; @%p0 bar.warp.sync #; bar.sync 0;";
    assert_twins(halves, ["-1", "0xffff"], Deadlock, "bar.warp.sync");
    let counting = "mov.u32 %r0, 0; top: add.u32 %r0, %r0, 2; setp.ne.u32 %p0, %r0, #; @%p0 bra top;";
    assert_twins(counting, ["7", "8"], StepLimit, "still running");
}

#[test]
fn broken_preconditions() {
    assert_twins("setp.eq.u32 %p0, %t, #; @%p0 trap;", ["40", "400"], Trap, "thread (40, 0, 0)");
    assert_twins("bar.warp.sync #;", ["0xffff", "-1"], Trap, "member mask");
    let transpose = "setp.eq.u32 %p0, %t, #; @%p0 exit; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;";
    assert_twins(transpose, ["3", "300"], Trap, "all 32 lanes");
}

#[test]
fn the_report_names_the_first_faulty_block_and_the_source_line() {
    let body = ".loc 1 42 3\n mad.wide.u32 %d0, %ctaid.x, 256, %in; ld.global.u32 %r0, [%d0];";
    let program = Program { source: source(".file 1 \"sum.cu\"", body), blocks: 50, ..Program::new(1, "") };
    let expected = "block (4, 0, 0), thread (0, 0, 0) at PTX line 11 `ld.global.u32 %r0, [%d0]` (sum.cu:42): \
        reads 4 bytes out of bounds, at offset 1024 of buffer `in` (1024 bytes)";
    assert_fault(&program, OutOfBounds, expected);
    assert_eq!(serde_json::to_value(OutOfBounds).unwrap(), "out-of-bounds");
}

#[test]
fn blocks_race_in_global_memory() {
    let blocks = |body: &str| Program { blocks: 3, ..Program::new(64, body) };
    assert_twins_of(
        &blocks("st.global.u32 [%mine], #;"),
        ["%ctaid.x", "7"],
        Race,
        "in no order with block (0, 0, 0)",
    );
    // Each block leaves the same value, but only because it missed the others' updates.
    let counting = "mad.wide.u32 %d0, %t, 4, %in; mad.wide.u32 %d0, %ctaid.x, #, %d0;
        ld.global.u32 %r0, [%d0]; add.u32 %r0, %r0, 1; st.global.u32 [%d0], %r0;";
    assert_twins_of(&blocks(counting), ["0", "256"], Race, "buffer `in`");
    assert_twins_of(&blocks("red.global.#.add.u32 [%in], 1;"), ["cta", "gpu"], Race, "in no order");
    // Whichever block writes, the others' reads are a race, and not merely of uninitialised memory.
    let sharing =
        blocks("setp.eq.u32 %p0, %ctaid.x, #; @%p0 st.global.u32 [%mine], 1; ld.global.u32 %r0, [%mine];");
    ["0", "2"].iter().for_each(|writer| assert_fault(&sharing.with(writer), Race, "buffer `out`"));
}

#[test]
fn the_last_block_may_read_what_the_others_have_fenced() {
    let body = "mad.wide.u32 %d0, %ctaid.x, 256, %mine; st.global.u32 [%d0], %t; fence.#; bar.sync 0;
        setp.eq.u32 %p0, %t, 0; mov.u32 %r0, 0; @%p0 atom.global.add.u32 %r0, [%in], 1;
        setp.eq.u32 %p1, %r0, 102; @%p1 ld.global.u32 %r1, [%out+200]; @%p1 st.global.u32 [%in], 0;";
    assert_twins_of(&Program { blocks: 3, ..Program::new(64, body) }, ["cta", "gpu"], Race, "buffer `out`");
}

#[test]
fn a_read_that_runs_ahead_of_its_write_is_a_race() {
    let body = "st.shared.u32 [%slot], %t; # ld.shared.u32 %r0, [tile+380];";
    assert_twins(body, ["bar.warp.sync -1;", "bar.sync 0;"], Race, "no barrier");
}

#[test]
fn a_compiler_that_replicates_values_is_excused_its_spare_threads_and_no_more() {
    let replicating = |body: &str| {
        let program = Program::new(64, body);
        Program {
            options: dsconform_emulator::Options { replicates_values: true, ..program.options },
            ..program
        }
    };
    let copies = "st.shared.u32 [tile], %t;";
    let in_place = "ld.global.u32 %r0, [%in]; setp.eq.u32 %p0, %t, 0; @%p0 st.global.u32 [%in], 7;";
    for body in [copies, in_place] {
        assert_fault(&Program::new(64, body), Race, "no barrier");
        replicating(body).seeds().for_each(|program| _ = program.run().unwrap());
    }
    let read_back = "setp.eq.u32 %p0, %t, 0; @%p0 st.global.u32 [%in], 7; ld.global.u32 %r0, [%in];";
    for body in [read_back, "st.global.u32 [%out], %t;"] {
        assert_fault(&replicating(body), Race, "no barrier");
    }
}
