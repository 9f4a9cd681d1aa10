//! Device memory. It is the host's, and the emulator borrows each allocation at its own address.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use dsconform_emulator::Emulator;
use dsconform_tensor::Tensor;
use memmap2::{Advice, MmapMut, MmapOptions, UncheckedAdvice};

use crate::error::{ALREADY_REGISTERED, INVALID_VALUE, OUT_OF_MEMORY, Result, require};

/// Addresses on either side of an allocation that belong to nothing, so that an overrun cannot reach a neighbour.
const GUARD_BYTES: usize = 16 << 20;
/// What torch's allocator promises. A kernel that needs more should not get it by luck.
const ALIGNMENT: usize = 512;
/// A larger allocation starts as zeros, and takes memory only where it is touched.
const MAX_POISONED_BYTES: usize = 256 << 20;
/// Tests of large offsets need this much on every card, and touch little of it.
const MAX_BYTES: usize = 80 << 30;
/// So many freed allocations keep their addresses, so that a stale pointer faults.
const QUARANTINED: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Host = 1,
    Device = 2,
    Managed = 3,
}

pub struct Allocation {
    pub size: usize,
    pub kind: Kind,
    pub label: String,
    /// The start and the size of the part that kernels may touch.
    reachable: (u64, usize),
    /// `None` for registered memory, which the program owns.
    mapping: Option<MmapMut>,
    /// The program, until it frees it, and each graph whose capture allocated it.
    holders: usize,
}

#[derive(Default)]
pub struct Allocations {
    by_address: BTreeMap<u64, Allocation>,
    /// The ends of those that are pinned or managed.
    hosts: BTreeMap<u64, u64>,
    quarantine: VecDeque<MmapMut>,
    count: u64,
    used_bytes: usize,
}

impl Allocations {
    pub fn allocate(&mut self, emulator: &mut Emulator, size: usize, kind: Kind) -> Result<u64> {
        if size == 0 {
            return Ok(0);
        }
        // The sum is not limited: a test of large offsets has several such tensors, and touches little of them.
        require(size <= MAX_BYTES, OUT_OF_MEMORY)?;
        let mapping = MmapOptions::new().len(size + 2 * GUARD_BYTES).no_reserve_swap().map_anon();
        let mut mapping = mapping.or(Err(OUT_OF_MEMORY))?;
        // A huge page for each small tensor would fill the machine. Systems without them refuse the advice.
        _ = mapping.advise(Advice::NoHugePage);
        let bytes = &mut mapping[GUARD_BYTES + ALIGNMENT..][..size];
        if size <= MAX_POISONED_BYTES {
            bytes.fill(Tensor::POISON);
        }
        let address = bytes.as_mut_ptr() as u64;
        // SAFETY: the allocation owns the mapping.
        unsafe { self.add(emulator, address, size, kind, Some(mapping)) }?;
        Ok(address)
    }

    /// # Safety
    /// The bytes must stay valid until they are released.
    pub unsafe fn add(
        &mut self,
        emulator: &mut Emulator,
        address: u64,
        size: usize,
        kind: Kind,
        mapping: Option<MmapMut>,
    ) -> Result {
        require(address != 0 && size > 0, INVALID_VALUE)?;
        self.count += 1;
        let label = format!("allocation {}", self.count);
        // SAFETY: the caller's promise. `release` ends the loan first.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size) };
        emulator.borrow(&label, bytes).or(Err(ALREADY_REGISTERED))?;
        self.used_bytes += size;
        self.hosts.extend((kind != Kind::Device).then_some((address, address + size as u64)));
        self.by_address.insert(
            address,
            Allocation { size, kind, label, reachable: (address, size), mapping, holders: 1 },
        );
        Ok(())
    }

    /// Names the allocation that holds `start`, and puts all of it but `size` bytes from there out of bounds.
    pub fn confine(&mut self, emulator: &mut Emulator, label: &str, start: u64, size: usize) -> Result {
        let (&address, allocation) = self.by_address.range_mut(..=start).next_back().ok_or(INVALID_VALUE)?;
        require(start + size as u64 <= address + allocation.size as u64, INVALID_VALUE)?;
        emulator.free(allocation.reachable.0).or(Err(INVALID_VALUE))?;
        allocation.label = label.to_owned();
        allocation.reachable = (start, size);
        // SAFETY: these bytes lie within the allocation.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, size) };
        Ok(emulator.borrow(label, bytes).or(Err(INVALID_VALUE))?)
    }

    pub fn hold(&mut self, address: u64) {
        self.by_address.entry(address).and_modify(|allocation| allocation.holders += 1);
    }

    /// Gives its bytes if that was the last holder.
    pub fn release(&mut self, emulator: &mut Emulator, address: u64) -> Result<Option<Range<u64>>> {
        let allocation = self.by_address.get_mut(&address).ok_or(INVALID_VALUE)?;
        allocation.holders -= 1;
        if allocation.holders > 0 {
            return Ok(None);
        }
        emulator.free(allocation.reachable.0).or(Err(INVALID_VALUE))?;
        self.used_bytes -= allocation.size;
        self.hosts.remove(&address);
        let freed = address..address + allocation.size as u64;
        if let Some(mapping) = self.by_address.remove(&address).and_then(|allocation| allocation.mapping) {
            // SAFETY: nothing borrows the mapping any more.
            _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
            self.quarantine.push_back(mapping);
            self.quarantine.drain(..self.quarantine.len().saturating_sub(QUARANTINED));
        }
        Ok(Some(freed))
    }

    pub fn within_hosts_reach(&self) -> impl Iterator<Item = Range<u64>> {
        self.hosts.iter().map(|(&start, &end)| start..end)
    }

    pub fn describe(&self, bytes: Range<u64>) -> String {
        let place = self.find(bytes.start).map_or("a module's variable".to_owned(), |(_, own)| {
            let (start, size) = own.reachable;
            format!("offset {} of `{}` ({size} bytes)", bytes.start.wrapping_sub(start) as i64, own.label)
        });
        format!("{} bytes at {place}", bytes.end - bytes.start)
    }

    /// The allocation that holds `address`, and its start.
    pub fn find(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.by_address.range(..=address).next_back()?;
        (address - start < allocation.size as u64).then_some((start, allocation))
    }

    pub fn locate(&self, label: &str) -> Option<(u64, usize)> {
        Some(self.by_address.values().find(|allocation| allocation.label == label)?.reachable)
    }

    /// Refuses a copy or a fill that starts in an allocation and runs past its end.
    pub fn check(&self, address: u64, size: usize) -> Result {
        let room = |(start, allocation): (u64, &Allocation)| allocation.size - (address - start) as usize;
        require(
            size == 0 || (address != 0 && self.find(address).map(room).is_none_or(|room| size <= room)),
            INVALID_VALUE,
        )
    }

    /// Copies within the host's memory, or to or from a module's variable, which is in the emulator's.
    pub fn copy(&self, emulator: &mut Emulator, to: u64, from: u64, size: usize) -> Result {
        self.check(to, size)?;
        self.check(from, size)?;
        // SAFETY: the program has passed these ranges to be read and written. A GPU's runtime trusts them too.
        let copied = unsafe {
            match [to, from].map(Emulator::is_hosts) {
                _ if size == 0 => Ok(()),
                [true, true] => {
                    std::ptr::copy(from as *const u8, to as *mut u8, size);
                    Ok(())
                }
                [true, false] => emulator.read(from, std::slice::from_raw_parts_mut(to as *mut u8, size)),
                [false, true] => emulator.write(to, std::slice::from_raw_parts(from as *const u8, size)),
                [false, false] => {
                    let mut bytes = vec![0; size];
                    emulator.read(from, &mut bytes).and_then(|()| emulator.write(to, &bytes))
                }
            }
        };
        Ok(copied.or(Err(INVALID_VALUE))?)
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }
}
