//! Counts the registers of a user's PTX, for estimates and for the launches that may not fit on an SM.

use std::collections::HashMap;
use std::path::PathBuf;

use dsconform_emulator::Card;

use super::assembler::{assemble, parse};
use super::wheel::Wheel;
use crate::device::show_printed;

/// It must read the PTX of newer compilers than the project's own.
const PTXAS: Wheel = Wheel { tool: "ptxas", package: "nvidia-cuda-nvcc", version: "13.5.37", beside: &[] };

fn ptxas() -> Result<PathBuf, String> {
    let toolkit = std::env::var_os("CUDA_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let program =
        |toolkit: PathBuf| toolkit.join("bin/ptxas").with_extension(std::env::consts::EXE_EXTENSION);
    match toolkit.map(program).filter(|program| program.is_file()) {
        Some(program) => Ok(program),
        None => Ok(program(PTXAS.installed("set CUDA_HOME to it")?.join("nvidia/cu13"))),
    }
}

/// The registers of a thread of each kernel of `ptx` on `card`. If ptxas cannot count them, that is said on standard
/// error, of the file `name`.
pub fn count_registers(name: &str, ptx: &str, card: Card) -> HashMap<String, u32> {
    let architecture = card.architecture();
    let target = format!("sm_{architecture}{}", if architecture >= 90 { "a" } else { "" });
    match ptxas().and_then(|ptxas| assemble(&ptxas, ptx, &target)).and_then(|(log, _)| parse("", &log, "")) {
        Ok(kernels) => kernels.into_iter().map(|kernel| (kernel.entry, kernel.registers)).collect(),
        Err(cause) => {
            show_printed(&format!(
                "skipped: the count of the registers of {name}, which may limit the blocks on an SM, since {cause}"
            ));
            HashMap::new()
        }
    }
}
