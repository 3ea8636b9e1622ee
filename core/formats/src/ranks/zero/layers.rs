//! A pipeline's layers and a mixture's experts, which are saved in files of their own and not in the model file.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::Value;

use super::files::Ranks;
use super::{Place, Source};
use crate::ranks::slices::entry;

const TIED: &str = "tied_modules.";

pub(super) enum LayerFile {
    /// `layer_NN[-model_TT]-model_states.pt`
    Layer { number: u64, place: u64 },
    /// `[layer_L_]expert_E_mp_rank_MM_model_states.pt`
    Expert { slice: u64 },
}

impl LayerFile {
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_suffix("model_states.pt")?;
        let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
        if let Some((_, slice)) = name.split_once("_mp_rank_").filter(|(before, _)| before.contains("expert_")) {
            return Some(Self::Expert { slice: number(slice.strip_suffix('_')?)? });
        }
        let name = name.strip_prefix("layer_")?.strip_suffix('-')?;
        let (layer, place) = name.split_once("-model_").unwrap_or((name, "0"));
        Some(Self::Layer { number: number(layer)?, place: number(place)? })
    }
}

#[derive(Default)]
pub(super) struct Layers {
    /// For each slice, the weights that these files add to it.
    pub weights: BTreeMap<u64, Vec<(String, Place)>>,
    /// How many tensor-parallel ranks each stage has.
    pub width: u64,
    pub missing: Vec<String>,
}

impl Layers {
    /// `files` are the last of the `sources`. A tied parameter is renamed there, after its first layer.
    pub fn gather(files: &[(String, LayerFile)], sources: &mut [Source], ranks: &Ranks) -> Self {
        let model_of = |slice: &u64| ranks.slices[slice].models.values().next().copied();
        let models: Vec<_> = ranks.slices.keys().filter_map(|slice| Some((*slice, model_of(slice)?))).collect();
        let saved = models.first().map_or(&Value::Null, |(_, file)| &sources[*file].metadata);
        let is_pipeline = saved.has("module") && saved.get("module").is_null();
        let places = files
            .iter()
            .filter_map(|(_, it)| if let LayerFile::Layer { place, .. } = it { Some(place + 1) } else { None });
        let slices =
            ranks.slices.keys().max().map_or(1, |last| last + 1).max(saved.get("mp_world_size").as_u64().unwrap_or(1));
        let said = saved.get("checkpoint_parallel_dimensions").get("tp_degree").as_u64();
        let width = if is_pipeline { said.or(places.max()).unwrap_or(1) } else { slices }.max(1);
        let mut layers = Self { width, missing: missing_experts(saved, files, &models), ..Self::default() };

        let mut by_place: BTreeMap<(u64, u64), usize> = BTreeMap::new();
        for (file, (_, kind)) in (sources.len() - files.len()..).zip(files) {
            match *kind {
                LayerFile::Layer { number, place } => _ = by_place.insert((place, number), file),
                LayerFile::Expert { slice } => layers.add(slice, "", file, sources),
            }
        }
        let is_sliced = files.iter().any(|(name, _)| name.contains("-model_0"));
        for place in
            BTreeSet::from_iter(models.iter().map(|(slice, _)| slice % width)).into_iter().filter(|_| is_pipeline)
        {
            let stages: Vec<_> = models.iter().copied().filter(|(slice, _)| slice % width == place).collect();
            let mut left: BTreeMap<_, _> =
                by_place.range((place, 0)..=(place, u64::MAX)).map(|(at, file)| (at.1, *file)).collect();
            for &(slice, model) in &stages {
                let numbered = parameters(&sources[model]).filter_map(|(name, _)| name.split_once('.')?.0.parse().ok());
                for number in BTreeSet::<u64>::from_iter(numbered) {
                    let slice_name = if is_sliced { format!("-model_{place:02}") } else { String::new() };
                    match left.remove(&number) {
                        Some(file) => layers.add(slice, &format!("{number}."), file, sources),
                        None => layers.missing.push(format!("layer_{number:02}{slice_name}-model_states.pt")),
                    }
                }
            }
            layers.tie(&stages, &mut left, sources);
            // No optimizer says whose these are.
            left.into_iter().for_each(|(number, file)| layers.add(stages[0].0, &format!("{number}."), file, sources));
        }
        layers
    }

    fn add(&mut self, slice: u64, prefix: &str, file: usize, sources: &[Source]) {
        let place = |(key, value): &(String, Value)| {
            if let Value::Tensor(index) = value { Some((format!("{prefix}{key}"), (file, *index))) } else { None }
        };
        self.weights.entry(slice).or_default().extend(sources[file].metadata.entries().iter().filter_map(place));
    }

    /// Finds each tied module among the layers that are `left`. A stage that only borrows it saves no layer for it.
    fn tie(&mut self, stages: &[(u64, usize)], left: &mut BTreeMap<u64, usize>, sources: &mut [Source]) {
        let tied = |model: usize, sources: &[Source]| -> Vec<(String, String, Value)> {
            let split = |(name, shape): &(String, Value)| {
                name.strip_prefix(TIED)?.split_once('.').map(|(it, key)| (it.into(), key.into(), shape.clone()))
            };
            parameters(&sources[model]).filter_map(split).collect()
        };
        let mut modules: BTreeMap<String, (Vec<_>, BTreeSet<_>)> = BTreeMap::new();
        for &stage in stages {
            for (module, key, shape) in tied(stage.1, sources) {
                let (keys, holders) = modules.entry(module).or_default();
                keys.push((key, shape));
                holders.insert(stage);
            }
        }
        for (module, (keys, holders)) in modules.into_iter().take(100) {
            let holds = |file: usize, (key, shape): &(String, Value)| match sources[file].metadata.get(key) {
                Value::Tensor(index) => Value::from(sources[file].tensors[*index].shape.clone()) == *shape,
                _ => false,
            };
            let mut own: Vec<_> = left
                .iter()
                .filter(|(_, file)| keys.iter().all(|it| holds(**file, it)))
                .map(|(a, b)| (*a, *b))
                .collect();
            own.truncate(if own.len() == holders.len() { own.len() } else { 1 });
            let Some(&(number, first)) = own.first() else {
                self.missing.push(format!("the layer of {TIED}{module}"));
                continue;
            };
            left.retain(|number, _| own.iter().all(|(taken, _)| taken != number));
            for (at, (slice, model)) in holders.into_iter().enumerate() {
                self.add(slice, &format!("{number}."), own.get(at).map_or(first, |(_, file)| *file), sources);
                let Some(Value::List(groups)) = entry(&mut sources[model].metadata, "param_shapes") else { continue };
                for (name, _) in
                    groups.iter_mut().flat_map(|it| if let Value::Map(shapes) = it { &mut shapes[..] } else { &mut [] })
                {
                    *name = name
                        .strip_prefix(&format!("{TIED}{module}."))
                        .map_or(name.clone(), |key| format!("{number}.{key}"));
                }
            }
        }
    }
}

fn parameters(model: &Source) -> impl Iterator<Item = &(String, Value)> {
    model.metadata.get("param_shapes").items().iter().flat_map(Value::entries)
}

fn missing_experts(saved: &Value, files: &[(String, LayerFile)], models: &[(u64, usize)]) -> Vec<String> {
    let present: BTreeSet<_> = files.iter().map(|(name, _)| name).collect();
    // Older saves have one file for an expert of all layers, and newer ones may fuse their experts.
    let is_by_layer =
        !present.iter().any(|name| name.starts_with("expert_")) && saved.get("ds_autoep_layers").is_null();
    let counts = saved.get("num_experts").items().iter().filter_map(Value::as_u64).filter(|_| is_by_layer);
    let experts = counts.enumerate().flat_map(|(layer, count)| (0..count).map(move |expert| (layer, expert)));
    let names = experts.flat_map(|(layer, expert)| {
        models.iter().map(move |(slice, _)| format!("layer_{layer}_expert_{expert}_mp_rank_{slice:02}_model_states.pt"))
    });
    names.filter(|name| !present.contains(name)).take(1000).collect()
}
