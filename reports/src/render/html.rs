//! One page, with no script and nothing to fetch. maud escapes every string.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::Verdict;
use crate::charts::{self, Chart};
use crate::section::{Section, Test};
use crate::table::{Cell, Table};
use crate::text::{counted, one_line};

/// So many failures of a section are unfolded.
const OPEN_FAILURES: usize = 2;
/// So many are in view, and get a heat map, which takes up to 100 kB.
const SHOWN_FAILURES: usize = 8;
/// The rest are in the other files.
const LISTED_FAILURES: usize = 200;
/// A table with more columns than this needs the whole width of the page.
const NARROW_COLUMNS: usize = 5;

pub(crate) fn html(verdict: Verdict, sections: &[Section]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                link rel="icon" href="data:,";
                title { "dsconform: " (verdict) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 { "dsconform " (badge(verdict)) }
                    nav { @for (index, own) in sections.iter().enumerate() {
                        a href={ "#section-" (index) } class=[own.verdict.map(class)] {
                            strong { (one_line(&own.title)) }
                            span { (one_line(&own.summary)) }
                        }
                    } }
                }
                main { @for (index, own) in sections.iter().enumerate() { (section(index, own)) } }
                footer { "Made by dsconform " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string()
}

fn class(verdict: Verdict) -> &'static str {
    ["pass", "inconclusive", "fail"][verdict as usize]
}

fn badge(verdict: Verdict) -> Markup {
    html! { span class={ "badge " (class(verdict)) } { (class(verdict)) } }
}

fn section(index: usize, section: &Section) -> Markup {
    let (narrow, wide): (Vec<_>, Vec<_>) =
        section.tables.iter().partition(|(_, own)| own.headings.len() <= NARROW_COLUMNS);
    let tables = |tables: &[&(String, Table)]| {
        html! {
            @for (caption, own) in tables { div.table { h3 { (one_line(caption)) } (table(own)) } }
        }
    };
    let overview = html! { div.charts { (tables(&narrow)) @for own in &section.charts { (chart(own)) } } };
    // What went wrong comes before all but a table that sums it up.
    let overview_leads = !narrow.is_empty() || section.verdict == Some(Verdict::Pass);
    html! {
        section id={ "section-" (index) } {
            h2 { (one_line(&section.title)) " " @if let Some(verdict) = section.verdict { (badge(verdict)) } }
            p.summary { (one_line(&section.summary)) }
            @if !section.notes.is_empty() { ul.notes { @for note in &section.notes { li { (one_line(note)) } } } }
            @if overview_leads { (overview) }
            (failures(&section.failures()))
            (tables(&wide))
            @if !overview_leads { (overview) }
            @for (caption, own) in section.appendices.iter().filter(|(_, own)| !own.rows.is_empty()) {
                details { summary { (one_line(caption)) " " small { (counted(own.rows.len(), "row")) } } (table(own)) }
            }
        }
    }
}

fn failures(all: &[(Verdict, &Test)]) -> Markup {
    let list = |ranks: std::ops::Range<usize>| {
        html! {
            @for rank in ranks.start..ranks.end.min(all.len()) { (failure(rank, all[rank].0, all[rank].1)) }
        }
    };
    html! {
        (list(0..SHOWN_FAILURES))
        @if all.len() > SHOWN_FAILURES {
            details {
                summary { (all.len() - SHOWN_FAILURES) " more that did not pass" }
                (list(SHOWN_FAILURES..LISTED_FAILURES))
                @if all.len() > LISTED_FAILURES { p { "The rest are in junit.xml and report.json." } }
            }
        }
    }
}

fn failure(rank: usize, verdict: Verdict, test: &Test) -> Markup {
    let heat_map = test.heat_map.as_ref().filter(|_| rank < SHOWN_FAILURES).and_then(charts::heat_map);
    html! {
        details class={ "failure " (class(verdict)) } open[rank < OPEN_FAILURES] {
            summary { (badge(verdict)) " " code { (test.name) } " " small { (test.group) } }
            div.evidence { pre { (test.detail) } @if let Some(own) = &heat_map { (chart(own)) } }
        }
    }
}

fn chart(chart: &Chart) -> Markup {
    html! { figure role="img" aria-label=(one_line(&chart.title)) { (PreEscaped(&chart.svg)) } }
}

fn table(table: &Table) -> Markup {
    let cell = |cell: &Cell| {
        let text = one_line(cell.as_str());
        match cell {
            Cell::Name(_) => html! { td.long[text.len() > 20] { code { (text) } } },
            Cell::Text(_) => html! { td.prose[text.len() > 30] { (text) } },
            Cell::Number(_) => html! { td.number { (text) } },
            Cell::Mark(verdict, _) => html! { td class={ "mark " (class(*verdict)) } { (text) } },
        }
    };
    html! {
        div.scroll tabindex="0" { table {
            thead { tr { @for (column, heading) in table.headings.iter().enumerate() {
                th.number[table.is_numeric(column)] scope="col" { (one_line(heading)) }
            } } }
            tbody { @for row in &table.rows { tr { @for own in row { (cell(own)) } } } }
        } }
    }
}
