//! The pieces that a long job cuts a checkpoint into, so that it opens only the shards that it needs.

use dsconform_reference::stage::Owner;
use serde::{Deserialize, Serialize};

/// A piece of a checkpoint. Every tensor belongs to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Module {
    /// The embedding.
    Embedding,
    /// A main layer.
    Layer(usize),
    /// The final norm and the LM head, with the MTP modules and any tensor that is no part of the model.
    Head,
}

impl Module {
    /// The module of the reference's weight `name`.
    pub fn of(name: &str) -> Self {
        let outer = if name == "embed" { Self::Embedding } else { Self::Head };
        Owner::layer_of(name).map_or(outer, Self::Layer)
    }
}

/// One module, or the whole checkpoint.
#[derive(Clone, Copy)]
pub(crate) struct Extent(pub Option<Module>);

impl Extent {
    pub const WHOLE: Self = Self(None);

    pub fn has(self, name: &str) -> bool {
        self.0.is_none_or(|module| module == Module::of(name))
    }

    /// Whether it answers for what concerns no single tensor, such as a stray shard.
    pub fn has_remainder(self) -> bool {
        self.has("head")
    }
}
