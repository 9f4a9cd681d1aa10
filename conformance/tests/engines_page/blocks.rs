//! Which engine vouches for which block, from the goldens' results.

use anyhow::{Result, bail};
use dsconform_conformance::{Judgement, Outcome, WHOLE_MODEL, check_cast};
use dsconform_golden::{Cast, Golden};
use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::routing::{Method, Scoring};
use dsconform_reference::blocks::shared_entries::SharedEntries;
use dsconform_reference::profile::PROFILES;
use dsconform_reference::stage::{LOG_PROBABILITIES, Owner};
use dsconform_reference::{Attention, AttentionKind, FeedForward, ModelSettings};
use dsconform_reports::Verdict;
use dsconform_tensor::DType;
use dsconform_validate::GoldenModel;

use crate::table::{BlockRow, EngineTable, Standing};

const ATTENTION_OVER_LATENTS: &str = "MLA: attention";
const GROUP_LIMITED: &str = "Routing: `group_limited_greedy`";
const ROTATION: &str = "RoPE";
const FLOAT16: &str = "Float16 residual stream";

/// A row of the table.
struct Block {
    name: &'static str,
    /// Whether a golden's model exercises it.
    is_in: fn(&GoldenModel) -> bool,
    /// The stages that its result flows into, nearest first. The first that a golden has is its witness.
    stages: &'static [&'static str],
    /// The way in which a profile may change it.
    convention: Option<Convention>,
}

struct Convention {
    summary: &'static str,
    /// Puts the plain settings' part back.
    undo: fn(&mut ModelSettings, plain: &ModelSettings),
}

const fn block(
    name: &'static str,
    stages: &'static [&'static str],
    is_in: fn(&GoldenModel) -> bool,
) -> Block {
    Block { name, is_in, stages, convention: None }
}

const HEADS: &[&str] = &["attn.heads", "attn_out"];
const SELECTION: &[&str] = &["indexer.ids", "attn.heads", "attn_out"];
const CHOICE: &[&str] = &["router.ids", "ffn_out"];
const FFN: &[&str] = &["ffn_out"];

const BLOCKS: &[Block] = &[
    block("Embedding, final norm and head", &["logits"], |_| true),
    block("Tied embeddings", &["logits"], |model| model.settings.tied_embeddings),
    block("RMSNorm", &["attn_in"], |_| true),
    Block {
        convention: Some(Convention {
            summary: "The stream is stored divided by the routed scale, which changes the norms' epsilon.",
            undo: |settings, plain| settings.overflow_scaling = plain.overflow_scaling,
        }),
        ..block(FLOAT16, &["out"], |model| model.golden.trace.dtype().is_ok_and(|dtype| dtype == DType::F16))
    },
    block(ROTATION, &["attn.q_rope", "attn.heads", "attn_out"], |_| true),
    block("YaRN", &["attn.q_rope", "attn.heads", "attn_out"], |model| {
        model.settings.layers.iter().any(|layer| layer.attention.rotary().yarn.is_some())
    }),
    block("Llama-4 scaling", &["attn.q_grown", "attn.heads", "attn_out"], |model| {
        any_mla(model, |mla| mla.query_growth.is_some())
    }),
    block("V1: projections and RoPE", &["attn.q_rope", "attn_out"], |model| {
        model.plain.family.attention == AttentionKind::MultiHead
    }),
    block("V1: attention", HEADS, |model| model.plain.family.attention == AttentionKind::MultiHead),
    Block {
        convention: Some(Convention {
            summary: "The two norms inside MLA take an epsilon of 1e-6, whatever the config says.",
            undo: |settings, plain| {
                settings.latent_attention_mut().for_each(|mla| mla.epsilon = plain.epsilon)
            },
        }),
        ..block("MLA: projections and norms", &["attn.latent", "attn_out"], |model| any_mla(model, |_| true))
    },
    block(ATTENTION_OVER_LATENTS, HEADS, |model| any_mla(model, |_| true)),
    block("MLA: cached decode", HEADS, |model| any_mla(model, |_| model.golden.trace.passes.len() > 1)),
    block("Attention biases", &["attn_out"], |model| any_mla(model, |mla| mla.biased)),
    block("Dense SwiGLU", FFN, |model| {
        model.settings.layers.iter().any(|layer| matches!(layer.feed_forward, FeedForward::Dense { .. }))
    }),
    block("Routing: `greedy`", CHOICE, |model| any_moe(model, |moe| moe.router.method == Method::Greedy)),
    block(GROUP_LIMITED, CHOICE, |model| {
        any_moe(model, |moe| moe.router.method == Method::GroupLimitedGreedy)
    }),
    block("Routing: `noaux_tc`", CHOICE, |model| {
        any_moe(model, |moe| moe.router.scoring == Scoring::Sigmoid)
    }),
    block("Routing: sqrt-softplus", CHOICE, |model| {
        any_moe(model, |moe| moe.router.scoring == Scoring::SqrtSoftplus)
    }),
    block("Routing: hash", CHOICE, |model| any_moe(model, |moe| moe.hashed)),
    Block {
        convention: Some(Convention {
            summary: "Routing weights are normalised or scaled, never both.",
            undo: |settings, plain| {
                for (own, plain) in settings.experts_mut().zip(plain.clone().experts_mut()) {
                    (own.router.normalize, own.router.scale) = (plain.router.normalize, plain.router.scale);
                }
            },
        }),
        ..block("Routing: weights", &["router.weights", "ffn_out"], |model| any_moe(model, |_| true))
    },
    block("Routed experts", &["ffn.routed", "ffn_out"], |model| any_moe(model, |_| true)),
    block("Shared experts", &["ffn.shared", "ffn_out"], |model| any_moe(model, |moe| moe.shared > 0)),
    block("SwiGLU clamp", &["ffn.shared", "ffn_out"], |model| any_moe(model, |moe| moe.limit.is_some())),
    block("V3.2: indexer queries and keys", &["indexer.k", "indexer.ids"], |model| {
        model.plain.family.attention == AttentionKind::SparseLatent
    }),
    block("V3.2: selection", SELECTION, |model| model.plain.family.attention == AttentionKind::SparseLatent),
    block("V3.2: sparse attention", HEADS, |model| {
        model.plain.family.attention == AttentionKind::SparseLatent
    }),
    block("Shared selection", HEADS, |model| any_mla(model, |mla| mla.sparsity == Sparsity::Shared)),
    block("V4: hyper-connections", &["attn_hc.mixed", "out"], |model| any_v4(model, |_| true)),
    block("V4: window, sinks and inverse RoPE", HEADS, |model| any_v4(model, |_| true)),
    block("V4: compressor at ratio 4", ENTRIES, |model| any_v4(model, |attention| attention.ratio == 4)),
    block("V4: compressor at ratio 128", ENTRIES, |model| any_v4(model, |attention| attention.ratio == 128)),
    block("V4: indexer", SELECTION, |model| any_v4(model, |attention| attention.indexer.is_some())),
    block("V4: grouped output", &["attn.wo_a", "attn_out"], |model| any_v4(model, |_| true)),
    block("V4.1: late hyper-connections", &["out_pre", "out"], |model| model.plain.has_late_streams()),
    block("V4.1: shared compressed entries", HEADS, |model| any_shared(model, |_| true)),
    block("V4.1: two-level selection", SELECTION, |model| any_shared(model, |own| own.candidates.is_some())),
    block("V4.1: FP8 and FP4 rounding", HEADS, |model| any_shared(model, |own| own.quantizer.is_some())),
    block("V4.1: Engram", &["engram.streams", "attn_in"], |model| {
        model.plain.layers.iter().any(|layer| layer.engram.is_some())
    }),
    block("V4.1: image tokens", CHOICE, |model| {
        let ids = model.golden.trace.input_ids.as_ref();
        model.plain.image_token.zip(ids).is_some_and(|(image, ids)| ids.contains(&image))
    }),
    Block {
        convention: Some(Convention {
            summary: "The embedding at position 0 is kept, where vLLM takes it as zero.",
            undo: |settings, plain| settings.blanks_first_embedding = plain.blanks_first_embedding,
        }),
        ..block("V3: multi-token prediction", &["logits"], |model| {
            predicts(model) && !any_v4(model, |_| true)
        })
    },
    block("A second draft step", &["in"], |model| model.golden.trace.stages.contains_key("mtp.1.in")),
    Block {
        convention: Some(Convention {
            summary: "The embedding at position 0 is taken as zero, which DeepSeek's code does not do.",
            undo: |settings, plain| settings.blanks_first_embedding = plain.blanks_first_embedding,
        }),
        ..block("V4: multi-token prediction", &["in"], |model| predicts(model) && any_v4(model, |_| true))
    },
    // Before V4.1, goldens are captured with quantisation off.
    block("Hadamard transform and quantised activations", &[], |_| false),
    block("FP4, block scales and FP8 cache layouts", &[], |_| false),
];
const ENTRIES: &[&str] = &["attn.compressor.entries", "attn.heads", "attn_out"];

/// Judges every golden and cast, and credits each block to the engines that computed it themselves.
pub fn engine_table() -> Result<EngineTable> {
    let goldens = Golden::all()?;
    // Replicas in lockstep need rayon's pool, so the goldens cannot wait for them on it.
    let results = std::thread::scope(|scope| {
        let halves = goldens.chunks(goldens.len().div_ceil(2));
        let threads =
            Vec::from_iter(halves.map(|half| scope.spawn(|| Vec::from_iter(half.iter().map(credits)))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let mut blocks = Vec::from_iter(BLOCKS.iter().map(|block| BlockRow::new(block.name)));
    for (golden, credits) in goldens.iter().zip(results) {
        for (row, standing) in blocks.iter_mut().zip(credits) {
            standing.into_iter().for_each(|standing| row.add(&golden.trace.name, standing));
        }
    }
    let mut casts = BlockRow::new("e4m3, e5m2 and ue8m0 codes");
    for cast in Cast::all()? {
        match check_cast(&cast) {
            Outcome::WithinBudget(_) => casts.add(&cast.name, Standing::Agrees),
            other => bail!("{} does not pass: {other:?}", cast.name),
        }
    }
    blocks.push(casts);
    let unrun = PROFILES.iter().filter(|profile| !profile.was_run && profile.name != "generic");
    Ok(EngineTable { blocks, profiles_from_reading: unrun.map(|profile| profile.name.to_owned()).collect() })
}

/// What one golden says about each block. One that is kept for a bug vouches for nothing else.
fn credits(golden: &Golden) -> Result<Vec<Option<Standing>>> {
    let model = GoldenModel::new(golden)?;
    match (Judgement::of(&model, 0)?.outcome(WHOLE_MODEL), &golden.known_divergence) {
        (Outcome::WithinBudget(_), None) => BLOCKS.iter().map(|block| credit(&model, block)).collect(),
        (Outcome::KnownDivergence(..), Some(known)) => {
            let name = match known.fault.as_str() {
                "routed-weights-zero" | "groups-ranked-by-best-two" => GROUP_LIMITED,
                "softmax-scale-without-mscale" => ATTENTION_OVER_LATENTS,
                "float16-routed-scale-kept" => FLOAT16,
                "query-rotated-by-row" => ROTATION,
                other => bail!("the fault `{other}` has no row in the table of engines"),
            };
            Ok(BLOCKS
                .iter()
                .map(|block| (block.name == name).then(|| Standing::KnownBug(known.summary.clone())))
                .collect())
        }
        (other, _) => bail!("{} does not pass: {other:?}", golden.trace.name),
    }
}

/// A convention counts as a difference only if the golden rejects the model without it.
fn credit(model: &GoldenModel, block: &Block) -> Result<Option<Standing>> {
    let stages = &model.golden.trace.stages;
    let is_recorded = |leaf: &str| stages.keys().any(|name| Owner::split(name).1 == leaf);
    let mut chain = block.stages.iter().chain(&["logits", LOG_PROBABILITIES]);
    let witness = chain.find(|leaf| model.golden.is_stand_in(leaf) || is_recorded(leaf));
    let Some(witness) = witness.filter(|_| (block.is_in)(model)) else { return Ok(None) };
    if model.golden.is_stand_in(witness) {
        return Ok(Some(Standing::StandIn));
    }
    if let Some(convention) = &block.convention {
        let mut without = model.settings.clone();
        (convention.undo)(&mut without, &model.plain);
        if without != model.settings
            && model.judge(&without, None, 0)?.iter().any(|stage| stage.verdict == Verdict::Fail)
        {
            return Ok(Some(Standing::Differs(convention.summary.to_owned())));
        }
    }
    Ok(Some(Standing::Agrees))
}

fn any_mla(model: &GoldenModel, test: impl Fn(&LatentAttention) -> bool) -> bool {
    model.plain.layers.iter().any(|layer| matches!(&layer.attention, Attention::Latent(mla) if test(mla)))
}

fn any_v4(model: &GoldenModel, test: impl Fn(&CompressedAttention) -> bool) -> bool {
    model.plain.layers.iter().any(|layer| matches!(&layer.attention, Attention::Compressed(own) if test(own)))
        && !model.plain.has_late_streams()
}

fn any_shared(model: &GoldenModel, test: impl Fn(&SharedEntries) -> bool) -> bool {
    model.settings.layers.iter().filter_map(|layer| layer.attention.sharing()).any(test)
}

fn any_moe(model: &GoldenModel, test: impl Fn(&Experts) -> bool) -> bool {
    model
        .plain
        .layers
        .iter()
        .any(|layer| matches!(&layer.feed_forward, FeedForward::Experts(moe) if test(moe)))
}

fn predicts(model: &GoldenModel) -> bool {
    model.golden.trace.stages.keys().any(|name| matches!(Owner::split(name).0, Owner::Prediction(_)))
}
