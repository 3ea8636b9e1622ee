//! What `HuggingFaceStorageWriter` leaves before consolidation: `shard-RANK-model-I-of-N.safetensors`, with no index.
//! Each file says where its chunks begin, and nothing says where a tensor ends.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::Value;
use rayon::prelude::*;

use super::tiles;
use crate::ranks::RankSet;
use crate::ranks::joiner::Joiner;
use crate::{Checkpoint, Fault, Format, StoredTensor, checkpoint, json, shards};

/// The rank, which the name counts from 1, and the rest of the name.
pub fn rank_of(name: &str) -> Option<(u64, &str)> {
    let (number, rest) = name.strip_prefix("shard-")?.split_once('-')?;
    let rank = u64::from(number.parse::<u32>().ok()?).checked_sub(1)?;
    (rest.starts_with("model-") && rest.ends_with(".safetensors")).then_some((rank, rest))
}

/// Its origin, its file and itself.
type Chunk = (Vec<u64>, usize, StoredTensor);

pub fn open(set: &RankSet) -> Vec<Checkpoint> {
    let mut files: Vec<_> = set.files.par_iter().map(|path| crate::open(path)).collect();
    let mut chunks: BTreeMap<String, Vec<Chunk>> = BTreeMap::new();
    for (place, file) in files.iter().enumerate() {
        let said = json::parse(file.metadata.get("DCP_SHARDING_INFO").as_str().unwrap_or("{}")).unwrap_or_default();
        let said: BTreeMap<_, _> = said.entries().iter().map(|(name, it)| (name, it.get("saved_offsets"))).collect();
        for tensor in &file.tensors {
            let origin =
                said.get(&tensor.name).and_then(|it| it.items().iter().map(Value::as_u64).collect::<Option<Vec<_>>>());
            let origin = origin.filter(|it| it.len() == tensor.shape.len()).unwrap_or(vec![0; tensor.shape.len()]);
            chunks.entry(tensor.name.clone()).or_default().push((origin, place, tensor.clone()));
        }
    }
    let shapes: Vec<_> = chunks.values().map(|chunks| shape_of(chunks)).collect();
    let torn = chunks.keys().zip(&shapes).find(|(_, shape)| !shape.as_ref().is_some_and(|(_, is_whole)| *is_whole));
    if !set.is_whole_folder && (torn.is_some() || files.len() == 1) {
        return files;
    }

    let mut whole = Checkpoint::of_folder(&set.folder, Format::Distributed);
    if let Some((name, _)) = torn.filter(|_| !files.iter().any(Checkpoint::is_damaged)) {
        let present: BTreeSet<_> = files.iter().filter_map(|file| Some(rank_of(&file.name())?.0)).collect();
        let absent = (0..).find(|rank| !present.contains(rank)).unwrap_or_default();
        whole.observe(shards::missing(&format!("a chunk of {name}, as from shard-{:05}-*.safetensors", absent + 1), 0));
    }
    for file in &mut files {
        (file.rank, file.tensors) = (rank_of(&file.name()).map(|(rank, _)| rank), Vec::new());
    }
    whole.rank_files = files;
    let mut joiner = Joiner::new(whole);
    let joined = chunks.into_iter().zip(shapes).try_for_each(|((name, chunks), shape)| {
        let (shape, _) = shape
            .ok_or_else(|| Fault::malformed(format!("the chunks of {name} overlap, or are of different tensors")))?;
        let tensor = joiner.tensor(name, chunks[0].2.dtype, &shape, None)?;
        chunks.into_iter().try_for_each(|(origin, file, chunk)| joiner.part(tensor, origin, file, &chunk))
    });
    vec![joiner.finish(joined.map(|()| Value::Null))]
}

/// As far as the chunks reach, and whether they fill that.
fn shape_of(chunks: &[Chunk]) -> Option<(Vec<u64>, bool)> {
    let (first, mut covered) = (&chunks[0].2, 0u64);
    let mut shape = vec![0; first.shape.len()];
    for (origin, _, chunk) in chunks {
        ((chunk.dtype, chunk.shape.len()) == (first.dtype, shape.len())).then_some(())?;
        for ((whole, at), size) in shape.iter_mut().zip(origin).zip(&chunk.shape) {
            *whole = at.checked_add(*size)?.max(*whole);
        }
        covered = covered.checked_add(chunk.numel())?;
    }
    let numel = checkpoint::numel(&shape)?;
    let boxes = chunks.iter().map(|(origin, _, chunk)| (&origin[..], &chunk.shape[..]));
    (covered < numel || covered == numel && tiles(&shape, boxes)).then_some((shape, covered == numel))
}
