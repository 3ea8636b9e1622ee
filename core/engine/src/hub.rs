//! Models and data sets in the local Hugging Face cache. Nothing is downloaded.

use std::path::{Component, Path, PathBuf};

use ckpt_audit_store::hub_home;

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// `kind` is `models` or `datasets`.
fn snapshot(kind: &str, id: &str, revision: &str) -> Option<PathBuf> {
    let hub = variable("HF_HUB_CACHE")
        .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(hub_home()?.join("hub")));
    let repository =
        hub.filter(|_| is_plain(id) && is_plain(revision))?.join(format!("{kind}--{}", id.replace('/', "--")));
    let commit =
        std::fs::read_to_string(repository.join("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
    Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
}

pub(crate) fn model(id: &str, revision: &str) -> Option<PathBuf> {
    snapshot("models", id, revision)
}

/// The folder of its Arrow files as `load_dataset` last left them, or else of its files as they were downloaded. An
/// id may go on with a file's path.
pub(crate) fn dataset(id: &str, subset: Option<&str>) -> Option<PathBuf> {
    let parts: Vec<_> = id.splitn(3, '/').collect();
    if let [owner, name, file] = parts[..] {
        return Some(snapshot("datasets", &format!("{owner}/{name}"), "main")?.join(file)).filter(|it| it.exists());
    }
    let downloaded = || {
        let folder = snapshot("datasets", id, "main")?;
        Some(subset.map_or(folder.clone(), |subset| folder.join(subset))).filter(|folder| folder.is_dir())
    };
    prepared(id, subset).or_else(downloaded)
}

/// They are in `owner___name/subset/version/hash`, with the name in snake case.
fn prepared(id: &str, subset: Option<&str>) -> Option<PathBuf> {
    let root = variable("HF_DATASETS_CACHE").or_else(|| Some(hub_home()?.join("datasets")))?;
    let folders = |path: &Path| {
        let entries = path.read_dir().into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect::<Vec<_>>()
    };
    let letters = |name: &str| name.replace("___", "/").replace('_', "").to_lowercase();
    let own = folders(&root).into_iter().find(|folder| letters(&crate::discover::name(folder)) == letters(id))?;
    let subset = match (subset, &folders(&own)[..]) {
        (None, [only]) => only.clone(),
        _ => own.join(subset.unwrap_or("default")),
    };
    let builds = folders(&subset).into_iter().flat_map(|version| folders(&version));
    let finished = |folder: PathBuf| Some((folder.join("dataset_info.json").metadata().ok()?.modified().ok()?, folder));
    builds.filter_map(finished).max().map(|(_, folder)| folder)
}
