//! Owns a graph's tensors, and fills its inputs.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use dsconform_tensor::DType;
use llama_cpp_sys_2 as sys;

use super::owned::Owned;
use super::tensor::Tensor;
use crate::{Form, Storage};

/// The type of a tensor's elements.
#[derive(Clone, Copy)]
pub(crate) struct Type(sys::ggml_type);

impl Type {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);

    /// The type of the largest tensor in `form`.
    pub fn of(form: Form) -> Self {
        match (form.storage, form.dtype) {
            (Storage::Q8_0, _) => Self(sys::GGML_TYPE_Q8_0),
            (_, DType::BF16) => Self(sys::GGML_TYPE_BF16),
            (_, DType::F16) => Self::F16,
            _ => Self::F32,
        }
    }
}

#[derive(Default)]
pub(crate) struct Graph {
    /// One for each tensor, since a context cannot grow.
    contexts: RefCell<Vec<Owned<sys::ggml_context>>>,
    /// The data of the inputs and the outputs.
    buffers: RefCell<Vec<Owned<sys::ggml_backend_buffer>>>,
}

impl Graph {
    /// A tensor that holds `values`, converted to `stored`.
    pub fn input(&self, values: &[f32], shape: &[usize], stored: Type) -> Result<Tensor<'_>> {
        let tensor = self.allocated(shape, values.len(), stored.0)?;
        let width = tensor.header().ne[0];
        // SAFETY: `allocated` made room for `values`, in rows of whole blocks. No `Type` needs an importance matrix.
        unsafe {
            let (data, rows) = (tensor.header().data, values.len() as i64 / width);
            sys::ggml_quantize_chunk(stored.0, values.as_ptr(), data, 0, rows, width, std::ptr::null());
        }
        Ok(tensor)
    }

    pub(super) fn indices(&self, values: &[i32], shape: &[usize]) -> Result<Tensor<'_>> {
        let tensor = self.allocated(shape, values.len(), sys::GGML_TYPE_I32)?;
        // SAFETY: `allocated` made room for `values`, in an aligned buffer of its own.
        unsafe { tensor.header().data.cast::<i32>().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(tensor)
    }

    /// Adds the one tensor that `create` makes in the context that it is given.
    pub(super) fn add(
        &self,
        create: impl FnOnce(*mut sys::ggml_context) -> *mut sys::ggml_tensor,
    ) -> Result<Tensor<'_>> {
        // SAFETY: it returns a constant.
        let context = Owned::context(unsafe { sys::ggml_tensor_overhead() })?;
        let raw = create(context.raw());
        self.contexts.borrow_mut().push(context);
        Ok(Tensor { graph: self, raw })
    }

    /// Gives `tensor` a buffer of its own. It must have none yet, and not be a view.
    pub(super) fn place(&self, tensor: Tensor) -> Result<()> {
        // SAFETY: the buffer has the tensor's size, and lives as long as it does.
        let status = unsafe {
            let buffer = Owned::buffer(sys::ggml_nbytes(tensor.raw))?;
            let raw = buffer.raw();
            self.buffers.borrow_mut().push(buffer);
            sys::ggml_backend_tensor_alloc(raw, tensor.raw, sys::ggml_backend_buffer_get_base(raw))
        };
        ensure!(status == sys::GGML_STATUS_SUCCESS, "ggml could not place a tensor: status {status}");
        Ok(())
    }

    pub(super) fn tensor_count(&self) -> usize {
        self.contexts.borrow().len()
    }

    /// A tensor with room for `count` elements.
    fn allocated(&self, shape: &[usize], count: usize, stored: sys::ggml_type) -> Result<Tensor<'_>> {
        let is_valid =
            (1..=4).contains(&shape.len()) && count > 0 && count == shape.iter().product::<usize>();
        ensure!(is_valid, "ggml cannot hold {count} values as {shape:?}");
        let ne = Vec::from_iter(shape.iter().rev().map(|&extent| extent as i64));
        // SAFETY: it looks a valid type up in a table.
        let block = unsafe { sys::ggml_blck_size(stored) };
        ensure!(ne[0] % block == 0, "a row of {} is not made of blocks of {block}", ne[0]);
        // SAFETY: ggml reads `ne.len()` extents.
        let tensor = self
            .add(|context| unsafe { sys::ggml_new_tensor(context, stored, ne.len() as i32, ne.as_ptr()) })?;
        self.place(tensor)?;
        Ok(tensor)
    }
}
