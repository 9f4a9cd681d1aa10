//! The filters with which every command selects cases, benchmarks, faults or mutants by name.

use regex::Regex;
use serde::{Deserialize, Serialize};

/// Selects the names that any of its patterns matches. Without patterns it selects every name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Filter(Vec<(String, Rule)>);

/// How the text of a pattern is compared with a name.
#[derive(Clone, Debug)]
enum Rule {
    Whole,
    LeadingParts,
    Substring,
    Regex(Regex),
}

impl Filter {
    fn of(texts: &[String], rule: impl Fn(&str) -> Rule) -> Self {
        Self(texts.iter().map(|text| (text.clone(), rule(text))).collect())
    }

    /// Each of `texts` is a whole name.
    pub fn exact(texts: &[String]) -> Self {
        Self::of(texts, |_| Rule::Whole)
    }

    /// Each of `texts` selects the names that contain it.
    pub fn substrings(texts: &[String]) -> Self {
        Self::of(texts, |_| Rule::Substring)
    }

    /// Each of `texts` selects the names that start with its `/`-separated parts.
    pub fn leading_parts(texts: &[String]) -> Self {
        Self::of(texts, |_| Rule::LeadingParts)
    }

    /// A text that is the leading `/`-separated parts of a `known` name selects by those parts, and any other selects
    /// the names that contain it. So `fp16` is the area, and `.fp16` is the dtype.
    pub fn paths<'a>(texts: &[String], known: impl Iterator<Item = &'a str> + Clone) -> Self {
        let is_leading = |text: &str| known.clone().any(|name| Rule::LeadingParts.matches(text, name));
        Self::of(texts, |text| if is_leading(text) { Rule::LeadingParts } else { Rule::Substring })
    }

    /// Whether it selects something that goes by any of these `names`, such as a fault's id and its operation.
    pub fn selects(&self, names: &[&str]) -> bool {
        self.0.is_empty()
            || self.0.iter().any(|(text, rule)| names.iter().any(|name| rule.matches(text, name)))
    }

    /// The first pattern that matches none of `names`. Commands reject it, since it is probably misspelt.
    pub fn unused(&self, names: impl Iterator<Item = impl AsRef<str>> + Clone) -> Option<&str> {
        let unused =
            self.0.iter().find(|(text, rule)| !names.clone().any(|name| rule.matches(text, name.as_ref())));
        unused.map(|(text, _)| text.as_str())
    }
}

impl Rule {
    fn matches(&self, text: &str, name: &str) -> bool {
        match self {
            Self::Whole => name == text,
            Self::LeadingParts => name
                .strip_prefix(text.trim_end_matches('/'))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            Self::Substring => name.contains(text),
            Self::Regex(regex) => regex.is_match(name),
        }
    }
}

/// Each text is a regular expression, as in criterion.
impl TryFrom<Vec<String>> for Filter {
    type Error = String;

    fn try_from(texts: Vec<String>) -> Result<Self, String> {
        let pattern = |text: String| match Regex::new(&text) {
            Ok(regex) => Ok((text, Rule::Regex(regex))),
            Err(error) => Err(format!("the filter `{text}` is not a regular expression: {error}")),
        };
        texts.into_iter().map(pattern).collect::<Result<_, _>>().map(Self)
    }
}

/// Regular expressions that select the same names. `bench` sends these to other builds.
impl From<Filter> for Vec<String> {
    fn from(filter: Filter) -> Self {
        let regex = |(text, rule): (String, Rule)| match rule {
            Rule::Whole => format!("^{}$", regex::escape(&text)),
            Rule::LeadingParts => format!("^{}(/|$)", regex::escape(text.trim_end_matches('/'))),
            Rule::Substring => regex::escape(&text),
            Rule::Regex(_) => text,
        };
        filter.0.into_iter().map(regex).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 4] = ["fp16/add_norm/a.bf16", "hc/pre/a.fp16", "hc/pre_x/a.bf16", "hc/post/a-fp16"];

    #[test]
    fn each_kind_of_pattern_selects_the_same_before_and_after_serialisation() {
        let texts = |text: &str| vec![text.to_owned()];
        let path = |text| Filter::paths(&texts(text), NAMES.into_iter());
        let table = [
            (Filter::default(), vec![0, 1, 2, 3]),
            (path("fp16"), vec![0]),
            (path(".fp16"), vec![1]),
            (path("hc/pre/"), vec![1]),
            (path("hc/pr"), vec![1, 2]),
            (Filter::leading_parts(&texts("hc/pr")), vec![]),
            (Filter::substrings(&texts("fp16")), vec![0, 1, 3]),
            (Filter::exact(&texts("hc/pre/a.fp16")), vec![1]),
            (Filter::exact(&texts("hc/pre")), vec![]),
            (texts("^hc/.*.fp16").try_into().unwrap(), vec![1, 3]),
        ];
        for (filter, expected) in table {
            let copy = serde_json::from_value(serde_json::json!(filter)).unwrap();
            for filter in [filter, copy] {
                assert_eq!(
                    Vec::from_iter((0..4).filter(|&at| filter.selects(&[NAMES[at]]))),
                    expected,
                    "{filter:?}"
                );
                assert_eq!(filter.unused(NAMES.iter()).is_some(), expected.is_empty());
            }
        }
        assert!(Filter::try_from(texts("(")).unwrap_err().contains("not a regular expression"));
    }
}
