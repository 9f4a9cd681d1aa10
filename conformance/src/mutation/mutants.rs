//! Mechanical changes to one instruction of a PTX file. None changes a type, so the result still assembles.

use std::collections::BTreeMap;

use dsconform_tensor::Generator;

/// The kinds of change, by the names that ids use.
const KINDS: [(&str, Change); 5] = [
    ("constant", change_constant),
    ("comparison", change_comparison),
    ("operand", change_operand),
    ("operation", change_operation),
    ("barrier", remove_barrier),
];

/// The changed instruction, if this kind applies to it.
type Change = fn(&Instruction, &mut Generator) -> Option<String>;

/// A PTX file with one line changed.
#[derive(Clone, Debug)]
pub(super) struct Mutant {
    pub(super) kind: &'static str,
    /// Counted from 1.
    pub(super) line: usize,
    pub(super) entry: String,
    /// `FILE:LINE` in the CUDA source.
    pub(super) source: String,
    pub(super) original: String,
    pub(super) mutated: String,
}

impl Mutant {
    pub(super) fn applied_to(&self, ptx: &str) -> String {
        let line = |(index, line)| if index + 1 == self.line { self.mutated.as_str() } else { line };
        Vec::from_iter(ptx.lines().enumerate().map(line)).join("\n")
    }
}

/// A line that holds one whole instruction.
struct Instruction<'a> {
    text: &'a str,
    opcode: &'a str,
    /// The registers and immediates that it reads, each with its offset in `text`.
    reads: Vec<(usize, &'a str)>,
    /// The registers that earlier instructions of its kernel wrote, in order.
    earlier: &'a [&'a str],
}

impl Instruction<'_> {
    fn with(&self, (start, old): (usize, &str), new: &str) -> String {
        format!("{}{new}{}", &self.text[..start], &self.text[start + old.len()..])
    }

    fn with_opcode(&self, opcode: &str) -> String {
        self.text.replacen(self.opcode, opcode, 1)
    }
}

/// Every mutant of `ptx`: one of each kind for each instruction. A mutant depends only on its line and kind.
pub(super) fn all_mutants(ptx: &str) -> Vec<Mutant> {
    let files = BTreeMap::from_iter(ptx.lines().filter_map(|line| {
        let (number, name) = line.trim().strip_prefix(".file")?.trim().split_once(' ')?;
        Some((number, name.trim_matches('"')))
    }));
    let mut mutants = Vec::new();
    let mut written = Vec::new();
    let mut entry = None;
    let mut source = String::new();
    for (index, text) in ptx.lines().map(str::trim).enumerate() {
        let words = Vec::from_iter(text.split_whitespace());
        match words[..] {
            [".visible", ".entry", name] => (entry, written) = (Some(name.trim_end_matches('(')), Vec::new()),
            [".loc", file, line, ..] => source = format!("{}:{line}", files.get(file).unwrap_or(&file)),
            _ => {}
        }
        let Some((entry, (opcode, writes, reads))) = entry.zip(operands(text)) else { continue };
        let instruction = Instruction { text, opcode, reads, earlier: &written };
        for (kind, change) in KINDS {
            let line = index + 1;
            if let Some(mutated) = change(&instruction, &mut Generator::new(line as u64, kind)) {
                let entry = entry.to_owned();
                let source = source.clone();
                let original = text.to_owned();
                mutants.push(Mutant { kind, line, entry, source, original, mutated });
            }
        }
        written.extend(writes);
    }
    mutants
}

type Operands<'a> = (&'a str, Vec<&'a str>, Vec<(usize, &'a str)>);

/// The opcode of the instruction `text`, the registers that it writes, and what it reads.
fn operands(text: &str) -> Option<Operands<'_>> {
    let body = if text.starts_with('@') { text.split_once(' ')?.1.trim_start() } else { text };
    let opcode = body.strip_suffix(';')?.split_whitespace().next()?;
    if !opcode.starts_with(|first: char| first.is_ascii_lowercase()) {
        return None;
    }
    let rest = body[opcode.len()..].trim_start();
    let result = match rest.chars().next() {
        Some('{') => rest.find('}')?,
        Some('%') => rest.find(',').unwrap_or(0),
        _ => 0,
    };
    let is_separator = |character: char| !(character.is_alphanumeric() || "%_.$-".contains(character));
    let mut start = text.len() - rest.len();
    let mut writes = Vec::new();
    let mut reads = Vec::new();
    for word in rest.split(is_separator) {
        if start < text.len() - rest.len() + result {
            writes.push(word);
        } else if word.starts_with(|first: char| first.is_ascii_digit() || "%-".contains(first)) {
            reads.push((start, word));
        }
        start += word.len() + 1;
    }
    Some((opcode, writes, reads))
}

fn one_of<T: Copy>(options: impl Iterator<Item = T>, random: &mut Generator) -> Option<T> {
    let options = Vec::from_iter(options);
    (!options.is_empty()).then(|| options[random.below(options.len())])
}

/// A float is doubled, or made 1 if that changes nothing. An integer grows by one, and an address by 16 bytes.
fn change_constant(instruction: &Instruction, random: &mut Generator) -> Option<String> {
    // Copy sizes, register counts and parameter offsets must not change, or the PTX would not assemble.
    let is_fixed =
        ["cp.async.c", "setmaxnreg", "ld.param"].iter().any(|start| instruction.opcode.starts_with(start));
    let numbers = instruction.reads.iter().filter(|(_, word)| !word.starts_with('%') && !is_fixed);
    let &(start, old) = one_of(numbers, random)?;
    let new = if let Some(bits) = old.strip_prefix("0f") {
        let value = f32::from_bits(u32::from_str_radix(bits, 16).ok()?);
        format!("0f{:08X}", if value.is_normal() { 2.0 * value } else { 1.0 }.to_bits())
    } else {
        let is_offset = instruction.text[..start].ends_with('+');
        old.parse::<i64>().ok()?.checked_add(if is_offset { 16 } else { 1 })?.to_string()
    };
    Some(instruction.with((start, old), &new))
}

/// A comparison is negated, or its boundary is moved by one.
fn change_comparison(instruction: &Instruction, random: &mut Generator) -> Option<String> {
    let (relation, rest) = instruction.opcode.strip_prefix("setp.")?.split_at_checked(2)?;
    let options: &[&str] = match relation {
        "eq" => &["ne"],
        "ne" => &["eq"],
        "lt" => &["ge", "le"],
        "le" => &["gt", "lt"],
        "gt" => &["le", "ge"],
        "ge" => &["lt", "gt"],
        _ => &[],
    };
    Some(instruction.with_opcode(&format!("setp.{}{rest}", one_of(options.iter(), random)?)))
}

/// A source register is replaced by the most recently written other register of its type.
fn change_operand(instruction: &Instruction, random: &mut Generator) -> Option<String> {
    let class = |register: &str| register.trim_end_matches(|last: char| last.is_ascii_digit()).to_owned();
    let &(start, old) = one_of(instruction.reads.iter().filter(|(_, word)| word.starts_with('%')), random)?;
    let is_new = |register: &str| instruction.reads.iter().all(|&(_, read)| read != register);
    let new =
        instruction.earlier.iter().rfind(|register| class(register) == class(old) && is_new(register))?;
    Some(instruction.with((start, old), new))
}

/// An operation is replaced by its opposite.
fn change_operation(instruction: &Instruction, _: &mut Generator) -> Option<String> {
    let (name, rest) = instruction.opcode.split_once('.')?;
    let counterpart = match name {
        "add" => "sub",
        "sub" => "add",
        "mul" if rest.ends_with("f32") => "add",
        "min" => "max",
        "max" => "min",
        "and" => "or",
        "or" | "xor" => "and",
        "shl" => "shr",
        _ => return None,
    };
    Some(instruction.with_opcode(&format!("{counterpart}.{rest}")))
}

fn remove_barrier(instruction: &Instruction, _: &mut Generator) -> Option<String> {
    let waits = [
        "bar.",
        "barrier.",
        "cp.async.wait",
        "cp.async.commit",
        "fence",
        "membar",
        "mbarrier.arrive",
        "wgmma.commit",
        "wgmma.wait",
    ];
    waits.iter().any(|start| instruction.opcode.starts_with(start)).then(String::new)
}

/// Draws `count` of `mutants`, spread as evenly as possible over the kinds.
pub(super) fn sample(mutants: Vec<Mutant>, count: usize, random: &mut Generator) -> Vec<Mutant> {
    let mut taken_of_kind = BTreeMap::new();
    let mut with_turns = Vec::from_iter(random.permutation(mutants.len()).into_iter().map(|index| {
        let turn: &mut usize = taken_of_kind.entry(mutants[index].kind).or_default();
        *turn += 1;
        (*turn, index)
    }));
    with_turns.sort_by_key(|&(turn, _)| turn);
    with_turns.truncate(count);
    with_turns.sort_by_key(|&(_, index)| index);
    with_turns.into_iter().map(|(_, index)| mutants[index].clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = ".visible .entry k(
        .reg .b32 %r<4>;
        .loc 1 7 0
        mov.u32 %r1, %tid.x;
        mov.u32 %r2, %ctaid.x;
        setp.eq.u32 %p1, %r2, 3;
        @%p1 st.global.u32 [%rd1+8], 0f3F800000;
        bar.sync 0;
        .file 1 \"k.cu\"";

    #[test]
    fn each_kind_changes_one_thing() {
        let mutants = all_mutants(PTX);
        let on_line = |line| {
            Vec::from_iter(mutants.iter().filter(|one| one.line == line).map(|one| one.mutated.as_str()))
        };
        assert_eq!(
            on_line(6),
            ["setp.eq.u32 %p1, %r2, 4;", "setp.ne.u32 %p1, %r2, 3;", "setp.eq.u32 %p1, %r1, 3;"]
        );
        let store = ["@%p1 st.global.u32 [%rd1+24], 0f3F800000;", "@%p1 st.global.u32 [%rd1+8], 0f40000000;"];
        assert!(matches!(on_line(7)[..], [only] if store.contains(&only)), "{:?}", on_line(7));
        assert_eq!(on_line(8), ["bar.sync 1;", ""]);
        assert_eq!((mutants[0].entry.as_str(), mutants[0].source.as_str()), ("k", "k.cu:7"));
        assert!(!mutants.last().unwrap().applied_to(PTX).contains("bar.sync"));
    }

    #[test]
    fn a_sample_has_every_kind_before_any_twice() {
        let mut kinds = Vec::from_iter(
            sample(all_mutants(PTX), 4, &mut Generator::new(0, "")).iter().map(|one| one.kind),
        );
        kinds.sort_unstable();
        assert_eq!(kinds, ["barrier", "comparison", "constant", "operand"]);
    }
}
