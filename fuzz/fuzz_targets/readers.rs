//! Feeds the reader that `READER` names. See `docs/serving.md`.
#![no_main]

use std::io::{Cursor, Write};
use std::sync::LazyLock;

use dsconform_checkpoint::{Checkpoint, Depth};
use dsconform_golden::{Format, Vocabulary, perplexity_trace, responses_trace};
use zip::write::SimpleFileOptions;

static READER: LazyLock<String> = LazyLock::new(|| std::env::var("READER").expect("READER names the reader"));

struct Lengths;

impl Vocabulary for Lengths {
    fn encode(&self, text: &str) -> Result<Vec<usize>, String> {
        Ok(text.split(' ').map(str::len).collect())
    }

    fn start_token(&self) -> Result<Option<usize>, String> {
        Ok(Some(0))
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

/// The header, the settings and every tensor of a model. The fuzzer changes only the start of a sample, and the rest is
/// added as zeros, or nearly every change would be one of a value.
fn inspect_gguf(bytes: &[u8]) -> std::io::Result<()> {
    const SAMPLE_BYTES: u64 = 1 << 20;
    let path = std::env::temp_dir().join(format!("fuzzed-{}.gguf", std::process::id()));
    let mut file = std::fs::File::create(&path)?;
    file.write_all(bytes)?;
    if bytes.len().is_multiple_of(2) {
        file.set_len(SAMPLE_BYTES)?;
    }
    if let Ok(checkpoint) = Checkpoint::open(&path.to_string_lossy()) {
        drop(checkpoint.inspect(Depth::Values, &|_, _| {}));
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match READER.as_str() {
    "npy" => read(Format::Npy, bytes),
    "safetensors" => read(Format::Safetensors, bytes),
    "torch" => read(Format::Torch, bytes),
    "pickle" => read(Format::Torch, &archive_of(bytes).expect("it is written to memory")),
    "responses" => drop(responses_trace(&String::from_utf8_lossy(bytes), &Lengths)),
    "gguf" => inspect_gguf(bytes).expect("the file can be written"),
    "perplexity" => drop(perplexity_trace(&mut &bytes[..], bytes.len() as u64, &Lengths)),
    other => panic!("there is no reader `{other}`"),
});
