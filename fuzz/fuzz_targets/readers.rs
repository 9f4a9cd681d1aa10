//! Feeds the reader that `READER` names. See `docs/serving.md`.
#![no_main]

use std::io::{Cursor, Write};
use std::sync::LazyLock;

use dsconform_golden::{Format, Vocabulary, responses_trace};
use zip::write::SimpleFileOptions;

static READER: LazyLock<String> = LazyLock::new(|| std::env::var("READER").expect("READER names the reader"));

struct Lengths;

impl Vocabulary for Lengths {
    fn encode(&self, text: &str) -> Result<Vec<usize>, String> {
        Ok(text.split(' ').map(str::len).collect())
    }

    fn id_of(&self, text: &str) -> Result<Option<usize>, String> {
        Ok(text.len().checked_sub(1))
    }
}

/// Every tensor that is found must be readable.
fn read(format: Format, bytes: &[u8]) {
    let mut file = Cursor::new(bytes);
    for (_, location) in
        format.index(&mut file).map(|contents| contents.tensors).unwrap_or_default().iter().take(4)
    {
        location.read(&mut file).expect("it lies within the file");
    }
}

/// A checksum would keep almost every mutant of a whole archive from the pickle's reader.
fn archive_of(pickle: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[1; 4096]), ("a/data/1", &[2; 64])] {
        archive.start_file(name, SimpleFileOptions::default())?;
        archive.write_all(bytes)?;
    }
    Ok(archive.finish()?.into_inner())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match READER.as_str() {
    "npy" => read(Format::Npy, bytes),
    "safetensors" => read(Format::Safetensors, bytes),
    "torch" => read(Format::Torch, bytes),
    "pickle" => read(Format::Torch, &archive_of(bytes).expect("it is written to memory")),
    "responses" => drop(responses_trace(&String::from_utf8_lossy(bytes), &Lengths)),
    other => panic!("there is no reader `{other}`"),
});
