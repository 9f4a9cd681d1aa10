//! The names that every operation's module is written with.

pub(super) use anyhow::Result;
pub(super) use dsconform_faults::Fault;
pub(super) use dsconform_judge::{Computation, Evidence, Observation, Precision};
pub(super) use dsconform_reference::ModelSettings;
pub(super) use dsconform_reports::Work;
pub(super) use dsconform_tensor::{Call, DType};

pub(super) use super::builder::{CallBuilder, Padding, far_page};
pub(super) use super::case::{Case, DTYPES, HALF_DTYPES, Shape};
pub(super) use super::model_parts;
pub(super) use super::op::{Op, all_rows, fp8_accumulator, streaming_work, whole_rows, written_bytes};
pub(super) use super::picker::RowPicker;
pub(super) use super::reading::{
    counts, exact_input, first_page, held_slots, observed, optional_input, runs,
};
pub(super) use super::slices::row_values;
pub(super) use super::workloads::Workloads;
pub(super) use crate::domain::{
    ABSENT, Axis, Domain, EPSILON, Far, Feature, HEAD_COUNTS, HIDDEN_SIZES, Indices, LONGEST_CONTEXT, Point,
    TOKENS, dense, strided,
};
