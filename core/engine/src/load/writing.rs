//! Tells a save on disk that is still being written from one that was cut short. A store shows no half-written file.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ckpt_audit_formats::{Checkpoint, Format};
use ckpt_audit_sdk::Observed;

use crate::discover::is_written_by_saving;

/// A writer on another machine is taken to be gone when a file has not changed for this long.
const PATIENCE: Duration = Duration::from_millis(500);

/// Replaces what looks like damage, where its writer has only not finished.
pub(super) fn excuse(files: &mut [Checkpoint], folder: &Path) {
    let has = |file: &Checkpoint, kinds: &[Observed]| file.observations.iter().any(|seen| kinds.contains(&seen.kind));
    let is_cut = |file: &&Checkpoint| has(file, &[Observed::Truncated, Observed::Malformed, Observed::NotACheckpoint]);
    let cut_parts = |file: &Checkpoint| -> Vec<PathBuf> {
        file.rank_files.iter().chain([file]).filter(is_cut).map(|part| part.path.clone()).collect()
    };
    let lacks_files = |file: &Checkpoint| file.format == Format::Weightless || has(file, &[Observed::MissingShard]);

    let mut watched: Vec<_> = files.iter().flat_map(cut_parts).collect();
    if files.iter().any(lacks_files) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        watched.extend(entries.map(|entry| entry.path()).filter(|path| is_written_by_saving(path)));
    }
    let mut busy = busy(&watched);
    let has_changed = |file: &&Checkpoint| is_cut(file) && file.path.is_file() && file.reopen().is_err();
    busy.extend(files.iter().filter(has_changed).map(|file| file.path.clone()));
    for file in files {
        if lacks_files(file) && !busy.is_empty() || cut_parts(file).iter().any(|path| busy.contains(path)) {
            *file = Checkpoint::being_written(&file.path);
        }
    }
}

fn busy(paths: &[PathBuf]) -> HashSet<PathBuf> {
    let state = |path: &PathBuf| path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
    let before: Vec<_> = paths.iter().map(state).collect();
    let Some(&(newest, _)) = before.iter().flatten().max() else { return HashSet::new() };
    std::thread::sleep(PATIENCE.saturating_sub(SystemTime::now().duration_since(newest).unwrap_or_default()));
    let open = open_for_writing();
    let is_busy = |(path, before): &(&PathBuf, _)| {
        state(path) != *before || path.canonicalize().is_ok_and(|path| open.contains(&path))
    };
    paths.iter().zip(before).filter(is_busy).map(|(path, _)| path.clone()).collect()
}

/// The files that this user's processes on this machine are writing, where the system says.
fn open_for_writing() -> HashSet<PathBuf> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    // A descriptor's link has the permissions that its file was opened with.
    let writes = |link: &fs::DirEntry| link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
    let descriptors = entries("/proc".into()).flat_map(|process| entries(process.path().join("fd")));
    descriptors.filter(writes).filter_map(|link| link.path().read_link().ok()).collect()
}
