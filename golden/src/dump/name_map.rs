//! Maps a dump's tensor names to stages, and says how each is sharded. `docs/serving.md` has the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use dsconform_tensor::{FileError, read_text};
use regex::Regex;
use serde::Deserialize;

use super::layout::Tags;
use crate::cause::{Cause, bail, ensure};

const FORMAT: &str = "dsconform-map-1";
/// A dump's own map.
const FILE: &str = "map.toml";
const MAX_BYTES: u64 = 1 << 20;
const MAX_NAMES: usize = 4096;

/// Tensors that describe the tokens, and are not stages.
pub(super) const COLUMNS: [&str; 6] =
    ["input_ids", "positions", "sequence_ids", "token_mask", "sequence_lengths", "request_ids"];

const PRESETS: [(&str, &str); 3] = [
    ("sglang-dumper", include_str!("../../presets/sglang-dumper.toml")),
    ("sglang-hooks", include_str!("../../presets/sglang-hooks.toml")),
    ("transformers-debugger", include_str!("../../presets/transformers-debugger.toml")),
];

/// Stage names, which need no entry in a map.
static STAGE: LazyLock<Regex> = LazyLock::new(|| {
    let in_layer = r"(attn|ffn)_(in|out)|(mid|out)(_pre)?|(engram|attn|router|indexer|attn_hc|ffn_hc)\.\w+|rope\.(cos|sin)";
    let stages =
        format!(r"embed|final_norm|logits|log_probabilities|head_hc\.mixed|layers\.[0-9]+\.({in_layer})");
    Regex::new(&format!("^({stages}|{})$", COLUMNS.join("|"))).expect("it is valid")
});

/// Names that a user would expect to be judged: those of a layer, and the tensors that only a trace file can hold.
static STAGE_LIKE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^((layers?|mtp)[._]?[0-9]+[._].*|top_log_probabilities|top_tokens|logit_rows)$")
        .expect("it is valid")
});

/// How a tensor is sharded across tensor-parallel ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Sharding {
    /// Every rank has all of it.
    #[default]
    Replicated,
    /// Every rank has a shard, along [`Entry::axis`].
    Concatenated,
    /// Every rank has a partial sum, before the all-reduce.
    Summed,
    /// At least one rank has all of it.
    Gathered,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Entry {
    /// The dumped name, or alternatives in order of preference. By default it is the stage's own name.
    name: Names,
    /// A tensor that is added to it.
    residual: Names,
    pub ranks: Sharding,
    /// The sharded axis of the dumped tensor, counted from the end if negative. By default it is the last.
    pub axis: Option<isize>,
    /// Whether to drop the padding rows that follow the step's tokens.
    pub padded_rows: bool,
    /// The last axis is truncated to this size.
    pub width: Option<usize>,
    /// A factor that undoes any scaling by the engine.
    pub scale: Option<f64>,
    /// The engine dumps it this many steps after the step that it belongs to.
    pub steps_late: usize,
    /// The dump need not have it.
    optional: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(untagged, expecting = "a name, or a list of names")]
enum Names {
    #[default]
    #[serde(skip)]
    None,
    One(String),
    Any(Vec<String>),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct MapFile {
    format: Option<String>,
    preset: Option<String>,
    ranks: Option<usize>,
    ignore: Vec<String>,
    metadata: BTreeMap<String, String>,
    tensors: BTreeMap<String, toml::Value>,
}

/// One name in a dump.
struct Pattern {
    regex: Regex,
    /// The layer number in the name, minus the stage's.
    offset: usize,
    rule: usize,
    is_residual: bool,
}

pub(super) struct Rule {
    /// It may hold `{layer}`.
    pub stage: String,
    pub entry: Entry,
    pub is_required: bool,
    pub has_residual: bool,
}

/// A stage that a dumped tensor maps to.
pub(super) struct Match {
    pub stage: String,
    /// An index into [`NameMap::rules`], unless the name is the stage's own.
    pub rule: Option<usize>,
    pub is_residual: bool,
    /// Of several names for one stage, the one with the lowest value is used.
    pub preference: usize,
}

#[derive(Default)]
pub(super) struct NameMap {
    /// The file or preset that it came from.
    pub origin: Option<String>,
    pub ranks: Option<usize>,
    pub metadata: BTreeMap<String, String>,
    pub rules: Vec<Rule>,
    patterns: Vec<Pattern>,
    /// The tensors and files that are left out on purpose.
    ignored: Vec<Regex>,
}

impl NameMap {
    /// The map that was `asked` for, or else the dump's `map.toml`, or else the preset that matches its `files`.
    pub fn choose(source: &Path, files: &[PathBuf], asked: Option<&str>) -> Result<Self, FileError> {
        let own =
            Some(source.join(FILE)).filter(|path| path.is_file()).map(|path| path.display().to_string());
        let Some(origin) =
            asked.map(str::to_owned).or(own).or_else(|| likely_preset(files).map(str::to_owned))
        else {
            return Ok(Self::default());
        };
        let text = match preset(&origin) {
            Ok(_) => format!("preset = '{origin}'"),
            Err(cause) if !Path::new(&origin).exists() => {
                return Err(FileError::new(&origin, format!("there is no such file, and {cause}")));
            }
            Err(_) => read_text(Path::new(&origin), MAX_BYTES)?,
        };
        let map =
            Self::parse(&text).map_err(|cause| FileError::new(&origin, cause.to_string().trim_end()))?;
        Ok(Self { origin: Some(origin), ..map })
    }

    fn parse(text: &str) -> Result<Self, Cause> {
        let own: MapFile = toml::from_str(text)?;
        if let Some(format) = own.format.filter(|format| format != FORMAT) {
            bail!("the format is `{format}`, but this release reads `{FORMAT}`");
        }
        let mut base: MapFile = match own.preset {
            Some(name) => toml::from_str(preset(&name)?)?,
            None => MapFile::default(),
        };
        base.metadata.extend(own.metadata);
        base.tensors.retain(|stage, _| !own.tensors.contains_key(stage));
        let mut map = Self { ranks: own.ranks, metadata: base.metadata, ..Self::default() };
        ensure!(own.ignore.len() <= MAX_NAMES, "`ignore` has more than the limit of {MAX_NAMES} names");
        map.ignored = own.ignore.iter().map(|name| name_pattern(name)).collect::<Result<_, _>>()?;
        for (is_own, tensors) in [(true, own.tensors), (false, base.tensors)] {
            for (stage, value) in tensors.into_iter().filter(|(_, value)| value.as_bool() != Some(false)) {
                map.add(&stage, value, is_own).map_err(|cause| format!("`{stage}`: {cause}"))?;
            }
        }
        Ok(map)
    }

    fn add(&mut self, stage: &str, value: toml::Value, is_own: bool) -> Result<(), Cause> {
        let is_stage = STAGE.is_match(&stage.replace("{layer}", "0"));
        ensure!(is_stage, "this is not a stage; a name with dots needs quotes");
        let entry = if value.is_table() {
            value.try_into()?
        } else {
            Entry { name: value.try_into()?, ..Entry::default() }
        };
        let list = |names: &Names| match names {
            Names::None => None,
            Names::One(name) => Some(vec![name.clone()]),
            Names::Any(names) => Some(names.clone()),
        };
        let names = list(&entry.name).unwrap_or(vec![stage.to_owned()]);
        let residuals = list(&entry.residual).unwrap_or_default();
        let all = names.iter().map(|name| (name, false)).chain(residuals.iter().map(|name| (name, true)));
        for (name, is_residual) in all {
            let offset = usize::from(name.contains("{layer+1}"));
            let name = name.replace("{layer+1}", "{layer}");
            if name.matches("{layer}").count() != stage.matches("{layer}").count() {
                return Err("`{layer}` must be once in the stage and once in each name, or in neither".into());
            }
            ensure!(self.patterns.len() < MAX_NAMES, "the map has more than the limit of {MAX_NAMES} names");
            let regex = name_pattern(&name)?;
            self.patterns.push(Pattern { regex, offset, rule: self.rules.len(), is_residual });
        }
        let is_required = is_own && !entry.optional;
        self.rules.push(Rule {
            stage: stage.to_owned(),
            entry,
            is_required,
            has_residual: !residuals.is_empty(),
        });
        Ok(())
    }

    /// Every stage that the dumped tensor `name` maps to.
    pub fn matches(&self, name: &str) -> Vec<Match> {
        let matched = |(preference, pattern): (usize, &Pattern)| {
            let found = pattern.regex.captures(name)?;
            let stage = &self.rules[pattern.rule].stage;
            let layer = found.get(1).map_or(Some(0), |number| {
                number.as_str().parse::<usize>().ok()?.checked_sub(pattern.offset)
            })?;
            let stage = stage.replace("{layer}", &layer.to_string());
            Some(Match { stage, rule: Some(pattern.rule), is_residual: pattern.is_residual, preference })
        };
        let mut matches = Vec::from_iter(self.patterns.iter().enumerate().filter_map(matched));
        if matches.is_empty() && STAGE.is_match(name) {
            let stage = name.to_owned();
            matches.push(Match { stage, rule: None, is_residual: false, preference: usize::MAX });
        }
        matches
    }

    /// Whether the map says to leave out the tensor or file `name`.
    pub fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|pattern| pattern.is_match(name))
    }
}

/// Whether a tensor called `name` was probably meant as a stage.
pub(super) fn looks_like_stage(name: &str) -> bool {
    STAGE_LIKE.is_match(name)
}

/// `*` matches any text, and `{layer}` a number, which is captured.
fn name_pattern(name: &str) -> Result<Regex, regex::Error> {
    let regex = regex::escape(name).replace(r"\{layer\}", "([0-9]{1,6})").replace(r"\*", ".*");
    Regex::new(&format!("^{regex}$"))
}

fn preset(name: &str) -> Result<&'static str, String> {
    let found = PRESETS.iter().find(|(own, _)| *own == name).map(|(_, text)| *text);
    found.ok_or_else(|| {
        format!("`{name}` is not one of the presets: {}", PRESETS.map(|(name, _)| name).join(", "))
    })
}

fn likely_preset(files: &[PathBuf]) -> Option<&'static str> {
    files.iter().find_map(|path| {
        let name = path.file_name()?.to_str()?;
        let fits = [
            Tags::of(path).dump_index.is_some(),
            name.starts_with("Pass") && name.ends_with(".pt"),
            name.contains("_debug_tree_"),
        ];
        Some(PRESETS[fits.iter().position(|&fits| fits)?].0)
    })
}
