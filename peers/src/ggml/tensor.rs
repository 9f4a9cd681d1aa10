//! ggml's operators. Each only adds a node to the graph.

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::graph::Graph;

/// A node of a graph. `raw` is valid for as long as the graph is.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    pub(super) graph: &'a Graph,
    pub(super) raw: *mut sys::ggml_tensor,
}

impl Tensor<'_> {
    /// A view of a slice of the last axis.
    pub fn narrowed(self, start: usize, len: usize) -> Result<Self> {
        let sys::ggml_tensor { ne, nb, type_, .. } = self.header();
        ensure!(
            type_ != sys::GGML_TYPE_Q8_0 && start + len <= ne[0] as usize,
            "the slice is not within a row"
        );
        // SAFETY: the view keeps the tensor's strides, and stays within its rows.
        self.graph.add(|context| unsafe {
            sys::ggml_view_4d(
                context,
                self.raw,
                len as i64,
                ne[1],
                ne[2],
                ne[3],
                nb[1],
                nb[2],
                nb[3],
                start * nb[0],
            )
        })
    }

    /// A contiguous copy, with the last two axes exchanged.
    pub fn transposed_copy(self) -> Result<Self> {
        // SAFETY: the operand is live.
        let view = self.graph.add(|context| unsafe { sys::ggml_transpose(context, self.raw) })?;
        // SAFETY: the operand is live.
        self.graph.add(|context| unsafe { sys::ggml_cont(context, view.raw) })
    }

    /// `x · selfᵀ` in float32. `x` is float32, or has the type of `self`.
    pub fn mul_mat(self, x: Self) -> Result<Self> {
        // SAFETY: the operands are live, and ggml asserts that they fit.
        self.graph.add(|context| unsafe { sys::ggml_mul_mat(context, self.raw, x.raw) })
    }

    /// Multiplies each token of `x`, `[tokens, 1, k]`, by the matrix of `self` that `ids` names for it.
    pub fn mul_mat_id(self, x: Self, ids: &[usize]) -> Result<Self> {
        ensure!(ids.iter().all(|&id| id < self.header().ne[2] as usize), "an id names no matrix");
        let ids = self.graph.indices(&Vec::from_iter(ids.iter().map(|&id| id as i32)), &[ids.len(), 1])?;
        // SAFETY: the operands are live, the ids are in range, and ggml asserts that the shapes fit.
        self.graph.add(|context| unsafe { sys::ggml_mul_mat_id(context, self.raw, x.raw, ids.raw) })
    }

    pub fn relu(self) -> Result<Self> {
        // SAFETY: the operand is live.
        self.graph.add(|context| unsafe { sys::ggml_relu(context, self.raw) })
    }

    /// The first half of each row gates the second.
    pub fn swiglu(self, limit: Option<f32>) -> Result<Self> {
        let half = self.header().ne[0] as usize / 2;
        let (gate, up) = (self.narrowed(0, half)?.raw, self.narrowed(half, half)?.raw);
        // SAFETY: the operands are live, and have one shape.
        self.graph.add(|context| unsafe {
            match limit {
                Some(limit) => sys::ggml_swiglu_clamp(context, gate, up, limit),
                None => sys::ggml_swiglu_split(context, gate, up),
            }
        })
    }

    /// The softmax of `self · scale + mask` along the last axis.
    pub fn softmax(self, mask: Option<Self>, scale: f32) -> Result<Self> {
        let mask = mask.map_or(std::ptr::null_mut(), |mask| mask.raw);
        // SAFETY: the operands are live, the mask may be null, and ggml asserts that they fit.
        self.graph.add(|context| unsafe { sys::ggml_soft_max_ext(context, self.raw, mask, scale, 0.0) })
    }

    /// The attention of these queries, `[sequences, 1, rows, width]`. The mask is `[rows, keys]` in fp16.
    pub fn flash_attention(self, k: Self, v: Self, mask: Option<Self>, scale: f32) -> Result<Self> {
        let [queries, keys, values] = [self, k, v].map(|own| own.header());
        let fits = queries.type_ == sys::GGML_TYPE_F32
            && keys.ne[1..] == values.ne[1..]
            && mask.is_none_or(|mask| mask.header().ne[..2] == [keys.ne[1], queries.ne[1]]);
        ensure!(fits, "the operands of attention do not fit each other");
        let mask = mask.map_or(std::ptr::null_mut(), |mask| mask.raw);
        // SAFETY: the operands are live, the mask may be null, and ggml asserts what was not checked above.
        self.graph.add(|context| unsafe {
            sys::ggml_flash_attn_ext(context, self.raw, k.raw, v.raw, mask, scale, 0.0, 0.0)
        })
    }

    /// The indexer's scores for these queries, plus `mask`.
    pub fn lightning_indexer(self, keys: Self, weights: Self, mask: Self) -> Result<Self> {
        // SAFETY: the operands are live, and ggml asserts that they fit.
        self.graph.add(|context| unsafe {
            sys::ggml_lightning_indexer(context, self.raw, keys.raw, weights.raw, mask.raw)
        })
    }

    /// A copy of ggml's description of it.
    pub(super) fn header(self) -> sys::ggml_tensor {
        // SAFETY: the graph keeps the tensor alive.
        unsafe { self.raw.read() }
    }
}
