//! Tells a hub id from a mistyped path.

use std::path::Path;

/// Marks a source as a hub id, whatever exists on this machine.
const SCHEME: &str = "hf://";
const FILE_ENDINGS: &[&str] = &[".json", ".safetensors", ".bin", ".gguf", ".pt"];

/// The repository, revision and file of `org/model`, `org/model@revision` or `org/model/file.gguf@revision`, which is not a
/// local path.
pub(super) fn parse(source: &str) -> Option<(&str, &str, Option<&str>)> {
    let marked = source.strip_prefix(SCHEME);
    let bare = marked.unwrap_or(source);
    let (path, revision) = bare.split_once('@').unwrap_or((bare, "main"));
    let (owner, rest) = path.split_once('/')?;
    let (model, file) = rest.split_once('/').map_or((rest, None), |(model, file)| (model, Some(file)));
    let is_meant_as_path =
        Path::new(owner).exists() || FILE_ENDINGS.iter().any(|ending| model.ends_with(ending));
    let is_valid = path.split('/').chain(revision.split('/')).all(is_name)
        && file.is_none_or(|file| file.to_lowercase().ends_with(".gguf"));
    (is_valid && (marked.is_some() || !is_meant_as_path)).then_some((
        &path[..owner.len() + 1 + model.len()],
        revision,
        file,
    ))
}

/// Whether `text` is safe as one segment of a URL and of a path in the cache.
pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}

/// Whether `revision` is a full commit hash, and so can never move.
pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_what_cannot_be_a_path_is_an_id() {
        assert_eq!(parse("deepseek-ai/DeepSeek-V3.2"), Some(("deepseek-ai/DeepSeek-V3.2", "main", None)));
        assert_eq!(parse("org/model@refs/pr/3"), Some(("org/model", "refs/pr/3", None)));
        assert_eq!(parse("org/model/Q4/a.gguf@v1"), Some(("org/model", "v1", Some("Q4/a.gguf"))));
        assert_eq!(parse("hf://src/model"), Some(("src/model", "main", None)));
        // Tests run in the package's folder, where `src` exists.
        for path in [
            "src/model",
            "model",
            "./model",
            "../model",
            "/models/v3",
            "~/v3",
            "a/b/c",
            "a/b/",
            "a/b/../c.gguf",
            "a/config.json",
            "a/b@../c",
        ] {
            assert_eq!(parse(path), None, "{path}");
        }
    }
}
