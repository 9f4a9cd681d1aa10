//! The `.target` of a module, and the instruction sets that each target has.

use std::fmt;

/// Which GPUs run the code of a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    /// `sm_90`: every GPU from that one on.
    Onward,
    /// `sm_100f`: those from that one on that have its major version.
    Family,
    /// `sm_90a`: that one alone.
    Specific,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    /// The 90 of `sm_90`.
    version: u32,
    reach: Reach,
}

/// Instructions that not every target has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    /// Those of every target from this version on.
    Since(u32),
    /// Those of every `a` or `f` target from this version on.
    SpecificSince(u32),
    /// Those of the `a` and `f` targets from the first version to the second.
    Within(u32, u32),
    /// The same without the `f` targets.
    OnlyWithin(u32, u32),
}

impl Target {
    pub fn parse(name: &str) -> Option<Self> {
        let rest = name.strip_prefix("sm_")?;
        let digits = rest.trim_end_matches(|last: char| last.is_ascii_alphabetic());
        let reach = match &rest[digits.len()..] {
            "" => Reach::Onward,
            "f" => Reach::Family,
            "a" => Reach::Specific,
            _ => return None,
        };
        Some(Self { version: digits.parse().ok()?, reach })
    }

    /// Whether a GPU of `architecture`, such as 90, runs it.
    pub fn runs_on(self, architecture: u32) -> bool {
        match self.reach {
            Reach::Onward => self.version <= architecture,
            Reach::Family => self.version <= architecture && self.version / 10 == architecture / 10,
            Reach::Specific => self.version == architecture,
        }
    }

    pub fn has(self, feature: Feature) -> bool {
        let is_specific = self.reach != Reach::Onward;
        match feature {
            Feature::Since(least) => self.version >= least,
            Feature::SpecificSince(least) => is_specific && self.version >= least,
            Feature::Within(least, most) => is_specific && (least..=most).contains(&self.version),
            Feature::OnlyWithin(least, most) => {
                self.reach == Reach::Specific && (least..=most).contains(&self.version)
            }
        }
    }
}

/// The oldest target that has it.
impl fmt::Display for Feature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Since(least) => write!(formatter, "sm_{least}"),
            Self::SpecificSince(least) | Self::Within(least, _) | Self::OnlyWithin(least, _) => {
                write!(formatter, "sm_{least}a")
            }
        }
    }
}
