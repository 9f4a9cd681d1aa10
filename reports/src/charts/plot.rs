//! The frame that all charts share: a title, two axes, a legend, and marks placed by their values.

use std::collections::HashSet;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::Axis;
use crate::text::{one_line, shortened};

// Lengths are in pixels.
const WIDTH: i32 = 440;
const LINE: i32 = 18;
/// A generous mean, since the viewer picks the font.
const CHARACTER: f64 = 6.6;
const MAX_LABEL: usize = 24;
pub(super) const HEIGHT: i32 = 200;

// `render/style.css` swaps these on a dark page.
pub(super) const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
pub(super) const MUTED: RGBColor = RGBColor(0x59, 0x63, 0x6e);
pub(super) const PANEL: RGBColor = RGBColor(0xf0, 0xf2, 0xf5);
const RULE: RGBColor = RGBColor(0xd1, 0xd9, 0xe0);

pub(super) const FAILED: RGBColor = RGBColor(0xe0, 0x24, 0x34);
pub(super) const UNDECIDED: RGBColor = RGBColor(0xd9, 0x9a, 0x00);

/// The `index`-th colour of a series. The first six are Okabe and Ito's, which colour-blind readers can tell apart.
pub(super) fn colour(index: usize) -> RGBColor {
    const COLOURS: [u32; 10] =
        [0x0072b2, 0xe69f00, 0x009e73, 0xcc79a7, 0x56b4e9, 0xd55e00, 0x7a52c7, 0x8c8c2a, 0x8a5a44, 0x8b949e];
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

pub(crate) struct Chart {
    pub title: String,
    /// Its name as a file of its own, if it gets one.
    pub file_stem: Option<&'static str>,
    /// Users' text is escaped in it.
    pub svg: String,
}

impl Chart {
    pub(super) fn saved_as(self, stem: &'static str) -> Self {
        Self { file_stem: Some(stem), ..self }
    }
}

type Point = (i32, i32);

enum Mark {
    Dot(Point, RGBColor),
    Line(Vec<Point>, ShapeStyle),
    Block([Point; 2], RGBColor),
    Text(Point, String, TextStyle<'static>),
}

pub(super) struct Plot {
    title: String,
    pub x: Axis,
    pub y: Axis,
    /// The corners of the area between the axes.
    top_left: Point,
    bottom_right: Point,
    marks: Vec<Mark>,
    /// Thousands of cases fall on a few hundred pixels.
    dots: HashSet<(Point, RGBColor)>,
    legend: Vec<(String, RGBColor)>,
}

fn width_of(text: &str) -> i32 {
    (CHARACTER * text.chars().count() as f64) as i32
}

fn style(colour: RGBColor, anchor: HPos) -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(&colour).pos(Pos::new(anchor, VPos::Center))
}

impl Plot {
    /// The axes and their grid, around an area that is `height` high.
    pub fn new(title: &str, subtitle: &str, x: Axis, y: Axis, height: i32) -> Self {
        let widest =
            y.ticks.iter().map(|(_, label)| width_of(&shortened(label, MAX_LABEL))).max().unwrap_or(0);
        let top = 2 * LINE + if y.title.is_empty() { 8 } else { LINE + 12 };
        let top_left = (widest.max(14) + 12, top);
        let bottom_right = (WIDTH - 22, top + height);
        let (marks, dots, legend) = Default::default();
        let mut plot = Self { title: title.to_owned(), x, y, top_left, bottom_right, marks, dots, legend };

        let bold = ("sans-serif", 17, FontStyle::Bold)
            .into_font()
            .color(&INK)
            .pos(Pos::new(HPos::Left, VPos::Center));
        plot.text((4, 11), &shortened(title, 52), bold);
        plot.text((4, 11 + LINE), &shortened(subtitle, 70), style(MUTED, HPos::Left));
        plot.text((4, top - 16), &plot.y.title.clone(), style(INK, HPos::Left));
        let (left, _) = top_left;
        let (right, bottom) = bottom_right;
        plot.text(((left + right) / 2, bottom + LINE + 12), &plot.x.title.clone(), style(INK, HPos::Center));
        for (value, label) in std::mem::take(&mut plot.x.ticks) {
            let (x, _) = plot.at((value, 0.0));
            plot.marks.push(Mark::Line(vec![(x, top), (x, bottom)], RULE.into()));
            plot.text((x, bottom + 12), &shortened(&label, MAX_LABEL), style(MUTED, HPos::Center));
        }
        for (value, label) in std::mem::take(&mut plot.y.ticks) {
            let (_, y) = plot.at((0.0, value));
            plot.marks.push(Mark::Line(vec![(left, y), (right, y)], RULE.into()));
            plot.text((left - 7, y), &shortened(&label, MAX_LABEL), style(MUTED, HPos::Right));
        }
        plot
    }

    fn at(&self, (x, y): (f64, f64)) -> Point {
        let (left, top) = self.top_left;
        let (right, bottom) = self.bottom_right;
        let along = |length: i32, share: f64| (f64::from(length) * share).round() as i32;
        (left + along(right - left, self.x.place(x)), bottom - along(bottom - top, self.y.place(y)))
    }

    fn text(&mut self, at: Point, text: &str, style: TextStyle<'static>) {
        // plotters escapes markup, but not the control characters that XML forbids.
        self.marks.extend((!text.is_empty()).then(|| Mark::Text(at, one_line(text), style)));
    }

    pub fn dot(&mut self, point: (f64, f64), colour: RGBColor) {
        let at = self.at(point);
        if self.dots.insert(((at.0 / 2, at.1 / 2), colour)) {
            self.marks.push(Mark::Dot(at, colour));
        }
    }

    pub fn line(&mut self, points: &[(f64, f64)], colour: RGBColor) {
        let points = points.iter().map(|&point| self.at(point)).collect();
        self.marks.push(Mark::Line(points, colour.stroke_width(2)));
    }

    /// Draws a line across the chart at `x`.
    pub fn vertical(&mut self, x: f64, colour: RGBColor) {
        self.line(&self.y.limits().map(|y| (x, y)), colour);
    }

    /// Draws a line across the chart at `y`.
    pub fn horizontal(&mut self, y: f64, colour: RGBColor) {
        self.line(&self.x.limits().map(|x| (x, y)), colour);
    }

    /// A line through dots, named in the legend.
    pub fn series(&mut self, name: &str, points: &[(f64, f64)], colour: RGBColor) {
        self.line(points, colour);
        points.iter().for_each(|&point| self.dot(point, colour));
        self.key(name, colour);
    }

    pub fn block(&mut self, corners: [(f64, f64); 2], colour: RGBColor) {
        self.marks.push(Mark::Block(corners.map(|corner| self.at(corner)), colour));
    }

    /// Text just to the right of a point.
    pub fn label(&mut self, point: (f64, f64), text: &str) {
        let (x, y) = self.at(point);
        self.text((x + 4, y), text, style(INK, HPos::Left));
    }

    /// Adds to the legend, unless `name` is there.
    pub fn key(&mut self, name: &str, colour: RGBColor) {
        let name = shortened(name, MAX_LABEL);
        if self.legend.iter().all(|(own, _)| *own != name) {
            self.legend.push((name, colour));
        }
    }

    pub fn finish(mut self) -> Chart {
        let mut x = WIDTH;
        let mut y = self.bottom_right.1 + LINE + 16;
        for (name, colour) in std::mem::take(&mut self.legend) {
            if x + width_of(&name) + 14 > WIDTH {
                (x, y) = (4, y + LINE);
            }
            self.marks.push(Mark::Block([(x, y - 5), (x + 10, y + 5)], colour));
            self.text((x + 14, y), &name, style(INK, HPos::Left));
            x += width_of(&name) + 24;
        }
        let mut svg = String::new();
        self.draw(&mut svg, y + 12).expect("drawing to memory cannot fail");
        Chart { title: self.title, file_stem: None, svg }
    }

    fn draw(&self, svg: &mut String, height: i32) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let canvas = SVGBackend::with_string(svg, (WIDTH as u32, height as u32)).into_drawing_area();
        canvas.fill(&WHITE)?;
        for mark in &self.marks {
            match mark {
                Mark::Dot(at, colour) => canvas.draw(&Circle::new(*at, 3, colour.mix(0.8).filled()))?,
                Mark::Line(points, style) => canvas.draw(&PathElement::new(points.as_slice(), *style))?,
                Mark::Block(corners, colour) => canvas.draw(&Rectangle::new(*corners, colour.filled()))?,
                Mark::Text(at, text, style) => canvas.draw_text(text, style, *at)?,
            }
        }
        canvas.present()
    }
}
