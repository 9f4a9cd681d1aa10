//! Runs the commands of the README and of `docs/`, a page at a time, beside a small model.
//!
//! A comment ahead of a block says what to do with it: `file: NAME` writes it, `printed` finds its lines in the last
//! command's output, and `not run: WHY` leaves it out. A command must exit 0, unless its own comment says `exits 1`.
#![cfg(unix)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsconform_checkpoint::presets::small_keys;
use dsconform_checkpoint::writer::{WriteOptions, write};
use dsconform_checkpoint::{Recipe, SeededWeights, WeightFormat, parse_config};
use dsconform_reference::Family;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};
use serde_json::json;
use tempfile::TempDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|page| page.unwrap().path());
    [Path::new(ROOT).join("README.md")].into_iter().chain(docs).collect()
}

/// Gives what `script` printed, if it exits with `code`.
fn run(folder: &Path, script: &str, code: i32) -> String {
    let programs = Path::new(env!("CARGO_BIN_EXE_dsconform")).with_file_name("");
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).current_dir(folder).env("PATH", path).env_remove("CARGO_TARGET_DIR");
    let output = bash.env("HF_HUB_OFFLINE", "1").output().unwrap();
    let [printed, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(output.status.code(), Some(code), "{script}\n{printed}\n{errors}");
    printed
}

/// `model`, with a tokenizer of single letters, and `model-fp8`.
fn models() -> TempDir {
    let folder = TempDir::new().unwrap();
    // torch multiplies groups only if their rows are multiples of 16 bytes.
    let mut keys = small_keys(Family::V3, json!({"hidden_size": 64, "moe_intermediate_size": 32}));
    keys.as_object_mut().unwrap().retain(|key, _| !key.starts_with("index_"));
    let config = keys.to_string();
    let weights = SeededWeights::new(&parse_config(&config).unwrap(), &Recipe::exposing(1)).unwrap();
    let fp8 = WriteOptions { format: WeightFormat::fp8([128; 2], false), ..Default::default() };
    for (name, options) in [("model", WriteOptions::default()), ("model-fp8", fp8)] {
        fs::create_dir(folder.path().join(name)).unwrap();
        write(&folder.path().join(name), &config, &weights, &options).unwrap();
    }
    let letters =
        serde_json::Map::from_iter(('a'..='z').zip(0..).map(|(letter, id)| (letter.into(), json!(id))));
    let tokenizer = json!({"version": "1.0", "added_tokens": [],
        "model": {"type": "BPE", "vocab": letters, "merges": [], "unk_token": "z"}});
    fs::write(folder.path().join("model/tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

/// Each fenced block, as the comment ahead of it, its language and its text.
fn blocks(page: &str) -> Vec<[String; 3]> {
    let mut blocks = Vec::new();
    let mut comment = String::new();
    let mut events = Parser::new(page);
    while let Some(event) = events.next() {
        match event {
            Event::Html(html) => comment = html.trim().trim_matches(['<', '!', '-', '>', ' ']).to_owned(),
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                let texts = events
                    .by_ref()
                    .map_while(|event| if let Event::Text(text) = event { Some(text) } else { None });
                let text = texts.map(|text| text.to_string()).collect();
                blocks.push([std::mem::take(&mut comment), language.to_string(), text]);
            }
            _ => {}
        }
    }
    blocks
}

#[test]
#[ignore = "needs a Python with the package, torch, transformers and pytest"]
fn the_commands_of_the_manual_run() {
    let original = models();
    let mut commands = 0;
    let capture =
        "dsconform-capture model --engine transformers -o own && dsconform import own -o engine.safetensors";
    run(original.path(), capture, 0);
    for page in pages() {
        let folder = TempDir::new().unwrap();
        let mut printed = String::new();
        run(folder.path(), &format!("cp -r '{}'/* .", original.path().display()), 0);
        for [comment, language, text] in blocks(&fs::read_to_string(&page).unwrap()) {
            if let Some(name) = comment.strip_prefix("file: ") {
                fs::write(folder.path().join(name), text).unwrap();
            } else if comment == "printed" {
                assert!(text.lines().all(|line| printed.contains(line)), "{text}\nis not in\n{printed}");
            } else if language == "sh" && !comment.starts_with("not run: ") {
                for line in text.lines() {
                    printed = run(folder.path(), line, line.contains("# exits 1").into());
                    commands += 1;
                }
            }
        }
    }
    assert!(commands > 30, "{commands}");
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|character: char| !(character.is_alphanumeric() || "-_".contains(character)), "")
    };
    for page in pages() {
        for event in Parser::new(&fs::read_to_string(&page).unwrap()) {
            let Event::Start(Tag::Link { dest_url: link, .. }) = event else { continue };
            let (file, section) = link.split_once('#').unwrap_or((&link, ""));
            if !link.starts_with("https:") {
                let target = fs::read_to_string(if file.is_empty() {
                    page.clone()
                } else {
                    page.with_file_name(file)
                });
                let has_section =
                    |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == section);
                assert!(
                    target.is_ok_and(|text| section.is_empty() || has_section(text)),
                    "{}: {link}",
                    page.display()
                );
            }
        }
    }
}
