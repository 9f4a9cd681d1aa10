//! The state of a validation between two layers, saved so that an interrupted run goes on from there.

use std::path::Path;

use anyhow::{Context, Result};
use dsconform_reference::Tensor;
use dsconform_reference::math::{narrow, values, widen};
use dsconform_tensor::{DType, TensorFile};

use crate::free_run::FreeRun;
use crate::steps::Activations;
use crate::walk::Walk;

/// Stores `tensor` as `name`.
pub(crate) fn put(file: &mut TensorFile, name: &str, dtype: DType, tensor: &Tensor) -> Result<()> {
    let values = values(tensor)?;
    file.tensors.insert(
        name.to_owned(),
        dsconform_tensor::Tensor::from_fn(dtype, tensor.dims(), |index| values[index]),
    );
    Ok(())
}

impl Activations {
    pub(crate) fn store(&self, file: &mut TensorFile, name: &str) -> Result<()> {
        file.metadata.insert(name.to_owned(), serde_json::to_string(&self.selection)?);
        for (layer, input) in &self.inputs {
            put(file, &format!("{name}.input.{layer}"), DType::F64, input)?;
        }
        put(file, name, DType::F64, &self.stream)
    }

    pub(crate) fn stored(file: &TensorFile, name: &str) -> Result<Option<Self>> {
        let Some((stream, selection)) = file.tensors.get(name).zip(file.metadata.get(name)) else {
            return Ok(None);
        };
        let prefix = format!("{name}.input.");
        let inputs = file.tensors.iter().filter_map(|(own, input)| Some((own.strip_prefix(&prefix)?, input)));
        Ok(Some(Self {
            stream: widen(stream)?,
            selection: serde_json::from_str(selection)?,
            inputs: inputs
                .map(|(layer, input)| Ok((layer.parse()?, widen(input)?)))
                .collect::<Result<_>>()?,
        }))
    }
}

impl FreeRun {
    fn store(&self, file: &mut TensorFile) -> Result<()> {
        let mut streams = [&self.own].into_iter().chain(&self.steered).enumerate();
        streams.try_for_each(|(index, stream)| stream.store(file, &format!("free.{index}")))
    }

    fn stored(file: &TensorFile) -> Result<Option<Self>> {
        let mut streams =
            (0..).map_while(|index| Activations::stored(file, &format!("free.{index}")).transpose());
        let Some(own) = streams.next().transpose()? else { return Ok(None) };
        Ok(Some(Self { steered: streams.collect::<Result<_>>()?, ..Self::new(&own) }))
    }
}

impl Walk {
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let mut file = TensorFile::default();
        file.metadata.insert("progress".to_owned(), serde_json::to_string(&self.progress)?);
        for (name, flow) in [("flow", Some(&self.flow)), ("span", self.progress.span.start.as_ref())] {
            flow.map(|flow| flow.store(&mut file, name)).transpose()?;
        }
        self.free.as_ref().map(|free| free.store(&mut file)).transpose()?;
        for (index, deviation) in &self.deviations {
            put(&mut file, &format!("deviation.{index}"), DType::F32, deviation)?;
        }
        Ok(file.write(path)?)
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        let file = TensorFile::read(path)?;
        let deviations =
            file.tensors.iter().filter_map(|(name, stored)| Some((name.strip_prefix("deviation.")?, stored)));
        let mut walk = Self {
            progress: serde_json::from_str(file.metadata.get("progress").context("no progress is stored")?)?,
            flow: Activations::stored(&file, "flow")?.context("no stream is stored")?,
            deviations: deviations
                .map(|(pass, stored)| Ok((pass.parse()?, narrow(&widen(stored)?)?)))
                .collect::<Result<_>>()?,
            free: FreeRun::stored(&file)?,
        };
        walk.progress.span.start = Activations::stored(&file, "span")?;
        Ok(walk)
    }
}
