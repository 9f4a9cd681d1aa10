//! The reference against the traces of upstream engines.

use anyhow::{Context, Result};
use dsconform_checkpoint::{SeededWeights, parse_config};
use dsconform_golden::Golden;
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::profile::{Profile, Quantization};
use dsconform_reference::{Attention, Model, ModelSettings};
use dsconform_tensor::DType;

use crate::judge::{Evidence, Finding, Precision, compare, judge};
use crate::replay::{self, Feed};

/// The relative error within which every row of a float32 golden must match, with errors left to pile up.
const FLOAT32_AGREEMENT: f64 = 1e-5;

/// The area that takes every stage of every golden.
pub(crate) const WHOLE_MODEL: &str = "model";

/// Whether `stage` is evidence about `area`.
pub(crate) fn concerns(area: &str, stage: &str) -> bool {
    let parts: &[&str] = match area {
        "mla" => &["attn.", "attn_out"],
        "rope" => &["rope", "softmax_scale"],
        "fp16" => &["_in", "_out", ".out", "final_norm"],
        "routing" => &["router.", "ffn_out"],
        "hc" => &["_hc.", ".mid", ".out"],
        _ => return true,
    };
    parts.iter().any(|part| stage.contains(part))
}

/// A golden, and the model that its engine should have computed.
pub struct GoldenModel<'a> {
    golden: &'a Golden,
    /// The config's settings under the engine's profile.
    pub settings: ModelSettings,
    weights: SeededWeights,
    precision: Precision,
}

impl<'a> GoldenModel<'a> {
    /// Rebuilds the model from the golden's config and weight recipe.
    pub fn new(golden: &'a Golden) -> Result<Self> {
        let trace = &golden.trace;
        let (engine, dtype) = (trace.text("engine")?, trace.dtype()?);
        let profile = Profile::of(engine, trace.text("engine_version")?)
            .with_context(|| format!("{}: no profile for `{engine}`", trace.name))?;
        let settings =
            parse_config(trace.text("config")?).with_context(|| format!("{}: `config`", trace.name))?;
        let weights = SeededWeights::new(&settings, &trace.json("weights")?)?;
        let mut settings = profile.adapt(&settings, dtype);
        Quantization::NONE.apply(&mut settings);
        Ok(Self {
            golden,
            precision: Precision::of_engine(profile, settings.family, dtype),
            settings,
            weights,
        })
    }

    /// Judges every stage that the engine itself computed.
    ///
    /// Both of the reference's paths are held to the golden: expanded attention over whole sequences, and absorbed
    /// attention through the caches in the engine's own steps.
    pub fn findings(&self, seed: u64) -> Result<Vec<Finding>> {
        let mut evidence = replay::evidence(&self.golden.trace, &self.settings)?;
        let mut findings = self.judge_path(&self.settings, Feed::Whole, &evidence, seed)?;

        let mut absorbed = self.settings.clone();
        for layer in absorbed.all_layers_mut() {
            if let Attention::Latent(mla) = &mut layer.attention {
                mla.form = Form::Absorbed;
                evidence
                    .values
                    .retain(|stage| !stage.name.ends_with("k_nope") && !stage.name.ends_with("attn.values"));
            }
        }
        findings.extend(self.judge_path(&absorbed, Feed::Steps, &evidence, seed)?);
        findings.retain(|finding| !self.is_stand_in(&finding.stage));
        Ok(findings)
    }

    fn judge_path(
        &self,
        settings: &ModelSettings,
        feed: Feed,
        evidence: &Evidence,
        seed: u64,
    ) -> Result<Vec<Finding>> {
        let computation =
            replay::computation(Model { settings, weights: &self.weights }, &self.golden.trace, feed)?;
        let mut findings = judge(&computation, evidence, &self.precision, seed)?;
        if self.precision.dtype == DType::F32 {
            // From the tokens alone. Only the float32 frequencies carry over, as far positions magnify their last bit.
            let mut end_to_end = evidence.clone();
            end_to_end
                .values
                .iter_mut()
                .for_each(|stage| stage.followed = stage.name.ends_with("rope.frequencies"));
            findings.extend(compare(&computation, &end_to_end, &self.precision, FLOAT32_AGREEMENT)?);
        }
        Ok(findings)
    }

    fn is_stand_in(&self, stage: &str) -> bool {
        let in_layer =
            stage.strip_prefix("layers.").and_then(|rest| Some(rest.split_once('.')?.1)).unwrap_or(stage);
        self.golden.stand_ins.iter().flat_map(|stand_in| &stand_in.stages).any(|name| name == in_layer)
    }
}
