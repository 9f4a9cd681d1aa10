//! The charts of a report, drawn with plotters. Each is narrow enough to be read on a phone.

mod axis;
mod errors;
mod history;
mod plot;
mod scorecard;
mod speed;

pub(crate) use errors::{error_against_budget, error_by_layer, heat_map};
pub(crate) use history::{changes, trends};
pub(crate) use plot::Chart;
pub(crate) use scorecard::scorecard;
pub(crate) use speed::{roofline, speedups, throughput_by_size};
