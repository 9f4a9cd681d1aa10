//! Parallel loops on rayon's current pool.
//!
//! The loop bodies are trait objects. rayon's scheduler would otherwise be compiled again for every kernel, instruction
//! set and activation type, and one indirect call costs nothing beside a row's work.

use dsconform_tensor::Tensor;
use rayon::prelude::*;

/// The fewest items in a task, if each costs about as much as streaming `elements` elements.
///
/// A task then takes longer than waking a thread does, and a tiny call stays on the caller's thread.
pub(super) fn items_per_task(elements: usize) -> usize {
    const TASK_ELEMENTS: usize = 1 << 17;
    TASK_ELEMENTS.div_ceil(elements.max(1))
}

/// An output's first `count` rows of `stride` elements, as a parallel iterator.
pub(super) fn par_rows<T: bytemuck::Pod + Send>(
    output: &mut Tensor,
    count: usize,
    stride: usize,
) -> rayon::slice::ChunksMut<'_, T> {
    output.elements_mut()[..count * stride].par_chunks_mut(stride)
}

/// Calls `body` with each item and its index. A task has at least `min_items` items.
pub(super) fn for_each<I: IndexedParallelIterator>(
    items: I,
    min_items: usize,
    body: &(dyn Fn(usize, I::Item) + Sync),
) {
    items.enumerate().with_min_len(min_items).for_each(|(index, item)| body(index, item));
}

/// The same with working memory, which `init` makes once for each task.
pub(super) fn for_each_init<I: IndexedParallelIterator, State>(
    items: I,
    min_items: usize,
    init: &(dyn Fn() -> State + Sync),
    body: &(dyn Fn(&mut State, usize, I::Item) + Sync),
) {
    items
        .enumerate()
        .with_min_len(min_items)
        .for_each_init(init, |state, (index, item)| body(state, index, item));
}

/// The results of `body` for each index below `count`, in order.
pub(super) fn map<R: Send>(count: usize, min_items: usize, body: &(dyn Fn(usize) -> R + Sync)) -> Vec<R> {
    (0..count).into_par_iter().with_min_len(min_items).map(body).collect()
}
