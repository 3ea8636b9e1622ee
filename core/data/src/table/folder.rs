//! Finds the shards of a dataset's training split in its folder.

use std::path::{Path, PathBuf};

use ckpt_audit_sdk::text;
use ckpt_audit_store as store;

use crate::Error;
use crate::model::read_json;

const OTHER_SPLITS: [&str; 6] = ["test", "validation", "valid", "val", "dev", "eval"];

/// The split's folder, and its files in the order of their rows.
pub fn shards(folder: &Path) -> Result<(PathBuf, Vec<PathBuf>), Error> {
    let dict = folder.join("dataset_dict.json");
    let folder = if store::is_file(&dict) { training_split(&dict)? } else { folder.to_owned() };
    let state = folder.join("state.json");
    let files = if store::is_file(&state) || store::is_file(&dict) { listed(&state)? } else { loose(&folder)? };
    Ok((folder, files))
}

fn training_split(dict: &Path) -> Result<PathBuf, Error> {
    let splits: Vec<_> = read_json(dict)?.get("splits").items().iter().map(ToString::to_string).collect();
    let named = |is_it: fn(&str) -> bool| the_only(splits.iter().filter(|split| is_it(split)));
    match named(|split| split == "train").or_else(|| named(is_training)).or_else(|| named(|_| true)) {
        Some(split) => beside(dict, split),
        None => {
            let splits = text::list(&splits, 8);
            Err(Error::new(dict, format!("no one split is `train` ({splits}); give --data the folder of one")))
        }
    }
}

/// The files that `save_to_disk` wrote, without the caches that `map` leaves beside them.
fn listed(state: &Path) -> Result<Vec<PathBuf>, Error> {
    let document = read_json(state)?;
    if !document.has("_data_files") {
        return Err(Error::new(state, "it lists no `_data_files`; save the dataset again with `save_to_disk`"));
    }
    document.get("_data_files").items().iter().map(|entry| beside(state, &entry.get("filename").to_string())).collect()
}

/// What an index names, which must lie in the index's own folder.
fn beside(index: &Path, name: &str) -> Result<PathBuf, Error> {
    let path = index.with_file_name(name);
    let cause = match Path::new(name).file_name() {
        Some(plain) if plain == name && store::exists(&path) => return Ok(path),
        Some(plain) if plain == name => "is missing; copy the whole folder again",
        _ => "lies outside its folder; save the dataset again",
    };
    Err(Error::new(index, format!("it lists {name}, which {cause}")))
}

/// Shards with no index: a dataset's repository, the cache of `load_dataset`, or what Spark writes.
fn loose(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut files = tables_in(folder)?;
    if let Some(inner) = ["data", "train"].map(|name| folder.join(name)).iter().find(|inner| store::is_folder(inner))
        && files.is_empty()
    {
        files = tables_in(inner)?;
    }
    if files.iter().any(|file| is_training(&stem(file))) {
        files.retain(|file| is_training(&stem(file)));
    }
    files.sort_by_cached_key(|file| (file.as_os_str().len(), file.clone()));

    let split_of = |file: &PathBuf| words(&stem(file)).find(|word| OTHER_SPLITS.contains(word)).map(str::to_owned);
    let cause = if files.is_empty() {
        "the folder has no Parquet or Arrow file; name one data file, or a folder from `save_to_disk`".to_owned()
    } else if files.iter().any(|file| split_of(file) != split_of(&files[0])) {
        let names = text::list(files.iter().map(|file| stem(file)), 4);
        format!("it holds several splits and none is `train` ({names}); name one file")
    } else if let Some(total) = files.iter().filter_map(|file| declared_total(&stem(file))).max()
        && files.len() < total
    {
        format!("it holds {} of {}; copy the whole folder again", files.len(), text::count(total, "shard"))
    } else {
        return Ok(files);
    };
    Err(Error::new(folder, cause))
}

fn tables_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = store::list(folder).map_err(|cause| Error::new(folder, cause))?;
    let mut files: Vec<_> = entries.into_iter().map(|(path, _)| path).collect();
    files.retain(|file| {
        let is_table = file.extension().is_some_and(|end| ["parquet", "arrow", "feather"].iter().any(|it| end == *it));
        is_table && !["cache-", ".", "_"].iter().any(|start| stem(file).starts_with(start))
    });
    Ok(files)
}

fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.'])
}

fn is_training(name: &str) -> bool {
    words(name).any(|word| matches!(word, "train" | "training"))
}

/// The 4 of `train-00001-of-00004`.
fn declared_total(stem: &str) -> Option<usize> {
    words(stem.split_once("-of-")?.1).next()?.parse().ok()
}

fn the_only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
