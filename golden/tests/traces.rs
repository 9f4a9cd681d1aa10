//! The trace reader and the embedded goldens.

use std::path::Path;

use dsconform_golden::{Golden, TRACE_FORMAT, Trace};
use dsconform_tensor::{DType, Tensor, TensorFile};

fn file(columns: &[(&str, &[i64])]) -> TensorFile {
    let tensor = |values: &[i64]| Tensor::from_fn(DType::I64, &[values.len()], |index| values[index] as f64);
    TensorFile {
        tensors: columns.iter().map(|(name, values)| (name.to_string(), tensor(values))).collect(),
        ..Default::default()
    }
}

#[test]
fn every_golden_records_its_provenance() {
    for Golden { trace, .. } in Golden::all().unwrap() {
        assert_eq!(trace.text("format").unwrap(), TRACE_FORMAT);
        // A folder is named after the package that was installed, which for llama.cpp is its Python bindings.
        let engine = trace.text("engine").unwrap().replace("llama.cpp", "llama-cpp-python");
        let folder = format!("{engine}-{}/", trace.text("engine_version").unwrap());
        assert!(trace.name.starts_with(&folder), "{}", trace.name);
        assert!(trace.text("command").unwrap().contains("golden/capture/"));
        assert!(trace.json::<serde_json::Value>("versions").unwrap()["python"].is_string());
    }
}

#[test]
fn goldens_stay_small_enough_to_embed() {
    let entries = |folder: &Path| std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    let folders = entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("data"));
    let bytes: u64 =
        folders.flat_map(|folder| entries(&folder.path())).map(|file| file.metadata().unwrap().len()).sum();
    assert!((1..8_000_000).contains(&bytes), "{bytes} bytes");
}

#[test]
fn interleaved_sequences_are_sorted_into_passes() {
    let columns =
        [("input_ids", &[5, 6, 7, 8, 9][..]), ("sequence_ids", &[1, 1, 0, 1, 0]), ("step", &[0, 0, 0, 1, 1])];
    let trace = Trace::new("batch", file(&columns)).unwrap();
    let rows: Vec<_> = trace.passes.iter().map(|pass| pass.rows.as_slice()).collect();
    assert_eq!(rows, [&[2][..], &[4], &[0, 1], &[3]]);
    assert_eq!(trace.positions, [0, 1, 0, 2, 1]);
}

#[test]
fn inconsistent_traces_are_refused() {
    let cause = |file| Trace::new("bad", file).unwrap_err().cause;
    assert!(cause(file(&[])).contains("input_ids"));
    assert!(cause(file(&[("input_ids", &[1, -2])])).contains("-2"));
    assert!(cause(file(&[("input_ids", &[1, 2]), ("positions", &[0])])).contains("positions"));
    let mut newer = file(&[("input_ids", &[1])]);
    newer.metadata.insert("format".to_owned(), "dsconform-trace-2".to_owned());
    assert!(cause(newer).contains("dsconform-trace-2"));
}
