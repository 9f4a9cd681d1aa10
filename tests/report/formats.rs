//! A report's files, read back with other people's parsers.

use pulldown_cmark::{Event, Options, Parser, Tag};

use crate::results::Results;

fn files_ending_in(results: &Results, folder: &str, ending: &str) -> Vec<String> {
    let names = results
        .path(folder)
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter(|name| name.ends_with(ending))
        .map(|name| results.read(&format!("{folder}/{name}")))
        .collect()
}

/// How many failures, errors and skipped cases there are.
fn junit(text: &str) -> [usize; 3] {
    let document = roxmltree::Document::parse(text).unwrap();
    ["failure", "error", "skipped"]
        .map(|tag| document.descendants().filter(|node| node.has_tag_name(tag)).count())
}

/// Its blocks and spans, without their text.
fn structure(markdown: &str) -> Vec<String> {
    let events = Parser::new_ext(markdown, Options::all() - Options::ENABLE_SMART_PUNCTUATION);
    let tags = events.filter_map(|event| match event {
        Event::Text(_) | Event::End(_) => None,
        Event::Code(_) => Some("code".to_owned()),
        Event::Start(Tag::Table(_)) => Some("table".to_owned()),
        other => Some(format!("{other:?}")),
    });
    tags.collect()
}

#[test]
fn every_format_has_the_verdict_and_keeps_names_as_text() {
    let (results, [passing, failing]) = Results::of_every_kind();
    assert_eq!([results.report(&passing, "pass"), results.report(&failing, "fail")], [0, 1]);
    assert_eq!(junit(&results.read("pass/junit.xml")), [0, 0, 1]);
    assert!(junit(&results.read("fail/junit.xml"))[0] >= 3);
    assert!(results.read("fail/report.md").starts_with("## dsconform: FAIL\n\n### Check: FAIL"));

    results.make_hostile(&failing);
    assert_eq!(results.report(&failing, "hostile"), 1);
    assert_eq!(junit(&results.read("hostile/junit.xml")), junit(&results.read("fail/junit.xml")));
    let markdown = results.read("hostile/report.md");
    let plain = structure(&results.read("fail/report.md"));
    assert!(markdown.contains("script") && !markdown.contains('\u{1b}'));
    assert_eq!(Vec::from_iter(structure(&markdown).into_iter().filter(|tag| !plain.contains(tag))), [""; 0]);
    let page = results.read("hostile/report.html");
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<img"));

    let charts = files_ending_in(&results, "hostile", ".svg");
    let sheets = files_ending_in(&results, "hostile", ".csv");
    assert!(charts.len() >= 7 && sheets.len() == 7);
    for chart in charts {
        let document = roxmltree::Document::parse(&chart).unwrap();
        assert!(document.descendants().all(|node| !node.has_tag_name("script")));
    }
    for sheet in sheets {
        let rows =
            Vec::from_iter(csv::Reader::from_reader(sheet.as_bytes()).into_records().map(Result::unwrap));
        let cells = || rows.iter().flatten();
        assert!(cells().any(|cell| cell.starts_with("'=1+1")) && !cells().any(|cell| cell.starts_with('=')));
    }

    // No number can crash a chart, or keep it drawing for ever.
    for (real, whole) in [(0.0, 0), (-1.0, 1), (1e308, u64::from(u32::MAX)), (5e-324, 7)] {
        results.rewrite(&failing, &|_, value| {
            if value.is_number() {
                *value = if value.is_f64() { real.into() } else { whole.into() };
            }
        });
        let run = results.run(&[&["report", "--history", "history", "-o", "odd"], &failing[..]].concat());
        assert_eq!(
            (run.code, run.json["results"].as_array().unwrap().len()),
            (1, failing.len()),
            "{}",
            run.stderr
        );
    }
}

#[test]
fn junit_has_the_measured_times_and_none_for_results_without_them() {
    let results = Results::with_models();
    let start = std::time::Instant::now();
    results.save("check", &["check", "hc/post/narrow", "--backend", "emulator"]);
    results.save("faults", &["faults", "comb-transposed"]);
    results.save("first", &["validate", "model", "--golden", "golden", "--layers", "..1"]);
    results.save("rest", &["validate", "model", "--golden", "golden", "--layers", "1.."]);
    let elapsed = start.elapsed().as_secs_f64();
    let files = ["check", "faults", "first", "rest"];
    let times = |tag: &str| {
        assert_eq!(results.run(&[&["report", "-o", "out"], &files[..]].concat()).code, 0);
        let text = results.read("out/junit.xml");
        let document = roxmltree::Document::parse(&text).unwrap();
        let nodes = document.descendants().filter(|node| node.has_tag_name(tag));
        Vec::from_iter(nodes.filter_map(|node| node.attribute("time")?.parse::<f64>().ok()))
    };
    let suites = times("testsuite");
    assert!(suites.len() == 3 && suites.iter().all(|&own| own > 0.0 && own < 3.0 * elapsed), "{suites:?}");
    let cases: f64 = times("testcase").iter().sum();
    assert!((cases - times("testsuites")[0]).abs() < 0.02, "{cases}");

    fn drop_times(value: &mut serde_json::Value) {
        if let Some(object) = value.as_object_mut() {
            object.remove("seconds");
            object.values_mut().for_each(drop_times);
        }
        value.as_array_mut().into_iter().flatten().for_each(drop_times);
    }
    files.iter().for_each(|file| results.edit(file, file, drop_times));
    assert!(times("testsuite").is_empty() && times("testcase").is_empty());
    assert_eq!(results.run(&["report", "check", "--layers", "0..1"]).code, 2);
}
