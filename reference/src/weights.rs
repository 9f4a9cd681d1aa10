//! How the reference reaches weights: by name, and matrices only through [`Linear`].

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Error, Result, Tensor};

use crate::{Linear, Probe};

/// A model's weights, under the names of [`crate::weight_specs`].
pub trait Weights: Sync {
    /// A weight that is small enough to expand to float64.
    fn tensor(&self, name: &str) -> Result<Tensor>;

    /// A matrix.
    fn linear(&self, name: &str) -> Result<Arc<dyn Linear + '_>> {
        Ok(Arc::new(self.tensor(name)?))
    }
}

impl Weights for BTreeMap<String, Tensor> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.get(name).cloned().ok_or_else(|| Error::Msg(format!("the model has no weight `{name}`")))
    }
}

/// A block's probe together with its weights, which share its name.
#[derive(Clone)]
pub struct Scope<'a> {
    probe: Probe<'a>,
    weights: &'a dyn Weights,
}

impl<'a> Scope<'a> {
    /// The scope of a whole model.
    pub fn new(weights: &'a dyn Weights, probe: &Probe<'a>) -> Self {
        Self { probe: probe.clone(), weights }
    }

    /// The scope of a part of this block.
    pub fn enter(&self, part: impl std::fmt::Display) -> Self {
        Self { probe: self.probe.enter(part), ..*self }
    }

    /// The scope of the main layer `index`, from anywhere in the model.
    pub fn of_layer(&self, index: usize) -> Self {
        Self { probe: self.probe.root().enter(format_args!("layers.{index}")), ..*self }
    }

    /// The same block, with its values marked [`crate::Point::wide`].
    pub fn wide(&self) -> Self {
        Self { probe: self.probe.wide(), ..*self }
    }

    /// This block's small weight called `leaf`.
    pub fn weight(&self, leaf: &str) -> Result<Tensor> {
        self.weights.tensor(&self.name(leaf))
    }

    /// This block's matrix called `leaf`.
    pub fn matrix(&self, leaf: &str) -> Result<Arc<dyn Linear + 'a>> {
        self.weights.linear(&self.name(leaf))
    }

    /// `W x`, for the matrix called `leaf`.
    pub fn linear(&self, leaf: &str, x: &Tensor) -> Result<Tensor> {
        self.project(leaf, &*self.matrix(leaf)?, x)
    }

    /// `W x`, plus the matrix's bias if `biased`.
    pub fn affine(&self, leaf: &str, x: &Tensor, biased: bool) -> Result<Tensor> {
        let y = self.linear(leaf, x)?;
        if biased {
            self.add(&format!("{leaf}.biased"), &y, &self.weight(&format!("{leaf}.bias"))?)
        } else {
            Ok(y)
        }
    }

    /// Row `id` of the table called `leaf`, for each id.
    pub fn look_up(&self, leaf: &str, ids: &[usize]) -> Result<Tensor> {
        let table = self.matrix(leaf)?;
        Tensor::cat(&ids.iter().map(|&id| table.rows(id..id + 1)).collect::<Result<Vec<_>>>()?, 0)
    }
}

impl<'a> Deref for Scope<'a> {
    type Target = Probe<'a>;

    fn deref(&self) -> &Probe<'a> {
        &self.probe
    }
}
