//! `fp16/add_norm` and `rope/append`.

use anyhow::Result;
use dsconform_kernels::cpu::rotation;
use dsconform_tensor::{Call, DType};

use super::plan::Plan;
use super::tensors::{counts, input, write};
use crate::Form;
use crate::array::{Array, Function};

/// `1 / sqrt(mean(x²) + ε)` of each row, in float32.
pub(super) fn norm_factor<A: Array>(rows: &A, epsilon: f64) -> Result<A> {
    let squares = rows.sum_of_squares()?.cast(DType::F32)?;
    squares.linear((rows.dims()[1] as f64).recip(), epsilon)?.apply(Function::InverseSqrt)
}

/// The second form takes the library's own norm.
pub(super) fn add_norm<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let x = input::<A>(call, "x", form.dtype)?;
    let residual = input::<A>(call, "residual", form.dtype)?;
    let weight = input::<A>(call, "weight", form.dtype)?;
    let epsilon = call.settings.number("epsilon")?;
    let x_scale = A::new(&[call.settings.number("x_scale")? as f32], &[1], form.dtype)?;
    let residual_scale = call.settings.number("residual_scale")?;
    Plan::of_outputs(&["out", "residual_out"], move || {
        let sum = residual.linear(residual_scale, 0.0)?.plus_product(&x, &x_scale)?;
        let out = match form.is_alternative {
            true => sum.rms_normed(&weight, epsilon)?,
            false => sum.times(&norm_factor(&sum, epsilon)?.cast(form.dtype)?)?.times(&weight)?,
        };
        Ok(vec![out, sum])
    })
}

/// The cos and sin tables are built beforehand, and the KV entries are written to their slots afterwards.
pub(super) fn rope_append<A: Array>(call: &Call, form: Form) -> Result<Plan<A>> {
    let q = input::<A>(call, "q", form.dtype)?;
    let kv = input::<A>(call, "kv", form.dtype)?;
    let weight = input::<A>(call, "norm_weight", form.dtype)?;
    let epsilon = call.settings.number("epsilon")?;
    let [tokens, _, width] = call.inputs.dims("q")?;
    let [latent] = call.inputs.dims("norm_weight")?;
    let (inv_freq, mscale) = rotation(call)?;
    let positions = counts(call, "positions")?;
    let table = |wave: fn(f32) -> f32| {
        let row = |&position: &usize| {
            inv_freq.iter().map(move |frequency| mscale * wave(position as f32 * frequency))
        };
        A::new(&Vec::from_iter(positions.iter().flat_map(row)), &[tokens, 1, width / 2], form.dtype)
    };
    let cos = table(f32::cos)?;
    let sin = table(f32::sin)?;
    let is_interleaved = call.settings.text("layout")? == "interleaved";
    let compute = move || {
        let key = kv.narrowed(latent, width)?.reshaped(&[tokens, 1, width])?;
        let key = key.with_rope(&cos, &sin, is_interleaved)?.reshaped(&[tokens, width])?;
        let entries = kv.narrowed(0, latent)?.rms_normed(&weight, epsilon)?.concatenated(&key)?;
        Ok(vec![q.with_rope(&cos, &sin, is_interleaved)?, entries])
    };
    Plan::new(compute, move |results, call| {
        let first_slot = call.settings.count("first_page").unwrap_or(0) * call.outputs.dims::<3>("cache")?[1];
        let slots = call.inputs.require("slots")?.to_i64();
        for (slot, entry) in slots.into_iter().zip(results[1].chunks(latent + width)) {
            write(call, "cache", usize::try_from(slot).map(|slot| slot - first_slot), entry)?;
        }
        write(call, "q_out", 0.., &results[0])
    })
}
