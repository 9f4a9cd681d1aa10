//! Traces that upstream engines produced, and their readers.
//!
//! Internal to `dsconform`: this API may change in any release.

mod cause;
mod dump;
mod embedded;
mod formats;
mod import;
mod merge;
mod perplexity;
mod predictions;
mod responses;
mod trace;
mod trace_file;

pub use dump::{Dissent, ImportOptions, RankFacts, Split, ranks_in_words};
pub use embedded::{Cast, Golden, KnownDivergence, StandIn};
pub use formats::{Contents, Format, Location};
pub use merge::merge_parts;
pub use perplexity::{PERPLEXITY_MAGIC, perplexity_trace};
pub use predictions::Vocabulary;
pub use responses::responses_trace;
pub use trace::{Pass, TRACE_FORMAT, Trace};
pub use trace_file::{SKETCH_PREFIX, TraceFile};
