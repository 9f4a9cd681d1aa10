//! Small kernels whose time follows from one line of a datasheet.

use dsconform_emulator::{Argument, Card, ChosenBlocks, Emulator, Launch, Module, Options};
use dsconform_estimate::{Estimate, Resource, estimate};

const HERTZ: f64 = 1.98e9;
const LAUNCH: f64 = 1e-6;
const BUFFER_BYTES: usize = 64 << 20;

/// Runs `body` on an H100, with `%rd1` at the thread's own 16 bytes of a buffer of zeros, and `%r1` its block.
fn run(body: &str, [blocks, threads]: [u32; 2], shared_bytes: u32, is_sampled: bool) -> Estimate {
    let ptx = format!(
        ".version 8.4\n.target sm_90a\n.address_size 64\n.visible .entry k(.param .u64 p) {{
        .reg .pred %p<4>; .reg .b32 %r<16>; .reg .b64 %rd<8>; .reg .f32 %f<16>;
        ld.param.u64 %rd1, [p]; mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ntid.x; mov.u32 %r3, %tid.x;
        mad.lo.u32 %r4, %r1, %r2, %r3; mad.wide.u32 %rd1, %r4, 16, %rd1; mov.u32 %r5, 0; mov.f32 %f1, 0f3F800000;
        {body}
        }}"
    );
    let mut emulator =
        Emulator::new(Options { card: Some(Card::H100), keeps_trace: true, ..Options::default() });
    emulator.choose_blocks(is_sampled.then_some(ChosenBlocks::Sample { counts_registers: false }));
    let buffer = emulator.attach("buffer", dsconform_tensor::untouched_zeros(BUFFER_BYTES).unwrap());
    let args = &[Argument::Bytes(buffer.to_le_bytes().to_vec())];
    let launch = Launch {
        entry: "k",
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        cluster: None,
        shared_bytes,
        args,
    };
    emulator.launch(&Module::parse(&ptx).unwrap(), &launch).unwrap();
    estimate(&emulator.take_trace().unwrap())
}

/// `step` in a loop, for as many rounds as the register or number `rounds` says.
fn repeated(step: &str, rounds: &str) -> String {
    format!("again: {step} add.u32 %r5, %r5, 1; setp.lt.u32 %p1, %r5, {rounds}; @%p1 bra again;")
}

fn assert_near(estimate: &Estimate, seconds: f64, limit: Resource) {
    let ratio = (estimate.seconds - LAUNCH) / seconds;
    assert!(
        (0.97..1.15).contains(&ratio) && estimate.limit == limit,
        "{ratio} times {seconds}: {estimate:?}"
    );
    assert!(estimate.lower_bound_seconds <= estimate.seconds);
}

const READ: &str = "ld.global.v4.u32 {%r6, %r7, %r8, %r9}, [%rd1]; setp.ne.u32 %p1, %r6, 0; @%p1 trap;";

#[test]
fn a_stream_takes_its_bytes_over_the_bandwidth() {
    let reads = (0..4).map(|part| READ.replace("[%rd1]", &format!("[%rd1 + {}]", part * BUFFER_BYTES / 4)));
    let estimate = run(&String::from_iter(reads), [(BUFFER_BYTES / 4 / 16 / 256) as u32, 256], 0, true);
    assert_near(&estimate, BUFFER_BYTES as f64 / (0.9 * 3.352e12), Resource::Memory);
    assert!(
        (estimate.lower_bound_seconds * 3.352e12 / BUFFER_BYTES as f64 - 1.0).abs() < 0.01,
        "{estimate:?}"
    );
}

#[test]
fn dependent_loads_take_their_latency() {
    let chase =
        repeated("ld.global.u64 %rd2, [%rd1]; add.u64 %rd2, %rd2, 4096; add.u64 %rd1, %rd1, %rd2;", "200");
    assert_near(&run(&chase, [1, 1], 0, false), 200.0 * 686.0 / HERTZ, Resource::Latency);
}

#[test]
fn a_load_passes_a_store_to_shared_memory_but_not_one_to_global_memory() {
    let copies = |store: &str| {
        let copy = |turn| format!("ld.global.u32 %r6, [%rd1 + {}]; {store}", 4096 * turn);
        run(&format!(".shared .b32 word; {}", String::from_iter((1..=8).map(copy))), [1, 1], 0, false)
    };
    let loads = |estimate: Estimate| ((estimate.seconds - LAUNCH) * HERTZ / 686.0).round();
    assert_eq!(
        ["st.shared.u32 [word], %r6;", "st.global.u32 [%rd1], %r6;"].map(copies).map(loads),
        [1.0, 8.0]
    );
}

#[test]
fn exponentials_take_the_special_function_units_and_their_line_is_named() {
    let exponentials = String::from_iter((2..10).map(|to| format!("ex2.approx.f32 %f{to}, %f1;")));
    let estimate = run(&repeated(&format!("\n{exponentials}\n"), "100"), [132, 512], 0, true);
    assert_near(&estimate, 800.0 * 512.0 / 16.0 / HERTZ, Resource::SpecialFunctions);
    assert_eq!((estimate.lines[0].line.as_str(), estimate.lines.len()), ("PTX line 9", 1));
}

#[test]
fn shared_memory_that_lowers_the_occupancy_adds_waves() {
    let chain = repeated("sqrt.rn.f32 %f1, %f1;", "300");
    let [roomy, cramped] = [0, 200 << 10].map(|bytes| run(&chain, [4 * 132, 32], bytes, true));
    assert_eq!((roomy.resident_blocks, cramped.resident_blocks, cramped.waves), (32, 1, 4.0));
    assert_near(&cramped, 4.0 * (roomy.seconds - LAUNCH), Resource::Latency);
}

#[test]
fn one_long_block_sets_the_time_even_if_it_was_not_traced() {
    let with_long = |block: u32| {
        let rounds = format!("setp.eq.u32 %p2, %r1, {block}; selp.u32 %r10, 2000, 100, %p2;");
        run(&(rounds + &repeated("sqrt.rn.f32 %f1, %f1;", "%r10")), [100, 32], 0, false)
    };
    let first = with_long(0);
    assert!((0..100).step_by(9).all(|block| (with_long(block).seconds / first.seconds - 1.0).abs() < 0.1));
    assert!(first.seconds > 10.0 * with_long(100).seconds - 10.0 * LAUNCH);
}

#[test]
fn a_barrier_makes_warps_wait_for_each_other() {
    // Each warp works in its own turn.
    let turns = |barrier: &str| {
        let work = "sqrt.rn.f32 %f1, %f1;".repeat(40);
        let step =
            format!("shr.u32 %r6, %r3, 5; setp.ne.u32 %p2, %r6, %r5; @%p2 bra idle; {work} idle: {barrier}");
        run(&repeated(&step, "4"), [1, 128], 0, false).seconds - LAUNCH
    };
    let ratio = turns("bar.sync 0;") / turns("");
    assert!((3.4..4.1).contains(&ratio), "{ratio}");
}
