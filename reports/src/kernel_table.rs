//! The record of one `ptx table`, which prints as a Markdown page.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Verdict;

/// A memory-bound kernel may request this many times the bytes that its design calls for.
const TRAFFIC_LIMIT: f64 = 1.1;
/// And must move this share of its bytes 16 at a time; the rest are scales, indices and the like.
const WIDE_LIMIT: f64 = 0.8;
/// Any kernel may take this share of extra shared-memory wavefronts.
const CONFLICT_LIMIT: f64 = 0.05;

/// One kernel, assembled for one architecture.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelCode {
    /// The kernel's name.
    pub entry: String,
    /// Such as `sm_80`.
    pub target: String,
    /// Registers per thread, at launch.
    pub registers: u32,
    /// A thread's stack frame, spills included.
    pub local_bytes: u32,
    /// The tensor-core instructions in its SASS.
    pub tensor_instructions: Vec<String>,
    /// Whether ptxas gave up running its `wgmma` back to back.
    pub is_serialized: bool,
}

/// What the launches of one case asked of memory.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTraffic {
    /// The case.
    pub case: String,
    /// The kernels that it launches.
    pub entries: Vec<String>,
    /// Whether bandwidth bounds it.
    pub is_memory_bound: bool,
    /// The bytes of the sectors requested, over the operation's minimum bytes. Resident inputs count once.
    pub traffic_ratio: f64,
    /// What that is by design: above 1 if a second launch reads a tensor again.
    pub planned_ratio: f64,
    /// The requests for resident inputs, in the same unit.
    pub resident_ratio: f64,
    /// The share of global bytes that moved 16 a thread, or in bulk.
    pub wide_share: f64,
    /// Extra shared-memory wavefronts, as a share of the least.
    pub conflict_share: f64,
}

/// Everything that one `ptx table` found.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTable {
    /// The name and version of this format.
    pub format: &'static str,
    /// A failure if there is a problem.
    pub verdict: Verdict,
    /// Each kernel, for each architecture.
    pub code: Vec<KernelCode>,
    /// Each profiled case.
    pub traffic: Vec<KernelTraffic>,
    /// The limits that are exceeded.
    pub problems: Vec<String>,
}

impl KernelCode {
    fn problems(&self) -> impl Iterator<Item = String> {
        let has_wgmma = self.tensor_instructions.iter().any(|name| name.ends_with("GMMA"));
        let multiplies = !self.tensor_instructions.is_empty();
        let checks = [
            (self.local_bytes > 0, "uses local memory"),
            (self.is_serialized, "has its wgmma serialised"),
            (self.target == "sm_90a" && multiplies && !has_wgmma, "has no wgmma in its SASS"),
        ];
        let Self { entry, target, .. } = self;
        checks.into_iter().filter(|check| check.0).map(move |(_, own)| format!("`{entry}` {own} on {target}"))
    }

    fn family(&self) -> String {
        family(&self.entry)
    }

    /// Whether it is the kernel `entry`, or that in another activation type.
    pub fn is_like(&self, entry: &str) -> bool {
        self.family() == family(entry)
    }
}

/// A kernel's name without the activation type.
fn family(entry: &str) -> String {
    entry.split('_').map(|part| if ["bf16", "fp16", "fp32"].contains(&part) { "T" } else { part }).join("_")
}

impl KernelTraffic {
    fn problems(&self) -> impl Iterator<Item = String> {
        let checks = [
            (
                !self.is_memory_bound || self.traffic_ratio <= TRAFFIC_LIMIT * self.planned_ratio,
                "requests too many sectors",
            ),
            (!self.is_memory_bound || self.wide_share >= WIDE_LIMIT, "moves too much in narrow accesses"),
            (self.conflict_share < CONFLICT_LIMIT, "has too many bank conflicts"),
        ];
        checks.into_iter().filter(|check| !check.0).map(|(_, problem)| format!("`{}` {problem}", self.case))
    }
}

impl KernelTable {
    /// Checks the figures against their limits.
    pub fn new(code: Vec<KernelCode>, traffic: Vec<KernelTraffic>) -> Self {
        let mut problems = Vec::from_iter(code.iter().flat_map(KernelCode::problems));
        problems.extend(traffic.iter().flat_map(KernelTraffic::problems));
        let is_profiled = |own: &KernelCode| traffic.iter().any(|case| case.entries.contains(&own.entry));
        let profiled =
            BTreeSet::from_iter(code.iter().filter(|own| is_profiled(own)).map(KernelCode::family));
        let unprofiled = &BTreeSet::from_iter(code.iter().map(KernelCode::family)) - &profiled;
        problems.extend(unprofiled.iter().map(|family| format!("no profiled case launches `{family}`")));
        let verdict = if problems.is_empty() { Verdict::Pass } else { Verdict::Fail };
        Self { format: "dsconform-kernel-table-1", verdict, code, traffic, problems }
    }
}

impl fmt::Display for KernelTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# Kernel table\n\nGenerated by `dsconform ptx table`. [kernels.md](kernels.md#tuning-without-a-gpu) has the method.\n"
        )?;
        writeln!(f, "| Kernel | Registers | Local bytes | Tensor cores |\n| --- | --- | --- | --- |")?;
        for family in BTreeSet::from_iter(self.code.iter().map(KernelCode::family)) {
            let own = || self.code.iter().filter(|code| code.family() == family);
            let most = |of: fn(&KernelCode) -> u32| own().map(of).max().unwrap_or(0);
            let instructions = own().flat_map(|code| &code.tensor_instructions).sorted().dedup().join(", ");
            let registers = most(|code| code.registers);
            let local = most(|code| code.local_bytes);
            writeln!(f, "| `{family}` | {registers} | {local} | {instructions} |")?;
        }
        writeln!(
            f,
            "\n| Case | Kernels | Memory-bound | Traffic | Resident | 16-byte | Conflicts |\n|{}",
            " --- |".repeat(7)
        )?;
        for traffic @ KernelTraffic { case, traffic_ratio, resident_ratio, .. } in &self.traffic {
            let entries = traffic.entries.join("`, `");
            let bound = if traffic.is_memory_bound { "yes" } else { "no" };
            let planned = traffic.planned_ratio;
            let planned = if planned > 1.0 { format!(" ({planned:.2} by design)") } else { String::new() };
            let wide = 100.0 * traffic.wide_share;
            let conflicts = 100.0 * traffic.conflict_share;
            writeln!(
                f,
                "| `{case}` | `{entries}` | {bound} | {traffic_ratio:.3}{planned} | {resident_ratio:.2} | {wide:.0}% | {conflicts:.1}% |"
            )?;
        }
        match &self.problems[..] {
            [] => write!(f, "\nEvery kernel is within its limits."),
            problems => problems.iter().try_for_each(|problem| write!(f, "\n- FAIL: {problem}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problems(edit: fn(&mut KernelCode, &mut KernelTraffic)) -> Vec<String> {
        let entry = "copy_bf16".to_owned();
        let target = "sm_80".to_owned();
        let mut traffic = KernelTraffic {
            case: "copy".to_owned(),
            entries: vec![entry.clone()],
            is_memory_bound: true,
            traffic_ratio: 1.1,
            planned_ratio: 1.0,
            resident_ratio: 9.0,
            wide_share: 0.8,
            conflict_share: 0.049,
        };
        let mut code = KernelCode {
            entry,
            target,
            registers: 255,
            local_bytes: 0,
            tensor_instructions: Vec::new(),
            is_serialized: false,
        };
        edit(&mut code, &mut traffic);
        let table = KernelTable::new(vec![code], vec![traffic]);
        assert_eq!(table.verdict == Verdict::Pass, table.problems.is_empty());
        table.problems
    }

    #[test]
    fn each_limit_can_be_broken_alone() {
        assert_eq!(problems(|_, _| {}), [""; 0]);
        assert_eq!(problems(|_, case| (case.is_memory_bound, case.traffic_ratio) = (false, 3.0)), [""; 0]);
        assert_eq!(problems(|_, case| (case.planned_ratio, case.traffic_ratio) = (1.8, 1.9)), [""; 0]);
        assert_eq!(problems(|code, _| code.local_bytes = 8), ["`copy_bf16` uses local memory on sm_80"]);
        assert_eq!(
            problems(|code, _| code.is_serialized = true),
            ["`copy_bf16` has its wgmma serialised on sm_80"]
        );
        assert_eq!(
            problems(
                |code, _| (code.target, code.tensor_instructions) = ("sm_90a".into(), vec!["HMMA".into()])
            ),
            ["`copy_bf16` has no wgmma in its SASS on sm_90a"]
        );
        assert_eq!(problems(|_, case| case.traffic_ratio = 1.11), ["`copy` requests too many sectors"]);
        assert_eq!(
            problems(|_, case| case.wide_share = f64::NAN),
            ["`copy` moves too much in narrow accesses"]
        );
        assert_eq!(problems(|_, case| case.conflict_share = 0.05), ["`copy` has too many bank conflicts"]);
        assert_eq!(problems(|_, case| case.entries.clear()), ["no profiled case launches `copy_T`"]);
    }
}
