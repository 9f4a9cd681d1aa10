//! Laws and kernels over generated shapes and values. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

use dsconform_checkpoint::presets::small;
use dsconform_conformance::laws::Subject;
use dsconform_conformance::{
    Candidate, CpuKernels, CudaKernels, Draw, OPS, Op, Outcome, laws, sample, try_call,
};
use dsconform_kernels::cpu;
use dsconform_reference::profile::{DEEPSEEK, Quantization};
use dsconform_reference::{Family, ModelSettings, Probe};
use dsconform_tensor::{Fp8Cache, Quantizer, ScaleRule};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

/// A fixed seed and `cases` cases, unless the environment says otherwise.
fn seeded(cases: u32) -> ProptestConfig {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest::test_runner::contextualize_config(config)
}

fn held(outcome: Outcome, subject: &dyn std::fmt::Debug) -> Result<(), TestCaseError> {
    prop_assert!(matches!(outcome, Outcome::WithinBudget(_)), "{subject:?}: {outcome:?}");
    Ok(())
}

prop_compose! {
    /// A model of one of `families`, with every width drawn apart. Two ranks can share it.
    fn model(families: &'static [Family])(
        family in select(families),
        (heads, key_heads) in select(&[(2, 2), (4, 2), (6, 2), (6, 6)][..]),
        query_rank in proptest::option::of(2..20usize),
        (latent, plain, pairs, value) in (2..20usize, 1..12usize, 1..6usize, 1..12usize),
        (dense_layers, shared, layers, modules) in (0..3usize, 0..3usize, 1..4usize, 0..3usize),
        (factor, mscale, mscale_all_dim) in (1.0..40.0, 0.0..1.5, 0.0..1.5),
        (interleaved, biased, tied, quantized) in any::<(bool, bool, bool, bool)>(),
        (window, top_k, period, streams) in (1..7usize, 1..6usize, 1..3usize, 1..5usize),
        ratios in vec(select(&[0, 4, 4, 2, 7][..]), 5),
        (shared_ratio, block, longest_ngram) in (1..5usize, 1..5usize, 2..5usize),
    ) -> ModelSettings {
        let is_v4 = [Family::V4, Family::V41].contains(&family);
        let mut changes = json!({
            "num_attention_heads": heads, "num_key_value_heads": if is_v4 { 1 } else { key_heads },
            "num_hidden_layers": layers, "num_nextn_predict_layers": modules, "tie_word_embeddings": tied,
            "kv_lora_rank": latent, "q_lora_rank": query_rank.or(is_v4.then_some(7)),
            "qk_nope_head_dim": plain, "qk_rope_head_dim": 2 * pairs, "v_head_dim": value,
            "first_k_dense_replace": dense_layers.min(layers - 1), "n_shared_experts": shared, "moe_intermediate_size": 6,
            "rope_interleave": interleaved, "attention_bias": biased && !is_v4,
            "index_topk": top_k, "index_topk_freq": period, "index_skip_topk_offset": 1,
            "sliding_window": window, "compress_ratios": ratios, "hc_mult": streams,
            "rope_scaling": {
                "type": "yarn", "factor": factor, "original_max_position_embeddings": 256,
                "mscale": mscale, "mscale_all_dim": mscale_all_dim,
            },
        });
        if family == Family::V41 {
            changes["num_hidden_layers"] = json!(6);
            changes["compress_ratios"] = json!([0, 2, 2, shared_ratio, shared_ratio, shared_ratio]);
            changes["candidate_block_size"] = json!(block);
            changes["candidate_topk_blocks"] = json!(top_k.div_ceil(block) + 1);
            changes["engram_max_ngram_size"] = json!(longest_ngram);
        }
        let mut settings = small(family, changes).unwrap();
        // Rounding after RoPE would depend on the absolute position, so only a cache's other channels are quantised.
        Quantization { cache: DEEPSEEK.entries.cache.filter(|_| quantized && family != Family::V41), ..Quantization::NONE }.apply(&mut settings);
        settings
    }
}

const ALL: &[Family] = &[Family::V1, Family::V2, Family::V3, Family::V32, Family::V4, Family::V41];
const LATENT: &[Family] = &[Family::V2, Family::V3, Family::V32];
const BEFORE_V4: &[Family] = &[Family::V1, Family::V2, Family::V3, Family::V32];

fn subject(settings: ModelSettings, tokens: usize, seed: u64) -> Subject<'static> {
    Subject::new(settings, tokens, seed).unwrap()
}

fn holds(outcome: anyhow::Result<Outcome>) -> Result<(), TestCaseError> {
    held(outcome.unwrap(), &"the law")
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn absorbed_equals_expanded(settings in model(LATENT), tokens in 1..14usize, seed: u64) {
        holds(laws::absorbed_equals_expanded(&subject(settings, tokens, seed)))?;
    }

    #[test]
    fn decode_equals_prefill(settings in model(ALL), chunks in vec(1..6usize, 2..8), seed: u64) {
        holds(laws::chunks_equal_prefill(&subject(settings, chunks.iter().sum(), seed), &chunks))?;
    }

    #[test]
    fn later_tokens_change_nothing(settings in model(ALL), kept in 1..16usize, later in 1..6usize, seed: u64) {
        holds(laws::later_tokens_change_nothing(&subject(settings, kept + later, seed), kept))?;
    }

    #[test]
    fn sequences_are_independent(settings in model(ALL), shared in 1..9usize, own in 1..9usize, seed: u64) {
        holds(laws::sequences_are_independent(&subject(settings, shared + own, seed), shared))?;
    }

    #[test]
    fn positions_are_relative(settings in model(ALL), tokens in 2..16usize, shift in 1..5000usize, seed: u64) {
        holds(laws::positions_are_relative(&subject(settings, tokens, seed), shift))?;
    }

    #[test]
    fn fp16_scaling_only_changes_epsilon(settings in model(BEFORE_V4), factor in 1.5..16.0, tokens in 1..9usize, seed: u64) {
        holds(laws::scaling_changes_epsilon(&subject(settings, tokens, seed), factor))?;
    }

    #[test]
    fn tensor_shards_recombine(settings in model(ALL), tokens in 1..14usize, seed: u64) {
        holds(laws::tensor_shards_recombine(&subject(settings, tokens, seed), 2))?;
    }

    #[test]
    fn expert_shards_recombine(settings in model(ALL), ranks in 1..6usize, replicas in 0..9usize, seed: u64) {
        holds(laws::expert_shards_recombine(&subject(settings, 6, seed), ranks, replicas))?;
    }

    #[test]
    fn pipeline_stages_recombine(settings in model(ALL), layers in 1..3usize, chunks in vec(1..6usize, 1..4), seed: u64) {
        holds(laws::pipeline_stages_recombine(&subject(settings, 11, seed), layers, &chunks))?;
    }

    #[test]
    fn rotation_is_relative_in_both_layouts(settings in model(ALL), shift in 1..5000usize, seed: u64) {
        let probe = Probe::default();
        let rotary = settings.layers[0].attention.rotary();
        holds(laws::scores_are_relative(&probe, rotary, shift, seed))?;
        holds(laws::layouts_agree(&probe, rotary, seed))?;
    }

    #[test]
    fn the_norm_factor_can_be_handed_over(streams in 1..6usize, hidden in 1..40usize, seed: u64) {
        holds(laws::handed_norm_factor(&Probe::default(), streams, hidden, seed))?;
    }

    #[test]
    fn hadamard_keeps_products(bits in 0..8usize, seed: u64) {
        holds(laws::hadamard_keeps_products(&Probe::default(), 1 << bits, seed))?;
    }

    #[test]
    fn stored_formats_are_exact(
        (rows, columns, height, group, page_size) in (1..40usize, 1..70usize, 1..17usize, 1..33usize, 1..9usize),
        rule in select(&[ScaleRule::Quotient, ScaleRule::Reciprocal, ScaleRule::PowerOfTwo][..]),
        seed: u64,
    ) {
        for (quantizer, height) in [(Quantizer::fp8(group, rule), height), (Quantizer::fp4(), 1)] {
            holds(laws::blocks_are_independent([rows, columns], quantizer, height, seed, |_| {}))?;
        }
        for layout in [Fp8Cache::V32(rule), Fp8Cache::V4] {
            holds(laws::cache_round_trips(layout, page_size, seed, |_| {}))?;
        }
    }
}

fn has_cpu_kernel(op: &dyn Op) -> bool {
    cpu::kernel(op.name()).is_ok()
}

type OpFilter = fn(&dyn Op) -> bool;

fn obeys_laws(
    candidate: &mut dyn Candidate,
    computes: OpFilter,
    draws: &[u16],
    seed: u64,
) -> Result<(), TestCaseError> {
    laws::KERNEL_LAWS.iter().filter(|law| computes(law.op())).try_for_each(|law| {
        let case = sample(law.op(), &mut Draw(draws));
        held(law.run(&case, candidate, seed), &(law.name, &case))
    })
}

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn cpu_kernels_obey_the_laws(draws in vec(any::<u16>(), 16), seed: u64) {
        obeys_laws(&mut CpuKernels, has_cpu_kernel, &draws, seed)?;
    }

    #[test]
    fn cuda_kernels_obey_the_laws(draws in vec(any::<u16>(), 16), seed: u64) {
        obeys_laws(&mut CudaKernels::emulated(None, seed), |_| true, &draws, seed)?;
    }
}

fn equals_reference(
    candidate: &mut dyn Candidate,
    computes: OpFilter,
    draws: &[u16],
    seed: u64,
) -> Result<(), TestCaseError> {
    OPS.iter().filter(|&&op| computes(op)).try_for_each(|&op| {
        let case = sample(op, &mut Draw(draws));
        let outcome = try_call(op, &case.call(seed), candidate, seed);
        // The CPU has one of the grouped GEMM's four formats, and tensor cores have no float32.
        let gaps = ["CPU kernel takes FP8", "fp32; the tensor cores"];
        if matches!(&outcome, Outcome::Unsupported(reason) if gaps.iter().any(|gap| reason.contains(gap))) {
            return Ok(());
        }
        held(outcome, &case)
    })
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn cpu_kernels_equal_the_reference(draws in vec(any::<u16>(), 16), seed: u64) {
        equals_reference(&mut CpuKernels, has_cpu_kernel, &draws, seed)?;
    }

    #[test]
    fn cuda_kernels_equal_the_reference(draws in vec(any::<u16>(), 16), seed: u64) {
        equals_reference(&mut CudaKernels::emulated(None, seed), |_| true, &draws, seed)?;
    }
}
