//! A checkpoint's weights, as the reference asks for them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use dsconform_reference::blocks::ngram_hash::TOKEN_CLASSES;
use dsconform_reference::math::tensor;
use dsconform_reference::stage::has_ending;
use dsconform_reference::{Linear, Tensor, Weights};
use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::formats::{Calibrated, WeightFormat};
use crate::hexadecimal::hexadecimal;
use crate::layout::Layout;

/// Weights that are read from their files when they are used.
pub struct CheckpointWeights(pub(crate) Result<Layout>);

/// A calibrated scale of a matrix's input.
pub struct InputScale {
    /// The factor of the codes in FP8, or of the block scales in NVFP4.
    pub value: f64,
    /// What the input becomes.
    pub format: Calibrated,
    /// The file and the tensor, for a message.
    pub source: String,
}

impl CheckpointWeights {
    pub(crate) fn layout(&self) -> Result<&Layout> {
        self.0.as_ref().map_err(Clone::clone)
    }

    /// How the reference's weight `name` is stored. Reads headers only.
    pub fn format_of(&self, name: &str) -> Result<WeightFormat> {
        Ok(self.layout()?.named(name)?.format())
    }

    /// The format of each tensor that it is put together from.
    pub fn formats_of(&self, name: &str) -> Result<Vec<WeightFormat>> {
        Ok(self.layout()?.named(name)?.pieces.iter().map(|piece| piece.format).collect())
    }

    /// Whether the checkpoint lists the reference's weight `name`. MTP modules are often left out.
    pub fn contains(&self, name: &str) -> bool {
        self.layout().is_ok_and(|layout| layout.spec(name).is_some_and(|spec| layout.has(spec)))
    }

    /// A hash of the weights whose reference names start with `prefix`, from their shapes, formats and a sample of
    /// their bytes. Names, shards and stacking do not change it. It tells checkpoints apart, but is no integrity check.
    pub fn fingerprint(&self, prefix: &str) -> Result<String> {
        let layout = self.layout()?;
        let mut hash = Sha256::new();
        for spec in layout.specs.iter().filter(|spec| spec.name.starts_with(prefix)) {
            if spec.name.starts_with("mtp.") && !layout.has(spec) {
                continue;
            }
            for piece in layout.weight(spec)?.pieces {
                hash.update(format!("{} {:?} {}\n", spec.name, spec.shape, piece.format));
                let matrix = piece.matrix()?;
                matrix
                    .decoder
                    .stored()
                    .into_iter()
                    .flat_map(|(runs, _)| runs)
                    .for_each(|bytes| sample(&mut hash, bytes));
            }
        }
        Ok(hexadecimal(&hash.finalize()[..16]))
    }

    /// A hash of Engram's token classes, which are part of the model but of no tensor.
    pub fn token_class_fingerprint(&self) -> Result<Option<String>> {
        let bytes = |classes: &[usize]| {
            Vec::from_iter(classes.iter().flat_map(|&class| (class as u32).to_le_bytes()))
        };
        Ok(self.layout()?.token_classes()?.map(|classes| hexadecimal(&Sha256::digest(bytes(classes))[..16])))
    }

    /// A hash of each shard that is on this machine, one of the list of `tensors`, and the hub's `commit`. Two copies of
    /// a checkpoint agree in every key that both have, wherever they are stored. The folder `cache` keeps the hashes.
    pub fn file_fingerprints(&self, cache: &Path) -> Result<BTreeMap<String, String>> {
        Ok(self.layout()?.store.fingerprints(cache))
    }

    /// Whether the checkpoint says that its quantiser moved scales between neighbouring weights, as AWQ does.
    pub fn has_moved_scales(&self) -> bool {
        self.layout().is_ok_and(|layout| layout.declared.moves_scales)
    }

    /// The scale under which engines quantise the input of the matrix `name`, if it is a calibrated one.
    pub fn input_scale(&self, name: &str) -> Result<Option<InputScale>> {
        let weight = self.layout()?.named(name)?;
        let weight = weight.coarsest();
        let Some((tensor, format)) = weight.input_scale.zip(weight.format.kind().calibrated()) else {
            return Ok(None);
        };
        let value = weight.own_element(tensor)?;
        Ok(Some(InputScale {
            // compressed-tensors stores a divisor, as it does for the weights.
            value: if tensor.name.ends_with("input_global_scale") { value.recip() } else { value },
            format,
            source: format!("{}: tensor `{}`", tensor.shard.describe(), tensor.name),
        }))
    }
}

/// Hashes all of a norm or a grid of FP8 scales, and the start, middle and end of anything larger.
fn sample(hash: &mut Sha256, bytes: &[u8]) {
    const WHOLE: usize = 64 << 10;
    const WINDOW: usize = 1 << 10;
    match bytes.len() {
        ..=WHOLE => hash.update(bytes),
        length => {
            [0, length / 2, length - WINDOW].iter().for_each(|&start| hash.update(&bytes[start..][..WINDOW]))
        }
    }
}

impl Weights for CheckpointWeights {
    fn tensor(&self, name: &str) -> dsconform_reference::Result<Tensor> {
        if has_ending(name, TOKEN_CLASSES)
            && let Some(classes) = self.layout()?.token_classes()?
        {
            return tensor(classes.iter().map(|&class| class as f64).collect(), classes.len());
        }
        let weight = self.layout()?.named(name)?;
        let matrix = weight.matrix()?;
        matrix.rows(0..matrix.rows)?.reshape(weight.spec.shape.as_slice())
    }

    fn linear(&self, name: &str) -> dsconform_reference::Result<Arc<dyn Linear + '_>> {
        Ok(Arc::new(self.layout()?.named(name)?.matrix()?))
    }
}
