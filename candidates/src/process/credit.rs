//! Checks that the outputs of an emulated call come from its kernel launches. A wrapper that finds no GPU may fall back
//! to PyTorch, and a generated one may do so on purpose. Neither may pass in the kernel's place.

use std::collections::HashMap;

use dsconform_kernels::KernelError;
use dsconform_tensor::{Call, Tensor};

use super::call_file;
use super::protocol::{Done, Use};
use crate::Launched;

/// Data is recognised in pieces of this many bytes, which are too long to recur by chance.
const PIECE: usize = 16;
/// About this many pieces of a call are followed.
const SAMPLE: usize = 1 << 16;
/// The host may widen what the launches wrote, from FP8 to float32 at most, and the sample errs too.
const MOST_GROWTH: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Input,
    Host,
    Launch,
}

/// Traces data through the buffers of the launches, for a program that does not report its own data flow.
pub(super) struct Tracer {
    /// Where each piece was seen first. One in `stride` is followed, chosen by its content.
    sources: HashMap<u128, Source>,
    stride: u64,
    has_read: bool,
    bytes_written: u64,
}

/// The runs of bytes that hold the elements of `tensor`.
fn runs(tensor: &Tensor) -> Vec<std::ops::Range<usize>> {
    if tensor.is_hollow() { tensor.held() } else { tensor.row_ranges().collect() }
}

impl Tracer {
    pub fn of(call: &Call) -> Self {
        let stride = 1 + (call_file::held_bytes(call) / PIECE / SAMPLE) as u64;
        let mut tracer = Self { sources: HashMap::new(), stride, has_read: false, bytes_written: 0 };
        for tensor in call.inputs.values().chain(call.outputs.values()) {
            runs(tensor).into_iter().for_each(|run| tracer.note(&tensor.storage()[run], Source::Input));
        }
        tracer
    }

    /// The pieces of `bytes` that are followed. One that repeats a value, such as zeros, could come from anywhere.
    fn pieces(stride: u64, bytes: &[u8]) -> impl Iterator<Item = u128> {
        let pieces = bytes.as_chunks::<PIECE>().0.iter().map(|&piece| u128::from_le_bytes(piece));
        let hash =
            |piece: u128| (piece as u64 ^ (piece >> 61) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        pieces.filter(move |&piece| piece != piece.rotate_left(64) && hash(piece).is_multiple_of(stride))
    }

    fn note(&mut self, bytes: &[u8], source: Source) {
        Self::pieces(self.stride, bytes).for_each(|piece| _ = self.sources.entry(piece).or_insert(source));
    }

    /// Records what a launch did with a buffer, and the buffer's `bytes` afterwards.
    pub fn see(&mut self, own: &Use, bytes: &[u8]) {
        self.has_read |= own.is_read;
        self.bytes_written += own.bytes_written;
        match own {
            Use { bytes_written: 1.., .. } => self.note(bytes, Source::Launch),
            Use { is_read: true, .. } => self.note(bytes, Source::Host),
            _ => {}
        }
    }

    fn objection(&self, output: &Tensor) -> Option<String> {
        if !self.has_read || self.bytes_written == 0 {
            return Some("no launch computed it from the inputs".to_owned());
        }
        let pieces =
            runs(output).into_iter().flat_map(|run| Self::pieces(self.stride, &output.storage()[run]));
        let sources = pieces.map(|piece| self.sources.get(&piece).copied());
        let new = Vec::from_iter(sources.filter(|&source| source != Some(Source::Input)));
        if 2 * new.iter().filter(|&&source| source == Some(Source::Host)).count() > new.len() {
            return Some("a launch was handed it ready-made".to_owned());
        }
        ((new.len() * PIECE) as u64 * self.stride > MOST_GROWTH * self.bytes_written)
            .then(|| format!("they wrote only {} bytes", self.bytes_written))
    }
}

/// Whether `after` has gained anything but the zeros, infinities and -1 that stand for no work.
fn has_result(before: &Tensor, after: &Tensor) -> bool {
    let dtype = after.dtype();
    runs(after).into_iter().any(|run| {
        let [old, new] = [before, after].map(|own| own.storage()[run.clone()].chunks_exact(dtype.size()));
        let mut values = old.zip(new).filter(|(old, new)| old != new).map(|(_, new)| dtype.decode(new));
        values.any(|value| value.is_finite() && value != 0.0 && value != -1.0)
    })
}

/// Gives no verdict on a call one of whose judged outputs the launches did not compute.
pub(super) fn require(
    (launched, done): (&[Launched], &Done),
    tracer: Option<&Tracer>,
    [call, finished]: [&Call; 2],
    omits: &[String],
) -> Result<(), KernelError> {
    for ((name, before), after) in call.outputs.iter().zip(finished.outputs.values()) {
        let objection = match tracer {
            _ if launched.is_empty() => Some("it launched no kernel".to_owned()),
            Some(tracer) => tracer.objection(after),
            None => done.uncredited.get(name).cloned(),
        };
        if let Some(objection) = objection.filter(|_| !omits.contains(name) && has_result(before, after)) {
            return Err(KernelError::Unavailable(format!(
                "`{name}` does not come from its launches, so no kernel was judged: {objection}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use dsconform_tensor::{DType, Generator};

    use super::*;

    const READ: Use = Use { is_read: true, bytes_written: 0 };

    fn drawn(name: &str) -> Tensor {
        Generator::new(0, name).tensor(DType::F32, &[8, 64], 0.0, 1.0)
    }

    /// The objection to the output `drawn("result")`, after a launch that reads one tensor and writes another.
    fn objection(read: &str, written: &str, bytes_written: u64) -> Option<String> {
        let mut call = Call::default();
        call.inputs.set("x", drawn("input"));
        let mut tracer = Tracer::of(&call);
        tracer.see(&READ, drawn(read).storage());
        tracer.see(&Use { is_read: false, bytes_written }, drawn(written).storage());
        tracer.objection(&drawn("result"))
    }

    #[test]
    fn a_result_must_first_appear_in_what_a_launch_wrote() {
        assert_eq!(objection("input", "result", 2048), None);
        assert_eq!(objection("input", "a result that the host scales", 1024), None);
        assert!(objection("result", "result", 2048).unwrap().contains("ready-made"));
        assert!(objection("input", "scratch", 4).unwrap().contains("only 4 bytes"));
        assert!(objection("input", "scratch", 0).unwrap().contains("no launch"));
    }

    #[test]
    fn the_zeros_of_an_idle_rank_need_no_launch() {
        let before = Tensor::poisoned(DType::F32, &[8, 64]);
        assert!(!has_result(&before, &before) && !has_result(&before, &Tensor::zeros(DType::F32, &[8, 64])));
        assert!(has_result(&before, &drawn("result")));
    }
}
