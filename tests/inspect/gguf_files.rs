//! GGUF files that are split, cut off or malformed.

use std::fs;

use dsconform_checkpoint::writer::{GgufFile, GgufTensor};
use dsconform_tensor::Generator;
use serde_json::json;

use crate::gguf::{parsed, sample, tensor};
use crate::{Model, Run};

const SECOND: &str = "q-00002-of-00003.gguf";

fn split() -> Model {
    let model = Model(tempfile::tempdir().unwrap());
    parsed("v3-q4_k_m").write(&model.path("q"), 3).unwrap();
    model
}

fn inspect_bytes(bytes: &[u8]) -> Run {
    let model = Model(tempfile::tempdir().unwrap());
    fs::write(model.path("Model.GGUF"), bytes).unwrap();
    model.inspect(&["--scan"])
}

fn inspect_changed(change: impl FnOnce(&mut GgufFile)) -> Run {
    let (model, mut file) = (Model(tempfile::tempdir().unwrap()), parsed("v3-q4_k_m"));
    change(&mut file);
    file.write(&model.path("q"), 1).unwrap();
    model.inspect(&["--scan"])
}

#[test]
fn any_split_or_the_folder_names_the_whole_model() {
    let model = split();
    fs::write(model.path("mmproj-F16.gguf"), "").unwrap();
    fs::write(model.path("config.json"), "{}").unwrap();
    for source in [".", "q-00001-of-00003.gguf", SECOND] {
        let run = model.run(&["inspect", source, "--scan"]);
        run.passes_cleanly();
        assert_eq!(run.json["weights"]["shards"], 3);
    }
    model.run(&["diff", ".", &sample("v3-q4_k_m.gguf")]).passes_cleanly();
    fs::copy(sample("v3.gguf"), model.path("other.gguf")).unwrap();
    model.inspect(&[]).refuses(&["several", "other.gguf, q-00001-of-00003.gguf"]);
}

#[test]
fn a_split_that_is_missing_cut_or_misplaced_is_named() {
    let model = split();
    let bytes = fs::read(model.path(SECOND)).unwrap();
    fs::write(model.path(SECOND), &bytes[..bytes.len() - 100]).unwrap();
    model.inspect(&[]).fails(&[SECOND, "truncated"]);
    fs::copy(model.path("q-00003-of-00003.gguf"), model.path(SECOND)).unwrap();
    model.inspect(&[]).fails(&[SECOND, "split 3 of 3"]);
    fs::remove_file(model.path(SECOND)).unwrap();
    model.inspect(&[]).fails(&[SECOND, "missing"]);
    fs::rename(model.path("q-00001-of-00003.gguf"), model.path("renamed.gguf")).unwrap();
    model.run(&["inspect", "renamed.gguf"]).fails(&["split 1 of 3", "-00001-of-00003.gguf"]);
    model.run(&["inspect", "q-00003-of-00003.gguf"]).refuses(&["q-00001-of-00003.gguf", "missing"]);
}

#[test]
fn a_file_without_the_extension_is_recognised() {
    let model = Model(tempfile::tempdir().unwrap());
    fs::copy(sample("v3.gguf"), model.path("sha256-ab")).unwrap();
    model.run(&["inspect", "sha256-ab"]).refuses(&["sha256-ab", "ends in `.gguf`"]);
}

#[test]
fn a_broken_header_is_refused_with_its_cause() {
    let bytes = fs::read(sample("v3.gguf")).unwrap();
    let with = |offset: usize, new: &[u8]| {
        inspect_bytes(&[&bytes[..offset], new, &bytes[offset + new.len()..]].concat())
    };
    inspect_bytes(&bytes).passes_cleanly();
    inspect_bytes(&bytes[..bytes.len() / 2]).fails(&["Model.GGUF", "truncated", "ends at"]);
    inspect_bytes(&bytes[..3000]).refuses(&["Model.GGUF", "truncated"]);
    inspect_bytes(b"version https://git-lfs.github.com/spec/v1").refuses(&["Git LFS"]);
    with(0, &[0; 4]).refuses(&["starts with zeros"]);
    with(4, &1u32.to_le_bytes()).refuses(&["version 1"]);
    with(4, &3u32.to_be_bytes()).refuses(&["big-endian"]);
    with(8, &u64::MAX.to_le_bytes()).refuses(&["tensors"]);
    with(16, &100_000u64.to_le_bytes()).refuses(&["100000 keys", "limit"]);
    let record = bytes.windows(17).position(|name| name == b"token_embd.weight").unwrap() + 17;
    with(record + 4, &(1u64 << 62).to_le_bytes()).fails(&["token_embd", "impossible shape"]);
    with(record + 20, &140u32.to_le_bytes()).refuses(&["token_embd", "type 140", "ik_llama.cpp"]);
    with(record + 20, &12u32.to_le_bytes()).fails(&["token_embd", "not whole blocks of 256"]);
    with(record + 24, &64u64.to_le_bytes()).fails(&["token_embd", "starts at byte 64"]);
}

#[test]
fn no_change_of_a_header_makes_the_reader_panic() {
    let bytes = fs::read(sample("v41.gguf")).unwrap();
    let header_bytes = bytes.len()
        - parsed("v41").tensors.iter().map(|own| own.bytes.len().next_multiple_of(32)).sum::<usize>();
    let (folder, mut generator) = (tempfile::tempdir().unwrap(), Generator::new(0, "headers"));
    let path = folder.path().join("changed.gguf");
    let survivors = (0..300).filter(|_| {
        let mut changed = bytes.clone();
        changed[generator.below(header_bytes.min(4000))] = [0, 1, 127, 255][generator.below(4)];
        fs::write(&path, changed).unwrap();
        let checkpoint = dsconform_checkpoint::Checkpoint::open(path.to_str().unwrap());
        checkpoint.and_then(|own| own.inspect(dsconform_checkpoint::Depth::Headers, &|_, _| {})).is_ok()
    });
    assert!((30..270).contains(&survivors.count()));
}

#[test]
fn tensors_and_values_are_checked() {
    const STACK: &str = "blk.1.ffn_up_exps.weight";
    inspect_changed(|file| file.tensors.retain(|own| own.name != "blk.0.attn_v_b.weight"))
        .fails(&["blk.0.attn_v_b.weight", "missing"]);
    inspect_changed(|file| file.tensors.retain(|own| own.name != STACK)).fails(&[STACK, "missing"]);
    let stray = |file: &mut GgufFile| {
        file.tensors.push(GgufTensor { name: "rope_freqs.weight".to_owned(), ..file.tensors[1].clone() })
    };
    inspect_changed(stray).fails(&["rope_freqs.weight", "unexpected"]);
    inspect_changed(|file| tensor(file, STACK).bytes[33 * 144 + 1] = 0x7e).fails(&[
        STACK,
        "NaN",
        "block scales",
        "[1, 1, 0]",
    ]);
    inspect_changed(|file| tensor(file, STACK).bytes[4096..8192].fill(0)).fails(&[STACK, "hole"]);
    inspect_changed(|file| file.metadata["general.architecture"] = json!("llama"))
        .refuses(&["q.gguf", "\"llama\""]);
    inspect_changed(|file| drop(file.metadata.remove("deepseek2.embedding_length")))
        .refuses(&["`deepseek2.embedding_length` is missing"]);
}
