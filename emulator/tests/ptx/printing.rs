//! `printf`, `assert`, and calls that the emulator lacks.

use dsconform_emulator::{Emulator, FaultKind, LaunchError};

use crate::{Program, source};

fn string(name: &str, text: &str) -> String {
    let bytes = Vec::from_iter(text.bytes().chain([0]).map(|byte| byte.to_string()));
    format!(".global .b8 {name}[] = {{{}}};", bytes.join(","))
}

/// Each thread prints `format` with its block, the double 0.5, its index and a string, and leaves the result in `%r0`.
fn printing(threads: u32, format: &str, after: &str) -> Program {
    let body = format!(
        ".local .align 8 .b8 list[32]; st.local.u32 [list], %ctaid.x; st.local.f64 [list+8], 0.5;
        st.local.u32 [list+16], %t; mov.u64 %d2, word; st.local.u64 [list+24], %d2;
        mov.u64 %d0, format; cvta.local.u64 %d1, list;
        again: {{ .param .b64 a; .param .b64 b; .param .b32 r; st.param.b64 [a], %d0; st.param.b64 [b], %d1;
        call.uni (r), vprintf, (a, b); ld.param.b32 %r0, [r]; }} {after}"
    );
    let strings = string("format", format) + &string("word", "ok");
    Program { source: source(&strings, &body), ..Program::new(threads, "") }
}

fn printed(program: &Program) -> (Result<u32, LaunchError>, String) {
    let mut emulator = Emulator::new(program.options);
    let (result, words) = program.run_on(&mut emulator);
    let text = emulator.take_printed();
    assert_eq!(emulator.take_printed(), "");
    (result.map(|_| words[0]), text)
}

#[test]
fn blocks_print_in_order_and_once() {
    // Reading and then writing a buffer makes the launch start again.
    let update = "ld.global.u32 %r1, [%in]; st.global.u32 [%in+4], 7; st.global.u32 [%out], %r0;";
    let (count, text) = printed(&Program { blocks: 300, ..printing(2, "%d %.1f %u %s\n", update) });
    let lines = (0..600).map(|thread| format!("{} 0.5 {} ok\n", thread / 2, thread % 2));
    assert_eq!((count, text), (Ok(4), lines.collect()));
}

#[test]
fn what_was_printed_before_a_fault_is_kept() {
    let (result, text) =
        printed(&Program { blocks: 5, ..printing(1, "%d;", "setp.eq.u32 %p0, %ctaid.x, 2; @%p0 trap;") });
    assert!(matches!(result, Err(LaunchError::Fault(_))));
    assert_eq!(text, "0;1;2;");
}

#[test]
fn a_format_that_reads_too_much_is_a_fault() {
    let (result, _) = printed(&printing(1, "%d %f %s", ""));
    assert!(matches!(result, Err(LaunchError::Fault(fault)) if fault.kind == FaultKind::OutOfBounds));
}

#[test]
fn the_buffer_has_a_limit() {
    let (result, text) = printed(&printing(32, "%4000d", "bra again;"));
    assert!(matches!(result, Err(LaunchError::Fault(fault)) if fault.kind == FaultKind::StepLimit));
    assert!(text.len() < (1 << 20) + 100 && text.ends_with("1 MiB buffer of printf]\n"));
}

#[test]
fn a_failed_assertion_gives_its_message_file_and_line() {
    let strings = string("message", "n < 4") + &string("file", "norm.cu") + &string("function", "norm()");
    let body = "setp.eq.u32 %p0, %t, #; mov.u64 %d0, message; mov.u64 %d1, file; mov.u64 %d2, function;
        { .param .b64 a; .param .b64 b; .param .b32 c; .param .b64 d; .param .b64 e; st.param.b64 [a], %d0;
        st.param.b64 [b], %d1; st.param.b32 [c], 17; st.param.b64 [d], %d2; st.param.b64 [e], 1;
        @%p0 call __assertfail, (a, b, c, d, e); }";
    let program = Program { source: source(&strings, body), ..Program::new(8, "") };
    let error = program.with("5").run().unwrap_err().to_string();
    assert!(error.starts_with("trap: block (0, 0, 0), thread (5, 0, 0)"), "{error}");
    assert!(error.ends_with("fails the assertion `n < 4` at norm.cu:17, in norm()"), "{error}");
    program.with("8").run().unwrap();
}

#[test]
fn a_call_that_the_emulator_lacks_matters_only_if_it_is_reached() {
    let body = "setp.eq.u32 %p0, %t, #; { .param .b64 a; .param .b64 r; @%p0 call (r), malloc, (a); }";
    let program = Program::new(8, body);
    program.with("8").run().unwrap();
    let error = program.with("3").run().unwrap_err();
    assert!(
        matches!(&error, LaunchError::Instruction { reason, .. } if reason.contains("`malloc`")),
        "{error}"
    );
}
