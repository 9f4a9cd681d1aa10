//! The hook through which every named intermediate passes.
//!
//! The reference passes each value to one hook and continues with what comes back. Recording a trace, following an
//! engine's own values, adding rounding noise and injecting a fault are all hooks; the blocks know none of them.

use candle_core::{D, Result, Tensor};

use crate::{Linear, math};

/// How a value was computed, which decides the error that float32 arithmetic would give it.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// No arithmetic: a copy, a mask, or another name for an earlier value.
    Given,
    /// One or two multiplications or divisions per element.
    Arithmetic,
    /// An exponential, root, power or fast division, which hardware approximates to a relative error.
    Function,
    /// A sine, cosine or logarithm, which hardware approximates to an absolute error.
    FlatFunction,
    /// The elementwise sum of these terms.
    Sum(&'a [&'a Tensor]),
    /// The sum of `terms` along their last axis.
    Total(&'a Tensor),
    /// The log-sum-exp of `terms` along their last axis, as merging them two at a time gives it.
    LogTotal(&'a Tensor),
    /// The softmax of these logits along their last axis.
    Softmax(&'a Tensor),
    /// A value that each step of an iteration computes again. Once the iteration has converged, its roundings go the
    /// same way in every step.
    Recurring {
        /// A name that is the same in every step.
        role: &'a str,
        /// The number of roundings in one step.
        roundings: usize,
    },
    /// The left operand of a GEMM, just before it is used.
    Operand,
    /// The output of a GEMM with this K.
    Product(usize),
    /// This tensor, quantised and dequantised.
    Quantized(&'a Tensor),
    /// The same, for a value that a trace may hold. Any result within `reach` of `input` is as right as this one.
    Rounded {
        /// The value before the rounding.
        input: &'a Tensor,
        /// The most that the rounding can move each element.
        reach: &'a Tensor,
    },
    /// The result of a coarse rounding. Where float32 error can tip the rounding, this tensor has the other result,
    /// which is equally right. Elsewhere the two are equal.
    Either(&'a Tensor),
}

/// The first step of a grouped top-k selection.
#[derive(Clone, Copy)]
pub struct GroupSelection<'a> {
    /// `[rows, groups]`: the group scores.
    pub group_scores: &'a Tensor,
    /// How many groups are kept.
    pub kept: usize,
}

/// The indices that each row of a top-k selects.
pub type Chosen = Vec<Vec<usize>>;

/// A probed top-k selection.
#[derive(Clone, Copy)]
pub struct TopK<'a> {
    /// The dotted name, such as `layers.3.router.ids`.
    pub name: &'a str,
    /// `[rows, options]`: the scores, before any group is rejected.
    pub ranking: &'a Tensor,
    /// The groups, if the selection is grouped.
    pub groups: Option<GroupSelection<'a>>,
}

/// A probed point of the computation.
#[derive(Clone, Copy)]
pub struct Point<'a> {
    /// The dotted name, such as `layers.3.attn.latent`.
    pub name: &'a str,
    /// How the value was computed.
    pub origin: Origin<'a>,
    /// Whether DeepSeek's code keeps the value in float32 whatever the model's type.
    pub wide: bool,
}

/// Sees, and may replace, each value and each top-k selection.
pub trait Hook {
    /// Returns the value to continue with.
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor>;

    /// Returns the indices to continue with.
    fn choice(&self, _top_k: TopK<'_>, chosen: Chosen) -> Result<Chosen> {
        Ok(chosen)
    }
}

/// A hook, if there is one, and the name of the block being computed.
#[derive(Clone, Default)]
pub struct Probe<'a> {
    hook: Option<&'a dyn Hook>,
    prefix: String,
    wide: bool,
}

impl<'a> Probe<'a> {
    /// A probe that shows everything to `hook`. The default probe changes nothing.
    pub fn new(hook: &'a dyn Hook) -> Self {
        Self { hook: Some(hook), ..Self::default() }
    }

    /// The probe of a part of this block.
    pub fn enter(&self, part: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{part}.", self.prefix), ..*self }
    }

    /// The probe of the whole model.
    pub fn root(&self) -> Self {
        Self { hook: self.hook, ..Self::default() }
    }

    /// The same block, with its values marked [`Point::wide`].
    pub fn wide(&self) -> Self {
        Self { wide: true, ..self.clone() }
    }

    /// The full name of `leaf` in this block.
    pub fn name(&self, leaf: &str) -> String {
        format!("{}{leaf}", self.prefix)
    }

    /// Shows `value` to the hook.
    pub fn visit(&self, leaf: &str, origin: Origin<'_>, value: Tensor) -> Result<Tensor> {
        match self.hook {
            Some(hook) => hook.value(Point { name: &self.name(leaf), origin, wide: self.wide }, value),
            None => Ok(value),
        }
    }

    /// Names a value that took no arithmetic.
    pub fn given(&self, leaf: &str, value: Tensor) -> Result<Tensor> {
        self.visit(leaf, Origin::Given, value)
    }

    /// Names an elementwise product or quotient.
    pub fn value(&self, leaf: &str, value: Tensor) -> Result<Tensor> {
        self.visit(leaf, Origin::Arithmetic, value)
    }

    /// Applies an exponential, root or power to each element. Hardware scales the argument first, as by `log2(e)`.
    pub fn function(&self, leaf: &str, x: &Tensor, function: impl Fn(f64) -> f64) -> Result<Tensor> {
        let x = self.wide().value(&format!("{leaf}.argument"), x.clone())?;
        self.visit(leaf, Origin::Function, math::map(&x, function)?)
    }

    /// `a + b`, with `b` broadcast to `a`.
    pub fn add(&self, leaf: &str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let b = b.broadcast_as(a.shape())?;
        self.visit(leaf, Origin::Sum(&[a, &b]), (a + &b)?)
    }

    /// Sums the last axis, keeping it with extent 1.
    pub fn total(&self, leaf: &str, terms: &Tensor) -> Result<Tensor> {
        self.visit(leaf, Origin::Total(terms), terms.contiguous()?.sum_keepdim(D::Minus1)?)
    }

    /// The matmul of two activations.
    pub fn product(&self, leaf: &str, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let left = self.visit(&format!("{leaf}.input"), Origin::Operand, left.contiguous()?)?;
        self.visit(leaf, Origin::Product(left.dim(D::Minus1)?), left.matmul(right)?)
    }

    /// `W x` for each row `x` of `[rows, in]`.
    pub fn project(&self, leaf: &str, weight: &dyn Linear, x: &Tensor) -> Result<Tensor> {
        let x = self.visit(&format!("{leaf}.input"), Origin::Operand, x.contiguous()?)?;
        self.visit(leaf, Origin::Product(x.dim(D::Minus1)?), weight.apply(&x)?)
    }

    /// Shows a top-k selection to the hook.
    pub fn choose(
        &self,
        leaf: &str,
        ranking: &Tensor,
        groups: Option<GroupSelection<'_>>,
        chosen: Chosen,
    ) -> Result<Chosen> {
        match self.hook {
            Some(hook) => hook.choice(TopK { name: &self.name(leaf), ranking, groups }, chosen),
            None => Ok(chosen),
        }
    }
}
