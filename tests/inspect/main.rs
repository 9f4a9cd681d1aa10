//! `dsconform inspect` and `diff`, on checkpoints that are sound and on ones that are broken in each known way.

mod contradictions;
mod files;
mod gguf;
mod gguf_files;
mod gguf_traps;
mod hub;
mod integers;
mod llama_cpp;
mod lost_columns;
mod values;
mod zeros;

use std::path::{Path, PathBuf};

use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Recipe, SeededWeights, WeightFormat, parse_config, presets};
use dsconform_reference::Family;
use dsconform_tensor::{Tensor, TensorFile};
use serde_json::{Value, json};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";

/// A small checkpoint in several shards.
struct Model(TempDir);

impl Model {
    fn new(family: Family, format: WeightFormat) -> Self {
        Self::with(family, &WriteOptions { format, shard_bytes: 40_000, ..Default::default() })
    }

    fn with(family: Family, options: &WriteOptions) -> Self {
        let config = presets::small_keys(family, json!({"hidden_size": 64})).to_string();
        let weights = SeededWeights::new(&parse_config(&config).unwrap(), &Recipe::exposing(1)).unwrap();
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), &config, &weights, options).unwrap();
        Self(folder)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(file)).unwrap()).unwrap()
    }

    fn edit_json(&self, file: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(file);
        edit(&mut value);
        std::fs::write(self.path(file), value.to_string()).unwrap();
    }

    fn shard_of(&self, tensor: &str) -> String {
        self.json(INDEX)["weight_map"][tensor].as_str().unwrap().to_owned()
    }

    fn edit_shard(&self, shard: &str, edit: impl FnOnce(&mut TensorFile)) {
        let mut file = TensorFile::read(&self.path(shard)).unwrap();
        edit(&mut file);
        file.write(&self.path(shard)).unwrap();
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut Tensor)) {
        self.edit_shard(&self.shard_of(name), |file| edit(file.tensors.get_mut(name).unwrap()));
    }

    fn add(&self, name: &str, tensor: Tensor) {
        let shard = self.json(INDEX)["weight_map"].as_object().unwrap().values().next().unwrap().clone();
        self.edit_shard(shard.as_str().unwrap(), |file| drop(file.tensors.insert(name.to_owned(), tensor)));
        self.edit_json(INDEX, |index| index["weight_map"][name] = shard);
    }

    fn remove(&self, name: &str) {
        self.edit_shard(&self.shard_of(name), |file| drop(file.tensors.remove(name)));
        self.edit_json(INDEX, |index| drop(index["weight_map"].as_object_mut().unwrap().remove(name)));
    }

    fn inspect(&self, options: &[&str]) -> Run {
        inspect(self.0.path(), &[&["."], options].concat(), &[])
    }

    fn run(&self, arguments: &[&str]) -> Run {
        run(self.0.path(), arguments, &[("XDG_CACHE_HOME", self.path("cache").to_str().unwrap())])
    }

    fn record(&self) -> Run {
        self.run(&["record", ".", "--tokens", "1,2", "-o", "golden"])
    }

    /// Records enough tokens for the test of drift.
    fn record_longer(&self) {
        assert_eq!(
            self.run(&["record", ".", "--tokens", "10,1,4,15,9,2,6,5,13,8,7,12", "-o", "golden"]).code,
            0
        );
    }

    /// Needs the golden that [`Self::record`] wrote while the checkpoint was sound.
    #[track_caller]
    fn fails_everywhere(&self, words: &[&str]) {
        for arguments in
            [&["inspect", ".", "--scan"][..], &["diff", ".", "."], &["validate", ".", "--golden", "golden"]]
        {
            let run = self.run(arguments);
            run.expect(1, &run.json["problems"][0]["message"], words);
        }
        self.record().refuses(words);
    }
}

struct Run {
    code: i32,
    json: Value,
    stderr: String,
}

fn inspect(folder: &Path, arguments: &[&str], variables: &[(&str, &str)]) -> Run {
    run(folder, &[&["inspect"], arguments].concat(), variables)
}

/// Runs offline with an empty hub cache, unless `variables` say otherwise.
fn run(folder: &Path, arguments: &[&str], variables: &[(&str, &str)]) -> Run {
    let mut command = assert_cmd::cargo::cargo_bin_cmd!();
    command.env_clear().env("HF_HUB_OFFLINE", "1").env("HF_HOME", folder).envs(variables.iter().copied());
    let output = command.current_dir(folder).arg("--json").args(arguments).output().unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    Run {
        code: output.status.code().unwrap(),
        json,
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

impl Run {
    #[track_caller]
    fn expect(&self, code: i32, message: &Value, words: &[&str]) {
        let says = |word: &&str| message.as_str().unwrap_or_default().contains(word);
        assert!(self.code == code && words.iter().all(says), "expected {words:?} in {:#}", self.json);
    }

    #[track_caller]
    fn passes_cleanly(&self) {
        assert!(self.code == 0 && self.json["warnings"] == json!([]), "{:#}", self.json);
    }

    /// Expects just one problem: a defect is not reported again through its consequences.
    #[track_caller]
    fn fails(&self, words: &[&str]) {
        self.expect(1, &self.json["problems"][0]["message"], words);
        assert!(self.json["problems"][1].is_null(), "{:#}", self.json["problems"]);
    }

    #[track_caller]
    fn passes(&self) {
        assert!(self.code == 0, "{:#}", self.json);
    }

    /// Expects a problem with these `words`, among any others.
    #[track_caller]
    fn finds(&self, words: &[&str]) {
        let messages =
            self.json["problems"].as_array().into_iter().flatten().map(|problem| &problem["message"]);
        let is_it = |message: &&Value| words.iter().all(|word| message.as_str().unwrap().contains(word));
        self.expect(1, messages.clone().find(is_it).unwrap_or(&Value::Null), words);
    }

    #[track_caller]
    fn warns(&self, words: &[&str]) {
        self.expect(0, &self.json["warnings"][0]["message"], words);
    }

    #[track_caller]
    fn refuses(&self, words: &[&str]) {
        self.expect(2, &self.json["error"], words);
    }
}

#[test]
fn a_config_alone_resolves() {
    let model = Model::new(Family::V1, WeightFormat::BF16);
    let run = inspect(model.0.path(), &["config.json"], &[]);
    run.passes_cleanly();
    let summary = ["family", "layers", "hidden_size", "softmax_scale"].map(|key| &run.json["model"][key]);
    assert_eq!(json!(summary), json!(["V1", 3, 64, 0.25]));
    assert_eq!(json!([&run.json["format"], &run.json["weights"]]), json!(["dsconform-inspect-1", null]));
    assert_eq!(model.inspect(&[]).json["weights"]["formats"]["BF16"], run.json["model"]["parameters"]);
}

#[test]
fn diff_passes_an_honest_copy_and_names_a_doubled_scale() {
    let [original, copy] =
        [WeightFormat::BF16, WeightFormat::FP8].map(|format| Model::new(Family::V3, format));
    let diff = || run(original.0.path(), &["diff", ".", copy.0.path().to_str().unwrap()], &[]);
    let honest = diff();
    honest.passes_cleanly();
    assert!(
        honest.json["groups"]
            .as_array()
            .unwrap()
            .iter()
            .any(|group| group["formats"] == json!(["BF16", "FP8 128x128"]))
    );
    copy.edit("model.layers.2.mlp.experts.11.down_proj.weight_scale_inv", |scale| {
        scale.elements_mut::<f32>()[0] *= 2.0
    });
    diff().fails(&["model.layers.2.mlp.experts.11.down_proj.weight", "1 of 1 blocks"]);
}

#[test]
fn the_text_shows_the_layers_and_the_verdict() {
    let model = Model::new(Family::V3, WeightFormat::FP8);
    let output = assert_cmd::cargo::cargo_bin_cmd!().arg("inspect").arg(model.0.path()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for line in ["layer 0: dense, width 20", "layers 1-2: top 3 by noaux_tc from 2 of 4 groups", "\npass: "] {
        assert!(text.contains(line), "{text}");
    }
}
