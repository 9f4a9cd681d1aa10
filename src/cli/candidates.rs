//! The flags that name users' kernels, for `check` and `bench`.

use std::path::PathBuf;

use dsconform::Device;

#[derive(clap::Args)]
pub struct CandidateFlags {
    /// Run the kernel that this manifest (a TOML file) names, in place of the built-in ones; may be repeated
    #[arg(long = "candidate", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Where candidates run: cpu, gpu or emulator [default: as their manifests say, or a GPU if there is one]
    #[arg(long, requires = "files")]
    pub device: Option<Device>,
}
