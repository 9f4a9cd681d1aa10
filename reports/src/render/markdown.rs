//! A comment for a pull request, in GitHub's Markdown.

use std::fmt::Write;

use itertools::Itertools;

use crate::Verdict;
use crate::section::Section;
use crate::table::{Cell, Table};
use crate::text::{one_line, shortened};

/// GitHub takes 65,536 characters in a comment.
const MAX_BYTES: usize = 60_000;
const MAX_FAILURES: usize = 10;
const MAX_ROWS: usize = 60;
const MAX_CHARACTERS: usize = 1500;

pub(crate) fn markdown(verdict: Verdict, sections: &[Section]) -> String {
    let mut text = format!("## dsconform: {verdict}\n\n");
    for block in sections.iter().filter(|section| section.verdict.is_some()).flat_map(blocks) {
        if text.len() + block.len() > MAX_BYTES {
            return text + "The rest is in `report.html`.\n";
        }
        _ = writeln!(text, "{block}\n");
    }
    text
}

fn blocks(section: &Section) -> Vec<String> {
    let verdict = section.verdict.map(|verdict| verdict.to_string()).unwrap_or_default();
    let mut blocks = vec![format!("### {}: {verdict}", prose(&section.title)), prose(&section.summary)];
    for (caption, own) in section.tables.iter().filter(|(_, own)| !own.rows.is_empty()) {
        blocks.extend([prose(caption) + ":", table(own)]);
    }
    let failures = section.failures();
    for (verdict, test) in failures.iter().take(MAX_FAILURES) {
        let detail = shortened(&test.detail, MAX_CHARACTERS);
        let fence = fence(&test.detail, 3);
        blocks.push(format!(
            "**{verdict}** {} ({})\n\n{fence}text\n{detail}\n{fence}",
            code(&test.name),
            prose(&test.group)
        ));
    }
    blocks.extend(more(failures.len(), MAX_FAILURES));
    let notes = section.notes.iter().take(MAX_ROWS).map(|note| format!("- {}", prose(note))).join("\n");
    blocks.extend((!notes.is_empty()).then_some(notes));
    blocks.extend(more(section.notes.len(), MAX_ROWS));
    blocks
}

fn more(count: usize, shown: usize) -> Option<String> {
    (count > shown).then(|| format!("And {} more, in `report.html`.", count - shown))
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let cell = |cell: &Cell| match cell {
        Cell::Name(name) => code(name).replace('|', r"\|"),
        Cell::Number(number) => number.clone(),
        Cell::Mark(verdict, text) if *verdict != Verdict::Pass => format!("**{}**", prose(text)),
        Cell::Text(text) | Cell::Mark(_, text) => prose(text),
    };
    let alignment = |column| if table.is_numeric(column) { "--:" } else { "---" }.to_owned();
    let head = [
        table.headings.iter().map(|text| prose(text)).collect(),
        (0..table.headings.len()).map(alignment).collect(),
    ];
    let rows = table.rows.iter().take(MAX_ROWS).map(|row| row.iter().map(cell).collect());
    let lines = head.into_iter().chain(rows).map(line).join("\n");
    [lines].into_iter().chain(more(table.rows.len(), MAX_ROWS)).join("\n\n")
}

/// More backticks than any run in `text`.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest.min(MAX_CHARACTERS) + 1))
}

fn code(text: &str) -> String {
    let text = shortened(&one_line(text), MAX_CHARACTERS);
    match fence(&text, 1) {
        _ if text.trim().is_empty() => String::new(),
        fence if fence.len() == 1 && !text.contains('\\') => format!("`{text}`"),
        fence => format!("{fence} {text} {fence}"),
    }
}

/// One line that makes no markup, link or mention.
fn prose(text: &str) -> String {
    let mut escaped = String::new();
    for character in shortened(one_line(text).trim(), MAX_CHARACTERS).chars() {
        let starts_list =
            escaped.chars().all(|earlier| earlier.is_ascii_digit()) && "-+=.)".contains(character);
        let starts_link =
            character == '/' && escaped.ends_with(':') || character == '.' && escaped.ends_with("www");
        if starts_list || starts_link || r"\`*_[]<>&|#~$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
        // GitHub finds mentions and references after it has removed the escapes.
        if "@#".contains(character) {
            escaped.push('\u{200b}');
        }
    }
    escaped
}
