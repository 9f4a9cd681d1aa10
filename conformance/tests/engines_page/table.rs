//! The table of engines against blocks, as a Markdown page.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

/// What one golden says about one block, from the least telling to the most.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// A stand-in computed the block, so the engine's own was not run.
    StandIn,
    /// The engine is within budget of the reference.
    Agrees,
    /// It is within budget only under this convention of its profile.
    Differs(String),
    /// It diverges, and this bug explains it.
    KnownBug(String),
}

/// One block's results.
#[derive(Clone, Debug)]
pub struct BlockRow {
    name: String,
    /// By `ENGINE-VERSION`: each result, with the model of its golden.
    results: BTreeMap<String, BTreeSet<(Standing, String)>>,
}

impl BlockRow {
    /// A block that no engine has run yet.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), results: BTreeMap::new() }
    }

    /// Adds the result of the golden called `ENGINE-VERSION/MODEL`.
    pub fn add(&mut self, golden: &str, standing: Standing) {
        let (engine, model) = golden.split_once('/').unwrap_or((golden, ""));
        self.results.entry(engine.to_owned()).or_default().insert((standing, model.to_owned()));
    }

    fn is_vouched_for(&self) -> bool {
        let mut results = self.results.values().flatten();
        results.any(|(standing, _)| matches!(standing, Standing::Agrees | Standing::Differs(_)))
    }

    fn cell(&self, engine: &str) -> &'static str {
        match self.results.get(engine).and_then(BTreeSet::last) {
            None => "not run",
            Some((Standing::StandIn, _)) => "not run (stand-in)",
            Some((Standing::Agrees, _)) => "agrees",
            Some((Standing::Differs(_), _)) => "**differs legitimately**",
            Some((Standing::KnownBug(_), _)) => "**known bug**",
        }
    }
}

/// Which engine vouches for which block.
#[derive(Clone, Debug)]
pub struct EngineTable {
    /// The rows.
    pub blocks: Vec<BlockRow>,
    /// The profiles of engines that were never run.
    pub profiles_from_reading: Vec<String>,
}

const INTRODUCTION: &str = "\
# Engines

This page shows which upstream engines confirm each block of the reference. Every engine ran on a CPU, on the small models of
[the goldens](goldens.md). A test generates it from their results:

    UPDATE_DOCS=1 cargo test --workspace --test engines_page

| Cell | Meaning |
| --- | --- |
| agrees | The first recorded stage that depends on the block is within its budget in every golden. |
| differs legitimately | It is within budget under a convention of the engine's [profile](models.md#profiles), and not without it. |
| known bug | A golden diverges at the recorded stage, and is within budget once the bug is injected into the reference. |
| not run | No golden of the engine has the block, or a stand-in computed it. |
";

impl Display for EngineTable {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let engines = self.blocks.iter().flat_map(|block| block.results.keys().map(String::as_str)).unique();
        let engines = engines.sorted_by_key(|&engine| (release_order(engine), engine)).collect_vec();
        writeln!(f, "{INTRODUCTION}\n## Engine by block\n")?;
        writeln!(f, "| Block | {} |\n|{}", engines.join(" | "), " --- |".repeat(engines.len() + 1))?;
        for block in &self.blocks {
            writeln!(f, "| {} | {} |", block.name, engines.iter().map(|own| block.cell(own)).join(" | "))?;
        }

        writeln!(
            f,
            "\n## Differences and bugs\n\n| Block | Golden | Kind | What it shows |\n| --- | --- | --- | --- |"
        )?;
        for block in &self.blocks {
            for &engine in &engines {
                for (standing, model) in block.results.get(engine).into_iter().flatten() {
                    let (kind, summary) = match standing {
                        Standing::Differs(summary) => ("difference", summary),
                        Standing::KnownBug(summary) => ("bug", summary),
                        Standing::StandIn | Standing::Agrees => continue,
                    };
                    let summary = summary.replace('|', "\\|");
                    writeln!(f, "| {} | `{engine}/{model}` | {kind} | {summary} |", block.name)?;
                }
            }
        }

        writeln!(
            f,
            "\n## Blocks that no golden has\n\n[Laws](models.md#laws) and the kernels below check these:\n"
        )?;
        for block in self.blocks.iter().filter(|block| !block.is_vouched_for()) {
            writeln!(f, "- {}", block.name)?;
        }
        f.write_str(include_str!("kernels.md"))?;
        let profiles = self.profiles_from_reading.iter().map(|name| format!("`{name}`")).join(", ");
        writeln!(
            f,
            "\n## Engines that were not run\n\nThe profiles {profiles} come from reading those engines' source."
        )
    }
}

/// Puts `vllm-0.9.0` before `vllm-0.15.1`.
fn release_order(engine: &str) -> (&str, Vec<u32>) {
    let (name, version) = engine.rsplit_once('-').unwrap_or((engine, ""));
    (name, version.split('.').filter_map(|number| number.parse().ok()).collect())
}
