//! Checks the constants in the formulas of `supports`. One that no call can have would silently skip every case.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use dsconform_tensor::DType;
use itertools::Itertools;
use regex::{Captures, Regex};

use crate::Signature;
use crate::formula::Formula;

const TORCH_ALIASES: [(&str, &str); 4] =
    [("half", "fp16"), ("float", "fp32"), ("long", "i64"), ("int", "i32")];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// A string in quotes, or a bare `torch.bfloat16`.
static TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(r#"'([^']*)'|"([^"]*)"|\b(torch\.\w+)"#));
/// A name, and the constant or the list of them that it is compared with.
static COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"([A-Za-z_][\w.]*)\s*(?:==|!=|\s(?:not\s+)?in\b)\s*('[^']*'|-?\d[\w.]*|\[[^\]]*\]|\([^)]*\))")
});
static STRUCTURE: LazyLock<Regex> = LazyLock::new(|| pattern(r"[(\[{}\])]|\b(?:and|or|if)\b"));
static NUMBER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b\d+\b"));

fn inner<'t>(text: &Captures<'t>) -> &'t str {
    text.iter().skip(1).flatten().next().map_or("", |own| own.as_str())
}

/// `rule` with our names for types in place of torch's, if each of its constants can occur in a call of `signature`.
pub(crate) fn resolved(rule: &Formula, signature: &Signature) -> Result<Formula> {
    let Formula::Text(written) = rule else { return Ok(rule.clone()) };
    let can_occur = |text: &str| signature.choices.values().any(|values| values.contains(text));
    let text = TEXT.replace_all(written, |found: &Captures| {
        let bare = inner(found).trim_start_matches("torch.");
        let as_type = TORCH_ALIASES.iter().find(|(torch, _)| *torch == bare).map(|&(_, ours)| ours);
        let as_type =
            as_type.or(bare.parse().ok().map(DType::short_name)).filter(|_| !can_occur(inner(found)));
        format!("'{}'", as_type.unwrap_or(inner(found)))
    });
    for comparison in COMPARISON.captures_iter(&text) {
        let name = &comparison[1];
        let constants = &comparison[2];
        let texts = Vec::from_iter(TEXT.captures_iter(constants).map(|own| inner(&own).to_owned()));
        match (signature.choices.get(name), texts.first()) {
            (None, Some(first)) => bail!("`{written}`: `{name}` is not a string, so it is never '{first}'"),
            (None, None) => {}
            (Some(values), _) => {
                let number = NUMBER.find(&TEXT.replace_all(constants, "")).map(|own| own.as_str().to_owned());
                let never =
                    texts.iter().find(|own| !values.contains(*own)).map(|own| format!("'{own}'")).or(number);
                if let Some(never) = never {
                    let values = values.iter().join("', '");
                    bail!("`{written}`: `{name}` is never {never}; it is one of '{values}'");
                }
            }
        }
    }
    // Such as the left side of a comparison. A part of a value may be asked for, as in `'max' in scoring`.
    let is_part = |text: &str| signature.choices.values().flatten().any(|value| value.contains(text));
    match TEXT.captures_iter(&text).map(|own| inner(&own)).find(|own| !is_part(own)) {
        Some(never) => bail!("`{written}`: no type or setting of {} is ever '{never}'", signature.op),
        None => Ok(Formula::Text(text.into_owned())),
    }
}

/// The conditions that `rule` joins with `and`. The case generator satisfies them one at a time.
pub(crate) fn conjuncts(rule: Formula) -> Vec<Formula> {
    let Formula::Text(text) = &rule else { return vec![rule] };
    let mut parts = Vec::new();
    let mut start = 0;
    let mut depth = 0;
    for token in STRUCTURE.find_iter(text) {
        match (token.as_str(), depth) {
            ("(" | "[" | "{", _) => depth += 1,
            (")" | "]" | "}", _) => depth -= 1,
            ("and", 0) => parts.push(&text[std::mem::replace(&mut start, token.end())..token.start()]),
            (_, 0) => return vec![rule],
            _ => {}
        }
    }
    parts.into_iter().chain([&text[start..]]).map(|part| Formula::Text(part.trim().to_owned())).collect()
}

/// The whole numbers in `rule`.
pub(crate) fn numbers(rule: &Formula) -> Vec<usize> {
    NUMBER.find_iter(&rule.to_string()).filter_map(|number| number.as_str().parse().ok()).collect()
}
