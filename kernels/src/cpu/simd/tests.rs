//! Conversions and elementary functions, on every instruction set that this CPU has.

use dsconform_tensor::Generator;
use half::{bf16, f16};

use super::{Element, InstructionSet, Isa, vectorized, with_isa};

#[derive(Clone, Copy)]
enum Function {
    Identity,
    Exp,
    SoftmaxWeight,
    Sigmoid,
    SqrtSoftplus,
}

/// Loads `source`, applies the function and stores to `target`.
fn apply_on<S: Isa, T: Element, U: Element>(isa: S, function: Function, source: &[T], target: &mut [U]) {
    vectorized!(isa, {
        for at in isa.steps(source.len()) {
            let value = isa.load(&source[at..]);
            let result = match function {
                Function::Identity => value,
                Function::Exp => value.exp(),
                Function::SoftmaxWeight => value.softmax_weight(),
                Function::Sigmoid => value.sigmoid(),
                Function::SqrtSoftplus => value.sqrt_softplus(),
            };
            result.store(&mut target[at..]);
        }
    });
}

fn apply<T: Element, U: Element>(set: InstructionSet, function: Function, source: &[T]) -> Vec<U> {
    let mut target = vec![U::zeroed(); source.len()];
    with_isa!(set, |isa| apply_on(isa, function, source, &mut target));
    target
}

fn is_same(left: f32, right: f32) -> bool {
    left.to_bits() == right.to_bits() || left.is_nan() && right.is_nan()
}

fn assert_converts<T: Element + Into<f32>>(round: fn(f32) -> T) {
    let codes: Vec<T> = (0..=u16::MAX).map(bytemuck::cast).collect();
    // Every tie of both formats and its neighbours, with an odd count so that the last vector is partial.
    let ties = (0..1u32 << 20).flat_map(|high| [high << 12, (high << 12) + 1, (high << 12) + 0xfff]);
    let floats: Vec<f32> = ties.skip(1).map(f32::from_bits).collect();
    for set in InstructionSet::available() {
        for (&code, widened) in codes.iter().zip(apply(set, Function::Identity, &codes)) {
            assert!(is_same(widened, code.into()), "{}: widened {}", set.name(), code.into());
        }
        for (&float, narrowed) in floats.iter().zip(apply::<_, T>(set, Function::Identity, &floats)) {
            assert!(is_same(narrowed.into(), round(float).into()), "{}: rounded {float:e}", set.name());
        }
    }
}

#[test]
fn bf16_widens_exactly_and_rounds_to_nearest_even() {
    assert_converts(bf16::from_f32);
}

#[test]
fn f16_widens_exactly_and_rounds_to_nearest_even() {
    assert_converts(f16::from_f32);
}

fn assert_within_ulps(limit: f64, function: Function, exact: fn(f64) -> f64, (low, high): (f64, f64)) {
    let mut generator = Generator::new(0, "arguments");
    let mut draw = |shrink: f64| (shrink * (low + (high - low) * generator.uniform())) as f32;
    let arguments: Vec<f32> = (0..300_001).map(|index| draw([1.0, 0.05, 1e-4][index % 3])).collect();
    for set in InstructionSet::available() {
        for (&argument, got) in arguments.iter().zip(apply::<_, f32>(set, function, &arguments)) {
            let expected = exact(argument.into());
            let ulp = f64::from((expected as f32).next_up() - expected as f32);
            let ulps = (f64::from(got) - expected).abs() / ulp;
            assert!(ulps <= limit, "{}: {ulps} ulp at {argument:e}", set.name());
        }
    }
}

#[test]
fn exp_is_within_two_ulp() {
    assert_within_ulps(2.0, Function::Exp, f64::exp, (-110.0, 88.7));
    assert_within_ulps(2.0, Function::SoftmaxWeight, f64::exp, (-86.6, 0.0));
}

#[test]
fn scores_are_accurate_where_exp_overflows_or_underflows() {
    assert_within_ulps(4.0, Function::Sigmoid, |x| 1.0 / (1.0 + (-x).exp()), (-110.0, 200.0));
    assert_within_ulps(4.0, Function::SqrtSoftplus, |x| x.exp().ln_1p().sqrt(), (-220.0, 200.0));
}

#[test]
fn limits_and_nan_come_through() {
    let infinity = f32::INFINITY;
    let nan = f32::NAN;
    let table = [
        (Function::Exp, [-infinity, 0.0, 88.73, infinity, nan], [0.0, 1.0, infinity, infinity, nan]),
        (Function::SoftmaxWeight, [-infinity, f32::MIN, -87.0, 0.0, nan], [0.0, 0.0, 0.0, 1.0, nan]),
        (Function::Sigmoid, [-infinity, 0.0, f32::MAX, infinity, nan], [0.0, 0.5, 1.0, 1.0, nan]),
        (
            Function::SqrtSoftplus,
            [-infinity, f32::MIN, 4096.0, infinity, nan],
            [0.0, 0.0, 64.0, infinity, nan],
        ),
    ];
    for set in InstructionSet::available() {
        for (function, arguments, expected) in table {
            let got: Vec<f32> = apply(set, function, &arguments);
            let agree = got.iter().zip(expected).all(|(&got, expected)| is_same(got, expected));
            assert!(agree, "{}: {arguments:?} gave {got:?}", set.name());
        }
    }
}
