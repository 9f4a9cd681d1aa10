//! A GGUF's metadata as a config in the hub's dialect. It describes the model that llama.cpp makes of the file, which is not
//! always the one that was converted: the loader guesses some settings, and ignores others.

use std::cell::RefCell;
use std::collections::BTreeSet;

use dsconform_reference::ModelSettings;
use serde_json::{Value, json};

use super::values::{Object, excerpt};
use super::{ConfigError, Remarks, Result, require};

/// llama.cpp's architectures, and the hub's `model_type` of each.
const ARCHITECTURES: &[(&str, &str)] = &[
    ("deepseek", "deepseek"),
    ("deepseek2", "deepseek_v3"),
    ("mistral4", "deepseek_v3"),
    ("deepseek32", "deepseek_v32"),
    ("glm-dsa", "glm_moe_dsa"),
    ("deepseek4", "deepseek_v4"),
    ("deepseek41", "deepseek_v41"),
];

/// Keys that llama.cpp requires and takes as they are, with the hub's names for them.
type Copied = &'static [(&'static str, &'static str)];

const EVERY_MODEL: Copied = &[
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_count", "n_shared_experts"),
];
const INDEXER: Copied = &[
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
];
const COMPRESSED: Copied = &[
    ("attention.key_length", "head_dim"),
    ("rope.dimension_count", "qk_rope_head_dim"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
    ("attention.compress_rope_freq_base", "compress_rope_theta"),
    ("hyper_connection.count", "hc_mult"),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ("hyper_connection.epsilon", "hc_eps"),
    ("swiglu_clamp_exp", "swiglu_limit"),
];
const CANDIDATES: Copied = &[
    ("attention.indexer.candidate_source_layer", "candidate_source_layer_id"),
    ("attention.indexer.candidate_top_k_blocks", "candidate_topk_blocks"),
    ("attention.indexer.candidate_block_size", "candidate_block_size"),
];
const ENGRAM: Copied = &[
    ("ple.ngram_size", "engram_max_ngram_size"),
    ("ple.heads_per_ngram", "engram_n_heads"),
    ("embedding_length_per_layer_input", "engram_head_dim"),
    ("engram.pad_token_id", "engram_pad_token_id"),
];

/// Keys that change no forward pass of these architectures.
const HARMLESS: &[&str] = &[
    "context_length",
    "embedding_length_out",
    "feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.temperature_length",
    "rope.dimension_count",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_log_multiplier",
];
/// The converter writes these, and the loader never reads them. Each has the value that the loader takes.
const IGNORED: &[(&str, f64)] = &[
    ("rope.scaling.yarn_beta_fast", 32.0),
    ("rope.scaling.yarn_beta_slow", 1.0),
    ("rope.scaling.yarn_attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
];

/// Whether the file has a tensor whose name ends so. `None` if a file that might hold it cannot be read.
pub(crate) type HasTensor<'a> = &'a dyn Fn(&str) -> Option<bool>;

pub(super) struct Translation<'a> {
    metadata: &'a Object,
    architecture: &'a str,
    has_tensor: HasTensor<'a>,
    remarks: &'a Remarks,
    /// The keys that have been asked for, without the architecture's prefix.
    read: RefCell<BTreeSet<&'static str>>,
    keys: RefCell<Object>,
}

impl<'a> Translation<'a> {
    pub fn new(metadata: &'a Object, has_tensor: HasTensor<'a>, remarks: &'a Remarks) -> Result<Self> {
        let stated = metadata.get("general.architecture").unwrap_or(&Value::Null);
        let Some(&(architecture, model_type)) = ARCHITECTURES.iter().find(|(name, _)| stated == name) else {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|(name, _)| format!("`{name}`"))).join(", ");
            let stated = excerpt(stated);
            return Err(ConfigError(format!(
                "`general.architecture` is {stated}, which is not a DeepSeek-family model: it must be one of {known}"
            )));
        };
        let keys = Object::from_iter([("model_type".to_owned(), model_type.into())]).into();
        Ok(Self { metadata, architecture, has_tensor, remarks, read: Default::default(), keys })
    }

    /// The config.
    pub fn translate(&self) -> Result<Object> {
        self.copy(EVERY_MODEL)?;
        let modules = self.count("nextn_predict_layers")?.unwrap_or(0);
        let layers = self.need("block_count")?.saturating_sub(modules);
        let tokens = self.metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array).map(Vec::len);
        let stated = self.count("vocab_size")?;
        let vocabulary = tokens.or(stated).ok_or_else(|| self.missing("vocab_size"))?;
        let is_draft = modules > 0 && (self.has_tensor)("blk.0.attn_norm.weight") == Some(false);
        require!(
            !is_draft,
            "it holds only a multi-token prediction module, which cannot be judged without its model"
        );
        self.set(json!({
            "num_hidden_layers": layers, "num_nextn_predict_layers": modules, "vocab_size": vocabulary,
            "intermediate_size": self.count("feed_forward_length")?,
            "rope_theta": self.number("rope.freq_base")?.unwrap_or(10_000.0),
            "tie_word_embeddings": (self.has_tensor)("output.weight") == Some(false),
        }));
        self.router(layers, vocabulary)?;
        self.yarn()?;
        match self.architecture {
            "deepseek" => self.set(json!({"num_key_value_heads": self.count("attention.head_count_kv")?})),
            "deepseek4" | "deepseek41" => self.compressed()?,
            _ => self.latent(layers, vocabulary)?,
        }
        self.audit();
        Ok(self.keys.take())
    }

    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn get(&self, key: &'static str) -> Option<&'a Value> {
        self.read.borrow_mut().insert(key);
        self.metadata.get(&self.name(key))
    }

    fn missing(&self, key: &str) -> ConfigError {
        ConfigError(format!("`{}` is missing", self.name(key)))
    }

    /// A key may also have a value for each layer.
    fn number(&self, key: &'static str) -> Result<Option<f64>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let number =
            items.first().filter(|first| items.iter().all(|item| item == *first)).and_then(Value::as_f64);
        require!(
            number.is_some(),
            "`{}` is {}, but must be one number for all layers",
            self.name(key),
            excerpt(value)
        );
        Ok(number)
    }

    fn count(&self, key: &'static str) -> Result<Option<usize>> {
        let number = self.number(key)?;
        let is_count =
            number.is_none_or(|number| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&number));
        require!(is_count, "`{}` must be a whole number of 32 bits", self.name(key));
        Ok(number.map(|number| number as usize))
    }

    fn need(&self, key: &'static str) -> Result<usize> {
        self.count(key)?.ok_or_else(|| self.missing(key))
    }

    fn list(&self, key: &'static str) -> Result<&'a [Value]> {
        self.get(key).and_then(Value::as_array).map(Vec::as_slice).ok_or_else(|| self.missing(key))
    }

    fn set(&self, keys: Value) {
        self.keys.borrow_mut().extend(keys.as_object().cloned().unwrap_or_default());
    }

    fn copy(&self, keys: Copied) -> Result<()> {
        for &(own, hub) in keys {
            self.set(json!({hub: self.number(own)?.ok_or_else(|| self.missing(own))?}));
        }
        Ok(())
    }

    fn refused(&self, cause: String) {
        self.remarks.problem(format!("{cause}, so llama.cpp cannot load the file"));
    }

    fn router(&self, layers: usize, vocabulary: usize) -> Result<()> {
        const KEY: &str = "expert_gating_func";
        let is_glm = self.architecture == "glm-dsa" || (matches!(layers, 47 | 48) && vocabulary == 154_880);
        let is_v1 = self.architecture == "deepseek";
        let is_biased = (self.has_tensor)("exp_probs_b.bias");
        let scoring = match self.count(KEY)?.unwrap_or(0) {
            _ if is_v1 => "softmax",
            0 if is_glm => "sigmoid",
            0 if !matches!(self.architecture, "deepseek2" | "mistral4") => return Err(self.missing(KEY)),
            0 if is_biased == Some(true) => {
                let name = self.name(KEY);
                self.remarks.problem(format!("`{name}` is missing, so llama.cpp scores experts by a softmax, but their correction bias is that of a sigmoid router"));
                "softmax"
            }
            0 | 1 => "softmax",
            2 => "sigmoid",
            4 => "sqrtsoftplus",
            other => {
                return Err(ConfigError(format!(
                    "`{}` is {other}, which no DeepSeek-family model has",
                    self.name(KEY)
                )));
            }
        };
        let is_biased = is_biased.unwrap_or(scoring != "softmax");
        let groups = self.count("expert_group_count")?.unwrap_or(0).max(1);
        let kept = self.count("expert_group_used_count")?.filter(|_| groups > 1).unwrap_or(groups);
        if groups > 1 && kept == groups {
            self.refused(format!(
                "`{}` does not leave out any of the {groups} groups",
                self.name("expert_group_used_count")
            ));
        }
        self.set(json!({
            "n_routed_experts": self.count("expert_count")?.unwrap_or(0),
            "num_experts_per_tok": self.count("expert_used_count")?,
            "scoring_func": scoring,
            "n_group": groups, "topk_group": kept,
            // llama.cpp always scores a group by its best two experts.
            "topk_method": if groups > 1 || is_biased { "noaux_tc" } else { "greedy" },
            "moe.use_load_balancing_bias": is_biased,
            "norm_topk_prob": self.get("expert_weights_norm") == Some(&Value::Bool(true)) && !is_v1,
            "routed_scaling_factor": self.number("expert_weights_scale")?.filter(|&scale| scale != 0.0).unwrap_or(1.0),
        }));
        if self.architecture == "deepseek2" && scoring == "softmax" && !is_biased {
            self.set(json!({"model_type": "deepseek_v2"}));
        }
        if !self.architecture.starts_with("deepseek4") {
            self.set(json!({"first_k_dense_replace": self.count("leading_dense_block_count")?.unwrap_or(0)}));
        }
        Ok(())
    }

    /// The file has only `mscale_all_dim`, as a tenth of it. llama.cpp puts the amplitude `μ` that it derives into the
    /// softmax scale too, so the two mscales here are those that give its `μ` and its `τ`.
    fn yarn(&self) -> Result<()> {
        let kind = self.get("rope.scaling.type").and_then(Value::as_str).unwrap_or("linear");
        let factor = self.number("rope.scaling.factor")?.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        if kind == "none" || (kind == "linear" && factor == 1.0) {
            return Ok(());
        }
        require!(
            kind == "yarn",
            "llama.cpp takes its RoPE scaling to be `{}`, which is not supported",
            excerpt(&kind)
        );
        let length = match self.count("rope.scaling.original_context_length")?.filter(|&length| length > 0) {
            Some(length) => length,
            None => self.need("context_length")?,
        };
        let mut yarn = json!({"type": "yarn", "factor": factor, "original_max_position_embeddings": length});
        if factor > 1.0 && !self.architecture.starts_with("deepseek4") {
            let gain = |mscale: f64| 1.0 + 0.1 * mscale * factor.ln();
            let mscale_of = |gain: f64| ((gain - 1.0) / (0.1 * factor.ln()) * 1e6).round() / 1e6;
            let stored =
                self.number("rope.scaling.yarn_log_multiplier")?.filter(|_| self.architecture != "glm-dsa");
            let all_dim = stored.unwrap_or(0.0) / 0.1;
            let amplitude = if self.architecture == "deepseek2" && all_dim != 0.0 {
                1.0
            } else {
                gain(1.0) / gain(all_dim)
            };
            let softmax_gain = if self.architecture == "deepseek" { 1.0 } else { amplitude * gain(all_dim) };
            yarn["mscale"] = mscale_of(amplitude * softmax_gain).into();
            yarn["mscale_all_dim"] = mscale_of(softmax_gain).into();
        }
        self.set(json!({"rope_scaling": yarn}));
        for &(key, taken) in IGNORED {
            if let Some(stored) = self.number(key)?.filter(|&stored| stored != taken) {
                self.remarks.note(format!(
                    "`{}` is {stored}, but llama.cpp does not read it, and takes {taken}",
                    self.name(key)
                ));
            }
        }
        Ok(())
    }

    fn latent(&self, layers: usize, vocabulary: usize) -> Result<()> {
        let (rank, rotated) = (self.need("attention.kv_lora_rank")?, self.need("rope.dimension_count")?);
        let cached = [self.need("attention.key_length")?, self.need("attention.value_length")?];
        let of_heads = self.count("attention.key_length_mla")?.zip(self.count("attention.value_length_mla")?);
        let of_heads = of_heads.filter(|&(key, value)| key > 0 && value > 0);
        let (name, is_split) = (self.name("attention.key_length_mla"), (self.has_tensor)("attn_k_b.weight"));
        if of_heads.is_none() && is_split == Some(true) {
            self.refused(format!("`{name}` or `value_length_mla` is missing, though `attn_kv_b` is split"));
        } else if of_heads.is_some() && is_split == Some(false) {
            self.refused(format!(
                "`{name}` is set, though `attn_kv_b` is not split into `attn_k_b` and `attn_v_b`"
            ));
        } else if of_heads.is_some()
            && (cached != [rank + rotated, rank] || self.count("attention.head_count_kv")? != Some(1))
        {
            let key = rank + rotated;
            self.refused(format!("`{name}` is set, but `key_length`, `value_length` and `head_count_kv` are not the cache's {key}, {rank} and 1"));
        }
        let (key, value) = of_heads.unwrap_or(cached.into());
        self.set(json!({
            "kv_lora_rank": rank, "qk_rope_head_dim": rotated, "qk_nope_head_dim": key.saturating_sub(rotated), "v_head_dim": value,
            "q_lora_rank": self.query_rank(layers, vocabulary)?,
        }));
        if let Some(beta) = self.number("attention.temperature_scale")?.filter(|&beta| beta != 0.0) {
            let length = self.need("attention.temperature_length")?;
            self.set(json!({"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": length}}));
        }
        if matches!(self.architecture, "deepseek32" | "glm-dsa") {
            self.copy(INDEXER)?;
        }
        if self.architecture == "glm-dsa" {
            // Without the list, so long a context means GLM-5.2's pattern.
            let is_periodic = self.need("context_length")? >= 1 << 20;
            let listed = self.get("attention.indexer.types").and_then(Value::as_array);
            let is_full = |layer: usize| match listed {
                Some(kinds) => kinds.get(layer).is_some_and(|kind| kind == true || kind == 1),
                None => !is_periodic || layer < 2 || layer % 4 == 2,
            };
            let kinds = (0..layers.min(super::keys::LAYERS))
                .map(|layer| if is_full(layer) { "full" } else { "shared" });
            self.set(json!({"indexer_types": Vec::from_iter(kinds)}));
        }
        Ok(())
    }

    /// llama.cpp knows the models without query compression by their number of layers.
    fn query_rank(&self, layers: usize, vocabulary: usize) -> Result<usize> {
        const KEY: &str = "attention.q_lora_rank";
        let is_lite = matches!(self.architecture, "deepseek2" | "mistral4")
            && (matches!(layers, 26 | 27) || (layers, vocabulary) == (48, 128_256));
        let (name, stated) = (self.name(KEY), self.count(KEY)?);
        match stated {
            Some(rank @ 1..) if is_lite => self.refused(format!(
                "`{name}` is {rank}, but a model of {layers} layers is taken to have no query compression"
            )),
            None if !is_lite => self.refused(format!(
                "`{name}` is missing, and must be 0 in a model of {layers} layers without query compression"
            )),
            _ => {}
        }
        Ok(stated.unwrap_or(0))
    }

    fn compressed(&self) -> Result<()> {
        self.copy(COMPRESSED)?;
        self.copy(INDEXER)?;
        self.set(json!({"compress_ratios": self.list("attention.compress_ratios")?, "num_hash_layers": self.need("hash_layer_count")?}));
        let (routed, shared) = (self.number("swiglu_clamp_exp")?, self.number("swiglu_clamp_shexp")?);
        if shared.is_some() && shared != routed {
            self.remarks.problem(format!(
                "`{}` differs from `swiglu_clamp_exp`, which is used",
                self.name("swiglu_clamp_shexp")
            ));
        }
        if self.architecture == "deepseek4" {
            return Ok(());
        }
        self.set(json!({
            "kv_source_layer_ids": self.list("attention.kv_source_layers")?,
            "index_source_layer_ids": self.list("attention.indexer.source_layers")?,
        }));
        if self.number(CANDIDATES[0].0)?.is_some_and(|layer| layer >= 0.0) {
            self.copy(CANDIDATES)?;
        }
        let Ok(layers @ [_, ..]) = self.list("ple.layers") else { return Ok(()) };
        self.copy(ENGRAM)?;
        let [primes, classes] =
            [self.whole_numbers("ple.head_vocab_sizes")?, self.whole_numbers("engram.token_map")?];
        let rows = primes
            .chunks((primes.len() / layers.len()).max(1))
            .map(|own| own.iter().fold(0u64, |sum, &prime| sum.saturating_add(prime)));
        self.set(json!({
            "engram_layer_ids": layers, "engram_vocab_size": primes.first(), "engram_num_embeddings": Vec::from_iter(rows),
            "engram_compressed_vocab_size": classes.iter().max().map(|last| last.saturating_add(1)),
        }));
        self.read.borrow_mut().extend(["ple.layer_multipliers", "ple.head_offsets"]);
        Ok(())
    }

    fn whole_numbers(&self, key: &'static str) -> Result<Vec<u64>> {
        let numbers: Option<_> = self.list(key)?.iter().map(Value::as_u64).collect();
        numbers.ok_or_else(|| ConfigError(format!("`{}` must list whole numbers", self.name(key))))
    }

    /// Reports the keys that nothing has read.
    fn audit(&self) {
        let prefix = self.name("");
        for (name, value) in self.metadata {
            let Some(key) = name.strip_prefix(&prefix) else { continue };
            let is_known = self.read.borrow().contains(key)
                || HARMLESS.contains(&key)
                || IGNORED.iter().any(|(own, _)| *own == key);
            let is_inert = value == false || value == 0 || (key.ends_with("_factor") && value == 1.0);
            if !is_known && !is_inert {
                let setting = format!("`{}` is {}", excerpt(name), excerpt(value));
                self.remarks
                    .problem(format!("{setting}, which is not applied here, and could change the numbers"));
            }
        }
    }

    /// The file lists Engram's constants, which the reference derives from the other `settings` as DeepSeek's code does.
    pub fn check_hashes(&self, settings: &ModelSettings) -> Result<()> {
        let hashes =
            Vec::from_iter(settings.layers.iter().filter_map(|layer| Some(&layer.engram.as_ref()?.hash)));
        let primes = Vec::from_iter(
            hashes.iter().flat_map(|hash| hash.primes.iter().flatten()).map(|&prime| prime as u64),
        );
        let offsets =
            primes.iter().scan(0, |sum, prime| Some(std::mem::replace(sum, *sum + prime))).collect();
        let multipliers = hashes.iter().flat_map(|hash| hash.multipliers.iter().copied()).collect();
        for (key, derived) in [
            ("ple.head_offsets", offsets),
            ("ple.layer_multipliers", multipliers),
            ("ple.head_vocab_sizes", primes),
        ] {
            if !hashes.is_empty() && self.whole_numbers(key)? != derived {
                self.remarks.problem(format!(
                    "`{}` is not what DeepSeek's code derives, so Engram would read other rows",
                    self.name(key)
                ));
            }
        }
        Ok(())
    }
}
