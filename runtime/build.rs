//! Builds the libraries that have NVIDIA's names. Each only forwards its calls to this crate's library, which therefore
//! holds one device however many of them a process loads.

use std::path::PathBuf;
use std::{env, fs};

/// Each library's name, the list of what it exports, and its CUDA release.
const STAND_INS: [(&str, &str, u32); 5] = [
    ("libcuda.so.1", "cuda", 13),
    ("libcudart.so.12", "cudart", 12),
    ("libcudart.so.13", "cudart", 13),
    ("libnvidia-ml.so.1", "nvml", 13),
    // DeepGEMM makes a handle whether or not it will use one.
    ("libdsconform_cublas.so", "cublas", 13),
];

fn main() {
    println!("cargo::rerun-if-changed=stand_ins");
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return;
    }
    // With this name the stand-ins bind to the copy that is loaded, and not to another on the library path.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdsconform_runtime.so");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let link = |name: &str, source: String, flags: &[String]| {
        fs::write(out.join("source.c"), source).unwrap();
        let mut compiler = cc::Build::new().opt_level(0).debug(false).get_compiler().to_command();
        compiler.current_dir(&out).args(["-shared", "-s", "source.c", "-o", name]);
        let status = compiler.arg(format!("-Wl,-soname,{name}")).args(flags).status().unwrap();
        assert!(status.success(), "cannot build {name}");
    };
    // The real one is not built yet, and the linker needs only its name.
    link("libdsconform_runtime.so", String::new(), &[]);
    for (name, list, release) in STAND_INS {
        let names = fs::read_to_string(format!("stand_ins/{list}.txt")).unwrap();
        let entries = String::from_iter(names.split_whitespace().map(|name| format!("FORWARD({name})\n")));
        let mut flags = vec![
            format!("-DRELEASE={release}"),
            "-Wl,--no-as-needed,-rpath,$ORIGIN".into(),
            "libdsconform_runtime.so".into(),
        ];
        // Programs ask for the runtime's symbols in a version that has the library's name.
        flags.extend((list == "cudart").then(|| "-Wl,--default-symver".into()));
        link(name, fs::read_to_string("stand_ins/forward.h").unwrap() + &entries, &flags);
    }
}
