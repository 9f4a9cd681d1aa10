//! Hopper's asynchronous instructions and clusters, where the corpus of compiled kernels does not reach.

use dsconform_emulator::FaultKind::{Deadlock, Misaligned, OutOfBounds, Race, Uninitialized};
use dsconform_emulator::TensorMap;
use dsconform_tensor::DType;

use crate::Program;
use crate::faults::{assert_fault, assert_twins_of};

/// Thread 0, in which `%p0` holds, sets up the mbarrier `full` for one arrival.
const SET_UP: &str = ".shared .b64 full; setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [full], 1;
    fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;";
const TRY: &str = "mbarrier.try_wait.parity.shared.b64 %p1, [full], 0;";
const LOAD: &str = "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes";
pub const CLUSTER_SYNC: &str = "barrier.cluster.arrive; barrier.cluster.wait;";

fn wait() -> String {
    format!("{{ again: {TRY} @!%p1 bra again; }}")
}

fn expect(bytes: &str) -> String {
    format!("@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [full], {bytes};")
}

pub fn block(body: &str) -> Program {
    Program::hopper(128, &format!("{SET_UP} {body}"))
}

/// A cluster of two, where `%r9` is the other's rank and `%r10` the thread's `%slot` there.
pub fn pair(body: &str) -> Program {
    let peer = "xor.b32 %r9, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r10, %slot, %r9;";
    Program { blocks: 2, cluster: Some([2, 1, 1]), ..block(&format!("{peer} {body}")) }
}

#[test]
fn a_copy_never_looks_complete_early() {
    let read = "ld.shared.u32 %r0, [%slot];";
    let early = "before the wait for the asynchronous copy";
    let once = block(&format!("{} {LOAD} [tile], [%in], 512, [full]; bar.sync 0; # {read}", expect("512")));
    assert_twins_of(&once, [TRY, &wait()], Race, early);
    let halves = format!("{LOAD} [tile], [%in], 256, [full]; {LOAD} [tile+256], [%in], 256, [full];");
    assert_twins_of(
        &block(&format!("{} {halves} {} {read}", expect("#"), wait())),
        ["256", "512"],
        Race,
        early,
    );
}

#[test]
fn a_phase_that_cannot_complete_is_a_deadlock() {
    let program = block(&format!("{} {LOAD} [tile], [%in], 64, [full]; {}", expect("#"), wait()));
    assert_twins_of(&program, ["80", "64"], Deadlock, "lacks 0 arrivals and 16 bytes");
}

#[test]
fn a_wait_that_gives_up_is_no_deadlock() {
    let body = format!(
        "mov.u32 %r0, 0; again: {TRY} add.u32 %r0, %r0, 1; setp.lt.and.u32 %p2, %r0, 9, !%p1; @%p2 bra again;
        st.global.u32 [%mine], %r0;"
    );
    assert_eq!(block(&body).run().unwrap().0[127], 9);
}

#[test]
fn an_mbarrier_must_be_valid() {
    let program = block(&format!("@%p0 #; bar.sync 0; {}", expect("0")));
    for broken in ["mbarrier.inval.shared.b64 [full]", "st.shared.u64 [full], 0"] {
        assert_twins_of(&program, [broken, "membar.cta"], Uninitialized, "no valid mbarrier");
    }
    assert_twins_of(
        &block("@%p0 mbarrier.arrive.shared.b64 _, [full], #;"),
        ["2", "1"],
        Race,
        "more arrivals",
    );
}

#[test]
fn ampere_copies_can_signal_an_mbarrier() {
    let body =
        "@%p0 cp.async.ca.shared.global [tile], [%in], 4; @%p0 cp.async.mbarrier.arrive.shared.b64 [full];
        @%p0 mbarrier.arrive.shared.b64 _, [full]; # ld.shared.u32 %r0, [tile];";
    assert_twins_of(&block(body), ["bar.sync 0;", &wait()], Race, "asynchronous copy");
}

#[test]
fn a_bulk_store_is_visible_only_after_its_full_wait() {
    let body = "st.shared.u32 [%slot], %t; fence.proxy.async.shared::cta; bar.sync 0;
        @%p0 cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 512; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group# 0; bar.sync 0; st.shared.u32 [%slot], 0; ld.global.u32 %r0, [%mine];";
    assert_twins_of(&block(body), [".read", ""], Race, "buffer `out`");
}

#[test]
fn a_proxy_fence_covers_only_its_space() {
    let body = format!(
        "st.global.u32 [%mine], %t; fence.proxy.async.#; bar.sync 0; {} {LOAD} [tile], [%out], 512, [full]; {}",
        expect("512"),
        wait()
    );
    assert_twins_of(&block(&body), ["shared::cta", "global"], Race, "no `fence.proxy.async`");
}

#[test]
fn a_block_may_use_its_peers_memory_only_while_both_run() {
    let store = "st.shared::cluster.u32 [%r10], %t;";
    assert_twins_of(&pair(&format!("{store} #")), ["", CLUSTER_SYNC], Race, "exits without waiting");
    assert_twins_of(
        &pair(&format!("st.shared#.u32 [%r10], 0; {CLUSTER_SYNC}")),
        ["", "::cluster"],
        OutOfBounds,
        "rank",
    );
    let body = format!("{store} barrier.cluster.arrive#; barrier.cluster.wait; ld.shared.u32 %r0, [%slot];");
    assert_twins_of(&pair(&body), [".relaxed", ".release"], Race, "no barrier");
    let early = pair(&format!("{store} {CLUSTER_SYNC}"));
    assert_fault(
        &Program { source: early.source.replacen(CLUSTER_SYNC, "", 1), ..early },
        Race,
        "has started",
    );
}

#[test]
fn asynchronous_stores_and_copies_reach_the_peer() {
    let program = pair(&format!(
        "mapa.shared::cluster.u32 %r11, full, %r9; mad.lo.u32 %r1, %r9, 1000, %t; {} # {}
        ld.shared.u32 %r0, [%slot+512]; mad.wide.u32 %d0, %ctaid.x, 512, %mine; st.global.u32 [%d0], %r0; {CLUSTER_SYNC}",
        expect("512"),
        wait()
    ));
    for send in [
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r10+512], %r1, [%r11];",
        "st.shared.u32 [%slot], %r1; fence.proxy.async; bar.sync 0;
        @%p0 cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r10+512], [tile], 512, [%r11];",
    ] {
        for program in program.with(send).seeds() {
            assert_eq!(program.run().unwrap().0[..256], Vec::from_iter((0..128).chain(1000..1128)));
        }
    }
}

#[test]
fn cluster_sizes_are_limited() {
    for (blocks, size, words) in [(16, 16, "1 to 8 blocks"), (3, 2, "no multiple"), (2, 0, "1 to 8 blocks")] {
        let error = Program { blocks, cluster: Some([size, 1, 1]), ..block("") }.run().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// Builds a map of `in` as 256 words, and loads the box of 8 that starts at word 252.
fn device_built_map() -> Program {
    let replace = "@%p0 tensormap.replace.tile";
    block(&format!(
        "st.shared.u32 [%slot], 0; bar.sync 0; {replace}.global_address.shared::cta.b1024.b64 [tile], %in;
        {replace}.global_dim.shared::cta.b1024.b32 [tile], 0, 256; {replace}.box_dim.shared::cta.b1024.b32 [tile], 0, 8;
        {replace}.element_stride.shared::cta.b1024.b32 [tile], 0, 1; {replace}.elemtype.shared::cta.b1024.b32 [tile], 2;
        bar.sync 0; setp.lt.u32 %p2, %t, 32;
        @%p2 tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%out+128], [tile], 128;
        fence.proxy.tensormap::generic.acquire.gpu [%out+128], 128; fence.proxy.async; {}
        @%p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [tile+256], [%out+128, {{252}}], [full];
        {} @%p0 ld.shared.v2.u32 {{%r0, %r1}}, [tile+264]; @%p0 ld.shared.v2.u32 {{%r2, %r3}}, [tile+272];
        @%p0 st.global.v4.u32 [%out], {{%r0, %r1, %r2, %r3}};",
        expect("32"),
        wait()
    ))
}

#[test]
fn pairs_of_integers_do_not_carry_into_each_other() {
    for (instruction, expected) in [
        ("add.s16x2 %r0, 0x0001ffff, 0x00020003", 0x0003_0002),
        ("max.u16x2 %r0, 0x0001ffff, 0x00020003", 0x0002_ffff),
        ("max.s16x2 %r0, 0x0001ffff, 0x00020003", 0x0002_0003),
        ("min.relu.s16x2 %r0, 0x0001ffff, 0x00020003", 0x0001_0000),
    ] {
        let program = Program::hopper(1, &format!("{instruction}; st.global.u32 [%mine], %r0;"));
        assert_eq!(program.run().unwrap().0[0], expected, "{instruction}");
    }
}

#[test]
fn a_load_may_finish_the_last_16_bytes_of_its_buffer_and_reads_poison_there() {
    let mut program = device_built_map();
    program.input.pop();
    assert_eq!(program.run().unwrap().0[..2], [354, u32::MAX]);
}

#[test]
fn tensor_copies_keep_the_gpus_rules() {
    let program = device_built_map();
    assert_eq!(program.run().unwrap().0[..4], [354, 355, 0, 0]);
    for (from, to, kind, words) in [
        ("fence.proxy.tensormap::generic.acquire.gpu [%out+128], 128;", "", Race, "`fence.proxy.tensormap`"),
        ("%out+128", "%out+160", Misaligned, "tensor map"),
        ("[tile+256]", "[tile+272]", Misaligned, "offset 272"),
        ("{252}", "{251}", Misaligned, "boxes that start"),
        ("0, 8;", "0, 6;", Misaligned, "box rows"),
        ("0, 8;", "0, 260;", OutOfBounds, "1 to 256"),
        ("0, 256;", "0, 260;", OutOfBounds, "buffer `in`"),
    ] {
        assert_fault(&Program { source: program.source.replace(from, to), ..program.clone() }, kind, words);
    }
}

#[test]
fn the_encoder_refuses_what_a_driver_would() {
    let map = TensorMap {
        address: 256,
        dtype: DType::F16,
        shape: &[9, 72],
        strides: &[144],
        box_shape: &[8, 64],
        swizzle: 128,
    };
    map.encode().unwrap();
    for (broken, words) in [
        (TensorMap { address: 8, ..map }, "address"),
        (TensorMap { strides: &[146], ..map }, "strides"),
        (TensorMap { swizzle: 64, ..map }, "swizzle"),
        (TensorMap { box_shape: &[257, 64], ..map }, "1 to 256"),
        (TensorMap { box_shape: &[64], ..map }, "dimensions"),
    ] {
        assert!(broken.encode().unwrap_err().contains(words));
    }
}

/// Multiplies ones by ones into `%r0` to `%r3`, with `scale` on the second factor, and then runs `rest`.
fn multiplying(scale: i32, rest: &str) -> Program {
    block(&format!(
        "mov.b32 %r4, 0x3c003c00; st.shared.u32 [%slot], %r4; fence.proxy.async; bar.sync 0;
        mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r0, %r1, %r2, %r3}}, {{%r4, %r4, %r4, %r4}}, %d0, 0, 1, {scale}, 0;
        wgmma.commit_group.sync.aligned; {rest}"
    ))
}

/// A has 16 rows of 32 bytes, which are also B. The other warps' rows are never written.
#[test]
fn wgmma_may_run_past_its_tile_if_those_rows_are_dropped() {
    let program = Program::hopper(
        128,
        "st.shared.u32 [%slot], 0; fence.proxy.async; bar.sync 0;
        mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; or.b64 %d0, %d0, 0x1000080000; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d0, %d0, 0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; add.f32 %r4, %r0, %r3;
        setp.lt.u32 %p0, %t, #; @%p0 st.global.u32 [%mine], %r4;",
    );
    let program = Program { source: program.source.replace("tile[1024]", "tile[2048]"), ..program };
    assert_twins_of(&program, ["33", "32"], Uninitialized, "wgmma.mma_async");
}

#[test]
fn the_registers_of_wgmma_are_off_limits_until_its_wait() {
    let waiting =
        |rest: &str| multiplying(1, &format!("mov.b32 %r5, %r1; wgmma.wait_group.sync.aligned #; {rest}"));
    assert_twins_of(&waiting("add.f32 %r6, %r5, %r5;"), ["1", "0"], Race, "reads a register");
    assert_twins_of(&waiting("mov.b32 %r4, 0;"), ["1", "0"], Race, "writes a register");
    assert_twins_of(&waiting("bar.sync 0; st.shared.u32 [%slot], 0;"), ["1", "0"], Race, "asynchronous read");
    let program = multiplying(-1, "wgmma.wait_group.sync.aligned 0; st.global.u32 [%mine], %r3;");
    assert_eq!(program.run().unwrap().0[..128], [(-16f32).to_bits(); 128]);
    assert_fault(&Program { threads: 96, ..program.clone() }, Deadlock, "whole warpgroup");
    let source = program.source.replace("wgmma.fence.sync.aligned;", "");
    assert_fault(&Program { source, ..program }, Race, "no `wgmma.fence`");
}
