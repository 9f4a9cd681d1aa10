//! Runs the kernel launches that a candidate's process hands to the emulator.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dsconform_emulator::{
    Argument, Card, ChosenBlocks, Emulator, Hazards, Launch, LaunchError, Module, Options, TensorMap, Waiver,
};
use dsconform_kernels::KernelError;
use dsconform_kernels::device::show_printed;
use dsconform_kernels::ptx::count_registers;
use dsconform_runtime::{Event, Settings};
use dsconform_tensor::read_text;
use memmap2::{MmapMut, MmapOptions};

use super::credit::Tracer;
use super::protocol::{Buffer, Effects, LaunchArgument, LaunchRequest, Pointer, Use};
use crate::Launched;

/// The same limit as in `ptx run`.
const MAX_PTX_BYTES: u64 = 64 << 20;
const MAX_BUFFER_BYTES: u64 = 4 << 30;
const WARP_THREADS: u64 = 32;

pub(super) struct Emulation {
    options: Options,
    /// Each file is parsed once, unless its text changes.
    modules: HashMap<PathBuf, (String, Module)>,
    /// Set between [`Self::note_hazards`] and [`Self::take_hazards`]. At other times a hazard fails its launch.
    noted: Option<(Vec<Waiver>, Hazards)>,
}

/// The blocks that run, and how many times as long as in a small call each may take.
type Extent = (Option<ChosenBlocks>, u32);

impl Emulation {
    pub fn new(card: Card, seed: u64) -> Self {
        let options = Options { card: Some(card), seed, perturb_approximations: true, ..Options::default() };
        Self { options, modules: HashMap::new(), noted: None }
    }

    /// Lets launches succeed in spite of their hazards, which the caller must then take and report.
    pub fn note_hazards(&mut self, waivers: &[Waiver]) {
        self.noted = Some((waivers.to_vec(), Hazards::default()));
    }

    pub fn take_hazards(&mut self) -> Hazards {
        self.noted.take().unwrap_or_default().1
    }

    fn card(&self) -> Card {
        self.options.card.unwrap_or(Card::H100)
    }

    /// How a process with an emulated GPU of its own is to run a kernel.
    pub fn settings(&self, (chosen_blocks, timeout_factor): Extent) -> Settings {
        let Options { seed, perturb_approximations, step_limit, .. } = self.options;
        Settings {
            card: self.card(),
            seed,
            perturb_approximations,
            step_limit: step_limit * u64::from(timeout_factor),
            chosen_blocks,
            estimates: false,
            waivers: self.noted.as_ref().map(|(waivers, _)| waivers.clone()).unwrap_or_default(),
        }
    }

    /// What an event on that GPU means for the call.
    pub fn judge(&mut self, event: Event) -> Result<Launched, KernelError> {
        match event {
            Event::Launch { kernel, blocks, counters, estimate, hazards } => {
                match (&mut self.noted, hazards.failure()) {
                    (Some((_, noted)), _) => noted.merge(hazards),
                    (None, Some(failure)) => return Err(KernelError::Fault(failure)),
                    (None, None) => {}
                }
                Ok(Launched {
                    entry: kernel,
                    blocks,
                    card: self.card(),
                    counters: *counters,
                    estimate: estimate.map(|own| *own),
                })
            }
            Event::Fault { fault, .. } => Err(KernelError::Fault(fault.to_string())),
            Event::Race { message } => Err(KernelError::Fault(format!("race: {message}"))),
            Event::Refused { message, .. } => Err(KernelError::Fault(message)),
            Event::OutOfReach { message } => Err(KernelError::Unsupported(message)),
            Event::Gap { message } => Err(KernelError::Unavailable(message)),
        }
    }

    /// Runs the kernel on the order's buffers, and writes back those that it changed.
    pub fn launch(
        &mut self,
        order: &LaunchRequest,
        extent: Extent,
        tracer: Option<&mut Tracer>,
    ) -> Result<(Launched, Effects), KernelError> {
        self.run(order, extent, tracer).map_err(|error| match error.downcast_ref() {
            Some(fault @ (LaunchError::Fault(_) | LaunchError::Hazards { .. } | LaunchError::Refused(_))) => {
                KernelError::Fault(fault.to_string())
            }
            Some(LaunchError::OutOfReach(reason)) => KernelError::Unsupported(reason.clone()),
            _ => KernelError::Unavailable(format!("the emulator cannot run {}: {error:#}", order.entry)),
        })
    }

    fn run(
        &mut self,
        order: &LaunchRequest,
        (chosen, timeout_factor): Extent,
        mut tracer: Option<&mut Tracer>,
    ) -> Result<(Launched, Effects)> {
        let text = read_text(&order.ptx, MAX_PTX_BYTES)?;
        if self.modules.get(&order.ptx).is_none_or(|(known, _)| *known != text) {
            let module = Module::parse(&text).with_context(|| order.ptx.display().to_string())?;
            self.modules.insert(order.ptx.clone(), (text, module));
        }
        let about_file = || order.file.display().to_string();
        let size = order.file.metadata().with_context(about_file)?.len();
        ensure!(size <= MAX_BUFFER_BYTES, "its buffers are larger than the limit of 4 GiB");
        let mut copied = order.buffers.iter().filter(|buffer| buffer.file.is_none());
        let stated = copied.try_fold(0u64, |sum, buffer| sum.checked_add(buffer.bytes as u64));
        ensure!(stated == Some(size), "{} does not have the size of its buffers", about_file());

        let step_limit = self.options.step_limit * u64::from(timeout_factor);
        let mut emulator =
            Emulator::new(Options { replicates_values: order.replicates_values, step_limit, ..self.options });
        emulator.choose_blocks(chosen);
        let mut contents = std::fs::read(&order.file).with_context(about_file)?;
        let labels = labels(&order.buffers);
        // For each buffer, its address and its range in `contents`, which is empty for one that is mapped.
        let mut addresses = Vec::new();
        let mut ranges = Vec::new();
        let mut start = 0;
        for (buffer, label) in order.buffers.iter().zip(&labels) {
            let range = start..start + if buffer.file.is_some() { 0 } else { buffer.bytes };
            addresses.push(match &buffer.file {
                Some(path) => {
                    emulator.attach(label, map(path, buffer).with_context(|| path.display().to_string())?)
                }
                None => {
                    let address = emulator.allocate(label, buffer.bytes);
                    emulator.write(address, &contents[range.clone()])?;
                    address
                }
            });
            start = range.end;
            ranges.push(range);
        }
        let args = order.args.iter().map(|own| argument(own, &addresses)).collect::<Result<Vec<_>>>()?;
        let LaunchRequest { ref entry, grid, block, cluster, shared_bytes, .. } = *order;
        let launch = Launch { entry, grid, block, cluster, shared_bytes, args: &args };
        let (text, module) = &self.modules[&order.ptx];
        if ChosenBlocks::needs_registers(chosen) {
            module.require_registers(|| count_registers(entry, text, self.card()));
        }
        let result = match &mut self.noted {
            Some((waivers, hazards)) => {
                emulator.waive(waivers.clone());
                emulator.launch_noting(module, &launch, hazards)
            }
            None => emulator.launch(module, &launch),
        };
        show_printed(&emulator.take_printed());
        let counters = result?;
        let estimate = emulator.take_trace().as_ref().map(dsconform_estimate::estimate);

        let uses = Vec::from_iter(labels.iter().map(|label| Use {
            is_read: counters.sectors_read_by_buffer.contains_key(label),
            bytes_written: counters.bytes_written_by_buffer.get(label).copied().unwrap_or(0),
        }));
        let mut file = File::options().write(true).open(&order.file).with_context(about_file)?;
        for ((own, address), range) in uses.iter().zip(addresses).zip(ranges) {
            if own.bytes_written > 0 {
                emulator.read(address, &mut contents[range.clone()])?;
                file.seek(SeekFrom::Start(range.start as u64)).with_context(about_file)?;
                file.write_all(&contents[range.clone()]).with_context(about_file)?;
            }
            tracer.iter_mut().for_each(|tracer| tracer.see(own, &contents[range.clone()]));
        }
        let operations = WARP_THREADS * counters.float_instructions + counters.tensor_core_flops;
        let blocks = grid.iter().map(|&side| side as usize).product();
        Ok((
            Launched { entry: entry.clone(), blocks, card: self.card(), counters, estimate },
            Effects { uses, operations },
        ))
    }
}

/// The buffers' names, made distinct, since the counters go by them.
fn labels(buffers: &[Buffer]) -> Vec<String> {
    let label = |(index, Buffer { name, .. }): (usize, &Buffer)| {
        let is_repeat = buffers[..index].iter().any(|own| own.name == *name);
        if is_repeat { format!("{name} #{index}") } else { name.clone() }
    };
    buffers.iter().enumerate().map(label).collect()
}

#[allow(unsafe_code)]
fn map(path: &Path, buffer: &Buffer) -> Result<MmapMut> {
    let file = File::options().read(true).write(true).open(path)?;
    let end = buffer.start.checked_add(buffer.bytes as u64);
    let size = file.metadata()?.len();
    ensure!(end.is_some_and(|end| end <= size), "it is too short for the buffer `{}`", buffer.name);
    // SAFETY: the file has these bytes, and the protocol has its owner leave it alone until the launch is answered.
    Ok(unsafe { MmapOptions::new().offset(buffer.start).len(buffer.bytes).map_mut(&file)? })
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
            let address = address(*base)?;
            let map =
                TensorMap { address, dtype: dtype.parse()?, shape, strides, box_shape, swizzle: *swizzle };
            Argument::Bytes(map.encode().map_err(anyhow::Error::msg)?.to_vec())
        }
    })
}
