//! Draft steps that are chained from one MTP module.

use std::ops::ControlFlow;

use dsconform_reference::Family;
use dsconform_tensor::{DType, TensorFile};
use dsconform_validate::{Prompt, record};

use super::simulated::Simulated;
use super::{Bench, assert_diverges, assert_passes};

const TOKENS: usize = 12;

fn drafting(family: Family, modules: usize, steps: usize) -> anyhow::Result<Bench> {
    let mut engine = Simulated::new(family, DType::F32, TOKENS);
    engine.config["num_nextn_predict_layers"] = modules.into();
    let mut bench = engine.bench();
    let prompt = Prompt::Ids((0..TOKENS).map(|token| token * 7 % 31).collect());
    record(
        &bench.checkpoint(),
        &prompt,
        steps,
        &bench.path("drafts"),
        &bench.job(&|_| ControlFlow::Continue(())),
    )?;
    bench.trace = TensorFile::read(&bench.path("drafts"))?;
    Ok(bench)
}

#[test]
fn each_recorded_step_has_a_row_fewer_and_is_judged() {
    for family in [Family::V3, Family::V4] {
        let mut bench = drafting(family, 1, 3).unwrap();
        for step in 0..3 {
            assert_eq!(bench.trace.tensors[&format!("mtp.{step}.logits")].shape(), [TOKENS - step - 1, 37]);
        }
        assert_passes(&bench.validate());
        bench.edit("mtp.2.attn_out", |_, value| 1.01 * value);
        assert_diverges(&bench.validate(), "mtp.2.attn_out");
    }
}

#[test]
fn steps_that_cannot_be_drafted_are_refused() {
    let error = |modules, steps| format!("{:#}", drafting(Family::V3, modules, steps).err().unwrap());
    assert!(error(0, 1).contains("no multi-token prediction (MTP) module"));
    assert!(error(1, TOKENS).contains("need more than 12 tokens"));
}
