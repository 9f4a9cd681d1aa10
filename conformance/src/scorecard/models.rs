//! Small models whose faulty traces are judged as a user's trace is, under the profile of an unknown engine.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use dsconform_checkpoint::presets::small;
use dsconform_checkpoint::{Recipe, SeededWeights};
use dsconform_faults::{Fault, MODEL, Seen};
use dsconform_golden::{Trace, TraceFile};
use dsconform_judge::{Evidence, Precision};
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::math::{map, values};
use dsconform_reference::profile::GENERIC;
use dsconform_reference::{Family, Model, ModelSettings, Role, weight_specs};
use dsconform_reports::{Breach, UsualRules, Verdict};
use dsconform_tensor::{DType, Generator, Tensor, TensorFile};
use dsconform_validate::{Driver, Engine, Replicas, simulate};
use serde_json::{Value, json};

use super::case::{Caught, DTYPES, FaultCase, catch_by, shared};
use super::usual_rules::{PlainTest, root_mean_square};

/// The sequence and the number of tokens of each forward call. The second prompt is shorter than any block.
const CALLS: [(usize, usize); 5] = [(0, 19), (0, 1), (0, 3), (1, 2), (1, 7)];
/// The tokens that are of an image, in a model that takes images.
const IMAGE: Range<usize> = 7..11;

struct Preset {
    family: Family,
    changes: Value,
    /// The divisor of the stored stream, as in vLLM's float16 path.
    overflow_scaling: f64,
    /// The weights with this in their names are multiplied by that.
    resized: Option<(&'static str, f64)>,
    draft_steps: usize,
}

fn preset(family: Family, mut changes: Value) -> Preset {
    changes["num_nextn_predict_layers"] = json!(0);
    Preset { family, changes, overflow_scaling: 1.0, resized: None, draft_steps: 0 }
}

fn presets() -> [(&'static str, Preset); 12] {
    let one_layer = |family, mut changes: Value| {
        changes["num_hidden_layers"] = json!(1);
        changes["first_k_dense_replace"] = json!(0);
        preset(family, changes)
    };
    let mut drafting = Preset { draft_steps: 2, ..one_layer(Family::V3, json!({})) };
    drafting.changes["num_nextn_predict_layers"] = json!(1);
    let scaled = |factor: f64, preset| Preset { overflow_scaling: factor, ..preset };
    // YaRN slows every frequency but the first, and those are fast enough to show within two dozen tokens.
    let short_yarn = json!({
        "compress_rope_theta": 30,
        "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32, "beta_fast": 16, "beta_slow": 2},
    });
    let mistral = json!({
        "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 5},
        "rope_scaling": {
            "type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "apply_yarn_scaling": false,
            "mscale": 1, "mscale_all_dim": 1,
        },
    });
    [
        ("v3", preset(Family::V3, json!({"num_hidden_layers": 2, "attention_bias": true}))),
        ("v3.2", one_layer(Family::V32, json!({}))),
        ("v4", preset(Family::V4, json!({}))),
        ("v4-short-yarn", preset(Family::V4, short_yarn)),
        ("v4.1", preset(Family::V41, json!({}))),
        ("v3-drafts", drafting),
        ("v2-scaled", scaled(2.5, preset(Family::V2, json!({"first_k_dense_replace": 2})))),
        ("v2-scaled-unshared", scaled(2.5, one_layer(Family::V2, json!({"n_shared_experts": 0})))),
        ("v1-scaled", scaled(2.5, one_layer(Family::V1, json!({"routed_scaling_factor": 2.5})))),
        ("mistral", one_layer(Family::V3, mistral)),
        (
            "small-latents",
            Preset { resized: Some(("wkv_a", 1.0 / 32.0)), ..one_layer(Family::V3, json!({})) },
        ),
        (
            "beyond-fp16",
            Preset {
                resized: Some(("ffn.experts", 16.0)),
                ..scaled(64.0, one_layer(Family::V2, json!({"routed_scaling_factor": 64})))
            },
        ),
    ]
}

struct ModelCase {
    name: String,
    dtype: DType,
    is_published: bool,
    seed: u64,
    settings: ModelSettings,
    weights: SeededWeights,
    /// The tokens and the forward calls, with no stages.
    request: Trace,
    /// What correct code shows in each step.
    seen: OnceLock<Result<Vec<Seen>>>,
    control: OnceLock<Result<()>>,
    plain: OnceLock<Result<(SeededWeights, PlainTest)>>,
}

pub(super) fn cases(seed: u64) -> Result<Vec<Box<dyn FaultCase>>> {
    let mut cases: Vec<Box<dyn FaultCase>> = Vec::new();
    for (label, preset) in presets() {
        for dtype in DTYPES {
            cases.push(Box::new(ModelCase::new(label, &preset, dtype, seed)?));
        }
    }
    Ok(cases)
}

impl ModelCase {
    fn new(label: &str, preset: &Preset, dtype: DType, seed: u64) -> Result<Self> {
        let name = format!("{MODEL}/{label}.{}", dtype.short_name());
        let mut random = Generator::new(seed, &name);
        let mut settings = GENERIC.adapt(&small(preset.family, preset.changes.clone())?, dtype);
        settings.overflow_scaling = OverflowScaling(preset.overflow_scaling);
        let mut weights = SeededWeights::new(&settings, &Recipe::exposing(random.word()))?;
        for (name, weight) in &mut weights.0 {
            if let Some((_, factor)) = preset.resized.filter(|(part, _)| name.contains(part)) {
                *weight = (&*weight * factor)?;
            }
        }
        let calls = Vec::from_iter(
            CALLS.iter().enumerate().flat_map(|(step, &(sequence, tokens))| vec![[sequence, step]; tokens]),
        );
        let column = |value: &mut dyn FnMut(usize) -> usize| {
            Tensor::from_fn(DType::I64, &[calls.len()], |token| value(token) as f64)
        };
        let mut request = TensorFile::default();
        request.metadata.insert("dtype".to_owned(), dtype.to_string());
        request.metadata.insert("draft_steps".to_owned(), preset.draft_steps.to_string());
        let mut id = |token| {
            settings
                .image_token
                .filter(|_| IMAGE.contains(&token))
                .unwrap_or_else(|| random.below(settings.vocabulary))
        };
        request.tensors.extend([
            ("input_ids".to_owned(), column(&mut id)),
            ("sequence_ids".to_owned(), column(&mut |token| calls[token][0])),
            ("step".to_owned(), column(&mut |token| calls[token][1])),
        ]);
        Ok(Self {
            request: Trace::new(&name, request)?,
            name,
            dtype,
            is_published: preset.resized.is_none(),
            seed,
            settings,
            weights,
            seen: OnceLock::new(),
            control: OnceLock::new(),
            plain: OnceLock::new(),
        })
    }

    /// The trace of an engine with `fault`, and what the fault saw.
    fn trace(&self, weights: &SeededWeights, fault: &'static Fault) -> Result<(Trace, Vec<Seen>)> {
        let precision = Precision::of_engine(&GENERIC, self.settings.family, self.dtype);
        simulate(Model { settings: &self.settings, weights }, &self.request, Some(&precision), fault)
    }

    fn may_change(&self, fault: &Fault) -> Result<bool> {
        let seen = shared(&self.seen, || Ok(self.trace(&self.weights, &Fault::NONE)?.1))?;
        Ok(seen.iter().any(|seen| fault.may_change(MODEL, seen, Some(&self.settings))))
    }

    fn driver<'a>(&'a self, file: &'a TraceFile, replicas: Replicas) -> Result<Driver<'a>> {
        let engine = Engine::of(file, &Default::default(), &mut Vec::new())?;
        let mut driver = Driver::new(file, &engine, &self.settings, &self.weights, Default::default())?;
        driver.seed = self.seed;
        Ok(driver.judged_with(replicas))
    }

    /// The violation in the first stage that fails.
    fn first_violation(&self, file: &TraceFile, replicas: Replicas) -> Result<Option<Breach>> {
        let (stages, _) = self.driver(file, replicas)?.run()?;
        Ok(stages.into_iter().find(|stage| stage.verdict == Verdict::Fail).and_then(|stage| stage.breach))
    }

    fn require_correct_code_to_pass(&self) -> Result<()> {
        let file = TraceFile::from(self.trace(&self.weights, &Fault::NONE)?.0);
        for replicas in Replicas::BOTH {
            let (stages, skipped) = self.driver(&file, replicas)?.run()?;
            let unpassed = Vec::from_iter(stages.iter().filter(|stage| stage.verdict != Verdict::Pass));
            ensure!(
                unpassed.is_empty() && skipped.is_empty(),
                "correct code does not pass {}: {unpassed:?} {skipped:?}",
                self.name
            );
        }
        Ok(())
    }

    /// Redraws every weight around zero, keeping its size.
    fn plain_test(&self) -> Result<(SeededWeights, PlainTest)> {
        let mut weights = self.weights.clone();
        let mut random = Generator::new(self.seed, "plain inputs");
        for spec in
            weight_specs(&self.settings).iter().filter(|spec| !matches!(spec.role, Role::ExpertIds(_)))
        {
            let weight = weights.0.get_mut(&spec.name).context("a weight is missing")?;
            let size = root_mean_square(&values(weight)?);
            *weight = map(weight, |_| size * random.bell())?;
        }
        let model = Model { settings: &self.settings, weights: &weights };
        let exact = evidence(&simulate(model, &self.request, None, &Fault::NONE)?.0);
        let correct = evidence(&self.trace(&weights, &Fault::NONE)?.0);
        Ok((weights, PlainTest { exact, correct }))
    }
}

fn evidence(trace: &Trace) -> Evidence {
    let mut evidence = Evidence::default();
    trace.stages.iter().for_each(|(name, stage)| evidence.follow_stage(name, stage));
    evidence
}

impl FaultCase for ModelCase {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn is_published(&self) -> bool {
        self.is_published
    }

    /// A fault must be caught, and named, both with 8 replicas and with 16. The worse result counts.
    fn catch(&self, fault: &'static Fault) -> Result<Option<Caught<'_>>> {
        if !self.may_change(fault)? {
            return Ok(None);
        }
        let file = TraceFile::from(self.trace(&self.weights, fault)?.0);
        let mut violations = Vec::new();
        for replicas in Replicas::BOTH {
            let Some(violation) = self.first_violation(&file, replicas)? else { return Ok(None) };
            violations.push((replicas, violation));
        }
        shared(&self.control, || self.require_correct_code_to_pass())?;
        violations.sort_by(|(_, a), (_, b)| (a.error / a.budget).total_cmp(&(b.error / b.budget)));
        let catch = catch_by(&self.name, &violations[0].1);
        let diagnose = move || {
            let mut explanation = Default::default();
            for (replicas, violation) in &violations {
                explanation = self.driver(&file, *replicas)?.explain(violation, &|_, _| Ok(()))?;
                if explanation.diagnosis.first().is_none_or(|named| named.fault != fault.id) {
                    break;
                }
            }
            Ok(explanation)
        };
        Ok(Some(Caught { catch, diagnose: Box::new(diagnose) }))
    }

    fn usual_rules(&self, fault: &'static Fault) -> Result<UsualRules> {
        let (weights, plain) = shared(&self.plain, || self.plain_test())?;
        let faulty = self.may_change(fault)?.then(|| self.trace(weights, fault)).transpose()?;
        Ok(plain.outcomes(faulty.map(|(trace, _)| evidence(&trace)).as_ref()))
    }
}
