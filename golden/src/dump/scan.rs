//! Finds a dump's tensors, and sorts them by stage, step and rank. No value is read yet.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use dsconform_tensor::{FileError, Tensor};

use super::layout::Tags;
use super::name_map::{COLUMNS, Entry, Match, NameMap, Rule, Sharding, looks_like_stage};
use super::options::ImportOptions;
use super::ranks::ranks_in_words;
use crate::cause::{Cause, bail, ensure};
use crate::formats::{Format, Location};

/// SGLang's dumper writes about 5,000 for one step of V3 on one rank.
const MAX_FILES: usize = 1 << 21;
const MAX_DEPTH: usize = 8;
const MAX_RANKS: usize = 4096;
/// The keys of a trace's metadata that a dump's files may state.
const METADATA: [&str; 6] =
    ["engine", "engine_version", "dtype", "activation_dtype", "cache_dtype", "rotated_layout"];
/// The key under which a capture's files state how many tokens it ran.
const PLANNED_TOKENS: &str = "planned_tokens";
/// Extensions of files that hold tensors in a format that has no reader here.
const UNREAD_FORMATS: [&str; 7] = ["npz", "bin", "raw", "pkl", "pickle", "h5", "gguf"];

/// One rank's tensor for one step.
pub(super) struct RankTensor {
    path: PathBuf,
    location: Location,
    /// Its name's preference, and its place in the order of dumping.
    order: (usize, usize),
}

impl RankTensor {
    pub fn read(&self) -> Result<Tensor, FileError> {
        let tensor = File::open(&self.path).and_then(|mut file| self.location.read(&mut file));
        tensor.map_err(|error| FileError::new(self.path.display(), error))
    }
}

/// Keyed by step, then by rank.
pub(super) type RankTensors = BTreeMap<usize, BTreeMap<usize, RankTensor>>;

#[derive(Default)]
pub(super) struct Stage {
    pub entry: Entry,
    pub tensors: RankTensors,
    /// `None` unless the map names one.
    pub residual: Option<RankTensors>,
}

#[derive(Default)]
pub(super) struct Dump {
    /// The stages, and the columns such as `input_ids`.
    pub stages: BTreeMap<String, Stage>,
    pub ranks: usize,
    /// The rank whose copy of each replicated tensor goes into the trace.
    pub judged_rank: usize,
    pub metadata: BTreeMap<String, String>,
    pub notes: Vec<String>,
    /// How many tokens the dump must have, if its files say.
    pub planned_tokens: Option<usize>,
    stated_ranks: Option<usize>,
    found_ranks: BTreeSet<usize>,
    used_rules: BTreeSet<usize>,
    unused_names: BTreeSet<String>,
}

/// The files in `source`, in order; or that file itself.
pub(super) fn files(source: &Path) -> Result<Vec<PathBuf>, Cause> {
    let entries = walkdir::WalkDir::new(source).max_depth(MAX_DEPTH).follow_links(true).into_iter();
    // Systems and editors leave hidden files everywhere.
    let visible = entries
        .filter_entry(|entry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.'));
    let mut files = Vec::new();
    for entry in visible {
        let entry = entry?;
        let is_too_deep = entry.depth() == MAX_DEPTH && entry.file_type().is_dir();
        ensure!(!is_too_deep, "{} is deeper than the limit of {MAX_DEPTH} levels", entry.path().display());
        files.extend(entry.file_type().is_file().then(|| entry.into_path()));
        ensure!(files.len() <= MAX_FILES, "it has more than the limit of {MAX_FILES} files");
    }
    files.sort();
    Ok(files)
}

/// Such a file may hold a step or a layer, which would go unjudged.
fn refuse_unread_tensors(path: &Path) -> Result<(), Cause> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    ensure!(
        !UNREAD_FORMATS.contains(&extension.as_str()),
        "{} cannot be read; save it as .safetensors, .npy or .pt, or list it under `ignore` in a name map",
        path.display()
    );
    Ok(())
}

impl Dump {
    pub fn scan(
        source: &Path,
        files: &[PathBuf],
        map: &NameMap,
        options: &ImportOptions,
    ) -> Result<Self, Cause> {
        let mut dump = Self::default();
        for path in files {
            let relative = path.strip_prefix(source).ok().filter(|relative| !relative.as_os_str().is_empty());
            let relative = relative.or(path.file_name().map(Path::new)).unwrap_or(path);
            if map.ignores(&relative.to_string_lossy()) {
                continue;
            }
            match Format::of(path) {
                Some(format) => dump.add_file(path, format, &Tags::of(relative), map)?,
                None => refuse_unread_tensors(relative)?,
            }
        }
        dump.metadata.extend(map.metadata.clone().into_iter().chain(options.metadata()));
        dump.require_stages(map)?;
        dump.refuse_unjudged_stages(map)?;
        dump.count_ranks(options.ranks.or(map.ranks), options.rank.unwrap_or(0))?;
        let origin =
            map.origin.as_ref().map_or("no name map".to_owned(), |origin| format!("the name map {origin}"));
        let ranks = ranks_in_words(0..dump.ranks);
        let unused = dump.unused_names.len();
        let unused =
            if unused == 0 { String::new() } else { format!(" Of its names, {unused} match no stage.") };
        dump.notes.push(format!("The dump has {ranks}, and is read with {origin}.{unused}"));
        Ok(dump)
    }

    fn add_file(&mut self, path: &Path, format: Format, tags: &Tags, map: &NameMap) -> Result<(), Cause> {
        self.found_ranks.insert(tags.rank.unwrap_or(0));
        if tags.dump_index.is_some() && map.matches(&tags.name).is_empty() {
            self.unused_names.insert(tags.name.clone());
            return Ok(());
        }
        let mut contents = format.index_file(path)?;
        for (key, value) in METADATA.iter().filter_map(|&key| contents.metadata.remove_entry(key)) {
            let earlier = self.metadata.entry(key.clone()).or_insert_with(|| value.clone());
            ensure!(
                *earlier == value,
                "`{key}` is `{value}` in {}, and `{earlier}` in another file; a folder must hold one run",
                path.display()
            );
        }
        let planned = contents.metadata.get(PLANNED_TOKENS).and_then(|count| count.parse().ok());
        self.planned_tokens = self.planned_tokens.max(planned);
        let stated =
            ["meta.world_size", "ranks"].iter().find_map(|&key| contents.metadata.get(key)?.parse().ok());
        self.stated_ranks = self.stated_ranks.max(stated);
        for (key, location) in contents.tensors {
            // A file of one tensor is named after it, whatever it wraps it in.
            let name = match key.as_str() {
                "" | "data" | "value" => tags.name.clone(),
                index if index.parse::<usize>().is_ok() => format!("{}.{index}", tags.name),
                _ => key,
            };
            let matches = map.matches(&name);
            self.unused_names.extend(matches.is_empty().then_some(name));
            for matched in matches {
                let order = (matched.preference, tags.dump_index.unwrap_or(0));
                let dumped = RankTensor { path: path.to_owned(), location: location.clone(), order };
                self.add(matched, dumped, tags, map)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, matched: Match, dumped: RankTensor, tags: &Tags, map: &NameMap) -> Result<(), Cause> {
        self.used_rules.extend(matched.rule.filter(|_| !matched.is_residual));
        let stage = self.stages.entry(matched.stage.clone()).or_default();
        if let Some(rule) = matched.rule.map(|rule| &map.rules[rule]) {
            stage.entry = rule.entry.clone();
            stage.residual = stage.residual.take().or(rule.has_residual.then(RankTensors::new));
        }
        let Some(step) = tags.step.unwrap_or(0).checked_sub(stage.entry.steps_late) else { return Ok(()) };
        let tensors = stage.residual.as_mut().filter(|_| matched.is_residual).unwrap_or(&mut stage.tensors);
        let ranks = tensors.entry(step).or_default();
        let rank = tags.rank.unwrap_or(0);
        // SGLang's dumper repeats a column for each module that takes it.
        let may_repeat = tags.dump_index.is_some() && COLUMNS.contains(&matched.stage.as_str());
        match ranks.get(&rank) {
            Some(earlier)
                if earlier.order == dumped.order || (earlier.order.0 == dumped.order.0 && !may_repeat) =>
            {
                let stage = matched.stage;
                let paths = format!("{} and {}", earlier.path.display(), dumped.path.display());
                bail!(
                    "`{stage}` of step {step} on rank {rank} is in both {paths}; a folder must hold one run"
                );
            }
            Some(earlier) if earlier.order < dumped.order => {}
            _ => _ = ranks.insert(rank, dumped),
        }
        Ok(())
    }

    fn require_stages(&mut self, map: &NameMap) -> Result<(), Cause> {
        self.stages.retain(|_, stage| !stage.tensors.is_empty());
        let names =
            Vec::from_iter(self.unused_names.iter().take(5).map(|name| format!("`{}`", name.escape_debug())));
        let hint = match map.origin.as_deref() {
            _ if !names.is_empty() => format!("among its other names are {}", names.join(", ")),
            Some("transformers-debugger") => {
                "the debugger saves tensors only with `use_repr=False`".to_owned()
            }
            _ => "it has no other tensor in a .safetensors, .npy or .pt file".to_owned(),
        };
        for (index, Rule { stage, is_required, .. }) in map.rules.iter().enumerate() {
            let is_missing = *is_required && !self.used_rules.contains(&index);
            ensure!(!is_missing, "no tensor has the name that the map gives for `{stage}`; {hint}");
        }
        let has_stage = self.stages.keys().any(|name| !COLUMNS.contains(&name.as_str()));
        ensure!(has_stage, "no tensor is a stage; {hint}. --map says which is which");
        Ok(())
    }

    /// A misspelt stage would otherwise be left out of a verdict that seems to cover it.
    fn refuse_unjudged_stages(&self, map: &NameMap) -> Result<(), Cause> {
        match self.unused_names.iter().find(|name| looks_like_stage(name) && !map.ignores(name)) {
            Some(name) => bail!(
                "`{}` looks like a stage, but is none that a dump can have; rename it, or give it an entry or \
                 list it under `ignore` in a name map",
                name.escape_debug()
            ),
            None => Ok(()),
        }
    }

    fn count_ranks(&mut self, asked: Option<usize>, judged: usize) -> Result<(), Cause> {
        let found = self.found_ranks.last().map_or(1, |last| last + 1);
        let is_split =
            |stage: &Stage| [Sharding::Summed, Sharding::Concatenated].contains(&stage.entry.ranks);
        let split = self.stages.iter().find(|(_, stage)| is_split(stage));
        if let Some((asked, stated)) = asked.zip(self.stated_ranks) {
            ensure!(asked >= stated, "its files say that {stated} ranks ran, and not {asked}");
        }
        let stated = asked.or(self.stated_ranks);
        // If the last rank's files were missing, an incomplete all-reduce would look like a fault.
        if let (Some((name, _)), None) = (split, stated) {
            bail!(
                "`{name}` is sharded across the ranks, and the dump does not say how many ran; give --ranks N"
            );
        }
        let ranks = stated.unwrap_or(found);
        ensure!(ranks <= MAX_RANKS, "it has more than the limit of {MAX_RANKS} ranks");
        ensure!(found <= ranks, "it has rank {}, though only {ranks} ranks are stated", found - 1);
        let missing = Vec::from_iter((0..ranks).filter(|rank| !self.found_ranks.contains(rank)));
        ensure!(missing.is_empty(), "it lacks {} of {ranks}", ranks_in_words(missing));
        ensure!(judged < ranks, "it has no rank {judged}");
        self.ranks = ranks;
        self.judged_rank = judged;
        Ok(())
    }
}
