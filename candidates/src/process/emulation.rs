//! The launches that a process hands to the emulator.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dsconform_emulator::{Argument, Card, Emulator, Launch, LaunchError, Module, Options, TensorMap};
use dsconform_kernels::KernelError;
use dsconform_tensor::read_text;

use super::protocol::{LaunchArgument, LaunchOrder, Pointer};
use crate::Launched;

/// As for `ptx run`.
const MAX_PTX_BYTES: u64 = 64 << 20;
const MAX_BUFFER_BYTES: u64 = 4 << 30;

pub(super) struct Emulation {
    options: Options,
    /// Each file is parsed once, unless its text changes.
    modules: HashMap<PathBuf, (String, Module)>,
}

impl Emulation {
    pub fn new(card: Card, seed: u64) -> Self {
        let options = Options { card: Some(card), seed, perturb_approximations: true, ..Options::default() };
        Self { options, modules: HashMap::new() }
    }

    /// Runs the kernel on the buffers in the order's file, and writes them back.
    pub fn launch(&mut self, order: &LaunchOrder) -> Result<Launched, KernelError> {
        self.run(order).map_err(|error| match error.downcast_ref() {
            Some(LaunchError::Fault(fault)) => KernelError::Fault(fault.to_string()),
            _ => KernelError::Unavailable(format!("the emulator cannot run {}: {error:#}", order.entry)),
        })
    }

    fn run(&mut self, order: &LaunchOrder) -> Result<Launched> {
        let text = read_text(&order.ptx, MAX_PTX_BYTES)?;
        if self.modules.get(&order.ptx).is_none_or(|(known, _)| *known != text) {
            let module = Module::parse(&text).with_context(|| order.ptx.display().to_string())?;
            self.modules.insert(order.ptx.clone(), (text, module));
        }
        let about_file = || order.file.display().to_string();
        let size = order.file.metadata().with_context(about_file)?.len();
        ensure!(size <= MAX_BUFFER_BYTES, "its buffers are larger than the limit of 4 GiB");
        let stated = order.buffers.iter().try_fold(0u64, |sum, buffer| sum.checked_add(buffer.bytes as u64));
        ensure!(stated == Some(size), "{} does not have the size of its buffers", about_file());

        let mut emulator =
            Emulator::new(Options { replicates_values: order.replicates_values, ..self.options });
        let mut contents = std::fs::read(&order.file).with_context(about_file)?;
        let (mut rest, mut buffers) = (&mut contents[..], Vec::new());
        for buffer in &order.buffers {
            let bytes = rest.split_off_mut(..buffer.bytes).with_context(about_file)?;
            let address = emulator.allocate(&buffer.name, buffer.bytes);
            emulator.write(address, bytes)?;
            buffers.push((address, bytes));
        }
        let addresses = Vec::from_iter(buffers.iter().map(|&(address, _)| address));
        let args = order.args.iter().map(|own| argument(own, &addresses)).collect::<Result<Vec<_>>>()?;
        let LaunchOrder { ref entry, grid, block, cluster, shared_bytes, .. } = *order;
        let launch = Launch { entry, grid, block, cluster, shared_bytes, args: &args };
        let counters = emulator.launch(&self.modules[&order.ptx].1, &launch)?;
        buffers.into_iter().try_for_each(|(address, bytes)| emulator.read(address, bytes))?;
        std::fs::write(&order.file, contents).with_context(about_file)?;
        Ok(Launched {
            entry: entry.clone(),
            blocks: grid.iter().map(|&side| side as usize).product(),
            counters,
        })
    }
}

fn argument(argument: &LaunchArgument, buffers: &[u64]) -> Result<Argument> {
    let address = |Pointer { buffer, offset }| {
        let start = buffers.get(buffer).with_context(|| format!("there is no buffer {buffer}"))?;
        anyhow::Ok(start.wrapping_add_signed(offset))
    };
    Ok(match argument {
        LaunchArgument::Pointer(pointer) => Argument::U64(address(*pointer)?),
        LaunchArgument::Bytes(bytes) => Argument::Bytes(bytes.clone()),
        LaunchArgument::TensorMap { base, dtype, shape, strides, r#box: box_shape, swizzle } => {
            let map = TensorMap {
                address: address(*base)?,
                dtype: dtype.parse()?,
                shape,
                strides,
                box_shape,
                swizzle: *swizzle,
            };
            Argument::Bytes(map.encode().map_err(anyhow::Error::msg)?.to_vec())
        }
    })
}
