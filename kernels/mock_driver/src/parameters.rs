//! Where a cubin reads a kernel's parameters. `kernels/tests/gpu_driver/layouts.rs` holds this to ptxas.

use std::ops::Range;

use dsconform_emulator::Module;

/// Where the parameters start in constant bank 0.
fn bank_offset(target: &str) -> usize {
    if target.starts_with("sm_9") { 0x210 } else { 0x160 }
}

/// The bytes of each parameter of `entry` in a cubin for `target`, from the start of the parameters. ptxas aligns each
/// within the bank, so even the first need not be at 0.
pub fn parameter_layout(ptx: &str, module: &Module, entry: &str, target: &str) -> Option<Vec<Range<usize>>> {
    let declarations = ptx.split_once(&format!(".entry {entry}("))?.1.split_once(')')?.0;
    let base = bank_offset(target);
    let mut end = 0;
    let place = |(declaration, size): (&str, usize)| {
        let alignment = match Vec::from_iter(declaration.split_whitespace())[..] {
            [".param", ".align", alignment, ..] => alignment.parse().ok()?,
            _ => size,
        };
        let start = (base + end).next_multiple_of(alignment) - base;
        end = start + size;
        Some(start..end)
    };
    let sizes = module.parameters(entry).ok()?.into_iter().map(|parameter| parameter.bytes.len());
    declarations.split(',').zip(sizes).map(place).collect()
}
