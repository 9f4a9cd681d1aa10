//! Laws and kernels over generated shapes and values. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

use dsconform_checkpoint::presets::small;
use dsconform_conformance::{Candidate, CpuKernels, CudaKernels, Draw, OPS, Outcome, laws, try_call};
use dsconform_reference::{Family, ModelSettings};
use proptest::collection::vec;
use proptest::prelude::*;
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
    prop_assert!(matches!(outcome, Outcome::Held(_)), "{subject:?}: {outcome:?}");
    Ok(())
}

prop_compose! {
    /// A model of one of `families`, with every width drawn apart.
    fn model(families: &'static [Family])(
        family in proptest::sample::select(families),
        heads in 1..4usize,
        query_rank in proptest::option::of(2..20usize),
        (latent, plain, pairs, value) in (2..20usize, 1..12usize, 1..6usize, 1..12usize),
        (dense_layers, shared, layers) in (0..3usize, 0..3usize, 1..4usize),
        (factor, mscale, mscale_all_dim) in (1.0..40.0, 0.0..1.5, 0.0..1.5),
        (interleaved, biased) in any::<(bool, bool)>(),
    ) -> ModelSettings {
        let changes = json!({
            "num_attention_heads": 2 * heads, "num_hidden_layers": layers, "kv_lora_rank": latent,
            "q_lora_rank": query_rank.or((family == Family::V4).then_some(7)),
            "qk_nope_head_dim": plain, "qk_rope_head_dim": 2 * pairs, "v_head_dim": value,
            "first_k_dense_replace": dense_layers, "n_shared_experts": shared,
            "rope_interleave": interleaved, "attention_bias": biased && family != Family::V4,
            "rope_scaling": {
                "type": "yarn", "factor": factor, "original_max_position_embeddings": 256,
                "mscale": mscale, "mscale_all_dim": mscale_all_dim,
            },
        });
        small(family, changes).unwrap()
    }
}

const LATENT: &[Family] = &[Family::V2, Family::V3];

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn absorbed_equals_expanded(settings in model(LATENT), tokens in 1..14usize, seed: u64) {
        held(laws::absorbed_equals_expanded(&settings, tokens, seed).unwrap(), &"logits")?;
    }

    #[test]
    fn decode_equals_prefill(settings in model(&[Family::V2, Family::V3, Family::V4]), chunks in vec(1..6usize, 2..8), seed: u64) {
        held(laws::chunks_equal_prefill(&settings, &chunks, seed).unwrap(), &"logits")?;
    }

    #[test]
    fn fp16_scaling_only_changes_epsilon(settings in model(LATENT), factor in 1.5..16.0, tokens in 1..9usize, seed: u64) {
        held(laws::scaling_changes_epsilon(&settings, factor, tokens, seed).unwrap(), &"logits")?;
    }

    #[test]
    fn rotation_is_relative_in_both_layouts(settings in model(LATENT), shift in 1..5000usize, seed: u64) {
        let rotary = settings.layers[0].attention.rotary();
        held(laws::scores_are_relative(rotary, shift, seed).unwrap(), rotary)?;
        held(laws::layouts_agree(rotary, seed).unwrap(), rotary)?;
    }

    #[test]
    fn the_norm_factor_can_be_handed_over(streams in 1..6usize, hidden in 1..40usize, seed: u64) {
        held(laws::handed_norm_factor(streams, hidden, seed).unwrap(), &"read")?;
    }
}

fn equals_reference(candidate: &mut dyn Candidate, draws: &[u16], seed: u64) -> Result<(), TestCaseError> {
    OPS.iter().try_for_each(|&op| {
        let case = op.sample(&mut Draw(draws));
        held(try_call(op, &case.call(seed), candidate, seed), &case)
    })
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn cpu_kernels_equal_the_reference(draws in vec(any::<u16>(), 16), seed: u64) {
        equals_reference(&mut CpuKernels, &draws, seed)?;
    }

    #[test]
    fn cuda_kernels_equal_the_reference(draws in vec(any::<u16>(), 16), seed: u64) {
        equals_reference(&mut CudaKernels::emulated(None, seed), &draws, seed)?;
    }
}
