//! Filters and shards.

use std::str::FromStr;

use anyhow::{Result, bail};
use dsconform_reports::Shards;

use super::Entry;
use crate::Backend;

/// A filter. If it is the leading parts of some case's name, it selects by those parts; otherwise it selects
/// the names that contain it. So `fp16` is the area and `.fp16` is the type.
pub(super) struct Pattern<'a> {
    text: &'a str,
    anchored: bool,
}

impl<'a> Pattern<'a> {
    pub(super) fn new(text: &'a str, known: &[Entry]) -> Self {
        let anchored = Self { text: text.trim_end_matches('/'), anchored: true };
        if known.iter().any(|entry| anchored.selects(&entry.name)) {
            anchored
        } else {
            Self { text, anchored: false }
        }
    }

    pub(super) fn selects(&self, name: &str) -> bool {
        if self.anchored {
            name.strip_prefix(self.text).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        } else {
            name.contains(self.text)
        }
    }
}

/// The entries that `filters` select. Each filter and each requested backend must select something.
pub(super) fn select<'k, 'a>(
    known: &'k [Entry<'a>],
    filters: &[String],
    requested: &[Backend],
) -> Result<Vec<&'k Entry<'a>>> {
    let patterns: Vec<_> = filters.iter().map(|filter| Pattern::new(filter, known)).collect();
    for (filter, pattern) in filters.iter().zip(&patterns) {
        if !known.iter().any(|entry| pattern.selects(&entry.name)) {
            bail!(
                "the filter `{filter}` selects no case; names start with an area, such as `mla/` or `routing/`"
            );
        }
    }
    let is_wanted =
        |entry: &&Entry| patterns.is_empty() || patterns.iter().any(|pattern| pattern.selects(&entry.name));
    let selected: Vec<_> = known.iter().filter(is_wanted).collect();
    if let Some(idle) =
        requested.iter().find(|&&backend| selected.iter().all(|entry| entry.backend != backend))
    {
        bail!("the filters select no case for the backend {idle}");
    }
    Ok(selected)
}

/// One of several jobs that share a selection, written `1/4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    number: usize,
    count: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { number: 1, count: 1 }
    }
}

impl Shard {
    /// This shard's items and the other shards'. Items are dealt in turn, so that costly neighbours are spread.
    pub(super) fn split<T: Copy>(self, items: &[T]) -> (Vec<T>, Vec<T>) {
        let part = |own: bool| {
            let dealt =
                items.iter().enumerate().filter(|(index, _)| (index % self.count + 1 == self.number) == own);
            dealt.map(|(_, &item)| item).collect()
        };
        (part(true), part(false))
    }
}

impl From<Shard> for Shards {
    fn from(Shard { number, count }: Shard) -> Self {
        Self { numbers: vec![number], count }
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .split_once('/')
            .and_then(|(number, count)| Some((number.parse().ok()?, count.parse().ok()?)));
        match numbers {
            Some((number, count)) if (1..=count).contains(&number) => Ok(Self { number, count }),
            _ => Err(format!("`{text}` is not a shard: write K/N, with K from 1 to N")),
        }
    }
}
