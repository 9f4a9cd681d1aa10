//! `hc/post`: bound by memory. One sweep reads five rows, writes four and sums their squares.

use dsconform_tensor::{Call, DType};
use rayon::prelude::*;

use super::split_streams;
use crate::KernelError;
use crate::contract::{HcPost, STREAMS};
use crate::cpu::bf16::Bf16Unit;
use crate::cpu::parallel::{for_each, items_per_task, par_rows};
use crate::cpu::simd::{Element, Isa, vectorized};
use crate::cpu::{Kernel, norm_factor};

impl Kernel for HcPost {
    fn prepare(call: &Call) -> Result<(Self, DType), KernelError> {
        Ok(Self::check(call).map(|op| (op, op.dtype))?)
    }

    fn compute<S: Isa, T: Element>(
        &self,
        isa: S,
        _: Option<&dyn Bf16Unit>,
        call: &mut Call,
    ) -> Result<(), KernelError> {
        let streams: &[T] = call.inputs.require("streams")?.elements();
        let update: &[T] = call.inputs.require("update")?.elements();
        let post = call.inputs.require("post")?.elements().as_chunks().0;
        let comb = call.inputs.require("comb")?.elements().as_chunks().0.as_chunks().0;
        let [out, factors] = call.outputs.require_mut(["out", "norm_factor"])?;
        let hidden = self.hidden;
        let width = STREAMS * self.hidden;
        let rows = par_rows(out, self.tokens, width).zip(&mut factors.elements_mut::<f32>()[..self.tokens]);
        for_each(rows, items_per_task(width), &|token, (out, factor)| {
            let streams = &streams[token * width..];
            let update = &update[token * hidden..][..hidden];
            let squares = vectorized!(isa, mix(isa, streams, update, post[token], comb[token], out));
            *factor = norm_factor(squares, width, self.norm_epsilon);
        });
        Ok(())
    }
}

/// Writes one token's streams, and returns the sum of their squares as stored.
#[inline(always)]
fn mix<S: Isa, T: Element>(
    isa: S,
    streams: &[T],
    update: &[T],
    post: [f32; STREAMS],
    comb: [[f32; STREAMS]; STREAMS],
    out: &mut [T],
) -> f32 {
    let hidden = update.len();
    let streams = split_streams(streams, hidden);
    let mut rows = out.chunks_exact_mut(hidden);
    let out: [_; STREAMS] = std::array::from_fn(|_| rows.next().expect("`out` has a row for each stream"));
    let mut squares = [isa.splat(0.0); STREAMS];
    for at in isa.steps(hidden) {
        let mut sums = [isa.load(&update[at..]); STREAMS];
        for (sum, post) in sums.iter_mut().zip(post) {
            *sum = *sum * post;
        }
        for (stream, comb) in streams.iter().zip(&comb) {
            let stream = isa.load(&stream[at..]);
            for (sum, &share) in sums.iter_mut().zip(comb) {
                *sum = stream.mul_add(isa.splat(share), *sum);
            }
        }
        for stream in 0..STREAMS {
            let target = &mut out[stream][at..];
            sums[stream].store(target);
            let stored = isa.load(target);
            squares[stream] = stored.mul_add(stored, squares[stream]);
        }
    }
    ((squares[0] + squares[1]) + (squares[2] + squares[3])).sum()
}
