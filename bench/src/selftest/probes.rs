//! The step that checks the emulator's model of single instructions against the GPU.

use std::f64::consts::{PI, TAU};

use anyhow::Result;
use dsconform_emulator::approximation_bound;
use dsconform_kernels::cuda::Probe;
use dsconform_kernels::device::{Card, Device, EmulatedDevice, GpuDevice};
use dsconform_reports::ProbeResult;
use dsconform_tensor::{DType, Generator, Tensor};

use super::finding::{Finding, Sink};
use crate::SEED;

/// The number of results of each probe.
const RESULTS: usize = 1 << 16;

/// A kind of operand, and how to draw one. An instruction with one operand ignores the second.
type Operands = (&'static str, fn(&mut Generator) -> [f64; 2]);

fn whole_number(random: &mut Generator, most: usize) -> f64 {
    random.below(2 * most + 1) as f64 - most as f64
}

fn within(random: &mut Generator, most: f64) -> f64 {
    most * (2.0 * random.uniform() - 1.0)
}

/// Products and quotients of two of these are normal in float32.
fn any_size(random: &mut Generator) -> f64 {
    within(random, 60.0).exp2()
}

const INTEGERS: Operands = ("integers", |random| [whole_number(random, 126), 0.0]);
const EXPONENTS: Operands = ("from -126 to 126", |random| [within(random, 126.0), 0.0]);
const FRACTIONS: Operands = ("from -1 to 1", |random| [within(random, 1.0), 0.0]);
const POWERS_OF_TWO: Operands = ("powers of 2", |random| [whole_number(random, 126).exp2(), 0.0]);
const POWERS_OF_FOUR: Operands = ("powers of 4", |random| [(2.0 * whole_number(random, 63)).exp2(), 0.0]);
const NEAR_ONE: Operands = ("from 1/2 to 2", |random| [within(random, 1.0).exp2(), 0.0]);
const ANY: Operands = ("any size", |random| [any_size(random), any_size(random)]);
const TWO_PERIODS: Operands = ("from -2 pi to 2 pi", |random| [within(random, TAU), 0.0]);
const MANY_PERIODS: Operands = ("from -100 pi to 100 pi", |random| [within(random, 100.0 * PI), 0.0]);
const UP_TO_SATURATION: Operands = ("from -10 to 10", |random| [within(random, 10.0), 0.0]);
const BY_POWERS_OF_TWO: Operands =
    ("by powers of 2", |random| [any_size(random), whole_number(random, 60).exp2()]);
/// As when a power-of-two scale is formed from a maximum that is already on the grid of e4m3.
const MULTIPLES_OF_448: Operands =
    ("448 · 2^k by 448", |random| [448.0 * whole_number(random, 60).exp2(), 448.0]);
const CANCELLING: Operands = ("x · 2^k by x", |random| {
    let divisor = any_size(random);
    [divisor * whole_number(random, 30).exp2(), divisor]
});
const QUOTIENTS: &[Operands] = &[BY_POWERS_OF_TWO, MULTIPLES_OF_448, CANCELLING, ANY];

/// An instruction, what it approximates, and its operands.
type Approximation = (&'static str, fn(f64, f64) -> f64, &'static [Operands]);

const APPROXIMATIONS: [Approximation; 11] = [
    ("ex2.approx.f32", |a, _| a.exp2(), &[INTEGERS, FRACTIONS, EXPONENTS]),
    ("ex2.approx.ftz.f32", |a, _| a.exp2(), &[INTEGERS, FRACTIONS, EXPONENTS]),
    ("lg2.approx.f32", |a, _| a.log2(), &[POWERS_OF_TWO, NEAR_ONE, ANY]),
    ("rcp.approx.f32", |a, _| a.recip(), &[POWERS_OF_TWO, ANY]),
    ("rsqrt.approx.f32", |a, _| a.sqrt().recip(), &[POWERS_OF_FOUR, ANY]),
    ("sqrt.approx.f32", |a, _| a.sqrt(), &[POWERS_OF_FOUR, ANY]),
    ("div.approx.f32", |a, b| a / b, QUOTIENTS),
    ("div.full.f32", |a, b| a / b, QUOTIENTS),
    ("sin.approx.f32", |a, _| a.sin(), &[TWO_PERIODS, MANY_PERIODS]),
    ("cos.approx.f32", |a, _| a.cos(), &[TWO_PERIODS, MANY_PERIODS]),
    ("tanh.approx.f32", |a, _| a.tanh(), &[FRACTIONS, UP_TO_SATURATION]),
];

/// An instruction, its probe, and the binades to either side of 1 over which its widely spread factors lie.
const MMAS: [(&str, Probe, f64); 5] = [
    ("mma.m16n8k16.bf16", Probe::Mma(DType::BF16), 20.0),
    ("mma.m16n8k16.f16", Probe::Mma(DType::F16), 13.0),
    ("wgmma.m64n64k16.bf16", Probe::Wgmma(DType::BF16), 20.0),
    ("wgmma.m64n64k16.f16", Probe::Wgmma(DType::F16), 13.0),
    ("wgmma.m64n64k32.e4m3", Probe::Wgmma(DType::F8E4M3), 7.0),
];

fn blank(instruction: &str, operands: &str) -> ProbeResult {
    ProbeResult {
        instruction: instruction.to_owned(),
        operands: operands.to_owned(),
        results: RESULTS,
        ..ProbeResult::default()
    }
}

fn contradict(result: &mut ProbeResult, example: impl FnOnce() -> String) {
    result.contradictions += 1;
    result.example.get_or_insert_with(example);
}

/// Each result must be the correctly rounded one, or within the error that the emulator allows the instruction.
fn probe_approximation(
    device: &mut dyn Device,
    (instruction, function, _): Approximation,
    (kind, draw): Operands,
) -> Result<ProbeResult> {
    let mut random = Generator::new(SEED, kind);
    let operands = Vec::from_iter((0..RESULTS).map(|_| draw(&mut random).map(|operand| operand as f32)));
    let [a, b] = [0, 1].map(|side| Vec::from_iter(operands.iter().flat_map(|pair| pair[side].to_le_bytes())));
    let results = Probe::Approximation(instruction).run(device, &a, &b, &vec![0.0; RESULTS])?;
    let opcode = instruction.split('.').next().unwrap_or_default();
    let mut result = blank(instruction, kind);
    for (pair, got) in operands.into_iter().zip(results) {
        let [a, b] = pair.map(f64::from);
        let exact = function(a, b);
        let error = (f64::from(got) - exact).abs();
        let bound = approximation_bound(opcode, [a, b], exact);
        let is_exact = got == exact as f32;
        result.exact += usize::from(is_exact);
        if bound > 0.0 && error.is_finite() {
            result.bound_used = Some(result.bound_used.unwrap_or(0.0).max(error / bound));
        }
        if !(is_exact || error <= bound) {
            let shown = &pair[..if opcode == "div" { 2 } else { 1 }];
            contradict(&mut result, || format!("{shown:?} gives {got:e} for {exact:e}"));
        }
    }
    Ok(result)
}

/// Each accumulator must have the bits that `model` gives. Operands of very unequal sizes show how products are aligned and truncated.
fn probe_mma(
    [device, model]: [&mut dyn Device; 2],
    (instruction, probe): (&str, Probe),
    (kind, binades): (&str, f64),
) -> Result<ProbeResult> {
    let (Probe::Mma(dtype) | Probe::Wgmma(dtype)) = probe else {
        anyhow::bail!("{instruction} is not an MMA")
    };
    let mut random = Generator::new(SEED, instruction);
    let mut draw = |binades| random.bell() * within(&mut random, binades).exp2();
    let [a_bytes, b_bytes, accumulators] = probe.block_sizes();
    let [a, b] = [a_bytes, b_bytes].map(|bytes| {
        Tensor::from_fn(dtype, &[RESULTS / accumulators * bytes / dtype.size()], |_| draw(binades))
    });
    let c = Vec::from_iter(
        (0..RESULTS).map(|index| if index % 3 == 0 { 0.0 } else { draw(2.0 * binades) as f32 }),
    );
    let results = probe.run(device, a.storage(), b.storage(), &c)?;
    let expected = probe.run(model, a.storage(), b.storage(), &c)?;
    let mut result = blank(instruction, kind);
    for (index, (got, expected)) in results.into_iter().zip(expected).enumerate() {
        match got == expected {
            true => result.exact += 1,
            false => contradict(&mut result, || format!("accumulator {index} is {got:e}, not {expected:e}")),
        }
    }
    Ok(result)
}

/// Probes `device`, whose tensor cores the emulator's `card` claims to imitate.
fn probe_device(device: &mut dyn Device, card: Option<Card>, sink: Sink) -> Result<()> {
    for approximation in APPROXIMATIONS {
        for &operands in approximation.2 {
            sink(Finding::Probe(probe_approximation(device, approximation, operands)?))?;
        }
    }
    let Some(card) = card else { return Ok(()) };
    for (instruction, probe, binades) in MMAS {
        if card == Card::H100 || matches!(probe, Probe::Mma(_)) {
            for operands in [("similar sizes", 0.0), ("spread sizes", binades)] {
                let model = &mut EmulatedDevice::new(Some(card), SEED);
                sink(Finding::Probe(probe_mma([device, model], (instruction, probe), operands)?))?;
            }
        }
    }
    Ok(())
}

pub(super) fn probe(on_gpu: bool, sink: Sink) -> Result<()> {
    if !on_gpu {
        return probe_device(&mut EmulatedDevice::new(Some(Card::H100), SEED), Some(Card::H100), sink);
    }
    let mut gpu = GpuDevice::open()?;
    let card = Card::ALL.into_iter().find(|own| own.architecture() == gpu.compute_capability());
    probe_device(&mut gpu, card, sink)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mmas_of_one_gpu_contradict_the_model_of_another() {
        let (instruction, probe, binades) = MMAS[0];
        let against_h100 = |card| {
            let [mut device, mut model] = [card, Card::H100].map(|card| EmulatedDevice::new(Some(card), 0));
            probe_mma([&mut device, &mut model], (instruction, probe), ("spread", binades))
                .unwrap()
                .contradictions
        };
        assert_eq!(against_h100(Card::H100), 0);
        assert!(against_h100(Card::A100) > RESULTS / 100);
    }

    #[test]
    fn an_ulp_too_much_at_integers_is_a_contradiction() {
        let mut device = EmulatedDevice::new(None, 0);
        let correct = probe_approximation(&mut device, APPROXIMATIONS[0], INTEGERS).unwrap();
        assert_eq!((correct.exact, correct.contradictions), (RESULTS, 0));
        let skewed: Approximation =
            ("ex2.approx.f32", |a, _| a.exp2() * (1.0 + f64::from(f32::EPSILON)), &[]);
        assert_eq!(probe_approximation(&mut device, skewed, INTEGERS).unwrap().contradictions, RESULTS);
    }
}
