//! A graph with all of its memory, so that computing it allocates nothing.

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::graph::Graph;
use super::owned::Owned;
use super::pool::with_pool;
use super::tensor::Tensor;

pub(crate) struct Program {
    nodes: *mut sys::ggml_cgraph,
    plan: sys::ggml_cplan,
    outputs: Vec<*mut sys::ggml_tensor>,
    has_run: bool,
    /// What the pointers above point into.
    _memory: (Graph, Owned<sys::ggml_context>, Owned<sys::ggml_gallocr>, Owned<sys::ggml_backend_buffer>),
}

impl Program {
    /// Plans to compute the tensors that `build` returns, on as many threads as the SIMD kernels have.
    pub fn new(build: impl FnOnce(&Graph) -> Result<Vec<Tensor<'_>>>) -> Result<Self> {
        let graph = Graph::default();
        let outputs = build(&graph)?;
        let is_dense = |own: sys::ggml_tensor| own.type_ == sys::GGML_TYPE_F32 && own.view_src.is_null();
        ensure!(outputs.iter().all(|own| is_dense(own.header())), "an output is not dense float32");
        // Left to ggml's allocator, outputs would split its free memory, and it aborts at 256 pieces.
        outputs.iter().try_for_each(|&output| graph.place(output))?;
        let outputs = Vec::from_iter(outputs.iter().map(|own| own.raw));
        let size = graph.tensor_count().max(1);
        // SAFETY: the context has room for a list of all the graph's tensors, which are live.
        let (context, nodes) = unsafe {
            let context = Owned::context(sys::ggml_graph_overhead_custom(size, false))?;
            let nodes = sys::ggml_new_graph_custom(context.raw(), size, false);
            for &output in &outputs {
                sys::ggml_set_output(output);
                sys::ggml_build_forward_expand(nodes, output);
            }
            (context, nodes)
        };
        // As in llama.cpp, intermediate tensors reuse each other's memory.
        // SAFETY: the allocator is new, and `nodes` is complete.
        let allocator = unsafe {
            let allocator = Owned::new(
                sys::ggml_gallocr_new(sys::ggml_backend_cpu_buffer_type()),
                sys::ggml_gallocr_free,
            )?;
            ensure!(sys::ggml_gallocr_alloc_graph(allocator.raw(), nodes), "ggml is out of memory");
            allocator
        };
        // SAFETY: planning only reads `nodes` and needs no pool. The scratch buffer has the size that the plan asks for.
        let (plan, scratch) = unsafe {
            sys::ggml_cpu_init();
            let mut plan =
                sys::ggml_graph_plan(nodes, rayon::current_num_threads() as i32, std::ptr::null_mut());
            let scratch = Owned::buffer(plan.work_size)?;
            plan.work_data = sys::ggml_backend_buffer_get_base(scratch.raw()).cast();
            (plan, scratch)
        };
        Ok(Self { nodes, plan, outputs, has_run: false, _memory: (graph, context, allocator, scratch) })
    }

    pub fn compute(&mut self) -> Result<()> {
        let status = with_pool(self.plan.n_threads, |pool| {
            self.plan.threadpool = pool;
            // SAFETY: every tensor has its memory, and nothing else uses the pool, which has the planned size.
            unsafe { sys::ggml_graph_compute(self.nodes, &mut self.plan) }
        })?;
        self.has_run = status == sys::GGML_STATUS_SUCCESS;
        ensure!(self.has_run, "ggml failed with status {status}");
        Ok(())
    }

    /// The values of the outputs.
    pub fn results(&self) -> Result<Vec<Vec<f32>>> {
        ensure!(self.has_run, "nothing has been computed");
        // SAFETY: each output is dense float32, and has been written.
        let values = |&output: &*mut sys::ggml_tensor| unsafe {
            std::slice::from_raw_parts((*output).data.cast(), sys::ggml_nelements(output) as usize).to_vec()
        };
        Ok(self.outputs.iter().map(values).collect())
    }
}
