use super::{Platform, Roofs, ThroughputReport, Timing};

fn timing(case: &str, backend: &str, hardware: &str) -> Timing {
    let threads = (backend == "cpu").then_some(2);
    Timing {
        case: case.to_owned(),
        platform: Platform {
            backend: backend.into(),
            hardware: hardware.into(),
            threads,
            debug_build: false,
        },
        form: None,
        samples: 20,
        quartiles: [1.5e-3, 2e-3, 3e-3],
        tokens: 64.0,
        bytes: 5e6,
        flops: 3e8,
    }
}

fn report(timings: impl Into<Vec<Timing>>) -> ThroughputReport {
    ThroughputReport {
        timings: timings.into(),
        omissions: vec!["Something was not measured.".to_owned()],
        cpu_roofs: None,
    }
}

#[test]
fn the_table_gives_rates_at_the_median_time() {
    let csv =
        report([timing("mla/decode/v3", "cpu", "Chip, AVX2"), timing("hc/pre/v4", "gpu", "Card")]).to_csv();
    let expected = "\
format,area,case,backend,hardware,threads,build,samples,time_us,time_q1_us,time_q3_us,tokens_per_s,gb_per_s,gflop_per_s,form,roofline_share,speedup
dsconform-throughput-1,mla,mla/decode/v3,cpu,\"Chip, AVX2\",2,release,20,2000.0,1500.0,3000.0,32000,2.5000,150.00,,,
dsconform-throughput-1,hc,hc/pre/v4,gpu,Card,,release,20,2000.0,1500.0,3000.0,32000,2.5000,150.00,,,
";
    assert_eq!(String::from_utf8(csv).unwrap(), expected);
}

#[test]
fn names_stay_text() {
    let report = report([timing("=1+1/<b>&\u{1}", "cpu", " @SUM(A1)")]);
    let csv = String::from_utf8(report.to_csv()).unwrap();
    assert!(csv.contains(",'=1+1,'=1+1/<b>&\u{1},cpu,' @SUM(A1),"), "{csv}");
    let svg = report.to_svg();
    assert!(svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>") && !svg.contains('\u{1}'), "{svg}");
}

#[test]
fn the_chart_shows_every_platform_figure_and_omission() {
    let svg =
        report([timing("mla/decode/v3", "cpu", "Chip"), timing("mla/decode/v3", "gpu", "Card")]).to_svg();
    let count = |text: &str| svg.lines().filter(|line| *line == text).count();
    assert_eq!(["CPU: Chip, 2 threads", "GPU: Card", "Something was not measured."].map(count), [1; 3]);
    assert_eq!(["mla", "mla/decode/v3", "2.00 ms", "32.0 k", "2.50", "150"].map(count), [2; 6]);
}

#[test]
fn a_report_with_no_timings_still_says_why() {
    assert!(report([]).to_svg().contains("Something was not measured."));
}

#[test]
fn a_kernel_is_held_against_the_roof_that_binds_and_its_fastest_peer() {
    let taking = |case, backend, seconds| Timing { quartiles: [seconds; 3], ..timing(case, backend, "Chip") };
    let mut report = report([
        taking("a/b", "cpu", 2e-3),
        taking("a/b", "torch", 9e-3),
        taking("a/b", "candle", 4e-3),
        Timing { bytes: 16e6, ..taking("a/c", "cpu", 2e-3) },
        taking("a/c", "torch", 16e-3),
    ]);
    report.cpu_roofs = Some(Roofs { bytes_per_second: 1e10, flops_per_second: 3e11 });
    let summary = report.cpu_summary().unwrap();
    assert!(summary.contains("| `a/b` | 2.00 | 50% | 9.00 | 4.00 | 2.0 |"), "{summary}");
    assert!(summary.contains("| `a/c` | 2.00 | 80% | 16.0 |  | 8.0 |"), "{summary}");
    assert!(summary.ends_with("speed-ups is 4.0."), "{summary}");
}
