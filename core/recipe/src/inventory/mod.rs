//! What becomes of the keys of a config that are no settings: each is known not to matter, known to change training
//! in a way that the recipe cannot say, or unknown.

mod table;

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::text::{count, is_lora, list};
use ckpt_audit_sdk::{Recipe, Setting, Source};

use crate::layer::setting;
use crate::{Given, saved};
use table::Table;

/// How many unknown keys of one file a check names.
const MOST_NAMED: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Harmless,
    Unimplemented,
    /// Unimplemented, if there is an adapter.
    OfAdapter,
    /// Unimplemented for an adapter that is yet to be made. In a saved one, it has done its work.
    OfNewAdapter,
    LeftOut,
}

/// The first that has a key decides.
static TABLES: LazyLock<[(Class, Table); 6]> = LazyLock::new(|| {
    [
        (Class::Harmless, include_str!("elsewhere.txt")),
        (Class::OfNewAdapter, include_str!("new_adapter.txt")),
        (Class::OfAdapter, include_str!("adapter.txt")),
        (Class::Unimplemented, include_str!("unimplemented.txt")),
        (Class::LeftOut, include_str!("left_out.txt")),
        (Class::Harmless, include_str!("harmless.txt")),
    ]
    .map(|(class, text)| (class, Table::new(text)))
});

/// The keys of a run's configs that have an effect which its recipe does not show.
#[derive(Debug, Default)]
pub struct Inventory {
    /// They change what a step computes.
    pub unimplemented: Vec<Setting>,
    /// They make training differ from a replay as dropout and a schedule do.
    pub left_out: Vec<Setting>,
    pub unknown: Vec<Setting>,
}

impl Given {
    /// Settings that were found but could not be used, each with its place and the reason, and then the unknown keys
    /// of each file. Their values may be secrets, and are not shown.
    pub fn unread(&self) -> Vec<String> {
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for entry in unknown(&self.layer.unused) {
            by_file.entry(file_of(entry)).or_default().push(&entry.spelling);
        }
        let unknown = by_file
            .into_iter()
            .map(|(file, keys)| format!("{file}: {}: {}", count(keys.len(), "unknown key"), list(keys, MOST_NAMED)));
        self.layer.unread.iter().cloned().chain(unknown).collect()
    }

    /// Whether a config was given that could not all be read.
    pub fn is_partly_read(&self) -> bool {
        !self.layer.unread.is_empty()
    }

    /// Sorts the unused keys of these configs and of a checkpoint's own `files`, which together gave `recipe`.
    pub fn inventory(&self, files: &[&Checkpoint], recipe: &Recipe) -> Inventory {
        let configured = [saved::read(files).layer.unused, self.layer.unused.clone()].concat();
        let mut inventory = Inventory { unknown: unknown(&configured).cloned().collect(), ..Inventory::default() };
        let adapter = files.iter().find(|file| file.name() == "adapter_config.json");
        let is_saved = files.iter().flat_map(|file| &file.tensors).any(|tensor| is_lora(&tensor.name));
        let is_planned = ["lora_r", "lora_targets"].iter().any(|key| recipe.get(key).is_some());
        for (class, entry) in in_effect(&configured) {
            match class {
                Class::Unimplemented => inventory.unimplemented.push(entry),
                // What a saved adapter says of itself outranks any other config.
                Class::OfAdapter if adapter.is_none() && (is_saved || is_planned) => {
                    inventory.unimplemented.push(entry)
                }
                Class::OfNewAdapter if adapter.is_none() && is_planned && !is_saved => {
                    inventory.unimplemented.push(entry)
                }
                Class::LeftOut if is_saved || is_planned || !entry.key.contains("lora") => {
                    inventory.left_out.push(entry)
                }
                _ => {}
            }
        }
        if let Some(file) = adapter {
            let entry =
                |(key, value): &(String, _)| setting(key, Clone::clone(value), Source::Checkpoint, &file.name(), key);
            let entries: Vec<_> = file.metadata.entries().iter().map(entry).collect();
            let is_read =
                |entry: &&Setting| !entry.value.is_null() && !saved::ADAPTER_KEYS.contains(&entry.key.as_str());
            inventory.unknown.extend(unknown(&entries).filter(is_read).cloned());
            for (class, entry) in in_effect(&entries) {
                match class {
                    Class::Unimplemented | Class::OfAdapter => inventory.unimplemented.push(entry),
                    Class::LeftOut => inventory.left_out.push(entry),
                    _ => {}
                }
            }
        }
        inventory
    }
}

/// The rows that a key has. Only an adapter's key can have two: some of its values matter only to a new one.
fn rows_of(key: &str) -> Vec<(Class, table::Row)> {
    let mut rows = TABLES.iter().filter_map(|(class, table)| Some((*class, table.find(key)?)));
    let first = rows.next();
    let is_of_new = first.is_some_and(|(class, _)| class == Class::OfNewAdapter);
    first.into_iter().chain(rows.take(usize::from(is_of_new)).filter(|(class, _)| *class == Class::OfAdapter)).collect()
}

/// Each name once for each file.
fn unknown(entries: &[Setting]) -> impl Iterator<Item = &Setting> {
    let mut seen = HashSet::new();
    entries.iter().filter(move |entry| rows_of(&entry.key).is_empty() && seen.insert((file_of(entry), &entry.key)))
}

/// The entries that are not at a neutral value, once later ones have overridden earlier ones of the same name.
fn in_effect(entries: &[Setting]) -> Vec<(Class, Setting)> {
    let mut latest = BTreeMap::new();
    for entry in entries {
        for (class, row) in rows_of(&entry.key) {
            latest.insert((class, row.name, entry.key.rsplit('.').next()), (row, entry));
        }
    }
    let active = latest.into_iter().filter(|(_, (row, entry))| row.has_effect(entry));
    active.map(|((class, ..), (_, entry))| (class, entry.clone())).collect()
}

fn file_of(entry: &Setting) -> &str {
    let in_file = entry.place.rsplit_once(':').filter(|(_, line)| line.parse::<u32>().is_ok());
    in_file.map_or(&entry.place, |(file, _)| file)
}
