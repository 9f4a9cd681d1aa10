//! The one driver that runs a whole model against a trace, and its uses: `validate`, `record`, the goldens and the
//! fault scorecard. `diff` of two traces is here too.
//!
//! Internal to `dsconform`: this API may change in any release.

mod agreement;
mod checkpoint;
mod column_errors;
mod context;
mod cost;
mod coverage;
mod driver;
mod engine;
mod failure;
mod fingerprint;
mod forward;
mod free_run;
mod golden;
mod input_scales;
mod job;
mod lockstep;
mod lost_columns;
mod near_ties;
mod noisy_weights;
mod operands;
mod options;
mod phases;
mod plan;
mod ranks;
mod record;
mod recorder;
mod replicas;
mod resume;
mod rounded_inputs;
mod run;
mod sampling;
mod stages;
mod steps;
mod stored_model;
mod tokens;
mod trace_diff;
mod undeclared;
mod unexercised;
mod vocabulary;
mod walk;
mod weight_check;

pub use checkpoint::validate;
pub use driver::{Driver, Replicas};
pub use engine::Engine;
pub use fingerprint::fingerprint;
pub use golden::GoldenModel;
pub use job::{Event, Job};
pub use options::{LayerRange, Limits, ValidateOptions};
pub use record::{Prompt, record};
pub use recorder::simulate;
pub use trace_diff::diff_traces;
pub use vocabulary::CheckpointVocabulary;
