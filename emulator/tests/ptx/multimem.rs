//! `multimem`, on addresses that have one member.

use dsconform_emulator::Emulator;
use dsconform_emulator::FaultKind::{Misaligned, OutOfBounds, Race, Uninitialized};

use crate::Program;
use crate::faults::{assert_fault, assert_twins_of};

/// `%d0`, `%d1` and `%d2` are the multimem addresses of `%in`, `%out` and `%mine`.
fn program(target: &str, body: &str) -> Program {
    let offset = Emulator::multimem_address(0);
    let addresses =
        format!("add.u64 %d0, %in, {offset}; add.u64 %d1, %out, {offset}; add.u64 %d2, %mine, {offset};");
    Program::on(target, 64, &format!("{addresses} {body}"))
}

fn first_words(target: &str, body: &str) -> [u32; 4] {
    *program(target, body).run().unwrap().0.first_chunk().unwrap()
}

#[test]
fn a_load_returns_its_only_member_and_a_store_reaches_it() {
    let words = "{%r0, %r1, %r2, %r3}";
    let halves = "{%h0, %h1, %h2, %h3, %h4, %h5, %h6, %h7}";
    for (target, operation, form, values) in [
        ("sm_90", "add", "v4.f32", words),
        ("sm_90", "relaxed.sys.global.add.acc::f32", "v4.bf16x2", words),
        ("sm_90", "weak.max", "v8.f16", halves),
        ("sm_100a", "add.acc::f16", "v4.e4m3x4", words),
    ] {
        let body = format!(
            "multimem.ld_reduce.{operation}.{form} {values}, [%d0+16]; multimem.st.{form} [%d1], {values};"
        );
        assert_eq!(first_words(target, &body), [104, 105, 106, 107], "{form}");
    }
}

#[test]
fn reductions_from_all_blocks_add_up() {
    let body = "multimem.red.relaxed.sys.global.add.u32 [%d0], 1; multimem.red.max.s32 [%d0+4], %ctaid.x;
        multimem.red.add.v2.f32 [%d0+8], {0.5, 2.0}; setp.eq.u32 %p0, %t, 0; bar.sync 0; @!%p0 ret;
        fence.acq_rel.gpu; atom.global.add.u32 %r0, [%in+16], 1; setp.ne.u32 %p0, %r0, 2; @%p0 ret;
        multimem.ld_reduce.acquire.sys.or.b64 %d3, [%d0]; multimem.ld_reduce.acquire.sys.or.b64 %d4, [%d0+8];
        st.global.v2.u64 [%out], {%d3, %d4};";
    let program = Program { blocks: 3, input: vec![0; 5], ..program("sm_90", body) };
    assert_eq!(program.run().unwrap().0[..4], [192, 2, 96f32.to_bits(), 384f32.to_bits()]);
}

#[test]
fn bulk_copies_and_reductions_reach_the_member() {
    let wait = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    let body = format!(
        "st.shared.u32 [%slot], %t; fence.proxy.async; bar.sync 0; setp.ne.u32 %p0, %t, 0; @%p0 ret;
        multimem.cp.async.bulk.global.shared::cta.bulk_group [#], [tile], 16; {wait}
        multimem.cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%d1], [tile+32], 16; {wait}"
    );
    assert_eq!(first_words("sm_90", &body.replace('#', "%d1")), [8, 10, 12, 14]);
    assert_fault(&program("sm_90", &body).with("%out"), OutOfBounds, "no multimem address");
}

#[test]
fn multimem_addresses_and_ordinary_ones_do_not_mix() {
    for instruction in
        ["multimem.ld_reduce.add.u32 %r0, [#];", "multimem.st.u32 [#], 1;", "multimem.red.or.b32 [#], 1;"]
    {
        let words = "offset 0 of buffer `in` (1024 bytes), by an address that is no multimem address";
        assert_twins_of(&program("sm_90", instruction), ["%in", "%d0"], OutOfBounds, words);
    }
    let ordinary = program("sm_90", "ld.global.u32 %r0, [#];");
    assert_twins_of(
        &ordinary,
        ["%d0", "%in"],
        OutOfBounds,
        "the multimem address of offset 0 of buffer `in`",
    );
}

#[test]
fn the_sanitizers_watch_the_member() {
    let load = program("sm_90", "multimem.ld_reduce.add.u32 %r0, [#];");
    assert_twins_of(&load, ["%d0+1024", "%d0+1020"], OutOfBounds, "offset 1024 of buffer `in`");
    assert_twins_of(&load, ["%d0+2", "%d0+4"], Misaligned, "offset 2 of buffer `in`");
    assert_twins_of(&load, ["%d1", "%d0"], Uninitialized, "buffer `out`");
    let aliased = program("sm_90", "multimem.st.u32 [%d2], %t; # ld.global.u32 %r0, [%out];");
    assert_twins_of(&aliased, ["", "fence.proxy.alias; bar.sync 0;"], Race, "buffer `out`");
}

#[test]
fn forms_outside_the_manuals_tables_are_refused() {
    for (target, code, words) in [
        ("sm_80", "multimem.st.u32 [%d1], 0", "sm_90"),
        ("sm_90", "multimem.st.e4m3x4 [%d1], 0", "sm_100a"),
        ("sm_90", "multimem.ld_reduce.max.f32 %r0, [%d0]", "this form"),
        ("sm_90", "multimem.ld_reduce.add.f16 %h0, [%d0]", "this form"),
        ("sm_90", "multimem.red.max.f16x2 [%d0], %r0", "this form"),
        ("sm_90", "multimem.ld_reduce.add.acc::f32.u32 %r0, [%d0]", "`.acc::f32`"),
    ] {
        let error = program(target, &format!("{code};")).run().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
