//! The geometry of a launch: which thread is which, and what its special registers hold.

use std::array::from_fn;

use dsconform_tensor::Generator;

use crate::kernel::{Kernel, Pc, Preset, SharedVariable};
use crate::memory::own_address;
use crate::registers::{LANES, each, little_endian};
use crate::{Card, Options, Waiver};

/// What all blocks of a launch have in common. Warps and threads are counted through their cluster.
pub(crate) struct Grid<'a> {
    pub kernel: &'a Kernel,
    pub card: Card,
    pub options: Options,
    /// In blocks, as is the cluster's.
    pub size: [u32; 3],
    pub cluster_size: [u32; 3],
    pub has_clusters: bool,
    pub block_size: [u32; 3],
    pub parameters: Vec<u8>,
    /// The static variables, then the dynamic memory if there is any.
    pub shared: Vec<SharedVariable>,
    pub dynamic_shared_bytes: u32,
    /// The addresses of the module's variables.
    pub variables: &'a [u64],
    /// The address of the workspace that `grid.sync()` uses, or 0 unless the launch is cooperative.
    pub barrier: u64,
    pub waivers: &'a [Waiver],
    /// Whether a cluster that asks to cancel another may do so.
    pub offers_work: bool,
    /// The clusters whose steps are recorded.
    pub traced: Vec<u64>,
}

/// The x, y and z of the item at `index`, with x running fastest.
fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y]
}

impl Grid<'_> {
    pub fn size_in_clusters(&self) -> [u32; 3] {
        from_fn(|axis| self.size[axis] / self.cluster_size[axis])
    }

    pub fn clusters(&self) -> u64 {
        self.size_in_clusters().into_iter().map(u64::from).product()
    }

    pub fn blocks_per_cluster(&self) -> usize {
        self.cluster_size.iter().product::<u32>() as usize
    }

    pub(super) fn threads_per_block(&self) -> usize {
        self.block_size.iter().product::<u32>() as usize
    }

    pub fn shared_bytes(&self) -> u32 {
        self.shared.last().map_or(0, |last| last.start + last.size)
    }

    /// The most clusters that the GPU holds at once, whatever their registers.
    pub fn resident_clusters(&self) -> usize {
        let blocks = self.card.resident_blocks(self.warps_per_block() as u32, self.shared_bytes(), None);
        (blocks * self.card.multiprocessors()) as usize / self.blocks_per_cluster()
    }

    pub fn warps_per_block(&self) -> usize {
        self.threads_per_block().div_ceil(LANES)
    }

    fn block(&self, cluster: u64, rank: usize) -> [u64; 3] {
        let outer = coordinates(cluster, self.size_in_clusters());
        let inner = coordinates(rank as u64, self.cluster_size);
        from_fn(|axis| outer[axis] * u64::from(self.cluster_size[axis]) + inner[axis])
    }

    pub(super) fn name_block(&self, cluster: u64, thread: usize) -> String {
        let [x, y, z] = self.block(cluster, thread / LANES / self.warps_per_block());
        format!("block ({x}, {y}, {z})")
    }

    pub(super) fn name_thread(&self, thread: usize, pc: Pc) -> String {
        let [x, y, z] = coordinates((thread % (LANES * self.warps_per_block())) as u64, self.block_size);
        format!("thread ({x}, {y}, {z}) at {}", self.kernel.describe(pc))
    }

    /// What a preset holds in each lane of a block's warp `warp`, if the lanes differ.
    #[inline(always)]
    pub(super) fn preset_by_lane(&self, preset: Preset, warp: usize) -> Option<[u32; LANES]> {
        Some(match preset {
            Preset::Thread(0) if self.block_size[1..] == [1, 1] => each(|lane| (warp * LANES + lane) as u32),
            Preset::Thread(axis) if self.block_size[1..] != [1, 1] => {
                from_fn(|lane| coordinates((warp * LANES + lane) as u64, self.block_size)[axis] as u32)
            }
            Preset::Lane => each(|lane| lane as u32),
            Preset::LaneMask([below, at, above]) => {
                let part = |wanted: bool, lanes: u32| if wanted { lanes } else { 0 };
                from_fn(|lane| part(below, (1 << lane) - 1) | part(at, 1 << lane) | part(above, !1 << lane))
            }
            _ => return None,
        })
    }

    /// What any other preset holds in the warp `warp` of the block `rank`.
    #[inline(always)]
    pub(super) fn preset(&self, preset: Preset, cluster: u64, rank: usize, warp: usize) -> u64 {
        match preset {
            Preset::Thread(_) | Preset::Lane | Preset::LaneMask(_) | Preset::Frame { .. } => 0,
            Preset::Parameter { offset, bytes, is_signed } => {
                let unused = 64 - 8 * bytes;
                let value = little_endian(&self.parameters[offset as usize..][..bytes as usize]);
                if is_signed { ((value << unused) as i64 >> unused) as u64 } else { value }
            }
            Preset::Literal(value) => value,
            Preset::StackPointer => self.kernel.stack_start.into(),
            Preset::Global(index, offset) => self.variables[index].wrapping_add_signed(offset),
            Preset::Shared(offset) => own_address(offset, rank),
            Preset::DynamicShared(offset) => {
                own_address(self.kernel.dynamic_shared_start.into(), rank).wrapping_add_signed(offset)
            }
            Preset::BlockSize(axis) => self.block_size[axis].into(),
            Preset::Block(axis) => self.block(cluster, rank)[axis],
            Preset::GridSize(axis) => self.size[axis].into(),
            Preset::Cluster(axis) => coordinates(cluster, self.size_in_clusters())[axis],
            Preset::ClusterSize(axis) => self.cluster_size[axis].into(),
            Preset::ClusterCount(axis) => self.size_in_clusters()[axis].into(),
            Preset::BlockInCluster(axis) => coordinates(rank as u64, self.cluster_size)[axis],
            Preset::Rank => rank as u64,
            Preset::Ranks => self.blocks_per_cluster() as u64,
            Preset::HasClusters => self.has_clusters.into(),
            Preset::Noise if self.options.perturb_approximations => {
                Generator::new(self.options.seed, "approximations").word() | 1
            }
            Preset::Noise => 0,
            Preset::Warp => warp as u64,
            Preset::SmId => {
                let block = cluster * self.blocks_per_cluster() as u64 + rank as u64;
                block % u64::from(self.card.multiprocessors())
            }
            Preset::GridBarrier { is_high } => {
                if is_high {
                    self.barrier >> 32
                } else {
                    self.barrier
                }
            }
            Preset::SmCount => self.card.multiprocessors().into(),
            Preset::DynamicSharedBytes => self.dynamic_shared_bytes.into(),
        }
    }
}
