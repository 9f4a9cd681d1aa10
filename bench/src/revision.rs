//! The commit that a run's figures belong to.

use std::path::Path;
use std::process::Command;

use dsconform_reports::Revision;

use crate::Selection;

/// The revision of the first candidate's repository, or else that of this build's own kernels.
pub(crate) fn of(selection: &Selection) -> Revision {
    selection.candidate_files().first().map_or_else(of_build, |file| of_folder(&file.with_file_name(".")))
}

fn of_build() -> Revision {
    let built = env!("DSCONFORM_REVISION");
    let commit = built.strip_suffix("-dirty").unwrap_or(built);
    Revision {
        commit: Some(commit.to_owned()).filter(|commit| !commit.is_empty()),
        dirty: commit != built || dsconform_kernels::ptx::differs_from_build(),
    }
}

/// What `git ARGUMENTS` prints in `folder`, if it succeeds.
pub(crate) fn git(folder: &Path, arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").arg("--no-optional-locks").args(arguments).current_dir(folder).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn of_folder(folder: &Path) -> Revision {
    // Results and caches lie untracked in most trees.
    let changes = git(folder, &["status", "--porcelain", "--untracked-files=no"]);
    Revision {
        commit: git(folder, &["rev-parse", "HEAD"]),
        dirty: changes.is_some_and(|changes| !changes.is_empty()),
    }
}
