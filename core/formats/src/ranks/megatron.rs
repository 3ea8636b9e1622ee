//! Megatron's `torch` format: a folder `mp_rank_TENSOR[_PIPELINE][_EXPERT]` for each model-parallel rank.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use ckpt_audit_sdk::Value;
use rayon::prelude::*;

use super::RankSet;
use super::slices::{self, MOST_RANKS, Slice, are_akin, entry, name_state};
use crate::{Checkpoint, Format, shards};

const MODEL_FILES: &[&str] = &["model_optim_rng.pt", "model_rng.pt"];
const STATE_FILES: &[&str] = &["distrib_optim.pt", "optim.pt"];
const EMBEDDING: &str = "word_embeddings.weight";

/// The numbers in a rank's folder's name.
pub(super) fn numbers(file: &Path) -> Option<Vec<u64>> {
    let name = file.file_name()?.to_str()?;
    let numbers = file.parent()?.file_name()?.to_str()?.strip_prefix("mp_rank_")?.split('_');
    let numbers: Vec<_> = numbers.map(|it| it.parse().ok().filter(|&it| it < MOST_RANKS)).collect::<Option<_>>()?;
    (numbers.len() <= 3 && (MODEL_FILES.contains(&name) || STATE_FILES.contains(&name))).then_some(numbers)
}

/// A tensor-, a pipeline- and an expert-parallel rank, or how many there are of each.
type Coordinates = [u64; 3];

fn folder_name([tensor, stage, expert]: Coordinates, [_, stages, experts]: Coordinates) -> String {
    let more = [(stage, stages), (expert, experts)].into_iter().filter(|(_, count)| *count > 1);
    more.fold(format!("mp_rank_{tensor:02}"), |name, (rank, _)| format!("{name}_{rank:03}"))
}

pub(super) fn open(set: &RankSet) -> Vec<Checkpoint> {
    let mut files: Vec<_> = set.files.par_iter().map(|path| crate::open(path)).collect();
    let args =
        files.iter().map(|file| file.metadata.get("args")).find(|args| !args.is_null()).cloned().unwrap_or_default();
    let said = ["tensor", "pipeline", "expert"]
        .map(|kind| args.get(&format!("{kind}_model_parallel_size")).as_u64().unwrap_or(1));
    let coordinates = |file: &Checkpoint| match numbers(&file.path).unwrap_or_default()[..] {
        [tensor, expert] if said[1] == 1 && said[2] > 1 => [tensor, 0, expert],
        ref numbers => [0, 1, 2].map(|at| numbers.get(at).copied().unwrap_or(0)),
    };
    let is_model = |file: &Checkpoint| MODEL_FILES.contains(&file.name().as_str());
    files.sort_by_cached_key(|file| (!is_model(file), [1, 2, 0].map(|at| coordinates(file)[at])));
    let present: Vec<_> = files.iter().filter(|file| is_model(file)).map(coordinates).collect();
    let counts = [0, 1, 2].map(|at| present.iter().map(|it| it[at] + 1).fold(said[at], u64::max).clamp(1, MOST_RANKS));

    let (known, name) = (BTreeSet::from_iter(&present), files.first().map(Checkpoint::name).unwrap_or_default());
    let all = (0..counts.iter().product())
        .map(|at: u64| [at % counts[0], at / counts[0] % counts[1], at / counts[0] / counts[1]]);
    let absent: Vec<_> = all.filter(|rank| !known.contains(rank)).take(1000).collect();
    let is_selection = !set.is_whole_folder || set.files.iter().any(|file| file.parent() == Some(&set.folder));
    if counts == [1; 3] || present.is_empty() || is_selection && !absent.is_empty() {
        return files;
    }

    let mut holder = Checkpoint::of_folder(&set.folder, Format::Megatron);
    holder
        .observations
        .extend(absent.into_iter().map(|rank| shards::missing(&format!("{}/{name}", folder_name(rank, counts)), 0)));
    let labelled = files.into_iter().map(|file| (folder_name(coordinates(&file), counts), file));
    let (holder, mut trees) = slices::hold(holder, labelled.collect());
    let mut ranks: Vec<_> = present.iter().zip(&mut trees).map(|(at, tree)| (*at, take_chunks(tree))).collect();
    number_layers(&mut ranks, counts[1]);
    let mut models: Vec<_> =
        ranks.into_iter().map(|(at, chunks)| with_experts_numbered(chunks.concat(), at[2], counts[2])).collect();
    tie_head(&mut models, &holder, args.get("untie_embeddings_and_output_weights").as_bool());

    let slice = |((at, mut tree), model): ((Coordinates, Value), Weights)| {
        entry(&mut tree, "optimizer").into_iter().for_each(|it| name_state(it, &model, &holder.tensors));
        if let Value::Map(entries) = &mut tree {
            entries.insert(0, ("model".to_owned(), Value::Map(model)));
        }
        Slice { label: folder_name(at, counts), place: at[0], tree }
    };
    let slices: Vec<_> = present.into_iter().zip(trees).zip(models).map(slice).collect();
    vec![slices::join(holder, &slices, counts[0])]
}

type Weights = Vec<(String, Value)>;

/// Takes `model`, or an interleaved pipeline's `model0` and so on. Older models nest their state dicts.
fn take_chunks(tree: &mut Value) -> Vec<Weights> {
    fn flatten(name: String, value: Value, into: &mut Weights) {
        match value {
            Value::Map(inner) if !name.ends_with("_extra_state") => {
                inner.into_iter().for_each(|(key, it)| {
                    flatten(if name.is_empty() { key } else { format!("{name}.{key}") }, it, into)
                });
            }
            Value::Null => {}
            value => into.push((name, value)),
        }
    }
    let Value::Map(entries) = tree else { return Vec::new() };
    let chunks = entries.extract_if(.., |(key, _)| key.trim_end_matches(|c: char| c.is_ascii_digit()) == "model");
    let flat = |(_, chunk)| {
        let mut weights = Vec::new();
        flatten(String::new(), chunk, &mut weights);
        weights
    };
    chunks.map(flat).collect()
}

/// What comes before the number after `mark`, the number, and what follows it.
fn around<'a>(name: &'a str, mark: &str) -> Option<(&'a str, u64, &'a str)> {
    let (before, rest) = name.split_at(name.find(mark)? + mark.len());
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    Some((before, rest[..rest.len() - after.len()].parse::<u32>().ok()?.into(), after))
}

/// Each stage counts its layers from 0. The model runs through every stage's first chunk, and then through the next.
fn number_layers(ranks: &mut [(Coordinates, Vec<Weights>)], stages: u64) {
    let mut spans: BTreeMap<String, BTreeMap<u64, (u64, u64)>> = BTreeMap::new();
    for ([_, stage, _], chunks) in ranks.iter() {
        for (turn, (name, _)) in
            (*stage..).step_by(stages as usize).zip(chunks).flat_map(|(turn, it)| it.iter().map(move |it| (turn, it)))
        {
            let Some((stack, layer, _)) = around(name, "layers.") else { continue };
            let (first, last) = spans.entry(stack.to_owned()).or_default().entry(turn).or_insert((layer, layer));
            (*first, *last) = (layer.min(*first), layer.max(*last));
        }
    }
    let mut offsets = HashMap::new();
    for (stack, spans) in &spans {
        let mut next = 0;
        for (&turn, &(first, last)) in spans {
            let offset = if first == 0 { next } else { 0 };
            offsets.insert((stack.as_str(), turn), offset);
            next = offset + last + 1;
        }
    }
    for ([_, stage, _], chunks) in ranks {
        for (turn, chunk) in (*stage..).step_by(stages as usize).zip(chunks) {
            for (name, _) in chunk {
                if let Some((stack, layer, rest)) = around(name, "layers.") {
                    *name = format!("{stack}{}{rest}", layer + offsets[&(stack, turn)]);
                }
            }
        }
    }
}

/// Each expert-parallel rank counts its experts from 0. A tensor that holds them all is named after its rank.
fn with_experts_numbered(mut weights: Weights, rank: u64, ranks: u64) -> Weights {
    fn expert(name: &str) -> Option<(&str, u64, &str)> {
        let is_grouped = name.contains(".experts.linear_");
        around(name, "local_experts.")
            .or_else(|| [".weight", ".bias"].iter().find_map(|it| around(name, it)).filter(|_| is_grouped))
    }
    let count = weights.iter().filter_map(|(name, _)| Some(expert(name)?.1 + 1)).max().unwrap_or(0);
    for (name, _) in weights.iter_mut().filter(|(name, _)| ranks > 1 && name.contains(".experts.")) {
        *name = match expert(name) {
            Some((before, local, after)) => format!("{before}{}{after}", rank * count + local),
            None => name.replacen(".experts.", &format!(".experts.rank{rank}."), 1),
        };
    }
    weights
}

/// The last stage keeps a copy of a tied embedding as its head, which then goes under the embedding's name.
fn tie_head(models: &mut [Weights], holder: &Checkpoint, is_untied: Option<bool>) {
    let is_head = |name: &str| name == "output_layer.weight" || name.ends_with("word_embeddings_for_head.weight");
    let find = |is_it: &dyn Fn(&str) -> bool| models.iter().flatten().find(|(name, _)| is_it(name)).cloned();
    let (Some((embedding, first)), Some((head, last))) = (find(&|name| name.ends_with(EMBEDDING)), find(&is_head))
    else {
        return;
    };
    let look_alike =
        || holder.tensor_at(&first).zip(holder.tensor_at(&last)).is_some_and(|(a, b)| are_akin(holder, [a, b]));
    if head.contains("for_head") || is_untied.map_or_else(look_alike, |is_untied| !is_untied) {
        for model in models.iter_mut().filter(|model| model.iter().all(|(name, _)| *name != embedding)) {
            model.iter_mut().filter(|(name, _)| *name == head).for_each(|(name, _)| name.clone_from(&embedding));
        }
    }
}
