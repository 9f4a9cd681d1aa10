//! Where two models' settings differ. Configs are compared by what they resolve to, so spellings do not matter.

use std::collections::{BTreeMap, BTreeSet};

use dsconform_reference::ModelSettings;
use serde_json::{Value, json};

/// One line for each difference. Layers that share one are named together.
pub(super) fn differences([a, b]: [&ModelSettings; 2]) -> Vec<String> {
    let mut lines = Vec::new();
    let whole = |settings: &ModelSettings| {
        let mut whole = json!(settings);
        // Whether MTP modules and an untied head are present is decided from the tensors.
        whole["layers"] = json!(settings.layers.len());
        whole["prediction_layers"] = Value::Null;
        whole["tied_embeddings"] = Value::Null;
        whole
    };
    walk("", [&whole(a), &whole(b)], &mut lines);

    let mut layers_of: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    let pairs = a.layers.iter().zip(&b.layers).chain(a.prediction_layers.iter().zip(&b.prediction_layers));
    for (layer, (a, b)) in pairs.enumerate() {
        let mut own = Vec::new();
        walk("", [&json!(a), &json!(b)], &mut own);
        own.into_iter().for_each(|line| layers_of.entry(line).or_default().push(layer));
    }
    lines.extend(layers_of.into_iter().map(|(line, layers)| match layers[..] {
        [layer] => format!("{line} in layer {layer}"),
        _ => format!("{line} in {} layers, from layer {}", layers.len(), layers[0]),
    }));
    lines
}

fn walk(path: &str, [a, b]: [&Value; 2], lines: &mut Vec<String>) {
    match (a, b) {
        (Value::Object(_), Value::Object(_)) if a["kind"] != b["kind"] => {
            walk(path, [&a["kind"], &b["kind"]], lines)
        }
        (Value::Object(keys_a), Value::Object(keys_b)) => {
            for key in keys_a.keys().chain(keys_b.keys()).collect::<BTreeSet<_>>() {
                walk(format!("{path}.{key}").trim_start_matches('.'), [&a[key], &b[key]], lines);
            }
        }
        _ if a != b => lines.push(format!("`{path}` is {a} against {b}")),
        _ => {}
    }
}
