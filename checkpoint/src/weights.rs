//! A checkpoint's weights, as the reference asks for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsconform_reference::{Linear, Tensor, Weights};
use sha2::{Digest, Sha256};

use crate::WeightFormat;
use crate::error::Result;
use crate::hexadecimal::hexadecimal;
use crate::layout::Layout;
use crate::store::sampled_bytes;

/// Weights that are read from their files when they are used.
pub struct CheckpointWeights(pub(crate) Result<Layout>);

impl CheckpointWeights {
    pub(crate) fn layout(&self) -> Result<&Layout> {
        self.0.as_ref().map_err(Clone::clone)
    }

    /// How the reference's weight `name` is stored. Reads headers only.
    pub fn format_of(&self, name: &str) -> Result<WeightFormat> {
        Ok(self.layout()?.named(name)?.format)
    }

    /// Whether the checkpoint lists the reference's weight `name`. MTP modules are often left out.
    pub fn contains(&self, name: &str) -> bool {
        self.layout().is_ok_and(|layout| layout.spec(name).is_some_and(|spec| layout.place(spec).is_some()))
    }

    /// A hash of the weights whose reference names start with `prefix`, from their shapes, formats and a sample of
    /// their bytes. Names, shards and stacking do not change it. It tells checkpoints apart, but is no integrity check.
    pub fn fingerprint(&self, prefix: &str) -> Result<String> {
        let layout = self.layout()?;
        let mut hash = Sha256::new();
        for spec in layout.specs.iter().filter(|spec| spec.name.starts_with(prefix)) {
            if spec.name.starts_with("mtp.") && layout.place(spec).is_none() {
                continue;
            }
            let matrix = layout.weight(spec)?.matrix()?;
            hash.update(format!("{} {:?} {}\n", spec.name, spec.shape, matrix.format));
            sample(&mut hash, &matrix.codes);
            if let Some(scales) = &matrix.scales {
                sample(&mut hash, &scales.bytes);
                hash.update(scales.factor.to_le_bytes());
            }
        }
        Ok(hexadecimal(&hash.finalize()[..16]))
    }

    /// A hash of each shard that is on this machine, from a sample of each of its tensors; one of the list of `tensors`;
    /// and the hub's `commit`. Two copies of a checkpoint agree in every key that both have, wherever they are stored.
    pub fn file_fingerprints(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.layout()?.store.fingerprints())
    }
}

fn sample(hash: &mut Sha256, bytes: &[u8]) {
    sampled_bytes(bytes.len()).into_iter().for_each(|range| hash.update(&bytes[range]));
}

impl Weights for CheckpointWeights {
    fn tensor(&self, name: &str) -> dsconform_reference::Result<Tensor> {
        let weight = self.layout()?.named(name)?;
        let matrix = weight.matrix()?;
        matrix.rows(0..matrix.rows)?.reshape(weight.spec.shape.as_slice())
    }

    fn linear(&self, name: &str) -> dsconform_reference::Result<Arc<dyn Linear + '_>> {
        Ok(Arc::new(self.layout()?.named(name)?.matrix()?))
    }
}
