//! Correct programs: control flow, memory and cooperation. None of them may fault.

use crate::{Program, assert_threads, source};

#[test]
fn lanes_meet_again_after_a_loop_with_a_branch_laid_out_of_line() {
    let body = "mov.u32 %r1, 0; mov.u32 %r0, -1;
        top: and.b32 %r2, %t, 1; setp.eq.u32 %p0, %r2, 1; @%p0 bra odd;
        back: add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %t; @%p1 bra top;
        activemask.b32 %r0; bra end;
        odd: add.u32 %r1, %r1, 1; bra back;
        end:";
    assert_threads(32, body, |_| u32::MAX);
}

#[test]
fn indexed_branches() {
    let body = "rem.u32 %r1, %t, 3; cases: .branchtargets a, b, c; brx.idx %r1, cases;
        a: mov.u32 %r0, 10; bra end; b: mov.u32 %r0, 11; bra end; c: mov.u32 %r0, 12; end:";
    assert_threads(40, body, |thread| 10 + thread % 3);
}

#[test]
fn calls_and_module_variables() {
    let declarations = ".const .u32 table[2] = {7, 9}; .global .u64 pointer = generic(table)+4;
        .func (.param .b32 result) scale(.param .b32 x) { .reg .b32 %r<2>; .reg .b64 %d; .reg .pred %p;
            ld.param.u32 %r0, [x]; st.param.u32 [result], 1; setp.eq.u32 %p, %r0, 0; @%p ret;
            ld.global.u64 %d, [pointer]; ld.u32 %r1, [%d]; mul.lo.u32 %r0, %r0, %r1; st.param.u32 [result], %r0; ret; }";
    let body = "{ .param .b32 a; .param .b32 r; st.param.u32 [a], %t; call.uni (r), scale, (a); ld.param.u32 %r0, [r]; }
        ld.const.u32 %r1, [table]; add.u32 %r0, %r0, %r1; st.global.u32 [%mine], %r0;";
    let (words, _) = Program { source: source(declarations, body), ..Program::new(3, "") }.run().unwrap();
    assert_eq!(words[..3], [8, 16, 25]);
}

#[test]
fn one_generic_access_reaches_three_spaces() {
    let body = ".local .align 4 .b8 frame[8];
        cvt.u64.u32 %d0, %slot; cvta.shared.u64 %d0, %d0; cvta.local.u64 %d1, frame;
        setp.lt.u32 %p0, %t, 8; setp.lt.u32 %p1, %t, 16; selp.b64 %d0, %d0, %d1, %p0; selp.b64 %d0, %d0, %mine, %p1;
        st.u32 [%d0], %t; ld.u32 %r0, [%d0]; isspacep.local %p2, %d0; @%p2 add.u32 %r0, %r0, 100;";
    assert_threads(32, body, |thread| thread + if (8..16).contains(&thread) { 100 } else { 0 });
}

#[test]
fn vectors_and_narrow_types() {
    let body = "ld.global.nc.v4.u32 {%r1, %r2, %r3, %r4}, [%in+112];
        st.shared.v4.u8 [%slot], {%r4, %r3, %r2, %r1}; ld.shared.s8 %r0, [%slot+1];";
    assert_threads(2, body, |_| 130u8 as i8 as u32);
}

#[test]
fn shuffles_votes_matches_and_reductions() {
    assert_threads(32, "shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", |lane| {
        if lane % 8 < 3 { lane } else { lane - 3 }
    });
    assert_threads(
        32,
        "shfl.sync.down.b32 %r1|%p0, %t, 2, 0x101f, -1; selp.u32 %r0, %r1, 99, %p0;",
        |lane| {
            if lane % 16 < 14 { lane + 2 } else { 99 }
        },
    );
    assert_threads(64, "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |thread| thread ^ 5);
    assert_threads(32, "shfl.sync.idx.b32 %r0, %t, 9, 0x181f, -1;", |lane| lane / 8 * 8 + 1);
    assert_threads(20, "setp.lt.u32 %p0, %t, 4; vote.sync.ballot.b32 %r0, !%p0, -1;", |_| 0xffff0);
    assert_threads(
        32,
        "setp.eq.u32 %p0, %t, 4; vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;",
        |_| 1,
    );
    assert_threads(32, "shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;", |lane| 0xf << (lane / 4 * 4));
    assert_threads(32, "sub.s32 %r1, %t, 5; redux.sync.min.s32 %r0, %r1, -1;", |_| -5i32 as u32);
}

#[test]
fn each_half_warp_may_name_its_own_members() {
    let body = "and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; redux.sync.add.u32 %r0, %t, %r1;";
    assert_threads(32, body, |lane| if lane < 16 { 120 } else { 376 });
}

#[test]
fn a_shuffle_waits_for_members_in_another_branch() {
    let body = "setp.lt.u32 %p0, %t, 16; @%p0 bra low;
        add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra end;
        low: shfl.sync.bfly.b32 %r0, %t, 16, 31, -1; end:";
    assert_threads(32, body, |lane| if lane < 16 { lane + 116 } else { lane - 16 });
}

#[test]
fn barriers_count_votes_and_ignore_exited_threads() {
    let body = "mov.u32 %r0, 50; st.global.u32 [%mine], %r0; setp.ge.u32 %p0, %t, 50; @%p0 exit;
        bar.red.popc.u32 %r0, 0, !%p0;";
    assert_threads(128, body, |_| 50);
}

#[test]
fn threads_may_store_the_same_value() {
    assert_threads(96, "st.shared.u32 [tile], 7; ld.shared.u32 %r0, [tile];", |_| 7);
}

#[test]
fn neighbours_may_write_halves_of_one_word() {
    let body = "st.shared.u32 [%slot], 0; bar.sync 0; mad.lo.u32 %r1, %t, 2, tile; st.shared.u16 [%r1], %t;
        bar.sync 0; ld.shared.u32 %r0, [tile+4];";
    assert_threads(64, body, |_| 0x0003_0002);
}

#[test]
fn a_spin_lock_with_fences_guards_plain_accesses() {
    let body = "st.shared.v2.u32 [tile], {0, 0}; bar.sync 0;
        spin: atom.shared.cas.b32 %r1, [tile], 0, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra spin;
        ld.shared.u32 %r2, [tile+4]; add.u32 %r2, %r2, 1; st.shared.u32 [tile+4], %r2;
        membar.cta; atom.shared.exch.b32 %r1, [tile], 0;
        bar.sync 0; ld.shared.u32 %r0, [tile+4];";
    assert_threads(64, body, |_| 64);
}

#[test]
fn atomics_accumulate_across_blocks() {
    let body = "red.global.add.u32 [%in], 2; atom.global.max.s32 %r0, [%in+4], %ctaid.x;
        red.global.add.f32 [%in+8], 0.5; atom.global.inc.u32 %r0, [%in+12], 9;
        bar.sync 0; ld.volatile.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in];
        mad.wide.u32 %d0, %ctaid.x, 16, %out; st.global.v4.u32 [%d0], {%r0, %r1, %r2, %r3};";
    let (words, _) = Program { blocks: 3, input: vec![0; 4], ..Program::new(64, body) }.run().unwrap();
    assert_eq!(words[8..12], [384, 2, 96f32.to_bits(), 2]);
}

#[test]
fn an_asynchronous_copy_fills_with_zeros() {
    let body = "min.u32 %r1, %t, 4; cp.async.ca.shared.global [%slot], [%in], 4, %r1; cp.async.wait_all;
        ld.shared.u32 %r0, [%slot];";
    assert_threads(8, body, |thread| if thread == 0 { 0 } else { 100 });
    // Nothing is read, so the source may be anywhere.
    assert_threads(
        1,
        "cp.async.cg.shared.global [tile], [1], 16, 0; cp.async.wait_all; ld.shared.u32 %r0, [tile];",
        |_| 0,
    );
}

#[test]
fn counters() {
    let body = "mad.wide.u32 %d0, %t, 16, %in; ld.global.u32 %r0, [%d0];
        mad.lo.u32 %r1, %t, 16, tile; st.shared.u32 [%r1], %r0; st.shared.v4.u32 [%r1], {0, 0, 0, 0};
        ld.shared.u32 %r0, [%r1]; st.global.u32 [%mine], %r0;";
    let (_, counters) = Program { blocks: 2, ..Program::new(32, body) }.run().unwrap();
    assert_eq!((counters.global_bytes_read, counters.global_sectors_read), (2 * 128, 2 * 16));
    assert_eq!((counters.global_bytes_written, counters.global_sectors_written), (2 * 128, 2 * 4));
    assert_eq!((counters.distinct_bytes_read, counters.distinct_sectors_read), (128, 16));
    assert_eq!((counters.distinct_bytes_written, counters.distinct_sectors_written), (128, 4));
    // A stride of four words puts four lanes on a bank; the vector store has no conflict.
    assert_eq!(counters.shared_bank_conflicts, 2 * (3 + 3));
    assert_eq!(Vec::from_iter(counters.sectors_read_by_buffer.values().copied()), [2 * 16]);
    assert_eq!((counters.shared_passes, counters.global_bytes_wide), (2 * (1 + 4 + 1), 0));
    assert_eq!((counters.instructions["st.shared"], counters.warp_instructions), (2 * 2, 2 * 13));
}
