//! `docs/engines.md` is what the goldens' results say.

mod blocks;
mod table;

use std::path::Path;

use blocks::engine_table;

#[test]
fn the_engines_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/engines.md");
    let page = engine_table().unwrap().to_string();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        dsconform_tensor::write_atomically(&path, page.as_bytes()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap().replace("\r\n", "\n") == page,
        "docs/engines.md is stale: run `UPDATE_DOCS=1 cargo test --workspace --test engines_page`"
    );
}
