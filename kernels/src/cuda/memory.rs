//! One call's buffers on a device.

use dsconform_tensor::{Call, CallError, DType, Generator, Tensor, Tensors};

use crate::KernelError;
use crate::device::{Address, ChosenBlocks, Device, Properties, TensorMap};

/// A larger workspace belongs to a call with shape-only tensors. Like those, it is left untouched.
const MAX_POISONED_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Output,
}

/// The device's copy of the whole storage of one of the call's tensors.
struct Mirror {
    role: Role,
    name: String,
    buffer: Address,
    bytes: usize,
}

/// What a workspace holds when `call` starts. That is poison, unless the call asks for a dirty workspace, whose bytes
/// read as finite numbers of at least 2 in every float type. A maximum skips NaN, but not these.
pub fn workspace_bytes(call: &Call, label: &str, bytes: usize) -> Vec<u8> {
    if !is_dirty(call) {
        return vec![Tensor::POISON; bytes];
    }
    let mut random = Generator::new(0, label);
    (0..bytes).map(|_| 0x40 + random.below(8) as u8).collect()
}

fn is_dirty(call: &Call) -> bool {
    call.settings.flag("dirty_workspace").unwrap_or(false)
}

fn not_prepared(name: &str) -> KernelError {
    CallError(format!("`{name}` is not the tensor that was prepared")).into()
}

/// Owns buffers, and frees them when dropped.
pub struct Memory<'d> {
    pub(super) device: &'d mut dyn Device,
    /// The GPU's properties, with no more SMs than the call allows.
    pub card: Properties,
    buffers: Vec<Address>,
    mirrors: Vec<Mirror>,
    /// The label and the size of each buffer that started as zeros.
    zeroed: Vec<(String, Address, usize)>,
}

impl<'d> Memory<'d> {
    pub(super) fn new(device: &'d mut dyn Device, call: &Call) -> Self {
        device.choose_blocks(ChosenBlocks::of(&call.settings));
        let mut card = device.properties();
        card.multiprocessors =
            call.settings.count("multiprocessors").unwrap_or(usize::MAX).clamp(1, card.multiprocessors);
        Self { device, card, buffers: Vec::new(), mirrors: Vec::new(), zeroed: Vec::new() }
    }

    /// Allocates uninitialised bytes: poison, or what looks like an earlier call's results if `call` asks for that.
    pub fn workspace(&mut self, call: &Call, label: &str, bytes: usize) -> Result<Address, KernelError> {
        if bytes > MAX_POISONED_BYTES {
            return self.zeros(label, bytes);
        }
        let buffer = self.allocate(label, bytes)?;
        if is_dirty(call) {
            self.device.upload_uninitialized(buffer, &workspace_bytes(call, label, bytes))?;
        }
        Ok(buffer)
    }

    fn allocate(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        let buffer = self.device.allocate(label, bytes)?;
        self.buffers.push(buffer);
        Ok(buffer)
    }

    /// Allocates `bytes` zeros.
    pub fn zeros(&mut self, label: &str, bytes: usize) -> Result<Address, KernelError> {
        let buffer = self.device.allocate_zeroed(label, bytes)?;
        self.buffers.push(buffer);
        self.zeroed.push((label.to_owned(), buffer, bytes));
        Ok(buffer)
    }

    pub(super) fn clear(&mut self, label: &str) -> Result<(), KernelError> {
        let mut named = self.zeroed.iter().filter(|(own, ..)| own == label);
        named.try_for_each(|&(_, buffer, bytes)| self.device.upload(buffer, &vec![0; bytes]))
    }

    /// Uploads `bytes` into a new buffer.
    pub fn constant(&mut self, label: &str, bytes: &[u8]) -> Result<Address, KernelError> {
        let buffer = self.allocate(label, bytes.len())?;
        self.device.upload(buffer, bytes)?;
        Ok(buffer)
    }

    /// Uploads an input, unless it is on the device already, and returns the address of its first element.
    pub fn input(&mut self, call: &Call, name: &str) -> Result<Address, KernelError> {
        self.mirror(Role::Input, &call.inputs, name)
    }

    /// [`Self::input`] if the call has it, or else null.
    pub fn optional_input(&mut self, call: &Call, name: &str) -> Result<Address, KernelError> {
        if call.inputs.contains_key(name) { self.input(call, name) } else { Ok(0) }
    }

    /// [`Self::output`] if the call has it, or else null.
    pub fn optional_output(&mut self, call: &Call, name: &str) -> Result<Address, KernelError> {
        if call.outputs.contains_key(name) { self.output(call, name) } else { Ok(0) }
    }

    /// A TMA descriptor of `[planes, rows, columns]`, for boxes of `[planes, rows]` that are 128 bytes wide. `strides`
    /// are those of the planes and the rows, in bytes.
    pub fn tensor_map(
        &mut self,
        (address, dtype): (Address, DType),
        shape: [usize; 3],
        strides: [usize; 2],
        [planes, rows]: [usize; 2],
    ) -> Result<[u8; 128], KernelError> {
        const SWIZZLE: usize = 128;
        // The driver refuses an empty tensor map. No kernel loads a box from a tensor that is really empty.
        let shape = &shape.map(|extent| extent.max(1));
        let box_shape = &[planes, rows, SWIZZLE / dtype.size()];
        self.device.tensor_map(&TensorMap {
            address,
            dtype,
            shape,
            strides: &strides,
            box_shape,
            swizzle: SWIZZLE as u32,
        })
    }

    /// The device's encoding of any `map`.
    pub fn encode(&mut self, map: &TensorMap) -> Result<[u8; 128], KernelError> {
        self.device.tensor_map(map)
    }

    /// Replaces the device's tensors by those of `call`, which have the same layouts.
    pub(super) fn refill(&mut self, call: &Call) -> Result<(), KernelError> {
        for index in 0..self.mirrors.len() {
            let Mirror { role, ref name, buffer, bytes } = self.mirrors[index];
            let tensor = if let Role::Input = role { &call.inputs } else { &call.outputs }.require(name)?;
            if tensor.storage().len() != bytes {
                return Err(not_prepared(name));
            }
            self.fill(buffer, tensor)?;
        }
        Ok(())
    }

    /// The same for an output, which is uploaded with its current contents.
    pub fn output(&mut self, call: &Call, name: &str) -> Result<Address, KernelError> {
        self.mirror(Role::Output, &call.outputs, name)
    }

    /// Makes the output `name` share the buffer of an `input` that has its layout, and returns its first element's
    /// address.
    pub fn output_in_place(&mut self, call: &Call, name: &str, input: &str) -> Result<Address, KernelError> {
        let address = self.input(call, input)?;
        let tensor = call.inputs.require(input)?;
        let buffer = address - tensor.byte_offset() as Address;
        self.mirrors.push(Mirror {
            role: Role::Output,
            name: name.to_owned(),
            buffer,
            bytes: tensor.storage().len(),
        });
        Ok(address)
    }

    fn mirror(&mut self, role: Role, tensors: &Tensors, name: &str) -> Result<Address, KernelError> {
        let tensor = tensors.require(name)?;
        if let Some(known) = self.mirrors.iter().find(|known| known.role == role && known.name == name) {
            return Ok(known.buffer + tensor.byte_offset() as Address);
        }
        let bytes = tensor.storage().len();
        let buffer = if tensor.is_hollow() { self.zeros(name, bytes) } else { self.allocate(name, bytes) }?;
        self.fill(buffer, tensor)?;
        self.mirrors.push(Mirror { role, name: name.to_owned(), buffer, bytes });
        Ok(buffer + tensor.byte_offset() as Address)
    }

    fn fill(&mut self, buffer: Address, tensor: &Tensor) -> Result<(), KernelError> {
        for range in tensor.held() {
            self.device.upload(buffer + range.start as Address, &tensor.storage()[range])?;
        }
        if tensor.is_hollow() {
            return Ok(());
        }
        // In an engine a guard band is someone else's memory, or unmapped, so even reading it is a fault.
        let start = tensor.byte_offset();
        let storage = tensor.storage();
        let end = tensor.row_ranges().last().map_or(start, |row| row.end);
        for band in [0..start, end..storage.len()].into_iter().filter(|band| !band.is_empty()) {
            self.device.upload_uninitialized(buffer + band.start as Address, &storage[band])?;
        }
        Ok(())
    }

    pub(super) fn download(&mut self, call: &mut Call) -> Result<(), KernelError> {
        for &Mirror { role, ref name, buffer, bytes } in &self.mirrors {
            let [tensor] = match role {
                Role::Input => call.inputs.require_mut([name])?,
                Role::Output => call.outputs.require_mut([name])?,
            };
            if tensor.storage().len() != bytes {
                return Err(not_prepared(name));
            }
            for range in tensor.held() {
                self.device.download(buffer + range.start as Address, &mut tensor.storage_mut()[range])?;
            }
        }
        Ok(())
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        for &buffer in &self.buffers {
            // Freeing fails only after a fault has killed the context, and that fault has been reported.
            let _ = self.device.free(buffer);
        }
    }
}
