//! An embedded golden, judged by the driver as a user's trace is.

use anyhow::{Context, Result, bail};
use dsconform_checkpoint::{Config, SeededWeights};
use dsconform_faults::Fault;
use dsconform_golden::{Golden, TraceFile};
use dsconform_reference::blocks::mla::Form;
use dsconform_reference::profile::Quantization;
use dsconform_reference::stage::{Block, Kind, Stage};
use dsconform_reference::{KvCache, ModelSettings};
use dsconform_reports::StageResult;
use dsconform_tensor::DType;

use crate::{Driver, Engine, LayerRange, Replicas, ValidateOptions};

/// The relative error within which every row of a float32 golden must match, with errors left to pile up.
const FLOAT32_AGREEMENT: f64 = 1e-5;

/// A golden, and the model that its engine should have computed.
pub struct GoldenModel<'a> {
    /// The golden.
    pub golden: &'a Golden,
    /// The config's settings under the engine's profile.
    pub settings: ModelSettings,
    /// The config's settings as they stand.
    pub plain: ModelSettings,
    file: TraceFile,
    engine: Engine,
    weights: SeededWeights,
}

impl<'a> GoldenModel<'a> {
    /// Rebuilds the model from the golden's config and weight recipe. Goldens are captured with all quantisation off
    /// that is no part of the model.
    pub fn new(golden: &'a Golden) -> Result<Self> {
        let trace = &golden.trace;
        let file = TraceFile::from(trace.clone());
        let mut assumptions = Vec::new();
        let engine = Engine::of(&file, &ValidateOptions::default(), &mut assumptions)?;
        if let Some(assumption) = assumptions.first() {
            bail!("{}: a golden must state its engine and type. {assumption}", trace.name);
        }
        let config =
            Config::parse(trace.text("config")?).with_context(|| format!("{}: `config`", trace.name))?;
        let mut settings = engine.adapt(&config.settings(Some(engine.profile))?);
        if settings.family.cache != KvCache::RoundedEntries {
            Quantization::NONE.apply(&mut settings);
        }
        let mut weights = SeededWeights::new(&settings, &trace.json("weights")?)?;
        if let Some(tokenizer) = trace.metadata.get("tokenizer") {
            weights = weights.with_tokenizer(&settings, tokenizer)?;
        }
        Ok(Self { golden, settings, plain: config.settings(None)?, file, engine, weights })
    }

    /// Judges every stage that the engine itself computed against a reference with `settings` and `fault`: once with
    /// 8 replicas, and once with 16.
    ///
    /// In float32, both of the reference's paths must also match from the tokens alone: expanded attention over whole
    /// sequences, and absorbed attention through the KV cache in the engine's own forward calls.
    pub fn judge(
        &self,
        settings: &ModelSettings,
        fault: Option<&'static Fault>,
        seed: u64,
    ) -> Result<Vec<StageResult>> {
        let driver =
            Driver::new(&self.file, &self.engine, &self.plain, &self.weights, LayerRange::default())?;
        let driver = Driver { settings: settings.clone(), seed, ..driver };
        let mut driver = fault.map_or_else(|| driver.clone(), |fault| driver.with_fault(fault));
        let mut results = Vec::new();
        for replicas in Replicas::BOTH {
            let (stages, skipped) = driver.clone().judged_with(replicas).run()?;
            if let Some(stage) = skipped.first() {
                bail!("`{}` cannot be judged: {}", stage.name, stage.reason);
            }
            results.extend(stages);
        }
        if self.engine.dtype == DType::F32 {
            results.extend(from_tokens_alone(&driver)?);
            driver.settings.latent_attention_mut().for_each(|mla| mla.form = Form::Absorbed);
            results.extend(from_tokens_alone(&driver.in_engine_calls())?);
        }
        results.retain(|stage| !self.golden.is_stand_in(&stage.name));
        Ok(results)
    }
}

/// Compares each stage with a pass that takes only the top-k selections and RoPE's frequencies from the trace. Far
/// positions magnify the last bit of those frequencies.
fn from_tokens_alone(driver: &Driver) -> Result<Vec<StageResult>> {
    let mut flow = driver.start()?;
    let mut results = Vec::new();
    for step in &driver.steps {
        let rows = step.rows(driver.tokens());
        let mut evidence = driver.stages.evidence(step, &rows)?;
        for stage in &mut evidence.values {
            stage.followed = Stage::parse(&stage.name)
                .is_some_and(|stage| (stage.block, stage.kind) == (Block::Rope, Kind::Constant));
        }
        let (exact, out) = driver.exact(step, &rows, &flow.gather(&rows)?, &evidence, &|_, _, _| None)?;
        let findings = driver.judge(&evidence).findings_within(&exact, FLOAT32_AGREEMENT);
        results.extend(findings.into_iter().map(|own| StageResult::new(&own.stage, own.measure, own.breach)));
        if step.advances() {
            flow = out;
        }
    }
    Ok(results)
}
