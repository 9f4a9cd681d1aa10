//! The GPUs that the emulator models.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A GPU model. It sets the launch limits and the tensor cores' arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Card {
    /// Ampere, `sm_80`.
    A100,
    /// Hopper, `sm_90`.
    H100,
}

impl Card {
    /// The most shared memory, static and dynamic, that one block may opt in to.
    pub fn shared_bytes_per_block(self) -> u32 {
        match self {
            Self::A100 => 163 * 1024,
            Self::H100 => 227 * 1024,
        }
    }

    /// The number of SMs of the SXM model.
    pub fn multiprocessors(self) -> u32 {
        match self {
            Self::A100 => 108,
            Self::H100 => 132,
        }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::A100 => "a100",
            Self::H100 => "h100",
        })
    }
}

impl FromStr for Card {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::A100, Self::H100]
            .into_iter()
            .find(|card| card.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| format!("unknown card `{text}`; the cards are a100 and h100"))
    }
}
