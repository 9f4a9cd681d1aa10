//! The HTML page in headless Chromium, which `CHROMIUM` names if it is not on the path.

use std::process::Command;

use serde_json::Value;

use crate::results::Results;

/// Shows a page in a frame of a given width, since a report itself allows no script.
const PROBE: &str = include_str!("probe.html");

/// What `probe.html` finds in the report in `folder`.
fn survey(results: &Results, folder: &str, width: u32) -> Value {
    results.write("probe.html", &PROBE.replace("FOLDER", folder).replace("WIDTH", &width.to_string()));
    let mut chromium = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]);
    // Chromium has no sandbox for root.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&results.path("probe.html").metadata().unwrap()) == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", results.path("profile").display()));
    let output = chromium.arg(results.path("probe.html")).output().expect("Chromium must be installed");
    let page = String::from_utf8_lossy(&output.stdout);
    let found = page.split_once("<output>").and_then(|(_, rest)| rest.split_once("</output>"));
    serde_json::from_str(found.unwrap().0)
        .unwrap_or_else(|_| panic!("{page}{}", String::from_utf8_lossy(&output.stderr)))
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_fits_a_desktop_and_a_phone_and_keeps_names_as_text() {
    let (results, [passing, failing]) = Results::of_every_kind();
    results.report(&passing, "pass");
    results.report(&failing, "fail");
    results.make_hostile(&failing);
    results.report(&failing, "hostile");
    for (folder, width) in
        ["pass", "fail", "hostile"].into_iter().flat_map(|folder| [(folder, 1280), (folder, 360)])
    {
        let page = survey(&results, folder, width);
        let context = format!("{folder} at {width}: {page:#}");
        let verdict = if folder == "pass" { "pass" } else { "fail" };
        assert!(
            page["verdict"] == verdict && page["first_section"] == verdict && page["first_cell"] == verdict,
            "{context}"
        );
        assert!(
            page["overflow"] == 0
                && page["foreign_elements"] == 0
                && page["smallest_label"].as_f64() > Some(9.0),
            "{context}"
        );
        assert_eq!(page["shows_markup"], folder == "hostile", "{context}");
        if folder != "hostile" {
            assert_eq!(page["clipped_labels"], Value::Array(Vec::new()), "{context}");
            let has = |title: &str| {
                page["charts"].as_array().unwrap().iter().any(|own| own.as_str().unwrap().starts_with(title))
            };
            let always = [
                "Error against budget",
                "Error by layer",
                "Fault scorecard",
                "Roofline",
                "Throughput by size",
                "Time over",
            ];
            assert!(
                always.into_iter().all(has) && has("Where the error lies") == (folder == "fail"),
                "{context}"
            );
        }
    }
}
