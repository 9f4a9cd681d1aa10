//! Each operation, written once for any [`Array`] as a user of the library would write it.

mod attention;
mod experts;
mod hyper;
mod indexer;
mod norms;
mod routing;

use anyhow::{Result, bail};
use dsconform_tensor::{Call, DType, Tensor};

use crate::array::Array;
use crate::{Form, Prepared};

/// The timed part of an operation.
type Compute<A> = Box<dyn Fn() -> Result<Vec<A>>>;
/// Writes the values of what it gave into a call's outputs.
type Store = Box<dyn Fn(Vec<Vec<f32>>, &mut Call) -> Result<()>>;

struct Plan<A> {
    compute: Compute<A>,
    store: Store,
    results: Vec<A>,
}

impl<A: Array> Plan<A> {
    fn new(
        compute: impl Fn() -> Result<Vec<A>> + 'static,
        store: impl Fn(Vec<Vec<f32>>, &mut Call) -> Result<()> + 'static,
    ) -> Result<Self> {
        Ok(Self { compute: Box::new(compute), store: Box::new(store), results: Vec::new() })
    }

    /// Its results are these outputs, in order.
    fn of_outputs(
        names: &'static [&'static str],
        compute: impl Fn() -> Result<Vec<A>> + 'static,
    ) -> Result<Self> {
        Self::new(compute, move |results, call| {
            names.iter().zip(results).try_for_each(|(name, values)| write(call, name, 0.., &values))
        })
    }
}

impl<A: Array> Prepared for Plan<A> {
    fn compute(&mut self) -> Result<()> {
        // The allocator may then hand the same memory out again.
        self.results.clear();
        self.results = (self.compute)()?;
        Ok(())
    }

    fn store(&self, call: &mut Call) -> Result<()> {
        (self.store)(self.results.iter().map(A::values).collect::<Result<_>>()?, call)
    }
}

pub(crate) fn prepare<A: Array>(op: &str, call: &Call, form: Form) -> Result<Box<dyn Prepared>> {
    let plan: fn(&Call, Form) -> Result<Plan<A>> = match op {
        "mla/decode" => attention::decode,
        "rope/append" => norms::rope_append,
        "fp16/add_norm" => norms::add_norm,
        "routing/topk" => routing::top_k,
        "hc/pre" | "hc/head" => hyper::read,
        "hc/post" => hyper::post,
        "moe/matmul" => experts::matmul,
        "indexer/scores" => indexer::scores,
        "indexer/topk" => indexer::top_k,
        _ => bail!("{op} has no peer"),
    };
    Ok(Box::new(plan(call, form)?))
}

fn decoded(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks(dtype.size()).map(move |element| dtype.decode(element) as f32)
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.row_ranges().flat_map(|row| decoded(tensor.dtype(), &tensor.storage()[row])).collect()
}

/// The input `name` in `dtype`.
fn input<A: Array>(call: &Call, name: &str, dtype: DType) -> Result<A> {
    let tensor = call.inputs.require(name)?;
    A::new(&floats(tensor), tensor.shape(), dtype)
}

fn counts(call: &Call, name: &str) -> Result<Vec<usize>> {
    Ok(call.inputs.require(name)?.to_i64().into_iter().map(|count| count as usize).collect())
}

/// For each sequence, the slots of its first `lengths` keys among those that the cache tensor holds.
fn paged_slots(call: &Call, lengths: &[usize], page_size: usize) -> Result<Vec<Vec<usize>>> {
    let table = counts(call, "page_table")?;
    let first_page = call.settings.count("first_page").unwrap_or(0);
    let slots = |(pages, &length): (&[usize], &usize)| {
        (0..length).map(|key| (pages[key / page_size] - first_page) * page_size + key % page_size).collect()
    };
    Ok(table.chunks(call.inputs.dims::<2>("page_table")?[1].max(1)).zip(lengths).map(slots).collect())
}

/// Rounds consecutive rows of `values` into these `rows` of the output `name`.
fn write(call: &mut Call, name: &str, rows: impl IntoIterator<Item = usize>, values: &[f32]) -> Result<()> {
    let [output] = call.outputs.require_mut([name])?;
    let dtype = output.dtype();
    let ranges = Vec::from_iter(output.row_ranges());
    for (values, row) in values.chunks(output.row_len().max(1)).zip(rows) {
        let elements = output.storage_mut()[ranges[row].clone()].chunks_exact_mut(dtype.size());
        elements.zip(values).for_each(|(element, &value)| dtype.encode(value.into(), element));
    }
    Ok(())
}
