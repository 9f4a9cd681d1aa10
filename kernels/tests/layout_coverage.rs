//! Our kernels and the emulator could share a misreading of a fragment layout or a swizzle. So each such form that
//! the kernels use must also give the right answer in a kernel from Triton, or be admitted in `docs/emulator.md`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

type Forms = BTreeSet<String>;

const LAYOUT_BEARING: [&str; 8] = [
    "mma.",
    "wmma.",
    "wgmma.mma_async.",
    "ldmatrix.",
    "stmatrix.",
    "movmatrix.",
    "cp.async.bulk.tensor.",
    "cp.reduce.async.bulk.tensor.",
];
/// Modifiers that do not change where an element goes.
const NEUTRAL: [&str; 4] = ["sync", "aligned", "tile", "L2::cache_hint"];
const SWIZZLES: [u32; 4] = [0, 32, 64, 128];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn entries(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(in_repository(folder)).unwrap().map(|entry| entry.unwrap().path())
}

/// The layouts that an instruction's text shows.
fn instruction_forms(ptx: &str) -> Forms {
    let code: Vec<_> = ptx.lines().map(|line| line.split("//").next().unwrap_or(line)).collect();
    code.join(" ").split(';').filter_map(instruction_form).collect()
}

fn instruction_form(statement: &str) -> Option<String> {
    let mut words = statement.split(|c: char| c.is_whitespace() || "{}[".contains(c));
    let opcode = words.find(|word| LAYOUT_BEARING.iter().any(|prefix| word.starts_with(prefix)))?;
    let parts = opcode.split('.').filter(|part| !NEUTRAL.contains(part));
    let parts: Vec<_> =
        parts.map(|part| if part.starts_with("shared::") { "shared" } else { part }).collect();
    let mut form = parts.join(".");
    if opcode.starts_with("wgmma") {
        let (_, operands) = statement.split_once(opcode)?;
        if operands.matches('{').count() > 1 {
            form += " with A in registers";
        }
    }
    Some(form)
}

/// Descriptors and tensor maps are data, which the PTX does not show: a kernel that has any may have every kind.
fn run_time_forms(instructions: &Forms) -> Forms {
    let uses = |part: &str| instructions.iter().any(|form| form.contains(part));
    let kinds =
        [("wgmma", "descriptor K-major"), ("wgmma", "descriptor MN-major"), (".tensor.", "tensor map")];
    let used = kinds.into_iter().filter(|(part, _)| uses(part));
    used.flat_map(|(_, kind)| SWIZZLES.map(|bytes| format!("{kind} swizzle {bytes}"))).collect()
}

/// What the correct Triton kernels of the corpus use. The emulator's `corpus` test holds each to its answer.
fn covered_forms() -> Forms {
    let mut forms = Forms::new();
    for case in entries("emulator/tests/corpus") {
        let check = fs::read_to_string(case.join("check.json")).unwrap();
        if check.contains(r#""compiler": "triton "#) && case.join("expected.safetensors").exists() {
            let instructions = instruction_forms(&fs::read_to_string(case.join("kernel.ptx")).unwrap());
            let is_recorded = |form: &String| check.contains(&format!("{form:?}"));
            forms.extend(run_time_forms(&instructions).into_iter().filter(is_recorded));
            forms.extend(instructions);
        }
    }
    forms
}

/// The forms in the list under the heading "Exceptions".
fn documented_exceptions() -> Forms {
    let page = fs::read_to_string(in_repository("docs/emulator.md")).unwrap();
    let (_, rest) = page.split_once("# Exceptions\n").expect("docs/emulator.md has a section for exceptions");
    let section = rest.lines().take_while(|line| !line.starts_with('#'));
    section.filter_map(|line| Some(line.strip_prefix("- `")?.split_once('`')?.0.to_owned())).collect()
}

#[test]
fn forms_without_a_triton_witness_are_exactly_those_in_the_docs() {
    let files = entries("kernels/ptx").filter(|path| path.extension().is_some_and(|end| end == "ptx"));
    let mut used: Forms =
        files.flat_map(|path| instruction_forms(&fs::read_to_string(path).unwrap())).collect();
    assert!(!used.is_empty(), "MLA decode uses tensor cores, so the search for forms is broken");
    used.extend(run_time_forms(&used));
    assert_eq!(&used - &covered_forms(), documented_exceptions());
}

#[test]
fn triton_covers_every_descriptor_and_tensor_map() {
    let covered = covered_forms();
    let every_kind = run_time_forms(&covered);
    assert_eq!(every_kind.len(), 3 * SWIZZLES.len());
    assert_eq!(&every_kind - &covered, Forms::new());
}

#[test]
fn forms_keep_what_moves_elements_and_drop_the_rest() {
    let ptx = "// mma.in.a.comment;
        @%p1 ldmatrix.sync.aligned.m8n8.x2.trans.shared::cta.b16 {%r1, %r2}, [%r3];
        { wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r1, %r2}, %rd1, %rd2, p, 1, 1, 0, 0; }
        wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r1, %r2},
            {%r3, %r4, %r5, %r6}, %rd2, p, 1, 1, 0;
        wgmma.fence.sync.aligned;";
    let expected = [
        "ldmatrix.m8n8.x2.trans.shared.b16",
        "wgmma.mma_async.m64n8k16.f16.f16.f16",
        "wgmma.mma_async.m64n8k16.f16.f16.f16 with A in registers",
    ];
    assert_eq!(Vec::from_iter(instruction_forms(ptx)), expected);
}
