//! Groups the files of one folder into checkpoints.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use ckpt_audit_formats::shards::{self, ShardName, is_index_name};
use ckpt_audit_formats::{RankSet, Stack, json};
use ckpt_audit_store as store;

use super::names::{COMPANION_STEMS, MODEL_STEMS, extension, has_stem, is_byproduct, is_gguf, name, state_kind};
use super::{Candidate, Expectation, Unit};

/// What Megatron and Lightning save inside a distributed checkpoint's folder, beside its chunks.
const BESIDE_CHUNKS: &[&str] = &["common.pt", "meta.pt"];

/// Takes the rank files out of one folder's candidates.
pub(super) fn take_rank_sets(folder: &Path, candidates: &mut Vec<Candidate>, is_whole_folder: bool) -> Vec<RankSet> {
    let take = |stack: Stack| {
        let files: Vec<_> =
            candidates.extract_if(.., |file| Stack::of(&file.path) == Some(stack)).map(|file| file.path).collect();
        (!files.is_empty()).then(|| RankSet { stack, folder: folder.to_owned(), files, is_whole_folder })
    };
    Stack::ALL.into_iter().filter_map(take).collect()
}

/// Groups one folder's candidates. Its training state goes with the model that a library would load from it.
pub(super) fn group(
    folder: &Path,
    candidates: Vec<Candidate>,
    rank_sets: Vec<RankSet>,
    is_whole_folder: bool,
) -> Vec<Unit> {
    let unit = |label: &Path| Unit { label: label.to_owned(), folder: folder.to_owned(), ..Unit::default() };
    let (indexes, files): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|file| is_index_name(&name(&file.path)));
    let is_companion = |file: &Candidate| {
        has_stem(&file.path, COMPANION_STEMS).is_some()
            || !rank_sets.is_empty() && BESIDE_CHUNKS.contains(&name(&file.path).as_str())
    };
    let (mut companions, mut weights): (Vec<_>, Vec<_>) = files.into_iter().partition(is_companion);

    let mut units = Vec::new();
    for index in indexes {
        let index = json::open(&index.path);
        let named: HashSet<_> = shards::named_by(&index).into_iter().collect();
        weights.retain(|file| !named.contains(&name(&file.path)));
        let empty = unit(&index.path);
        units.push(Unit { index: Some(index), ..empty });
    }
    let has_index = !units.is_empty();
    let mut families = BTreeMap::new();
    // Paddle saves an optimizer under its model's name.
    let is_paddle = |file: &Candidate| matches!(extension(&file.path).as_str(), "pdparams" | "pdopt");
    weights.sort_by_key(|file| extension(&file.path) == "pdopt");
    for file in weights {
        let family = ShardName::parse(&name(&file.path)).map(|shard| shard.family());
        let kin = family.clone().or_else(|| is_paddle(&file).then(|| name(&file.path.with_extension("pdparams"))));
        let place = kin.map_or(units.len(), |kin| *families.entry(kin).or_insert(units.len()));
        if place == units.len() {
            units.push(Unit { is_shard_set: family.is_some() && is_whole_folder && !has_index, ..unit(&file.path) });
        }
        units[place].files.push(file);
    }

    give_numbered_state(&mut units, &mut companions);

    let preference = |unit: &Unit| {
        (
            is_gguf(&unit.label),
            has_stem(&unit.label, MODEL_STEMS).unwrap_or(usize::MAX),
            is_byproduct(&unit.label),
            !name(&unit.label).contains("safetensors"),
        )
    };
    units.sort_by_cached_key(preference);
    // Beside several models with names of their own, nothing says whose state it is.
    let models = units.iter().filter(|unit| !is_byproduct(&unit.label)).count();
    let has_owner = models == 1 && rank_sets.is_empty()
        || units.first().is_some_and(|first| has_stem(&first.label, MODEL_STEMS).is_some());
    let has_log = sidecar(folder, "trainer_state.json", Expectation::Checkpoint).is_some();
    if !has_owner && !rank_sets.is_empty() {
        units.insert(0, unit(if folder.as_os_str().is_empty() { Path::new(".") } else { folder }));
    } else if !has_owner && (!companions.is_empty() || is_whole_folder && has_log) {
        units.insert(0, unit(companions.first().map_or(folder, |first| &first.path)));
    }
    let count = units.len();
    if let Some(first) = units.first_mut() {
        first.files.extend(companions);
        first.rank_sets = rank_sets;
        if is_whole_folder {
            first.files.extend(sidecar(folder, "trainer_state.json", Expectation::Checkpoint));
        }
        if is_whole_folder && count == 1 {
            first.label = folder.to_owned();
        }
    }
    for unit in units.iter_mut().filter(|unit| !has_own_names(unit)) {
        let main = unit.index.as_ref().map(|index| &index.path).or(unit.files.first().map(|file| &file.path));
        let stem = has_stem(main.unwrap_or(&unit.label), MODEL_STEMS);
        let expectation = if stem.is_some() { Expectation::Checkpoint } else { Expectation::Possible };
        // A folder of rank files has no config of its own, but the run's is often one level up.
        let above = || folder.parent().filter(|_| !unit.rank_sets.is_empty() && stem.is_none());
        let config =
            sidecar(folder, "config.json", expectation).or_else(|| sidecar(above()?, "config.json", expectation));
        unit.files.extend(config);
        unit.files.extend(stem.and_then(|_| sidecar(folder, "modules.json", Expectation::Possible)));
        if stem == Some(0) || count == 1 && is_whole_folder {
            unit.files.extend(sidecar(folder, "adapter_config.json", Expectation::Checkpoint));
        }
    }
    units
}

/// GGUF and Megatron name their weights in their own ways, which a config.json near them does not describe.
fn has_own_names(unit: &Unit) -> bool {
    unit.files.first().is_some_and(|file| is_gguf(&file.path))
        || unit.rank_sets.iter().any(|set| set.stack == Stack::Megatron)
}

/// `optimizer_3.pt` goes with `model_3.pt`, as a loop numbers its saves and accelerate its models.
fn give_numbered_state(units: &mut Vec<Unit>, companions: &mut Vec<Candidate>) {
    let number = |path: &Path| {
        let stem = path.file_stem()?.to_str()?;
        stem[stem.trim_end_matches(|c: char| c.is_ascii_digit()).len()..].parse::<u64>().ok()
    };
    let mut owners: HashMap<u64, Vec<usize>> = HashMap::new();
    for (place, unit) in units.iter().enumerate().filter(|(_, unit)| ShardName::parse(&name(&unit.label)).is_none()) {
        number(&unit.label).into_iter().for_each(|number| owners.entry(number).or_default().push(place));
    }
    for file in std::mem::take(companions) {
        let is_by_model = matches!(state_kind(&file.path), Some("optimizer" | "scheduler" | "scaler"));
        match number(&file.path).filter(|_| is_by_model).and_then(|number| owners.get(&number)).map(Vec::as_slice) {
            Some(&[only]) => units[only].files.push(file),
            Some(_) => {
                let (label, folder) = (file.path.clone(), units[0].folder.clone());
                units.push(Unit { label, folder, files: vec![file], ..Unit::default() });
            }
            None => companions.push(file),
        }
    }
}

/// Whatever has the name, so that a broken link or a folder in the file's place is noticed.
fn sidecar(folder: &Path, name: &str, expectation: Expectation) -> Option<Candidate> {
    Some(Candidate { path: folder.join(name), expectation }).filter(|file| store::is_taken(&file.path))
}
