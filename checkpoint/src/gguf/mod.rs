//! llama.cpp's container. A model is one file, or a numbered series whose first file has the settings.

mod header;
mod names;
mod tokenizer;

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read};

use dsconform_reference::ModelSettings;

use crate::error::{CheckpointError, Result};
use crate::names::Part;
use crate::store::{Container, Conventions, Folder, Header, Listing, Metadata, series};
pub use header::GgufError;
pub(crate) use header::{PLAIN_TYPES, USUAL_ALIGNMENT, parse};
use names::tensor_name;
pub(crate) use tokenizer::{bos_token, tokenizer};

/// The first read of a header. Each further one is as large as all before it.
const FIRST_READ_BYTES: u64 = 64 << 10;

pub(crate) struct Gguf;

impl Gguf {
    /// The first file of each model in `folder`. An image encoder and an importance matrix are in this container too.
    pub fn models(&self, folder: &Folder) -> BTreeSet<String> {
        let is_model = |file: &String| {
            self.holds_weights(file)
                && !["mmproj", "imatrix"].iter().any(|word| file.to_lowercase().contains(word))
        };
        let first = |file: String| series(&file).map_or(file, |mut files| files.swap_remove(0));
        folder.list().into_iter().filter(is_model).map(first).collect()
    }
}

impl Container for Gguf {
    fn holds_weights(&self, file: &str) -> bool {
        file.to_lowercase().ends_with(".gguf")
    }

    fn list(&self, folder: &Folder, chosen: Option<&str>) -> Result<Listing> {
        let models = chosen.map_or_else(|| Vec::from_iter(self.models(folder)), |file| vec![file.to_owned()]);
        match &models[..] {
            [file] => Ok(Listing::Loose(series(file).unwrap_or(models))),
            _ => Err(folder.unusable(
                "",
                format_args!("there are several GGUF models, so name one of {}", models.join(", ")),
            )),
        }
    }

    fn read_header(&self, folder: &Folder, file: &str) -> Result<Header> {
        let in_file = |error| match error {
            GgufError::Malformed(_) => folder.defect(file, error),
            GgufError::Unsupported(_) => folder.unusable(file, error),
            GgufError::Io(error) => {
                error.downcast::<CheckpointError>().unwrap_or_else(|error| folder.unreadable(file, error))
            }
        };
        let (start, file_bytes) = folder.read_range(file, 0..FIRST_READ_BYTES)?;
        let reader = Ranges { folder, file, end: start.len() as u64, buffer: Cursor::new(start) };
        let parsed = parse(reader, file_bytes).map_err(in_file)?;
        let entries = match misplacement(file, &parsed.metadata) {
            Some(cause) => Err(folder.defect(file, cause)),
            None => parsed.entries.map_err(in_file),
        };
        Ok(Header { metadata: parsed.metadata, entries })
    }

    fn parse_name(&self, stored: &str, main_layers: usize) -> (String, Part) {
        names::parse(stored, main_layers)
    }

    fn usual_name(&self, settings: &ModelSettings, name: &str) -> String {
        tensor_name(name, settings.layers.len())
    }

    fn conventions(&self) -> Conventions {
        Conventions { is_self_contained: true, drops_unit_axes: true, pairs_rotary_rows: true }
    }
}

/// llama.cpp finds the splits by their names, and refuses one whose header gives it another place.
fn misplacement(file: &str, metadata: &Metadata) -> Option<String> {
    let stated = |key: &str| metadata.get(key).and_then(|value| value.as_u64()).unwrap_or(0);
    let (index, count) = (stated("split.no"), stated("split.count").max(1));
    let files = series(file).unwrap_or(vec![file.to_owned()]);
    let is_placed = files.len() as u64 == count && files.get(index as usize).is_some_and(|own| own == file);
    let number = index.saturating_add(1);
    (!is_placed).then(|| {
        format!("its header says that it is split {number} of {count}, but its name does not; a split's name ends in `-{number:05}-of-{count:05}.gguf`")
    })
}

/// A file as one stream of ranged reads.
struct Ranges<'a> {
    folder: &'a Folder,
    file: &'a str,
    buffer: Cursor<Vec<u8>>,
    /// The offset that follows the buffer.
    end: u64,
}

impl Read for Ranges<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.buffer.position() == self.buffer.get_ref().len() as u64 {
            let (bytes, _) =
                self.folder.read_range(self.file, self.end..2 * self.end).map_err(io::Error::other)?;
            self.end += bytes.len() as u64;
            self.buffer = Cursor::new(bytes);
        }
        self.buffer.read(out)
    }
}
