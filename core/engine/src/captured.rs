//! Captured steps among the inputs. Each is one checkpoint, whatever the names of its files suggest.

use std::path::{Path, PathBuf};

use ckpt_audit_formats::captured::{self, MANIFEST, ROWS};
use ckpt_audit_store as store;

use crate::discover::Input;
use crate::load::Opened;

/// Opens the input's captured steps, and takes their files out of it. One file named alone is read as itself.
pub(crate) fn take(input: &mut Input) -> Vec<Opened> {
    let is_lone_file = input.units.len() == 1 && store::is_file(&input.path) && !input.path.ends_with(MANIFEST);
    let mut folders: Vec<PathBuf> = Vec::new();
    input.units.retain(|unit| {
        let is_captured = !is_lone_file && store::is_taken(&unit.folder.join(MANIFEST));
        folders.extend((is_captured && !folders.contains(&unit.folder)).then(|| unit.folder.clone()));
        !is_captured
    });
    let open = |folder: PathBuf| {
        let label = if folder == Path::new("") { ".".into() } else { folder.clone() };
        Opened { label, files: captured::open(&folder), folder, ..Opened::default() }
    };
    let mut steps: Vec<_> = folders.into_iter().map(open).collect();
    steps.sort_by_key(|step| !is_at_fault(step));
    steps
}

/// Whether, of several ranks that stopped together, it is one whose own passes broke.
pub(crate) fn is_at_fault(step: &Opened) -> bool {
    let manifest = captured::manifest(&step.files).map(|file| &file.metadata);
    manifest.is_some_and(|it| it.get("ranks_at_fault").items().contains(it.get("rank")))
}

/// The step's batch as a data file, if it had token ids and labels.
pub(crate) fn rows_of(opened: &Opened) -> Option<PathBuf> {
    let manifest = captured::manifest(&opened.files)?;
    let is_damaged = opened.files.iter().any(|file| file.name() == ROWS);
    Some(opened.folder.join(ROWS))
        .filter(|path| captured::lists(&manifest.metadata, ROWS) && store::exists(path) && !is_damaged)
}
