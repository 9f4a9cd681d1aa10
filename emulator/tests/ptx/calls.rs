//! Recursive calls, and calls through pointers.

use dsconform_emulator::FaultKind::{OutOfBounds, Race, Trap, Uninitialized};
use dsconform_emulator::LaunchError;

use crate::faults::{assert_fault, assert_twins_of};
use crate::{Program, source};

const REGISTERS: &str = ".reg .pred %p<2>; .reg .b32 %r<8>; .reg .b64 %d<4>;";

/// A function from `%r0` to `%r0`.
fn function(name: &str, body: &str) -> String {
    format!(
        ".func (.param .b32 result) {name}(.param .b32 argument) {{ {REGISTERS}
        ld.param.u32 %r0, [argument]; {body} done: st.param.b32 [result], %r0; ret; }}"
    )
}

/// Calls such a function. `list` is empty, or a comma and the targets of an indirect call.
fn call(result: &str, callee: &str, argument: &str, list: &str) -> String {
    format!(
        "{{ .param .b32 a; .param .b32 r; st.param.b32 [a], {argument}; call (r), {callee}, (a){list};
        ld.param.b32 {result}, [r]; }}"
    )
}

fn program(declarations: &str, body: &str) -> Program {
    Program {
        source: source(declarations, &format!("{body} st.global.u32 [%mine], %r0;")),
        ..Program::new(40, "")
    }
}

#[track_caller]
fn assert_threads(program: &Program, expected: impl Fn(u32) -> u32) {
    for program in program.seeds() {
        assert_eq!(program.run().unwrap().0[..40], Vec::from_iter((0..40).map(&expected)));
    }
}

#[test]
fn each_lane_recurses_to_its_own_depth_and_the_warp_meets_again() {
    let fibonacci = function(
        "f",
        &format!(
            "setp.lt.u32 %p0, %r0, 2; @%p0 bra done; sub.u32 %r1, %r0, 1; sub.u32 %r2, %r0, 2; {} {}
            add.u32 %r0, %r3, %r4;",
            call("%r3", "f", "%r1", ""),
            call("%r4", "f", "%r2", "")
        ),
    );
    let body = format!("rem.u32 %r1, %t, 9; {}", call("%r0", "f", "%r1", ""));
    assert_threads(&program(&fibonacci, &body), |thread| [0, 1, 1, 2, 3, 5, 8, 13, 21][thread as usize % 9]);
    let active = program(&fibonacci, &format!("{body} activemask.b32 %r0;"));
    assert_threads(&active, |thread| if thread < 32 { u32::MAX } else { 0xff });
}

#[test]
fn functions_may_call_each_other_and_hold_a_barrier() {
    let step = |name, other, at_zero: u32| {
        let body =
            format!("setp.eq.u32 %p0, %r0, 0; sub.u32 %r1, %r0, 1; mov.u32 %r0, {at_zero}; @%p0 bra done;");
        function(name, &format!("{body} bar.sync 0; {}", call("%r0", other, "%r1", "")))
    };
    let declarations = step("even", "odd", 1) + &step("odd", "even", 0);
    let program = program(&declarations, &call("%r0", "even", "#", ""));
    assert_threads(&program.with("6"), |_| 1);
    assert_threads(&program.with("7"), |_| 0);
}

/// Each call passes the address of its own variable, to which the next one adds its own.
#[test]
fn each_call_has_its_own_local_variables() {
    let sum = format!(
        ".func sum(.param .b64 outer, .param .b32 count) {{ .local .align 16 .b8 own[16]; {REGISTERS}
        ld.param.u32 %r0, [count]; mov.u64 %d0, own+4; cvta.local.u64 %d0, %d0; st.u32 [%d0], %r0;
        setp.ne.u32 %p0, %r0, 0; sub.u32 %r1, %r0, 1;
        {{ .param .b64 a; .param .b32 b; st.param.b64 [a], %d0; st.param.b32 [b], %r1; @%p0 call sum, (a, b); }}
        ld.param.u64 %d1, [outer]; ld.local.u32 %r2, [own+#]; ld.u32 %r3, [%d1]; add.u32 %r3, %r3, %r2; st.u32 [%d1], %r3; }}"
    );
    let body = ".local .b32 total; st.local.u32 [total], 1000; mov.u64 %d0, total; cvta.local.u64 %d0, %d0;
        { .param .b64 a; .param .b32 b; st.param.b64 [a], %d0; st.param.b32 [b], %t; call sum, (a, b); }
        ld.local.u32 %r0, [total];";
    assert_threads(&program(&sum, body).with("4"), |thread| 1000 + thread * (thread + 1) / 2);
}

/// The outer call writes `%r5` and `own`, and the inner one returns what `#` reads.
#[test]
fn a_call_does_not_inherit_the_registers_or_the_frame_of_another() {
    let body = format!(
        ".local .b32 own; setp.eq.u32 %p0, %r0, 0; @%p0 bra inner; mov.u32 %r5, 1; st.local.u32 [own], 1; {} bra done;
        inner: # mov.u32 %r7, %tid.x; mad.wide.u32 %d0, %r7, 4, seen; st.global.u32 [%d0], %r0;",
        call("%r0", "f", "0", "")
    );
    let declarations = format!(".global .b32 seen[40]; {}", function("f", &body));
    let program = program(&declarations, &(call("%r0", "f", "1", "") + &call("%r0", "f", "0", "")));
    assert_twins_of(&program, ["mov.u32 %r0, %r5;", ""], Uninitialized, "a register that nothing");
    assert_twins_of(&program, ["ld.local.u32 %r0, [own];", ""], Uninitialized, "of local memory");
}

#[test]
fn an_undefined_value_stays_so_across_a_recursive_call() {
    let body = format!(
        "mov.u32 %r5, 0; setp.eq.u32 %p0, %r0, 0; @%p0 bra done; ld.shared.u32 %r5, [unwritten]; {}
        st.global.u32 [seen], #;",
        call("%r0", "f", "0", "")
    );
    let declarations = format!(".global .b32 seen; .shared .b32 unwritten; {}", function("f", &body));
    let program = program(&declarations, &call("%r0", "f", "1", ""));
    assert_twins_of(&program, ["%r5", "%r0"], Uninitialized, "shared `unwritten`");
}

#[test]
fn the_stack_has_a_depth_and_a_size() {
    let descending = |locals: &str| {
        let body = format!("{locals} setp.eq.u32 %p0, %r0, 1; @%p0 bra done; sub.u32 %r0, %r0, 1;");
        let declarations = function("f", &(body + &call("%r0", "f", "%r0", "")));
        Program { threads: 1, ..program(&declarations, &call("%r0", "f", "#", "")) }
    };
    assert_twins_of(&descending(""), ["1025", "1024"], OutOfBounds, "1024 calls deep");
    assert_twins_of(&descending(".local .b8 large[4000];"), ["5", "4"], OutOfBounds, "overflows its stack");
}

/// `table` has two functions of one signature, a third of another, one that is only declared, and null.
fn dispatching(index: &str, list: &str) -> Program {
    let declarations = format!(
        "{} {} .func other() {{ ret; }} .extern .func elsewhere();
        .global .u64 table[5] = {{double, square, other, elsewhere, 0}}; .const .u64 pair[2] = {{double, square}};",
        function("double", "add.u32 %r0, %r0, %r0; #"),
        function("square", "mul.lo.u32 %r0, %r0, %r0;")
    );
    let body = format!(
        "prototype: .callprototype (.param .b32 _) _ (.param .b32 _); both: .calltargets double, square;
        first: .calltargets double; and.b32 %r1, %t, 1; mad.wide.u32 %d0, {index}, 8, table; ld.global.u64 %d1, [%d0]; {}",
        call("%r0", "%d1", "%t", &format!(", {list}"))
    );
    program(&declarations, &body)
}

#[test]
fn lanes_call_different_functions_through_a_table() {
    for list in ["prototype", "both", "pair"] {
        assert_threads(&dispatching("%r1", list).with(""), |thread| {
            thread * if thread % 2 == 0 { 2 } else { thread }
        });
    }
}

#[test]
fn an_instruction_takes_the_address_of_a_function() {
    for (bits, register) in [(64, "%d1"), (32, "%r1")] {
        let body = format!(
            "prototype: .callprototype (.param .b32 _) _ (.param .b32 _); mov.u{bits} {register}, next; {}",
            call("%r0", register, "%t", ", prototype")
        );
        assert_threads(&program(&function("next", "add.u32 %r0, %r0, 1;"), &body), |thread| thread + 1);
    }
}

#[test]
fn a_pointer_must_lead_to_a_function_that_fits() {
    assert_fault(&dispatching("2", "prototype").with(""), Trap, "calls `other`, which does not fit");
    assert_fault(&dispatching("%r1", "first").with(""), Trap, "calls `square`, which does not fit");
    assert_fault(&dispatching("4", "prototype").with(""), Trap, "the address 0x0");
    let unwritten = dispatching("0", "prototype").with("").replacing("ld.global.u64 %d1, [%d0];", "");
    assert_fault(&unwritten, Uninitialized, "a register that nothing");
}

#[test]
fn what_a_pointer_could_reach_may_be_lacking_until_it_does() {
    let lacking = "tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r0}];";
    assert_threads(&dispatching("1", "prototype").with(lacking), |thread| thread * thread);
    for (index, words) in [("0", "lacks this instruction"), ("3", "the module does not define")] {
        let error = dispatching(index, "prototype").with(lacking).run().unwrap_err();
        assert!(
            matches!(&error, LaunchError::Instruction { reason, .. } if reason.contains(words)),
            "{error}"
        );
    }
}

#[test]
fn races_are_found_within_a_called_function() {
    let program = dispatching("0", "prototype").with(".shared .b32 common; st.shared.u32 [common], #;");
    assert_twins_of(&program, ["%r0", "1"], Race, "shared `common`");
}
