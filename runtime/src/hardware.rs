//! What each GPU says of itself. Libraries choose their code and their tuning files by it.

use dsconform_emulator::{Card, Resources};

pub const DRIVER_VERSION: i32 = 13020;
pub const UUID: [u8; 16] = *b"dsconform-gpu-00";
/// The shared memory that a kernel gets without asking for more.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
/// Taken for a kernel that comes without SASS, since PTX does not say. So many leave room for the largest block.
const ASSUMED_REGISTERS: u32 = 64;
const MAX_BLOCK_THREADS: u32 = 1024;
/// What the driver takes from each block's shared memory.
const RESERVED_SHARED_BYTES: u32 = 1024;

pub fn name(card: Card) -> &'static str {
    card.datasheet().name
}

/// The registers of each of a kernel's threads.
pub fn registers(kernel: Resources) -> u32 {
    kernel.registers.unwrap_or(ASSUMED_REGISTERS)
}

/// The most threads that a block of the kernel may have.
pub fn max_threads(kernel: Resources) -> u32 {
    kernel.max_threads.unwrap_or(MAX_BLOCK_THREADS).min(Card::threads_with(registers(kernel)))
}

/// By its `CUdevice_attribute`, which is also its `cudaDeviceAttr`. Features that are not listed are absent.
pub fn attribute(card: Card, id: i32) -> u32 {
    let sheet = card.datasheet();
    match id {
        1..=3 => MAX_BLOCK_THREADS, // Threads of a block, and along x and y.
        4 => 64,                    // Along z.
        5 | 11 => i32::MAX as u32,  // Blocks along x, and the pitch.
        6 | 7 => 65535,             // Blocks along y and z.
        8 => DEFAULT_SHARED_BYTES,
        9 => 64 << 10, // Constant memory.
        10 => 32,      // A warp.
        12 | 82 => Card::REGISTERS_PER_MULTIPROCESSOR,
        13 => sheet.clock_khz,
        14 => 512, // The alignment of textures.
        16 => card.multiprocessors(),
        36 => sheet.memory_clock_khz,
        37 => sheet.memory_bus_bits,
        38 => sheet.l2_bytes,
        39 => sheet.threads_per_multiprocessor,
        75 => sheet.architecture / 10,
        76 => sheet.architecture % 10,
        81 => card.shared_bytes_per_block() + RESERVED_SHARED_BYTES,
        97 => card.shared_bytes_per_block(),
        106 => sheet.blocks_per_multiprocessor,
        111 => RESERVED_SHARED_BYTES,
        // Mapped, managed and registered memory, concurrent work, unified addresses, priorities and cooperative launches.
        15 | 19 | 31 | 40 | 41 | 78 | 83 | 89 | 91 | 95 | 99 => 1,
        120 | 127 => card.has_clusters().into(), // And tensor maps.
        _ => 0,
    }
}

/// The fields of `cudaDeviceProp`: the attribute, and the offsets in CUDA 12 and 13. A `size_t` has zeros above it.
#[rustfmt::skip]
const PROPERTIES: [(i32, usize, usize); 35] = [
    (8, 296, 296), (12, 304, 304), (10, 308, 308), (11, 312, 312), (1, 320, 320), (2, 324, 324), (3, 328, 328),
    (4, 332, 332), (5, 336, 336), (6, 340, 340), (7, 344, 344), (9, 352, 352), (75, 360, 360), (76, 364, 364),
    (14, 368, 368), (16, 388, 384), (19, 400, 392), (31, 576, 560), (40, 600, 584), (41, 604, 588), (37, 612, 592),
    (38, 616, 596), (39, 624, 604), (78, 628, 608), (81, 640, 624), (82, 648, 632), (83, 652, 636), (89, 676, 656),
    (95, 688, 668), (97, 696, 672), (106, 712, 688), (111, 720, 696), (99, 728, 704), (115, 744, 720), (120, 772, 748),
];
/// The clocks, which CUDA 13 has dropped.
const CLOCKS: [(i32, usize); 2] = [(13, 348), (36, 608)];

/// The bytes of a `cudaDeviceProp`, as a release of CUDA lays it out.
pub fn properties(card: Card, release: i32) -> Vec<u8> {
    let mut bytes = vec![0; if release == 12 { 1032 } else { 1008 }];
    let mut put = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
    put(0, name(card).as_bytes());
    put(256, &UUID);
    put(288, &card.datasheet().memory_bytes.to_le_bytes());
    let fields = PROPERTIES.map(|(id, old, new)| (id, if release == 12 { old } else { new }));
    for (id, offset) in fields.into_iter().chain(CLOCKS.into_iter().filter(|_| release == 12)) {
        put(offset, &attribute(card, id).to_le_bytes());
    }
    bytes
}

/// The most dynamic shared memory with which so many `blocks` of a kernel fit on one SM.
pub fn shared_bytes_for(card: Card, kernel: Resources, blocks: u32) -> u32 {
    let each = (card.shared_bytes_per_block() + RESERVED_SHARED_BYTES) / blocks.max(1);
    each.saturating_sub(kernel.static_shared_bytes + RESERVED_SHARED_BYTES)
}

/// How many blocks of a kernel fit on one SM.
pub fn resident_blocks(card: Card, kernel: Resources, threads: u32, dynamic_shared_bytes: usize) -> u32 {
    let threads = threads.clamp(1, 2 * MAX_BLOCK_THREADS).next_multiple_of(32);
    let shared =
        dynamic_shared_bytes.saturating_add((kernel.static_shared_bytes + RESERVED_SHARED_BYTES) as usize);
    let by_shared = ((card.shared_bytes_per_block() + RESERVED_SHARED_BYTES) as usize / shared) as u32;
    let sheet = card.datasheet();
    let most_threads = Card::threads_with(registers(kernel)).min(sheet.threads_per_multiprocessor);
    (most_threads / threads).min(by_shared).min(sheet.blocks_per_multiprocessor)
}
