//! Finds on this machine what a command line or a config only names.

use std::path::{Path, PathBuf};

use ckpt_audit_recipe::{Given, Named, NamedData};
use ckpt_audit_store as store;

use crate::discover::{name, natural_order, words};
use crate::{PolicyFile, Request, hub};

impl Request {
    /// Admits the URLs among its paths, which must be as the user typed them. Takes a path that does not exist for the
    /// id of a cached model, if there is one.
    pub fn located(mut self) -> Result<Self, String> {
        let policy = if let PolicyFile::Named(path) = &mut self.gate.file { Some(path) } else { None };
        let others = [&mut self.data, &mut self.log, &mut self.base].into_iter().flatten().chain(policy);
        for path in self.paths.iter_mut().chain(&mut self.configs).chain(others) {
            *path = store::admit(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        }
        let is_absent = |path: &&mut PathBuf| !store::is_url(path) && !store::is_taken(path);
        for path in self.paths.iter_mut().chain(&mut self.base).filter(is_absent) {
            if let Some(cached) = path.to_str().and_then(|id| hub::model(id, "main")) {
                *path = cached;
            }
        }
        Ok(self)
    }
}

/// A file that a store failed to tell of was taken for absent, so the job is not done.
pub(crate) fn add_failed_requests(errors: &mut Vec<String>) {
    for (path, cause) in store::take_failures() {
        if !errors.iter().any(|error| error.contains(&cause)) {
            errors.push(format!("{}: {cause}", path.display()));
        }
    }
}

/// Gives a request with no path the model that its configs name. A log can be checked with none.
pub(crate) fn with_model(request: &Request, given: &Given) -> Result<Request, String> {
    let find = |Named { name, place }: Named| {
        if store::is_url(name.as_ref()) {
            return Err(format!(
                "{place} names {name}, and a URL in a file is not followed; give it on the command line"
            ));
        }
        given.find(&name).or_else(|| hub::model(&name, "main")).ok_or_else(|| {
            format!(
                "{place} names {name}, which is neither on disk nor in the Hugging Face cache; \
                 download it, or give its folder: audit FOLDER --config FILE"
            )
        })
    };
    let mut request = request.clone();
    match (given.model().map(find).transpose()?, given.adapter().map(find).transpose()?) {
        (model, Some(adapter)) => (request.paths, request.base) = (vec![adapter], request.base.or(model)),
        (Some(model), None) => request.paths = vec![model],
        (None, None) if request.log.is_some() => {}
        (None, None) => {
            let config = request.configs.last().map(|path| format!("{}: ", path.display())).unwrap_or_default();
            return Err(format!("{config}it names no model; give a checkpoint file or folder too"));
        }
    }
    Ok(request)
}

/// Training data, with the settings under which its rows are read.
pub(crate) struct Source {
    pub path: Option<PathBuf>,
    pub given: Given,
}

/// The data of `--data`, read as the configs describe it. One that they do not name is read as the only one that they do.
pub(crate) fn given_data(path: Option<&PathBuf>, given: Given) -> Source {
    let named = path.map(|_| given.datasets()).unwrap_or_default();
    let is_it = |data: &&NamedData| {
        let is_same = |found: &PathBuf| Some(store::canonical(found)) == path.map(|path| store::canonical(path));
        files_of(data, &given).iter().any(is_same)
    };
    let by_name = || named.iter().find(|data| path.is_some_and(|path| name(path) == name(data.source.name.as_ref())));
    let described = named.iter().find(is_it).or_else(by_name).or(named.first().filter(|_| named.len() == 1));
    Source { path: path.cloned(), given: described.map(|data| given.for_data(data)).unwrap_or(given) }
}

/// Each data set that the configs name, and why any is not read.
pub(crate) fn named_data(given: Given) -> (Vec<Source>, Vec<String>) {
    let (mut sources, mut unread) = (Vec::new(), Vec::new());
    for data in given.datasets() {
        let (files, Named { name, place }) = (files_of(&data, &given), &data.source);
        if files.is_empty() {
            let cause = "which is neither on disk nor in the Hugging Face cache; give its rows with --data";
            unread.push(format!("{place} names the data {name}, {cause}"));
        }
        sources.extend(files.into_iter().map(|path| Source { path: Some(path), given: given.for_data(&data) }));
    }
    if sources.is_empty() {
        sources.push(Source { path: None, given });
    }
    (sources, unread)
}

/// A file, a folder of shards, or else the text files of a folder's training split.
fn files_of(data: &NamedData, given: &Given) -> Vec<PathBuf> {
    let named = &data.source.name;
    let Some(path) = given.find(named).or_else(|| hub::dataset(named, data.subset.as_deref())) else {
        return Vec::new();
    };
    let with_ending = |endings: &[&str]| {
        let entries =
            [path.clone(), path.join("data"), path.join("train")].into_iter().flat_map(|it| store::paths_in(&it));
        let has_ending = |file: &PathBuf| file.extension().is_some_and(|end| endings.iter().any(|it| end == *it));
        entries.filter(has_ending).collect::<Vec<_>>()
    };
    if !store::is_folder(&path)
        || !with_ending(&["parquet", "arrow", "feather"]).is_empty()
        || store::exists(&path.join("dataset_dict.json"))
    {
        return vec![path];
    }
    let has_word = |file: &Path, wanted: &[&str]| words(&name(file)).iter().any(|word| wanted.contains(&word.as_str()));
    let mut files = with_ending(&["json", "jsonl", "csv", "tsv"]);
    files.retain(|file| !has_word(file, &["test", "validation", "valid", "val", "dev", "eval", "info", "infos"]));
    if files.iter().any(|file| has_word(file, &["train"])) {
        files.retain(|file| has_word(file, &["train"]));
    }
    files.sort_by_cached_key(|file| natural_order(file));
    files
}
