//! Blocks against values that follow from their equations by hand, or from the published configs.

use approx::assert_relative_eq;
use dsconform_reference::Probe;
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};
use dsconform_reference::blocks::routing::{Method, Router, Scoring};
use dsconform_reference::math::{tensor, top_k, values};

fn yarn(factor: f64, original_length: usize, beta_fast: f64, mscale: f64) -> Yarn {
    let beta_slow = 1.0;
    let amplitude = None;
    let scales_softmax = true;
    Yarn {
        factor,
        original_length,
        beta_fast,
        beta_slow,
        mscale,
        mscale_all_dim: mscale,
        amplitude,
        scales_softmax,
    }
}

#[test]
fn published_ramps_and_softmax_scales() {
    let v4 = Yarn { scales_softmax: false, ..yarn(16.0, 65536, 32.0, 1.0) };
    for (yarn, theta, query_width, ramp, scale) in [
        (yarn(40.0, 4096, 32.0, 0.707), 1e4, 192, (10.0, 23.0), 0.114721386793),
        (yarn(40.0, 4096, 32.0, 1.0), 1e4, 192, (10.0, 23.0), 0.135233778861),
        (yarn(32.0, 4096, 1.0, 1.0), 5e4, 192, (19.0, 20.0), 0.130860799963),
        (v4, 1.6e5, 512, (15.0, 25.0), 0.044194173824),
    ] {
        assert_eq!(yarn.ramp(64, theta), ramp);
        let rotary = Rotary { width: 64, theta, layout: Layout::Interleaved, yarn: Some(yarn) };
        assert_relative_eq!(rotary.softmax_scale(query_width), scale, epsilon = 1e-12);
        assert_eq!(rotary.amplitude(), 1.0);
    }
}

#[test]
fn each_layout_turns_its_own_pairs() {
    let x = tensor(vec![1.0, 0.0, 0.0, 0.0], (1, 1, 4)).unwrap();
    let cos = 2f64.cos();
    let sin = 2f64.sin();
    for (layout, expected) in
        [(Layout::Interleaved, [cos, sin, 0.0, 0.0]), (Layout::HalfSplit, [cos, 0.0, sin, 0.0])]
    {
        let probe = Probe::default();
        let rotary = Rotary { width: 4, theta: 100.0, layout, yarn: None };
        assert_eq!(
            values(&rotary.at(&probe, &[2]).unwrap().apply(&probe, "x", &x).unwrap()).unwrap(),
            expected
        );
    }
}

#[test]
fn one_sinkhorn_step_is_a_row_softmax_and_then_columns() {
    let hyper =
        HyperConnections { streams: 2, norm_epsilon: 1e-6, epsilon: 1e-6, iterations: 1, is_late: false };
    let comb =
        hyper.sinkhorn(&Probe::default(), &tensor(vec![0.0, 1.0, 2.0, 0.0], (1, 2, 2)).unwrap()).unwrap();
    for (got, expected) in
        values(&comb).unwrap().into_iter().zip([0.23391556, 0.85980254, 0.76608357, 0.14019628])
    {
        assert_relative_eq!(got, expected, epsilon = 1e-8);
    }
}

#[test]
fn the_three_methods_choose_differently() {
    // Group 0 has the best expert, group 1 the best pair. The bias makes every ranking value negative.
    let scores = tensor(vec![0.9, 0.1, 0.6, 0.7], (1, 4)).unwrap();
    let bias = tensor(vec![-2.0; 4], 4).unwrap();
    for (method, ids, weights) in [
        (Method::Greedy, [0, 3], [0.9 / 1.6, 0.7 / 1.6]),
        (Method::GroupLimitedGreedy, [0, 1], [0.9, 0.1]),
        (Method::NoauxTc, [3, 2], [0.7 / 1.3, 0.6 / 1.3]),
    ] {
        let router = Router {
            scoring: Scoring::Sigmoid,
            method,
            groups: 2,
            kept_groups: 1,
            top_k: 2,
            normalize: true,
            scale: 2.5,
        };
        let chosen = router.select(&Probe::default(), &scores, Some(&bias)).unwrap();
        assert_eq!(chosen, [ids]);
        let got = values(&router.weights(&Probe::default(), &scores, &chosen).unwrap()).unwrap();
        got.into_iter()
            .zip(weights)
            .for_each(|(got, weight)| assert_relative_eq!(got, 2.5 * weight, epsilon = 1e-14));
    }
}

#[test]
fn ties_go_to_the_lower_index_and_masked_options_to_nobody() {
    assert_eq!(top_k(&[-0.0, 1.0, 0.0, f64::NEG_INFINITY, 1.0], 5), [1, 4, 0, 2]);
}
