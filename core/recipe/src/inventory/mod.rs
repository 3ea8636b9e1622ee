//! What becomes of the keys of a config that are no settings: each is known not to matter, known to change training
//! in a way that the recipe cannot say, or unknown.

mod table;

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::text::{count, is_lora, list};
use ckpt_audit_sdk::{Recipe, Setting};

use crate::{Given, saved};
use table::{Row, Table};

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
    /// Unimplemented, unless a stronger source chooses the optimizer.
    OfOptimizer,
    LeftOut,
}

/// The first that has a key decides.
static TABLES: LazyLock<[(Class, Table); 7]> = LazyLock::new(|| {
    [
        (Class::Harmless, include_str!("elsewhere.txt")),
        (Class::OfNewAdapter, include_str!("new_adapter.txt")),
        (Class::OfAdapter, include_str!("adapter.txt")),
        (Class::OfOptimizer, include_str!("optimizer.txt")),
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
        let adapter = files.iter().find(|file| file.name() == saved::ADAPTER_CONFIG);
        let of_adapter = adapter.map_or_else(Vec::new, |file| saved::unused_of_adapter(file));
        let is_saved = files.iter().flat_map(|file| &file.tensors).any(|tensor| is_lora(&tensor.name));
        let is_planned = !is_saved && ["lora_r", "lora_targets"].iter().any(|key| recipe.get(key).is_some());
        let applies = |(class, entry): &(Class, &Setting)| match class {
            Class::Harmless => false,
            _ if is_replayed(entry, recipe) => false,
            Class::Unimplemented => true,
            // What a saved adapter says of itself outranks any other config.
            Class::OfAdapter if adapter.is_some() => entry.place == saved::ADAPTER_CONFIG,
            Class::OfAdapter => is_saved || is_planned,
            Class::OfNewAdapter => is_planned && adapter.is_none(),
            Class::OfOptimizer => recipe.get("optimizer").is_none_or(|chosen| chosen.source <= entry.source),
            Class::LeftOut => is_saved || is_planned || !entry.key.contains("lora"),
        };
        let unknown = unknown(&configured).chain(unknown(&of_adapter)).cloned().collect();
        let mut inventory = Inventory { unknown, ..Inventory::default() };
        for (class, entry) in in_effect(&configured).chain(in_effect(&of_adapter)).filter(applies) {
            let listed = if class == Class::LeftOut { &mut inventory.left_out } else { &mut inventory.unimplemented };
            if listed.iter().all(|known| known.key != entry.key) {
                listed.push(entry.clone());
            }
        }
        inventory
    }
}

/// Whether replay implements a key that it does not implement everywhere.
fn is_replayed(entry: &Setting, recipe: &Recipe) -> bool {
    match entry.key.rsplit('.').next() {
        // Only TRL's becomes a setting.
        Some("packing") => recipe.get("packing").is_some(),
        Some("init_lora_weights") if entry.place == saved::ADAPTER_CONFIG => {
            ["pissa", "olora"].contains(&entry.value.to_string().to_lowercase().as_str())
        }
        _ => false,
    }
}

/// The rows that a key has. Only an adapter's key can have two: some of its values matter only to a new one.
fn rows_of(key: &str) -> Vec<(Class, Row)> {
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

/// The entries that are not at a neutral value. A file overrides those before it. Within one, any entry counts, since
/// it may stand in another branch or section than the next of its name.
fn in_effect(entries: &[Setting]) -> impl Iterator<Item = (Class, &Setting)> {
    let mut latest = BTreeMap::<_, Vec<(Row, &Setting)>>::new();
    for entry in entries {
        for (class, row) in rows_of(&entry.key) {
            let known = latest.entry((class, row.name, entry.key.rsplit('.').next())).or_default();
            if known.first().is_some_and(|(_, known)| file_of(known) != file_of(entry)) {
                known.clear();
            }
            known.push((row, entry));
        }
    }
    latest.into_iter().filter_map(|((class, ..), entries)| {
        Some((class, entries.into_iter().find(|(row, entry)| row.has_effect(entry))?.1))
    })
}

fn file_of(entry: &Setting) -> &str {
    let in_file = entry.place.rsplit_once(':').filter(|(_, line)| line.parse::<u32>().is_ok());
    in_file.map_or(&entry.place, |(file, _)| file)
}
