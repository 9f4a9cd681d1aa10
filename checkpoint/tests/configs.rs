//! Configs in every dialect, hostile ones, the published presets and the engines' profiles.

use approx::assert_relative_eq;
use dsconform_checkpoint::presets::{PUBLISHED, published, small, small_keys};
use dsconform_checkpoint::{Config, Recipe, SeededWeights};
use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::profile::{
    DEEPSEEK, MISTRAL_RS, PROFILES, Profile, TRANSFORMERS, VLLM, VLLM_0_15, XLLM,
};
use dsconform_reference::{
    Attention, Chunk, Family, FeedForward, Model, ModelSettings, Probe, Role, State, weight_specs,
};
use dsconform_tensor::DType;
use serde_json::{Value, json};

const FAMILIES: [Family; 6] = [Family::V1, Family::V2, Family::V3, Family::V32, Family::V4, Family::V41];

fn config(keys: &Value) -> Config {
    Config::parse(&keys.to_string()).unwrap()
}

/// A small model's config with `changes`, and without the keys `removed`.
fn edited(family: Family, changes: Value, removed: &[&str]) -> Config {
    let mut keys = small_keys(family, changes);
    keys.as_object_mut().unwrap().retain(|key, _| !removed.contains(&key.as_str()));
    config(&keys)
}

fn mla(settings: &ModelSettings, layer: usize) -> &LatentAttention {
    let Attention::Latent(mla) = &settings.layers[layer].attention else { panic!("not MLA") };
    mla
}

fn experts(settings: &ModelSettings) -> &Experts {
    let FeedForward::Experts(experts) = &settings.layers.last().unwrap().feed_forward else {
        panic!("dense")
    };
    experts
}

fn mentions(remarks: &[String], text: &str) -> bool {
    remarks.iter().any(|remark| remark.contains(text))
}

#[test]
fn published_models_have_their_parameter_counts_and_softmax_scales() {
    // Billions of parameters outside the prediction modules, as their makers state them.
    let expected = [
        (16.4, 0.088388347648),
        (15.7, 0.114721386793),
        (236.0, 0.114721386793),
        (671.0, 0.135233778861),
        (672.0, 0.135233778861),
        (1026.0, 0.130860799963),
        (744.0, 0.0625),
        (673.0, 0.072168783649),
        (284.0, 0.044194173824),
        (1573.0, 0.044194173824),
        (552.0 + 196.0, 0.044194173824),
    ];
    for (name, (billions, scale)) in PUBLISHED.into_iter().zip(expected) {
        let settings = published(name).unwrap();
        let main = weight_specs(&settings).into_iter().filter(|spec| !spec.name.starts_with("mtp."));
        let trained = main.filter(|spec| !matches!(spec.role, Role::ExpertIds(_)));
        let count: usize = trained.map(|spec| spec.shape.iter().product::<usize>()).sum();
        assert_relative_eq!(count as f64 / 1e9, billions, max_relative = 2e-3);
        assert_relative_eq!(settings.layers[2].attention.softmax_scale(), scale, epsilon = 1e-12);
    }
}

fn native_v2() -> Value {
    json!({
        "vocab_size": 102400, "dim": 5120, "inter_dim": 12288, "moe_inter_dim": 1536, "n_layers": 60,
        "n_dense_layers": 1, "n_heads": 128, "n_routed_experts": 160, "n_shared_experts": 2, "n_activated_experts": 6,
        "n_expert_groups": 8, "n_limited_groups": 3, "route_scale": 16.0, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "dtype": "fp8", "scale_fmt": "ue8m0",
    })
}

#[test]
fn a_native_config_is_the_same_model_and_its_missing_mscale_is_a_problem() {
    let native = config(&native_v2());
    assert_eq!(native.settings(None).unwrap(), published("v2").unwrap());
    assert!(matches!(native.problems(), [only] if only.contains("`mscale` is missing")));
    let as_deepseek_reads_it = native.settings(Some(&DEEPSEEK)).unwrap();
    assert_relative_eq!(
        as_deepseek_reads_it.layers[0].attention.softmax_scale(),
        0.135233778861,
        epsilon = 1e-12
    );
    assert_eq!(native.stored_dtype(), Some(DType::BF16));
    let quantization = native.quantization().unwrap();
    assert_eq!((&quantization["quant_method"], &quantization["scale_fmt"]), (&json!("fp8"), &json!("ue8m0")));
}

#[test]
fn mistrals_params_are_the_same_model() {
    let params = config(&json!({
        "dim": 7168, "n_layers": 61, "n_heads": 128, "n_kv_heads": 128, "hidden_dim": 16384, "norm_eps": 1e-5,
        "vocab_size": 131072, "rope_theta": 10000.0, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "tied_embeddings": false,
        "moe": {
            "first_k_dense_replace": 3, "num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096,
            "num_shared_experts": 1, "routed_scale": 1.0, "num_expert_groups": 1, "num_expert_groups_per_tok": 1,
        },
        "yarn": {"alpha": 1, "beta": 32, "factor": 36, "original_max_position_embeddings": 8192, "apply_scale": false},
        "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    }));
    assert_eq!(params.problems(), [""; 0]);
    // vLLM makes `greedy` and one group the same rule.
    let adapted = |settings: ModelSettings| VLLM.adapt(&settings, DType::BF16);
    assert_eq!(adapted(params.settings(None).unwrap()), adapted(published("mistral-large-3").unwrap()));
}

#[test]
fn transformers_5_spells_the_same_models() {
    let mut rope = small_keys(Family::V3, json!({}))["rope_scaling"].clone();
    rope["rope_type"] = rope.as_object_mut().unwrap().remove("type").unwrap();
    rope["rope_theta"] = 1000.0.into();
    let listed = json!({"rope_parameters": rope, "mlp_layer_types": ["dense", "sparse", "sparse"], "hidden_size": 24.0});
    let v3 = edited(Family::V3, listed, &["rope_scaling", "rope_theta", "first_k_dense_replace"]);
    assert_eq!(v3.settings(None).unwrap(), small(Family::V3, json!({})).unwrap());

    rope["rope_theta"] = 4000.into();
    let listed = json!({
        "rope_parameters": {"main": {"rope_type": "default", "rope_theta": 1000}, "compress": rope},
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 7},
        "mlp_layer_types": ["hash_moe", "moe", "moe"], "partial_rotary_factor": 0.4,
    });
    let v4 = edited(
        Family::V4,
        listed,
        &["rope_scaling", "compress_ratios", "num_hash_layers", "qk_rope_head_dim"],
    );
    assert_eq!(v4.settings(None).unwrap(), small(Family::V4, json!({})).unwrap());

    let unscaled =
        edited(Family::V3, json!({"rope_parameters": {"rope_type": "default"}}), &["rope_scaling"]);
    assert_eq!(mla(&unscaled.settings(None).unwrap(), 0).rotary.yarn, None);
}

#[test]
fn layers_share_an_indexer_in_each_spelling() {
    for changes in [
        json!({"indexer_types": ["full", "full", "shared"]}),
        json!({"index_topk_pattern": "FFS"}),
        json!({"index_topk_freq": 2}),
    ] {
        let settings = small(Family::V32, changes).unwrap();
        assert_eq!(
            [0, 1, 2].map(|layer| mla(&settings, layer).sparsity == Sparsity::Shared),
            [false, false, true]
        );
    }
}

#[test]
fn a_wrapper_a_byte_order_mark_and_a_sidecar_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let wrapper = json!({"model_type": "kimi_k25", "dtype": "float16", "text_config": small_keys(Family::V3, json!({}))});
    let path = folder.path().join("config.json");
    std::fs::write(&path, format!("\u{feff}{wrapper:#}").replace('\n', "\r\n")).unwrap();
    let sidecar = folder.path().join("hf_quant_config.json");
    std::fs::write(&sidecar, r#"{"quantization": {"quant_algo": "NVFP4"}}"#).unwrap();
    let read = Config::read(&path).unwrap();
    assert_eq!(read.settings(None).unwrap(), small(Family::V3, json!({})).unwrap());
    assert_eq!(
        (read.stored_dtype(), &read.quantization().unwrap()["quant_algo"]),
        (Some(DType::F16), &json!("NVFP4"))
    );
    assert!(mentions(read.notes(), "text_config"));

    std::fs::write(&sidecar, "{").unwrap();
    assert!(Config::read(&path).unwrap_err().to_string().contains("hf_quant_config.json: not JSON"));
}

#[test]
fn a_missing_key_takes_the_engines_default_and_a_null_one_does_not() {
    let rank = |config: &Config, profile| mla(&config.settings(profile).unwrap(), 0).query_rank;
    let absent = edited(Family::V3, json!({}), &["q_lora_rank", "routed_scaling_factor"]);
    assert_eq!(
        [None, Some(&TRANSFORMERS), Some(&VLLM)].map(|profile| rank(&absent, profile)),
        [None, Some(1536), None]
    );
    assert!(mentions(absent.notes(), "`q_lora_rank` is missing"));
    assert_eq!(experts(&absent.settings(Some(&TRANSFORMERS)).unwrap()).router.scale, 2.5);
    for unset in [json!(null), json!(0)] {
        assert_eq!(rank(&edited(Family::V3, json!({"q_lora_rank": unset}), &[]), Some(&TRANSFORMERS)), None);
    }

    let uncounted = edited(Family::V2, json!({}), &["n_routed_experts"]);
    assert!(uncounted.settings(None).unwrap_err().to_string().contains("`n_routed_experts` is missing"));
    assert_eq!(experts(&uncounted.settings(Some(&XLLM)).unwrap()).routed, 64);
    let dense = uncounted.settings(Some(&MISTRAL_RS)).unwrap();
    assert_eq!(dense.layers[2].feed_forward, FeedForward::Dense { width: 20 });
}

#[test]
fn engines_read_yarn_in_their_own_ways() {
    let rotary = |key: &str, profile| {
        let mut yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "mscale_all_dim": 1});
        yarn[key] = 1.into();
        let settings =
            edited(Family::V3, json!({"rope_scaling": yarn}), &[]).settings(Some(profile)).unwrap();
        (mla(&settings, 0).rotary.amplitude(), mla(&settings, 0).rotary.softmax_scale(1))
    };
    let gain = 1.0 + 0.1 * 8f64.ln();
    assert_eq!(rotary("beta_slow", &VLLM), (1.0, gain * gain));
    assert_eq!(rotary("beta_slow", &TRANSFORMERS), (gain, gain * gain));
    assert_eq!(rotary("attention_factor", &VLLM_0_15), (1.0, gain * gain));
    assert_eq!(rotary("attention_factor", &VLLM), (1.0, 1.0));
}

#[test]
fn profiles_are_found_by_any_spelling_and_version() {
    for profile in PROFILES {
        assert_eq!(Profile::named(profile.name).unwrap().name, profile.name);
        for (key, value) in profile.defaults.iter().flat_map(|defaults| defaults.keys) {
            assert!(serde_json::from_str::<Value>(value).is_ok(), "{key}");
        }
    }
    let spellings = [
        ("Hugging Face", "transformers"),
        ("mistral.rs", "mistralrs"),
        ("vLLM v0.9.0", "vllm-0.9"),
        ("vllm_mlu", "vllm-mlu"),
    ];
    for (spelling, name) in spellings {
        assert_eq!(Profile::named(spelling).unwrap().name, name);
    }
    let versions = ["0.10.2+cpu", "v0.15.1", "0.35.0rc1", "1.0", "", "nightly"];
    assert_eq!(
        versions.map(|version| Profile::of("vllm", version).unwrap().name),
        ["vllm-0.9", "vllm-0.15", "vllm", "vllm", "vllm", "vllm"]
    );
    assert!(Profile::named("tensorrt-llm").is_none());
}

#[test]
fn some_engines_normalise_instead_of_scaling() {
    let settings = small(Family::V2, json!({"norm_topk_prob": true})).unwrap();
    let scale = |profile: &Profile| experts(&profile.adapt(&settings, DType::F32)).router.scale;
    assert_eq!([scale(&VLLM), scale(&MISTRAL_RS)], [2.5, 1.0]);
}

#[test]
fn keys_that_could_change_the_numbers_are_problems() {
    let problems = |changes| edited(Family::V32, changes, &[]).problems().to_vec();
    assert_eq!(problems(json!({"bos_token_id": 0, "sliding_window": null, "use_qk_norm": false})), [""; 0]);
    assert!(mentions(&problems(json!({"sliding_window": 4096})), "`sliding_window` is 4096"));
    assert!(mentions(&problems(json!({"mlp_layer_types": ["dense", "dense", "sparse"]})), "disagrees"));
    assert!(mentions(
        &problems(json!({"dtype": "float16", "torch_dtype": "bfloat16"})),
        "`torch_dtype` differs"
    ));
    let rope =
        json!({"type": "yarn", "factor": 2, "original_max_position_embeddings": 64, "attn_factor": 0.9});
    assert!(mentions(&problems(json!({"rope_scaling": rope})), "`rope_scaling.attn_factor`"));
}

#[test]
fn v4_may_repeat_what_it_implies_but_not_contradict_it() {
    let problems = |changes| edited(Family::V4, changes, &[]).problems().to_vec();
    let mut rope = small_keys(Family::V4, json!({}))["rope_scaling"].clone();
    rope["rope_theta"] = json!(4000);
    let repeated = json!({"qk_nope_head_dim": 12, "rope_interleave": true, "compress_rope_parameters": rope});
    assert_eq!(problems(repeated), [""; 0]);
    rope["factor"] = json!(16);
    for (key, value) in [
        ("qk_nope_head_dim", json!(10)),
        ("rope_interleave", json!(false)),
        ("compress_rope_parameters", rope),
    ] {
        assert!(mentions(&problems(json!({key: value})), key));
    }
}

#[test]
fn impossible_models_are_refused_by_key() {
    for (family, changes, cause) in [
        (Family::V3, json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (Family::V3, json!({"num_hidden_layers": 1e12}), "`num_hidden_layers`"),
        (Family::V3, json!({"num_hidden_layers": 1000, "n_routed_experts": 60000}), "experts in all"),
        (Family::V3, json!({"hidden_size": 24.5}), "whole number"),
        (Family::V3, json!({"n_group": 5}), "does not divide"),
        (Family::V3, json!({"num_experts_per_tok": 7}), "from 1 to 6"),
        (Family::V3, json!({"qk_rope_head_dim": 7}), "pairs"),
        (Family::V3, json!({"hidden_act": "gelu"}), "`silu`"),
        (Family::V3, json!({"rope_scaling": {"type": "llama3"}}), "`yarn`"),
        (Family::V3, json!({"rope_parameters": {"rope_type": "default"}}), "disagree"),
        (Family::V3, json!({"model_type": "llama"}), "not a DeepSeek-family model"),
        (Family::V32, json!({"indexer_types": ["shared", "full", "full"]}), "layer 0"),
        (Family::V4, json!({"compress_ratios": [0, 4]}), "all 3 layers"),
        (Family::V4, json!({"o_groups": 3}), "`o_groups`"),
    ] {
        let error = small(family, changes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn whatever_is_accepted_runs() {
    let values = [json!(0), json!(1), json!(8), json!(-1), json!(1e18), json!(null), json!("x"), json!([])];
    for family in FAMILIES {
        let keys = small_keys(family, json!({}));
        for (key, value) in
            keys.as_object().unwrap().keys().flat_map(|key| values.iter().map(move |v| (key, v)))
        {
            let Ok(settings) = small(family, json!({key: value})) else { continue };
            if settings == small(family, json!({})).unwrap() {
                continue;
            }
            let weights = SeededWeights::new(&settings, &Recipe::exposing(0)).unwrap();
            let model = Model { settings: &settings, weights: &weights };
            let result = model.forward(&Chunk::at(0, &[0; 8]), &mut State::default(), &Probe::default());
            assert!(result.is_ok(), "{family:?} with {key} = {value}: {:?}", result.err());
        }
    }
}

#[test]
fn engram_has_the_primes_and_the_multipliers_of_the_published_model() {
    let settings = published("v4.1-flash").unwrap();
    // From NumPy 2.4.6.
    let multipliers = [
        [76_632_096_046_245, 4_839_876_093_313, 35_959_672_319_349, 73_987_337_458_391],
        [67_716_810_739_261, 51_510_806_800_915, 30_921_347_202_721, 82_619_226_485_591],
    ];
    for (layer, expected) in [1, 14].into_iter().zip(multipliers) {
        let engram = settings.layers[layer].engram.as_ref().unwrap();
        assert_eq!(engram.hash.multipliers, expected);
        assert_eq!(engram.hash.primes.iter().flatten().sum::<usize>(), engram.rows);
    }
}

#[test]
fn deepseeks_own_spelling_of_v41_gives_the_same_model() {
    let mut native =
        small_keys(Family::V41, json!({"rope_scaling": null, "original_seq_len": 0, "vision_n_layers": 1}));
    let keys = native.as_object_mut().unwrap();
    keys.retain(|key, _| !["model_type", "vision_config"].contains(&key.as_str()));
    for (hub, own) in [
        ("hidden_size", "dim"),
        ("kv_source_layer_ids", "kv_source_layers"),
        ("index_source_layer_ids", "index_source_layers"),
        ("candidate_source_layer_id", "candidate_source_layer"),
        ("engram_pad_token_id", "engram_pad_id"),
    ] {
        let value = keys.remove(hub).unwrap();
        keys.insert(own.to_owned(), value);
    }
    keys.insert("dtype".to_owned(), "fp8".into());
    let native = config(&native);
    assert_eq!(native.settings(None).unwrap(), small(Family::V41, json!({"rope_scaling": null})).unwrap());
    assert_eq!(native.quantization().unwrap()["weight_block_size"], json!([32, 32]));
    assert!(native.problems().is_empty(), "{:?}", native.problems());
}

#[test]
fn a_v41_config_that_no_engine_can_run_names_its_key() {
    for (changes, cause) in [
        (json!({"kv_source_layer_ids": [3]}), "layer 1 is compressed, but no layer up to it"),
        (json!({"kv_source_layer_ids": [1]}), "whose ratio is not 1"),
        (json!({"kv_source_layer_ids": [3, 1]}), "in ascending order"),
        (json!({"index_source_layer_ids": [1, 4]}), "but not in `index_source_layer_ids`"),
        (json!({"index_source_layer_ids": [0, 1, 3]}), "its compression ratio is 0"),
        (json!({"candidate_source_layer_id": 2}), "is not in `index_source_layer_ids`"),
        (json!({"candidate_topk_blocks": 1}), "may hold only 1 entries"),
        (json!({"engram_layer_ids": [1, 6]}), "`engram_layer_ids[1]` is 6"),
        (json!({"engram_num_embeddings": [112]}), "a size for each"),
        (json!({"engram_num_embeddings": [111, 252]}), "its hash reaches 112"),
        (json!({"image_token_id": null}), "`image_token_id` is missing"),
    ] {
        let error = small(Family::V41, changes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let without =
        small(Family::V41, json!({"candidate_source_layer_id": -1, "engram_layer_ids": []})).unwrap();
    assert!(
        without.layers.iter().all(|layer| layer.engram.is_none() && layer.attention.sources().count() <= 1)
    );
}

#[test]
fn a_relative_with_other_blocks_is_refused_by_their_names() {
    for (model_type, block) in
        [("kimi_linear", "KDA"), ("longcat_flash", "identity experts"), ("axk1", "a norm")]
    {
        let error = small(Family::V3, json!({"model_type": model_type})).unwrap_err().to_string();
        assert!(error.contains(block), "{error}");
    }
}
