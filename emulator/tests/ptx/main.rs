//! Small PTX programs, run through the public API.

mod arithmetic;
mod blackwell;
mod calls;
mod cards;
mod faults;
mod hazards;
mod hopper;
mod input;
mod matrices;
mod multimem;
mod narrow;
mod ordering;
mod printing;
mod random_races;
mod rare_forms;
mod records;
mod sparse;
mod tensor_maps;
mod threads;

use dsconform_emulator::{Argument, Counters, Emulator, Launch, LaunchError, Module, Options};

const OUTPUT_WORDS: usize = 1024;

/// A kernel `test(in, out)` around `body`, which starts on line 10 and may use these registers:
///
/// - `%t`, the thread, and `%in` and `%out`, the buffers;
/// - `%mine`, the thread's word of `out`, and `%slot`, its word of the 1024 bytes of shared `tile`;
/// - `%p0`, `%h0`, `%r0`, `%d0` and so on: predicates and 16, 32 and 64 bits.
fn source(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.4\n.target sm_80\n.address_size 64 {declarations}
        .visible .entry test(.param .u64 in, .param .u64 out) {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %slot; .reg .b64 %d<8>, %in, %out, %mine;
        .shared .align 16 .b8 tile[1024];
        ld.param.u64 %in, [in]; ld.param.u64 %out, [out];
        mov.u32 %t, %tid.x; mad.wide.u32 %mine, %t, 4, %out;
        mad.lo.u32 %slot, %t, 4, tile;
        {body}
        }}"
    )
}

#[derive(Clone)]
struct Program {
    source: String,
    threads: u32,
    blocks: u32,
    cluster: Option<[u32; 3]>,
    input: Vec<u32>,
    options: Options,
}

impl Program {
    /// One block, whose input is the numbers from 100 on.
    fn new(threads: u32, body: &str) -> Self {
        let options = Options { step_limit: 200_000, ..Options::default() };
        Self {
            source: source("", body),
            threads,
            blocks: 1,
            cluster: None,
            input: (100..356).collect(),
            options,
        }
    }

    fn on(target: &str, threads: u32, body: &str) -> Self {
        let program = Self::new(threads, body);
        Self { source: program.source.replace("sm_80", target), ..program }
    }

    fn hopper(threads: u32, body: &str) -> Self {
        Self::on("sm_90a", threads, body)
    }

    /// The program with `text` in place of its `#`.
    fn with(&self, text: &str) -> Self {
        Self { source: self.source.replace('#', text), ..self.clone() }
    }

    #[track_caller]
    fn replacing(&self, old: &str, new: &str) -> Self {
        assert!(self.source.contains(old), "{old}");
        Self { source: self.source.replace(old, new), ..self.clone() }
    }

    fn run(&self) -> Result<(Vec<u32>, Counters), LaunchError> {
        let (result, words) = self.run_on(&mut Emulator::new(self.options));
        Ok((words, result?))
    }

    /// The launch's result, and the words that it left in `out`.
    fn run_on(&self, emulator: &mut Emulator) -> (Result<Counters, LaunchError>, Vec<u32>) {
        let module = Module::parse(&self.source).unwrap();
        let input = emulator.allocate("in", 4 * self.input.len());
        let output = emulator.allocate("out", 4 * OUTPUT_WORDS);
        emulator.write(input, bytemuck::cast_slice(&self.input)).unwrap();
        let grid = [self.blocks, 1, 1];
        let block = [self.threads, 1, 1];
        let args = &[Argument::U64(input), Argument::U64(output)];
        let result = emulator.launch(
            &module,
            &Launch { entry: "test", grid, block, cluster: self.cluster, shared_bytes: 0, args },
        );
        let mut words = vec![0; OUTPUT_WORDS];
        emulator.read(output, bytemuck::cast_slice_mut(&mut words)).unwrap();
        (result, words)
    }

    /// The same program under several orders of its warps.
    fn seeds(&self) -> impl Iterator<Item = Self> {
        (0..8).map(|seed| Self { options: Options { seed, ..self.options }, ..self.clone() })
    }
}

/// Checks what each thread leaves in `%r0`.
#[track_caller]
fn assert_threads(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    let expected: Vec<u32> = (0..threads).map(expected).collect();
    for program in Program::new(threads, &format!("{body} st.global.u32 [%mine], %r0;")).seeds() {
        assert_eq!(program.run().unwrap().0[..threads as usize], expected, "{body}");
    }
}
