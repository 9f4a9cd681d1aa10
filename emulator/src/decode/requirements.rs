//! Which targets have an instruction, from the "Target ISA Notes" of the PTX manual. Every GPU here has those of `sm_80`.

use crate::target::Feature::{self, OnlyWithin, Since, SpecificSince, Within};
use crate::target::Target;

const HOPPER: Feature = Since(90);
const BLACKWELL: Feature = Since(100);
const TENSOR_MEMORY: Feature = Within(100, 110);

/// An instruction needs a feature if it has one word of each group. Spaces part the groups, and bars their words. It must
/// have no word that follows a `!`.
const REQUIREMENTS: &[(&str, Feature)] = &[
    ("tcgen05", TENSOR_MEMORY),
    ("cp cta_group::1|cta_group::2|tile::scatter4", TENSOR_MEMORY),
    ("cp tile::gather4 shared::cluster|prefetch", TENSOR_MEMORY),
    ("cp tile::gather4|cp_mask", BLACKWELL),
    ("tcgen05 kind::i8|shift", OnlyWithin(100, 110)),
    ("cp im2col::w::128", TENSOR_MEMORY),
    ("cp im2col::w shared::cluster|prefetch", TENSOR_MEMORY),
    ("cp im2col::w", BLACKWELL),
    ("cvt s2f6x2", OnlyWithin(100, 121)),
    ("multimem e4m3|e5m2|e4m3x2|e5m2x2|e4m3x4|e5m2x4", SpecificSince(100)),
    ("multimem", HOPPER),
    ("cvt rs", OnlyWithin(100, 103)),
    ("redux f32", Within(100, 103)),
    ("mma sync block_scale|e2m1|e2m3|e3m2", Within(120, 121)),
    ("mma sync kind::f8f6f4", SpecificSince(100)),
    ("cvt e2m1x2|e2m3x2|e3m2x2|ue8m0x2", SpecificSince(100)),
    ("ldmatrix|stmatrix b8|b8x16", SpecificSince(100)),
    ("clusterlaunchcontrol multicast::cluster::all", SpecificSince(100)),
    ("tensormap swizzle_atomicity", SpecificSince(100)),
    ("clusterlaunchcontrol|f32x2", BLACKWELL),
    ("st bulk", BLACKWELL),
    ("st|red async release", BLACKWELL),
    ("ld|st v8 !multimem", BLACKWELL),
    ("ld|st v4 b64|u64|s64|f64", BLACKWELL),
    ("add|sub|fma f32 f16|bf16", BLACKWELL),
    ("wgmma", Within(90, 90)),
    ("setmaxnreg", SpecificSince(90)),
    ("tensormap replace", SpecificSince(90)),
    (
        "tensormap|elect|mapa|getctarank|stmatrix|griddepcontrol|cluster|shared::cluster|s16x2|u16x2|oob",
        HOPPER,
    ),
    ("cp bulk", HOPPER),
    ("st|red async", HOPPER),
    ("fence async|async::generic|tensormap::generic", HOPPER),
    ("mbarrier try_wait|expect_tx|complete_tx", HOPPER),
    ("atom|red v2|v4|v8|b128|bf16|bf16x2", HOPPER),
    ("add|sub|mul|ex2|tanh|set|setp bf16|bf16x2", HOPPER),
    ("min|max relu", HOPPER),
    ("cvt bf16 f16|f64|s8|s16|s32|s64|u8|u16|u32|u64", HOPPER),
    ("cvt tf32 rn|rz", HOPPER),
    ("mma f64 m16n8k4|m16n8k8|m16n8k16", HOPPER),
    ("e4m3|e5m2|e4m3x2|e5m2x2", Since(89)),
    ("xorsign", Since(86)),
];

/// Checks that the target `name` has `feature`.
pub(super) fn require(name: &str, feature: Feature) -> Result<(), String> {
    match Target::parse(name).is_some_and(|target| target.has(feature)) {
        true => Ok(()),
        false => Err(format!("it needs the target {feature}, not {name}")),
    }
}

/// The rules that a target breaks if an instruction matches them.
pub(super) struct Missing<'a> {
    target: &'a str,
    rules: Vec<(Vec<Vec<&'static str>>, Feature)>,
}

impl<'a> Missing<'a> {
    pub fn on(target: &'a str) -> Self {
        let missing = REQUIREMENTS.iter().filter(|&&(_, feature)| require(target, feature).is_err());
        let groups = |rule: &'static str| rule.split(' ').map(|group| group.split('|').collect()).collect();
        Self { target, rules: missing.map(|&(rule, feature)| (groups(rule), feature)).collect() }
    }

    /// Checks that the target has `opcode`, which comes with its modifiers.
    pub fn check(&self, opcode: &str) -> Result<(), String> {
        let words = Vec::from_iter(opcode.split('.'));
        let holds = |group: &Vec<&str>| match group[0].strip_prefix('!') {
            Some(excluded) => !words.contains(&excluded),
            None => words.iter().any(|word| group.contains(word)),
        };
        let matches = |groups: &[Vec<&str>]| groups.iter().all(holds);
        match self.rules.iter().find(|(groups, _)| matches(groups)) {
            Some(&(_, feature)) => require(self.target, feature),
            None => Ok(()),
        }
    }
}
