//! Sorts the files under some paths into checkpoints, by their names alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::foreign_format;
use ckpt_audit_formats::shards::{ShardName, is_index_name};
use walkdir::WalkDir;

const CHECKPOINT_EXTENSIONS: &[&str] = &["safetensors", "pt", "pth", "ckpt", "sft", "pdparams", "pdopt"];
/// Checkpoints use these, and so do datasets and caches.
const SHARED_EXTENSIONS: &[&str] = &["bin", "pkl", "pickle", "tar", "th", "torch"];
/// What a shell's `folder/*` passes along with the checkpoint.
const TEXT_EXTENSIONS: &[&str] = &["json", "md", "txt", "jinja", "model", "yaml", "yml", "py", "log"];
/// The names that Hugging Face libraries load, most preferred first.
const MODEL_STEMS: &[&str] = &["adapter_model", "model", "pytorch_model", "diffusion_pytorch_model"];
/// Training state that is saved beside a model.
const COMPANION_STEMS: &[&str] = &["optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args"];

/// One checkpoint: a model's weights, with the state and settings saved beside them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unit {
    /// What to call it: its file, or its folder.
    pub label: PathBuf,
    pub folder: PathBuf,
    /// The shard index, which names more files.
    pub index: Option<PathBuf>,
    pub files: Vec<Candidate>,
    /// Whether a folder held these as shards, so that all of them should be there.
    pub is_shard_set: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub path: PathBuf,
    pub expectation: Expectation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expectation {
    /// Its name says that it is part of a checkpoint, so other content is damage.
    Checkpoint,
    /// The user named it, and its name says nothing.
    Named,
    /// It was found in a folder, and may be something else.
    Possible,
}

/// The checkpoints under one folder, or among the files named from one folder.
#[derive(Debug, Default)]
pub(crate) struct Input {
    pub path: PathBuf,
    pub units: Vec<Unit>,
    /// Weights that are not read, each with the reason.
    pub passed_over: Vec<String>,
    pub errors: Vec<String>,
}

pub(crate) fn discover(paths: &[PathBuf]) -> Vec<Input> {
    let mut inputs: Vec<(Input, Vec<PathBuf>)> = Vec::new();
    for path in paths {
        let mut input = Input { path: path.clone(), ..Input::default() };
        match path.metadata() {
            Err(error) => input.errors.push(format!("{}: {error}; check the path", path.display())),
            Ok(metadata) if metadata.is_dir() => walk(&mut input),
            Ok(_) => {
                match inputs
                    .iter_mut()
                    .find(|(_, named)| named.first().is_some_and(|first| first.parent() == path.parent()))
                {
                    Some((_, named)) if named.contains(path) => {}
                    Some((_, named)) => named.push(path.clone()),
                    None => inputs.push((input, vec![path.clone()])),
                }
                continue;
            }
        }
        inputs.push((input, Vec::new()));
    }
    for (input, named) in inputs.iter_mut().filter(|(_, named)| !named.is_empty()) {
        let has_checkpoint = named.iter().any(|path| expectation_of(path) == Some(Expectation::Checkpoint));
        let is_sidecar = |path: &Path| {
            has_checkpoint && TEXT_EXTENSIONS.contains(&extension(path).as_str()) && !is_index_name(&name(path))
        };
        let candidate = |path: &PathBuf| {
            let expectation = expectation_of(path).filter(|known| *known == Expectation::Checkpoint);
            Candidate { path: path.clone(), expectation: expectation.unwrap_or(Expectation::Named) }
        };
        let candidates = named.iter().filter(|path| !is_sidecar(path)).map(candidate).collect();
        input.units = group(named[0].parent().unwrap_or(Path::new("")), candidates, false);
    }
    inputs.into_iter().map(|(input, _)| input).collect()
}

fn walk(input: &mut Input) {
    let mut folders: BTreeMap<_, (PathBuf, Vec<Candidate>)> = BTreeMap::new();
    // The Hugging Face cache links each file of a snapshot to a blob.
    let walk =
        WalkDir::new(&input.path).follow_links(true).sort_by_key(|entry| natural_order(entry.path())).into_iter();
    let is_foreign_tree = |path: &Path| name(path).starts_with('.') || path.join("pyvenv.cfg").exists();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_foreign_tree(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => {
                let (path, folder) = (entry.path().to_owned(), entry.path().parent().unwrap_or(Path::new("")));
                let files =
                    &mut folders.entry(natural_order(folder)).or_insert_with(|| (folder.to_owned(), Vec::new())).1;
                match (expectation_of(&path), foreign_format(&path)) {
                    (Some(expectation), _) => files.push(Candidate { path, expectation }),
                    (None, Some(format)) => {
                        input.passed_over.push(format!("{}: {format} files are not read", path.display()))
                    }
                    (None, None) => {}
                }
            }
            Err(error) if error.loop_ancestor().is_some() => {}
            Err(error) => {
                let path = error.path().unwrap_or(&input.path);
                if path.is_symlink() && !path.exists() {
                    let broken =
                        format!("{}: it links to a file that is gone; download or copy it again", path.display());
                    input.errors.extend((expectation_of(path) == Some(Expectation::Checkpoint)).then_some(broken));
                } else {
                    input.errors.push(format!(
                        "{}: {}",
                        path.display(),
                        error.io_error().map_or(error.to_string(), ToString::to_string)
                    ));
                }
            }
        }
    }
    input.units = folders.into_values().flat_map(|(folder, candidates)| group(&folder, candidates, true)).collect();
}

/// Groups one folder's candidates. Its training state goes with the model that a library would load from it.
fn group(folder: &Path, candidates: Vec<Candidate>, is_whole_folder: bool) -> Vec<Unit> {
    let unit = |label: &Path| Unit { label: label.to_owned(), folder: folder.to_owned(), ..Unit::default() };
    let (indexes, files): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|file| is_index_name(&name(&file.path)));
    let (companions, mut weights): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| has_stem(&file.path, COMPANION_STEMS).is_some());

    let mut units = Vec::new();
    for index in indexes {
        let named = ckpt_audit_formats::shards::named_by(&ckpt_audit_formats::json::open(&index.path));
        weights.retain(|file| !named.contains(&name(&file.path)));
        units.push(Unit { index: Some(index.path.clone()), ..unit(&index.path) });
    }
    let has_index = !units.is_empty();
    let mut families = BTreeMap::new();
    for file in weights {
        let family = ShardName::parse(&name(&file.path)).map(|shard| shard.family());
        let place = family.clone().map_or(units.len(), |family| *families.entry(family).or_insert(units.len()));
        if place == units.len() {
            units.push(Unit { is_shard_set: family.is_some() && is_whole_folder && !has_index, ..unit(&file.path) });
        }
        units[place].files.push(file);
    }

    let preference = |unit: &Unit| {
        (has_stem(&unit.label, MODEL_STEMS).unwrap_or(usize::MAX), !name(&unit.label).contains("safetensors"))
    };
    units.sort_by_key(preference);
    // Beside several models with names of their own, nothing says whose state it is.
    let has_owner =
        units.len() == 1 || units.first().is_some_and(|first| has_stem(&first.label, MODEL_STEMS).is_some());
    if !has_owner && (!companions.is_empty() || is_whole_folder && folder.join("trainer_state.json").is_file()) {
        units.insert(0, unit(companions.first().map_or(folder, |first| &first.path)));
    }
    let count = units.len();
    if let Some(first) = units.first_mut() {
        first.files.extend(companions);
        if is_whole_folder {
            first.files.extend(sidecar(folder, "trainer_state.json", Expectation::Checkpoint));
        }
        if is_whole_folder && count == 1 {
            first.label = folder.to_owned();
        }
    }
    for unit in &mut units {
        let stem = has_stem(
            unit.index.as_ref().or(unit.files.first().map(|file| &file.path)).unwrap_or(&unit.label),
            MODEL_STEMS,
        );
        unit.files.extend(sidecar(
            folder,
            "config.json",
            if stem.is_some() { Expectation::Checkpoint } else { Expectation::Possible },
        ));
        if stem == Some(0) || count == 1 && is_whole_folder {
            unit.files.extend(sidecar(folder, "adapter_config.json", Expectation::Checkpoint));
        }
    }
    units
}

fn sidecar(folder: &Path, name: &str, expectation: Expectation) -> Option<Candidate> {
    Some(Candidate { path: folder.join(name), expectation }).filter(|file| file.path.is_file())
}

fn expectation_of(path: &Path) -> Option<Expectation> {
    let (name, extension) = (name(path).to_lowercase(), extension(path));
    let is_known_name = has_stem(path, &MODEL_STEMS[2..])
        .or(has_stem(path, &MODEL_STEMS[..1]))
        .or(has_stem(path, COMPANION_STEMS))
        .is_some();
    match extension.as_str() {
        _ if is_index_name(&name) || name.ends_with(".pth.tar") || name.ends_with(".pt.tar") => {
            Some(Expectation::Checkpoint)
        }
        known if CHECKPOINT_EXTENSIONS.contains(&known) => Some(Expectation::Checkpoint),
        "bin" | "pkl" if is_known_name => Some(Expectation::Checkpoint),
        shared => SHARED_EXTENSIONS.contains(&shared).then_some(Expectation::Possible),
    }
}

/// Which of `stems` a file is named after: `model.fp16.safetensors`, `model-00001-of-00002.bin`, `rng_state_3.pth`.
fn has_stem(path: &Path, stems: &[&str]) -> Option<usize> {
    let name = name(path);
    let stem = name.split('.').next().unwrap_or_default();
    let stem = match ShardName::parse(&name) {
        Some(_) => stem.split('-').next().unwrap_or_default(),
        None if stems == COMPANION_STEMS => stem.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_'),
        None => stem,
    };
    stems.iter().position(|known| *known == stem)
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A key that puts `checkpoint-9` before `checkpoint-10`.
fn natural_order(path: &Path) -> Vec<(String, u64)> {
    let text = path.to_string_lossy();
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(String::from_utf8_lossy);
    let key = runs.map(|run| run.parse().map_or_else(|_| (run.to_string(), 0), |number| (String::new(), number)));
    key.chain([(String::new(), 0), (text.to_string(), 0)]).collect()
}
