//! The modules that a config lists as unquantised: names, ModelOpt's wildcards, or compressed-tensors' `re:` patterns.

use std::collections::HashSet;

use regex::Regex;

/// Engines match these lists in different ways, so some names are neither surely in one nor surely out of it.
pub(crate) struct Exclusions<'a> {
    names: HashSet<&'a str>,
    /// `None` for a pattern that only Python can read.
    patterns: Vec<Option<Regex>>,
}

impl<'a> Exclusions<'a> {
    pub fn new(entries: &'a [String]) -> Self {
        let pattern = |entry: &String| match entry.strip_prefix("re:") {
            Some(pattern) => Some(format!("^(?:{pattern})")),
            None => entry.contains('*').then(|| format!("^{}$", regex::escape(entry).replace(r"\*", ".*"))),
        };
        let patterns = entries.iter().filter_map(pattern).map(|pattern| Regex::new(&pattern).ok()).collect();
        Self { names: entries.iter().map(String::as_str).collect(), patterns }
    }

    /// Whether the module of the stored `tensor` is listed.
    pub fn has(&self, tensor: &str) -> bool {
        let module = module(tensor);
        self.names.contains(module) || self.patterns.iter().flatten().any(|pattern| pattern.is_match(module))
    }

    /// Whether some engine may take it for listed: by a part of its name, or by the name of its layer's experts.
    pub fn may_have(&self, tensor: &str) -> bool {
        let experts = tensor.find(".experts").map(|start| &tensor[..start + ".experts".len()]);
        let is_related = |name: &&str| tensor.contains(name) || experts.is_some_and(|own| name.contains(own));
        self.has(tensor)
            || experts.is_some_and(|experts| self.has(experts))
            || self.patterns.iter().any(Option::is_none)
            || self.names.iter().any(is_related)
    }
}

fn module(tensor: &str) -> &str {
    [".weight", ".weight_packed", ".qweight"]
        .iter()
        .find_map(|ending| tensor.strip_suffix(ending))
        .unwrap_or(tensor)
}
