//! Where each of the reference's weights sits among a checkpoint's tensors.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use dsconform_reference::{ModelSettings, Role, WeightSpec, weight_specs};

use crate::arrangement::{Arrangement, Rearranged, rearranged};
use crate::declared::Declared;
use crate::error::Result;
use crate::module::Extent;
use crate::names::{FUSIONS, JOINED_TABLES, Part, split_expert, split_module};
use crate::store::{Located, Store};
use crate::token_classes;

/// Item `index` of `count`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Among {
    pub index: usize,
    pub count: usize,
}

/// The slice that a weight takes of the tensors that hold it.
#[derive(Clone, Debug)]
pub(crate) struct Placement<'a> {
    /// The key in [`Layout::groups`].
    pub group: &'a str,
    /// Its slice of a tensor of stacked experts.
    pub expert: Option<Among>,
    /// Its position in a fused matrix, such as `gate_up_proj`.
    pub member: Among,
    /// The rows of the members before it, and those of all members.
    pub first_row: Among,
}

/// A model's weights, matched with a checkpoint's tensors by name alone.
pub(crate) struct Layout {
    pub store: Arc<Store>,
    pub settings: ModelSettings,
    pub declared: Declared,
    /// How messages name the config.
    pub config_file: String,
    pub specs: Vec<WeightSpec>,
    spec_numbers: HashMap<String, usize>,
    /// The tensors that make up each stored weight, as numbers in [`Store::tensors`].
    pub groups: HashMap<String, Vec<(Part, usize)>>,
    /// The indices of the MTP modules that have any tensor.
    pub modules: HashSet<usize>,
    /// Whether it is llama.cpp's or MLX's, whose converters may leave out all but the main language model.
    pub is_main_model_only: bool,
    rearranged: Rearranged,
    /// The rows of each Engram table, where they all share a tensor.
    table_rows: HashMap<String, Among>,
    token_classes: OnceLock<Result<Vec<usize>>>,
}

impl Layout {
    pub fn new(store: Arc<Store>, settings: &ModelSettings, declared: Declared, config_file: &str) -> Self {
        let mut groups: HashMap<String, Vec<(Part, usize)>> = HashMap::new();
        for (id, (stored, _)) in store.tensors.iter().enumerate() {
            let (name, part) = store.container.parse_name(stored, settings.layers.len());
            groups.entry(name).or_default().push((part, id));
        }
        let modules = groups.keys().filter_map(|name| Some(split_module(name)?.0)).collect();
        let specs = weight_specs(settings);
        let table_rows = share_tables(&specs, &mut groups);
        let pairs_rotary_rows = store.container.conventions().pairs_rotary_rows;
        let rearranged = rearranged(settings, pairs_rotary_rows, |name| groups.contains_key(name));
        let is_main_model_only = store.container.conventions().is_self_contained
            || declared.is_mlx()
            || store.tensors.iter().any(|(name, _)| name.contains(".switch_mlp."));
        let spec_numbers =
            specs.iter().enumerate().map(|(number, spec)| (spec.name.clone(), number)).collect();
        let config_file = config_file.to_owned();
        Self {
            store,
            settings: settings.clone(),
            declared,
            config_file,
            specs,
            spec_numbers,
            groups,
            modules,
            is_main_model_only,
            rearranged,
            table_rows,
            token_classes: OnceLock::new(),
        }
    }

    /// Engram's class of each token id, unless the model has no Engram.
    pub fn token_classes(&self) -> Result<Option<&[usize]>> {
        let Some(engram) = self.settings.layers.iter().find_map(|layer| layer.engram.as_ref()) else {
            return Ok(None);
        };
        let read = || token_classes::read(&self.store, &engram.hash, self.settings.vocabulary);
        self.token_classes.get_or_init(read).as_deref().map(Some).map_err(Clone::clone)
    }

    pub fn groups_in(&self, extent: Extent) -> impl Iterator<Item = (&String, &Vec<(Part, usize)>)> {
        self.groups.iter().filter(move |(name, _)| extent.has(name))
    }

    pub fn spec(&self, name: &str) -> Option<&WeightSpec> {
        self.spec_numbers.get(name).map(|&number| &self.specs[number])
    }

    /// Whether a copy must have the MTP module `depth`, if its original does.
    pub fn needs_module(&self, depth: usize) -> bool {
        depth < self.settings.prediction_layers.len() && !self.is_main_model_only
    }

    /// The message for an MTP module that the original has, and that this copy declares but lacks.
    pub fn lost_module(&self, depth: usize) -> String {
        format!(
            "{}: multi-token prediction (MTP) module {depth} is declared, but its weights were lost; if that is \
             intended, set `num_nextn_predict_layers` to {depth}",
            self.config_file
        )
    }

    /// The stored weights that make up the reference's weight `spec`.
    pub fn pieces<'a>(&'a self, spec: &'a WeightSpec) -> (Arrangement, &'a [WeightSpec]) {
        let own = (Arrangement::AsStored, std::slice::from_ref(spec));
        self.rearranged.get(&spec.name).map_or(own, |(arrangement, pieces)| (*arrangement, pieces))
    }

    /// Whether any tensor of the reference's weight `spec` is listed.
    pub fn has(&self, spec: &WeightSpec) -> bool {
        self.pieces(spec).1.iter().any(|piece| self.place(piece).is_some())
    }

    /// Looks for a stored weight on its own, then in a stack of experts, and then in a fused matrix of either kind.
    pub fn place(&self, spec: &WeightSpec) -> Option<Placement<'_>> {
        let (parent, leaf) = spec.name.rsplit_once('.').unwrap_or(("", &spec.name));
        let find = |leaf: &str| {
            let own = self.groups.get_key_value(format!("{parent}.{leaf}").trim_start_matches('.'));
            own.map(|(group, _)| (group.as_str(), None)).or_else(|| {
                let (experts, index, _) = split_expert(&spec.name)?;
                let (group, _) = self.groups.get_key_value(&format!("{experts}.{leaf}"))?;
                let gate = self.spec(&format!("{}router.gate", experts.strip_suffix("ffn.experts")?))?;
                Some((group.as_str(), Some(Among { index, count: gate.shape[0] })))
            })
        };
        let placed = |whole: &str, index: usize, rows: &[usize]| {
            let (group, expert) = find(whole)?;
            let first_row = Among { index: rows[..index].iter().sum(), count: rows.iter().sum() };
            let first_row = self.table_rows.get(&spec.name).copied().unwrap_or(first_row);
            Some(Placement { group, expert, member: Among { index, count: rows.len() }, first_row })
        };
        placed(leaf, 0, &[rows_and_columns(&spec.shape).0]).or_else(|| {
            FUSIONS.iter().find_map(|(whole, members)| {
                let index = members.iter().position(|member| *member == leaf)?;
                let rows =
                    members.iter().map(|member| Some(self.spec(&format!("{parent}.{member}"))?.shape[0]));
                placed(whole, index, &rows.collect::<Option<Vec<_>>>()?)
            })
        })
    }

    /// The tensor that is `part` of `group`.
    pub fn part(&self, group: &str, part: Part) -> Result<Option<Located<'_>>> {
        let mut found =
            self.groups[group].iter().filter(|(own, _)| *own == part).map(|&(_, id)| self.store.locate(id));
        let first = found.next().transpose()?;
        match (first, found.next().transpose()?) {
            (Some(first), Some(second)) => Err(second
                .defect(format_args!("is stored twice: {} has it as `{}`", first.shard.file, first.name))),
            _ => Ok(first),
        }
    }
}

/// Makes the tensor of all Engram tables, if there is one, that of each table. Returns the rows of each.
fn share_tables(
    specs: &[WeightSpec],
    groups: &mut HashMap<String, Vec<(Part, usize)>>,
) -> HashMap<String, Among> {
    let tables = Vec::from_iter(specs.iter().filter(|spec| spec.role == Role::Table));
    let Some(parts) = (!tables.is_empty()).then(|| groups.remove(JOINED_TABLES)).flatten() else {
        return HashMap::new();
    };
    let rows_of = |tables: &[&WeightSpec]| tables.iter().map(|table| table.shape[0]).sum();
    groups.extend(tables.iter().map(|table| (table.name.clone(), parts.clone())));
    let place = |number: usize| {
        (tables[number].name.clone(), Among { index: rows_of(&tables[..number]), count: rows_of(&tables) })
    };
    (0..tables.len()).map(place).collect()
}

/// Any tensor as a matrix: its last axis is the columns.
pub(crate) fn rows_and_columns(shape: &[usize]) -> (usize, usize) {
    shape.split_last().map_or((1, 1), |(&columns, rest)| (rest.iter().product(), columns))
}
