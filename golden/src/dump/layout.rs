//! What the path of a dumped file says: its rank, its step, and the name of its tensor.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// `rank1`, `step=3`, `Pass00003` and the like, as a whole part of a name.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(?:^|[._-])(?:(tp_?rank|rank|tp)|step|pass)[=_-]?([0-9]{1,9})(?:$|[._-])")
        .expect("it is valid")
});

#[derive(Debug, Default, PartialEq)]
pub(super) struct Tags {
    pub rank: Option<usize>,
    pub step: Option<usize>,
    /// The file's name without its tags and its extension.
    pub name: String,
    /// The order of dumping. Only SGLang's dumper records it, and each of its files holds just the tensor `name`.
    pub dump_index: Option<usize>,
}

impl Tags {
    /// `path` is relative to the dump. The first tag of each kind counts.
    pub fn of(path: &Path) -> Self {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        if let Some(tags) = Self::of_pairs(&stem) {
            return tags;
        }
        let mut tags = Self::default();
        for folder in path.parent().into_iter().flatten() {
            tags.take_from(&folder.to_string_lossy());
        }
        tags.name = tags.take_from(&stem);
        tags
    }

    /// `step=0___rank=0___dump_index=3___name=x`, in any order.
    fn of_pairs(stem: &str) -> Option<Self> {
        let text = |key: &str| stem.split("___").find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let number = |keys: &[&str]| {
            keys.iter().find_map(|key| text(key)?.parse::<u32>().ok()).map(|number| number as usize)
        };
        let rank = number(&["rank"]);
        let step = number(&["step", "forward_pass_id", "curr_step"]);
        let dump_index = number(&["dump_index"]).or(Some(0));
        Some(Self { rank, step, name: text("name")?.to_owned(), dump_index })
    }

    /// Records the tags in `text`, and returns the rest of it.
    fn take_from(&mut self, text: &str) -> String {
        let mut text = text.to_owned();
        while let Some(found) = TAG.captures(&text) {
            let tag = if found.get(1).is_some() { &mut self.rank } else { &mut self.step };
            *tag = tag.or(found[2].parse().ok());
            text = TAG.replace(&text, ".").trim_matches(['.', '_', '-']).to_owned();
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_found_in_folders_and_in_names() {
        for (path, rank, step, name) in [
            ("layers.0.out.npy", None, None, "layers.0.out"),
            ("rank1/step_12/layers.0.out.npy", Some(1), Some(12), "layers.0.out"),
            ("logits.rank-3.step=0.pt", Some(3), Some(0), "logits"),
            ("TP1_PP1_Rank5_pid77/Pass00002.pt", Some(1), Some(2), ""),
            ("bypass2.mtp0.pt", None, None, "bypass2.mtp0"),
            ("run/name=a__b.0___forward_pass_id=4___rank=2___layer_id=7.pt", Some(2), Some(4), "a__b.0"),
        ] {
            let tags = Tags::of(Path::new(path));
            assert_eq!((tags.rank, tags.step, tags.name.as_str()), (rank, step, name), "{path}");
        }
    }
}
