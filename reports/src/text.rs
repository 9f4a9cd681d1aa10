//! Formats numbers and names for people to read.

use std::fmt::Display;

use itertools::Itertools;

/// A value in plain decimals, with at least `digits` significant ones.
pub(crate) fn significant(value: f64, digits: i32) -> String {
    let whole_digits = if value.is_normal() { value.abs().log10().floor() as i32 + 1 } else { digits };
    format!("{value:.*}", (digits - whole_digits).clamp(0, 15) as usize)
}

/// The value in the unit that fits among `units`, each a thousand times the last.
fn scaled(value: f64, units: &[&str], digits: i32) -> String {
    // The nudge keeps an exact thousand from falling short.
    let step = ((value.log10() / 3.0 + 1e-9) as usize).min(units.len() - 1);
    significant(value / 1000f64.powi(step as i32) * (1.0 + 1e-12), digits) + units[step]
}

pub(crate) fn duration(seconds: f64) -> String {
    scaled(seconds * 1e9, &[" ns", " µs", " ms", " s"], 3)
}

pub(crate) fn amount(value: f64, digits: i32) -> String {
    scaled(value, &["", " k", " M", " G", " T"], digits)
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// A ratio as growth.
pub(crate) fn growth(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

/// A share of an error budget.
pub(crate) fn budget_share(used: f64) -> String {
    if used < 10.0 { percent(used) } else { format!("{:.0}x", used.min(9999.0)) }
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lists up to `most` of `items`, and counts the rest.
pub(crate) fn first_few(
    items: impl IntoIterator<Item = impl Display>,
    most: usize,
    separator: &str,
) -> String {
    let mut items = items.into_iter();
    let listed = items.by_ref().take(most).join(separator);
    match items.count() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

/// Replaces the characters that would control a terminal, or that XML forbids. Line breaks stay.
pub(crate) fn printable(text: &str) -> String {
    text.replace(
        |character: char| {
            character != '\n' && (character.is_control() || ('\u{fffe}'..='\u{ffff}').contains(&character))
        },
        " ",
    )
}

pub(crate) fn one_line(text: &str) -> String {
    printable(text).replace('\n', " ")
}

/// At most `length` characters, the last of which shows a cut.
pub(crate) fn shortened(text: &str, length: usize) -> String {
    if text.chars().count() <= length { text.to_owned() } else { format!("{text:.*}…", length - 1) }
}

/// The first `parts` parts of a name: 1 for its area, 2 for its operation.
pub(crate) fn leading(name: &str, parts: usize) -> &str {
    name.match_indices('/').nth(parts - 1).map_or(name, |(end, _)| &name[..end])
}
