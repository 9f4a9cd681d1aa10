//! NVIDIA's tools, installed with pip into the user's cache.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// A pinned package.
pub(super) struct Wheel {
    /// What it is wanted for, which names its folder.
    pub tool: &'static str,
    pub package: &'static str,
    pub version: &'static str,
    /// The pinned packages that it needs in the same folder, as pip names them.
    pub beside: &'static [&'static str],
}

/// The project's folder in the user's cache. `advice` says how to do without it.
pub(super) fn cache_folder(purpose: &str, advice: &str) -> Result<PathBuf, String> {
    let cache = dsconform_tensor::user_cache_folder().map(|folder| folder.join("dsconform"));
    cache.ok_or(format!("there is no cache folder for {purpose}: set XDG_CACHE_HOME, or {advice}"))
}

/// The first pip that starts. An environment that uv made has none of its own.
fn installer() -> Option<Command> {
    let python = if cfg!(windows) { "python" } else { "python3" };
    let choices: [(&str, &[&str]); 3] = [(python, &["-m", "pip"]), ("uv", &["pip"]), ("pip3", &[])];
    choices.into_iter().find_map(|(program, arguments)| {
        let help = Command::new(program).args(arguments).arg("--help").output().ok()?;
        let mut command = Command::new(program);
        command.args(arguments);
        help.status.success().then_some(command)
    })
}

impl Wheel {
    /// Its folder in the cache, which appears whole or not at all, so builds can run side by side. `advice` says how a
    /// user names a copy of their own.
    pub fn installed(&self, advice: &str) -> Result<PathBuf, String> {
        let Self { tool, package, version, beside } = self;
        let cache = cache_folder(tool, advice)?;
        let folder = cache.join(format!("{tool}-{version}"));
        if folder.exists() {
            return Ok(folder);
        }
        let failed = |cause: String| {
            format!(
                "cannot install {package}=={version} in {}: {cause}\nInstall it elsewhere and {advice}",
                cache.display()
            )
        };
        let staging = fs::create_dir_all(&cache).and_then(|()| dsconform_tensor::Scratch::within(&cache));
        let staging = staging.map_err(|error| failed(error.to_string()))?;
        let pip = installer()
            .ok_or_else(|| failed("neither pip nor uv is on the path".to_owned()))?
            .args(["install", "--quiet", "--no-deps", "--only-binary=:all:", "--target"])
            .arg(staging.path())
            .arg(format!("{package}=={version}"))
            .args(*beside)
            .output()
            .map_err(|error| failed(error.to_string()))?;
        if !pip.status.success() {
            return Err(failed(String::from_utf8_lossy(&pip.stderr).trim().to_owned()));
        }
        match fs::rename(staging.path(), &folder) {
            Err(error) if !folder.exists() => Err(failed(error.to_string())),
            _ => Ok(folder),
        }
    }
}
