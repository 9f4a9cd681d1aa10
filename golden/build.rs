//! Rebuilds the crate when a golden is added, changed or removed.

fn main() {
    println!("cargo::rerun-if-changed=data");
}
