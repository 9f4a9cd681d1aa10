//! Zeros that show data to be missing, and zeros that sound checkpoints have.

use std::ops::Range;

use dsconform_checkpoint::WeightFormat;
use dsconform_checkpoint::writer::{Naming, WriteOptions};
use dsconform_reference::Family;
use dsconform_tensor::DType;

use crate::{INDEX, Model};

const HEAD: &str = "lm_head.weight";

fn v3() -> Model {
    Model::new(Family::V3, WeightFormat::Plain(DType::F32))
}

impl Model {
    /// Zeros the bytes of a shard's data that `pick` chooses, given their number.
    fn punch(&self, shard: &str, pick: impl Fn(usize) -> Range<usize>) {
        let mut bytes = std::fs::read(self.path(shard)).unwrap();
        let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let data = &mut bytes[start..];
        let hole = pick(data.len());
        data[hole].fill(0);
        std::fs::write(self.path(shard), bytes).unwrap();
    }

    fn zero(&self, is_chosen: impl Fn(&str) -> bool) {
        for name in self.json(INDEX)["weight_map"].as_object().unwrap().keys().filter(|name| is_chosen(name))
        {
            self.edit(name, |tensor| tensor.storage_mut().fill(0));
        }
    }
}

#[test]
fn a_shard_that_was_not_written_in_full_fails_every_command() {
    type Hole = fn(usize) -> Range<usize>;
    let holes: [Hole; 3] = [|all| 0..all, |all| all / 2 + 40..all, |all| all / 2 + 40..all / 2 + 4136];
    for format in [WeightFormat::BF16, WeightFormat::FP8, WeightFormat::NVFP4] {
        for (hole, naming) in holes.into_iter().zip([Naming::Native, Naming::Stacked, Naming::Published]) {
            let model = Model::with(
                Family::V3,
                &WriteOptions { format, naming, shard_bytes: 20_000, ..Default::default() },
            );
            let shard = model.json(INDEX)["weight_map"]
                .as_object()
                .unwrap()
                .iter()
                .find(|(name, _)| name.contains("1.mlp.experts") || name.contains("1.ffn.experts"))
                .unwrap()
                .1
                .as_str()
                .unwrap()
                .to_owned();
            model.punch(&shard, hole);
            let scan = model.inspect(&["--scan"]);
            scan.expect(1, &scan.json["problems"][0]["message"], &[&shard, "zero"]);
        }
    }
    let model = v3();
    model.record();
    model.punch(&model.shard_of("model.layers.3.eh_proj.weight"), |all| all - 3000..all);
    model.fails_everywhere(&["never have been written"]);
}

#[test]
fn a_hole_within_one_matrix_is_located() {
    // A row has 256 bytes.
    for hole in [300..1700, 512..1700, 300..37 * 256, 300..840] {
        let model = v3();
        model.edit(HEAD, |head| head.storage_mut()[hole.clone()].fill(0));
        model.inspect(&["--scan"]).fails(&[HEAD, "hole of"]);
    }
}

#[test]
fn zero_norms_and_runs_of_zero_tensors_fail() {
    let check = |is_chosen: &dyn Fn(&str) -> bool, words: &[&str]| {
        let model = v3();
        model.zero(is_chosen);
        model.inspect(&["--scan"]).fails(words);
    };
    check(
        &|name| name == "model.layers.1.self_attn.kv_a_layernorm.weight",
        &["kv_a_layernorm", "only zeros"],
    );
    check(&|name| name == HEAD, &[HEAD, "only zeros"]);
    check(
        &|name| name.contains("2.mlp.experts.3.") || name.contains("2.mlp.experts.4."),
        &["run of 6 zero weights"],
    );
    check(&|name| name.contains("2.mlp.experts") && name.contains("gate_proj"), &["12 of the 12"]);

    let hashed = Model::new(Family::V4, WeightFormat::BF16);
    hashed.zero(|name| name.ends_with("tid2eid"));
    hashed.inspect(&["--scan"]).fails(&["tid2eid", "equal ids"]);
}

#[test]
fn zeros_that_follow_the_structure_of_the_model_pass() {
    for format in [WeightFormat::Plain(DType::F32), WeightFormat::FP8, WeightFormat::NVFP4] {
        let model = Model::new(Family::V3, format);
        let is_dead = |name: &str| name.contains("shared_experts") || name.contains("2.mlp.experts.5.");
        model.zero(|name| (is_dead(name) && !name.ends_with("input_scale")) || name.ends_with("bias"));
        // Padded rows and columns, and a zero block that touches the padding.
        model.edit(HEAD, |head| {
            let is_zero = |row, column| {
                row >= 30 || column >= 56 || (row >= 25 && column >= 20) || (3..9).contains(&row)
            };
            head.rewrite(|at, value| if is_zero(at / 64, at % 64) { 0.0 } else { value })
        });
        // Dead rows, and one that is nearly dead.
        model.edit("model.embed_tokens.weight", |table| {
            table.rewrite(|at, value| if (64..640).contains(&at) && at != 100 { 0.0 } else { value })
        });
        let scan = model.inspect(&["--scan"]);
        assert_eq!(scan.code, 0, "{format}: {:#}", scan.json);
    }
}
