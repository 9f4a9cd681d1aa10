//! A sound 4-bit copy in which rounding wipes out a column of `kv_a_proj_with_mqa` that the model depends on.

use dsconform_tensor::TensorFile;

use crate::Model;
use crate::integers::{copy_of, judge};

const SHARD: &str = "model.safetensors";
const ATTENTION: &str = "model.layers.0.self_attn";
const HIDDEN: usize = 64;
/// The latent's width, and the size of a group.
const RANK: usize = 32;
const LARGE_CHANNEL: usize = 3;

/// The latent's direction that only the large channel writes. It has the length √`RANK`.
fn direction(channel: usize) -> f64 {
    if channel.is_multiple_of(3) { -1.0 } else { 1.0 }
}

/// Makes one channel of attention's input large. The latent's rows are tiny in that column, the rotary rows are not, and
/// the up-projection amplifies what the column writes.
fn reshape(file: &mut TensorFile) {
    let mut rewrite = |name: &str, change: &dyn Fn(usize, &[f64]) -> f64| {
        let tensor = file.tensors.get_mut(&format!("{name}.weight")).unwrap();
        let all = tensor.to_f64();
        tensor.rewrite(|index, _| change(index, &all));
    };
    rewrite("model.layers.0.input_layernorm", &|index, _| if index == LARGE_CHANNEL { 4.0 } else { 1.0 });
    rewrite(&format!("{ATTENTION}.kv_a_layernorm"), &|_, _| 1.0);
    let along = |value: &dyn Fn(usize) -> f64| {
        (0..RANK).map(|own| direction(own) * value(own)).sum::<f64>() / RANK as f64
    };
    rewrite(
        &format!("{ATTENTION}.kv_a_proj_with_mqa"),
        &|index, all| match (index / HIDDEN, index % HIDDEN) {
            (RANK.., _) => all[index],
            (row, LARGE_CHANNEL) => 0.012 * direction(row),
            (row, column) => all[index] - direction(row) * along(&|row| all[row * HIDDEN + column]),
        },
    );
    rewrite(&format!("{ATTENTION}.kv_b_proj"), &|index, all| {
        let row = &all[index / RANK * RANK..];
        all[index] + 15.0 * direction(index % RANK) * along(&|column| row[column])
    });
}

/// Stores a matrix of the `original` in the `copy` as llm-compressor's W4A16 does.
fn round_to_nearest(original: &TensorFile, copy: &mut TensorFile, matrix: &str) {
    let name = format!("{ATTENTION}.{matrix}.weight");
    let values = original.tensors[&name].to_f64();
    let scales = copy.tensors.get_mut(&format!("{name}_scale")).unwrap();
    scales.rewrite(|group, _| {
        values[group * RANK..][..RANK].iter().fold(0.0, |top, own| own.abs().max(top)) / 7.5
    });
    let scales = scales.to_f64();
    let code = |index: usize| ((values[index] / scales[index / RANK]).round().clamp(-8.0, 7.0) + 8.0) as u32;
    let word = |word: usize| (0..8).map(|place| code(8 * word + place) << (4 * place)).sum::<u32>() as i32;
    copy.tensors.get_mut(&format!("{name}_packed")).unwrap().rewrite(|index, _| word(index).into());
}

/// The original with its golden, and the copy.
fn models() -> [Model; 2] {
    let [original, copy] = ["original", "llm_compressor-w4a16"].map(copy_of);
    original.edit_shard(SHARD, |source| {
        reshape(source);
        copy.edit_shard(SHARD, |file| {
            ["kv_a_proj_with_mqa", "kv_b_proj"]
                .iter()
                .for_each(|matrix| round_to_nearest(source, file, matrix));
            file.tensors
                .extend(source.tensors.clone().into_iter().filter(|(name, _)| name.contains("layernorm")));
        });
    });
    let tokens = Vec::from_iter((0..64).map(|token| (token * 7 % 32).to_string())).join(",");
    assert_eq!(original.run(&["record", ".", "--tokens", &tokens, "-o", "golden"]).code, 0);
    [original, copy]
}

fn drop_from_golden(original: &Model, is_dropped: fn(&str) -> bool) {
    original.edit_shard("golden", |golden| golden.tensors.retain(|name, _| !is_dropped(name)));
}

#[test]
fn it_passes_against_a_golden_from_record() {
    let [original, copy] = models();
    judge(&original, &copy).iter().for_each(crate::Run::passes);
}

#[test]
fn without_the_latent_it_is_inconclusive_and_says_what_to_record() {
    let [original, copy] = models();
    drop_from_golden(&original, |name| name.ends_with("attn.latent"));
    let [_, run] = judge(&original, &copy);
    run.expect(
        2,
        &run.json["gaps"][0]["message"],
        &["`layers.0.attn.wkv_a`", "record `layers.0.attn.latent`"],
    );
}

#[test]
fn damage_on_either_side_of_the_latent_still_fails_without_sketches() {
    for (matrix, stage) in
        [("kv_a_proj_with_mqa", "layers.0.attn.latent"), ("kv_b_proj", "layers.0.attn_out")]
    {
        let [original, copy] = models();
        drop_from_golden(&original, |name| name.starts_with("sketch."));
        copy.edit_shard(SHARD, |file| {
            let scales = file.tensors.get_mut(&format!("{ATTENTION}.{matrix}.weight_scale")).unwrap();
            scales.rewrite(|group, scale| if group % 2 == 0 { 2.0 * scale } else { scale });
        });
        let [_, run] = judge(&original, &copy);
        let found = [&run.json["first_divergence"], &run.json["problems"][0]["message"]];
        run.expect(1, found.into_iter().find(|own| !own.is_null()).unwrap(), &[stage]);
    }
}
