//! Faults in what one draft step hands to the next.

use super::edits::*;

pub(super) const FAULTS: &[Fault] = &[
    fault(
        "draft-state-before-norm",
        MODEL,
        "A later draft step starts from the previous step's residual stream, before the MTP module's final norm.",
        "Hand on the output of `shared_head.norm`, as the main model hands on that of its final norm.",
    )
    .from(&["vllm-project/vllm/pull/47448"])
    .by(&[Edit::Value("mtp.previous", |site, _| of_earlier_step(site, "mtp.out"))]),
    fault(
        "draft-state-not-advanced",
        MODEL,
        "Every draft step starts from the main model's state.",
        "Start each later step from the state of the step before it.",
    )
    .by(&[Edit::Value("mtp.previous", |site, _| of_earlier_step(site, "mtp.previous"))]),
];

/// The value `name` of the draft step before this one.
fn of_earlier_step(site: &Site, name: &str) -> Result<Tensor> {
    only_if(!site.point.name.starts_with("mtp.0."))?;
    Ok(site.latest(name)?.clone())
}
