//! The charts of a report, drawn with plotters. Each is narrow enough to be read on a phone.

mod axis;
mod errors;
mod history;
mod plot;
mod scorecard;
mod speed;

pub(crate) use errors::{error_against_budget, error_by_layer, heat_map};
pub(crate) use history::{changes, trends};
pub(crate) use scorecard::scorecard;
pub(crate) use speed::{roofline, speedups, throughput_by_size};

pub(crate) struct Chart {
    pub title: String,
    /// Its name as a file of its own, if it gets one.
    pub file_stem: Option<&'static str>,
    /// Users' text is escaped in it.
    pub svg: String,
}

impl Chart {
    fn saved_as(self, stem: &'static str) -> Self {
        Self { file_stem: Some(stem), ..self }
    }
}
