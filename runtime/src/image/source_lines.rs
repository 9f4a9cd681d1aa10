//! The PTX in a cubin has an empty line in place of each `.loc`. Two DWARF tables give each SASS instruction its line of
//! PTX and its line of source, and together they give the directives back.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use gimli::{DebugLine, DebugLineOffset, DwLne, LineInstruction, LineRow, LittleEndian};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, RelocationTarget};

type Cubin<'a> = ElfFile64<'a, object::LittleEndian>;

/// NVIDIA's instruction that says which earlier row of the sequence, from 1, the next rows were inlined into.
const INLINED_INTO: DwLne = DwLne(0x90);

/// A file's number and a line, and those of the kernel's own line if it was inlined there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Origin {
    own: (u64, u64),
    outermost: Option<(u64, u64)>,
}

#[derive(Default)]
struct LineTable {
    /// From each function's symbol and offset on.
    rows: BTreeMap<(usize, u64), Origin>,
    files: HashMap<u64, String>,
}

fn read_table(cubin: &Cubin, name: &str) -> Option<LineTable> {
    let section = cubin.section_by_name(name)?;
    // Each sequence of rows starts by setting its address to a function's.
    let functions = BTreeMap::from_iter(section.relocations().filter_map(|(offset, relocation)| {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
        Some((offset, symbol.0))
    }));
    let mut functions = functions.into_values().peekable();
    let program =
        DebugLine::new(section.data().ok()?, LittleEndian).program(DebugLineOffset(0), 8, None, None);
    let mut program = program.ok()?;
    let header = program.header().clone();
    let mut table = LineTable::default();
    let mut instructions = header.instructions();
    let mut row = LineRow::new(&header);
    let mut sequence = Vec::<Origin>::new();
    let mut outermost = None;
    while let Some(instruction) = instructions.next_instruction(&header).ok()? {
        if let LineInstruction::UnknownExtended(INLINED_INTO, mut operands) = instruction {
            let number = gimli::Reader::read_uleb128(&mut operands).ok()? as usize;
            outermost = sequence.get(number.wrapping_sub(1)).map(|call| call.outermost.unwrap_or(call.own));
        } else if row.execute(instruction, &mut program).ok()? {
            if row.end_sequence() {
                functions.next();
                sequence.clear();
                outermost = None;
            } else {
                let origin = Origin { own: (row.file_index(), row.line().map_or(0, u64::from)), outermost };
                sequence.push(origin);
                table.rows.insert((*functions.peek()?, row.address()), origin);
            }
            row.reset(&header);
        }
    }
    for (file, number) in header.file_names().iter().zip(1..) {
        let text = |value| match value {
            Some(gimli::AttributeValue::String(text)) => {
                gimli::EndianSlice::to_string_lossy(&text).into_owned()
            }
            _ => String::new(),
        };
        let path = Path::new(&text(file.directory(&header))).join(text(Some(file.path_name())));
        table.files.insert(number, path.display().to_string());
    }
    Some(table)
}

/// Fills in the `.loc` and `.file` directives of `lines`, whose numbers stay as they are.
pub fn restore_source_lines(cubin: &Cubin, lines: &mut Vec<String>) -> Option<()> {
    let source = read_table(cubin, ".debug_line")?;
    let ptx = read_table(cubin, ".nv_debug_line_sass")?;
    // For the empty line before each run of instructions, how many of the run's SASS rows name each source line.
    let mut votes = BTreeMap::<usize, BTreeMap<Origin, usize>>::new();
    for (&(function, offset), &Origin { own: (_, line), .. }) in &ptx.rows {
        let before = lines.get(..line as usize)?;
        let origin = source.rows.range((function, 0)..=(function, offset)).next_back();
        // A function's prologue belongs to its header, where no `.loc` may stand.
        let is_instruction = before.last().is_some_and(|line| line.contains(';'));
        let gap = before.iter().rposition(|line| line.trim().is_empty() || line.starts_with(".visible"));
        if let (Some((_, &origin)), Some(gap)) =
            (origin, gap.filter(|&gap| is_instruction && lines[gap].is_empty()))
        {
            *votes.entry(gap).or_default().entry(origin).or_default() += 1;
        }
    }
    let mut depth = 0;
    let mut is_between_statements = false;
    for (index, text) in lines.iter_mut().enumerate() {
        let origin = votes.get(&index).and_then(|votes| votes.iter().max_by_key(|&(_, count)| count));
        if let Some((&Origin { own: (file, line), outermost }, _)) =
            origin.filter(|_| depth > 0 && is_between_statements)
        {
            *text = format!(".loc {file} {line} 0");
            text.extend(
                outermost.map(|(file, line)| format!(", function_name unknown, inlined_at {file} {line} 0")),
            );
        } else if !text.trim().is_empty() {
            depth += text.matches('{').count() as i64 - text.matches('}').count() as i64;
            is_between_statements = text.trim_end().ends_with([';', ':', '{', '}']);
        }
    }
    lines.extend(
        source.files.iter().map(|(index, path)| format!(".file {index} \"{}\"", path.replace('"', ""))),
    );
    Some(())
}
