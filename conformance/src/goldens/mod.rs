//! The reference against the traces of upstream engines.

mod casts;
mod coverage;

use anyhow::{Context, Result};
use dsconform_checkpoint::{Config, SeededWeights};
use dsconform_golden::{Golden, KnownDivergence};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::profile::{Profile, Quantization};
use dsconform_reference::{Model, ModelSettings};
use dsconform_tensor::DType;

pub(crate) use casts::check_cast;
pub use coverage::engine_table;

use crate::Outcome;
use crate::faults::{Fault, Scene};
use crate::judge::{Computation, Finding, Precision, compare, judge};
use crate::replay::{self, Feed, LOG_PROBABILITIES};

/// The relative error within which every row of a float32 golden must match, with errors left to pile up.
const FLOAT32_AGREEMENT: f64 = 1e-5;

/// The area that takes every stage of every golden.
pub(crate) const WHOLE_MODEL: &str = "model";

/// Whether `stage` is evidence about `area`.
fn concerns(area: &str, stage: &str) -> bool {
    let parts: &[&str] = match area {
        "mla" | "mha" => &["attn.", "attn_out"],
        "rope" => &["rope", "softmax_scale", "attn_out"],
        "fp16" => &["_in", "_out", ".out", "final_norm"],
        "routing" => &["router.", "ffn_out"],
        "moe" => &["ffn_out"],
        "indexer" => &["indexer.", "attn.heads", "attn_out"],
        "v4" => &["attn.", "attn_out", "indexer."],
        "hc" => &["_hc.", ".mid", ".out"],
        "mtp" => &["mtp."],
        _ => return true,
    };
    stage == LOG_PROBABILITIES || parts.iter().any(|part| stage.contains(part))
}

/// A golden, and the model that its engine should have computed.
#[derive(Clone)]
pub struct GoldenModel<'a> {
    golden: &'a Golden,
    /// The config's settings under the engine's profile.
    pub settings: ModelSettings,
    /// The config's settings as they stand.
    plain: ModelSettings,
    weights: SeededWeights,
    precision: Precision,
    /// A planted bug. Its edits of the settings are made already.
    fault: Option<&'static Fault>,
}

/// What a golden shows.
pub struct Judgement {
    known: Option<KnownDivergence>,
    /// With the golden's known bug planted, if it has one.
    findings: Vec<Finding>,
    /// The first stage that diverges without that bug.
    divergent_stage: Option<String>,
}

impl<'a> GoldenModel<'a> {
    /// Rebuilds the model from the golden's config and weight recipe. Goldens are captured with quantisation off.
    pub fn new(golden: &'a Golden) -> Result<Self> {
        let trace = &golden.trace;
        let engine = trace.text("engine")?;
        let dtype = trace.dtype()?;
        let profile = Profile::of(engine, trace.text("engine_version")?)
            .with_context(|| format!("{}: no profile for `{engine}`", trace.name))?;
        let config =
            Config::parse(trace.text("config")?).with_context(|| format!("{}: `config`", trace.name))?;
        let mut settings = profile.adapt(&config.settings(Some(profile))?, dtype);
        Quantization::NONE.apply(&mut settings);
        Ok(Self {
            golden,
            plain: config.settings(None)?,
            weights: SeededWeights::new(&settings, &trace.json("weights")?)?,
            precision: Precision::of_engine(profile, settings.family, dtype),
            settings,
            fault: None,
        })
    }

    /// Judges the golden, and if it is kept for a bug, judges it again with that bug planted.
    pub fn judgement(&self, seed: u64) -> Result<Judgement> {
        let known = self.golden.known_divergence.clone();
        let findings = self.findings(seed)?;
        let Some(divergence) = &known else {
            return Ok(Judgement { known, findings, divergent_stage: None });
        };
        let fault = Fault::named(&divergence.fault)?;
        let faulty =
            Self { settings: fault.edited_model(&self.settings), fault: Some(fault), ..self.clone() };
        let divergent_stage = findings.into_iter().find_map(|finding| Some(finding.breach?.stage));
        Ok(Judgement { known, findings: faulty.findings(seed)?, divergent_stage })
    }

    /// Judges every stage that the engine itself computed, each from the golden's own earlier values.
    ///
    /// In float32, both of the reference's paths must also match from the tokens alone: expanded attention over whole
    /// sequences, and absorbed attention through the caches in the engine's own steps.
    pub fn findings(&self, seed: u64) -> Result<Vec<Finding>> {
        let mut evidence = replay::evidence(&self.golden.trace, &self.settings)?;
        let whole = self.computation(&self.settings, Feed::Whole)?;
        let mut findings = judge(&whole, &evidence, &self.precision, seed)?;
        if self.precision.dtype == DType::F32 {
            // Only the float32 frequencies carry over, as far positions magnify their last bit.
            evidence
                .values
                .iter_mut()
                .for_each(|stage| stage.followed = stage.name.ends_with("rope.frequencies"));
            findings.extend(compare(&whole, &evidence, &self.precision, FLOAT32_AGREEMENT)?);

            let mut absorbed = self.settings.clone();
            absorbed.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
            evidence
                .values
                .retain(|stage| !stage.name.ends_with("k_nope") && !stage.name.ends_with("attn.values"));
            let in_steps = self.computation(&absorbed, Feed::Steps)?;
            findings.extend(compare(&in_steps, &evidence, &self.precision, FLOAT32_AGREEMENT)?);
        }
        findings.retain(|finding| !self.golden.is_stand_in(&finding.stage));
        Ok(findings)
    }

    fn computation<'s>(&'s self, settings: &'s ModelSettings, feed: Feed) -> Result<Computation<'s>> {
        let computation =
            replay::computation(Model { settings, weights: &self.weights }, &self.golden.trace, feed)?;
        let Some(fault) = self.fault else { return Ok(computation) };
        let scene = Scene::of_model(settings, self.precision.dtype);
        Ok(Box::new(move |probe| fault.planted(&scene, probe, &computation).map(drop)))
    }
}

impl Judgement {
    /// The outcome of the stages that concern `area`; `model` takes them all.
    pub fn outcome(&self, area: &str) -> Outcome {
        let own = self.findings.iter().filter(|finding| concerns(area, &finding.stage));
        match (Outcome::of(&Vec::from_iter(own.cloned())), &self.known) {
            (Outcome::Held(measure), Some(known)) if self.divergent_stage.as_ref() == Some(&known.stage) => {
                Outcome::KnownDivergence(
                    measure,
                    format!("known divergence at `{}`: {}", known.stage, known.summary),
                )
            }
            (Outcome::Held(_), Some(known)) => Outcome::Faulted(format!(
                "the golden is kept for diverging first at `{}`, but it {}",
                known.stage,
                self.divergent_stage
                    .as_ref()
                    .map_or("agrees".to_owned(), |stage| format!("does so at `{stage}`"))
            )),
            (outcome, _) => outcome,
        }
    }
}
