//! The user's options for importing a dump.

/// Facts about a dump that its files may not record.
#[derive(Clone, Debug, Default, Hash)]
pub struct ImportOptions {
    /// The file of a name map, or the name of a preset.
    pub map: Option<String>,
    /// The world size.
    pub ranks: Option<usize>,
    /// The rank whose copy of each replicated tensor is judged; by default 0.
    pub rank: Option<usize>,
    /// The dtype that the engine computed in.
    pub dtype: Option<String>,
}

impl ImportOptions {
    /// The entry that these options override in a trace's metadata.
    pub(crate) fn metadata(&self) -> Option<(String, String)> {
        self.dtype.clone().map(|dtype| ("dtype".to_owned(), dtype))
    }
}
