//! Injects a known fault into the reference of an operation.

use anyhow::Result;
use dsconform_faults::{Fault, Scene, Seen};
use dsconform_judge::Computation;
use dsconform_reference::Probe;
use dsconform_tensor::{Call, DType};

use crate::Op;
use crate::ops::{model_settings, router};

/// The name prefix of the model block that the operation `op` belongs to.
pub(crate) fn scope(op: &str) -> &'static str {
    match op.split('/').next().unwrap_or_default() {
        _ if op.ends_with("/compress") => "attn.compressor.",
        _ if ["v41/scores", "v41/blocks", "v41/topk"].contains(&op) => "indexer.",
        _ if ["v41/cache", "v41/matmul"].contains(&op) => "",
        "mla" | "rope" | "v4" | "v41" => "attn.",
        "engram" => "engram.",
        "moe" => "ffn.experts.",
        "fp16" => "norm.",
        "routing" => "router.",
        "hc" => "hc.",
        "indexer" => "indexer.",
        "fp8" => "fp8.",
        _ => "",
    }
}

/// What an implementation of `op` with `fault` computes for `call`.
pub(crate) fn faulty_reference(
    op: &dyn Op,
    call: &Call,
    fault: &'static Fault,
) -> Result<Computation<'static>> {
    let misread = fault.misread(op.name(), call)?;
    let reference = op.reference(&misread, fault)?;
    let model = model_settings(call)?.map(|settings| fault.edited_model(&settings));
    let router = router(&misread).ok();
    let dtype = op.precision(call)?.dtype;
    let scope = scope(op.name());
    Ok(Box::new(move |probe| {
        let scene =
            Scene { dtype, scope, call: Some(&misread), router: router.as_ref(), model: model.as_ref() };
        fault.injected(&scene, probe, &reference).map(drop)
    }))
}

/// The names that the correct reference probes for `call`. They tell which faults could change it.
pub(crate) fn seen_in_call(op: &dyn Op, call: &Call) -> Result<Seen> {
    let scene = Scene { dtype: DType::F32, scope: scope(op.name()), call: None, router: None, model: None };
    Ok(Fault::NONE.injected(&scene, &Probe::default(), op.reference(call, &Fault::NONE)?)?.1)
}
