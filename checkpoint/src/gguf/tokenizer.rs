//! The tokenizer in a GGUF's metadata. That names its way of splitting text, and llama.cpp's code has the patterns.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::store::Metadata;

const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{309f}\x{30a0}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];
const GLM: &[&str] = &[
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// The values of `tokenizer.ggml.pre`, each with the patterns that cut a text in turn.
const SPLITTERS: &[(&str, &[&str])] = &[
    ("deepseek-v3", DEEPSEEK_V3),
    ("joyai-llm", DEEPSEEK_V3),
    ("glm4", GLM),
    ("glm5", GLM),
    ("gpt-2", &[GPT_2]),
    ("smollm", &[r"\p{N}", GPT_2]),
    ("refact", &[r"\p{N}", GPT_2]),
];

/// The token types that are matched whole: unknown, control and user-defined.
const WHOLE_TYPES: [u64; 3] = [2, 3, 4];

fn entry<'a>(metadata: &'a Metadata, key: &str) -> &'a Value {
    metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null)
}

/// The token that starts every text, if there is one.
pub(crate) fn bos_token(metadata: &Metadata) -> Option<u32> {
    let id = entry(metadata, "bos_token_id").as_u64().filter(|_| entry(metadata, "add_bos_token") == true)?;
    id.try_into().ok()
}

/// The error completes the sentence "the file's tokenizer ...".
pub(crate) fn tokenizer(metadata: &Metadata) -> Result<Tokenizer, String> {
    let list = |key| entry(metadata, key).as_array().map_or(&[][..], Vec::as_slice);
    if list("tokens").is_empty() {
        return Err("is missing".to_owned());
    }
    let splitter = entry(metadata, "pre");
    let known = SPLITTERS.iter().find(|(name, _)| splitter == name && entry(metadata, "model") == "gpt2");
    let (_, patterns) = known.ok_or_else(|| format!("splits text as {splitter}, which is not supported"))?;
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokens = || list("tokens").iter().enumerate();
    let is_whole = |id: usize| {
        list("token_type").get(id).and_then(Value::as_u64).is_some_and(|kind| WHOLE_TYPES.contains(&kind))
    };
    let added = tokens().filter(|&(id, _)| is_whole(id)).map(|(id, text)| {
        json!({"id": id, "content": text, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true})
    });
    let vocabulary: Metadata =
        tokens().filter_map(|(id, text)| Some((text.as_str()?.to_owned(), id.into()))).collect();
    let description = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": Vec::from_iter(patterns.iter().map(split).chain([bytes.clone()]))},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list("merges"), "ignore_merges": *patterns == GLM},
    });
    description.to_string().parse().map_err(|cause| format!("is not valid: {cause}"))
}
