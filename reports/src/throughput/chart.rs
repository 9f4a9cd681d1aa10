//! Timings as an SVG bar chart.
//!
//! Each platform has a section with scales of its own, since a GPU's bars would flatten a CPU's. Within it, cases
//! are grouped and coloured by area, and every bar carries its figure.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Platform, ThroughputReport, Timing, significant};
use crate::distinct;

// Lengths are in pixels.
const MARGIN: i32 = 24;
const ROW: i32 = 22;
const AREA_GAP: i32 = 10;
const AREA_COLUMN: i32 = 72;
const FIGURE_COLUMN: i32 = 84;
const BAR_COLUMN: i32 = 270;
/// Leaves room in the column for the longest bar's figure.
const LONGEST_BAR: f64 = 200.0;
/// A generous mean for the body text, since the viewer picks the font.
const CHARACTER_WIDTH: i32 = 7;

const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const MUTED: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const RULE: RGBColor = RGBColor(0xd1, 0xd9, 0xe0);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const AREA_COLOURS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];

type Rate = (&'static str, fn(&Timing) -> f64);
const RATES: [Rate; 2] = [("GB/s", Timing::gigabytes_per_second), ("GFLOP/s", Timing::gigaflops_per_second)];

impl ThroughputReport {
    /// A chart of throughput by area.
    pub fn to_svg(&self) -> String {
        let longest_name = self.timings.iter().map(|timing| timing.case.chars().count()).max().unwrap_or(0);
        let figures_at = MARGIN + AREA_COLUMN + CHARACTER_WIDTH * longest_name.max(24) as i32;
        let width = figures_at + 2 * FIGURE_COLUMN + MARGIN + RATES.len() as i32 * BAR_COLUMN;
        // The first drawing only finds the height.
        let (mut svg, mut height) = (String::new(), 1);
        for _ in 0..2 {
            svg.clear();
            let canvas = SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area();
            let mut page = Page { canvas, width, figures_at, y: MARGIN };
            page.draw(self).expect("drawing to memory cannot fail");
            height = page.y + MARGIN / 2;
        }
        svg
    }
}

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

struct Page<'a> {
    canvas: DrawingArea<SVGBackend<'a>, Shift>,
    width: i32,
    /// Where the case names end.
    figures_at: i32,
    /// The middle of the next line.
    y: i32,
}

impl Page<'_> {
    fn draw(&mut self, report: &ThroughputReport) -> Drawn {
        self.canvas.fill(&WHITE)?;
        self.text("Kernel throughput by area", MARGIN, bold(24), HPos::Left)?;
        self.y += ROW;
        let areas = distinct(report.timings.iter().map(Timing::area));
        for platform in distinct(report.timings.iter().map(|timing| &timing.platform)) {
            let timings: Vec<_> =
                report.timings.iter().filter(|timing| timing.platform == *platform).collect();
            self.section(platform, &timings, &areas)?;
        }
        for omission in &report.omissions {
            self.y += ROW / 2;
            self.text(omission, MARGIN, plain(&MUTED), HPos::Left)?;
            self.y += ROW / 2;
        }
        self.canvas.present()
    }

    fn section(&mut self, platform: &Platform, timings: &[&Timing], areas: &[&str]) -> Drawn {
        self.y += ROW / 2;
        self.text(&heading(platform), MARGIN, bold(17), HPos::Left)?;
        self.y += ROW + ROW / 4;
        self.figures(["median time", "tokens/s"], &MUTED)?;
        for (column, (unit, _)) in RATES.iter().enumerate() {
            self.text(unit, self.bars_at(column), plain(&MUTED), HPos::Left)?;
        }
        self.y += ROW;
        let peaks = RATES.map(|(_, rate)| timings.iter().map(|timing| rate(timing)).fold(0.0, f64::max));
        for (area, colour) in areas.iter().zip(AREA_COLOURS.iter().cycle()) {
            let rows: Vec<_> = timings.iter().filter(|timing| timing.area() == *area).collect();
            if rows.is_empty() {
                continue;
            }
            let top = self.y - ROW / 2;
            self.canvas.draw(&PathElement::new([(MARGIN, top), (self.width - MARGIN, top)], RULE))?;
            self.y += AREA_GAP / 2;
            self.text(area, MARGIN, bold(15), HPos::Left)?;
            for timing in rows {
                self.row(timing, peaks, colour)?;
            }
            self.y += AREA_GAP / 2;
        }
        Ok(())
    }

    fn row(&mut self, timing: &Timing, peaks: [f64; RATES.len()], colour: &RGBColor) -> Drawn {
        self.text(&timing.case, MARGIN + AREA_COLUMN, plain(&INK), HPos::Left)?;
        let time = scaled(timing.seconds() * 1e9, &[" ns", " µs", " ms", " s"]);
        self.figures([&time, &scaled(timing.tokens_per_second(), &["", " k", " M", " G"])], &INK)?;
        for (column, ((_, rate), peak)) in RATES.iter().zip(peaks).enumerate() {
            let start = self.bars_at(column);
            let end = start + ((rate(timing) / peak * LONGEST_BAR).round() as i32).max(1);
            self.canvas.draw(&Rectangle::new([(start, self.y - 7), (end, self.y + 7)], colour.filled()))?;
            self.text(&significant(rate(timing), 3), end + 6, plain(&INK), HPos::Left)?;
        }
        self.y += ROW;
        Ok(())
    }

    fn figures(&self, figures: [&str; 2], colour: &RGBColor) -> Drawn {
        (1..).zip(figures).try_for_each(|(column, figure)| {
            self.text(figure, self.figures_at + column * FIGURE_COLUMN, plain(colour), HPos::Right)
        })
    }

    fn bars_at(&self, column: usize) -> i32 {
        self.figures_at + 2 * FIGURE_COLUMN + MARGIN + column as i32 * BAR_COLUMN
    }

    fn text(&self, text: &str, x: i32, style: TextStyle, anchor: HPos) -> Drawn {
        // plotters escapes markup, but not the control characters that XML forbids.
        let text = text.replace(char::is_control, " ");
        self.canvas.draw_text(&text, &style.pos(Pos::new(anchor, VPos::Center)), (x, self.y))
    }
}

fn plain(colour: &RGBColor) -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(colour)
}

fn bold(size: i32) -> TextStyle<'static> {
    ("sans-serif", size, FontStyle::Bold).into_font().color(&INK)
}

fn heading(platform: &Platform) -> String {
    let threads = match platform.threads {
        None => String::new(),
        Some(1) => ", 1 thread".to_owned(),
        Some(threads) => format!(", {threads} threads"),
    };
    let build = if platform.debug_build { ", debug build" } else { "" };
    format!("{}: {}{threads}{build}", platform.backend.to_uppercase(), platform.hardware)
}

/// Three digits, and the unit that fits among `units`, each a thousand times the last.
fn scaled(value: f64, units: &[&str]) -> String {
    let step = ((value.log10() / 3.0) as usize).min(units.len() - 1);
    significant(value / 1000f64.powi(step as i32), 3) + units[step]
}
