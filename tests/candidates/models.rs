//! `check --config`.

use dsconform_checkpoint::presets::small_keys;
use dsconform_reference::Family;
use serde_json::{Value, json};

use super::common::{Run, dsconform, dsconform_in};
use super::{assert_says, cases, ptx};

fn check(family: Family, changes: Value, arguments: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), small_keys(family, changes).to_string()).unwrap();
    // Right for the published epsilon alone.
    std::fs::write(folder.path().join("own.toml"), ptx::manifest().replace("'epsilon'", "1e-6")).unwrap();
    dsconform_in(folder.path(), &[&["check", "--config", "config.json"], arguments].concat())
}

#[test]
fn each_family_gets_the_cases_of_its_own_blocks() {
    for family in [Family::V1, Family::V2, Family::V3, Family::V32, Family::V4] {
        let run = check(family, json!({}), &["--backend", "cpu"]);
        assert_eq!(run.code, 0, "{family:?}: {}", run.json);
        assert!(cases(&run).iter().all(|case| case["name"].as_str().unwrap().contains("/config-")));
        let all = format!("{}{}", run.json["cases"], run.json["skipped"]);
        let has_latents = matches!(family, Family::V2 | Family::V3 | Family::V32);
        assert_eq!([all.contains("mla/decode"), all.contains("hc/pre")], [has_latents, family == Family::V4]);
    }
}

#[test]
fn a_kernel_with_a_built_in_setting_fails_only_on_a_model_that_has_another() {
    let with_epsilon =
        |epsilon| check(Family::V3, json!({"rms_norm_eps": epsilon}), &["--candidate", "own.toml"]);
    assert_eq!(with_epsilon(1e-6).code, 0);
    let run = with_epsilon(1e-5);
    assert_eq!(run.code, 1);
    assert_says(&run.json["cases"], "--config config.json --candidate own.toml");
}

#[test]
fn a_missing_config_is_named() {
    assert_says(&dsconform(&["check", "--config", "./absent.json"]).json["error"], "absent.json");
}
