//! Parses and decodes any text. Text without a header becomes the body of a kernel, which is also run.

#![no_main]

use dsconform_emulator::{Argument, Emulator, Launch, Module, Options};

const HEADER: &str = "
.version 8.8
.target sm_90a
.address_size 64
.visible .entry body(.param .u64 buffer) {
    .reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<4>; .reg .f32 %f<4>; .reg .b64 %rd<4>; .reg .f64 %fd<4>;
    .shared .align 1024 .b8 tile[4096];
    ld.param.u64 %rd1, [buffer]; mov.u64 %rd2, 0; mov.u64 %rd3, 16;
    mov.u32 %r1, tile; mov.u32 %r2, %tid.x; mov.u32 %r3, 1;
    setp.eq.u32 %p1, %r2, 0; setp.lt.u32 %p2, %r2, 128;
";

fn run(module: &Module) {
    let mut emulator = Emulator::new(Options { step_limit: 500, ..Options::default() });
    let buffer = emulator.allocate("buffer", 1024);
    emulator.write(buffer, &[1; 1024]).unwrap();
    let args = [Argument::U64(buffer)];
    let launch = Launch {
        entry: "body",
        grid: [1; 3],
        block: [128, 1, 1],
        cluster: None,
        shared_bytes: 0,
        args: &args,
    };
    let _ = emulator.launch(module, &launch);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    if text.contains(".target") {
        let _ = Module::parse(&text).map(|module| module.check());
    } else if let Ok(module) = Module::parse(&format!("{HEADER}{text}\n}}")) {
        run(&module);
    }
});
