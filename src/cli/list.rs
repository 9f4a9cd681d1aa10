//! `dsconform list`.

use anyhow::Result;
use dsconform_conformance::{candidate_op, candidate_ops, describe};
use serde_json::json;

use super::output::Answer;

const CONTRACTS: &str = include_str!("../../docs/ops.md");

/// Show the operations, or the tensors, settings, cases and contract of one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dsconform list
  dsconform list mla/decode
  dsconform list routing/topk --json")]
pub struct List {
    /// An operation, such as routing/topk
    op: Option<String>,
}

impl List {
    pub fn run(self) -> Result<Answer> {
        let ops = match &self.op {
            Some(op) => vec![candidate_op(op)?],
            None => candidate_ops().collect(),
        };
        let described = ops.into_iter().map(describe).collect::<Result<Vec<_>>>()?;
        let text = match &described[..] {
            [op] => format!("{op}\n\nContract:\n\n{}", contract(&op.name).unwrap_or_default().trim()),
            all => {
                let lines = String::from_iter(all.iter().map(|op| op.outline() + "\n"));
                format!(
                    "{lines}\n`dsconform list OP` shows one in full, and `dsconform new OP` writes a candidate for it."
                )
            }
        };
        Ok(Answer::pass(text, json!({"format": "dsconform-list-1", "ops": described})))
    }
}

/// The section that has `op` in its heading, or else the first that mentions it.
fn contract(op: &str) -> Option<&'static str> {
    let quoted = format!("`{op}`");
    let sections = CONTRACTS.split("\n## ").skip(1);
    let mut sections = sections.filter_map(|section| section.split_once('\n'));
    let own = sections.clone().find(|(heading, _)| heading.contains(&quoted));
    own.or_else(|| sections.find(|(_, text)| text.contains(&quoted))).map(|(_, text)| text)
}

#[test]
fn every_operation_has_a_contract() {
    assert_eq!(candidate_ops().map(|op| op.name()).find(|op| contract(op).is_none()), None);
}
