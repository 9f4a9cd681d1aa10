//! Selects the cases of a run by its filters and its shard.

use std::str::FromStr;

use anyhow::{Result, bail};
use dsconform_reports::{Filter, Shards};

use super::Entry;
use crate::Backend;

/// The filter that `texts` mean among the `known` cases.
pub(super) fn filter_of(texts: &[String], known: &[Entry]) -> Filter {
    Filter::paths(texts, known.iter().map(|entry| entry.name.as_str()))
}

/// The entries that `filters` select. Each filter and each requested backend must select something.
pub(super) fn select<'k, 'a>(
    known: &'k [Entry<'a>],
    filters: &[String],
    requested: &[Backend],
) -> Result<Vec<&'k Entry<'a>>> {
    let filter = filter_of(filters, known);
    if let Some(unused) = filter.unused(known.iter().map(|entry| &entry.name)) {
        bail!(
            "the filter `{unused}` selects no case; names start with an area, such as `mla/` or `routing/`"
        );
    }
    let selected = Vec::from_iter(known.iter().filter(|entry| filter.selects(&[&entry.name])));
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
    /// This shard's items and the other shards'. Items are assigned round-robin, so that costly neighbours are spread.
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
