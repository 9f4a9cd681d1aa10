//! Valid calls with random inputs. Every tensor has guard bands, and every strided one has gaps.

use dsconform_tensor::{Call, DType, Generator, Setting, Tensor};

const GUARD: usize = 16;
/// Elements between the rows of a strided tensor.
const GAP: usize = 8;

/// Builds a call whose activations have one type.
struct Builder {
    call: Call,
    dtype: DType,
}

impl Builder {
    fn new(dtype: DType) -> Self {
        Self { call: Call::default(), dtype }
    }

    fn given(mut self, name: &str, tensor: Tensor, gap: usize) -> Self {
        self.call.inputs.set(name, tensor.padded(gap, GUARD));
        self
    }

    fn input(self, name: &str, shape: &[usize], gap: usize) -> Self {
        let tensor = Generator::new(0, name).tensor(self.dtype, shape, 0.0, 1.0);
        self.given(name, tensor, gap)
    }

    fn parameter(self, name: &str, shape: &[usize], deviation: f64) -> Self {
        self.given(name, Generator::new(0, name).tensor(DType::F32, shape, 0.0, deviation), 0)
    }

    fn output(mut self, name: &str, shape: &[usize], gap: usize) -> Self {
        self.call.outputs.set(name, Tensor::poisoned(self.dtype, shape).padded(gap, GUARD));
        self
    }

    fn typed_output(mut self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.call.outputs.set(name, Tensor::poisoned(dtype, shape).padded(0, GUARD));
        self
    }

    fn set(mut self, name: &str, value: impl Into<Setting>) -> Self {
        self.call.settings.set(name, value);
        self
    }
}

/// Pages of 16 keys, in reverse order, with NaN in every unused slot.
pub fn mla(
    dtype: DType,
    [queries, heads, entry, latent]: [usize; 4],
    lengths: &[usize],
    splits: usize,
) -> Call {
    const PAGE: usize = 16;
    let batch = lengths.len();
    let max_pages = lengths.iter().max().map_or(0, |length| length.div_ceil(PAGE));
    let pages = batch * max_pages;
    let is_used = |listed: usize, offset| listed % max_pages * PAGE + offset < lengths[listed / max_pages];
    let table = |listed| if is_used(listed, 0) { (pages - 1 - listed) as f64 } else { -1.0 };
    let mut generator = Generator::new(0, "cache");
    let cache = Tensor::from_fn(dtype, &[pages, PAGE, entry], |index| {
        let slot = index / entry;
        if is_used(pages - 1 - slot / PAGE, slot % PAGE) { generator.bell() } else { f64::NAN }
    });
    Builder::new(dtype)
        .input("q", &[batch, queries, heads, entry], GAP)
        .given("cache", cache, 0)
        .given("page_table", Tensor::from_fn(DType::I32, &[batch, max_pages], table), 0)
        .given("lengths", Tensor::from_fn(DType::I32, &[batch], |index| lengths[index] as f64), 0)
        .set("softmax_scale", 0.135)
        .set("splits", splits)
        .output("out", &[batch, queries, heads, latent], GAP)
        .typed_output("lse", DType::F32, &[batch, queries, heads])
        .call
}

/// Every fifth token has no slot.
pub fn rope(dtype: DType, [tokens, heads, rotary, latent]: [usize; 4], layout: &str) -> Call {
    let order = Generator::new(0, "slots").permutation(2 * tokens);
    let slot = |token: usize| if token % 5 == 4 { -1.0 } else { order[token] as f64 };
    let position = |token: usize| (token * 1_234_567 % (1 << 24)) as f64;
    Builder::new(dtype)
        .input("q", &[tokens, heads, rotary], GAP)
        .input("kv", &[tokens, latent + rotary], GAP)
        .input("norm_weight", &[latent], 0)
        .given("positions", Tensor::from_fn(DType::I64, &[tokens], position), 0)
        .given("slots", Tensor::from_fn(DType::I64, &[tokens], slot), 0)
        .set("epsilon", 1e-6)
        .set("theta", 1e4)
        .set("layout", layout)
        .set("factor", 40.0)
        .set("original_length", 4096)
        .set("beta_fast", 32.0)
        .set("beta_slow", 1.0)
        .set("mscale", 1.0)
        .set("mscale_all_dim", 0.707)
        .output("q_out", &[tokens, heads, rotary], GAP)
        .output("cache", &[tokens, 2, latent + rotary], 0)
        .call
}

pub fn add_norm(dtype: DType, shape @ [_, hidden]: [usize; 2]) -> Call {
    Builder::new(dtype)
        .input("x", &shape, GAP)
        .input("residual", &shape, 2 * GAP)
        .input("weight", &[hidden], 0)
        .set("x_scale", 0.4)
        .set("residual_scale", 0.75)
        .set("epsilon", 1e-6)
        .output("out", &shape, 3 * GAP)
        .output("residual_out", &shape, 0)
        .call
}

pub fn routing(
    dtype: DType,
    [tokens, experts, groups, kept, top_k]: [usize; 5],
    scoring: &str,
    method: &str,
) -> Call {
    Builder::new(dtype)
        .input("logits", &[tokens, experts], GAP)
        .parameter("bias", &[experts], 0.1)
        .set("scoring", scoring)
        .set("method", method)
        .set("groups", groups)
        .set("kept_groups", kept)
        .set("normalize", scoring != "softmax")
        .set("scale", 2.5)
        .typed_output("ids", DType::I32, &[tokens, top_k])
        .typed_output("weights", DType::F32, &[tokens, top_k])
        .call
}

pub fn hc_pre(dtype: DType, [tokens, hidden]: [usize; 2]) -> Call {
    Builder::new(dtype)
        .input("streams", &[tokens, 4, hidden], 0)
        .parameter("projection", &[24, 4 * hidden], (hidden as f64).sqrt().recip())
        .parameter("base", &[24], 1.0)
        .parameter("alpha", &[3], 1.0)
        .set("norm_epsilon", 1e-5)
        .set("hc_epsilon", 1e-4)
        .set("iterations", 20)
        .output("out", &[tokens, hidden], 0)
        .typed_output("post", DType::F32, &[tokens, 4])
        .typed_output("comb", DType::F32, &[tokens, 4, 4])
        .call
}
